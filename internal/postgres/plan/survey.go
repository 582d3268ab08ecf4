package plan

import (
	"cmp"
	"maps"
	"slices"

	"github.com/cacheplugin/cacheplugin/internal/sqlscan"
)

// A survey follows a text through the catalog: into views, policies, routines,
// triggers, rules and foreign keys. Each is visited once.
type survey struct {
	catalog *Catalog
	plan    *Plan
	effects effects
	whole   []*Table // read in ways that no condition narrows

	seenTables   map[*Table]bool
	seenRoutines map[visit]bool
	seenWrites   map[written]bool
}

// A place says where a name was found.
type place uint8

const (
	inText   place = iota // in the statement, or in a view that it reads
	inPolicy              // in a policy, where the user's scope stands for the session
	inBody                // in a routine or a write, where only effects matter
	inStable              // in a routine that can write only by calling a volatile one
)

type visit struct {
	routine *routine
	place   place
}

func newSurvey(catalog *Catalog, plan *Plan) *survey {
	return &survey{
		catalog: catalog, plan: plan,
		seenTables: map[*Table]bool{}, seenRoutines: map[visit]bool{}, seenWrites: map[written]bool{},
	}
}

// uses follows everything that a statement names, except for what it writes.
func (s *survey) uses(u *sqlscan.Uses, at place) {
	p := s.plan
	if u.Locking {
		p.bypass(LockingRead, "a locking read must reach the database")
	}
	for _, setting := range u.Settings {
		p.ChangesSession = p.ChangesSession || affectsResults(setting)
	}
	seen := map[sqlscan.Name]bool{}
	for _, relation := range u.Relations {
		if !seen[relation.Name] {
			seen[relation.Name] = true
			s.relation(relation.Name, relation.Qualifier == "" && u.CTEs[relation.Name.Name], at)
		}
	}
	// A table's own reason goes first: no change to a value would make its read cacheable.
	if u.Unstable != "" {
		p.bypass(UnstableValue, u.Unstable+" can change without a write; pass the value as an argument")
	}
	if u.Physical != "" {
		p.bypass(UnstableValue, "the system column "+u.Physical+" can change without a write")
	}
	// The order makes the reason the same each time.
	for _, call := range slices.SortedFunc(maps.Keys(u.Calls), compareCalls) {
		s.call(call, at)
	}
	for _, symbol := range slices.Sorted(maps.Keys(u.Operators)) {
		s.routines(s.catalog.operators[symbol], at)
	}
	for cast := range u.Casts {
		cast.Computed = cast.Computed || cast.Column != "" && u.Derives // its name proves nothing of its type
		s.cast(cast, at)
	}
}

func compareCalls(a, b sqlscan.Call) int {
	return cmp.Or(cmp.Compare(a.Name.Name, b.Name.Name), cmp.Compare(a.Qualifier, b.Qualifier))
}

func (s *survey) relation(name sqlscan.Name, mayBeCTE bool, at place) {
	found := s.catalog.candidates(name)
	switch {
	case len(found) == 0 && !mayBeCTE:
		s.unknown(name, at)
	case len(found) > 0 && name.Qualifier == "":
		offPath := !slices.Contains(s.catalog.searchPath, found[0].schema)
		s.plan.NeedsScope = s.plan.NeedsScope || len(found) > 1 || offPath
	}
	for _, t := range found {
		s.read(t, at)
	}
}

func (s *survey) unknown(name sqlscan.Name, at place) {
	s.plan.UnknownName = s.plan.UnknownName || at == inText
	s.plan.bypass(Unknown, name.String()+" is not in the catalog")
}

// read follows a table. The caller says which of its rows are used.
func (s *survey) read(t *Table, at place) {
	if s.seenTables[t] {
		return
	}
	s.seenTables[t] = true
	p := s.plan
	if t.Bypass != "" {
		p.bypass(t.Bypass, t.SQL+" is never cached")
	}
	if root := t.root(); root == t {
		p.Reads = append(p.Reads, t)
	} else if !slices.Contains(p.Reads, root) {
		p.Reads = append(p.Reads, root)
	}
	s.routines(t.casts, at)
	if t.View && t.query != nil {
		p.UsesRoutines = true
		s.tree(t.query, at)
	}
	if t.RowSecurity {
		p.NeedsScope = true
		for _, policy := range t.policies {
			s.tree(policy, max(at, inPolicy))
		}
	}
}

func (s *survey) readWhole(tables []*Table, at place) {
	for _, t := range tables {
		s.whole = append(s.whole, t)
		s.read(t, at)
	}
}

func (s *survey) tree(t *tree, at place) {
	switch {
	case t.locking:
		s.plan.bypass(LockingRead, "a view or policy takes row locks")
	case t.clock != "":
		s.plan.bypass(UnstableValue, "a view or policy uses "+t.clock)
	case t.identity && at != inPolicy:
		s.plan.bypass(UnstableValue, "a view uses the current role, schema or database")
	}
	s.readWhole(t.relations, at)
	s.routines(t.routines, at)
	if slices.ContainsFunc(t.routines, func(r *routine) bool { return r.Name == "set_config" }) {
		s.plan.ChangesSession = true
	}
	if t.writes {
		for _, target := range t.relations {
			s.write(target, sqlscan.Write{Events: sqlscan.AnyRowEvent})
		}
	}
}

