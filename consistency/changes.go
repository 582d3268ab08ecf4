package consistency

import (
	"encoding/binary"
	"errors"
	"slices"
)

// MaxKeys is how many key values a commit may name. A table that would take it
// past that is invalidated whole.
const MaxKeys = 10_000

// Changes collects what a transaction wrote. The zero value is empty.
type Changes struct {
	scope  scope
	tables []tableChange
	keys   int
}

// A scope says how far a commit reaches beyond the tables that it names.
type scope byte

const (
	namedTables scope = iota
	allTables
	wholeSchema
)

// A tableChange lists the old and new values of the written rows in each column
// that it covers. Readers treat every other column as changed in unknown ways,
// so two processes need not agree on what the key columns are.
type tableChange struct {
	table   Tag
	covered []Keys
}

// Empty reports whether nothing was written.
func (c *Changes) Empty() bool { return c.scope == namedTables && len(c.tables) == 0 }

// AddEverything records a write to tables that are not known.
func (c *Changes) AddEverything() { *c = Changes{scope: max(c.scope, allTables)} }

// AddSchema records DDL: everything changes, and so may the catalog.
func (c *Changes) AddSchema() { *c = Changes{scope: wholeSchema} }

// Add records a write to a table. Each of covered must hold every old and new
// value that the written rows have in its column; with none, the rows are
// unknown. Add keeps no reference to its arguments.
func (c *Changes) Add(table Tag, covered ...Keys) {
	if c.scope != namedTables {
		return
	}
	at := slices.IndexFunc(c.tables, func(t tableChange) bool { return t.table == table })
	if at < 0 {
		at = len(c.tables)
		c.tables = append(c.tables, tableChange{table, make([]Keys, len(covered))})
		for i, keys := range covered {
			c.tables[at].covered[i].Column = keys.Column
		}
	}

	// A column stays covered only while every write to the table covers it.
	change := &c.tables[at]
	c.keys -= change.size()
	kept := change.covered[:0]
	for _, keys := range change.covered {
		if i := indexColumn(covered, keys.Column); i >= 0 {
			kept = append(kept, Keys{keys.Column, append(keys.Values, covered[i].Values...)})
		}
	}
	change.covered = kept
	if c.keys+change.size() > MaxKeys {
		change.compact()
		// The margin keeps a long transaction from sorting on every statement.
		if c.keys+change.size() > MaxKeys*9/10 {
			change.covered = nil
		}
	}
	c.keys += change.size()
}

// Merge adds everything in other.
func (c *Changes) Merge(other *Changes) {
	if other.scope > c.scope {
		*c = Changes{scope: other.scope}
	}
	for _, change := range other.tables {
		c.Add(change.table, change.covered...)
	}
}

// Coarsen forgets which rows were written, and keeps the tables.
func (c *Changes) Coarsen() {
	for i := range c.tables {
		c.tables[i].covered = nil
	}
	c.keys = 0
}

// Covers reports whether c invalidates, as a whole, every table that other names.
func (c *Changes) Covers(other *Changes) bool {
	if c.scope != namedTables || other.scope != namedTables {
		return c.scope >= other.scope
	}
	for _, change := range other.tables {
		whole := func(t tableChange) bool { return t.table == change.table && len(t.covered) == 0 }
		if !slices.ContainsFunc(c.tables, whole) {
			return false
		}
	}
	return true
}

// Everything reports whether the changes reach every table.
func (c *Changes) Everything() bool { return c.scope != namedTables }

// Schema reports whether the changes include DDL.
func (c *Changes) Schema() bool { return c.scope == wholeSchema }

// Tables yields each table that the changes name, with its covered columns.
func (c *Changes) Tables(yield func(Tag, []Keys) bool) {
	for _, change := range c.tables {
		if !yield(change.table, change.covered) {
			return
		}
	}
}

func indexColumn(covered []Keys, column Tag) int {
	return slices.IndexFunc(covered, func(keys Keys) bool { return keys.Column == column })
}

func (t *tableChange) size() (values int) {
	for _, keys := range t.covered {
		values += len(keys.Values)
	}
	return values
}

func (t *tableChange) compact() {
	for i, keys := range t.covered {
		slices.Sort(keys.Values)
		t.covered[i].Values = slices.Compact(keys.Values)
	}
}

// changesFormat leads an encoded Changes, which is little-endian:
//
//	format u8, scope u8, then per table: tag u64, columns u32,
//	then per column: tag u64, values u32, then per value: tag u64
const changesFormat = 1

func (c *Changes) encode() string {
	out := append(make([]byte, 0, 128+8*c.keys), changesFormat, byte(c.scope))
	appendHeader := func(tag Tag, count int) {
		out = binary.LittleEndian.AppendUint64(out, uint64(tag))
		out = binary.LittleEndian.AppendUint32(out, uint32(count))
	}
	c.keys = 0
	for _, change := range c.tables {
		change.compact()
		c.keys += change.size()
		appendHeader(change.table, len(change.covered))
		for _, keys := range change.covered {
			appendHeader(keys.Column, len(keys.Values))
			for _, value := range keys.Values {
				out = binary.LittleEndian.AppendUint64(out, uint64(value))
			}
		}
	}
	return string(out)
}

var errUnreadable = errors.New("unreadable log record")

// decodeChanges reads what encode wrote. Anything else, such as a later
// format, decodes to the widest change there is.
func decodeChanges(text string) Changes {
	changes, err := parseChanges([]byte(text))
	if err != nil {
		return Changes{scope: wholeSchema}
	}
	return changes
}

func parseChanges(in []byte) (Changes, error) {
	if len(in) < 2 || in[0] != changesFormat || scope(in[1]) > wholeSchema {
		return Changes{}, errUnreadable
	}
	changes := Changes{scope: scope(in[1])}
	in = in[2:]
	readHeader := func() (tag Tag, count int, ok bool) {
		if len(in) < 12 {
			return 0, 0, false
		}
		tag, n := Tag(binary.LittleEndian.Uint64(in)), binary.LittleEndian.Uint32(in[8:])
		in = in[12:]
		return tag, int(n), uint64(n) <= uint64(len(in)/8)
	}
	for len(in) > 0 {
		table, columns, ok := readHeader()
		if !ok {
			return Changes{}, errUnreadable
		}
		change := tableChange{table, make([]Keys, columns)}
		for i := range change.covered {
			column, count, ok := readHeader()
			if !ok {
				return Changes{}, errUnreadable
			}
			values := make([]Tag, count)
			for j := range values {
				values[j], in = Tag(binary.LittleEndian.Uint64(in)), in[8:]
			}
			change.covered[i] = Keys{column, values}
			changes.keys += count
		}
		changes.tables = append(changes.tables, change)
	}
	return changes, nil
}
