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
	links  []*Set // in place of data: see Chain
}

// None is a result with no columns and no rows.
var None = &Set{Header: newHeader(nil, nil)}

var buffers = sync.Pool{New: func() any { return new([]byte) }}

// Read takes rows from source up to about limit bytes. If that is all of them it
// closes source and rest is nil. Otherwise rest yields the remaining rows, or the
// error that ended them, and must be closed.
func Read(source Source, limit int, likely *Header) (set Set, rest Source) {
	set.Header = newHeader(source.Columns(), likely)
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
func (s *Set) Reader() Reader { return Reader{data: s.data, links: s.links} }

// Size is the length of the encoded rows.
func (s *Set) Size() int { return len(s.data) }

// Each yields every row as a set of its own, which shares the memory of s.
func (s *Set) Each() iter.Seq[Set] {
	return func(yield func(Set) bool) {
		r := s.Reader()
		for range s.Rows {
			start := r.at
			for range s.Header.Columns {
				r.Skip(r.Kind())
			}
			if !yield(Set{Header: s.Header, Rows: 1, data: s.data[start:r.at]}) {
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

// Clone returns a copy of s that shares no memory with a larger set.
func (s *Set) Clone() Set { return Set{Header: s.Header, Rows: s.Rows, data: strings.Clone(s.data)} }

// Chain joins one or more sets with no copy, or reports that their columns differ.
// The result is only for a Reader or a Replay.
func Chain(sets []*Set) (*Set, bool) {
	chain := &Set{Header: sets[0].Header, links: sets}
	for _, s := range sets {
		if s.Header != chain.Header && s.Header.encoded != chain.Header.encoded {
			return nil, false
		}
		chain.Rows += s.Rows
	}
	return chain, true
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
	r := Reader{data: string(encoded[n:][size:])}
	rows := r.uvarint()
	if !ok || rows > uint64(len(r.rest())) {
		return Set{}, false
	}
	set := Set{Header: header, Rows: int(rows), data: r.rest()}
	for i := 0; i < set.Rows*len(header.Columns) && !r.broken; i++ {
		r.Skip(r.Kind())
	}
	return set, !r.broken && r.rest() == ""
}
