package plan

import (
	"slices"

	"github.com/cacheplugin/cacheplugin/consistency"
	"github.com/cacheplugin/cacheplugin/internal/sqlscan"
)

// maxKeyColumns keeps a row's keys within the 100 arguments that a call may have.
const maxKeyColumns = 32

// A builder links a snapshot's rows into a Catalog.
type builder struct {
	*Catalog
	rows        *snapshot
	tableByID   map[oid]*Table
	routineByID map[oid]*routine
	typeByID    map[oid]typeRow
	columnByID  map[columnID]*Column
}

type columnID struct {
	relation oid
	number   int
}

func build(rows *snapshot, options Options) *Catalog {
	b := builder{
		Catalog: &Catalog{
			Fingerprint: rows.fingerprint, oldStrings: rows.oldStrings, searchPath: slices.Clone(options.SearchPath),
			relations: map[string][]*Table{}, routines: map[string][]*routine{},
			operators: map[string][]*routine{}, types: map[string][]*routine{},
		},
		rows: rows, tableByID: map[oid]*Table{}, routineByID: map[oid]*routine{},
		typeByID: map[oid]typeRow{}, columnByID: map[columnID]*Column{},
	}
	b.addRelations()
	b.addFamilies()
	b.addRoutines(options.Functions)
	b.addTypes()
	b.addColumns()
	b.addIndexes()
	b.addForeignKeys()
	b.addTriggersAndTrees()
	for _, name := range options.Uncached {
		for _, t := range b.named(name) {
			t.Bypass, t.observable = Uncached, false
		}
	}
	return b.Catalog
}

func (b *builder) addRelations() {
	for _, row := range b.rows.relations {
		t := &Table{
			Name: row.Name, SQL: sqlscan.Name{Qualifier: row.Schema, Name: row.Name}.SQL(),
			Tag: consistency.TableTag(row.Name), RowSecurity: row.RowSecurity, View: row.Kind == "v",
			schema: row.Schema, columns: map[string]*Column{},
		}
		switch {
		case row.System:
			t.Bypass = SystemTable
		case row.Temporary:
			t.Bypass = TemporaryTable
		case row.Kind == "f":
			t.Bypass = ForeignTable
		case row.Kind == "S":
			t.Bypass = Sequence
		}
		t.observable = (row.Kind == "r" || row.Kind == "p") && t.Bypass == "" && row.WritersCanRead && !row.RowSecurity
		t.family = &family{members: []*Table{t}}
		b.tableByID[row.ID] = t
		b.relations[row.Name] = append(b.relations[row.Name], t)
	}
	for name := range b.relations {
		found := b.candidates(sqlscan.Name{Name: name})
		for _, t := range found {
			t.Ambiguous = len(found) > 1
		}
	}
}

func (b *builder) addFamilies() {
	children := map[*Table]bool{}
	for _, row := range b.rows.inheritance {
		child, parent := b.tableByID[row.Child], b.tableByID[row.Parent]
		if child == nil || parent == nil { // partitioned indexes
			continue
		}
		children[child] = true
		if child.family != parent.family {
			for _, member := range child.family.members {
				member.family = parent.family
				parent.family.members = append(parent.family.members, member)
			}
		}
	}
	for _, row := range b.rows.relations {
		t := b.tableByID[row.ID]
		if !children[t] {
			t.family.roots = append(t.family.roots, t)
			if !row.System && !row.Temporary {
				b.tables = append(b.tables, t)
			}
		} else if t.Bypass != "" { // its rows are read through its parents
			for _, member := range t.family.members {
				member.Bypass, member.observable = t.Bypass, false
			}
		}
	}
}

func (b *builder) addTypes() {
	for _, row := range b.rows.types {
		b.typeByID[row.ID] = row
	}
	for _, row := range b.rows.types {
		routines := b.types[row.Name]
		for _, id := range row.CastsTo {
			routines = append(routines, b.routineByID[id])
		}
		for _, check := range b.domainChecks(row.ID) {
			routines = append(routines, check.routines...)
		}
		b.types[row.Name] = routines
	}
}

func (b *builder) domainChecks(id oid) (checks []*tree) {
	for row, ok := b.typeByID[id]; ok; row, ok = b.typeByID[row.Base] {
		for _, check := range row.Checks {
			checks = append(checks, b.readTree(check))
		}
	}
	return checks
}

