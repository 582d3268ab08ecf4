package plan

import (
	"strings"
	"sync"

	"github.com/cacheplugin/cacheplugin/internal/sqlscan"
)

// A routine is one overload of a function, procedure or aggregate.
type routine struct {
	routineRow
	declared *Function
	tree     *tree // its argument defaults, SQL-standard body and support functions
	body     func() *sqlscan.Body
}

var (
	// deterministic built-ins have an overload that is not immutable, but only
	// because it depends on the catalog or on SessionSettings.
	deterministic = sqlscan.Set(`array_to_json array_to_string concat concat_ws convert convert_from
		convert_to date date_add date_part date_subtract date_trunc enum_first enum_last enum_range
		extract format generate_series json_agg json_agg_strict json_build_array json_build_object
		json_object_agg json_to_tsvector jsonb_agg jsonb_agg_strict jsonb_build_array jsonb_build_object
		jsonb_object_agg jsonb_to_tsvector length make_timestamptz money numeric overlaps
		phraseto_tsquery plainto_tsquery quote_literal quote_nullable row_to_json text time timestamp
		timestamptz timezone to_char to_date to_json to_jsonb to_number to_timestamp to_tsquery
		to_tsvector ts_headline websearch_to_tsquery int4 int8 name`)

	// runsSQL built-ins execute a text that they are given.
	runsSQL = sqlscan.Set(`cursor_to_xml query_to_xml query_to_xml_and_xmlschema ts_rewrite ts_stat`)

	// identityFunctions are what a policy tells its users apart by.
	identityFunctions = sqlscan.Set(`current_database current_schema current_setting current_user pg_has_role session_user`)

	// harmlessExtensions have no function that writes to a table.
	harmlessExtensions = sqlscan.Set(`citext fuzzystrmatch hstore insert_username intarray ltree moddatetime
		pg_stat_statements pg_trgm pgcrypto tcn tsm_system_rows unaccent uuid-ossp vector`)
)

func (b *builder) addRoutines(declarations map[string]Function) {
	for _, row := range b.rows.routines {
		r := &routine{routineRow: row}
		r.body = sync.OnceValue(func() *sqlscan.Body { return sqlscan.ParseBody(r.Language, r.Source) })
		b.routineByID[row.ID] = r
		b.routines[row.Name] = append(b.routines[row.Name], r)
	}
	for _, r := range b.routineByID {
		r.tree, r.Tree = b.readTree(r.Tree), ""
		for _, id := range r.Parts {
			if part := b.routineByID[id]; part != nil && !part.Builtin {
				r.tree.routines = append(r.tree.routines, part)
			}
		}
	}
	for _, row := range b.rows.operators {
		if r := b.routineByID[row.Routine]; r != nil && !r.Builtin {
			b.operators[row.Name] = append(b.operators[row.Name], r)
		}
	}
	for name, declaration := range declarations {
		for _, spelling := range spellings(name) {
			for _, r := range b.overloads(spelling) {
				r.declared = &declaration
			}
		}
	}
}

// overloads returns the routines that a name may mean under any search path.
func (c *Catalog) overloads(name sqlscan.Name) (found []*routine) {
	for _, r := range c.routines[name.Name] {
		temporary := name.Qualifier == "pg_temp" && strings.HasPrefix(r.Schema, "pg_temp_")
		if name.Qualifier == "" || name.Qualifier == r.Schema || temporary {
			found = append(found, r)
		}
	}
	return found
}

func (r *routine) compiled() bool { return r.Builtin || r.Language == "c" || r.Language == "internal" }

// pure reports whether the routine's result is known to depend on its arguments
// alone. The user's own IMMUTABLE proves nothing: such a function may read tables.
func (r *routine) pure() bool {
	switch {
	case r.Builtin:
		return deterministic[r.Name] || r.Volatility == "i" && !strings.HasPrefix(r.Name, "pg_") && !runsSQL[r.Name]
	case r.Extension != "":
		return r.Volatility == "i" && (r.compiled() || harmlessExtensions[r.Extension])
	}
	return false
}

// assigned returns the fields of NEW that the routine may change as a trigger.
func (r *routine) assigned() (columns []string, known bool) {
	if r.Language != "plpgsql" {
		return nil, false
	}
	return r.body().Assigns, !r.body().AssignsAny
}
