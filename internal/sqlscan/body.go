package sqlscan

import "strings"

// A Body is what the source of a routine may do, whichever branch it takes.
type Body struct {
	// Statements holds one Query with the uses of the whole source, then each
	// statement that does more than its uses say.
	Statements []Statement
	// Assigns lists the fields of NEW that a trigger may change, unless AssignsAny.
	Assigns    []string
	AssignsAny bool
}

const maxBlockDepth = 4

func unreadableBody() *Body {
	return &Body{Statements: []Statement{{Kind: Definition}}, AssignsAny: true}
}

// ParseBody reads the source of a routine. One that cannot be read, or is in a
// language other than sql and plpgsql, may do anything.
func ParseBody(language, source string) *Body { return parseBody(language, source, 0) }

func parseBody(language, source string, depth int) *Body {
	if language == "sql" {
		statements, err := Parse(source)
		if err != nil {
			return unreadableBody()
		}
		return &Body{Statements: statements}
	}
	ts, err := tokenize(source)
	if language != "plpgsql" || err != nil || depth > maxBlockDepth {
		return unreadableBody()
	}

	whole := Statement{Kind: Query}
	whole.read(ts)
	body := &Body{Statements: []Statement{whole}}
	body.readAssignments(ts)
	for i := 0; i < len(ts); i = ts.next(i) {
		switch t := ts[i]; {
		case len(body.Statements) > MaxStatements:
			return unreadableBody()
		case t.is("execute"):
			body.Statements = append(body.Statements, Statement{Kind: executed(ts.from(i + 1))})
		case ts.startsStatement(i) && t.kind == word && commands[t.value] && !ts.at(i+1).is(":", "=", ".", "["):
			end := i + ts[i:].find(";")
			body.Statements = append(body.Statements, classify(ts[i:end], depth))
			if ts[i:end].contains("execute") { // the command was a column in a CASE
				body.Statements = append(body.Statements, Statement{Kind: Definition})
			}
			i = end
		}
	}
	return body
}

// commands are the SQL statements whose effect Uses does not find by itself.
var commands = Set(`alter call copy create do drop explain grant import reassign refresh revoke security set truncate`)

func (ts tokens) startsStatement(i int) bool {
	return ts.at(i-1).is(";", "begin", "then", "else", "loop")
}

// executed judges the command string of an EXECUTE by how it starts.
func executed(ts tokens) Kind {
	command := ts.at(ts.skip(0, "format", "("))
	verb, _, _ := strings.Cut(strings.TrimLeft(command.value, spaces), " ")
	switch lowerASCII(verb) {
	case "select", "with", "insert", "update", "delete", "merge", "truncate", "refresh":
		if command.kind == text && !strings.Contains(strings.TrimRight(command.value, ";"+spaces), ";") {
			return Dynamic
		}
	}
	return Definition
}

// readBlock reads the arguments of a DO.
func readBlock(ts tokens, depth int) *Body {
	language, code := "plpgsql", token{}
	for i := 0; i < len(ts); i++ {
		if ts[i].is("language") {
			i++
			language = ts.at(i).value
		} else {
			code = ts[i]
		}
	}
	if code.kind != text || language != "plpgsql" {
		return unreadableBody()
	}
	return parseBody(language, code.value, depth)
}

// readAssignments counts any mention of NEW that is not plainly an operand.
func (b *Body) readAssignments(ts tokens) {
	for i, t := range ts {
		before := ts.at(i - 1)
		switch {
		case t.is("call"), t.is("return") && (!ts.at(i+1).is("new", "old", "null") || !ts.at(i+2).is(";")):
			b.AssignsAny = true
		case !t.isWord() || t.value != "new":
		case before.kind == operator || before.is("(", "if", "and", "or", "return"):
		case ts.at(i + 1).is("."):
			b.Assigns = append(b.Assigns, ts.at(i+2).value)
		default:
			b.AssignsAny = true
		}
	}
}
