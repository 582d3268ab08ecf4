package changefeed

import (
	"slices"

	"github.com/jackc/pglogrepl"

	"github.com/cacheplugin/cacheplugin/consistency"
	"github.com/cacheplugin/cacheplugin/internal/postgres/plan"
)

// A rowChange is one inserted, updated or deleted row. Only the columns of the
// replica identity are in before, and an update that keeps them all has none.
type rowChange struct {
	before, after *pglogrepl.TupleData
	inserted      bool
}

// inIdentity is the flag of a column that is part of the replica identity.
const inIdentity = 1

// keys returns the key columns whose old and new values are both known.
func (r *rowChange) keys(table *plan.Table, relation *pglogrepl.RelationMessage) (covered []consistency.Keys) {
	for i := range table.Keys {
		key := &table.Keys[i]
		at := slices.IndexFunc(relation.Columns, func(c *pglogrepl.RelationMessageColumn) bool { return c.Name == key.Name })
		if at < 0 || !r.inserted && relation.Columns[at].Flags&inIdentity == 0 {
			continue
		}
		if values, ok := r.values(key, at); ok {
			covered = append(covered, consistency.Keys{Column: key.Tag, Values: values})
		}
	}
	return covered
}

func (r *rowChange) values(key *plan.Column, at int) (values []consistency.Tag, ok bool) {
	for _, tuple := range [...]*pglogrepl.TupleData{r.before, r.after} {
		if tuple == nil {
			continue
		}
		if at >= len(tuple.Columns) {
			return nil, false
		}
		switch field := tuple.Columns[at]; field.DataType {
		case pglogrepl.TupleDataTypeNull: // it equals nothing
		case pglogrepl.TupleDataTypeText:
			canonical, valid := key.Canonical(string(field.Data))
			if !valid {
				return nil, false
			}
			values = append(values, key.Tag.Sub(canonical))
		default: // a long value that has not changed, which is known only if before had it
			if len(values) == 0 {
				return nil, false
			}
		}
		ok = true
	}
	return values, ok
}
