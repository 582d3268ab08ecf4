package engine

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/cacheplugin/cacheplugin/consistency"
	"github.com/cacheplugin/cacheplugin/internal/postgres"
	"github.com/cacheplugin/cacheplugin/internal/postgres/plan"
	"github.com/cacheplugin/cacheplugin/internal/wait"
)

const (
	// roundLimit bounds one round of the watcher.
	roundLimit = 10 * time.Second
	// roundPause keeps reads that find a look overdue from running rounds back to back.
	roundPause = 20 * time.Millisecond
)

// A watcher notices writes that were made without the plugin. In each round, the
// first process to ask Redis takes the turn: it compares the database with the last
// observation, invalidates, and only then leaves its own observation for the next.
// So there is no leader to lose, and a look that is cut short is simply repeated.
//
// The pace is the same when the fleet is idle. If no look has been made for a while
// all the same, as after a shutdown or a freeze, reads bypass until there is one.
type watcher struct {
	*Engine
	due      atomic.Int64 // the consistency.Time after which a look is overdue
	demanded chan struct{}
	key      string
}

// overdue reports whether a read must not be served yet, and then asks for a look.
// It is false on a nil watcher.
func (w *watcher) overdue(view consistency.View) bool {
	if w == nil || view.Now() <= consistency.Time(w.due.Load()) {
		return false
	}
	wait.Wake(w.demanded)
	return true
}

// startWatcher makes the first round at once: Redis may hold entries from before a pause.
func (e *Engine) startWatcher(ctx context.Context) error {
	login, err := postgres.Login(ctx, e.control)
	if err != nil {
		return err
	}
	// A fingerprint depends on who reads it, so each role has turns of its own.
	key := fmt.Sprintf("watcher:%x", consistency.TableTag(login))
	e.watcher = &watcher{Engine: e, demanded: make(chan struct{}, 1), key: key}
	e.watcher.round(ctx, false)
	e.Go(e.watcher.run)
	return nil
}

func (w *watcher) run(ctx context.Context) {
	ticks := time.NewTicker(w.config.WatchEvery)
	defer ticks.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-ticks.C:
			w.round(ctx, false)
		case <-w.demanded:
			if w.node.Now() > consistency.Time(w.due.Load()) {
				w.round(ctx, true)
				time.Sleep(roundPause)
			}
		}
	}
}

// patience is the longest that the fleet should go between two looks.
func (w *watcher) patience() time.Duration { return 2*w.config.WatchEvery + 4*time.Second }

var errNotServing = errors.New("the cache is closed")

func (w *watcher) round(background context.Context, demanded bool) {
	ctx, cancel := context.WithTimeout(background, roundLimit)
	defer cancel()
	age, err := w.takeTurn(ctx)
	switch {
	case err == nil:
		w.due.Store(int64(w.node.Now() - age + w.patience()))
	case errors.Is(err, errNotServing) || background.Err() != nil:
	case demanded:
		// The cache works and the watcher does not, which leaves the TTL as the bound.
		w.due.Store(int64(w.node.Now() + w.patience()))
		w.config.Logger.Warn("cacheplugin: outside writes may go unnoticed until the TTL", "error", err)
		fallthrough
	default:
		w.failed(err)
	}
}

// turnScript returns how many ms ago the last look ended, and its fingerprint; and
// its observation, if no turn has been given out in the last ARGV[1] ms.
var turnScript = redis.NewScript(`#!lua flags=allow-oom
if redis.call('TYPE', KEYS[1]).ok ~= 'hash' then redis.call('DEL', KEYS[1]) end
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local state = redis.call('HMGET', KEYS[1], 'turn', 'ended', 'fingerprint')
local function age(field) return math.min(math.abs(now - (tonumber(field) or 0)), 1e11) end
local reply = {tostring(age(state[2])), state[3] or ''}
if age(state[1]) >= tonumber(ARGV[1]) then
  redis.call('HSET', KEYS[1], 'turn', now)
  reply[3] = redis.call('HGET', KEYS[1], 'observation') or ''
end
return reply`)

var handOverScript = redis.NewScript(`#!lua flags=allow-oom
local time = redis.call('TIME')
return redis.call('HSET', KEYS[1], 'ended', time[1] * 1000 + math.floor(time[2] / 1000),
  'fingerprint', ARGV[1], 'observation', ARGV[2])`)

// takeTurn looks at the database unless another process just has, and returns the
// age of the fleet's last look.
func (w *watcher) takeTurn(ctx context.Context) (age time.Duration, err error) {
	// A process on the wrong Redis would see nobody's notes, and close the cache to act on that.
	if w.node.Status().Closed != "" {
		return 0, errNotServing
	}
	reply, err := w.runScript(ctx, turnScript, w.key, (w.config.WatchEvery * 9 / 10).Milliseconds())
	if err != nil {
		return 0, err
	}
	fields, err := reply.StringSlice()
	if err != nil || len(fields) < 2 {
		return 0, errors.New("redis gave a malformed reply to the watcher")
	}
	if len(fields) == 2 {
		if age, err = time.ParseDuration(fields[0] + "ms"); err != nil {
			return 0, err
		}
		return age, w.checkCatalog(ctx, fields[1])
	}
	seen, err := w.look(ctx, decodeObservation(fields[2]))
	if err != nil {
		return 0, err
	}
	if _, err = w.runScript(ctx, handOverScript, w.key, seen.Fingerprint, seen.encode()); err != nil {
		return 0, err
	}
	return 0, w.checkCatalog(ctx, seen.Fingerprint)
}

// checkCatalog catches the outside DDL that a look puts down to the plugin's own,
// because it came right after. No TTL would ever correct this process's catalog.
func (w *watcher) checkCatalog(ctx context.Context, fleetFingerprint string) error {
	c := w.catalog.Load()
	if fleetFingerprint == c.Fingerprint || w.node.SchemaMoved(c.stamp()) {
		return nil
	}
	fingerprint, err := plan.Fingerprint(ctx, w.control)
	if err != nil || fingerprint == c.Fingerprint {
		return err
	}
	if view, ok := w.node.View(ctx); !ok || !view.SchemaValid(c.stamp()) || c != w.catalog.Load() {
		return nil
	}
	var changes consistency.Changes
	changes.AddSchema()
	return w.reportOutside(ctx, &changes)
}

func (w *watcher) reportOutside(ctx context.Context, changes *consistency.Changes) error {
	if changes.Empty() {
		return nil
	}
	if err := w.node.InvalidateOnce(ctx, changes, consistency.AnySchema); err != nil {
		return err
	}
	var tables []string
	byTag := w.catalog.Load().counters
	for table := range changes.Tables {
		if c := byTag[table]; c != nil {
			c.outsideWrites.Add(1)
			tables = append(tables, c.tables...)
		}
	}
	if changes.Everything() {
		w.stats.of().outsideWrites.Add(1)
	}
	w.config.Logger.Debug("cacheplugin: noticed a write from outside", "tables", tables, "ddl", changes.Schema())
	return nil
}
