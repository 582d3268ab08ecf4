package sqlscan

import "strconv"

// Uses is everything that a text names, at any depth.
type Uses struct {
	Relations []Relation // FROM items, including references to CTEs
	CTEs      map[string]bool
	Writes    []Write
	Calls     map[Call]bool
	Operators map[string]bool
	Casts     map[Cast]bool
	Settings  []string    // set for the rest of the session; "" if the name is computed
	Params    map[int]int // how often each $n occurs
	Derives   bool        // a FROM item has columns of its own making, or renames a table's
	Locking   bool        // FOR UPDATE and its kin
	Into      bool        // SELECT INTO
	Unstable  string      // a keyword or constant whose value can change without a write
	Physical  string      // a system column
}

// A Relation is one FROM item.
type Relation struct {
	Name
	Alias string
	// Outer is set for an item in no bracket whose columns keep their names.
	Outer bool
}

// Label is the name by which the rest of the statement knows the relation.
func (r Relation) Label() string {
	if r.Alias != "" {
		return r.Alias
	}
	return r.Name.Name
}

// A Call is something that calls a function, if one of that name exists.
type Call struct {
	Name
	Form CallForm
}

// A CallForm says how much the spelling proves.
type CallForm uint8

// The forms of a call.
const (
	Certain   CallForm = iota // f(x)
	Possible                  // an alias t(a, b), or (x).f
	Construct                 // a keyword, as in FILTER (...)
	Attribute                 // t.f, which is f(t) if t has no such column
)

// A level is the state of the reader within one bracket.
type level struct {
	inFrom   bool // a comma starts another FROM item
	wantItem bool // the next token starts one
	inOutput bool // between SELECT and FROM
	inCall   bool // FROM separates arguments, as in extract(year FROM t)
	inCast   bool // AS is followed by a type
	insert   int  // one past the index in Writes of the latest INSERT
	// operand is where the current operand starts, and earlier where the one before it does.
	operand, earlier int
}

func (u *Uses) read(ts tokens) {
	u.CTEs, u.Calls, u.Operators = map[string]bool{}, map[Call]bool{}, map[string]bool{}
	u.Casts, u.Params = map[Cast]bool{}, map[int]int{}
	u.readLevel(ts, level{}, true)
}

func (u *Uses) readLevel(ts tokens, at level, outer bool) {
	for i := 0; i < len(ts); {
		t, end := ts[i], ts.next(i)
		wantItem := at.wantItem
		at.wantItem = false
		if !ts.continuesOperand(i) {
			at.earlier, at.operand = at.operand, i
		}
		switch {
		case t.span > 0:
			u.Derives = u.Derives || wantItem
			inCall := ts.at(i-1).is("extract", "substring", "trim", "overlay")
			u.readLevel(ts.inside(i), level{inFrom: wantItem, wantItem: wantItem, inCall: inCall, inCast: ts.at(i - 1).is("cast")}, false)
		case t.isWord():
			end = u.readWord(ts, i, &at, wantItem, outer)
		case t.is(","):
			at.wantItem = at.inFrom
		case t.is(";"):
			at = level{}
		case t.kind == operator:
			u.Operators[t.value] = true
		case t.kind == parameter:
			n, _ := strconv.Atoi(t.value)
			u.Params[n]++
		case t.kind == opaqueText:
			u.Unstable = "a constant with a prefix or a numeric escape"
		case t.kind == text && NamesMoment(t.value):
			u.Unstable = "a constant that may mean the current time"
		}
		i = end
	}
}

// readWord reads what starts with the word at i, and returns where that ends.
func (u *Uses) readWord(ts tokens, i int, at *level, wantItem, outer bool) int {
	t, before := ts[i], ts.at(i-1)
	name, end := ts.name(i)
	if before.is("::", "as") || ts.at(end).kind == text {
		var operand tokens
		if before.is("::") {
			operand = ts[at.earlier : i-1]
		} else if before.is("as") && at.inCast {
			operand, at.inCast = ts[:i-1], false
		}
		cast := newCast(name.Name, operand)
		if internal, ok := typeNames[cast.Type]; ok && t.kind == word {
			cast.Type = internal
		}
		u.Casts[cast] = true
	}
	// After AS a keyword is a label, as in SELECT 1 AS from.
	if before.is("::", "as") {
		return end
	}
	if t.kind == word && name.Qualifier == "" {
		// These verbs are not reserved: SELECT delete FROM t reads a column.
		if !wantItem && (!at.inOutput || before.is("do")) {
			if after, ok := u.readWrite(ts, i, at, outer); ok {
				return after
			}
		}
		u.readKeyword(ts, i, at, wantItem)
	}
	switch {
	case before.is("with", "recursive", ",") && t.isName() && definesCTE(ts, end):
		u.CTEs[name.Name], u.Derives = true, true
	case ts.at(end).is("("):
		u.Derives = u.Derives || wantItem
		u.readCall(ts, i, name, end)
	case wantItem && t.isName() && !ts.has(i, "rows", "from"):
		alias, after := ts.alias(end)
		renames := ts.at(after).is("(")
		u.Relations, u.Derives = append(u.Relations, Relation{name, alias, outer && !renames}), u.Derives || renames
	case wantItem && ts.has(i, "rows", "from"):
		u.Derives = true
	case systemColumns[name.Name]:
		u.Physical = name.Name
	case before.is("."):
		u.Calls[Call{Name{Name: t.value}, Possible}] = true
		u.Calls[Call{Name{Name: name.Name}, Possible}] = true
	case name.Qualifier != "":
		u.Calls[Call{Name{Name: name.Name}, Attribute}] = true
	}
	return end
}

