package plan

import (
	"cmp"
	"database/sql/driver"
	"fmt"
	"slices"
	"strings"

	"github.com/cacheplugin/cacheplugin/consistency"
	"github.com/cacheplugin/cacheplugin/internal/sqlscan"
)

const (
	// MaxValues is how many key values one use of a table may depend on.
	MaxValues = 1000
	// maxNarrowed is how many FROM items of a statement are matched with its conditions.
	maxNarrowed = 64
)

// A use is one use of a table by a read.
type use struct {
	table   *Table
	filters []filter // any one bounds its rows; the most selective is first
}

// A filter is a condition that holds a key column to a list of values.
type filter struct {
	key *Column
	sqlscan.Condition
}

// planRead narrows each FROM item by the WHERE clause.
//
// That is sound under any join. An equality is never true of a row that was
// padded with NULLs, so every row that passes it was made from a row of the
// table that has the key, and the table's other rows have no say in it.
func (c *Catalog) planRead(p *Plan, sql string, statement *sqlscan.Statement, whole []*Table) {
	query, strict := statement.Select()
	p.timeless = map[int]bool{}
	var narrow []use
	seen := map[sqlscan.Name]bool{}
	for i, relation := range statement.Relations {
		narrowable := strict && relation.Outer && i < maxNarrowed
		if !narrowable && seen[relation.Name] {
			continue
		}
		tables := c.candidates(relation.Name)
		var filters []filter
		if narrowable && len(tables) > 0 {
			filters = p.filters(statement, query, relation, tables)
		}
		if len(filters) == 0 {
			whole, seen[relation.Name] = append(whole, tables...), true
			continue
		}
		narrow = append(narrow, use{tables[0].root(), filters})
		if query.Plain && len(tables) == 1 && tables[0] == tables[0].root() {
			p.Lookup = newLookup(sql, statement, query, narrow[0])
		}
	}

	p.Arbitrary = statement.Picks() && (!strict || !query.Plain || !c.hasNoTies(p, statement.Relations[0], query))

	covered := map[consistency.Tag]bool{}
	for _, t := range whole {
		if root := t.root(); !covered[root.Tag] {
			covered[root.Tag] = true
			p.uses = append(p.uses, use{table: root})
		}
	}
	if len(whole) > 0 { // a policy or a function reads more than the keys say
		p.Lookup = nil
	}
	p.uses = append(slices.DeleteFunc(narrow, func(u use) bool { return covered[u.table.Tag] }), p.uses...)
}

// hasNoTies reports whether a plain read has one row at most, or is sorted by its primary key.
func (c *Catalog) hasNoTies(p *Plan, relation sqlscan.Relation, query *sqlscan.Select) bool {
	if p.Lookup != nil && p.Lookup.Column.Unique && len(p.Lookup.Params) == 1 {
		return true
	}
	tables := c.candidates(relation.Name)
	return len(tables) > 0 && !query.Renames && slices.ContainsFunc(query.Order, func(by sqlscan.Name) bool {
		key := sharedKey(tables, by.Name)
		return key != nil && key.Primary
	})
}

// filters returns the conditions that bound a FROM item, which may be any of tables.
func (p *Plan) filters(statement *sqlscan.Statement, query *sqlscan.Select, relation sqlscan.Relation, tables []*Table) (filters []filter) {
	for _, condition := range query.Conditions {
		// A bare name that the table has is its column, or else the server finds it ambiguous.
		if label := condition.Column.Qualifier; label != relation.Label() && (label != "" || query.Merges) {
			continue
		}
		column := sharedColumn(tables, condition.Column.Name)
		if column == nil || !column.canBeKey() {
			continue
		}
		// Another use of a parameter could give it a type with another equality.
		if slices.ContainsFunc(condition.Operands, func(o sqlscan.Operand) bool {
			return statement.Params[o.Param] > 1 || o.Cast != "" && harmlessCasts[o.Cast] != column.kind
		}) {
			continue
		}
		for _, operand := range condition.Operands {
			p.timeless[operand.Param] = true
		}
		key := sharedKey(tables, column.Name)
		if key != nil && (condition.Test == sqlscan.Equals || condition.Test == sqlscan.EqualsAny) {
			filters = append(filters, filter{key, condition})
		}
	}
	slices.SortStableFunc(filters, func(a, b filter) int { return cmp.Compare(a.breadth(), b.breadth()) })
	return filters
}

