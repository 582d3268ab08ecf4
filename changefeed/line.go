package changefeed

import (
	"slices"
	"strconv"
	"strings"
)

type lineKind int

const (
	unreadable lineKind = iota // it may have changed anything
	beginning
	committing
	userMessage // from pg_logical_emit_message
	inserting
	updating
	deleting
	rewriting // a TRUNCATE, or a change whose tables alone can be read
)

// A line is one message of the test_decoding plugin, such as:
//
//	BEGIN 731
//	table public."Order lines": INSERT: id[bigint]:1 tags[text[]]:'{a}' note[text]:null
//	table public.users: UPDATE: old-key: id[bigint]:1 new-tuple: id[bigint]:2 bio[text]:unchanged-toast-datum
//	table public.visits: DELETE: (no-tuple-data)
//	table public.users, public.visits: TRUNCATE: cascade
//	COMMIT 731
type line struct {
	kind   lineKind
	xid    uint32
	tables []tableName
	// before omits NULLs, and the columns outside the replica identity. An update
	// has none if it keeps the identity, or if the table has no identity.
	before, after tuple
	hasBefore     bool
}

type tableName struct{ schema, name string }

type tuple []field

type field struct {
	column, text    string
	null, unchanged bool // a long value that has not changed is not sent
}

func (t tuple) find(column string) (field, bool) {
	if at := slices.IndexFunc(t, func(f field) bool { return f.column == column }); at >= 0 {
		return t[at], true
	}
	return field{}, false
}

// parseLine never fails: the less it can read, the more the line is taken to change.
func parseLine(text string) line {
	p := &parser{rest: text}
	switch {
	case p.accept("BEGIN "):
		return p.boundary(beginning)
	case p.accept("COMMIT "):
		return p.boundary(committing)
	case p.accept("message: transactional: "):
		return line{kind: userMessage}
	case !p.accept("table "):
		return line{}
	}
	tables := p.tables()
	if p.failed {
		return line{}
	}
	row := p.row()
	if p.failed || p.rest != "" || len(tables) > 1 {
		row = line{kind: rewriting}
	}
	row.tables = tables
	return row
}

// A parser consumes a line. Once it has failed, what it returns means nothing.
type parser struct {
	rest   string
	failed bool
}

func (p *parser) fail() { p.rest, p.failed = "", true }

func (p *parser) accept(prefix string) (found bool) {
	p.rest, found = strings.CutPrefix(p.rest, prefix)
	return found
}

func (p *parser) expect(prefix string) {
	if !p.accept(prefix) {
		p.fail()
	}
}

func (p *parser) boundary(kind lineKind) line {
	xid, err := strconv.ParseUint(p.rest, 10, 32)
	if err != nil {
		return line{}
	}
	return line{kind: kind, xid: uint32(xid)}
}

func (p *parser) tables() (tables []tableName) {
	for more := true; more; more = p.accept(", ") {
		schema := p.identifier()
		p.expect(".")
		tables = append(tables, tableName{schema, p.identifier()})
	}
	p.expect(": ")
	return tables
}

// row fails on TRUNCATE and on (no-tuple-data), which name no row.
func (p *parser) row() (row line) {
	switch {
	case p.accept("INSERT:"):
		row.kind, row.after = inserting, p.tuple()
	case p.accept("UPDATE:"):
		if row.hasBefore = p.accept(" old-key:"); row.hasBefore {
			row.before = p.tuple()
			p.expect(newTuple)
		}
		row.kind, row.after = updating, p.tuple()
	case p.accept("DELETE:"):
		row.kind, row.before, row.hasBefore = deleting, p.tuple(), true
	default:
		p.fail()
	}
	return row
}

// newTuple cannot begin a field, as a name with a hyphen is quoted.
const newTuple = " new-tuple:"

func (p *parser) tuple() (fields tuple) {
	for !strings.HasPrefix(p.rest, newTuple) && p.accept(" ") {
		f := field{column: p.identifier()}
		p.skipType()
		switch {
		case p.accept("null"):
			f.null = true
		case p.accept("unchanged-toast-datum"):
			f.unchanged = true
		case p.accept("'") || p.accept("B'"):
			f.text = p.quoted("'")
		default: // a number or a boolean
			f.text = p.word("+-.IN")
		}
		fields = append(fields, f)
	}
	return fields
}

// skipType passes the likes of [character varying[]]: and [app."odd]:name"]:.
func (p *parser) skipType() {
	p.expect("[")
	for !p.failed && !p.accept("]:") {
		if p.accept(`"`) {
			p.quoted(`"`)
		} else if !p.accept("[]") {
			p.word(" .")
		}
	}
}

func (p *parser) identifier() string {
	if p.accept(`"`) {
		return p.quoted(`"`)
	}
	return p.word("")
}

// word reads one or more small letters, digits, underscores and characters of also.
func (p *parser) word(also string) string {
	rest := strings.TrimLeftFunc(p.rest, func(c rune) bool {
		return 'a' <= c && c <= 'z' || '0' <= c && c <= '9' || c == '_' || strings.ContainsRune(also, c)
	})
	word := p.rest[:len(p.rest)-len(rest)]
	if p.rest = rest; word == "" {
		p.fail()
	}
	return word
}

// quoted reads through the closing quote. The only escape is a doubled quote.
func (p *parser) quoted(quote string) string {
	start := p.rest
	for more := true; more; more = p.accept(quote) {
		var closed bool
		if _, p.rest, closed = strings.Cut(p.rest, quote); !closed {
			p.fail()
			return ""
		}
	}
	return strings.ReplaceAll(start[:len(start)-len(p.rest)-1], quote+quote, quote)
}
