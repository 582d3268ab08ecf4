package consistency

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// A slot is the state of a tag: its open fences in the high bits, and the number
// of the last record that touched it in the low ones. A fenced slot is thus
// greater than any stamp, and validation is a single comparison.
type slot struct{ atomic.Uint64 }

const (
	seqBits = 44
	seqMask = 1<<seqBits - 1
)

func (s *slot) touch(seq uint64, fences int64) {
	s.Store(s.Load()&^seqMask + uint64(fences)<<seqBits | seq)
}

// rowSlots is the size of the table of key values. Each value has two slots and
// counts as touched only if both are, so a collision rarely costs an entry.
const rowSlots = 1 << 19

// tableSlots are exact, or one hot row could keep flushing a table.
type tableSlots struct {
	anyRow slot
	// A column's slot is touched by the writes that do not cover it.
	columns atomic.Pointer[[]*columnSlot]
	// rest stands for the columns that no write has covered yet.
	rest slot
}

type columnSlot struct {
	column Tag
	slot
}

// A mirror is one process's copy of one unbroken stretch of the log. Only the
// follower changes it; readers take no lock.
type mirror struct {
	history    string
	position   atomic.Uint64
	everything slot // starts at the floor: what came before is unknown
	schema     slot
	rows       *[rowSlots]slot
	tables     sync.Map // Tag → *tableSlots
	tracked    map[Tag]*trackedColumn

	// Only the follower reads these.
	open  map[string]*hold // by fence id
	holds map[string]*hold // by encoded changes
}

// A hold is the open fences that have the same changes.
type hold struct {
	encoded string
	changes Changes
	fences  int
	since   time.Duration // when this unbroken run of fences was first seen
}

func newMirror(history string, floor uint64, tracked []Tag) *mirror {
	m := &mirror{
		history: history,
		rows:    new([rowSlots]slot),
		tracked: make(map[Tag]*trackedColumn, len(tracked)),
		open:    map[string]*hold{},
		holds:   map[string]*hold{},
	}
	m.position.Store(floor)
	m.everything.Store(floor)
	m.schema.Store(floor)
	for _, column := range tracked {
		m.tracked[column] = &trackedColumn{last: map[Tag]uint64{}}
	}
	return m
}

// apply takes in one record. A fence that is known already, or a lift of one that
// is not, only touches its tags: old records are replayed over current fences.
func (m *mirror) apply(seq uint64, record string) {
	if len(record) <= fenceIDSize {
		m.touch(&Changes{scope: wholeSchema}, seq, 0)
		return
	}
	kind, id, encoded := record[:1], record[1:1+fenceIDSize], record[1+fenceIDSize:]
	held := m.open[id]
	switch {
	case kind == kindFence && held == nil:
		if held = m.holds[encoded]; held == nil {
			held = &hold{encoded: encoded, changes: decodeChanges(encoded), since: now()}
			m.holds[encoded] = held
		}
		held.fences++
		m.open[id] = held
		m.touch(&held.changes, seq, +1)
	case kind == kindLift && held != nil:
		delete(m.open, id)
		if held.fences--; held.fences == 0 {
			delete(m.holds, held.encoded)
		}
		m.touch(&held.changes, seq, -1)
	default:
		changes := decodeChanges(encoded)
		m.touch(&changes, seq, 0)
	}
}

func (m *mirror) touch(changes *Changes, seq uint64, fences int64) {
	if changes.scope >= allTables {
		m.everything.touch(seq, fences)
	}
	if changes.scope == wholeSchema {
		m.schema.touch(seq, fences)
	}
	for _, change := range changes.tables {
		table := m.tableFor(change)
		table.anyRow.touch(seq, fences)
		for _, known := range *table.columns.Load() {
			if indexColumn(change.covered, known.column) < 0 {
				known.touch(seq, fences)
			}
		}
		table.rest.touch(seq, fences)
		for _, keys := range change.covered {
			if tracked := m.tracked[keys.Column]; tracked != nil {
				tracked.add(keys.Values, seq)
			}
			for _, value := range keys.Values {
				first, second := m.slotsOf(value)
				first.touch(seq, fences)
				second.touch(seq, fences)
			}
		}
	}
}

// tableFor returns the slots of the changed table, with one for each covered column.
func (m *mirror) tableFor(change tableChange) *tableSlots {
	table := m.table(change.table)
	if table == nil {
		table = new(tableSlots)
		table.columns.Store(new([]*columnSlot))
		m.tables.Store(change.table, table)
	}
	for _, keys := range change.covered {
		if table.column(keys.Column) == &table.rest {
			added := &columnSlot{column: keys.Column}
			added.Store(table.rest.Load())
			columns := append(slices.Clone(*table.columns.Load()), added)
			table.columns.Store(&columns)
		}
	}
	return table
}

func (m *mirror) table(tag Tag) *tableSlots {
	found, _ := m.tables.Load(tag)
	table, _ := found.(*tableSlots)
	return table
}

func (t *tableSlots) column(tag Tag) *slot {
	if tag == 0 {
		return &t.anyRow
	}
	for _, known := range *t.columns.Load() {
		if known.column == tag {
			return &known.slot
		}
	}
	return &t.rest
}

func (m *mirror) slotsOf(value Tag) (first, second *slot) {
	return &m.rows[value%rowSlots], &m.rows[value>>32%rowSlots]
}

// columnState is the slot value of a dependency, leaving its values aside.
func (m *mirror) columnState(dep *Dependency) uint64 {
	if table := m.table(dep.Table); table != nil {
		return table.column(dep.Column).Load()
	}
	return 0
}

func (m *mirror) valueState(value Tag) uint64 {
	first, second := m.slotsOf(value)
	return min(first.Load(), second.Load())
}

// state is the greatest slot value among deps, leaving the floor aside.
func (m *mirror) state(deps []Dependency) (state uint64) {
	for i := range deps {
		state = max(state, m.columnState(&deps[i]))
		for _, value := range deps[i].Values {
			state = max(state, m.valueState(value))
		}
	}
	return state
}

// untouched is state(deps) <= seq, with as few looks into the large table as will do.
func (m *mirror) untouched(deps []Dependency, seq uint64) bool {
	for i := range deps {
		table := m.table(deps[i].Table)
		if table == nil || table.anyRow.Load() <= seq {
			continue
		}
		if table.column(deps[i].Column).Load() > seq {
			return false
		}
		for _, value := range deps[i].Values {
			if first, second := m.slotsOf(value); first.Load() > seq && second.Load() > seq {
				return false
			}
		}
	}
	return true
}
