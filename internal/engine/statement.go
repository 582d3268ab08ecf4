package engine

import (
	"context"
	"crypto/sha256"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/cacheplugin/cacheplugin/consistency"
	"github.com/cacheplugin/cacheplugin/internal/postgres/plan"
	"github.com/cacheplugin/cacheplugin/internal/rowset"
	"github.com/cacheplugin/cacheplugin/internal/store"
)

// Reasons for a bypass that are not in a statement's text.
const (
	Skipped       plan.Reason = "skipped"
	SkippedTable  plan.Reason = "skipped table"
	InTransaction plan.Reason = "transaction"
	OtherPool     plan.Reason = "other connection"
	NeedsScope    plan.Reason = "needs scope"
	OddArgument   plan.Reason = "argument"
	NeverRepeats  plan.Reason = "never repeats"
	Fenced        plan.Reason = "being written"
	TooLarge      plan.Reason = "too large"
	Closed        plan.Reason = "cache closed"
)

// A Statement is one SQL text under one catalog.
type Statement struct {
	plan.Plan
	SQL string

	catalog  *catalog
	mayWrite consistency.Changes
	counters *counters
	ttl      time.Duration
	filter   *filter
	validKey func(string) bool

	digest    [32]byte // of all that a key takes from the text and the session
	rowDigest [32]byte // the same for one key of a rowwise lookup

	header     atomic.Pointer[rowset.Header] // of its last result
	misses     atomic.Int32                  // since its last hit
	quickLoads atomic.Uint32                 // fetches in a row that ended in a quick load of its own
}

// Plan returns the statement for a text under the last catalog.
func (e *Engine) Plan(sql string) *Statement { return e.planUnder(e.catalog.Load(), sql) }

// PlanNumbered is Plan for a caller who numbers its texts, which saves hashing them.
func (e *Engine) PlanNumbered(sql string, number int) *Statement {
	c := e.catalog.Load()
	last := &c.numbered[number%len(c.numbered)]
	st := last.Load()
	if st == nil || st.SQL != sql {
		st = e.planUnder(c, sql)
		last.Store(st)
	}
	return st
}

func (e *Engine) planUnder(c *catalog, sql string) *Statement {
	if st, ok := c.statements.GetIfPresent(sql); ok {
		return st
	}
	sql = strings.Clone(sql)
	st := &Statement{Plan: *c.Plan(sql), SQL: sql, catalog: c}
	if st.Write != plan.None {
		st.Unobserved(&st.mayWrite)
	}
	var names []string
	for _, table := range st.Reads {
		names = append(names, table.Name)
		e.applyTable(st, table, c.settings[table.Tag])
	}
	slices.Sort(names)
	st.counters = e.stats.of(slices.Compact(names)...)

	if st.Bypass == "" {
		st.digest = e.digest("statement", sql)
	}
	if lookup := st.Lookup; lookup != nil && st.Bypass == "" {
		st.rowDigest = e.digest("row", lookup.Shape)
		if !st.NeedsScope {
			st.filter = c.filter(lookup.Table, lookup.Column)
		}
		if settings := c.settings[lookup.Table.Tag]; settings != nil && lookup.Column.Primary {
			st.validKey = settings.ValidKey
		}
	}
	c.statements.Set(sql, st)
	return st
}

func (e *Engine) applyTable(st *Statement, table *plan.Table, settings *Table) {
	if why := e.whySkipped(table, settings); why != "" && st.Bypass == "" {
		st.Bypass, st.Detail = SkippedTable, table.Name+why
	}
	ttl := e.config.TTL
	if settings != nil && settings.TTL > 0 {
		ttl = settings.TTL
	}
	if (settings != nil || !table.View) && (st.ttl == 0 || ttl < st.ttl) {
		st.ttl = ttl
	}
}

// whySkipped says which setting keeps a table out of the cache, if one does.
func (e *Engine) whySkipped(table *plan.Table, settings *Table) string {
	switch {
	case settings != nil && settings.Skip:
		return " has Skip in Config.Tables"
	case settings == nil && !table.View && e.config.OnlyListed:
		return " is not in Config.Tables, and OnlyListed is set"
	}
	return ""
}

func (e *Engine) digest(kind, sql string) [32]byte {
	s := e.sessions.first
	return sha256.Sum256([]byte(strings.Join([]string{store.Format, kind, s.Role, s.Settings, sql}, "\x00")))
}

// Review returns st, or its plan under a newer catalog if the verdict could be
// out of date. A cacheable read needs none: Read checks its catalog.
func (e *Engine) Review(ctx context.Context, st *Statement) *Statement {
	doubtful := st.UnknownName || st.Bypass != "" && st.UsesRoutines && st.Write == plan.None
	if !doubtful && (st.Write == plan.None || st.mayWrite.Schema() || !e.node.SchemaMoved(st.catalog.stamp())) {
		return st
	}
	_, c, _ := e.current(ctx)
	if st = e.planUnder(c, st.SQL); st.UnknownName {
		e.reload(ctx, c.stamp(), true) // perhaps it was created from outside
		st = e.Plan(st.SQL)
	}
	return st
}

// Observable reports whether the rows that st writes can be learned by rewriting it, and are of use.
func (e *Engine) Observable(st *Statement) bool {
	return st.Returning != "" && !e.node.SchemaMoved(st.catalog.stamp()) && !e.node.Stands(&st.mayWrite)
}

// MaxResultBytes is the most of a result that is held in memory.
func (e *Engine) MaxResultBytes() int { return e.config.MaxResultBytes }

// DriverPrepares reports whether the driver prepares and remembers each statement by itself.
func (e *Engine) DriverPrepares() bool { return e.connector != nil && e.connector.Prepares() }
