package sqlscan

import (
	"slices"
	"strconv"
)

// A Select is the part of a SELECT without CTEs or set operations that the
// strict grammar understands. A column's Qualifier is the label of its table.
type Select struct {
	// Conditions are true of every row that reaches the result.
	Conditions []Condition
	// Merges is set if USING or NATURAL lets a bare name stand for two columns.
	Merges bool
	// Plain is set if the statement only filters, sorts and cuts the rows of one
	// table, and outputs its columns. The fields below are valid only then.
	Plain      bool
	Understood bool   // Conditions are the whole WHERE clause
	Output     []Name // "*" stands for all
	Renames    bool   // an output column has an alias
	Order      []Name
	Limits     []Operand // LIMIT and OFFSET
}

// A Condition compares a column with constants or parameters.
type Condition struct {
	Column   Name
	Test     Test
	Operands []Operand
	// Start and End are the byte offsets of what follows the column.
	Start, End int
}

// A Test is the kind of a Condition.
type Test uint8

// The tests.
const (
	Equals    Test = iota // = x, or IN (x, ...)
	EqualsAny             // = ANY(array)
	Compares              // <, <=, >, >=, <>
	IsNull                // IS NULL, IS NOT NULL
)

// An Operand is a parameter or a constant.
type Operand struct {
	Param int    // n of $n, or 0
	Value any    // of a constant: a string, an int64 or a bool
	Cast  string // the type after ::, without []
}

var clauseKeywords = []string{
	"from", "where", "group", "having", "window", "order", "limit", "offset", "fetch", "for",
	"union", "intersect", "except",
}

// Select reads the statement with the strict grammar.
func (s *Statement) Select() (*Select, bool) {
	ts := s.tokens
	if s.Kind != Query || !ts[0].is("select") || ts.contains("union", "intersect", "except") {
		return nil, false
	}
	clauses := map[string]tokens{}
	keyword, start := "select", 1
	for i, t := range ts.outer() {
		if t.is(clauseKeywords...) && !ts.at(i-1).is("as", "within", "collation") && !ts.isDistinctFrom(i) {
			clauses[keyword] = ts[start:i]
			if _, repeated := clauses[t.value]; repeated { // as in ROWS FROM
				return nil, false
			}
			keyword, start = t.value, i+1
		}
	}
	clauses[keyword] = ts[start:]

	query := &Select{Understood: true}
	query.Merges = slices.ContainsFunc(clauses["from"], func(t token) bool { return t.is("using", "natural") })
	if where, ok := clauses["where"]; ok {
		query.readConjunction(where)
	}
	query.Plain = len(s.Relations) == 1 && query.readPlain(clauses)
	return query, true
}

// Picks reports whether any part of the statement keeps only some of its rows, by their order.
func (s *Statement) Picks() bool {
	for i, t := range s.tokens {
		if t.is("limit", "offset", "fetch") || t.is("distinct") && s.tokens.at(i+1).is("on") {
			return true
		}
	}
	return false
}

// readConjunction collects the conditions that are joined by AND alone.
func (q *Select) readConjunction(ts tokens) {
	if ts.contains(clauseKeywords[1:]...) || ts.contains("select", "with", "values", "table", ",") {
		q.Understood = false // a subquery or a row
		return
	}
	var terms []tokens
	start, cases, between := 0, 0, false
	for i, t := range ts.outer() {
		switch {
		case t.is("case"):
			cases++
		case t.is("end"):
			cases--
		case cases > 0:
		case t.is("or"):
			q.Understood = false
			return
		case t.is("between"):
			between = true
		case t.is("and") && between:
			between = false
		case t.is("and"):
			terms, start = append(terms, ts[start:i]), i+1
		}
	}
	for _, term := range append(terms, ts[start:]) {
		if term.enclosed() {
			q.readConjunction(term.inside(0))
		} else if condition, ok := readCondition(term); ok {
			q.Conditions = append(q.Conditions, condition)
		} else {
			q.Understood = false
		}
	}
}

// column reads name or label.name from the start of the run.
func (ts tokens) column() (name Name, end int, ok bool) {
	name, end = ts.name(0)
	return name, end, ts.at(0).isName() && end <= 3
}