// breadth ranks filters by how many rows they are likely to let through.
func (f filter) breadth() int {
	switch {
	case f.key.Primary:
		return 0
	case f.key.Unique:
		return 1
	case f.key.kind == enumKind || f.Operands[0].Param == 0: // a status or a flag
		return 4
	case f.key.foreign:
		return 2
	}
	return 3
}

// Dependencies returns the rows that the result depends on. It fails if the
// plan is not cacheable, or if an argument may mean the current time.
func (p *Plan) Dependencies(args []driver.Value) (deps []consistency.Dependency, ok bool) {
	if p.Bypass != "" {
		return nil, false
	}
	for i, arg := range args {
		if namesMoment(arg) && !p.timeless[i+1] {
			return nil, false
		}
	}
	deps = make([]consistency.Dependency, len(p.uses))
	for i, use := range p.uses {
		deps[i].Table = use.table.Tag
		for j := range use.filters {
			if keys, ok := use.filters[j].keys(args); ok {
				deps[i].Keys = keys
				break
			}
		}
	}
	return deps, true
}

func namesMoment(arg driver.Value) bool {
	switch arg := arg.(type) {
	case string:
		return sqlscan.NamesMoment(arg)
	case []byte:
		return sqlscan.NamesMoment(string(arg))
	case []driver.Value:
		return slices.ContainsFunc(arg, namesMoment)
	}
	return false
}

func (f *filter) keys(args []driver.Value) (consistency.Keys, bool) {
	count, value := len(f.Operands), func(i int) driver.Value { return valueOf(f.Operands[i], args) }
	if f.Test == sqlscan.EqualsAny {
		elements, ok := f.elements(value(0))
		if !ok {
			return consistency.Keys{}, false
		}
		count, value = len(elements), func(i int) driver.Value { return elements[i] }
	}
	if count > MaxValues {
		return consistency.Keys{}, false
	}
	tags := make([]consistency.Tag, count)
	for i := range tags {
		text, ok := f.key.Canonical(value(i))
		if !ok {
			return consistency.Keys{}, false
		}
		tags[i] = f.key.Tag.Sub(text)
	}
	return consistency.Keys{Column: f.key.Tag, Values: tags}, true
}

// elements also reads an array literal of integers or uuids, as pq.Array writes
// it. Canonical rejects the pieces of anything more elaborate.
func (f *filter) elements(array driver.Value) (elements []driver.Value, ok bool) {
	literal, isText := array.(string)
	if !isText || f.key.kind > uuidKind || !strings.HasPrefix(literal, "{") || !strings.HasSuffix(literal, "}") {
		elements, ok = array.([]driver.Value)
		return elements, ok
	}
	for _, element := range strings.SplitN(literal[1:len(literal)-1], ",", MaxValues+1) {
		elements = append(elements, strings.Trim(element, `"`))
	}
	return elements, true
}

func (u use) describe() (lines []string) {
	if len(u.filters) == 0 {
		return []string{u.table.Name + ":any"}
	}
	best := u.filters[0]
	for _, operand := range best.Operands {
		value := fmt.Sprint(operand.Value)
		if operand.Param > 0 {
			value = fmt.Sprint("$", operand.Param)
		}
		if best.Test == sqlscan.EqualsAny {
			value = "ANY(" + value + ")"
		}
		lines = append(lines, u.table.Name+"."+best.key.Name+"="+value)
	}
	return lines
}
