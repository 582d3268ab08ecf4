package consistency

import (
	"encoding/binary"

	"github.com/cespare/xxhash/v2"
)

// A Tag names a set of rows: a table, a key column, or one value of a key
// column. Tags are hashes, so Redis never holds a value, and a collision only
// invalidates more. They are part of the log's format.
type Tag uint64

// TableTag names the rows of a table.
func TableTag(table string) Tag { return Tag(xxhash.Sum64String(table)) }

// Sub names a column of a table, or a value of a column. A value must be in its
// canonical text form, so that values which the database holds equal share a tag.
func (t Tag) Sub(name string) Tag {
	text := binary.LittleEndian.AppendUint64(make([]byte, 0, 64), uint64(t))
	return Tag(xxhash.Sum64(append(text, name...)))
}

// Keys are values of one key column.
type Keys struct {
	Column Tag
	Values []Tag
}

// A Dependency is one use of a table by a read. With a zero Column it stands
// for every row, and otherwise for the rows that have one of the Values there.
type Dependency struct {
	Table Tag
	Keys
}
