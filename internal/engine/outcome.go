package engine

import (
	"cmp"
	"context"

	"github.com/cacheplugin/cacheplugin/internal/postgres/plan"
	"github.com/cacheplugin/cacheplugin/internal/store"
)

// An Outcome is how one read was answered.
type Outcome struct {
	Origin store.Origin
	Stale  bool
	Bypass plan.Reason // why the cache left it to the database, if it did
}

// An Observer is told of each read, on the reader's goroutine and under its context.
type Observer func(context.Context, Outcome)

// Observe sets the engine's one observer.
func (e *Engine) Observe(observer Observer) { e.observer.Store(&observer) }

// Observed reports whether there is anyone to [Engine.Report] to.
func (e *Engine) Observed() bool { return e.observer.Load() != nil }

// Report tells the observer what became of q, unless that turned out to be a write.
func (e *Engine) Report(ctx context.Context, q *Query, result store.Result) {
	if q.Write == plan.None {
		(*e.observer.Load())(ctx, Outcome{result.Origin, result.State == store.Stale, cmp.Or(q.bypassed, q.Bypass)})
	}
}

// Count notes that this read was bypassed.
func (q *Query) Count(reason plan.Reason) {
	q.bypassed = reason
	q.Statement.Count(reason)
}
