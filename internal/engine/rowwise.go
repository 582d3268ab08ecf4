package engine

import (
	"cmp"
	"context"
	"crypto/sha256"
	"database/sql/driver"
	"errors"
	"slices"

	"github.com/cacheplugin/cacheplugin/consistency"
	"github.com/cacheplugin/cacheplugin/internal/rowset"
	"github.com/cacheplugin/cacheplugin/internal/store"
)

// rowwiseResults is how many results of the largest size one load of rows may add up to.
const rowwiseResults = 32

// A rowwiseRead answers a list of unique keys from an entry for each, absent ones
// too. What is missing costs one round trip to Redis and one statement.
type rowwiseRead struct {
	*Engine
	q      *Query
	view   consistency.View
	values []driver.Value
	found  []*rowset.Set
	origin store.Origin // the furthest place that had to be asked

	// The keys that have no answer yet: their positions in the list, and their slots.
	positions []int
	slots     []store.Slot
}

func (e *Engine) readRowwise(ctx context.Context, given *Query) (store.Result, error) {
	q := new(*given) // or every read's Query would escape to the heap
	defer func() { given.Statement, given.bypassed = q.Statement, q.bypassed }()
	if q.validKey != nil && q.Options.Priming == nil && !slices.ContainsFunc(q.Lookup.Params, q.keyIsValid) {
		return q.knownEmpty(), nil
	}
	view, c, ok := e.currentFor(ctx, true)
	if !ok {
		return e.bypass(ctx, q, Closed)
	}
	r := rowwiseRead{Engine: e, q: q, view: view, origin: store.Memory}
	if c != q.catalog || !r.fromMemory(ctx) {
		return r.asOneStatement(ctx, c)
	}
	if len(r.positions) > 0 && q.filter != nil {
		if absent := q.absent(ctx, view, r.values, r.positions); absent != nil {
			r.settle(func(i int) bool {
				if absent[i] {
					q.counters.rejections.Add(1)
				}
				return absent[i]
			})
		}
	}
	if q.Options.Priming == nil {
		shared := e.store.Shared(ctx, r.slots)
		r.settle(func(i int) bool { return r.take(shared[i], store.Redis) })
	}
	if len(r.positions) > 0 {
		if result, done, err := r.load(ctx); done {
			return result, err
		}
	}

	if q.Options.Priming != nil {
		q.Options.Priming.Done = true
	}
	if len(r.found) == 0 {
		return q.empty(), nil
	}
	rows, ok := rowset.Chain(r.found)
	if !ok {
		return r.asOneStatement(ctx, c)
	}
	q.remember(rows.Header)
	return store.Result{Rows: rows, Origin: r.origin}, nil
}

func (r *rowwiseRead) asOneStatement(ctx context.Context, c *catalog) (store.Result, error) {
	if r.q.Statement = r.planUnder(c, r.q.SQL); r.q.Bypass != "" {
		return store.Result{}, nil
	}
	whole := *r.q.Options
	whole.Rowwise, r.q.Options = false, &whole
	return r.Read(ctx, r.q)
}

// fromMemory takes what the memory tier has, and reports whether the arguments can be split.
func (r *rowwiseRead) fromMemory(ctx context.Context) bool {
	q, lookup := r.q, r.q.Lookup
	first, count := lookup.Params[0], len(lookup.Params)
	if len(q.Args) < first+count {
		return false
	}
	var buffer [256]byte
	prefix := keyPrefix(buffer[:], &q.rowDigest, q.Prepared, r.q.scope)
	for _, arg := range slices.Concat(q.Args[:first], q.Args[first+count:]) {
		var ok bool
		if prefix, ok = appendArgument(prefix, arg); !ok {
			return false
		}
	}
	lifetime, digest := r.lifetime(q), sha256.Sum256(prefix)
	prefix = append(prefix[:0], digest[:]...)
	r.found = make([]*rowset.Set, 0, count)
	var keys []store.Key
	for position, param := range lookup.Params {
		key, ok := finishKey(prefix, q.Args[param])
		if !ok {
			return false
		}
		entry := r.store.Memory(&key)
		if entry != nil && entry.Judge(r.view.Valid(entry.Stamp, entry.Deps), r.view.Now(), &lifetime) >= store.Due {
			r.found = append(r.found, &entry.Rows)
		} else if q.validKey == nil || q.keyIsValid(param) {
			r.positions, keys = append(r.positions, position), append(keys, key)
		} else {
			q.counters.rejections.Add(1)
		}
	}
	if len(r.positions) > 0 && !r.findSlots(ctx, keys) {
		return false
	}
	q.counters.memoryHits.Add(uint64(len(r.found)))
	return true
}

