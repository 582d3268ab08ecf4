package testenv

import (
	"context"
	"net/url"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
)

// Redirect returns dsn with its host and port replaced by addr.
func Redirect(t testing.TB, dsn, addr string) string {
	t.Helper()
	u, err := url.Parse(dsn)
	require.NoError(t, err)
	u.Host = addr
	return u.String()
}

// testDaemon returns a daemon that is removed when the test ends.
func testDaemon(t testing.TB, name string, quit syscall.Signal) *daemon {
	t.Helper()
	d, err := newDaemon(name, quit)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, d.remove()) })
	return d
}

// await fails the test unless check succeeds in the end.
func await(t testing.TB, check func(context.Context) error) {
	t.Helper()
	require.NoError(t, poll(context.Background(), check))
}
