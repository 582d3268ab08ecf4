package cacheplugin

import (
	"context"
	"time"

	"gorm.io/gorm/clause"

	"github.com/cacheplugin/cacheplugin/callbacks"
	"github.com/cacheplugin/cacheplugin/internal/engine"
)

var skip callbacks.Option = func(o *engine.Options) { o.Skip = true }

// Skip is a value for db.Clauses that sends a read, and its preloads, to the database.
func Skip() clause.Expression { return skip }

// WithoutCache returns a context under which every read goes to the database.
// Writes under it still invalidate.
func WithoutCache(ctx context.Context) context.Context { return skip.In(ctx) }

// TTL is a value for db.Clauses that replaces the TTL for one read: it takes no
// older result, and its own is kept for that long. If d is not positive it is [Skip].
func TTL(d time.Duration) clause.Expression {
	if d <= 0 {
		return skip
	}
	return callbacks.Option(func(o *engine.Options) { o.TTL = min(d, maxDuration) })
}

// AllowStale is a value for db.Clauses with which a read takes a copy that is at most
// d out of date, rather than wait for the database, while one caller in the fleet
// reloads it. The copy also answers while PostgreSQL is down.
func AllowStale(d time.Duration) clause.Expression {
	return callbacks.Option(func(o *engine.Options) { o.Stale = min(max(d, 0), maxDuration) })
}

// ExpireAt is a value for db.Clauses with which a result that was loaded before at,
// by the database's clock, is not served after it. Each key then has a moment
// within spread for its reload, and callers who come earlier wait for that.
func ExpireAt(at time.Time, spread time.Duration) clause.Expression {
	return callbacks.Option(func(o *engine.Options) { o.ExpireAt, o.Spread = at, min(max(spread, 0), maxDuration) })
}
