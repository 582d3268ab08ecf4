package engine

import (
	"context"
	"sync"
	"time"

	"github.com/cacheplugin/cacheplugin/consistency"
	"github.com/cacheplugin/cacheplugin/internal/store"
)

// A Trail is what the cacheable reads of one run of a function depend on, and when
// the first of their entries should be replaced.
type Trail struct {
	maxAge time.Duration

	mu     sync.Mutex // the function may read from several goroutines
	deps   []consistency.Dependency
	due    consistency.Time
	reads  int
	failed bool
}

// Cached reports whether any read was one that the cache keeps.
func (t *Trail) Cached() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.reads > 0
}

func (e *Engine) readOnTrail(ctx context.Context, q *Query) (store.Result, error) {
	options, t := *q.Options, q.Options.Trail
	options.Trail, q.Options = nil, &options
	result, err := e.Read(ctx, q)

	t.mu.Lock()
	defer t.mu.Unlock()
	t.failed = t.failed || err != nil
	if err != nil || result.Rows == nil || result.Rest != nil || result.Private {
		return result, err
	}
	values, _ := reduceAll(q.Args) // they made a key
	deps, ok := q.Dependencies(values)
	if !ok {
		return result, nil
	}
	// Halfway through its life, an entry has time for a slow load, and no reader refreshes it yet.
	lifetime := e.lifetime(q)
	due := e.node.Now() + min(t.maxAge, lifetime.EmptyTTL/2)
	if result.Entry != nil {
		loadedAt, expiry, byDeadline := result.Entry.Span(&lifetime)
		if due = loadedAt + min(t.maxAge, (expiry-loadedAt)/2); byDeadline {
			due = min(loadedAt+t.maxAge, expiry)
		}
	}
	if t.reads++; t.reads == 1 || due < t.due {
		t.due = due
	}
	t.deps = append(t.deps, deps...)
	return result, nil
}