func (s *survey) call(call sqlscan.Call, at place) {
	found := s.catalog.overloads(call.Name)
	if _, isType := s.catalog.types[call.Name.Name]; isType && call.Form != sqlscan.Attribute {
		s.cast(sqlscan.Cast{Type: call.Name.Name}, at)
	} else if len(found) == 0 && call.Form == sqlscan.Certain {
		s.unknown(call.Name, at)
		if at != inStable {
			s.effects.widen(everything)
		}
	}
	declaredIn := ""
	for _, r := range found {
		if call.Form == sqlscan.Construct && r.Builtin || call.Form == sqlscan.Attribute && !r.TakesRow {
			continue
		}
		if r.declared != nil { // each tenant's schema may have its own
			s.plan.NeedsScope = s.plan.NeedsScope || declaredIn != "" && declaredIn != r.Schema
			declaredIn = r.Schema
		}
		s.routine(r, at)
	}
}

func (s *survey) cast(cast sqlscan.Cast, at place) {
	if catalogTypes[cast.Type] {
		s.plan.bypass(SystemTable, "a cast to "+cast.Type+" reads the catalog")
	}
	if cast.Computed || cast.Column != "" && !s.holdsTimes(cast.Column) {
		s.plan.bypass(UnstableValue, "a value that may be the text 'now' is cast to a time; use to_date or to_timestamp")
	}
	s.routines(s.catalog.types[cast.Type], at)
}

// holdsTimes reports whether a column is a time in each table that has it, and some table does.
func (s *survey) holdsTimes(name string) (found bool) {
	for _, t := range s.plan.Reads {
		if column := t.columns[name]; column != nil {
			if column.kind != timeKind {
				return false
			}
			found = true
		}
	}
	return found
}

var catalogTypes = sqlscan.Set("regclass regcollation regnamespace regoper regoperator regproc regprocedure regrole regtype")

func (s *survey) routines(routines []*routine, at place) {
	for _, r := range routines {
		s.routine(r, at)
	}
}

func (s *survey) routine(r *routine, at place) {
	if s.seenRoutines[visit{r, at}] {
		return
	}
	s.seenRoutines[visit{r, at}] = true
	s.plan.UsesRoutines = s.plan.UsesRoutines || !r.Builtin
	if r.declared != nil {
		s.declared(r, at)
		return
	}
	if r.pure() || r.Builtin && at == inPolicy && identityFunctions[r.Name] {
		return
	}
	if r.Builtin {
		s.plan.bypass(FunctionCall, r.Name+"() can return another result without a write; pass its value as an argument")
		if runsSQL[r.Name] {
			s.effects.widen(everything)
		}
		return
	}

	s.plan.bypass(FunctionCall, r.Name+"() is not known to be cacheable; declare it as pure, or name the tables that it reads")
	s.tree(r.tree, inBody)
	switch volatile := r.Volatility == "v"; {
	case harmlessExtensions[r.Extension]:
	case r.compiled() && volatile:
		s.effects.widen(everything)
	case r.compiled():
	case volatile:
		s.body(r.body(), inBody)
	default:
		s.body(r.body(), inStable)
	}
}

func (s *survey) declared(r *routine, at place) {
	if !r.declared.Pure && len(r.declared.Reads) == 0 {
		s.plan.bypass(FunctionCall, r.Name+"() is declared neither pure nor as reading tables")
	}
	for _, name := range r.declared.Reads {
		found := s.catalog.named(name)
		if len(found) == 0 {
			s.unknown(sqlscan.Name{Name: name}, at)
		}
		s.plan.NeedsScope = s.plan.NeedsScope || len(found) > 1
		s.readWhole(found, at)
	}
	for _, name := range r.declared.Writes {
		s.writeAll(s.catalog.named(name), sqlscan.Write{Events: sqlscan.AnyRowEvent})
	}
}

func (s *survey) body(body *sqlscan.Body, at place) {
	for i := range body.Statements {
		if statement := &body.Statements[i]; at == inStable {
			s.uses(&statement.Uses, at)
		} else {
			s.statement(statement, at)
		}
	}
}

// statement follows all that a statement reads, calls and writes.
func (s *survey) statement(statement *sqlscan.Statement, at place) {
	switch statement.Kind {
	case sqlscan.Definition, sqlscan.SelfCommitting, sqlscan.Index:
		s.effects.widen(schema)
	case sqlscan.Dynamic:
		s.effects.widen(everything)
	default:
	}
	s.uses(&statement.Uses, at)
	for _, write := range statement.Writes {
		found := s.catalog.candidates(write.Name)
		if len(found) == 0 {
			s.unknown(write.Name, at)
		}
		s.writeAll(found, write)
	}
	if statement.FiresEventTriggers() {
		s.routines(s.catalog.eventTriggers, inBody)
	}
	if statement.Block != nil {
		s.body(statement.Block, inBody)
	}
}