func (b *builder) addColumns() {
	for _, row := range b.rows.columns {
		t := b.tableByID[row.Relation]
		base := row.Type
		for b.typeByID[base].Domain {
			base = b.typeByID[base].Base
		}
		column := builtinTypes[base]
		// A domain over an enum has no equality operator, so it stays otherKind.
		if column.labels = b.typeByID[row.Type].Labels; column.labels != nil {
			column.kind = enumKind
		}
		if row.LooseEquality || b.rows.transcodes && column.kind >= enumKind {
			column.kind = otherKind
		}
		column.Name, column.SQL, column.Tag = row.Name, sqlscan.Quote(row.Name), t.Tag.Sub(row.Name)
		column.typeName = row.TypeName
		t.columns[row.Name] = &column
		b.columnByID[columnID{row.Relation, row.Number}] = &column
		for _, id := range b.typeByID[base].CastsFrom {
			t.casts = append(t.casts, b.routineByID[id])
		}
		if row.Generated {
			t.family.generated = append(t.family.generated, row.Name)
		}
		t.family.expressions = append(t.family.expressions, b.domainChecks(row.Type)...)
	}
}

// addKey returns the key for a column, or nil if it cannot be one.
func (b *builder) addKey(relation oid, number int) *Column {
	t, column := b.tableByID[relation], b.columnByID[columnID{relation, number}]
	if column == nil || len(t.family.roots) > 1 {
		return nil
	}
	root := t.root()
	if column = root.columns[column.Name]; column == nil || !column.canBeKey() {
		return nil
	}
	if root.key(column.Name) == nil && len(root.Keys) < maxKeyColumns {
		root.Keys = append(root.Keys, *column)
	}
	return root.key(column.Name)
}

func (b *builder) addIndexes() {
	partitioned := map[oid]bool{}
	for _, row := range b.rows.relations {
		partitioned[row.ID] = row.Kind == "p"
	}
	for _, row := range b.rows.indexes {
		t := b.tableByID[row.Relation]
		if t == nil { // a TOAST table
			continue
		}
		// An index says nothing of the rows of inheritance children.
		unique := row.Unique && t == t.root() && (len(t.family.members) == 1 || partitioned[row.Relation])
		if key := b.addKey(row.Relation, row.Columns[0]); key != nil && unique && len(row.Columns) == 1 {
			key.Unique, key.Primary = true, key.Primary || row.Primary
		}
		if row.Primary {
			complete := unique
			for _, number := range row.Columns {
				complete = b.addKey(row.Relation, number) != nil && complete
			}
			if complete {
				t.primary = b.columnNames(row.Relation, row.Columns)
			}
		}
	}
}

func (b *builder) columnNames(relation oid, numbers []int) (names []string) {
	for _, number := range numbers {
		names = append(names, b.columnByID[columnID{relation, number}].Name)
	}
	return names
}

// The referential actions that write: CASCADE, SET NULL and SET DEFAULT.
var (
	deleteActions = map[string]sqlscan.Event{"c": sqlscan.Delete, "n": sqlscan.Update, "d": sqlscan.Update}
	updateActions = map[string]sqlscan.Event{"c": sqlscan.Update, "n": sqlscan.Update, "d": sqlscan.Update}
)

func (b *builder) addForeignKeys() {
	for _, row := range b.rows.foreignKeys {
		for _, number := range row.Columns {
			if key := b.addKey(row.Child, number); key != nil {
				key.foreign = true
			}
		}
		parent := b.tableByID[row.Parent].family
		parent.referrers = append(parent.referrers, foreignKey{
			child:   b.tableByID[row.Child],
			columns: b.columnNames(row.Child, row.Columns), referred: b.columnNames(row.Parent, row.Referred),
			onDelete: deleteActions[row.OnDelete], onUpdate: updateActions[row.OnUpdate],
		})
	}
}

func (b *builder) addTriggersAndTrees() {
	const beforeRow = 1 | 2 // in pg_trigger.tgtype
	for _, row := range b.rows.triggers {
		f := b.tableByID[row.Relation].family
		events := sqlscan.Event(row.Type) & (sqlscan.AnyRowEvent | sqlscan.Truncate)
		f.triggers = append(f.triggers, trigger{events, row.Type&beforeRow == beforeRow, b.routineByID[row.Routine]})
	}
	for _, row := range b.rows.eventTriggers {
		b.eventTriggers = append(b.eventTriggers, b.routineByID[row.Routine])
	}
	for _, row := range b.rows.trees {
		t := b.tableByID[row.Relation]
		if t == nil { // the check of a domain
			continue
		}
		switch stored := b.readTree(row.Tree); row.Role {
		case "query":
			// Before version 16, a view's rule names the view itself as OLD and NEW.
			stored.relations = slices.DeleteFunc(stored.relations, func(named *Table) bool { return named == t })
			t.query = stored
		case "policy":
			t.policies = append(t.policies, stored)
		case "rule":
			t.family.rules = append(t.family.rules, stored)
			t.observable = false
		default:
			t.family.expressions = append(t.family.expressions, stored)
		}
	}
}
