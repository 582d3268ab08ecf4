package engine

import (
	"context"
	"database/sql"
	"slices"
	"time"

	"github.com/cacheplugin/cacheplugin/consistency"
	"github.com/cacheplugin/cacheplugin/internal/postgres/plan"
	"github.com/cacheplugin/cacheplugin/internal/rowset"
	"github.com/cacheplugin/cacheplugin/internal/store"
	"github.com/cacheplugin/cacheplugin/internal/wait"
)

// A Querier runs queries outside any transaction.
type Querier interface {
	QueryContext(ctx context.Context, query string, args ...any) (*sql.Rows, error)
}

// A Query is one read of a cacheable statement.
type Query struct {
	*Statement
	Args     []any
	Prepared bool
	Options  *Options
	// Primary loads what may be cached; a lagging replica must never fill the cache.
	Primary Querier
	// Chosen, which may be a replica, answers what will not be cached.
	Chosen Querier

	scope    string
	bypassed plan.Reason
}

// Read answers a query. It returns no rows, and no error, if the caller has to
// run the statement itself; q.Statement is then its current plan.
func (e *Engine) Read(ctx context.Context, q *Query) (store.Result, error) {
	if reason := e.admit(ctx, q); reason != "" {
		q.Count(reason)
		return store.Result{}, nil
	}
	if q.Options.Trail != nil {
		return e.readOnTrail(ctx, q)
	}
	if q.Options.byRow() && q.Lookup != nil && q.Lookup.Rowwise && !e.config.Shadow {
		return e.readRowwise(ctx, q)
	}
	var buffer [256]byte
	key, ok := finishKey(keyPrefix(buffer[:], &q.digest, q.Prepared, q.scope), q.Args...)
	if !ok {
		q.Count(OddArgument)
		return store.Result{}, nil
	}
	entry := e.store.Memory(&key)
	if entry == nil {
		if q.validKey != nil && !slices.ContainsFunc(q.Lookup.Params, q.keyIsValid) {
			return q.knownEmpty(), nil
		}
		if q.filter == nil && !e.worthCaching(q, &key) {
			return e.bypass(ctx, q, NeverRepeats)
		}
	}

	lifetime := e.lifetime(q)
	view, c, ok := e.currentFor(ctx, true)
	switch {
	case !ok && entry != nil && !e.config.Shadow && entry.Judge(false, e.node.Now(), &lifetime) == store.Stale:
		q.counters.staleHits.Add(1)
		return store.Result{Rows: &entry.Rows, Origin: store.Memory, State: store.Stale}, nil
	case !ok:
		return e.bypass(ctx, q, Closed)
	case c != q.catalog:
		if q.Statement = e.planUnder(c, q.SQL); q.Bypass != "" {
			q.Count(q.Bypass)
			return store.Result{}, nil
		}
		return e.Read(ctx, q)
	}

	if entry != nil {
		if state := entry.Judge(view.Valid(entry.Stamp, entry.Deps), view.Now(), &lifetime); state != store.Dead {
			hit := store.Result{Rows: &entry.Rows, Origin: store.Memory, Entry: entry, State: state}
			return e.serve(ctx, q, &key, view, hit)
		}
		if turn := entry.Turn(view.Now(), &lifetime); turn > 0 {
			_ = wait.Sleep(ctx, turn) // the load looks at ctx
		}
	}
	return e.fetch(ctx, q, &key, view, entry != nil)
}

// admit says why this read of a cacheable statement is not cached.
func (e *Engine) admit(ctx context.Context, q *Query) plan.Reason {
	if e.config.Scope != nil {
		q.scope = e.config.Scope(ctx)
	}
	switch {
	case q.Options.Skip:
		return Skipped
	case e.closed.Load():
		return Closed
	case q.scope == "" && (q.NeedsScope || !e.sessions.uniform(ctx)):
		return NeedsScope
	}
	return ""
}

func (e *Engine) lifetime(q *Query) store.Lifetime {
	l := store.Lifetime{TTL: q.ttl, Stale: q.Options.Stale, Spread: q.Options.Spread, NotBefore: q.Options.NotBefore}
	if q.Options.TTL > 0 {
		l.TTL = q.Options.TTL
	}
	l.EmptyTTL = min(l.TTL, e.config.EmptyTTL)
	if !q.Options.ExpireAt.IsZero() {
		l.Deadline = q.Options.ExpireAt.Sub(time.Unix(0, 0))
	}
	return l
}

