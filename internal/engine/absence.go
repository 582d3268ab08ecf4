package engine

import (
	"context"
	"database/sql/driver"
	"fmt"
	"slices"

	"github.com/cacheplugin/cacheplugin/consistency"
	"github.com/cacheplugin/cacheplugin/internal/rowset"
	"github.com/cacheplugin/cacheplugin/internal/store"
)

// keyIsValid asks the table's validator about one argument.
func (q *Query) keyIsValid(param int) bool {
	if param >= len(q.Args) {
		return true
	}
	value, _ := reduce(q.Args[param], 0)
	if canonical, ok := q.Lookup.Column.Canonical(value); ok {
		return q.validKey(canonical)
	}
	switch value.(type) {
	case string, int64:
		return q.validKey(fmt.Sprint(value))
	}
	return true
}

// absent asks the filter about the keys at some positions of the lookup, or at all
// for nil. It answers only for a statement that has run before and cannot fail.
func (q *Query) absent(ctx context.Context, view consistency.View, values []driver.Value, positions []int) []bool {
	if q.header.Load() == nil || !q.filter.suits(q.Options) || !q.Lookup.WellFormed(values) {
		return nil
	}
	var tags []consistency.Tag
	for position, param := range q.Lookup.Params {
		if _, wanted := slices.BinarySearch(positions, position); wanted || positions == nil {
			canonical, _ := q.Lookup.Column.Canonical(values[param]) // they are well formed
			tags = append(tags, q.Lookup.Column.Tag.Sub(canonical))
		}
	}
	return q.filter.Absent(ctx, view, tags)
}

func (q *Query) knownEmpty() store.Result {
	q.counters.rejections.Add(1)
	return q.empty()
}

func (q *Query) empty() store.Result {
	header := q.header.Load()
	if header == nil {
		header = rowset.None.Header
	}
	return store.Result{Rows: &rowset.Set{Header: header}, Origin: store.Filter}
}
