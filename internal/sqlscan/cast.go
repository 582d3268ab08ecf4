package sqlscan

// A Cast names a type. If that is a time, it also tells what is cast, since text
// that is read as a time may say 'now'. With no Column and not Computed, the
// operand is a constant, a parameter, or certain to be a time already.
type Cast struct {
	Type     string
	Column   string // the operand has this column's type
	Computed bool   // the operand is an expression that may be text
}

var (
	timeTypes     = Set(`date daterange datemultirange time timestamp timestamptz timetz tsrange tsmultirange tstzrange tstzmultirange`)
	timeFunctions = Set(`date date_bin date_trunc make_date make_timestamp make_timestamptz timezone to_date to_timestamp`)
)

func newCast(typeName string, operand tokens) Cast {
	cast := Cast{Type: typeName}
	if timeTypes[typeName] && len(operand) > 0 {
		cast.Column, cast.Computed = operand.origin()
	}
	return cast
}

// continuesOperand reports whether the token at i belongs to the one before it.
func (ts tokens) continuesOperand(i int) bool {
	before := ts.at(i - 1)
	return before.is("::", ".") || ts[i].is("[", ".") || ts[i].is("(") && before.isWord() && !before.is("by") && (before.kind != word || !reserved[before.value])
}

// origin finds what gives an expression its type.
func (ts tokens) origin() (column string, computed bool) {
	first := ts.at(0)
	name, end := ts.name(0)
	switch call := ts.from(end); {
	case ts.enclosed():
		return ts.inside(0).origin()
	case first.is("::"): // the end of another cast, which is judged by itself
		return "", !timeTypes[ts.at(1).value]
	case len(ts) == 1 && (!first.isWord() || first.is("null")):
		return "", false
	case first.isWord() && len(call) == 0:
		return name.Name, false
	case first.is("coalesce", "greatest", "least", "max", "min") && call.enclosed():
		args := call.inside(0)
		column, _ = args[:args.find(",")].origin()
		return column, column == ""
	case first.isWord() && call.enclosed():
		return "", !timeFunctions[name.Name]
	}
	return "", !ts.isArithmetic()
}

// isArithmetic reports whether the last operation is one that text does not have.
func (ts tokens) isArithmetic() (found bool) {
	for i, t := range ts.outer() {
		switch {
		case t.is("+", "-", "*", "/"), ts.has(i, "at", "time", "zone"):
			found = true
		case t.kind == operator, t.is(",", "operator"), t.kind == word && reserved[t.value]:
			return false
		}
	}
	return found
}
