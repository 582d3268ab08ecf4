// Package rowset holds query results as the driver returned them, in one
// immutable encoding that serves both in memory and in Redis.
package rowset

import (
	"database/sql"
	"encoding/binary"
	"reflect"
	"slices"
	"sync"
	"time"
)

// A Column is what database/sql can say about one column of a result.
type Column struct {
	Name, DatabaseType     string
	ScanType               reflect.Type
	Length                 int64
	Precision, Scale       int64
	HasLength, HasDecimals bool
	Nullable, HasNullable  bool
}

// A Header describes a result's columns. The results of one statement share one.
type Header struct {
	Columns []Column
	// Memo keeps what the header's readers derive from it.
	Memo sync.Map

	encoded string // empty if a scan type is not one of scanTypes
}

// scanTypes are encoded by their position: only append.
var scanTypes = []reflect.Type{
	reflect.TypeFor[any](), reflect.TypeFor[string](), reflect.TypeFor[[]byte](), reflect.TypeFor[bool](),
	reflect.TypeFor[int16](), reflect.TypeFor[int32](), reflect.TypeFor[int64](),
	reflect.TypeFor[float32](), reflect.TypeFor[float64](), reflect.TypeFor[time.Time](),
}

func describe(types []*sql.ColumnType) []Column {
	columns := make([]Column, len(types))
	for i, t := range types {
		c := &columns[i]
		c.Name, c.DatabaseType, c.ScanType = t.Name(), t.DatabaseTypeName(), t.ScanType()
		c.Length, c.HasLength = t.Length()
		c.Precision, c.Scale, c.HasDecimals = t.DecimalSize()
		c.Nullable, c.HasNullable = t.Nullable()
	}
	return columns
}

// newHeader returns the header of columns, which is likely if that has the same ones.
func newHeader(columns []Column, likely *Header) *Header {
	if likely != nil && slices.Equal(likely.Columns, columns) {
		return likely
	}
	out := binary.AppendUvarint(nil, uint64(len(columns)))
	for _, c := range columns {
		scanType := slices.Index(scanTypes, c.ScanType)
		if scanType < 0 {
			return &Header{Columns: columns}
		}
		out = AppendText(AppendText(out, c.Name), c.DatabaseType)
		for _, n := range []int64{int64(scanType), c.Length, c.Precision, c.Scale} {
			out = binary.AppendVarint(out, n)
		}
		for _, flag := range []bool{c.HasLength, c.HasDecimals, c.Nullable, c.HasNullable} {
			out = appendBool(out, flag)
		}
	}
	return &Header{Columns: columns, encoded: string(out)}
}

func decodeHeader(encoded string) (*Header, bool) {
	r := Reader{data: encoded}
	count := r.uvarint()
	if count > uint64(len(encoded)) {
		return nil, false
	}
	columns := make([]Column, count)
	for i := range columns {
		c := &columns[i]
		c.Name, c.DatabaseType = r.Text(), r.Text()
		scanType := r.Int()
		if scanType < 0 || scanType >= int64(len(scanTypes)) {
			return nil, false
		}
		c.ScanType, c.Length, c.Precision, c.Scale = scanTypes[scanType], r.Int(), r.Int(), r.Int()
		c.HasLength, c.HasDecimals = r.Kind() == True, r.Kind() == True
		c.Nullable, c.HasNullable = r.Kind() == True, r.Kind() == True
	}
	return &Header{Columns: columns, encoded: encoded}, !r.broken
}
