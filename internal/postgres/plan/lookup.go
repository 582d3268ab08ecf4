package plan

import (
	"database/sql/driver"
	"slices"
	"strconv"
	"strings"

	"github.com/cacheplugin/cacheplugin/internal/sqlscan"
)

// A Lookup is a read of plain columns of one table by a key, so its result is
// empty if no row has the keys.
type Lookup struct {
	Table  *Table
	Column *Column
	Params []int // the indexes of the arguments that hold the keys

	// Rowwise is set if the result is the union of the results for each key, and
	// each row shows its key under the column's name.
	Rowwise bool
	// Shape, if Rowwise, is a text that is the same for any number of keys.
	Shape string

	arity   int
	checked bool // query names only what the table has, and uses each argument in a known way
	query   *sqlscan.Select
	// around holds the text between the parameters. The list of keys counts as
	// one parameter, which follows around[Params[0]].
	around []string
}

func newLookup(sql string, statement *sqlscan.Statement, query *sqlscan.Select, read use) *Lookup {
	at := slices.IndexFunc(read.filters, func(f filter) bool {
		return f.Test == sqlscan.Equals &&
			!slices.ContainsFunc(f.Operands, func(o sqlscan.Operand) bool { return o.Param == 0 || o.Cast != "" })
	})
	if at < 0 {
		return nil
	}
	by := read.filters[at]
	l := &Lookup{Table: read.table, Column: by.key, query: query, arity: len(statement.Params)}
	for _, operand := range by.Operands {
		l.Params = append(l.Params, operand.Param-1)
	}

	label := statement.Relations[0].Label()
	foreign := func(column sqlscan.Name) bool {
		return column.Qualifier != "" && column.Qualifier != label || l.Table.columns[column.Name] == nil && column.Name != "*"
	}
	if slices.ContainsFunc(query.Output, foreign) { // t.f may call an aggregate
		return nil
	}
	placeholders, ordered := statement.Placeholders()
	l.checked = ordered && query.Understood && !slices.ContainsFunc(query.Order, foreign) &&
		!slices.ContainsFunc(query.Conditions, func(c sqlscan.Condition) bool { return foreign(c.Column) })

	showsKey := slices.ContainsFunc(query.Output, func(c sqlscan.Name) bool { return c.Name == "*" || c.Name == by.key.Name })
	l.Rowwise = by.key.Unique && showsKey && !query.Renames && len(query.Order)+len(query.Limits) == 0 && ordered && by.End > 0
	if l.Rowwise {
		from := 0
		for _, cut := range slices.Replace(placeholders, l.Params[0], l.Params[0]+len(l.Params), [2]int{by.Start, by.End}) {
			l.around, from = append(l.around, sql[from:cut[0]]), cut[1]
		}
		l.around = append(l.around, sql[from:])
		l.Shape = l.text(1)
	}
	return l
}

// WellFormed reports whether the arguments are certain to raise no error.
func (l *Lookup) WellFormed(args []driver.Value) bool {
	if !l.checked || len(args) != l.arity {
		return false
	}
	for _, condition := range l.query.Conditions {
		column := l.Table.columns[condition.Column.Name]
		for _, operand := range condition.Operands {
			if condition.Test == sqlscan.EqualsAny || operand.Cast != "" || !column.accepts(valueOf(operand, args)) {
				return false
			}
		}
	}
	for _, limit := range l.query.Limits {
		if n, ok := valueOf(limit, args).(int64); !ok || n < 0 || limit.Cast != "" {
			return false
		}
	}
	return true
}

// Subset returns the statement for some of the keys of a Rowwise lookup. keep
// holds positions in Params, and must not be empty.
func (l *Lookup) Subset(args []any, keep []int) (string, []any) {
	first := l.Params[0]
	subset := append(make([]any, 0, len(args)-len(l.Params)+len(keep)), args[:first]...)
	for _, position := range keep {
		subset = append(subset, args[l.Params[position]])
	}
	return l.text(len(keep)), append(subset, args[first+len(l.Params):]...)
}

func (l *Lookup) text(keys int) string {
	var out strings.Builder
	n := 0
	placeholder := func() string { n++; return "$" + strconv.Itoa(n) }
	for i, piece := range l.around {
		switch i {
		case l.Params[0]:
			out.WriteString(piece + " IN (" + placeholder())
			for range keys - 1 {
				out.WriteString("," + placeholder())
			}
			out.WriteString(")")
		case len(l.around) - 1:
			out.WriteString(piece)
		default:
			out.WriteString(piece + placeholder())
		}
	}
	return out.String()
}