func readCondition(ts tokens) (Condition, bool) {
	if equals := ts.find("="); equals < len(ts) && !ts[0].isName() { // $1 = id
		operand, isOperand := readOperand(ts[:equals])
		column, end, isColumn := ts[equals+1:].column()
		return Condition{Column: column, Operands: []Operand{operand}}, isOperand && isColumn && equals+1+end == len(ts)
	}
	column, end, ok := ts.column()
	rest := ts.from(end)
	if !ok || len(rest) < 2 {
		return Condition{}, false
	}
	condition := Condition{Column: column, Start: int(rest[0].start), End: int(rest[len(rest)-1].end)}
	items := []tokens{rest[1:]}
	switch {
	case rest[0].is("is"):
		condition.Test = IsNull
		return condition, rest.skip(1, "not") == len(rest)-1 && rest[len(rest)-1].is("null")
	case rest[0].is("in") && rest[1:].enclosed():
		items = rest.inside(1).list()
	case rest.has(0, "=", "any") && rest[2:].enclosed():
		condition.Test, items[0] = EqualsAny, rest.inside(2)
	case rest[0].is("<", "<=", ">", ">=", "<>"):
		condition.Test = Compares
	case !rest[0].is("="):
		return Condition{}, false
	}
	for _, item := range items {
		operand, ok := readOperand(item)
		if !ok {
			return Condition{}, false
		}
		condition.Operands = append(condition.Operands, operand)
	}
	return condition, len(items) > 0
}

func readOperand(ts tokens) (operand Operand, ok bool) {
	for ts.enclosed() {
		ts = ts.inside(0)
	}
	if ts.at(1).is("::") && ts.at(2).kind == word && ts.skip(3, "[", "]") == len(ts) {
		operand.Cast, ts = ts[2].value, ts[:1]
	}
	sign := ""
	if ts.at(0).is("-") && ts.at(1).kind == number {
		sign, ts = "-", ts[1:]
	}
	var err error
	switch t := ts.at(0); {
	case len(ts) != 1:
		return Operand{}, false
	case t.kind == parameter:
		operand.Param, err = strconv.Atoi(t.value)
		return operand, err == nil && operand.Param > 0
	case t.kind == text:
		operand.Value = t.value
	case t.kind == number:
		operand.Value, err = strconv.ParseInt(sign+t.value, 10, 64)
	case t.is("true", "false"):
		operand.Value = t.is("true")
	}
	return operand, operand.Value != nil && err == nil
}

func (q *Select) readPlain(clauses map[string]tokens) bool {
	for keyword, ts := range clauses {
		ok := false
		switch keyword {
		case "select":
			ok = q.readOutput(ts)
		case "from":
			_, end := ts.name(0)
			_, end = ts.alias(end)
			ok = ts.at(0).isName() && end == len(ts)
		case "where":
			ok = true
		case "order":
			ok = ts.at(0).is("by") && q.readOrder(ts[1:])
		case "limit", "offset":
			var operand Operand
			operand, ok = readOperand(ts)
			q.Limits = append(q.Limits, operand)
		}
		if !ok {
			return false
		}
	}
	return true
}

func (q *Select) readOutput(ts tokens) bool {
	for _, item := range ts.list() {
		column, end, ok := item.column()
		switch {
		case len(item) == 1 && item[0].is("*"):
		case ok && len(item) == 3 && item.has(1, ".", "*"):
			column = Name{column.Name, "*"}
		case ok && end == len(item) && column.Name != "*":
		case ok && end+2 == len(item) && item[end].is("as"):
			q.Renames = true
		default:
			return false
		}
		q.Output = append(q.Output, column)
	}
	return len(q.Output) > 0
}

func (q *Select) readOrder(ts tokens) bool {
	for _, item := range ts.list() {
		column, end, ok := item.column()
		end = item.skip(item.skip(end, "asc"), "desc")
		if !ok || item.skip(item.skip(end, "nulls", "first"), "nulls", "last") != len(item) {
			return false
		}
		q.Order = append(q.Order, column)
	}
	return len(q.Order) > 0
}

// Placeholders returns the byte range of each parameter, if the statement has
// $1, $2, ... once each and in that order.
func (s *Statement) Placeholders() (ranges [][2]int, ok bool) {
	for _, t := range s.tokens {
		if t.kind == parameter {
			if ranges = append(ranges, [2]int{int(t.start), int(t.end)}); t.value != strconv.Itoa(len(ranges)) {
				return nil, false
			}
		}
	}
	return ranges, true
}
