package differential_test

import (
	"database/sql"
	"database/sql/driver"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"testing"
	"time"

	"github.com/google/uuid"
	"github.com/stretchr/testify/assert"
	"gorm.io/gorm"
)

const sampleRows = 5

var sampleColumns = []string{
	"flag", "small", "big", "single", "wide", "exact", "words", "digits", "padded", "blob", "doc", "token", "mood", "instant", "clock", "day", "span", "list",
}

type (
	namedBool  bool
	namedUint  uint16
	namedFloat float32
	namedBytes []byte
	namedTime  time.Time
)

// keeper is a Scanner that keeps what it is given, and shows how often that was.
type keeper struct {
	Seen []any `gorm:"-"`
}

func (k *keeper) Scan(value any) error {
	k.Seen = append(k.Seen, value)
	return nil
}

func (keeper) Value() (driver.Value, error) { return nil, nil }
func (keeper) GormDataType() string         { return "text" }

// described is a Scanner of a basic kind, which refuses some values.
type described string

func (d *described) Scan(value any) error {
	if value == int64(0) {
		return errors.New("zero is refused")
	}
	*d += described(fmt.Sprintf("%T %[1]v", value))
	return nil
}

// A fieldKind is a type of field, with a value to pre-fill it and the columns that usually convert to it.
type fieldKind struct {
	filled  func() any
	tag     string
	columns []string
}

func kind[T any](filled T, columns ...string) fieldKind {
	return fieldKind{filled: func() any { return filled }, tag: "type:text", columns: columns}
}

func pointerKind[T any](filled T, columns ...string) fieldKind {
	return fieldKind{filled: func() any { return new(filled) }, tag: "type:text", columns: columns}
}

func (f fieldKind) tagged(tag string) fieldKind {
	f.tag = tag
	return f
}

var someTime = time.Unix(1e9, 0).UTC()

var fieldKinds = []fieldKind{
	kind(true, "flag"), kind(namedBool(true), "flag"), pointerKind(true, "flag"), kind(sql.NullBool{Bool: true, Valid: true}, "flag"),
	kind(7, "small", "big"), kind(int8(7), "small"), kind(int16(7), "small"), kind(int32(7), "small"), kind(int64(7), "small", "big"),
	kind(uint(7), "big"), kind(uint8(7), "small"), kind(uint64(7), "big"), kind(namedUint(7), "small"), kind(time.Second, "big"),
	pointerKind(7, "big"), pointerKind(namedUint(7), "small"), pointerKind(new(7), "big"), kind(sql.NullInt64{Int64: 7, Valid: true}, "big"),
	kind(sql.Null[int16]{V: 7, Valid: true}, "small"), kind(int64(7), "big").tagged("autoCreateTime:milli"),
	kind(float32(7), "single", "exact"), kind(7.5, "single", "wide", "exact", "big"), kind(namedFloat(7), "single"), pointerKind(7.5, "wide", "exact"),
	kind("old", sampleColumns...), kind(mood("old"), "words", "mood", "blob"), pointerKind("old", sampleColumns...), pointerKind(mood("old"), "mood"),
	kind(sql.NullString{String: "old", Valid: true}, sampleColumns...), pointerKind(sql.NullString{String: "old", Valid: true}, "words"),
	kind([]byte{}, "blob", "words", "doc"), kind(namedBytes{}, "blob"), kind(json.RawMessage{}, "doc"), pointerKind([]byte{}, "blob"),
	kind(someTime, "instant", "clock", "day"), pointerKind(someTime, "instant", "day"), kind(namedTime(someTime), "instant"),
	kind(sql.NullTime{Time: someTime, Valid: true}, "clock"), kind(uuid.Max, "token"), pointerKind(uuid.Max, "token"),
	kind(keeper{[]any{"old"}}, sampleColumns...), pointerKind(keeper{[]any{"old"}}, sampleColumns...), kind(described("old"), sampleColumns...),
	kind([]string{}, "doc").tagged("serializer:json"), pointerKind(any("old"), "doc").tagged("serializer:json"),
	kind("old", "words").tagged("-"), kind("old", "words").tagged("->:false;<-"), kind("old", "words").tagged("->"),
}

// A shape is a way to hold elements. It returns a destination, empty or holding copies of filled.
type shape func(filled reflect.Value, empty bool) any

func pointerTo(v reflect.Value, empty bool) reflect.Value {
	p := reflect.New(v.Type())
	if !empty {
		p.Elem().Set(v)
	}
	return p
}

func sliceOf(v reflect.Value, empty bool) any {
	return pointerTo(reflect.Append(reflect.MakeSlice(reflect.SliceOf(v.Type()), 0, 3), v, v), empty).Interface()
}

