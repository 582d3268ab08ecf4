package rowset

import (
	"database/sql/driver"
	"encoding/binary"
	"iter"
	"slices"
	"strings"
	"sync"
)

// A Set is the rows of one result. It is immutable.
type Set struct {
	Header *Header
	Rows   int
	data   string
}

// None is a result with no columns and no rows.
var None = &Set{Header: NewHeader(nil, nil)}

var buffers = sync.Pool{New: func() any { return new([]byte) }}

// Read takes rows from source up to about limit bytes. If that is all of them it
// closes source and rest is nil. Otherwise rest yields the remaining rows, or the
// error that ended them, and must be closed.
func Read(source Source, limit int, likely *Header) (set Set, rest Source) {
	set.Header = NewHeader(source.Columns(), likely)
	if set.Header.encoded == "" {
		return set, source
	}
	buffer := buffers.Get().(*[]byte)
	out := (*buffer)[:0]
	defer func() {
		set.data, *buffer = string(out), out
		buffers.Put(buffer)
	}()
	row := make([]driver.Value, len(set.Header.Columns))
	for {
		err := source.Next(row)
		if IsEnd(err) {
			if err = source.Close(); err == nil {
				return set, nil
			}
		}
		if err != nil {
			return set, &resumed{Source: source, err: err}
		}
		grown, ok := appendRow(out, row, limit)
		if !ok {
			return set, &resumed{Source: source, row: row}
		}
		out = grown
		set.Rows++
	}
}

func appendRow(out []byte, row []driver.Value, limit int) ([]byte, bool) {
	for _, value := range row {
		var ok bool
		if out, ok = AppendValue(out, value); !ok || len(out) > limit {
			return nil, false
		}
	}
	return out, true
}

// Reader returns a reader at the first value.
func (s *Set) Reader() Reader { return Reader{rest: s.data} }

// Size is the length of the encoded rows.
func (s *Set) Size() int { return len(s.data) }

// Each yields every row as a set of its own, which shares the memory of s.
func (s *Set) Each() iter.Seq[Set] {
	return func(yield func(Set) bool) {
		r := s.Reader()
		for range s.Rows {
			start := r.rest
			for range s.Header.Columns {
				r.Skip(r.Kind())
			}
			if !yield(Set{s.Header, 1, start[:len(start)-len(r.rest)]}) {
				return
			}
		}
	}
}

// Value returns one value of the first row.
func (s *Set) Value(column int) driver.Value {
	r := s.Reader()
	for range column {
		r.Skip(r.Kind())
	}
	return r.Value(r.Kind())
}

// Concat copies the rows of sets into one, or reports that their columns differ.
func Concat(header *Header, sets ...*Set) (Set, bool) {
	joined, size := Set{Header: header}, 0
	for _, s := range sets {
		if s.Header != header && s.Header.encoded != header.encoded {
			return Set{}, false
		}
		joined.Rows, size = joined.Rows+s.Rows, size+len(s.data)
	}
	var data strings.Builder
	data.Grow(size)
	for _, s := range sets {
		data.WriteString(s.data)
	}
	joined.data = data.String()
	return joined, true
}

// SameRows reports whether two sets hold the same rows, in any order.
func (s *Set) SameRows(other *Set) bool {
	sorted := func(s *Set) (rows []string) {
		for row := range s.Each() {
			rows = append(rows, row.data)
		}
		slices.Sort(rows)
		return rows
	}
	return s.Rows == other.Rows && (s.data == other.data || slices.Equal(sorted(s), sorted(other)))
}

// Append encodes the set with its header.
func (s *Set) Append(out []byte) []byte {
	out = slices.Grow(out, len(s.Header.encoded)+len(s.data)+2*binary.MaxVarintLen64)
	out = binary.AppendUvarint(AppendText(out, s.Header.encoded), uint64(s.Rows))
	return append(out, s.data...)
}

// Decode reads what Append wrote, and checks that every value can be rebuilt here.
func Decode(encoded []byte, likely *Header) (Set, bool) {
	size, n := binary.Uvarint(encoded)
	if n <= 0 || size == 0 || size > uint64(len(encoded)-n) {
		return Set{}, false
	}
	header, ok := likely, likely != nil && likely.encoded == string(encoded[n:][:size])
	if !ok {
		header, ok = decodeHeader(string(encoded[n:][:size]))
	}
	r := Reader{rest: string(encoded[n:][size:])}
	rows := r.uvarint()
	if !ok || rows > uint64(len(r.rest)) {
		return Set{}, false
	}
	set := Set{header, int(rows), r.rest}
	for i := 0; i < set.Rows*len(header.Columns) && !r.broken; i++ {
		r.Skip(r.Kind())
	}
	return set, !r.broken && r.rest == ""
}
