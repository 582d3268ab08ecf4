package plan

import (
	"database/sql/driver"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/cacheplugin/cacheplugin/consistency"
	"github.com/cacheplugin/cacheplugin/internal/sqlscan"
)

// A Column is a column of a Table.
type Column struct {
	Name, SQL       string
	Tag             consistency.Tag
	Primary, Unique bool // by itself

	kind     kind
	bits     int      // of an integer
	labels   []string // of an enum
	foreign  bool
	typeName string // as format_type prints it; "" if it has its own collation
}

// A kind is a class of types whose input rules are known.
type kind uint8

const (
	otherKind kind = iota
	boolKind
	timeKind
	// The kinds from here on have an equality that Canonical reproduces.
	integerKind
	uuidKind
	enumKind
	textKind
	paddedKind // char(n), which ignores trailing spaces
)

// builtinTypes is by oid.
var builtinTypes = map[oid]Column{
	"16": {kind: boolKind}, "20": {kind: integerKind, bits: 64}, "21": {kind: integerKind, bits: 16},
	"23": {kind: integerKind, bits: 32}, "25": {kind: textKind}, "1042": {kind: paddedKind},
	"1043": {kind: textKind}, "1082": {kind: timeKind}, "1114": {kind: timeKind},
	"1184": {kind: timeKind}, "2950": {kind: uuidKind},
}

// harmlessCasts leave a value of the kind as it is, or fail.
var harmlessCasts = map[string]kind{
	"bigint": integerKind, "int": integerKind, "int2": integerKind, "int4": integerKind,
	"int8": integerKind, "integer": integerKind, "smallint": integerKind,
	"text": textKind, "varchar": textKind, "uuid": uuidKind,
}

func (c *Column) canBeKey() bool { return c.kind >= integerKind }

// Canonical returns the one text of all the values that the column holds equal
// to v. It fails if the server would reject v, or might read it another way.
func (c *Column) Canonical(v driver.Value) (string, bool) {
	if n, ok := v.(int64); ok && c.kind == integerKind {
		return strconv.FormatInt(n, 10), n>>(c.bits-1) == 0 || n>>(c.bits-1) == -1
	}
	text, ok := v.(string)
	if !ok {
		return "", false
	}
	switch c.kind {
	case integerKind:
		n, err := strconv.ParseInt(strings.Trim(text, " \t\n\r"), 10, c.bits)
		return strconv.FormatInt(n, 10), err == nil
	case uuidKind:
		return CanonicalUUID(text)
	case enumKind:
		return text, slices.Contains(c.labels, text)
	case paddedKind:
		return strings.TrimRight(text, " "), validText(text)
	default:
		return text, c.kind == textKind && validText(text)
	}
}

func validText(text string) bool { return utf8.ValidString(text) && strings.IndexByte(text, 0) < 0 }

// CanonicalUUID follows the server: optional braces, and an optional hyphen
// after any group of four digits.
func CanonicalUUID(text string) (string, bool) {
	if strings.HasPrefix(text, "{") && strings.HasSuffix(text, "}") {
		text = text[1 : len(text)-1]
	}
	out := make([]byte, 0, 36)
	for group := range 8 {
		if group > 0 {
			text = strings.TrimPrefix(text, "-")
		}
		if len(text) < 4 {
			return "", false
		}
		if 2 <= group && group <= 5 {
			out = append(out, '-')
		}
		for _, digit := range []byte(text[:4]) {
			if strings.IndexByte("0123456789abcdefABCDEF", digit) < 0 {
				return "", false
			}
			out = append(out, digit|0x20)
		}
		text = text[4:]
	}
	return string(out), text == ""
}

// accepts reports whether comparing the column with v is certain to raise no error.
func (c *Column) accepts(v driver.Value) bool {
	switch v := v.(type) {
	case bool:
		return c.kind == boolKind
	case time.Time:
		return c.kind == timeKind && v.Year() >= 1 && v.Year() <= 9999
	default:
		_, ok := c.Canonical(v)
		return ok
	}
}

// valueOf returns what an operand stands for, or nil if its argument is missing.
func valueOf(operand sqlscan.Operand, args []driver.Value) driver.Value {
	if operand.Param > 0 && operand.Param <= len(args) {
		return args[operand.Param-1]
	}
	return operand.Value
}

// sharedColumn returns the named column if it is of one kind in all the tables.
func sharedColumn(tables []*Table, name string) *Column {
	column := tables[0].columns[name]
	for _, t := range tables {
		if other := t.columns[name]; other == nil || other.kind != column.kind {
			return nil
		}
	}
	return column
}

// sharedKey returns the named key if it has one tag and one kind in all the tables.
func sharedKey(tables []*Table, name string) *Column {
	key := tables[0].root().key(name)
	for _, t := range tables {
		if other := t.root().key(name); other == nil || other.Tag != key.Tag || other.kind != key.kind {
			return nil
		}
	}
	return key
}