func (e *Engine) slot(q *Query, key *store.Key, view consistency.View, deps []consistency.Dependency) store.Slot {
	return store.Slot{Key: *key, View: view, Deps: deps, Lifetime: e.lifetime(q), Header: q.header.Load(), Bytes: &q.counters.bytes}
}

// fetch answers a query whose entry in memory is missing, or outdated.
func (e *Engine) fetch(ctx context.Context, q *Query, key *store.Key, view consistency.View, outdated bool) (store.Result, error) {
	values, _ := reduceAll(q.Args) // they made a key
	deps, ok := q.Dependencies(values)
	if !ok {
		q.Count(plan.UnstableValue)
		return store.Result{}, nil
	}
	if e.fenced(ctx, view, deps) && q.Options.Stale == 0 {
		return e.bypass(ctx, q, Fenced)
	}
	if q.filter != nil {
		if absent := q.absent(ctx, view, values, nil); absent != nil && !slices.Contains(absent, false) {
			if e.verifies() {
				return e.verify(ctx, q, e.slot(q, key, view, deps), q.knownEmpty())
			}
			return q.knownEmpty(), nil
		}
		if !outdated && !e.worthCaching(q, key) {
			return e.bypass(ctx, q, NeverRepeats)
		}
	}

	result, err := e.store.Fetch(ctx, &store.Request{
		Slot:      e.slot(q, key, view, deps),
		Load:      e.loader(*q, q.SQL, true),
		Outlook:   q.outlook(outdated),
		Impatient: q.Options.Impatient,
	})
	q.noteFetch(&result)
	switch {
	case err != nil:
		return result, err
	case result.Origin != store.Database:
		q.remember(result.Rows.Header)
		return e.serve(ctx, q, key, view, result)
	case result.Rest != nil:
		q.Count(TooLarge)
	default:
		q.counters.misses.Add(1)
		if q.misses.Load() <= coldAfter {
			q.misses.Add(1)
		}
	}
	return result, nil
}

// fenced reports whether a commit to deps is under way, other than one of ours that has ended.
func (e *Engine) fenced(ctx context.Context, view consistency.View, deps []consistency.Dependency) bool {
	if _, fenced := view.Version(deps); !fenced {
		return false
	}
	e.node.Settle(ctx)
	return e.meetsFence(view, deps)
}

// serve finishes a hit.
func (e *Engine) serve(ctx context.Context, q *Query, key *store.Key, view consistency.View, hit store.Result) (store.Result, error) {
	q.countHit(hit.Origin, hit.State)
	if hit.State != store.Fresh {
		e.meetsFence(view, hit.Entry.Deps)
		e.refresh(ctx, *q, *key, view, hit.Entry)
	}
	if e.verifies() && (hit.State != store.Stale || e.config.Shadow) {
		return e.verify(ctx, q, e.slot(q, key, view, hit.Entry.Deps), hit)
	}
	return hit, nil
}

func (e *Engine) refresh(ctx context.Context, q Query, key store.Key, view consistency.View, old *store.Entry) {
	e.store.Refresh(ctx, old, func() *store.Request {
		q.counters.refreshes.Add(1)
		q.Args = detach(q.Args)
		return &store.Request{Slot: e.slot(&q, &key, view, old.Deps), Load: e.loader(q, q.SQL, true)}
	})
}

// bypass loads a result that is not cached this time, within the bound on loads.
func (e *Engine) bypass(ctx context.Context, q *Query, reason plan.Reason) (store.Result, error) {
	q.Count(reason)
	return e.store.Load(ctx, e.loader(*q, q.SQL, false))
}

func (e *Engine) loader(q Query, sql string, toCache bool) store.Loader {
	return e.loaderWithin(e.config.MaxResultBytes, q, sql, toCache)
}

func (e *Engine) loaderWithin(bytes int, q Query, sql string, toCache bool) store.Loader {
	return func(ctx context.Context) (store.Result, error) {
		from := q.Chosen
		if toCache {
			from = q.Primary
		}
		rows, err := from.QueryContext(ctx, sql, q.Args...)
		if err != nil {
			return store.Result{}, err
		}
		set, rest := rowset.Read(rowset.Live(rows), bytes, q.header.Load())
		if rest == nil {
			q.remember(set.Header)
		}
		private := toCache && rest == nil && q.scope == "" && !e.sessions.confirm(ctx, e.pool)
		return store.Result{Rows: &set, Rest: rest, Private: private}, nil
	}
}

func (st *Statement) remember(header *rowset.Header) {
	if st.header.Load() != header {
		st.header.Store(header)
	}
}
