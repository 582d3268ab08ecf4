package callbacks

import (
	"database/sql"
	"reflect"
	"strconv"
	"time"

	"github.com/cacheplugin/cacheplugin/internal/rowset"
)

// A setter stores the reader's next value, which is not NULL, as database/sql
// would convert it. It reports false for a conversion that it leaves to database/sql.
type setter func(dest reflect.Value, kind rowset.Kind, r *rowset.Reader) bool

func newSetter(t reflect.Type) setter {
	zero := reflect.Zero(t)
	switch kind := t.Kind(); {
	case kind == reflect.Pointer:
		return pointerSetter(t)
	case reflect.PointerTo(t).Implements(scannerType):
		return setScanner
	case t == timeType:
		return setTime
	case kind == reflect.String:
		return setString
	case kind == reflect.Bool:
		return setBool
	case zero.CanInt():
		return setInt
	case zero.CanUint() && kind != reflect.Uintptr:
		return setUint
	case zero.CanFloat():
		return setFloat
	case t != reflect.TypeFor[sql.RawBytes]() && kind == reflect.Slice && t.Elem() == reflect.TypeFor[byte]():
		return setBytes
	}
	return nil
}

func pointerSetter(t reflect.Type) setter {
	if t.Elem().Kind() == reflect.Pointer || t.Name() != "" {
		return nil
	}
	set := newSetter(t.Elem())
	if set == nil {
		return nil
	}
	return func(dest reflect.Value, kind rowset.Kind, r *rowset.Reader) bool {
		fresh := reflect.New(t.Elem())
		ok := set(fresh.Elem(), kind, r)
		dest.Set(fresh)
		return ok
	}
}

// setScanner scans into a zero value, as GORM does.
func setScanner(dest reflect.Value, kind rowset.Kind, r *rowset.Reader) bool {
	fresh := reflect.New(dest.Type())
	if fresh.Interface().(sql.Scanner).Scan(r.Value(kind)) != nil {
		return false
	}
	dest.Set(fresh.Elem())
	return true
}

func setTime(dest reflect.Value, kind rowset.Kind, r *rowset.Reader) bool {
	if kind == rowset.Time {
		*dest.Addr().Interface().(*time.Time) = r.Time()
	}
	return kind == rowset.Time
}

func setString(dest reflect.Value, kind rowset.Kind, r *rowset.Reader) bool {
	ok := kind == rowset.String || kind == rowset.Bytes
	if ok {
		dest.SetString(r.Text())
	}
	return ok
}

func setBytes(dest reflect.Value, kind rowset.Kind, r *rowset.Reader) bool {
	ok := kind == rowset.Bytes || kind == rowset.String && dest.Type().Name() == ""
	if ok {
		dest.SetBytes([]byte(r.Text()))
	}
	return ok
}

func setBool(dest reflect.Value, kind rowset.Kind, _ *rowset.Reader) bool {
	ok := kind == rowset.True || kind == rowset.False
	if ok {
		dest.SetBool(kind == rowset.True)
	}
	return ok
}

func setInt(dest reflect.Value, kind rowset.Kind, r *rowset.Reader) bool {
	if kind != rowset.Int {
		return false
	}
	n := r.Int()
	dest.SetInt(n)
	return dest.Int() == n
}

func setUint(dest reflect.Value, kind rowset.Kind, r *rowset.Reader) bool {
	if kind != rowset.Int {
		return false
	}
	n := r.Int()
	dest.SetUint(uint64(n))
	return n >= 0 && dest.Uint() == uint64(n)
}

func setFloat(dest reflect.Value, kind rowset.Kind, r *rowset.Reader) bool {
	switch kind {
	case rowset.Float:
		f := r.Float()
		dest.SetFloat(f)
		return dest.Float() == f // a float32 that has to round does so from the decimal text
	case rowset.String: // numeric
		f, err := strconv.ParseFloat(r.Text(), dest.Type().Bits())
		dest.SetFloat(f)
		return err == nil
	}
	return false
}
