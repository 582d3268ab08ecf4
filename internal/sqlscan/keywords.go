package sqlscan

import "strings"

// Set makes a set of the words in a list.
func Set(list string) map[string]bool {
	set := map[string]bool{}
	for name := range strings.FieldsSeq(list) {
		set[name] = true
	}
	return set
}

var (
	// reserved words name nothing unless they are quoted.
	reserved = Set(`all analyse analyze and any array as asc asymmetric both case cast check collate
		column constraint create current_catalog current_date current_role current_time
		current_timestamp current_user default deferrable desc distinct do else end except false fetch
		for foreign from grant group having in initially intersect into lateral leading limit localtime
		localtimestamp not null offset on only or order placing primary references returning select
		session_user some symmetric table then to trailing true union unique user using variadic when
		where window with`)

	// joinOrTest words can name a function, but no table, column or alias.
	joinOrTest = Set(`authorization binary collation concurrently cross current_schema freeze full
		ilike inner is isnull join left like natural notnull outer overlaps right similar tablesample
		verbose`)

	// constructs are the other words that the grammar of SQL or PL/pgSQL puts
	// before a parenthesis or an expression.
	constructs = Set(`assert between bit by char character coalesce columns conflict cube cursor dec
		decimal elseif elsif escape exists extract filter first float greatest grouping groups if ilike
		insert interval join json json_array json_arrayagg json_exists json_object json_objectagg json_query
		json_scalar json_serialize json_table json_value least like materialized merge_action national
		nchar next normalize nullif numeric operator over overlaps overlay passing perform position
		query range repeatable return reverse rollup row rows second set sets substring time timestamp
		treat trim values varchar varying while xmlattributes xmlconcat xmlelement xmlexists xmlforest
		xmlnamespaces xmlparse xmlpi xmlroot xmlserialize xmltable zone`)

	// valueKeywords are calls without parentheses.
	valueKeywords = Set(`current_catalog current_date current_role current_schema current_time
		current_timestamp current_user localtime localtimestamp session_user system_user user`)

	systemColumns = Set(`cmax cmin ctid xmax xmin`)

	// typeNames gives the catalog's name for a type that is spelled as a keyword.
	typeNames = map[string]string{
		"bigint": "int8", "boolean": "bool", "char": "bpchar", "decimal": "numeric", "double": "float8",
		"float": "float8", "int": "int4", "integer": "int4", "real": "float4", "smallint": "int2",
	}

	// impliedOperators are what the server looks up by name for a keyword.
	impliedOperators = map[string][]string{
		"between": {"<", "<=", ">", ">="}, "case": {"="}, "distinct": {"="}, "ilike": {"~~*", "!~~*"},
		"in": {"=", "<>"}, "like": {"~~", "!~~"}, "natural": {"="}, "nullif": {"="},
		"similar": {"~", "!~"}, "using": {"="},
	}
)
