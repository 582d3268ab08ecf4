package changefeed

import (
	"slices"

	"github.com/cacheplugin/cacheplugin/consistency"
	"github.com/cacheplugin/cacheplugin/internal/postgres/plan"
)

// keys returns the key columns whose old and new values are both known. It asks for
// the table's replica identity only if the line alone cannot tell.
func (l *line) keys(table *plan.Table, assume func() identity) (covered []consistency.Keys) {
	for i := range table.Keys {
		key := &table.Keys[i]
		fields, known := l.fields(key.Name, assume)
		keys := consistency.Keys{Column: key.Tag}
		for _, f := range fields {
			if !f.null { // which equals nothing
				canonical, valid := key.Canonical(f.text)
				known = known && valid && !f.unchanged
				keys.Values = append(keys.Values, key.Tag.Sub(canonical))
			}
		}
		if known {
			covered = append(covered, keys)
		}
	}
	return covered
}

// fields returns what a column held before and after, if the line shows all of that.
func (l *line) fields(column string, assume func() identity) (fields []field, complete bool) {
	before, hasOld := l.before.find(column)
	if hasOld {
		fields = append(fields, before)
	} else if l.kind != inserting {
		// A full identity is always sent, so the value was NULL. Any other is sent
		// if it changes, so the value is the new one.
		if id := assume(); id.full != l.hasBefore || !slices.Contains(id.columns, column) {
			return nil, false
		}
	}
	after, hasNew := l.after.find(column)
	if l.kind == deleting || hasOld && after.unchanged {
		return fields, true
	}
	return append(fields, after), hasNew
}
