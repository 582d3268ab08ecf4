// Package sqlscan reads PostgreSQL text without a catalog. It follows the
// server's lexical rules exactly, finds every table, function and write that a
// text names, and has a strict grammar only for the few shapes that let a
// caller prove more. It does not validate: the server rejects what is wrong.
package sqlscan

import (
	"iter"
	"slices"
	"strings"
)

type tokenKind uint8

const (
	none        tokenKind = iota
	word                  // unquoted, in lower case; may be a keyword
	identifier            // quoted, or placed where no keyword can be
	text                  // a string constant, decoded
	opaqueText            // a string constant with escapes that are not decoded
	number                // a numeric constant, as written
	parameter             // $n; the value is n
	operator              // != is spelled <>
	punctuation           // ( ) [ ] , ; . : ::
)

type token struct {
	value      string
	start, end int32 // byte offsets in the source
	span       int32 // for an opening bracket, the distance to its partner
	kind       tokenKind
}

// is reports whether t is one of the given keywords or symbols.
func (t token) is(values ...string) bool {
	return (t.kind == word || t.kind == operator || t.kind == punctuation) && slices.Contains(values, t.value)
}

func (t token) isWord() bool { return t.kind == word || t.kind == identifier }

// isName reports whether t can name a table, a column or an alias.
func (t token) isName() bool {
	return t.kind == identifier || t.kind == word && !reserved[t.value] && !joinOrTest[t.value]
}

// tokens is a run of tokens whose brackets are balanced.
type tokens []token

// at returns the zero token outside the run, so a grammar can look ahead freely.
func (ts tokens) at(i int) token {
	if i < 0 || i >= len(ts) {
		return token{}
	}
	return ts[i]
}

func (ts tokens) from(i int) tokens { return ts[min(i, len(ts)):] }

// has reports whether the given keywords or symbols follow each other from i.
func (ts tokens) has(i int, sequence ...string) bool {
	for j, value := range sequence {
		if !ts.at(i + j).is(value) {
			return false
		}
	}
	return true
}

// skip steps over the sequence if it is there.
func (ts tokens) skip(i int, sequence ...string) int {
	if ts.has(i, sequence...) {
		return i + len(sequence)
	}
	return i
}

// next steps over one token, or over a whole bracket.
func (ts tokens) next(i int) int { return i + int(ts.at(i).span) + 1 }

// inside returns what the bracket opened at i holds.
func (ts tokens) inside(i int) tokens { return ts[i+1 : i+int(ts[i].span)] }

// enclosed reports whether the run is exactly one parenthesis.
func (ts tokens) enclosed() bool { return ts.at(0).is("(") && ts.next(0) == len(ts) }

// outer yields the tokens that are in no bracket.
func (ts tokens) outer() iter.Seq2[int, token] {
	return func(yield func(int, token) bool) {
		for i := 0; i < len(ts) && yield(i, ts[i]); i = ts.next(i) {
		}
	}
}

// find returns the first of values outside brackets, or the length of the run.
func (ts tokens) find(values ...string) int {
	for i, t := range ts.outer() {
		if t.is(values...) {
			return i
		}
	}
	return len(ts)
}

func (ts tokens) contains(values ...string) bool { return ts.find(values...) < len(ts) }

// list splits the run at the commas outside brackets.
func (ts tokens) list() (items []tokens) {
	for len(ts) > 0 {
		end := ts.find(",")
		items, ts = append(items, ts[:end]), ts.from(end+1)
	}
	return items
}

// A Name is a possibly qualified name, folded as the server folds it.
type Name struct{ Qualifier, Name string }

func (n Name) String() string {
	if n.Qualifier == "" {
		return n.Name
	}
	return n.Qualifier + "." + n.Name
}

// SQL returns the name quoted.
func (n Name) SQL() string {
	if n.Qualifier == "" {
		return Quote(n.Name)
	}
	return Quote(n.Qualifier) + "." + Quote(n.Name)
}

// Quote makes an identifier of any text.
func Quote(name string) string { return `"` + strings.ReplaceAll(name, `"`, `""`) + `"` }

// name reads the dotted name at i, and keeps its last two parts.
func (ts tokens) name(i int) (name Name, end int) {
	name.Name = ts.at(i).value
	for i++; ts.at(i).is(".") && ts.at(i+1).isWord(); i += 2 {
		name = Name{name.Name, ts[i+1].value}
	}
	return name, i
}

// ParseName reads a text that is one name and nothing else.
func ParseName(source string) (Name, bool) {
	ts, err := tokenize(source)
	name, end := ts.name(0)
	return name, err == nil && ts.at(0).isWord() && end == len(ts)
}
