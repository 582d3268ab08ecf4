// Package cacheplugin makes a GORM application on PostgreSQL read through process
// memory and Redis, with one line:
//
//	err := db.Use(cacheplugin.New(cacheplugin.Config{Redis: rdb}))
//
// With no other change to the program:
//
//   - Every call returns the value, Error and RowsAffected of plain GORM.
//   - A read that starts after a commit sees it, in every process, for every write
//     made through a *gorm.DB that has the plugin.
//   - When Redis is down, slow, full or wrong, reads and writes go on against the
//     database, and caching resumes by itself.
//   - A read that is not proven cacheable goes to the database.
//
// Writes made without the plugin are seen by the TTL at the latest: normally within
// 15 seconds on a table that the plugin has not written lately, and within a moment
// with package changefeed.
package cacheplugin

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"gorm.io/gorm"

	"github.com/cacheplugin/cacheplugin/callbacks"
	"github.com/cacheplugin/cacheplugin/consistency"
	"github.com/cacheplugin/cacheplugin/internal/engine"
	"github.com/cacheplugin/cacheplugin/internal/wait"
)

// ErrUnprotected is the error of a write that was rolled back because neither Redis
// nor the epoch table could be reached to invalidate the cache. It is safe to retry.
var ErrUnprotected = consistency.ErrUnprotected

var errNotInstalled = errors.New("cacheplugin: the plugin has not been installed with db.Use")

const (
	pluginName = "cacheplugin"
	// installLimit bounds the calls to PostgreSQL that db.Use makes.
	installLimit = time.Minute
)

// A Plugin is the cache of one database. Its methods are safe for concurrent use.
type Plugin struct {
	config Config

	mu        sync.Mutex // held while installing
	installed atomic.Pointer[installation]
}

// New returns a plugin for db.Use, which reports a bad config. It does no I/O.
func New(config Config) *Plugin { return &Plugin{config: config} }

// From returns the plugin that db has, or nil.
func From(db *gorm.DB) *Plugin {
	p, _ := db.Plugins[pluginName].(*Plugin)
	return p
}

// Name implements gorm.Plugin.
func (p *Plugin) Name() string { return pluginName }

// Initialize implements gorm.Plugin. It needs PostgreSQL to answer, but not
// Redis. After an error, db is as it was.
func (p *Plugin) Initialize(db *gorm.DB) (err error) {
	if p.config.Disabled {
		return nil
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	ctx, cancel := context.WithTimeout(context.Background(), installLimit)
	defer cancel()
	switch in := p.installed.Load(); {
	case in == nil:
		if in, err = install(ctx, db, p.config); err == nil {
			p.installed.Store(in)
			go p.closeWith(in)
		}
	case From(db) == p: // dbresolver opens each of its databases with the same plugins
		err = in.attachOther(ctx, db)
	default:
		err = errors.New("this Plugin is in use by another *gorm.DB; call New for each")
	}
	if err != nil {
		return fmt.Errorf("cacheplugin: %w", err)
	}
	return nil
}

// Ready waits until the cache serves and its filters are built. Nothing needs it:
// until then, reads go to the database.
func (p *Plugin) Ready(ctx context.Context) error {
	in, err := p.active()
	if in == nil {
		return err
	}
	return in.engine.Ready(ctx)
}

// Invalidate drops, in every process, what is cached from the given models or
// table names; with none, everything. Call it after writing without the plugin.
func (p *Plugin) Invalidate(ctx context.Context, models ...any) error {
	in, err := p.active()
	if in == nil {
		return err
	}
	tables := make([]string, len(models))
	for i, model := range models {
		if tables[i], _, err = tableOf(in.db, model); err != nil {
			return fmt.Errorf("cacheplugin: %w", err)
		}
	}
	return in.engine.Invalidate(ctx, tables...)
}

// Stats is a snapshot of one process's cache, overall and by table.
type Stats = engine.Stats

// Counts are what happened to the reads and writes of some tables.
type Counts = engine.Counts

// Stats returns this process's counters and state.
func (p *Plugin) Stats() Stats {
	in, err := p.active()
	switch {
	case err != nil:
		return Stats{Reason: "it has not been installed"}
	case in == nil:
		return Stats{Reason: "it is disabled"}
	}
	return in.engine.Stats()
}

// Close stops caching and frees the plugin's goroutines and connections, once the
// commits in flight have ended or ctx has. It may be repeated, leaves the
// caller's clients open, and also happens when the *sql.DB is closed.
//
// The *gorm.DB stays usable. Its writes still invalidate other processes, slowly.
func (p *Plugin) Close(ctx context.Context) error {
	in := p.installed.Load()
	if in == nil {
		return nil
	}
	p.mu.Lock()
	engines := in.engines()
	p.mu.Unlock()
	in.adapter.Close()
	var errs []error
	for _, e := range engines {
		errs = append(errs, e.Close(ctx))
	}
	return errors.Join(errs...)
}

// active returns neither an installation nor an error if the plugin is disabled.
func (p *Plugin) active() (*installation, error) {
	in := p.installed.Load()
	if in == nil && !p.config.Disabled {
		return nil, errNotInstalled
	}
	return in, nil
}

// closeWith closes the plugin after its *sql.DB, which offers no hook for that.
func (p *Plugin) closeWith(in *installation) {
	for !callbacks.IsClosed(in.pool) {
		if wait.For(context.Background(), in.engine.Done(), 100*time.Millisecond) {
			return
		}
	}
	_ = p.Close(context.Background()) // fails only when its context ends
}
