package postgres

import (
	"context"
	"database/sql"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/cacheplugin/cacheplugin/internal/wait"
)

// An XID is a transaction's id. Zero is no transaction.
type XID uint64

// A RowQuerier is a transaction or a single connection.
type RowQuerier interface {
	QueryRowContext(ctx context.Context, query string, args ...any) *sql.Row
}

// CurrentXID returns the id of the transaction that is open on conn, if it has written.
func CurrentXID(ctx context.Context, conn RowQuerier) (xid XID, err error) {
	err = conn.QueryRowContext(ctx, `/* cacheplugin */ SELECT coalesce(pg_current_xact_id_if_assigned()::text, '0')`).Scan(&xid)
	return xid, err
}

// Transactions tells when transactions on other connections have ended, and are
// visible if they committed.
type Transactions struct {
	lifetime context.Context
	db       *sql.DB

	mu      sync.Mutex
	waiting map[chan struct{}]XID
}

// NewTransactions returns a watcher that polls db, only while someone is waiting.
func NewTransactions(lifetime context.Context, db *sql.DB) *Transactions {
	return &Transactions{lifetime: lifetime, db: db, waiting: map[chan struct{}]XID{}}
}

// Ended returns a channel that is closed once the transaction has ended.
func (t *Transactions) Ended(xid XID) <-chan struct{} {
	t.mu.Lock()
	defer t.mu.Unlock()
	ended := make(chan struct{})
	if t.waiting[ended] = xid; len(t.waiting) == 1 {
		go t.watch()
	}
	return ended
}

// AllEnded returns a channel that is closed once every session of this database
// has left the statement or transaction that it is in now. It stands in for
// Ended when a connection is lost before it could name its transaction.
func (t *Transactions) AllEnded() <-chan struct{} {
	ended := make(chan struct{})
	go func() {
		// Every transaction, with an id yet or not, holds the lock on its virtual id.
		const running = `/* cacheplugin */ SELECT coalesce(string_agg(l.virtualxid, ' '), '')
			FROM pg_catalog.pg_locks l JOIN pg_catalog.pg_stat_activity a USING (pid)
			WHERE l.locktype = 'virtualxid' AND l.mode = 'ExclusiveLock' AND l.pid <> pg_backend_pid()
			  AND a.datname = current_database() AND a.usesysid IS NOT NULL
			  AND ($1::text = '' OR l.virtualxid = ANY (string_to_array($1::text, ' ')))`
		var left string
		t.poll(func(ctx context.Context) bool {
			still, err := t.stillRunning(ctx, running, left)
			if err != nil {
				return false
			}
			left = still
			done := left == ""
			if done {
				close(ended)
			}
			return done
		})
	}()
	return ended
}

func (t *Transactions) watch() {
	t.poll(func(ctx context.Context) bool {
		t.mu.Lock()
		asked := make(map[chan struct{}]string, len(t.waiting))
		var list []string
		for ended, xid := range t.waiting {
			asked[ended] = strconv.FormatUint(uint64(xid), 10)
			list = append(list, asked[ended])
		}
		t.mu.Unlock()

		// A transaction holds the lock on its id until its commit is visible. Unlike
		// pg_xact_status, this does not fail on an id that a restored server has not reached.
		const running = `/* cacheplugin */ SELECT ' ' || coalesce(string_agg(x, ' '), '') || ' '
			FROM unnest(string_to_array($1::text, ' ')) x WHERE (x::numeric % 4294967296)::text IN
			  (SELECT transactionid::text FROM pg_catalog.pg_locks WHERE locktype = 'transactionid' AND mode = 'ExclusiveLock')`
		left, err := t.stillRunning(ctx, running, strings.Join(list, " "))
		if err != nil {
			return false
		}
		t.mu.Lock()
		defer t.mu.Unlock()
		for ended, xid := range asked {
			if !strings.Contains(left, " "+xid+" ") {
				close(ended)
				delete(t.waiting, ended)
			}
		}
		return len(t.waiting) == 0
	})
}

// stillRunning asks which of a list of transactions are left. None outlives its database.
func (t *Transactions) stillRunning(ctx context.Context, query, list string) (left string, err error) {
	if err = t.db.QueryRowContext(ctx, query, list).Scan(&left); hasCode(err, undefinedDatabase) {
		return "", nil
	}
	return left, err
}

// poll calls check, less and less often, until it reports that it is done.
func (t *Transactions) poll(check func(context.Context) bool) {
	for pause := 2 * time.Millisecond; wait.Sleep(t.lifetime, pause) == nil; pause = min(2*pause, 50*time.Millisecond) {
		ctx, cancel := context.WithTimeout(t.lifetime, 5*time.Second)
		done := check(ctx)
		cancel()
		if done {
			return
		}
	}
}