func (r *rowwiseRead) findSlots(ctx context.Context, keys []store.Key) (ok bool) {
	lookup := r.q.Lookup
	r.values, _ = reduceAll(r.q.Args) // they made keys
	// The statement for one key says whether the other arguments may be cached.
	first := lookup.Params[0]
	single := r.planUnder(r.q.catalog, lookup.Shape)
	others := slices.Concat(r.values[:first+1], r.values[first+len(lookup.Params):])
	r.slots = make([]store.Slot, 0, len(r.positions))
	for i, position := range r.positions {
		others[first] = r.values[lookup.Params[position]]
		if _, ok := lookup.Column.Canonical(others[first]); !ok {
			return false
		}
		deps, ok := single.Dependencies(others)
		if !ok || single.Bypass != "" {
			return false
		}
		r.slots = append(r.slots, r.slot(r.q, &keys[i], r.view, deps))
	}
	r.node.Settle(ctx)
	whole := []consistency.Dependency{{Table: lookup.Table.Tag, Keys: consistency.Keys{Column: lookup.Column.Tag}}}
	if r.meetsFence(r.view, whole) && r.q.Options.Priming != nil {
		r.q.Options.Priming.Err = errors.New("the whole table is being written")
	}
	return true
}

func (r *rowwiseRead) take(entry *store.Entry, origin store.Origin) bool {
	if entry != nil {
		r.found = append(r.found, &entry.Rows)
		r.origin = origin
		r.q.countHit(origin, store.Fresh)
	}
	return entry != nil
}

// settle drops the keys that have been answered.
func (r *rowwiseRead) settle(answered func(i int) bool) {
	left := 0
	for i := range r.positions {
		if !answered(i) {
			r.positions[left], r.slots[left] = r.positions[i], r.slots[i]
			left++
		}
	}
	r.positions, r.slots = r.positions[:left], r.slots[:left]
}

// load runs one statement for the keys that are left. It is done if the outcome
// cannot be split into entries, and has to be the answer as it is.
func (r *rowwiseRead) load(ctx context.Context) (result store.Result, done bool, err error) {
	subset := *r.q
	var sql string
	sql, subset.Args = r.q.Lookup.Subset(r.q.Args, r.positions)
	// Callers that miss the same keys share the statement.
	names := make([]byte, 0, len(r.slots)*len(store.Key{}))
	var deps []consistency.Dependency
	for i := range r.slots {
		names, deps = append(names, r.slots[i].Key[:]...), append(deps, r.slots[i].Deps...)
	}
	key := sha256.Sum256(names)
	result, err = r.store.Fetch(ctx, &store.Request{
		Slot:      r.slot(r.q, &key, r.view, deps),
		Load:      r.loaderWithin(r.config.MaxResultBytes*min(len(r.slots), rowwiseResults), subset, sql, true),
		Split:     func(mark store.Mark, rows *rowset.Set) { r.put(ctx, mark, rows) },
		Impatient: r.q.Options.Impatient,
	})
	if err != nil {
		return result, true, err
	}
	if result.Rest != nil || result.Private {
		rows, ok := rowset.Chain(append(r.found, result.Rows))
		if !ok {
			if result.Rest != nil {
				_ = result.Rest.Close() // the caller runs the whole statement instead
			}
			return store.Result{}, true, nil
		}
		return store.Result{Rows: rows, Rest: result.Rest}, true, nil
	}

	if result.Origin == store.Merged {
		r.q.counters.mergedHits.Add(uint64(len(r.positions)))
	} else {
		r.q.counters.misses.Add(uint64(len(r.positions)))
	}
	r.found, r.origin = append(r.found, result.Rows), result.Origin
	return store.Result{}, false, nil
}

// put makes an entry for each key that was loaded, of its row or of none.
func (r *rowwiseRead) put(ctx context.Context, mark store.Mark, loaded *rowset.Set) {
	lookup, header := r.q.Lookup, loaded.Header
	column := slices.IndexFunc(header.Columns, func(c rowset.Column) bool { return c.Name == lookup.Column.Name })
	byKey := make(map[string]rowset.Set, loaded.Rows)
	for row := range loaded.Each() {
		key, ok := lookup.Column.Canonical(row.Value(column))
		if _, twice := byKey[key]; twice || !ok { // an inheritance child can repeat a key
			return
		}
		byKey[key] = row.Clone()
	}

	priming := r.q.Options.Priming
	spellings := r.spellings()
	var slots []store.Slot
	var sets []rowset.Set
	for i, position := range r.positions {
		param := lookup.Params[position]
		key, _ := lookup.Column.Canonical(r.values[param])
		rows := byKey[key]
		if rows.Header = header; rows.Size() > r.config.MaxResultBytes {
			continue
		}
		slots, sets = append(slots, r.slots[i]), append(sets, rows)
		for _, st := range spellings {
			if slot, ok := r.slotUnder(st, param); ok {
				slots, sets = append(slots, slot), append(sets, rows)
			}
		}
	}
	err := r.store.Put(ctx, slots, sets, mark, priming != nil)
	if priming != nil {
		priming.Err = cmp.Or(priming.Err, err)
	}
}
