package engine

import (
	"context"
	"math/rand/v2"

	"github.com/cacheplugin/cacheplugin/internal/store"
)

func (e *Engine) verifies() bool {
	return e.config.Shadow || e.config.Verify > 0 && rand.Float64() < e.config.Verify
}

// verify answers from the database, and compares that with what the cache said.
// A write to the same rows meanwhile explains any difference, and raises no alarm.
func (e *Engine) verify(ctx context.Context, q *Query, slot store.Slot, cached store.Result) (store.Result, error) {
	stamp := slot.View.Stamp()
	if cached.Entry != nil {
		stamp = cached.Entry.Stamp
	}
	actual, err := e.store.Load(ctx, e.loader(*q, q.SQL, true))
	if err != nil || actual.Rest != nil || cached.State == store.Stale {
		return actual, err
	}
	q.counters.verified.Add(1)
	if actual.Rows.SameRows(cached.Rows) || q.Arbitrary && actual.Rows.Rows == cached.Rows.Rows {
		return actual, nil
	}
	if view, ok := e.node.View(ctx); ok && view.Valid(stamp, slot.Deps) {
		q.counters.differences.Add(1)
		e.config.Logger.Warn("cacheplugin: a cached result differs from the database; was it written from outside?",
			"tables", q.counters.tables, "cached_rows", cached.Rows.Rows, "actual_rows", actual.Rows.Rows)
		e.store.Drop(&slot)
	}
	return actual, nil
}
