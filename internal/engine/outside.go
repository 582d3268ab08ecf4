package engine

import (
	"context"
	"database/sql"
	"log/slog"

	"github.com/cacheplugin/cacheplugin/internal/postgres/plan"
)

// newest returns the catalog, after reloading it if it is known to be out of date.
func (e *Engine) newest(ctx context.Context) *catalog {
	c := e.catalog.Load()
	if e.node.SchemaMoved(c.stamp()) {
		_, c, _ = e.current(ctx)
	}
	return c
}

// BeginOutside returns the catalog by which to add a change feed's transaction to pending.
func (e *Engine) BeginOutside(ctx context.Context, pending *Pending) *plan.Catalog {
	c := e.newest(ctx)
	pending.basis = c.stamp()
	return c.Catalog
}

// AnnounceOutside reports commits that a change feed has seen, and that are visible.
// The watcher then leaves their tables to the feed.
func (e *Engine) AnnounceOutside(ctx context.Context, pending *Pending) error {
	if !pending.Changes.Everything() {
		e.attempts.note(&pending.Changes)
	}
	return e.node.InvalidateOnce(ctx, &pending.Changes, pending.basis)
}

// Control is the pool for the plugin's own statements.
func (e *Engine) Control() *sql.DB { return e.control }

// Logger is the logger that the plugin was given.
func (e *Engine) Logger() *slog.Logger { return e.config.Logger }