var shapes = []shape{
	func(v reflect.Value, empty bool) any { return pointerTo(v, empty).Interface() },
	sliceOf,
	func(v reflect.Value, empty bool) any { return sliceOf(pointerTo(v, false), empty) },
	func(v reflect.Value, empty bool) any { return pointerTo(pointerTo(v, false), empty).Interface() },
	func(v reflect.Value, _ bool) any { return reflect.New(reflect.ArrayOf(2, v.Type())).Interface() },
}

// A member is a field of a generated struct.
type member struct {
	tag   string
	value reflect.Value
}

func (f fieldKind) member(column string) member {
	return member{f.tag + ";column:" + column, reflect.ValueOf(f.filled())}
}

func structOf(members ...member) reflect.Value {
	fields := make([]reflect.StructField, len(members))
	for i, m := range members {
		fields[i] = reflect.StructField{Name: fmt.Sprint("Field", i), Type: m.value.Type(), Tag: reflect.StructTag(`gorm:"` + m.tag + `"`)}
	}
	filled := reflect.New(reflect.StructOf(fields)).Elem()
	for i, m := range members {
		filled.Field(i).Set(m.value)
	}
	return filled
}

// Every kind of field meets every value of every column, in a struct and by itself.
func TestEveryConversion(t *testing.T) {
	t.Parallel()
	w := newWorld(t, samplesSchema, mode{Protocol: "cache_statement"})
	var reads, hits int
	for _, column := range sampleColumns {
		for row := 1; row <= sampleRows; row++ {
			for i, f := range fieldKinds {
				v := w.compare(0, operation{name: fmt.Sprintf("%s of row %d into %T %s", column, row, f.filled(), f.tag), run: func(c *call) {
					for _, dest := range []any{
						shapes[0](structOf(f.member(column)), false), shapes[1+(row+i)%2](structOf(f.member(column)), true),
						shapes[(row+i)%3](reflect.ValueOf(f.filled()), false),
					} {
						c.done(c.db.Table("samples").Select(column).Where("id = ?", row).Find(dest), dest)
					}
				}})
				if reads++; v.statements == 0 {
					hits++
				}
			}
		}
	}
	assert.Greater(t, hits, reads*3/4)
}

func (c *call) samples() *gorm.DB {
	db := c.db.Table("samples").Order("id")
	if c.oneIn(3) {
		return db.Where("id <= ?", c.IntN(sampleRows+1))
	}
	return db.Where("id = ?", 1+c.IntN(sampleRows+1))
}

// field returns a kind of field and, most often, a column that suits it.
func (c *call) field() (fieldKind, string) {
	f := pick(c.Rand, fieldKinds...)
	if c.oneIn(12) {
		return f, pick(c.Rand, sampleColumns...)
	}
	return f, pick(c.Rand, f.columns...)
}

// scans read the samples into generated destinations.
var scans = menu{
	"generated struct": func(c *call) {
		var members []member
		var selected []string
		for i := range 1 + c.IntN(5) {
			f, column := c.field()
			alias := fmt.Sprint("c", i)
			m := f.member(alias)
			switch c.IntN(16) {
			case 0:
				m = member{"embedded", structOf(m)}
			case 1:
				m, alias = member{"embedded;embeddedPrefix:in_", pointerTo(structOf(m), false)}, "in_"+alias
			case 2:
				alias = pick(c.Rand, "c0", `"Field0"`, "unknown", "un__known")
			}
			members, selected = append(members, m), append(selected, column+" AS "+alias)
		}
		element := structOf(members...)
		dest, db := pick(c.Rand, shapes...)(element, c.oneIn(2)), c.samples().Select(selected)
		if c.oneIn(4) {
			db = db.Model(&label{})
		}
		finish := pick(c.Rand, db.Find, db.Find, db.Take, func(dest any, _ ...any) *gorm.DB { return db.Scan(dest) })
		c.done(finish(dest), dest)
	},
	"bare values": func(c *call) {
		f, column := c.field()
		dest, db := pick(c.Rand, shapes...)(reflect.ValueOf(f.filled()), c.oneIn(2)), c.samples()
		if !c.oneIn(4) {
			db = db.Where(column + " IS NOT NULL")
		}
		if c.oneIn(2) {
			db = db.Model(&label{})
		}
		if c.oneIn(3) {
			c.done(db.Select(column).Take(dest), dest)
		} else {
			c.done(db.Pluck(column, dest), dest)
		}
	},
	"driver values": func(c *call) { c.rows(c.samples().Rows()) },
	"sample maps": func(c *call) {
		dest := pick[any](c.Rand, map[string]any{"old": 1}, new(map[string]any), &[]map[string]any{{"old": 1}})
		c.done(c.samples().Find(dest), dest)
	},
}
