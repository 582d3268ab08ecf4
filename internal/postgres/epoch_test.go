package postgres

import (
	"context"
	"database/sql"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/cacheplugin/cacheplugin/consistency"
	"github.com/cacheplugin/cacheplugin/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// A row is an installed epoch row, whose home is "a".
type row struct {
	*Epoch
	t     *testing.T
	first consistency.Grant
}

func newRow(t *testing.T) *row {
	db, _ := testenv.Open(t, testenv.Database(t))
	r := &row{Epoch: NewEpoch(db, "public"), t: t}
	require.NoError(t, r.Install(t.Context()))
	r.first = r.ask("a", "")
	return r
}

func (r *row) ask(history, closing string) consistency.Grant {
	r.t.Helper()
	grant, err := r.Renew(r.t.Context(), consistency.Request{History: history, Close: closing})
	require.NoError(r.t, err)
	return grant
}

func mustExec(t *testing.T, db execer, statement string) {
	t.Helper()
	_, err := db.ExecContext(t.Context(), statement)
	require.NoError(t, err)
}

// age moves the row's times back, as if that much time had passed.
func (r *row) age(d time.Duration) {
	by := " - interval '" + d.String() + "'"
	mustExec(r.t, r.db, "UPDATE "+EpochTable+" SET leased_until = leased_until"+by+
		", closed_until = closed_until"+by+", drained_at = drained_at"+by)
}

// sameMoment allows for the rounding of seconds since 1970 to a float.
func sameMoment(t *testing.T, want, got time.Duration) {
	t.Helper()
	assert.InDelta(t, want, got, float64(10*time.Microsecond))
}

func TestANewTableOpensAtOnce(t *testing.T) {
	first := newRow(t).first
	assert.Equal(t, "a", first.Home)
	assert.LessOrEqual(t, first.Closed, time.Duration(0))
	assert.Equal(t, consistency.EpochLease, first.Leased)
	assert.NotZero(t, first.Secret)
}

func TestTheHomeMovesOnlyWhenNobodyConfirmsIt(t *testing.T) {
	r := newRow(t)
	r.age(-time.Minute)
	kept := r.ask("b", "")
	assert.Equal(t, "a", kept.Home)
	assert.Equal(t, r.first.Epoch, kept.Epoch)

	r.age(time.Minute + consistency.EpochLease)
	last := r.ask("", "")
	moved := r.ask("b", "")
	assert.Equal(t, "b", moved.Home)
	assert.NotEqual(t, r.first.Epoch, moved.Epoch)
	sameMoment(t, last.Now+last.Leased+consistency.FenceLease, moved.Now+moved.Closed)
}

func TestAllWritersOfAClosureWaitForTheSameMoment(t *testing.T) {
	r := newRow(t)
	closed := r.ask("", "a reason")
	assert.NotEqual(t, r.first.Epoch, closed.Epoch)
	assert.Contains(t, closed.Reason, "a reason")
	sameMoment(t, r.first.Now+r.first.Leased, closed.Now+closed.Draining)

	r.age(consistency.RenewEvery)
	extended := r.ask("a", "another")
	assert.Equal(t, closed.Epoch, extended.Epoch)
	assert.Equal(t, consistency.FenceLease, extended.Closed)
	sameMoment(t, closed.Now+closed.Draining-consistency.RenewEvery, extended.Now+extended.Draining)

	r.age(consistency.FenceLease)
	assert.NotEqual(t, closed.Epoch, r.ask("", "a reason").Epoch, "a closure that has expired is not extended")
}

func TestALostRowCountsAsALeaseJustGranted(t *testing.T) {
	for _, loss := range []string{
		"DELETE FROM " + EpochTable, "TRUNCATE " + EpochTable, "DROP TABLE " + EpochTable,
		"UPDATE " + EpochTable + " SET owner = 'another database'",
	} {
		t.Run(loss, func(t *testing.T) {
			r := newRow(t)
			mustExec(t, r.db, loss)
			grant := r.ask("a", "")
			assert.NotEqual(t, r.first.Epoch, grant.Epoch)
			assert.NotEqual(t, r.first.Secret, grant.Secret)
			assert.Greater(t, grant.Now+grant.Draining, r.first.Now+r.first.Leased)
			assert.Greater(t, grant.Now+grant.Closed, r.first.Now+r.first.Leased+consistency.FenceLease)
		})
	}
}

// A renewal that read the row as open while a closure was being committed would
// hold a lease that the closure does not wait for.
func TestNoLeaseOutlastsTheDrainOfItsEpoch(t *testing.T) {
	r := newRow(t)
	for range 20 {
		r.age(time.Minute)
		grants := make([]consistency.Grant, 6)
		var racing sync.WaitGroup
		for i := range grants {
			racing.Go(func() { grants[i] = r.ask("a", []string{"", "", "closing"}[i%3]) })
		}
		racing.Wait()
		closure := grants[2]
		require.Equal(t, closure.Epoch, grants[5].Epoch)
		for _, grant := range grants {
			if grant.Closed <= 0 {
				require.LessOrEqual(t, grant.Now+grant.Leased, closure.Now+closure.Draining+10*time.Microsecond)
			}
		}
	}
}

func TestProcessesMayInstallTogether(t *testing.T) {
	db, _ := testenv.Open(t, testenv.Database(t))
	var racing sync.WaitGroup
	for range 8 {
		racing.Go(func() { assert.NoError(t, NewEpoch(db, "public").Install(t.Context())) })
	}
	racing.Wait()
}

func TestASwitchedOffCacheStaysClosed(t *testing.T) {
	r := newRow(t)
	_, err := r.Switch(t.Context(), true)
	require.NoError(t, err)
	r.age(time.Minute)
	assert.Positive(t, r.ask("a", "").Closed)
	_, err = r.Switch(t.Context(), false)
	require.NoError(t, err)
	r.age(time.Minute)
	assert.Negative(t, r.ask("a", "").Closed)
}

func TestATransactionHasNotEndedUntilItCommits(t *testing.T) {
	db, _ := testenv.Open(t, testenv.Database(t))
	mustExec(t, db, "CREATE TABLE t (n int)")
	watcher := NewTransactions(t.Context(), db)
	tx, err := db.Begin()
	require.NoError(t, err)
	mustExec(t, tx, "INSERT INTO t VALUES (1)")
	xid, err := CurrentXID(t.Context(), tx)
	require.NoError(t, err)

	ended, allEnded := watcher.Ended(xid), watcher.AllEnded()
	for range 5 {
		<-watcher.Ended(xid + 1_000_000) // a poll has come back
	}
	select {
	case <-ended:
		t.Fatal("Ended before the commit")
	case <-allEnded:
		t.Fatal("AllEnded before the commit")
	default:
	}
	require.NoError(t, tx.Commit())
	<-ended
	<-allEnded
}

func TestOnlyAnAnsweredCommitIsSettled(t *testing.T) {
	server := testenv.StartPostgres(t)
	proxy := testenv.NewProxy(t, server.Addr)
	db, _ := testenv.Open(t, testenv.Redirect(t, server.DSN, proxy.Addr))
	mustExec(t, db, "CREATE TABLE t (n int UNIQUE DEFERRABLE INITIALLY DEFERRED)")
	commit := func(ctx context.Context, before func(*sql.Tx)) error {
		tx, err := db.BeginTx(ctx, nil)
		require.NoError(t, err)
		before(tx)
		err = tx.Commit()
		require.Error(t, err)
		return err
	}

	assert.True(t, Settled(commit(t.Context(), func(tx *sql.Tx) { mustExec(t, tx, "INSERT INTO t VALUES (1), (1)") })))
	assert.False(t, Settled(commit(t.Context(), func(*sql.Tx) { proxy.DropReply("COMMIT\x00") })))
}

// BenchmarkRenew measures how many renewals the one row can take. An active process makes one every RenewEvery.
func BenchmarkRenew(b *testing.B) {
	db, _ := testenv.Open(b, testenv.Database(b))
	db.SetMaxIdleConns(64)
	epoch := NewEpoch(db, "public")
	require.NoError(b, epoch.Install(b.Context()))
	b.SetParallelism(4)
	b.ResetTimer()
	b.RunParallel(func(pb *testing.PB) {
		for pb.Next() {
			_, err := epoch.Renew(b.Context(), consistency.Request{History: "a"})
			assert.NoError(b, err)
		}
	})
}