// readKeyword follows the FROM clause. Only reserved words may end one, since
// any other can be an alias with more items after it.
func (u *Uses) readKeyword(ts tokens, i int, at *level, wantItem bool) {
	keyword, next := ts[i].value, ts.at(i+1)
	for _, symbol := range impliedOperators[keyword] {
		u.Operators[symbol] = true
	}
	switch keyword {
	case "from":
		if !at.inCall && !ts.isDistinctFrom(i) {
			at.inFrom, at.wantItem, at.inOutput = true, true, false
		}
	case "join", "table":
		at.wantItem = true
	case "using":
		if at.inFrom && !next.is("(") {
			at.wantItem = true
		}
	case "only", "lateral":
		at.wantItem = wantItem
	case "values":
		if wantItem && next.is("(") {
			at.inFrom = false
		}
	case "with":
		at.inFrom = at.inFrom && !wantItem
	case "select":
		at.inFrom, at.inOutput = false, true
	case "loop": // PL/pgSQL's FOR r IN SELECT 1 LOOP
		at.inOutput = false
	case "where", "group", "having", "window", "order", "limit", "offset", "fetch",
		"union", "intersect", "except", "returning", "do":
		at.inFrom = false
	case "for":
		if next.is("update", "share", "no", "key") {
			u.Locking, at.inFrom = true, false
		}
	case "into":
		u.Into, at.inFrom = true, false
	case "tablesample":
		u.Unstable = keyword
	default:
		if valueKeywords[keyword] {
			u.Unstable = keyword
		}
	}
}

func (ts tokens) isDistinctFrom(i int) bool {
	return ts.has(i-2, "is", "distinct") || ts.has(i-3, "is", "not", "distinct")
}

func definesCTE(ts tokens, i int) bool {
	if ts.at(i).is("(") {
		i = ts.next(i)
	}
	return ts.at(i).is("as") && ts.at(ts.skip(ts.skip(i+1, "not"), "materialized")).is("(")
}

// alias reads what may follow the name of a table.
func (ts tokens) alias(i int) (alias string, end int) {
	i = ts.skip(ts.skip(i, "*"), "as")
	if ts.at(i).isName() {
		return ts[i].value, i + 1
	}
	return "", i
}

func (u *Uses) readCall(ts tokens, i int, name Name, open int) {
	t, before := ts[i], ts.at(i-1)
	form := Certain
	switch keyword := t.kind == word && name.Qualifier == ""; {
	case keyword && reserved[t.value]:
		return
	case keyword && constructs[t.value]:
		form = Construct
	case before.is(")") || before.isName() && (before.kind != word || !constructs[before.value]):
		form = Possible
	}
	u.Calls[Call{name, form}] = true

	if args := ts.inside(open); timeTypes[name.Name] && !args.contains(",") { // date(x) is a cast
		u.Casts[newCast(name.Name, args)] = true
	}
	if name.Name == "set_config" {
		args := ts.inside(open).list()
		switch {
		case len(args) == 3 && len(args[2]) == 1 && args[2][0].is("true"):
		case len(args) == 3 && len(args[0]) == 1 && args[0][0].kind == text:
			u.Settings = append(u.Settings, args[0][0].value)
		default:
			u.Settings = append(u.Settings, "")
		}
	}
}

// NamesMoment reports whether the server could read text as a time relative to
// the present, alone or within an array, range or row.
func NamesMoment(text string) bool {
	for i := 0; i < len(text); i++ {
		start := i
		for i < len(text) && 'a' <= text[i]|0x20 && text[i]|0x20 <= 'z' {
			i++
		}
		if length := i - start; length == 3 || length == 5 || length == 8 || length == 9 {
			switch lowerASCII(text[start:i]) {
			case "now", "today", "tomorrow", "yesterday":
				return true
			}
		}
	}
	return false
}
