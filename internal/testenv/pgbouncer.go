package testenv

import (
	"context"
	"fmt"
	"syscall"
	"testing"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/stretchr/testify/require"
)

const pgBouncerConfig = `[databases]
* = host=%s port=%d

[pgbouncer]
listen_addr = 127.0.0.1
listen_port = %s
unix_socket_dir =
auth_type = trust
auth_file = users.txt
pool_mode = transaction
max_client_conn = 400
`

// StartPgBouncer puts a PgBouncer in transaction mode before the database at
// dsn, until the test ends, and returns the URL that goes through it. Named
// prepared statements need PgBouncer 1.21, so callers should add
// default_query_exec_mode=simple_protocol or exec to that URL.
func StartPgBouncer(t testing.TB, dsn string) string {
	t.Helper()
	require.NoError(t, checkPostgresURL(dsn))
	target, err := pgconn.ParseConfig(dsn)
	require.NoError(t, err)
	program, err := findProgram("pgbouncer", "/usr/sbin")
	require.NoError(t, err)

	d := testDaemon(t, "pgbouncer", syscall.SIGKILL)
	require.NoError(t, d.writeFile("users.txt", fmt.Sprintf("%q %q\n", target.User, target.Password)))
	require.NoError(t, d.writeFile("pgbouncer.ini", fmt.Sprintf(pgBouncerConfig, target.Host, target.Port, d.port)))
	pooled := Redirect(t, dsn, d.addr())
	ready := func(ctx context.Context) error { return execOnce(ctx, pooled, "SELECT 1") }
	require.NoError(t, d.start(t.Context(), ready, program, "pgbouncer.ini"))
	return pooled
}
