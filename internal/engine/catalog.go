package engine

import (
	"context"
	"fmt"
	"sync/atomic"

	"github.com/maypok86/otter/v2"

	"github.com/cacheplugin/cacheplugin/consistency"
	"github.com/cacheplugin/cacheplugin/internal/postgres"
	"github.com/cacheplugin/cacheplugin/internal/postgres/plan"
	"github.com/cacheplugin/cacheplugin/internal/store"
)

// statementBytes bounds the memory of the SQL texts that are remembered with their plans.
const statementBytes = 32 << 20

// A catalog is the database's definitions with all that is derived from them.
type catalog struct {
	*plan.Catalog
	checked    atomic.Pointer[consistency.Stamp]
	settings   map[consistency.Tag]*Table
	counters   map[consistency.Tag]*counters
	unread     map[consistency.Tag]*atomic.Int32 // the tables that are not cached here, with their recent commits
	filters    []*filter
	statements *otter.Cache[string, *Statement]
	numbered   [2048]atomic.Pointer[Statement]
}

// stamp was taken before the catalog was last found current; it is zero if the cache was closed.
func (c *catalog) stamp() consistency.Stamp { return *c.checked.Load() }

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
