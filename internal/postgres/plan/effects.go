package plan

import (
	"slices"

	"github.com/cacheplugin/cacheplugin/consistency"
	"github.com/cacheplugin/cacheplugin/internal/sqlscan"
)

// effects are writes whose rows are not known.
type effects struct {
	reach  reach
	tables []*Table // one for each tag
}

type reach uint8

const (
	namedTables reach = iota
	everything
	schema
)

func (e *effects) widen(to reach) { e.reach = max(e.reach, to) }

func (e *effects) empty() bool { return e.reach == namedTables && len(e.tables) == 0 }

func (e *effects) touch(t *Table) {
	for _, root := range t.family.roots {
		if root.Bypass != Uncached && !e.touches(root) {
			e.tables = append(e.tables, root)
		}
	}
}

func (e *effects) touches(t *Table) bool {
	return slices.ContainsFunc(e.tables, func(other *Table) bool { return other.Tag == t.Tag })
}

func (e *effects) addTo(changes *consistency.Changes) {
	switch e.reach {
	case schema:
		changes.AddSchema()
	case everything:
		changes.AddEverything()
	case namedTables:
		for _, t := range e.tables {
			changes.Add(t.Tag)
		}
	}
}

func (e *effects) describe() (lines []string) {
	switch e.reach {
	case schema:
		return []string{"everything, and the catalog"}
	case everything:
		return []string{"everything"}
	case namedTables:
		for _, t := range e.tables {
			lines = append(lines, t.Name+":any", t.Name+":unknown")
		}
	}
	return lines
}

// written is one way of writing to a family.
type written struct {
	family  *family
	events  sqlscan.Event
	column  string // "" for any
	cascade bool
}

// writeAll follows a write to a name that may mean any of the targets.
func (s *survey) writeAll(targets []*Table, w sqlscan.Write) {
	if len(targets) == 0 {
		s.effects.widen(everything)
	}
	for _, t := range targets {
		s.write(t, w)
	}
}

func (s *survey) write(t *Table, w sqlscan.Write) {
	columns := w.Columns
	if columns == nil {
		columns = []string{""}
	}
	fresh := false
	for _, column := range columns {
		key := written{t.family, w.Events, column, w.Cascade}
		fresh = fresh || !s.seenWrites[key]
		s.seenWrites[key] = true
	}
	if !fresh {
		return
	}
	if t.Bypass == SystemTable {
		s.effects.widen(schema)
	}
	s.effects.touch(t)
	s.fire(t, w)
	s.cascade(t, w)
}

// eventsOf allows for an update that moves a row to another partition.
func (f *family) eventsOf(w sqlscan.Write) sqlscan.Event {
	if w.Events&sqlscan.Update != 0 && len(f.members) > 1 {
		return w.Events | sqlscan.AnyRowEvent
	}
	return w.Events
}

// fire follows the code that a write runs, even if it then changes no row.
func (s *survey) fire(t *Table, w sqlscan.Write) {
	f := t.family
	for _, trigger := range f.triggers {
		if trigger.events&f.eventsOf(w) != 0 {
			s.routine(trigger.routine, inBody)
		}
	}
	for _, stored := range slices.Concat(f.expressions, f.rules, t.policies) {
		s.tree(stored, inBody)
	}
	if t.query != nil {
		s.tree(t.query, inBody)
	}
	if t.View && t.query != nil {
		s.writeAll(t.query.relations, sqlscan.Write{Events: w.Events})
	}
}

// cascade follows the foreign keys that pass on the change of a row.
func (s *survey) cascade(t *Table, w sqlscan.Write) {
	events, mayChange := t.family.eventsOf(w), t.family.mayChange(w)
	for _, key := range t.family.referrers {
		if w.Cascade {
			s.write(key.child, w)
		}
		if events&sqlscan.Delete != 0 && key.onDelete != 0 {
			s.write(key.child, sqlscan.Write{Events: key.onDelete, Columns: key.columns})
		}
		if key.onUpdate != 0 && slices.ContainsFunc(key.referred, mayChange) {
			s.write(key.child, sqlscan.Write{Events: key.onUpdate, Columns: key.columns})
		}
	}
}

// mayChange tells the columns that a write may change in an existing row.
func (f *family) mayChange(w sqlscan.Write) func(column string) bool {
	if w.Events&sqlscan.Update == 0 {
		return func(string) bool { return false }
	}
	columns, known := slices.Concat(w.Columns, f.generated), w.Columns != nil
	for _, trigger := range f.triggers {
		if trigger.beforeRow && trigger.events&f.eventsOf(w) != 0 && (trigger.events&sqlscan.Update != 0 || len(f.members) > 1) {
			assigned, ok := trigger.routine.assigned()
			columns, known = append(columns, assigned...), known && ok
		}
	}
	return func(column string) bool { return !known || slices.Contains(columns, column) }
}
