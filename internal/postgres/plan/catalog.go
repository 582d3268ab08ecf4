// Package plan decides, from the text of a statement and a snapshot of
// PostgreSQL's catalog, whether a result may be cached, which rows it depends
// on, and which rows a write touches.
//
// Every doubt is settled the same way: a read depends on more or is bypassed,
// and a write touches more.
package plan

import (
	"slices"
	"strings"

	"github.com/cacheplugin/cacheplugin/consistency"
	"github.com/cacheplugin/cacheplugin/internal/sqlscan"
)

// A Function is what the user declares about a function, in place of its body.
type Function struct {
	Pure   bool     // its result depends on its arguments alone
	Reads  []string // ... or on them and these tables
	Writes []string // it writes to these tables and no others
}

// Options is what Load cannot learn from the catalog.
type Options struct {
	Functions  map[string]Function
	SearchPath []string // the pool's effective schemas
	Uncached   []string // tables that are never cached, and whose writes touch nothing
}

// A Catalog is an immutable snapshot of the definitions in one database.
type Catalog struct {
	Fingerprint string
	temporary   string // the temporary relations, which Fingerprint leaves out

	searchPath    []string
	tables        []*Table
	relations     map[string][]*Table // by bare name, in any schema
	routines      map[string][]*routine
	operators     map[string][]*routine
	types         map[string][]*routine // what a cast to the type may call
	eventTriggers []*routine
	// oldStrings is set if a backslash escapes in any string constant.
	oldStrings bool
}

// A Table is a table, a view or any other relation.
type Table struct {
	Name string // what its tag is made from: no schema, so search_path cannot matter
	SQL  string // quoted and qualified
	Tag  consistency.Tag
	Keys []Column
	// Bypass says why reads of it are never cached.
	Bypass Reason
	// Ambiguous is set if another schema has a relation of the same name.
	Ambiguous   bool
	RowSecurity bool
	View        bool // has no rows of its own

	schema   string
	family   *family
	columns  map[string]*Column
	primary  []string // nil unless all its columns can be keys
	query    *tree    // of a view or a materialized view
	policies []*tree
	casts    []*routine // what its columns may pass through with no cast written
	// observable is set if RETURNING cannot make a write to it fail.
	observable bool
}

// A family is a table with all its partitions and inheritance relatives. A
// write through one member can reach the rows of any other.
type family struct {
	members     []*Table
	roots       []*Table
	triggers    []trigger
	expressions []*tree // defaults, checks and trigger conditions
	rules       []*tree
	referrers   []foreignKey
	generated   []string
}

type trigger struct {
	events    sqlscan.Event
	beforeRow bool
	routine   *routine
}

// A foreignKey is seen from the table that it refers to.
type foreignKey struct {
	child              *Table
	columns, referred  []string
	onDelete, onUpdate sqlscan.Event // what each does to the child
}

// AddWhole records a write to rows of t that are not known. For a view, the tables are not known either.
func (t *Table) AddWhole(changes *consistency.Changes) {
	if t.View {
		changes.AddEverything()
	} else {
		changes.Add(t.Tag)
	}
}

// root returns the table whose tag and keys stand for t.
func (t *Table) root() *Table { return t.family.roots[0] }

func (t *Table) key(name string) *Column {
	if i := slices.IndexFunc(t.Keys, func(c Column) bool { return c.Name == name }); i >= 0 {
		return &t.Keys[i]
	}
	return nil
}

// Tables lists the user's relations, without partitions and inheritance children.
func (c *Catalog) Tables() []*Table { return c.tables }

// Table finds a relation by a name as users write it, preferring the search
// path. For a partition or an inheritance child it returns the root.
func (c *Catalog) Table(name string) (*Table, bool) {
	found := c.named(name)
	if len(found) == 0 {
		return nil, false
	}
	for _, schema := range c.searchPath {
		if i := slices.IndexFunc(found, func(t *Table) bool { return t.schema == schema }); i >= 0 {
			return found[i].root(), true
		}
	}
	return found[0].root(), true
}

// Root finds a relation by its exact name, and returns the table whose tag and keys stand for it.
func (c *Catalog) Root(schema, name string) (*Table, bool) {
	found := c.candidates(sqlscan.Name{Qualifier: schema, Name: name})
	if len(found) == 0 {
		return nil, false
	}
	return found[0].root(), true
}

// spellings lists what a configured name may mean: first as GORM would quote
// it, then as SQL would read it.
func spellings(name string) []sqlscan.Name {
	names := []sqlscan.Name{{Name: name}}
	if schema, bare, ok := strings.Cut(name, "."); ok {
		names = append(names, sqlscan.Name{Qualifier: schema, Name: bare})
	}
	if parsed, ok := sqlscan.ParseName(name); ok {
		names = append(names, parsed)
	}
	return names
}

// named returns the relations that a configured name may mean.
func (c *Catalog) named(name string) []*Table {
	for _, spelling := range spellings(name) {
		if found := c.candidates(spelling); len(found) > 0 {
			return found
		}
	}
	var found []*Table
	for _, t := range c.tables {
		if strings.EqualFold(t.Name, name) || strings.EqualFold(t.schema+"."+t.Name, name) {
			found = append(found, t)
		}
	}
	return found
}

// candidates returns the relations that a name in a statement may mean under
// any search path.
func (c *Catalog) candidates(name sqlscan.Name) (found []*Table) {
	for _, t := range c.relations[name.Name] {
		switch name.Qualifier {
		case t.schema:
		case "":
			// Its views have everyday names, such as domains and columns.
			if t.schema == "information_schema" && !slices.Contains(c.searchPath, t.schema) {
				continue
			}
		default:
			continue
		}
		found = append(found, t)
	}
	return found
}
