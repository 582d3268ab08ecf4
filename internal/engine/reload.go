package engine

import (
	"context"
	"time"

	"github.com/cacheplugin/cacheplugin/consistency"
	"github.com/cacheplugin/cacheplugin/internal/wait"
)

const (
	reloadLimit = time.Minute
	// checkEvery paces the reloads that only a suspicion asks for, or that follow a failure.
	checkEvery = time.Second
)

// A reload is one reading of the catalog, in the background.
type reload struct {
	done      chan struct{}
	waitUntil time.Time
}

// current returns a view, and a catalog that is right for it. If there is no
// such pair it returns the last catalog and false.
func (e *Engine) current(ctx context.Context) (consistency.View, *catalog, bool) {
	return e.currentFor(ctx, false)
}

// currentFor does not keep a read waiting for the check that follows a new epoch,
// which the whole fleet makes at once. The read has only a hit to lose.
func (e *Engine) currentFor(ctx context.Context, read bool) (consistency.View, *catalog, bool) {
	if e.closed.Load() {
		return consistency.View{}, e.catalog.Load(), false
	}
	view, ok := e.node.View(ctx)
	c := e.catalog.Load()
	if !ok || view.SchemaValid(c.stamp()) {
		return view, c, ok && !e.watcher.overdue(view)
	}
	if view.SchemaFenced() {
		e.node.Settle(ctx)
	} else if read && view.Stamp().Epoch != c.stamp().Epoch {
		e.startReload(view.Stamp(), false)
		return view, c, false
	}
	// A reload that is under way may have begun before the last change.
	for try := 0; try < 2 && !view.SchemaFenced() && !view.SchemaValid(c.stamp()); try++ {
		e.reload(ctx, view.Stamp(), false)
		c = e.catalog.Load()
	}
	return view, c, view.SchemaValid(c.stamp()) && !e.watcher.overdue(view)
}

// reload is startReload, and waits a little for the outcome.
func (e *Engine) reload(ctx context.Context, stamp consistency.Stamp, suspected bool) {
	if r := e.startReload(stamp, suspected); r != nil {
		wait.For(ctx, r.done, time.Until(r.waitUntil))
	}
}

// startReload reads the catalog, unless that is under way. A mere suspicion that it
// is out of date is followed up once a second.
func (e *Engine) startReload(stamp consistency.Stamp, suspected bool) *reload {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.reloading == nil && (!suspected || time.Since(e.checkedAt) > checkEvery) {
		r := &reload{make(chan struct{}), time.Now().Add(e.config.RedisTimeout)}
		if e.goLocked(func(ctx context.Context) { e.runReload(ctx, r, stamp, suspected) }) {
			e.reloading = r
		}
	}
	return e.reloading
}

func (e *Engine) runReload(background context.Context, r *reload, stamp consistency.Stamp, suspected bool) {
	defer func() {
		e.mu.Lock()
		defer e.mu.Unlock()
		if e.reloading = nil; suspected {
			e.checkedAt = time.Now()
		}
		close(r.done)
	}()
	ctx, cancel := context.WithTimeout(background, reloadLimit)
	defer cancel()
	// A new epoch, or the second delete of DDL, seldom finds anything changed.
	if c := e.catalog.Load(); c.Current(ctx, e.control) {
		if !suspected {
			c.checked.Store(&stamp)
		}
		return
	}
	err := e.loadCatalog(ctx, stamp, func(misfit error) error {
		e.config.Logger.Warn("cacheplugin: a table's settings no longer fit", "error", misfit)
		return nil
	})
	if err != nil {
		e.failed(err)
		_ = wait.Sleep(ctx, checkEvery) // nothing follows
	}
}
