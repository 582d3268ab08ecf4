package callbacks

import (
	"database/sql"
	"reflect"
	"runtime"
	"slices"
	"strings"
	"time"
	"unsafe"

	"gorm.io/gorm"
	"gorm.io/gorm/schema"
	"gorm.io/gorm/utils"

	"github.com/cacheplugin/cacheplugin/internal/rowset"
)

// fill is a shortcut for gorm.Scan, for destinations and values whose outcome
// is certain. At anything else it gives up, and the rows are replayed: by then
// it has only set what the replay sets again.
func fill(db *gorm.DB, set *rowset.Set) bool {
	stmt := db.Statement
	dest := stmt.ReflectValue
	if len(stmt.ColumnMapping) > 0 || !dest.CanSet() {
		return false
	}
	key := fillerKey{stmt.Schema, reflect.TypeOf(stmt.Dest)}
	found, ok := set.Header.Memo.Load(key)
	if !ok {
		found = newFiller(db, set.Header.Columns)
		set.Header.Memo.Store(key, found)
	}
	f := found.(*filler)
	if f == nil {
		return false
	}

	reader, rows := set.Reader(), set.Rows
	switch {
	case dest.Kind() == reflect.Slice:
		ok = f.slice(dest, &reader, rows)
	case dest.Kind() == reflect.Struct:
		rows = min(rows, 1)
		fallthrough
	default:
		ok = rows == 0 || rows == 1 && f.row(dest, &reader, false)
	}
	if !ok {
		return false
	}
	if db.RowsAffected = int64(rows); rows == 0 && stmt.RaiseErrorOnNotFound {
		_ = db.AddError(gorm.ErrRecordNotFound)
	}
	return true
}

type fillerKey struct {
	model *schema.Schema
	dest  reflect.Type
}

// A filler sets one kind of element from one kind of row.
type filler struct {
	columns []target
	// bare is set if the element is the value itself, which cannot be NULL.
	bare bool
}

// A target is where a column goes. With no setter, it goes nowhere.
type target struct {
	offset uintptr
	of     reflect.Type
	set    setter
}

var (
	scannerType = reflect.TypeFor[sql.Scanner]()
	timeType    = reflect.TypeFor[time.Time]()
)

// newFiller follows the choices of gorm.Scan, and returns nil wherever they are not plain.
func newFiller(db *gorm.DB, columns []rowset.Column) *filler {
	stmt := db.Statement
	element := stmt.ReflectValue.Type()
	if reflect.TypeOf(stmt.Dest) != reflect.PointerTo(element) {
		return nil
	}
	many := element.Kind() == reflect.Slice
	if many {
		if element = element.Elem(); element.Kind() == reflect.Pointer && element.Elem().Kind() == reflect.Struct {
			element = element.Elem()
		}
	}
	if element.Kind() != reflect.Struct {
		set := newSetter(element)
		if set == nil || len(columns) != 1 || element.Kind() == reflect.Pointer || !many && (element.PkgPath() != "" || element.Name() == "") {
			return nil
		}
		return &filler{columns: []target{{set: set}}, bare: true}
	}

	model := stmt.Schema
	if model == nil || element.ConvertibleTo(timeType) || reflect.PointerTo(element).Implements(scannerType) {
		return nil
	}
	if element != model.ModelType {
		smaller := gorm.Statement{DB: db}
		if smaller.Parse(stmt.Dest) != nil || smaller.Schema.ModelType != element {
			return nil
		}
		model = smaller.Schema
	}
	f := &filler{columns: make([]target, len(columns))}
	for i, column := range columns {
		field := model.LookUpField(column.Name)
		switch {
		case slices.ContainsFunc(columns[:i], func(c rowset.Column) bool { return c.Name == column.Name }):
			return nil
		case field != nil && field.Readable:
			t := fieldTarget(element, field)
			if t.set == nil || slices.ContainsFunc(f.columns[:i], func(other target) bool { return other.of == t.of && other.offset == t.offset }) {
				return nil
			}
			f.columns[i] = t
		case len(columns) == 1 || len(utils.SplitNestedRelationName(column.Name)) > 1:
			return nil
		}
	}
	return f
}

func fieldTarget(element reflect.Type, field *schema.Field) target {
	// A negative index is an embedded pointer. A plugin may have replaced Set.
	setterName := runtime.FuncForPC(reflect.ValueOf(field.Set).Pointer()).Name()
	if field.Serializer != nil || slices.Min(field.StructField.Index) < 0 || !strings.HasPrefix(setterName, "gorm.io/gorm/schema.") {
		return target{}
	}
	t := target{of: element}
	for _, index := range field.StructField.Index {
		t.offset, t.of = t.offset+t.of.Field(index).Offset, t.of.Field(index).Type
	}
	t.set = newSetter(t.of)
	return t
}

func (f *filler) slice(dest reflect.Value, reader *rowset.Reader, rows int) bool {
	filled := dest
	if dest.Cap() == 0 || dest.Cap() < rows {
		filled = reflect.MakeSlice(dest.Type(), rows, rows)
	} else { // GORM reuses the caller's array
		filled = filled.Slice(0, rows)
		filled.Clear()
	}
	for i := range rows {
		element := filled.Index(i)
		if element.Kind() == reflect.Pointer {
			element.Set(reflect.New(element.Type().Elem()))
			element = element.Elem()
		}
		if !f.row(element, reader, true) {
			return false
		}
	}
	dest.Set(filled)
	return true
}

func (f *filler) row(element reflect.Value, reader *rowset.Reader, zeroed bool) bool {
	base := unsafe.Pointer(element.UnsafeAddr())
	for i := range f.columns {
		column, kind := &f.columns[i], reader.Kind()
		switch field := unsafe.Add(base, column.offset); {
		case column.set == nil:
			reader.Skip(kind)
		case kind != rowset.Null:
			if !column.set(field, kind, reader) {
				return false
			}
		// What NULL does to a field that holds a value depends on the field's type.
		case f.bare || !zeroed && !reflect.NewAt(column.of, field).Elem().IsZero():
			return false
		}
	}
	return true
}
