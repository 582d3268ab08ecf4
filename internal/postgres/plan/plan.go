package plan

import (
	"errors"
	"slices"
	"strings"

	"github.com/cacheplugin/cacheplugin/consistency"
	"github.com/cacheplugin/cacheplugin/internal/sqlscan"
)

// A Reason says why a statement is not cached.
type Reason string

// The reasons.
const (
	Writes         Reason = "write"
	NotAQuery      Reason = "not a query"
	LockingRead    Reason = "locking read"
	FunctionCall   Reason = "function"
	UnstableValue  Reason = "unstable value"
	SystemTable    Reason = "system table"
	TemporaryTable Reason = "temporary table"
	ForeignTable   Reason = "foreign table"
	Sequence       Reason = "sequence"
	Uncached       Reason = "uncached table"
	NoTable        Reason = "no table"
	Unknown        Reason = "unknown name"
	TooLong        Reason = "too long"
	Unreadable     Reason = "unreadable"
)

// A Mode says how a statement's writes can be fenced.
type Mode uint8

// The modes. A text of several statements has the greatest of theirs.
const (
	// None writes nothing.
	None Mode = iota
	// Announced changes the catalog but no result, so it is reported afterwards.
	Announced
	// InTransaction may be given a transaction.
	InTransaction
	// Guarded cannot be given a transaction, or may commit by itself.
	Guarded
)

// SessionSettings are the settings that can change the result of a cacheable read.
var SessionSettings = []string{
	"array_nulls", "bytea_output", "client_encoding", "DateStyle", "default_text_search_config",
	"extra_float_digits", "gin_fuzzy_search_limit", "IntervalStyle", "lc_monetary", "lc_numeric", "lc_time",
	"quote_all_identifiers", "row_security", "search_path", "standard_conforming_strings", "TimeZone",
	"timezone_abbreviations", "transform_null_equals", "xmlbinary", "xmloption",
}

func affectsResults(setting string) bool {
	same := func(name string) bool { return strings.EqualFold(name, setting) }
	return setting == "" || same("role") || same("session_authorization") || slices.ContainsFunc(SessionSettings, same)
}

// A Plan is all that is known about a text before it has arguments. It is immutable.
type Plan struct {
	Bypass Reason // "" if the result may be cached
	Detail string // the cause by name, and what would make it cacheable
	// NeedsScope is set if the result depends on the session, through row
	// security or a name that another search path would resolve differently.
	NeedsScope   bool
	Reads        []*Table // through views, policies and declared functions
	UsesRoutines bool     // the verdict rests on a user's function or a view
	// Arbitrary is set if ties may leave the server a choice of which rows to return.
	Arbitrary bool

	Write           Mode
	EndsTransaction bool
	ChangesSession  bool
	UnknownName     bool // a newer catalog may give a better plan

	// Returning, if not "", is the text rewritten so that each row ends with
	// Extra text columns for an Observer.
	Returning    string
	Extra        int
	HasReturning bool // the original returns rows too

	Lookup *Lookup

	uses     []use
	timeless map[int]bool // arguments that are only compared with a key's kind of column
	effects  effects
	rewrite  *rewrite
}

// bypass keeps the first reason.
func (p *Plan) bypass(reason Reason, detail string) {
	if p.Bypass == "" {
		p.Bypass, p.Detail = reason, detail
	}
}

var errOldStrings = errors.New("it has a backslash, and standard_conforming_strings is off")

// Plan reads a text of any number of statements.
func (c *Catalog) Plan(sql string) *Plan {
	if c.oldStrings && strings.Contains(sql, `\`) {
		return worstCase(errOldStrings)
	}
	statements, err := sqlscan.Parse(sql)
	if err != nil {
		return worstCase(err)
	}

	p := &Plan{}
	if len(statements) != 1 || statements[0].Kind != sqlscan.Query {
		p.bypass(NotAQuery, "only a single SELECT is cached")
	}
	s := newSurvey(c, p)
	for i := range statements {
		statement := &statements[i]
		if c.changesNothing(statement) {
			s.routines(c.eventTriggers, inBody)
			continue
		}
		s.statement(statement, inText)
		p.Write = max(p.Write, modes[statement.Kind])
		p.EndsTransaction = p.EndsTransaction || statement.Kind == sqlscan.End
		if len(statement.Writes) > 0 {
			p.Bypass, p.Detail = Writes, "it writes to "+statement.Writes[0].String()
		}
	}

	p.effects = s.effects
	onlyIndex := len(statements) == 1 && p.Write == Announced
	switch {
	case !p.effects.empty() && !onlyIndex:
		p.Write = max(p.Write, InTransaction)
		p.bypass(Writes, "it calls a function that writes")
		if len(statements) == 1 {
			c.planRewrite(p, sql, &statements[0])
		}
	case len(p.Reads) == 0:
		p.bypass(NoTable, "it reads no table, so it may be meant to reach the server")
	case p.Bypass == "":
		c.planRead(p, sql, &statements[0], s.whole)
	}
	return p
}

var modes = map[sqlscan.Kind]Mode{
	sqlscan.Begin: Guarded, sqlscan.End: Guarded, sqlscan.Procedure: Guarded,
	sqlscan.SelfCommitting: Guarded, sqlscan.Index: Announced,
}

func worstCase(err error) *Plan {
	p := &Plan{Bypass: Unreadable, Detail: err.Error(), Write: Guarded, EndsTransaction: true, effects: effects{reach: schema}}
	switch {
	case errors.Is(err, sqlscan.ErrMalformed):
		// The server runs no part of such a text, and a transaction that fails
		// invalidates nothing.
		p.Write, p.EndsTransaction = InTransaction, false
	case errors.Is(err, sqlscan.ErrTooLong), errors.Is(err, sqlscan.ErrTooDeep):
		p.Bypass = TooLong
	}
	return p
}

// changesNothing recognises the ALTERs that a repeated AutoMigrate sends.
func (c *Catalog) changesNothing(statement *sqlscan.Statement) bool {
	alteration, ok := statement.Alteration()
	if !ok {
		return false
	}
	tables := c.candidates(alteration.Table)
	for _, t := range tables {
		for _, change := range alteration.Types {
			if column := t.columns[change.Column]; column == nil || column.typeName != change.Type {
				return false
			}
		}
	}
	defaults := newSurvey(c, &Plan{})
	defaults.uses(&alteration.Uses, inText)
	return len(tables) > 0 && defaults.onlyExtensions() && defaults.effects.empty()
}

// onlyExtensions reports whether no routine of the user's own was reached.
func (s *survey) onlyExtensions() bool {
	for visit := range s.seenRoutines {
		if !visit.routine.Builtin && visit.routine.Extension == "" {
			return false
		}
	}
	return true
}

// Unobserved adds all that the statement may write when it runs as it is.
func (p *Plan) Unobserved(into *consistency.Changes) { p.effects.addTo(into) }

// Describe lists the tags that a read depends on, or that a write touches.
func (p *Plan) Describe() (lines []string) {
	if p.rewrite != nil {
		return p.rewrite.describe()
	}
	for _, use := range p.uses {
		lines = append(lines, use.describe()...)
	}
	return append(lines, p.effects.describe()...)
}
