package plan

import (
	"fmt"
	"slices"
	"strings"

	"github.com/cacheplugin/cacheplugin/internal/sqlscan"
)

// A rewrite makes a write report the keys of its rows.
type rewrite struct {
	table *Table
	// keys are the fields of the first extra column: a row's keys as the write
	// leaves it, or as it was if it is deleted.
	keys []*Column
	// old are the fields of the second, as indexes in keys: the primary key, and
	// the old values of the keys that may have changed.
	old []int
	// changing marks the keys that are covered only if their old values are known.
	changing []bool
	always   effects // of triggers and functions, even if no row is written
	perRow   effects // of foreign keys
}

func (c *Catalog) planRewrite(p *Plan, sql string, statement *sqlscan.Statement) {
	tail, ok := statement.Tail()
	if !ok || p.effects.reach != namedTables {
		return
	}
	write := statement.Writes[0]
	targets := c.candidates(write.Name)
	if slices.ContainsFunc(targets, func(t *Table) bool { return !t.observable }) || labelIsTaken(statement, write) {
		return
	}

	r := &rewrite{table: targets[0].root()}
	always, perRow := newSurvey(c, &Plan{}), newSurvey(c, &Plan{})
	always.uses(&statement.Uses, inText)
	var mayChange []func(string) bool
	for _, t := range targets {
		always.fire(t, write)
		perRow.cascade(t, write)
		mayChange = append(mayChange, t.family.mayChange(write))
	}
	r.always, r.perRow = always.effects, perRow.effects

	primary := targets[0].primary
	canReadOld := primary != nil && !statement.CTEs[write.Name.Name] &&
		!slices.ContainsFunc(primary, func(name string) bool { return sharedKey(targets, name) == nil }) &&
		!slices.ContainsFunc(targets, func(t *Table) bool { return len(t.family.members) > 1 || !slices.Equal(t.primary, primary) })
	for _, candidate := range r.table.Keys {
		key := sharedKey(targets, candidate.Name)
		changing := slices.ContainsFunc(mayChange, func(may func(string) bool) bool { return may(candidate.Name) })
		if key == nil || changing && !canReadOld {
			continue
		}
		if changing || slices.Contains(primary, key.Name) {
			r.old = append(r.old, len(r.keys))
		}
		r.keys, r.changing = append(r.keys, key), append(r.changing, changing)
	}
	if len(r.keys) == 0 || r.always.touches(r.table) {
		return
	}

	columns := r.newKeysSQL(write)
	p.Extra = 1
	if slices.Contains(r.changing, true) {
		columns += ", " + r.oldKeysSQL(write, primary)
		p.Extra = 2
	}
	clause := " RETURNING "
	if tail.Returning {
		clause = ", "
	}
	p.rewrite, p.HasReturning = r, tail.Returning
	p.Returning = sql[:tail.Offset] + clause + columns + sql[tail.Offset:]
}

// labelIsTaken reports whether the target's name could be ambiguous in RETURNING,
// as in UPDATE a.users ... FROM b.users.
func labelIsTaken(statement *sqlscan.Statement, write sqlscan.Write) bool {
	label := write.Label()
	return label == "excluded" || strings.HasPrefix(label, "cacheplugin_") ||
		slices.ContainsFunc(statement.Relations, func(r sqlscan.Relation) bool {
			return r.Label() == label && r.Qualifier != write.Qualifier
		})
}

// separator goes between the fields of an extra column.
const (
	separator    = "\x1f"
	separatorSQL = "pg_catalog.chr(31)"
)

// fieldsSQL joins columns into one text. The names are bare, and the query is
// wrapped by tolerantSQL.
func fieldsSQL(columns []*Column) string {
	var names []string
	for _, column := range columns {
		names = append(names, column.SQL)
	}
	return "pg_catalog.concat(" + strings.Join(names, ", "+separatorSQL+", ") + ")"
}

// tolerantSQL gives a query an outer scope that has each of the columns. One
// that was dropped or renamed since the catalog was loaded is found there, so
// the statement still runs, and its row has too many fields to be believed.
func tolerantSQL(query string, columns []*Column) string {
	var fallbacks []string
	for _, column := range columns {
		fallbacks = append(fallbacks, separatorSQL+" AS "+column.SQL)
	}
	return fmt.Sprintf("(SELECT (%s) FROM (SELECT %s) cacheplugin_missing)", query, strings.Join(fallbacks, ", "))
}

func rowSQL(write sqlscan.Write) string {
	return "(SELECT " + sqlscan.Quote(write.Label()) + ".*) cacheplugin_row"
}

func (r *rewrite) newKeysSQL(write sqlscan.Write) string {
	return tolerantSQL("SELECT "+fieldsSQL(r.keys)+" FROM "+rowSQL(write), r.keys) + " AS cacheplugin_keys"
}

// oldKeysSQL reads the row as the statement's snapshot has it. That is the
// version that was replaced only if this transaction ended it:
//
//	this statement takes its snapshot, in which tenant_id is 1
//	another transaction sets it to 2, and commits
//	this statement sets it to 3: the old value is 2, but the snapshot says 1
//
// There the snapshot's version has the other transaction's xmax, so the column
// is NULL. It is ” for a row that an upsert inserted.
func (r *rewrite) oldKeysSQL(write sqlscan.Write, primary []string) string {
	var columns []*Column
	for _, i := range r.old {
		columns = append(columns, r.keys[i])
	}
	label := sqlscan.Quote(write.Label())
	var outputs, matches []string
	for i, name := range primary {
		outputs = append(outputs, fmt.Sprintf("%s AS cacheplugin_%d", sqlscan.Quote(name), i))
		matches = append(matches, fmt.Sprintf("%s = cacheplugin_new.cacheplugin_%d", sqlscan.Quote(name), i))
	}
	query := tolerantSQL(fmt.Sprintf(
		"SELECT (SELECT %s FROM %s cacheplugin_old WHERE %s AND cacheplugin_old.xmax = %s.xmin LIMIT 1) FROM (SELECT %s FROM %s) cacheplugin_new",
		fieldsSQL(columns), write.SQL(), strings.Join(matches, " AND "), label, strings.Join(outputs, ", "), rowSQL(write)), columns)
	if write.Events&sqlscan.Insert != 0 {
		query = fmt.Sprintf("CASE WHEN %s.xmax = '0' THEN '' ELSE %s END", label, query)
	}
	return query + " AS cacheplugin_old_keys"
}

func (r *rewrite) describe() []string {
	name := r.table.Name
	lines := []string{name + ":any"}
	for _, key := range r.table.Keys {
		switch i := slices.IndexFunc(r.keys, func(c *Column) bool { return c.Name == key.Name }); {
		case i < 0:
			lines = append(lines, name+"."+key.Name+":unknown")
		case r.changing[i]:
			lines = append(lines, name+"."+key.Name+"=<old and new>")
		default:
			lines = append(lines, name+"."+key.Name+"=<each row>")
		}
	}
	for _, line := range append(r.always.describe(), r.perRow.describe()...) {
		if !slices.Contains(lines, line) {
			lines = append(lines, line)
		}
	}
	return lines
}
