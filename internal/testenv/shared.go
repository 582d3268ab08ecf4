package testenv

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
)

// shared holds the servers of one test binary.
var shared struct {
	inMain bool

	once    sync.Once
	servers *Servers
	err     error
}

// Main is the body of a TestMain. It runs the tests, stops the shared servers
// if a test asked for them, fails the run if a goroutine is left, and exits.
func Main(m *testing.M) {
	shared.inMain = true
	code := m.Run()

	var err error
	if shared.servers != nil {
		err = shared.servers.Close()
	}
	if err == nil && code == 0 {
		// GORM never stops the goroutine of a cache of prepared statements.
		err = goleak.Find(goleak.IgnoreTopFunction("gorm.io/gorm/internal/lru.NewLRU[...].func1"))
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "testenv:", err)
		code = 1
	}
	os.Exit(code)
}

// Database creates an empty database on the shared PostgreSQL, and returns the
// URL that connects to it as a superuser. It is dropped when the test ends.
func Database(t testing.TB) (dsn string) {
	t.Helper()
	dsn, drop, err := createDatabase(t.Context(), sharedServers(t).adminDSN)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, drop(), "drop the test's database") })
	return dsn
}

// RedisAddr returns the host:port of the shared Redis. Other tests use it at
// the same time: one that flushes or reconfigures Redis needs its own.
func RedisAddr(t testing.TB) string {
	t.Helper()
	return sharedServers(t).RedisAddr
}

func sharedServers(t testing.TB) *Servers {
	t.Helper()
	servers, err := startShared()
	require.NoError(t, err)
	return servers
}

func startShared() (*Servers, error) {
	if !shared.inMain {
		return nil, errors.New("TestMain must call testenv.Main, or nothing would stop the servers")
	}
	shared.once.Do(func() { shared.servers, shared.err = Start(context.Background()) })
	return shared.servers, shared.err
}
