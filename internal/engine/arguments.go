package engine

import (
	"crypto/sha256"
	"database/sql/driver"
	"encoding/binary"
	"fmt"
	"math"
	"reflect"
	"time"

	"github.com/cacheplugin/cacheplugin/internal/postgres"
	"github.com/cacheplugin/cacheplugin/internal/rowset"
	"github.com/cacheplugin/cacheplugin/internal/store"
)

// maxArgumentDepth bounds pointers, Valuers and arrays within each other.
const maxArgumentDepth = 8

// Marks in a key, beyond the kinds of rowset.
const (
	markType byte = 0x80 + iota
	markArray
	markAmbiguous
	markWallClock
)

// ambiguous is a value that the driver sends as its number or as its text,
// depending on the parameter's type. It tells keys apart, but narrows no read.
type ambiguous struct {
	value driver.Value
	text  string
}

// reduce returns the value that the driver sends for arg, sharing no memory
// that the caller can change except bytes. It fails for what it does not know.
func reduce(arg any, depth int) (driver.Value, bool) {
	switch v := arg.(type) {
	case nil, bool, int64, float64, string, time.Time, []byte:
		return arg, true
	case int:
		return int64(v), true
	}
	value := reflect.ValueOf(arg)
	switch {
	case depth > maxArgumentDepth || postgres.IsOption(arg):
		return nil, false
	case value.Kind() == reflect.Pointer && value.IsNil():
		_, valuer := arg.(driver.Valuer) // a method of the pointer may make something of nil
		return nil, !valuer || value.Type().Elem().Implements(reflect.TypeFor[driver.Valuer]())
	}
	if valuer, ok := arg.(driver.Valuer); ok {
		sent, err := valuer.Value()
		if err != nil {
			return nil, false
		}
		return reduce(sent, depth+1)
	}
	reduced, ok := reduceKind(value, depth)
	if stringer, isStringer := arg.(fmt.Stringer); isStringer && ok && value.Kind() != reflect.Pointer {
		if text := stringer.String(); value.Kind() != reflect.String || text != value.String() {
			return ambiguous{reduced, text}, true
		}
	}
	return reduced, ok
}

func reduceKind(value reflect.Value, depth int) (driver.Value, bool) {
	switch kind := value.Kind(); {
	case kind == reflect.Pointer:
		return reduce(value.Elem().Interface(), depth+1)
	case kind == reflect.Bool:
		return value.Bool(), true
	case kind == reflect.String:
		return value.String(), true
	case value.CanInt():
		return value.Int(), true
	case value.CanUint():
		return int64(value.Uint()), value.Uint() <= math.MaxInt64
	case value.CanFloat():
		return value.Float(), true
	case kind == reflect.Slice && value.IsNil():
		return nil, true
	case kind == reflect.Slice && value.Type().Elem().Kind() == reflect.Uint8:
		return value.Bytes(), true
	case kind == reflect.Slice || kind == reflect.Array:
		items := make([]driver.Value, value.Len())
		for i := range items {
			var ok bool
			if items[i], ok = reduce(value.Index(i).Interface(), depth+1); !ok {
				return nil, false
			}
		}
		return items, true
	}
	return nil, false
}

func reduceAll(args []any) ([]driver.Value, bool) {
	values := make([]driver.Value, len(args))
	for i, arg := range args {
		var ok bool
		if values[i], ok = reduce(arg, 0); !ok {
			return nil, false
		}
	}
	return values, true
}

// appendArgument adds arg to a key. Integers of every width are one, and so are a
// pointer and its target; other types are named, as the driver may treat them apart.
func appendArgument(out []byte, arg any) ([]byte, bool) {
	switch v := arg.(type) {
	case int:
		return appendInt(out, int64(v)), true
	case int64:
		return appendInt(out, v), true
	case uint:
		return appendInt(out, int64(v)), v <= math.MaxInt64
	case uint64:
		return appendInt(out, int64(v)), v <= math.MaxInt64
	case int32:
		return appendInt(out, int64(v)), true
	case string, bool, nil:
		return appendValue(out, arg), true
	}
	value, ok := reduce(arg, 0)
	if !ok {
		return out, false
	}
	named := reflect.TypeOf(arg)
	if named.Kind() == reflect.Pointer {
		named = named.Elem()
	}
	if _, isInt := value.(int64); named != reflect.TypeFor[string]() && (!isInt || named.PkgPath() != "") {
		out = rowset.AppendText(append(out, markType), named.String())
	}
	return appendValue(out, value), true
}

func appendInt(out []byte, n int64) []byte {
	return binary.AppendVarint(append(out, byte(rowset.Int)), n)
}

func appendValue(out []byte, value driver.Value) []byte {
	switch v := value.(type) {
	case []driver.Value:
		out = binary.AppendUvarint(append(out, markArray), uint64(len(v)))
		for _, item := range v {
			out = appendValue(out, item)
		}
		return out
	case ambiguous:
		return appendValue(rowset.AppendText(append(out, markAmbiguous), v.text), v.value)
	case time.Time: // a timestamp column compares by the wall clock, so the offset matters
		_, offset := v.Zone()
		return appendInt(appendInt(appendInt(append(out, markWallClock), v.Unix()), int64(v.Nanosecond())), int64(offset))
	case []byte:
		if v == nil {
			return append(out, byte(rowset.Null))
		}
	}
	out, _ = rowset.AppendValue(out, value) // it takes every other reduced value
	return out
}

// keyPrefix starts the text of a key, in buffer.
func keyPrefix(buffer []byte, digest *[32]byte, prepared bool, scope string) []byte {
	out := append(append(buffer[:0], digest[:]...), byte(rowset.False))
	if prepared { // which can change how the driver decodes times
		out[len(out)-1] = byte(rowset.True)
	}
	return rowset.AppendText(out, scope)
}

// maxOverlay is how much of a digest finishKey may write over. The other 160 bits
// still tell digests apart.
const maxOverlay = 12

// finishKey adds args to the text of a key, which starts with a digest, and hashes it.
// If the rest is short, it is laid over the digest instead, with its length.
func finishKey(text []byte, args ...any) (key store.Key, ok bool) {
	for _, arg := range args {
		if text, ok = appendArgument(text, arg); !ok {
			return key, false
		}
	}
	rest := text[len(key):]
	if len(rest) >= maxOverlay {
		return sha256.Sum256(text), true
	}
	key = store.Key(text)
	key[0] ^= byte(len(rest))
	for i, b := range rest {
		key[1+i] ^= b
	}
	return key, true
}

// detach copies args, so that a load can use them after the caller has returned.
func detach(args []any) []any {
	detached := make([]any, len(args))
	for i, arg := range args {
		detached[i] = detachOne(arg)
	}
	return detached
}

func detachOne(arg any) any {
	value := reflect.ValueOf(arg)
	if valuer, ok := arg.(driver.Valuer); ok && (value.Kind() != reflect.Pointer || !value.IsNil()) {
		sent, _ := valuer.Value() // it has just succeeded, for the key
		return detachOne(sent)
	}
	switch kind := value.Kind(); {
	case kind == reflect.Pointer && !value.IsNil():
		return detachOne(value.Elem().Interface())
	case kind == reflect.Slice && !value.IsNil():
		return reflect.AppendSlice(reflect.MakeSlice(value.Type(), 0, value.Len()), value).Interface()
	}
	return arg
}
