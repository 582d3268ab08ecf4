package testenv

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

// These checks only parse: nothing is resolved or dialed.
func TestOnlyLoopbackAddressesPass(t *testing.T) {
	for _, addr := range []string{"127.0.0.1:1", "127.0.0.2:1", "[::1]:1", "localhost:1"} {
		assert.NoError(t, checkAddr(addr))
		assert.NoError(t, checkPostgresURL("postgres://u:p@"+addr+"/db"))
	}
	assert.ErrorContains(t, checkAddr("redis.invalid:6379"), "not a loopback address")
	for _, dsn := range []string{
		"postgres://db.invalid/db",
		"postgres://127.0.0.1/db?host=db.invalid",
		"postgres://127.0.0.1/db?host=127.0.0.1,db.invalid",
	} {
		assert.ErrorContains(t, checkPostgresURL(dsn), "not a loopback address", dsn)
	}
}
