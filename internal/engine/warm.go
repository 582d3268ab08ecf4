package engine

import (
	"context"
	"fmt"
	"time"

	"github.com/cacheplugin/cacheplugin/consistency"
	"github.com/cacheplugin/cacheplugin/internal/wait"
)

const (
	// keepTick is how often a kept query is checked, and the least rest between its runs.
	keepTick = 100 * time.Millisecond
	// A kept query that fails, or caches nothing, rests for twice as long each time.
	firstRest, longestRest = time.Second, time.Minute
	// servingWait is how long a warm-up waits for a cache that is not serving.
	servingWait = 10 * time.Second
)

// A Run makes reads under an option, which it applies to them all.
type Run func(ctx context.Context, option func(*Options)) error

// Reload returns an option that replaces whatever is cached by now, once the cache serves.
func (e *Engine) Reload(ctx context.Context) (func(*Options), error) {
	for giveUp := time.Now().Add(servingWait); ; _ = wait.Sleep(ctx, 5*time.Millisecond) {
		view, _, ok := e.current(ctx)
		switch {
		case ctx.Err() != nil:
			return nil, ctx.Err()
		case ok:
			e.node.Settle(ctx)
			return func(o *Options) { o.Eager, o.NotBefore = true, view.Now() }, nil
		case e.closed.Load():
			return nil, errClosed
		case time.Now().After(giveUp):
			return nil, fmt.Errorf("cacheplugin: the cache is not serving: %s", e.notReady(ctx))
		}
	}
}

// KeepWarm repeats run in the background, until ctx ends or Close, whenever what it
// read has been written, is older than every, or is halfway to its expiry. Every process
// that keeps it sees the same entries, so they run together, and the mutex lets one load.
func (e *Engine) KeepWarm(ctx context.Context, name string, every time.Duration, run Run) {
	e.Go(func(background context.Context) {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		defer context.AfterFunc(background, cancel)()
		k := keptQuery{Engine: e, name: name, every: every, run: run}
		for ctx.Err() == nil {
			rest := k.step(ctx)
			// On a common beat, all kept queries share one call to Redis.
			_ = wait.Sleep(ctx, time.Until(time.Now().Add(rest).Truncate(keepTick).Add(keepTick)))
		}
	})
}

type keptQuery struct {
	*Engine
	name  string
	every time.Duration
	run   Run

	// Of the last run.
	stamp consistency.Stamp
	deps  []consistency.Dependency
	due   consistency.Time
	ended consistency.Time
	rest  time.Duration // not zero if it failed
}

// step runs the query if there is a reason to, and returns how long to rest.
func (k *keptQuery) step(ctx context.Context) time.Duration {
	view, _, ok := k.current(ctx)
	if !ok { // nothing would be kept
		return 0
	}
	due := view.Now() >= k.due
	if k.meetsFence(view, k.deps) || !due && view.Valid(k.stamp, k.deps) {
		return 0
	}
	trail, stamp, notBefore := &Trail{maxAge: k.every}, view.Stamp(), consistency.Time(0)
	if due {
		notBefore = k.ended // what another process has reloaded since will do
	}
	err := k.run(ctx, func(o *Options) { o.Eager, o.NotBefore, o.Trail = true, notBefore, trail })

	trail.mu.Lock()
	defer trail.mu.Unlock()
	if ctx.Err() == nil && (trail.failed || trail.reads == 0) {
		if k.rest == 0 {
			k.config.Logger.Warn("cacheplugin: a query is not kept warm", "query", k.name, "failed", err != nil, "cacheable", trail.reads > 0)
		}
		k.rest = min(max(2*k.rest, firstRest), max(longestRest, k.every))
		return k.rest
	}
	k.stamp, k.deps, k.due, k.ended, k.rest = stamp, trail.deps, trail.due, k.node.Now(), 0
	return k.ended - view.Now() // a table that is always being written gets a load half of the time at most
}
