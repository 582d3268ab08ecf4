package testenv_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/cacheplugin/cacheplugin/internal/testenv"
)

// rowCount uses a new pool, because a restart breaks the connections of an old one.
func rowCount(t *testing.T, server *testenv.Postgres, table string) int {
	t.Helper()
	db, _ := testenv.Open(t, server.DSN)
	return scalar[int](t, db, "SELECT count(*) FROM "+table)
}

func TestPostgresRestoreCloneAndCrash(t *testing.T) {
	t.Parallel()
	server := testenv.StartPostgres(t, "work_mem=5MB")
	assert.Equal(t, 1, rowCount(t, server, "pg_settings WHERE name = 'work_mem' AND setting = '5120'"))
	server.Exec(t, "CREATE UNLOGGED TABLE items AS SELECT 1 AS id")
	backup := server.Backup(t)
	server.Exec(t, "INSERT INTO items VALUES (2)")
	server.Restart(t)
	clone := server.Clone(t)

	server.Restore(t, backup)
	assert.Equal(t, 1, rowCount(t, server, "items"))
	assert.Equal(t, 2, rowCount(t, clone, "items"))

	server.Crash(t)
	server.Start(t)
	assert.Equal(t, 0, rowCount(t, server, "items"))
}

func TestCommitWaitsForASynchronousStandby(t *testing.T) {
	t.Parallel()
	primary := testenv.StartPostgres(t)
	primary.Exec(t, "CREATE TABLE items (id int)")
	standby := primary.Standby(t)
	primary.Synchronous(t)
	standby.Stop(t)

	db, _ := testenv.Open(t, primary.DSN)
	inserted := inBackground(func() error {
		_, err := db.ExecContext(t.Context(), "INSERT INTO items VALUES (1)")
		return err
	})
	require.Eventually(t, func() bool {
		return db.QueryRow("SELECT 1 FROM pg_stat_activity WHERE wait_event = 'SyncRep'").Scan(new(int)) == nil
	}, time.Minute, 10*time.Millisecond)
	standby.Start(t)
	require.NoError(t, <-inserted)

	primary.AwaitStandbys(t)
	standby.Promote(t)
	standby.Exec(t, "INSERT INTO items VALUES (2)")
	assert.Equal(t, 2, rowCount(t, standby, "items"))
}

func TestPgBouncerSharesAServerConnection(t *testing.T) {
	t.Parallel()
	dsn := testenv.StartPgBouncer(t, testenv.Database(t)) + "&default_query_exec_mode=simple_protocol"
	first, _ := testenv.Open(t, dsn)
	second, _ := testenv.Open(t, dsn)
	assert.Equal(t, scalar[int](t, first, "SELECT pg_backend_pid()"), scalar[int](t, second, "SELECT pg_backend_pid()"))
}
