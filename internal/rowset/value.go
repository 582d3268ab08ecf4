package rowset

import (
	"database/sql/driver"
	"encoding/binary"
	"math"
	"sync"
	"time"
)

// A Kind leads each encoded value. Kinds are per value, not per column: an
// infinite timestamp is a string among times.
type Kind byte

// The kinds are part of the entry format: only append.
const (
	Null Kind = iota
	False
	True
	Int
	Float
	String
	Bytes
	Time
)

// A time's zone is rebuilt by its kind, as the reading process's driver would have.
const (
	zoneUTC byte = iota
	zoneLocal
	zoneOffset
	zoneNamed
)

// timeSize is the seconds, the nanoseconds and the kind of zone.
const timeSize = 8 + 4 + 1

// zones are the named locations that this process's driver has returned.
var zones sync.Map

// LearnZone lets this process decode times in the location of t.
func LearnZone(t time.Time) *time.Location {
	known, _ := zones.LoadOrStore(t.Location().String(), t.Location())
	return known.(*time.Location)
}

// AppendText encodes text with its length.
func AppendText[T string | []byte](out []byte, text T) []byte {
	return append(binary.AppendUvarint(out, uint64(len(text))), text...)
}

func appendBool(out []byte, b bool) []byte {
	if b {
		return append(out, byte(True))
	}
	return append(out, byte(False))
}

// AppendValue encodes a driver value, or reports that it cannot be rebuilt exactly.
// No encoded value is a prefix of another.
func AppendValue(out []byte, value driver.Value) ([]byte, bool) {
	switch v := value.(type) {
	case nil:
		return append(out, byte(Null)), true
	case bool:
		return appendBool(out, v), true
	case int64:
		return binary.AppendVarint(append(out, byte(Int)), v), true
	case float64:
		return binary.LittleEndian.AppendUint64(append(out, byte(Float)), math.Float64bits(v)), true
	case string:
		return AppendText(append(out, byte(String)), v), true
	case []byte:
		return AppendText(append(out, byte(Bytes)), v), v != nil
	case time.Time:
		return appendTime(out, v)
	}
	return out, false
}

func appendTime(out []byte, t time.Time) ([]byte, bool) {
	out = binary.LittleEndian.AppendUint64(append(out, byte(Time)), uint64(t.Unix()))
	out = binary.LittleEndian.AppendUint32(out, uint32(t.Nanosecond()))
	switch t.Location() {
	case time.UTC:
		return append(out, zoneUTC), true
	case time.Local:
		return append(out, zoneLocal), true
	}
	_, offset := t.Zone()
	if name := t.Location().String(); name != "" {
		_, knownOffset := t.In(LearnZone(t)).Zone()
		return AppendText(append(out, zoneNamed), name), knownOffset == offset
	}
	return binary.AppendVarint(append(out, zoneOffset), int64(offset)), true
}

// A Reader walks the values of a [Set], row by row. After Kind, call the method
// for that kind; Null, False and True have none.
type Reader struct {
	data   string
	at     int    // moving a pointer instead would cost a write barrier for each value
	links  []*Set // what follows data
	broken bool
}

func (r *Reader) rest() string { return r.data[r.at:] }

func (r *Reader) take(n uint64) string {
	rest := r.rest()
	if n > uint64(len(rest)) {
		r.broken = true
		return ""
	}
	r.at += int(n)
	return rest[:n]
}

// Kind starts the next value.
func (r *Reader) Kind() Kind {
	for r.at >= len(r.data) {
		if len(r.links) == 0 {
			r.broken = true
			return Null
		}
		r.data, r.at, r.links = r.links[0].data, 0, r.links[1:]
	}
	r.at++
	return Kind(r.data[r.at-1])
}

// uvarint is binary.Uvarint for a string.
func (r *Reader) uvarint() (n uint64) {
	for shift := 0; r.at < len(r.data) && shift < 64; shift += 7 {
		b := r.data[r.at]
		r.at++
		if n |= uint64(b&0x7f) << shift; b < 0x80 {
			return n
		}
	}
	r.broken = true
	return 0
}

// Int reads an Int.
func (r *Reader) Int() int64 {
	n := r.uvarint()
	return int64(n>>1) ^ -int64(n&1)
}

// Float reads a Float.
func (r *Reader) Float() float64 {
	bits := []byte(r.take(8))
	if len(bits) < 8 {
		return 0
	}
	return math.Float64frombits(binary.LittleEndian.Uint64(bits))
}

// Text reads a String or Bytes. The result shares the set's memory.
func (r *Reader) Text() string { return r.take(r.uvarint()) }

// Time reads a Time.
func (r *Reader) Time() time.Time {
	fixed := []byte(r.take(timeSize)) // read in place, not copied
	if len(fixed) < timeSize {
		return time.Time{}
	}
	t := time.Unix(int64(binary.LittleEndian.Uint64(fixed)), int64(binary.LittleEndian.Uint32(fixed[8:])))
	switch fixed[12] {
	case zoneUTC:
		return t.UTC()
	case zoneLocal:
		return t
	case zoneOffset:
		return t.In(time.FixedZone("", int(r.Int())))
	}
	if zone, ok := zones.Load(r.Text()); ok {
		return t.In(zone.(*time.Location))
	}
	r.broken = true
	return t
}

// Value reads a value of any kind. Bytes are copied, as Scanners may keep them.
func (r *Reader) Value(kind Kind) driver.Value {
	switch kind {
	case False, True:
		return kind == True
	case Int:
		return r.Int()
	case Float:
		return r.Float()
	case String:
		return r.Text()
	case Bytes:
		return []byte(r.Text())
	case Time:
		return r.Time()
	}
	return nil
}

// Skip passes over a value of any kind.
func (r *Reader) Skip(kind Kind) {
	switch kind {
	case Null, False, True:
	case Int:
		r.uvarint()
	case Float:
		r.take(8)
	case String, Bytes:
		r.Text()
	case Time:
		if rest := r.rest(); len(rest) >= timeSize && rest[timeSize-1] <= zoneLocal {
			r.at += timeSize
		} else { // its zone may be unknown here
			r.Time()
		}
	default:
		r.broken = true
	}
}
