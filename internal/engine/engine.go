package engine

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cacheplugin/cacheplugin/consistency"
	"github.com/cacheplugin/cacheplugin/internal/postgres"
	"github.com/cacheplugin/cacheplugin/internal/redisx"
	"github.com/cacheplugin/cacheplugin/internal/store"
	"github.com/cacheplugin/cacheplugin/internal/wait"
)

var errClosed = errors.New("cacheplugin: the cache has been closed")

// An Engine is the cache of one database.
type Engine struct {
	config    Config
	pool      *sql.DB
	connector *postgres.Connector // nil with Config.Control
	sessions  *sessions
	batcher   *redisx.Batcher
	store     *store.Store
	sightings sightings
	stats     statistics
	foreign   foreignWrites
	attempts  attempts
	watcher   *watcher // nil if it is off

	unreadWritten chan struct{}

	// The member that reads use, until Close.
	*member
	members  sync.Map // every *member that has not shut down, those of writes after Close too
	catalog  atomic.Pointer[catalog]
	observer atomic.Pointer[Observer]
	closed   atomic.Bool
	closing  sync.Once

	background context.Context
	stop       context.CancelFunc
	running    sync.WaitGroup

	mu        sync.Mutex
	reloading *reload
	checkedAt time.Time // when the catalog was last compared with the database
}

// Start opens the cache of the database behind pool, a primary. It needs
// PostgreSQL to answer, but not Redis.
func Start(ctx context.Context, config Config, pool *sql.DB) (_ *Engine, err error) {
	e := &Engine{config: config, pool: pool, unreadWritten: make(chan struct{}, 1)}
	e.attempts.added, e.attempts.recent = make(chan struct{}, 1), map[consistency.Tag]attempt{}
	if config.Control == nil {
		if e.connector, err = postgres.NewConnector(ctx, pool); err != nil {
			return nil, err
		}
	}
	if e.sessions, err = newSessions(ctx, pool, config.Logger); err != nil {
		return nil, fmt.Errorf("reading the session's settings: %w", err)
	}
	if e.member, err = e.join(ctx); err != nil {
		return nil, err
	}
	e.background, e.stop = context.WithCancel(context.Background())
	e.batcher = redisx.NewBatcher(config.Redis, config.RedisTimeout, e.failed)
	tiers := store.Config{MemoryBytes: config.MemoryBytes, LockWait: config.LockWait, MaxLoads: config.MaxLoads, Now: e.node.Now}
	// A read waits for a holder that has fallen silent as long as it would for Redis.
	tiers.LockLease = min(max(config.RedisTimeout, 50*time.Millisecond), 2*time.Second)
	if !config.NoRedisTier {
		tiers.Redis = e.batcher
	}
	e.store = store.New(tiers)

	e.Go(e.sendAttempts)
	if err = e.loadFirstCatalog(ctx); err == nil && config.WatchEvery > 0 {
		err = e.startWatcher(ctx)
	}
	if err != nil {
		_ = e.Close(ctx) // the first error is the cause
		return nil, err
	}
	e.Go(e.keepStandingFence)
	return e, nil
}

// Close stops serving, and waits for the commits in flight as long as ctx allows.
// Later writes still invalidate, each at the cost of joining the protocol anew.
func (e *Engine) Close(ctx context.Context) error {
	e.closing.Do(func() {
		e.mu.Lock()
		e.closed.Store(true)
		e.stop()
		e.mu.Unlock()
		e.running.Wait()
		e.catalog.Load().closeFilters(nil)
		e.store.Close()
		e.leave()
	})
	for m := range e.members.Range {
		select {
		case <-m.(*member).left:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}

// Go runs work in the background until Close, which ends its context and waits for it.
func (e *Engine) Go(work func(context.Context)) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.goLocked(work)
}

func (e *Engine) goLocked(work func(context.Context)) bool {
	if !e.closed.Load() {
		e.running.Go(func() { work(e.background) })
	}
	return !e.closed.Load()
}

// Ready waits until reads are served and the filters are built.
func (e *Engine) Ready(ctx context.Context) error {
	for {
		waitingFor := e.notReady(ctx)
		if waitingFor == "" {
			return nil
		}
		if e.closed.Load() {
			return errClosed
		}
		if wait.Sleep(ctx, 5*time.Millisecond) != nil {
			return fmt.Errorf("cacheplugin: not ready: %s: %w", waitingFor, ctx.Err())
		}
	}
}

func (e *Engine) notReady(ctx context.Context) string {
	view, c, ok := e.current(ctx)
	if !ok {
		if closed := e.node.Status().Closed; closed != "" {
			return closed
		}
		return "the catalog is being read, or checked for outside writes"
	}
	if _, fenced := view.Version(nil); fenced {
		e.node.Settle(ctx)
		return "everything is being invalidated"
	}
	for _, f := range c.filters {
		if !f.Ready(view) {
			e.meetsFence(view, []consistency.Dependency{{Table: f.table.Tag}})
			return "the filter on " + f.table.Name + " is being built"
		}
	}
	return ""
}

// Invalidate kills the entries of tables in every process; with none, everything.
func (e *Engine) Invalidate(ctx context.Context, tables ...string) error {
	var changes consistency.Changes
	if len(tables) == 0 {
		changes.AddSchema()
	}
	_, c, _ := e.current(ctx)
	for _, name := range tables {
		table, ok := c.Table(name)
		if !ok {
			return fmt.Errorf("cacheplugin: there is no table %q", name)
		}
		table.AddWhole(&changes)
	}
	return e.Announce(ctx, &changes)
}

func (e *Engine) failed(err error) {
	e.stats.errors.Add(1)
	e.config.Logger.Debug("cacheplugin: a call failed", "error", err)
}

// Done is closed when Close begins.
func (e *Engine) Done() <-chan struct{} { return e.background.Done() }
