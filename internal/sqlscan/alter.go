package sqlscan

import "strings"

// An Alteration is an ALTER TABLE that only sets or drops defaults and NOT NULL
// constraints, or casts columns to a type without computing new values.
type Alteration struct {
	Table Name
	Types []ColumnType
	Uses  Uses // of the new defaults
}

// A ColumnType is a column and its new type, spelled as format_type spells it.
type ColumnType struct{ Column, Type string }

// Alteration reads the statement with the strict grammar.
func (s *Statement) Alteration() (*Alteration, bool) {
	ts := s.tokens
	if !ts.has(0, "alter", "table") {
		return nil, false
	}
	table, start := ts.target(ts.skip(2, "if", "exists"))
	alteration := &Alteration{Table: table}
	var defaults tokens
	for _, action := range ts.from(start).list() {
		at := action.skip(1, "column")
		column, rest := action.at(at), action.from(at+1)
		rest = rest.from(rest.skip(0, "set", "data"))
		switch {
		case !action.at(0).is("alter") || !column.isName():
			return nil, false
		case rest.has(0, "set", "default"):
			defaults = append(defaults, rest...)
		case rest.has(0, "drop", "default"), rest.at(0).is("set", "drop") && rest.has(1, "not", "null"):
		case rest.at(0).is("type"):
			using := rest.find("using")
			newType, value := spellType(rest[1:using]), rest.from(using+1)
			isColumn := value.at(0).isName() && value[0].value == column.value
			identity := isColumn && (len(value) == 1 || value[1].is("::") && spellType(value[2:]) == newType)
			if len(value) > 0 && !identity {
				return nil, false
			}
			alteration.Types = append(alteration.Types, ColumnType{column.value, newType})
		default:
			return nil, false
		}
	}
	alteration.Uses.read(defaults)
	return alteration, true
}

// typeSpellings gives what format_type prints before and after the modifier.
var typeSpellings = map[string][2]string{
	"bool": {"boolean"}, "char": {"character"}, "decimal": {"numeric"}, "float4": {"real"},
	"float8": {"double precision"}, "int": {"integer"}, "int2": {"smallint"}, "int4": {"integer"},
	"int8": {"bigint"}, "varchar": {"character varying"},
	"time": {"time", " without time zone"}, "timetz": {"time", " with time zone"},
	"timestamp": {"timestamp", " without time zone"}, "timestamptz": {"timestamp", " with time zone"},
}

func spellType(ts tokens) string {
	if len(ts) > 2 && ts.has(len(ts)-2, "[", "]") {
		return spellScalarType(ts[:len(ts)-2]) + "[]"
	}
	return spellScalarType(ts)
}

func spellScalarType(ts tokens) string {
	var out strings.Builder
	suffix := ""
	for i, t := range ts {
		if i > 0 && t.isWord() {
			out.WriteByte(' ')
		}
		spelling, known := typeSpellings[t.value]
		if i == 0 && known && t.kind == word && !ts.contains("zone") {
			t.value, suffix = spelling[0], spelling[1]
		}
		out.WriteString(t.value)
	}
	if name := out.String(); name == "character" || name == "bit" {
		suffix = "(1)"
	}
	return out.String() + suffix
}
