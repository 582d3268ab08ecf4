package engine

import (
	"fmt"
	"slices"
	"strings"

	"github.com/cacheplugin/cacheplugin/internal/store"
)

// A Priming has a rowwise read store each row for the lookups of that one row too:
//
//	SELECT ... WHERE <Column> IN ($1,$2,...)
//	SELECT ... WHERE <spelling> = $1 ORDER BY <Column> LIMIT $2
//
// Their texts are derived from the read's own, and its key is unique, so the
// result is the same whatever built the statement.
type Priming struct {
	Column    string   // as the read spells its key
	Spellings []string // as the lookups do

	Done bool  // set if the read was answered row by row
	Err  error // why they were not stored
}

// spellings returns the lookups that the read primes.
func (r *rowwiseRead) spellings() (statements []*Statement) {
	priming, lookup := r.q.Options.Priming, r.q.Lookup
	if priming == nil {
		return nil
	}
	key, limit := lookup.Params[0]+1, len(r.q.Args)-len(lookup.Params)+2
	before, after, _ := strings.Cut(lookup.Shape, fmt.Sprintf(" IN ($%d)", key))
	before, found := strings.CutSuffix(strings.TrimRight(before, " "), priming.Column)
	if !found {
		return nil
	}
	for _, spelling := range priming.Spellings {
		st := r.planUnder(r.q.catalog, fmt.Sprintf("%s%s = $%d%s ORDER BY %s LIMIT $%d", before, spelling, key, after, priming.Column, limit))
		if st.Bypass == "" && st.Lookup != nil && st.Lookup.Column.Tag == lookup.Column.Tag {
			statements = append(statements, st)
		}
	}
	return statements
}

// slotUnder returns the slot of a lookup for the key in one argument of the read.
func (r *rowwiseRead) slotUnder(st *Statement, param int) (store.Slot, bool) {
	q, keys := *r.q, r.q.Lookup.Params
	q.Statement, q.Args = st, slices.Concat(q.Args[:keys[0]], q.Args[param:param+1], q.Args[keys[0]+len(keys):], []any{1})
	key, _ := finishKey(keyPrefix(nil, &st.digest, q.Prepared, q.scope), q.Args...) // they made the read's keys
	values, _ := reduceAll(q.Args)
	deps, ok := st.Dependencies(values)
	return r.slot(&q, &key, r.view, deps), ok
}
