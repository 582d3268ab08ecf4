package callbacks

import (
	"database/sql"
	"reflect"
	"strconv"
	"time"
	"unsafe"

	"github.com/cacheplugin/cacheplugin/internal/rowset"
)

// A setter stores the reader's next value, which is not NULL, as database/sql
// would convert it. It reports false for a conversion that it leaves to database/sql.
//
// dest points to a value of the type that the setter was made for. Going through
// reflect.Value instead would double the cost of a list.
type setter func(dest unsafe.Pointer, kind rowset.Kind, r *rowset.Reader) bool

var settersByKind = map[reflect.Kind]setter{
	reflect.String: setString, reflect.Bool: setBool,
	reflect.Float32: setFloat[float32], reflect.Float64: setFloat[float64],
	reflect.Int: setInteger[int], reflect.Int8: setInteger[int8], reflect.Int16: setInteger[int16],
	reflect.Int32: setInteger[int32], reflect.Int64: setInteger[int64],
	reflect.Uint: setInteger[uint], reflect.Uint8: setInteger[uint8], reflect.Uint16: setInteger[uint16],
	reflect.Uint32: setInteger[uint32], reflect.Uint64: setInteger[uint64],
}

func newSetter(t reflect.Type) setter {
	switch kind := t.Kind(); {
	case kind == reflect.Pointer:
		return pointerSetter(t)
	case reflect.PointerTo(t).Implements(scannerType):
		return scannerSetter(t)
	case t == timeType:
		return setTime
	case kind == reflect.Slice && t.Elem() == reflect.TypeFor[byte]() && t != reflect.TypeFor[sql.RawBytes]():
		return bytesSetter(t.Name() == "")
	}
	return settersByKind[t.Kind()]
}

func pointerSetter(t reflect.Type) setter {
	if t.Elem().Kind() == reflect.Pointer || t.Name() != "" {
		return nil
	}
	target := t.Elem()
	set := newSetter(target)
	if set == nil {
		return nil
	}
	return func(dest unsafe.Pointer, kind rowset.Kind, r *rowset.Reader) bool {
		fresh := reflect.New(target).UnsafePointer()
		*(*unsafe.Pointer)(dest) = fresh
		return set(fresh, kind, r)
	}
}

// scannerSetter scans into a zero value, as GORM does.
func scannerSetter(t reflect.Type) setter {
	return func(dest unsafe.Pointer, kind rowset.Kind, r *rowset.Reader) bool {
		fresh := reflect.New(t)
		if fresh.Interface().(sql.Scanner).Scan(r.Value(kind)) != nil {
			return false
		}
		reflect.NewAt(t, dest).Elem().Set(fresh.Elem())
		return true
	}
}

func bytesSetter(takesStrings bool) setter {
	return func(dest unsafe.Pointer, kind rowset.Kind, r *rowset.Reader) bool {
		ok := kind == rowset.Bytes || kind == rowset.String && takesStrings
		if ok {
			*(*[]byte)(dest) = []byte(r.Text())
		}
		return ok
	}
}

func setTime(dest unsafe.Pointer, kind rowset.Kind, r *rowset.Reader) bool {
	if kind == rowset.Time {
		*(*time.Time)(dest) = r.Time()
	}
	return kind == rowset.Time
}

func setString(dest unsafe.Pointer, kind rowset.Kind, r *rowset.Reader) bool {
	ok := kind == rowset.String || kind == rowset.Bytes
	if ok {
		*(*string)(dest) = r.Text()
	}
	return ok
}

func setBool(dest unsafe.Pointer, kind rowset.Kind, _ *rowset.Reader) bool {
	ok := kind == rowset.True || kind == rowset.False
	if ok {
		*(*bool)(dest) = kind == rowset.True
	}
	return ok
}

type integer interface {
	int | int8 | int16 | int32 | int64 | uint | uint8 | uint16 | uint32 | uint64
}

func setInteger[T integer](dest unsafe.Pointer, kind rowset.Kind, r *rowset.Reader) bool {
	if kind != rowset.Int {
		return false
	}
	n := r.Int()
	*(*T)(dest) = T(n)
	return int64(T(n)) == n && (T(n) < 0) == (n < 0)
}

func setFloat[T float32 | float64](dest unsafe.Pointer, kind rowset.Kind, r *rowset.Reader) bool {
	switch kind {
	case rowset.Float:
		f := r.Float()
		*(*T)(dest) = T(f)
		return float64(T(f)) == f // a float32 that has to round does so from the decimal text
	case rowset.String: // numeric
		f, err := strconv.ParseFloat(r.Text(), 8*int(unsafe.Sizeof(T(0))))
		*(*T)(dest) = T(f)
		return err == nil
	}
	return false
}
