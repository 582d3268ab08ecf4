package engine

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/maypok86/otter/v2"

	"github.com/cacheplugin/cacheplugin/consistency"
	"github.com/cacheplugin/cacheplugin/internal/postgres"
	"github.com/cacheplugin/cacheplugin/internal/postgres/plan"
	"github.com/cacheplugin/cacheplugin/internal/store"
	"github.com/cacheplugin/cacheplugin/internal/wait"
)

const (
	// statementBytes bounds the memory of the SQL texts that are remembered with their plans.
	statementBytes = 32 << 20
	reloadLimit    = time.Minute
	// checkEvery paces the reloads that only a suspicion asks for, or that follow a failure.
	checkEvery = time.Second
)

// A catalog is the database's definitions with all that is derived from them.
type catalog struct {
	*plan.Catalog
	checked    atomic.Pointer[consistency.Stamp]
	settings   map[consistency.Tag]*Table
	counters   map[consistency.Tag]*counters
	unread     map[consistency.Tag]*atomic.Int32 // the tables that are not cached here, with their recent commits
	filters    []*filter
	statements *otter.Cache[string, *Statement]
}

// stamp was taken before the catalog was last found current; it is zero if the cache was closed.
func (c *catalog) stamp() consistency.Stamp { return *c.checked.Load() }

// A reload is one reading of the catalog, in the background.
type reload struct {
	done      chan struct{}
	waitUntil time.Time
}

// loadFirstCatalog is the one load on which settings that do not fit are an error.
func (e *Engine) loadFirstCatalog(ctx context.Context) error {
	var stamp consistency.Stamp
	if view, ok := e.node.View(ctx); ok && !view.SchemaFenced() {
		stamp = view.Stamp()
	}
	return e.loadCatalog(ctx, stamp, func(misfit error) error { return misfit })
}

func (e *Engine) loadCatalog(ctx context.Context, stamp consistency.Stamp, onMisfit func(error) error) error {
	loaded, err := plan.Load(ctx, e.control, plan.Options{
		Functions:  e.config.Functions,
		SearchPath: e.sessions.first.Schemas(),
		Uncached:   []string{postgres.EpochTable},
	})
	if err != nil {
		return fmt.Errorf("reading the catalog: %w", err)
	}
	c := &catalog{
		Catalog:  loaded,
		settings: map[consistency.Tag]*Table{},
		counters: map[consistency.Tag]*counters{},
		unread:   map[consistency.Tag]*atomic.Int32{},
		statements: otter.Must(&otter.Options[string, *Statement]{
			Executor:      store.InPlace,
			MaximumWeight: statementBytes,
			Weigher:       func(sql string, _ *Statement) uint32 { return uint32(1024 + 8*len(sql)) },
		}),
	}
	c.checked.Store(&stamp)
	for _, table := range loaded.Tables() {
		c.counters[table.Tag] = e.stats.of(table.Name)
	}
	old := e.catalog.Load()
	for i := range e.config.Tables {
		if misfit := e.applySettings(c, old, &e.config.Tables[i]); misfit != nil {
			if err := onMisfit(fmt.Errorf("Config.Tables[%d]: %w", i, misfit)); err != nil {
				c.closeFilters(old)
				return err
			}
		}
	}
	for _, table := range loaded.Tables() {
		if e.whySkipped(table, c.settings[table.Tag]) != "" {
			c.unread[table.Tag] = new(atomic.Int32)
		}
	}
	e.catalog.Store(c)
	old.closeFilters(c)
	return nil
}

func (e *Engine) applySettings(c, old *catalog, settings *Table) error {
	table, ok := c.Table(settings.Name)
	switch {
	case !ok && settings.MustExist:
		return fmt.Errorf("there is no table %q; give a model instead if it is created later", settings.Name)
	case !ok:
		return nil
	}
	c.settings[table.Tag] = settings
	if settings.Bloom == nil {
		return nil
	}
	f, err := e.filterFor(table, settings.Bloom, old)
	if err == nil {
		c.filters = append(c.filters, f)
	}
	return err
}

// current returns a view, and a catalog that is right for it. If there is no
// such pair it returns the last catalog and false.
func (e *Engine) current(ctx context.Context) (consistency.View, *catalog, bool) {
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
	}
	// A reload that is under way may have begun before the last change.
	for try := 0; try < 2 && !view.SchemaFenced() && !view.SchemaValid(c.stamp()); try++ {
		e.reload(ctx, view.Stamp(), false)
		c = e.catalog.Load()
	}
	return view, c, view.SchemaValid(c.stamp()) && !e.watcher.overdue(view)
}

// reload reads the catalog, unless that is under way, and waits a little for it.
// A mere suspicion that it is out of date is followed up once a second.
func (e *Engine) reload(ctx context.Context, stamp consistency.Stamp, suspected bool) {
	e.mu.Lock()
	r := e.reloading
	if r == nil && (!suspected || time.Since(e.checkedAt) > checkEvery) {
		r = &reload{make(chan struct{}), time.Now().Add(e.config.RedisTimeout)}
		if !e.goLocked(func(ctx context.Context) { e.runReload(ctx, r, stamp, suspected) }) {
			r = nil
		}
		e.reloading = r
	}
	e.mu.Unlock()
	if r != nil {
		wait.For(ctx, r.done, time.Until(r.waitUntil))
	}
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
