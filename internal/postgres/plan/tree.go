package plan

import (
	"slices"
	"strings"

	"github.com/cacheplugin/cacheplugin/internal/sqlscan"
)

// A tree is what a stored query or expression (a pg_node_tree) refers to. Unlike
// pg_depend, it names built-in functions too.
type tree struct {
	relations []*Table
	routines  []*routine
	writes    bool // to any of its relations
	locking   bool
	clock     string // something whose value changes without a write
	identity  bool   // it uses the current role, schema or database
}

var (
	timeTypes = sqlscan.Set("1082 1083 1114 1184 1266") // by oid
	// identityOps are the SQLValueFunction codes from CURRENT_ROLE to
	// CURRENT_SCHEMA. The ones before them read the clock.
	identityOps = sqlscan.Set("9 10 11 12 13 14")
)

// readTree picks fields out of the text form: {NODE :field value ...}. Spaces
// and brackets in names are escaped, so a name cannot hide a field.
func (b *builder) readTree(text string) *tree {
	t := &tree{}
	var previous, field string
	var parsesText, yieldsTime bool
	for value := range strings.FieldsSeq(text) {
		switch field {
		case ":relid":
			if relation := b.tableByID[oid(value)]; relation != nil && !slices.Contains(t.relations, relation) {
				t.relations = append(t.relations, relation)
			}
		case ":funcid", ":opfuncid", ":aggfnoid", ":winfnoid":
			if r := b.routineByID[oid(value)]; r != nil && !r.Plumbing && !slices.Contains(t.routines, r) {
				t.routines = append(t.routines, r)
			}
		case ":commandType":
			t.writes = t.writes || value != "1"
		case ":hasForUpdate":
			t.locking = t.locking || value == "true"
		case ":tsmhandler":
			t.clock = "TABLESAMPLE"
		case ":resulttype":
			yieldsTime = yieldsTime || timeTypes[value]
		case ":arg":
			parsesText = parsesText || strings.HasSuffix(previous, "{COERCEVIAIO")
		case ":op":
			if strings.HasSuffix(previous, "{SQLVALUEFUNCTION") {
				if identityOps[value] {
					t.identity = true
				} else {
					t.clock = "the current date or time"
				}
			}
		case ":varattno":
			if strings.HasPrefix(value, "-") && value != "-6" { // tableoid is constant
				t.clock = "a system column"
			}
		}
		previous, field = field, value
	}
	if parsesText && yieldsTime {
		t.clock = "a cast from text to a time"
	}
	return t
}
