package sqlscan

import "slices"

// A Kind is what a statement does besides what its Uses say.
type Kind uint8

// The kinds of statement. One that is not recognised is a Definition.
const (
	Definition     Kind = iota // DDL
	Query                      // SELECT, VALUES, TABLE, INSERT, UPDATE, DELETE, MERGE
	Utility                    // nothing more: SET, VACUUM, TRUNCATE, EXPLAIN, COPY, ...
	Begin                      // starts a transaction
	End                        // ends one
	Procedure                  // CALL or DO, which may commit
	Dynamic                    // runs DML that the text does not show
	Index                      // CREATE INDEX, DROP INDEX
	SelfCommitting             // may be DDL, and cannot run in a transaction
)

// A Statement is one statement of a text.
type Statement struct {
	Kind Kind
	Uses
	Block  *Body // of a DO
	tokens tokens
}

// Parse reads each statement of a text.
func Parse(source string) ([]Statement, error) {
	ts, err := tokenize(source)
	if err != nil {
		return nil, err
	}
	var statements []Statement
	for len(ts) > 0 {
		if len(statements) == MaxStatements {
			return nil, ErrTooLong
		}
		end := statementEnd(ts)
		if end > 0 {
			statements = append(statements, classify(ts[:end], 0))
		}
		ts = ts.from(end + 1)
	}
	return statements, nil
}

// statementEnd finds the semicolon that is not part of a BEGIN ATOMIC body.
func statementEnd(ts tokens) int {
	routine := ts[0].is("create") && ts.at(ts.skip(1, "or", "replace")).is("function", "procedure")
	atomic := false
	for i, t := range ts.outer() {
		switch {
		case routine && ts.has(i, "begin", "atomic"):
			atomic = true
		case t.is("end") && ts.at(i-1).is(";", "atomic"):
			atomic = false
		case t.is(";") && !atomic:
			return i
		}
	}
	return len(ts)
}

// FiresEventTriggers reports whether the server counts the statement as DDL
// even where it changes no definition that a result depends on.
func (s *Statement) FiresEventTriggers() bool {
	return s.tokens.at(0).is("alter", "comment", "refresh")
}

// inert statements change no row and no definition that a result depends on.
var inert = Set(`analyse analyze checkpoint close cluster comment deallocate discard fetch listen load
	lock move notify reindex release reset savepoint show unlisten vacuum`)

// classify reads one statement, which is within depth DO blocks.
func classify(ts tokens, depth int) Statement {
	s := Statement{Kind: Utility, tokens: ts}
	switch first := ts[0]; {
	case first.is("select", "with", "values", "table", "(", "insert", "update", "delete", "merge"):
		s.Kind = Query
		if s.read(ts); s.Into {
			s.Kind = Definition
		}
	case first.kind == word && inert[first.value]:
	case first.is("set"):
		s.readSet(ts)
	case first.is("begin", "start"):
		s.Kind = Begin
	case ts.has(0, "commit", "prepared"):
		s.Kind = SelfCommitting
	case first.is("rollback") && ts.contains("to", "prepared"):
	case first.is("commit", "end", "rollback", "abort"), ts.has(0, "prepare", "transaction") && len(ts) == 3:
		s.Kind = End
	case first.is("prepare"):
	case first.is("execute"):
		s.Kind = Dynamic
	case first.is("call"):
		s.Kind = Procedure
		s.read(ts[1:])
	case first.is("do"):
		s.Kind, s.Block = Procedure, readBlock(ts[1:], depth+1)
	case first.is("explain"):
		return explained(ts, depth)
	case first.is("declare"):
		s.read(ts.from(ts.find("for") + 1))
	case first.is("copy"):
		s.readCopy(ts)
	case first.is("truncate"):
		for _, item := range ts.from(ts.skip(1, "table")).list() {
			name, _ := item.target(0)
			s.Writes = append(s.Writes, Write{Relation: Relation{Name: name}, Events: Truncate, Cascade: ts[len(ts)-1].is("cascade")})
		}
	case ts.has(0, "refresh", "materialized", "view"):
		name, _ := ts.name(ts.skip(3, "concurrently"))
		s.Writes = []Write{{Relation: Relation{Name: name}, Events: Refresh}}
	default:
		s.Kind = definitionKind(ts)
	}
	return s
}

func definitionKind(ts tokens) Kind {
	createOrDrop, object := ts[0].is("create", "drop"), ts.at(ts.skip(1, "unique"))
	switch {
	case createOrDrop && object.is("database", "tablespace"), ts.has(0, "alter", "system"):
		return Utility
	case createOrDrop && object.is("index"):
		return Index
	case object.is("database", "subscription"), ts.contains("detach") && ts[len(ts)-1].is("concurrently"):
		return SelfCommitting
	}
	return Definition
}

func (s *Statement) readSet(ts tokens) {
	if ts.at(1).is("local") {
		return
	}
	i := ts.skip(ts.skip(1, "session"), "session")
	name, _ := ts.name(i)
	setting := name.String()
	if spelled, ok := settingKeywords[setting]; ok {
		setting = spelled
	}
	s.Settings = append(s.Settings, setting)
}

var settingKeywords = map[string]string{
	"authorization": "session_authorization", "names": "client_encoding",
	"schema": "search_path", "time": "timezone", "xml": "xmloption",
}

// explained reads an EXPLAIN, which runs its statement only with ANALYZE.
func explained(ts tokens, depth int) Statement {
	var options tokens
	start := 1
	if ts.at(1).is("(") && !ts.at(2).is("select", "with", "values", "table", "(") {
		options, start = ts.inside(1), ts.next(1)
	} else {
		for ts.at(start).is("analyze", "analyse", "verbose") {
			start++
		}
		options = ts[1:start]
	}
	runs := slices.ContainsFunc(options, func(t token) bool { return t.value == "analyze" || t.value == "analyse" })
	if !runs || start == len(ts) || ts[start].is("explain") {
		return Statement{Kind: Utility}
	}
	s := classify(ts[start:], depth)
	if s.Kind == Query {
		s.Kind = Utility
	}
	return s
}

func (s *Statement) readCopy(ts tokens) {
	if ts.at(1).is("(") {
		s.read(ts.inside(1))
		return
	}
	name, _ := ts.name(ts.skip(1, "binary"))
	if ts.at(ts.find("from", "to")).is("from") {
		s.read(ts.from(ts.find("where")))
		s.Writes = append(s.Writes, Write{Relation: Relation{Name: name}, Events: Insert})
	}
}
