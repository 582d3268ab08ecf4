package testenv

import (
	"context"
	"database/sql"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/stdlib"
	"github.com/stretchr/testify/require"
)

// Housekeeping is the comment that starts the plugin's own statements.
const Housekeeping = "/* cacheplugin */"

var transactionControl = regexp.MustCompile(`(?i)^\s*(begin|start\s+transaction|commit|rollback)\b[^;]*[;\s]*$`)

// A Counter watches the statements that a pool sends to PostgreSQL. It counts
// all but BEGIN, COMMIT, ROLLBACK, pings and the plugin's housekeeping.
type Counter struct {
	mu         sync.Mutex
	statements []string
	running    int
	peak       int
	holds      []*Hold
}

// Connect returns a pool of pgx connections and the Counter that watches it.
func Connect(dsn string, options ...stdlib.OptionOpenDB) (*sql.DB, *Counter, error) {
	config, err := pgx.ParseConfig(dsn)
	if err != nil {
		return nil, nil, err
	}
	counter := new(Counter)
	config.Tracer = tracer{counter}
	return stdlib.OpenDB(*config, options...), counter, nil
}

// Open is [Connect] for a test. When the test ends, it releases every hold and
// closes the pool.
func Open(t testing.TB, dsn string, options ...stdlib.OptionOpenDB) (*sql.DB, *Counter) {
	t.Helper()
	db, counter, err := Connect(dsn, options...)
	require.NoError(t, err)
	t.Cleanup(func() {
		counter.releaseAll()
		// Closing reports connections that the test broke on purpose.
		_ = db.Close()
	})
	return db, counter
}

// Count returns the number of statements since the last Reset.
func (c *Counter) Count() int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return len(c.statements)
}

// Statements returns the SQL of the statements that Count counts, oldest first.
func (c *Counter) Statements() []string {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Clone(c.statements)
}

// Peak returns the most statements that ran at once since the last Reset.
func (c *Counter) Peak() int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.peak
}

// Reset forgets the statements so far. Holds stay as they are.
func (c *Counter) Reset() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.statements, c.peak = nil, c.running
}

func (c *Counter) started(statement string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.statements = append(c.statements, statement)
	c.running++
	c.peak = max(c.peak, c.running)
}

func (c *Counter) finished() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.running--
}

func isHousekeeping(statement string) bool {
	return strings.HasPrefix(strings.TrimSpace(statement), Housekeeping)
}

// tracer keeps pgx's callbacks out of Counter's methods.
type tracer struct{ counter *Counter }

type traceKey struct{}

type trace struct {
	statement string
	counted   bool
}

func (t tracer) TraceQueryStart(ctx context.Context, _ *pgx.Conn, data pgx.TraceQueryStartData) context.Context {
	t.counter.pause(ctx, beforeSend, data.SQL)
	counted := !isHousekeeping(data.SQL) && !transactionControl.MatchString(data.SQL)
	if counted {
		t.counter.started(data.SQL)
	}
	return context.WithValue(ctx, traceKey{}, trace{data.SQL, counted})
}

func (t tracer) TraceQueryEnd(ctx context.Context, _ *pgx.Conn, _ pgx.TraceQueryEndData) {
	ended := ctx.Value(traceKey{}).(trace)
	if ended.counted {
		t.counter.finished()
	}
	t.counter.pause(ctx, afterRead, ended.statement)
}
