package testenv_test

import (
	"database/sql"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/cacheplugin/cacheplugin/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func exec(t *testing.T, db *sql.DB, statement string) {
	t.Helper()
	_, err := db.Exec(statement)
	require.NoError(t, err)
}

func scalar[T any](t *testing.T, db *sql.DB, query string) (value T) {
	t.Helper()
	require.NoError(t, db.QueryRow(query).Scan(&value))
	return value
}

func inBackground(work func() error) <-chan error {
	done := make(chan error, 1)
	go func() { done <- work() }()
	return done
}

func TestCounterCountsOnlyTheApplicationsStatements(t *testing.T) {
	for _, mode := range []string{"cache_statement", "simple_protocol"} {
		t.Run(mode, func(t *testing.T) {
			db, counter := testenv.Open(t, testenv.Database(t)+"&default_query_exec_mode="+mode)
			require.NoError(t, db.Ping())
			exec(t, db, testenv.Housekeeping+" SELECT 0")
			exec(t, db, "BEGIN; SELECT 1; COMMIT")

			tx, err := db.Begin()
			require.NoError(t, err)
			prepared, err := tx.Prepare("SELECT 2")
			require.NoError(t, err)
			require.NoError(t, prepared.QueryRow().Scan(new(int)))
			require.NoError(t, tx.Commit())

			assert.Equal(t, []string{"BEGIN; SELECT 1; COMMIT", "SELECT 2"}, counter.Statements())
			assert.Equal(t, 2, counter.Count())
			assert.Equal(t, 1, counter.Peak())

			var received string
			require.NoError(t, db.QueryRow("SELECT current_query() WHERE $1", true).Scan(&received))
			assert.Equal(t, mode == "cache_statement", received == "SELECT current_query() WHERE $1")
		})
	}
}

func TestCounterPeakAndReset(t *testing.T) {
	db, counter := testenv.Open(t, testenv.Database(t))
	open, err := db.Query("SELECT generate_series(1, 3)")
	require.NoError(t, err)
	exec(t, db, "SELECT 1")
	require.NoError(t, open.Close())
	assert.Equal(t, 2, counter.Peak())

	counter.Reset()
	assert.Zero(t, counter.Count())
	assert.Zero(t, counter.Peak())
}

func TestHoldStopsACommitOnEitherSide(t *testing.T) {
	db, counter := testenv.Open(t, testenv.Database(t))
	exec(t, db, "CREATE TABLE items (id int)")
	before, after := counter.HoldBefore("COMMIT"), counter.HoldAfter("COMMIT")

	tx, err := db.BeginTx(t.Context(), &sql.TxOptions{Isolation: sql.LevelReadCommitted})
	require.NoError(t, err)
	_, err = tx.Exec("INSERT INTO items VALUES (1)")
	require.NoError(t, err)
	committed := inBackground(tx.Commit)

	before.Wait(t)
	assert.Equal(t, 0, scalar[int](t, db, "SELECT count(*) FROM items"))
	before.Release()
	after.Wait(t)
	assert.Equal(t, 1, scalar[int](t, db, "SELECT count(*) FROM items"))
	assert.Empty(t, committed)
	after.Release()
	require.NoError(t, <-committed)
}

func TestHoldKeepsAReaderOnTheOldRow(t *testing.T) {
	db, counter := testenv.Open(t, testenv.Database(t))
	exec(t, db, "CREATE TABLE items AS SELECT 1 AS id")
	hold := counter.HoldAfter("from items")
	exec(t, db, testenv.Housekeeping+" SELECT id FROM items")

	var id int
	read := inBackground(func() error { return db.QueryRow("SELECT id FROM items").Scan(&id) })
	hold.Wait(t)
	exec(t, db, "UPDATE items SET id = 2")
	assert.Empty(t, read)
	hold.Release()
	require.NoError(t, <-read)
	assert.Equal(t, 1, id)
}
