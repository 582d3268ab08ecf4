package testenv

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"syscall"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"
)

// Postgres is a native PostgreSQL that belongs to one test, which may break it.
type Postgres struct {
	// Addr is the server's host:port, and DSN the URL of an empty database as a
	// superuser. Both stay the same across restarts.
	Addr, DSN string

	daemon   *daemon
	settings []string
}

// A Backup is a copy of a stopped server's data directory.
type Backup struct{ dir string }

// StartPostgres starts a server with the given name=value settings on top of
// the shared server's. It is removed when the test ends.
func StartPostgres(t testing.TB, settings ...string) *Postgres {
	t.Helper()
	p := newPostgres(t, slices.Concat(testSettings, settings))
	require.NoError(t, initdb(t.Context(), p.daemon))
	p.Start(t)
	return p
}

func newPostgres(t testing.TB, settings []string) *Postgres {
	t.Helper()
	d := testDaemon(t, "postgres", syscall.SIGQUIT)
	return &Postgres{Addr: d.addr(), DSN: superuserDSN(d.addr()), daemon: d, settings: settings}
}

// Start starts a stopped server and waits until it accepts connections.
func (p *Postgres) Start(t testing.TB) {
	t.Helper()
	require.NoError(t, launchPostgres(context.Background(), p.daemon, p.settings))
}

// Stop ends every session and shuts down cleanly.
func (p *Postgres) Stop(t testing.TB) {
	t.Helper()
	require.NoError(t, p.daemon.stop(syscall.SIGINT))
}

// Restart is Stop, then Start.
func (p *Postgres) Restart(t testing.TB) {
	t.Helper()
	p.Stop(t)
	p.Start(t)
}

// Crash stops the server with no checkpoint. The next Start recovers from the
// WAL, and empties unlogged tables.
func (p *Postgres) Crash(t testing.TB) {
	t.Helper()
	require.NoError(t, p.daemon.stop(syscall.SIGQUIT))
}

// Backup stops the server, copies its data, and starts it again. Unlogged
// tables keep their rows in the copy.
func (p *Postgres) Backup(t testing.TB) Backup {
	t.Helper()
	p.Stop(t)
	dir, err := os.MkdirTemp(p.daemon.dir, "backup")
	require.NoError(t, err)
	require.NoError(t, p.daemon.own(dir))
	require.NoError(t, p.daemon.run(t.Context(), "cp", "-Rp", "data/.", dir))
	p.Start(t)
	return Backup{dir}
}

// Restore stops the server, replaces its data, and starts it again.
func (p *Postgres) Restore(t testing.TB, backup Backup) {
	t.Helper()
	p.Stop(t)
	require.NoError(t, os.RemoveAll(p.daemon.path("data")))
	require.NoError(t, p.daemon.run(t.Context(), "cp", "-Rp", backup.dir, "data"))
	p.Start(t)
}

// Clone starts an independent server from a [Postgres.Backup] of p.
func (p *Postgres) Clone(t testing.TB) *Postgres {
	t.Helper()
	clone := newPostgres(t, p.settings)
	clone.Restore(t, p.Backup(t))
	return clone
}

// Standby starts a read-only server that streams from p.
func (p *Postgres) Standby(t testing.TB) *Postgres {
	t.Helper()
	standby := newPostgres(t, p.settings)
	program, err := postgresProgram("pg_basebackup")
	require.NoError(t, err)
	require.NoError(t, standby.daemon.run(t.Context(), program,
		"--dbname="+p.DSN, "--pgdata=data", "--write-recovery-conf", "--checkpoint=fast", "--no-sync"))
	standby.Start(t)
	p.AwaitStandbys(t)
	return standby
}

// AwaitStandbys waits until p has a standby, and every connected one shows all
// that p has committed.
func (p *Postgres) AwaitStandbys(t testing.TB) {
	t.Helper()
	var position string
	require.NoError(t, p.query(t.Context(), "SELECT pg_current_wal_lsn()::text", &position))
	p.await(t, "SELECT bool_and(state = 'streaming' AND replay_lsn >= '"+position+"') FROM pg_stat_replication")
}

// Synchronous makes each commit on p wait for a standby. With the standby
// stopped, COMMIT hangs until it is started again.
func (p *Postgres) Synchronous(t testing.TB) {
	t.Helper()
	p.Exec(t, "ALTER SYSTEM SET synchronous_standby_names = '*'")
	p.Exec(t, "SELECT pg_reload_conf()")
	p.await(t, "SELECT bool_or(sync_state = 'sync') FROM pg_stat_replication")
	// Commits wait only once the checkpointer, too, has read the setting.
	p.Exec(t, "CHECKPOINT")
}

// Promote turns a standby into a primary.
func (p *Postgres) Promote(t testing.TB) {
	t.Helper()
	p.await(t, "SELECT pg_promote()")
}

// Exec runs a statement on a connection of its own: pg_wal_replay_pause(), say,
// to make a standby lag.
func (p *Postgres) Exec(t testing.TB, statement string) {
	t.Helper()
	require.NoError(t, execOnce(t.Context(), p.DSN, statement))
}

func (p *Postgres) await(t testing.TB, condition string) {
	t.Helper()
	await(t, func(ctx context.Context) error {
		var holds *bool
		if err := p.query(ctx, condition, &holds); err != nil || holds != nil && *holds {
			return err
		}
		return fmt.Errorf("still not true: %s", condition)
	})
}

func (p *Postgres) query(ctx context.Context, query string, dest any) error {
	conn, err := pgx.Connect(ctx, p.DSN)
	if err != nil {
		return err
	}
	return errors.Join(conn.QueryRow(ctx, query).Scan(dest), conn.Close(ctx))
}
