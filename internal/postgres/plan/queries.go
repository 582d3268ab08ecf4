package plan

// The catalog is read without pg_get_viewdef and pg_get_expr. They lock the
// tables involved, so they would wait for any migration, and they do not use
// the transaction's snapshot. Stored expressions are read as trees instead.

// firstUserOID is where the oids of objects that initdb did not create begin.
const firstUserOID = "16384"

// callsUserCode matches a stored tree that may name a function of the user's.
const callsUserCode = ` ~ 'funcid \d{5}'`

// An oid is kept as text, which is how both JSON and stored trees have it.
type oid string

type relationRow struct {
	ID                 oid
	Schema, Name, Kind string
	System, Temporary  bool
	RowSecurity        bool
	WritersCanRead     bool
}

const relationsQuery = `
SELECT c.oid AS id, CASE c.relpersistence WHEN 't' THEN 'pg_temp' ELSE n.nspname END AS schema,
	c.relname AS name, c.relkind AS kind,
	n.nspname IN ('pg_catalog', 'information_schema') AS system, c.relpersistence = 't' AS temporary,
	c.relrowsecurity AS rowsecurity,
	NOT EXISTS (
		SELECT FROM (SELECT c.relacl UNION ALL
			SELECT attacl FROM pg_attribute WHERE attrelid = c.oid AND attacl IS NOT NULL) acls (acl),
			aclexplode(acl) g
		WHERE g.privilege_type IN ('INSERT', 'UPDATE', 'DELETE') AND NOT CASE g.grantee
			WHEN 0 THEN has_table_privilege('public', c.oid, 'SELECT')
			ELSE has_table_privilege(g.grantee, c.oid, 'SELECT') END
	) AND NOT EXISTS (
		SELECT FROM pg_auth_members m JOIN pg_roles r ON r.oid = m.roleid
		WHERE r.rolname = 'pg_write_all_data' AND NOT has_table_privilege(m.member, c.oid, 'SELECT')
	) AS writerscanread
FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE c.relkind IN ('r', 'p', 'v', 'm', 'f', 'S')
ORDER BY c.relname, n.nspname`

type columnRow struct {
	Relation, Type           oid
	Number                   int
	Name, TypeName           string
	Generated, LooseEquality bool
}

const columnsQuery = `
SELECT a.attrelid AS relation, a.atttypid AS type, a.attnum AS number, a.attname AS name,
	CASE a.attcollation WHEN t.typcollation THEN format_type(a.atttypid, a.atttypmod) END AS typename,
	nullif(a.attgenerated <> '', false) AS generated, nullif(NOT l.collisdeterministic, false) AS looseequality
FROM pg_attribute a JOIN pg_class c ON c.oid = a.attrelid JOIN pg_type t ON t.oid = a.atttypid
	LEFT JOIN pg_collation l ON l.oid = a.attcollation
WHERE a.attrelid >= ` + firstUserOID + ` AND c.relkind IN ('r', 'p', 'm', 'v') AND a.attnum > 0 AND NOT a.attisdropped`

type typeRow struct {
	ID, Base           oid // Base is what a domain is over, or an array is of
	Name               string
	Domain             bool
	Labels             []string
	Checks             []string
	CastsTo, CastsFrom []oid // the user's functions
}

const typesQuery = `
SELECT t.oid AS id, t.typname AS name, t.typtype = 'd' AS domain,
	CASE t.typtype WHEN 'd' THEN t.typbasetype ELSE t.typelem END AS base,
	(SELECT json_agg(enumlabel) FROM pg_enum WHERE enumtypid = t.oid) AS labels,
	ARRAY(SELECT conbin::text FROM pg_constraint WHERE contypid = t.oid AND conbin IS NOT NULL
		UNION ALL SELECT t.typdefaultbin::text WHERE t.typdefaultbin IS NOT NULL) AS checks,
	ARRAY(SELECT castfunc FROM pg_cast WHERE casttarget = t.oid AND castfunc >= ` + firstUserOID + `) AS caststo,
	ARRAY(SELECT castfunc FROM pg_cast WHERE castsource = t.oid AND castcontext <> 'e'
		AND least(castsource, castfunc) >= ` + firstUserOID + `) AS castsfrom
FROM pg_type t LEFT JOIN pg_type e ON e.oid = t.typelem
WHERE t.typrelid = 0 AND coalesce(e.typrelid, 0) = 0 OR t.oid IN (SELECT casttarget FROM pg_cast)`

type indexRow struct {
	Relation        oid
	Columns         []int
	Primary, Unique bool
}

const indexesQuery = `
SELECT i.indrelid AS relation, (i.indkey::int2[])[0:i.indnkeyatts - 1] AS columns, i.indisprimary AS primary,
	i.indisunique AND i.indimmediate AND i.indisvalid AND i.indpred IS NULL AS unique
FROM pg_index i JOIN pg_class c ON c.oid = i.indexrelid JOIN pg_am m ON m.oid = c.relam
WHERE i.indrelid >= ` + firstUserOID + ` AND m.amname IN ('btree', 'hash')
ORDER BY i.indisprimary DESC, i.indisunique DESC, i.indkey[0]`

type foreignKeyRow struct {
	Child, Parent      oid
	Columns, Referred  []int
	OnDelete, OnUpdate string
}

const foreignKeysQuery = `
SELECT conrelid AS child, confrelid AS parent, conkey AS columns, confkey AS referred,
	confdeltype AS ondelete, confupdtype AS onupdate
FROM pg_constraint WHERE contype = 'f' ORDER BY conkey`

type inheritanceRow struct{ Child, Parent oid }

const inheritanceQuery = `SELECT inhrelid AS child, inhparent AS parent FROM pg_inherits`

type triggerRow struct {
	Relation, Routine oid
	Type              uint8
}

const triggersQuery = `
SELECT tgrelid AS relation, tgfoid AS routine, tgtype AS type FROM pg_trigger WHERE NOT tgisinternal`

const eventTriggersQuery = `SELECT evtfoid AS routine FROM pg_event_trigger`

type treeRow struct {
	Relation   oid
	Role, Tree string
}

const treesQuery = `
SELECT ev_class AS relation, CASE ev_type WHEN '1' THEN 'query' ELSE 'rule' END AS role,
	concat(ev_qual, ' ', ev_action) AS tree
FROM pg_rewrite WHERE ev_class >= ` + firstUserOID + `
UNION ALL SELECT polrelid, CASE WHEN polcmd IN ('r', '*') THEN 'policy' ELSE 'expression' END, polqual::text FROM pg_policy
UNION ALL SELECT polrelid, 'expression', polwithcheck::text FROM pg_policy
UNION ALL SELECT adrelid, 'expression', adbin::text FROM pg_attrdef WHERE adbin::text` + callsUserCode + `
UNION ALL SELECT conrelid, 'expression', conbin::text FROM pg_constraint WHERE conbin::text` + callsUserCode + `
UNION ALL SELECT tgrelid, 'expression', tgqual::text FROM pg_trigger WHERE tgqual::text` + callsUserCode

type routineRow struct {
	ID                          oid
	Schema, Name, Volatility    string
	Language, Extension         string
	Source, Tree                string
	Parts                       []oid // the support functions of an aggregate
	Builtin, Plumbing, TakesRow bool
}

// prosqlbody is reached through JSON because version 13 lacks it.
const routinesQuery = `
SELECT p.oid AS id, 'pg_catalog' AS schema, p.proname AS name, p.provolatile AS volatility, true AS builtin,
	p.oid IN (SELECT castfunc FROM pg_cast UNION SELECT oprcode::oid FROM pg_operator) AS plumbing,
	NULL AS language, NULL AS extension, NULL AS source, NULL AS tree, NULL AS parts, NULL AS takesrow
FROM pg_proc p WHERE p.oid < ` + firstUserOID + `
UNION ALL
SELECT p.oid, n.nspname, p.proname, p.provolatile, false, false, l.lanname, e.extname,
	CASE WHEN l.lanname IN ('sql', 'plpgsql') THEN p.prosrc END,
	concat(p.proargdefaults, ' ', CASE l.lanname WHEN 'sql' THEN to_jsonb(p) ->> 'prosqlbody' END),
	(SELECT ARRAY[aggtransfn, aggfinalfn, aggcombinefn, aggmtransfn, aggminvtransfn, aggmfinalfn]::oid[]
		FROM pg_aggregate WHERE aggfnoid = p.oid),
	(SELECT typtype IN ('c', 'p', 'd') FROM pg_type WHERE oid = p.proargtypes[0])
FROM pg_proc p JOIN pg_namespace n ON n.oid = p.pronamespace JOIN pg_language l ON l.oid = p.prolang
	LEFT JOIN pg_depend d ON d.classid = 'pg_proc'::regclass AND d.objid = p.oid AND d.deptype = 'e'
	LEFT JOIN pg_extension e ON e.oid = d.refobjid
WHERE p.oid >= ` + firstUserOID

type operatorRow struct {
	Name    string
	Routine oid
}

const operatorsQuery = `SELECT oprname AS name, oprcode::oid AS routine FROM pg_operator WHERE oid >= ` + firstUserOID

// fingerprintQuery sums a hash of each definition. Tables, columns, indexes and
// constraints count by content, so that TRUNCATE and the ALTERs of a repeated
// migration, which rewrite their rows, leave it as it was. Roles belong to the
// whole cluster, and count only where this database refers to them.
const fingerprintQuery = `/* cacheplugin */
WITH rel AS MATERIALIZED (
	SELECT oid, relname, relnamespace, relkind, relowner, relacl, relrowsecurity, relforcerowsecurity,
		CASE relkind WHEN 'v' THEN reloptions END AS options
	FROM pg_class
	WHERE oid >= ` + firstUserOID + ` AND relpersistence <> 't' AND relkind IN ('r', 'p', 'v', 'm', 'f', 'S', 'c')
), who AS (
	SELECT refobjid AS oid FROM pg_shdepend
	WHERE dbid = (SELECT oid FROM pg_database WHERE datname = current_database())
		AND (deptype <> 'o' OR objid IN (SELECT oid FROM rel))
	UNION SELECT oid FROM pg_roles WHERE rolname = session_user
	UNION SELECT m.roleid FROM pg_auth_members m JOIN pg_roles r ON r.oid = m.member
	WHERE r.rolname = session_user
), schemas AS (
	SELECT oid, nspname, nspowner, nspacl FROM pg_namespace WHERE nspname !~ '^pg_(toast_)?temp_'
)
SELECT sum(hashtextextended(item COLLATE "C", 0))::text,
	ARRAY(SELECT (oid, xmin) FROM pg_class WHERE relpersistence = 't' ORDER BY oid)::text
FROM (
	SELECT rel::text FROM rel
	UNION ALL SELECT schemas::text FROM schemas
	UNION ALL SELECT (attrelid, attnum, attname, atttypid, atttypmod, attcollation, attgenerated, attacl)::text
		FROM pg_attribute WHERE attnum > 0 AND attrelid >= ` + firstUserOID + ` AND attrelid IN (SELECT oid FROM rel)
	UNION ALL SELECT (indrelid, indkey, indisprimary, indisunique, indisvalid, indimmediate, indpred IS NULL)::text
		FROM pg_index WHERE indrelid IN (SELECT oid FROM rel)
	UNION ALL SELECT (conrelid, contypid, confrelid, conkey, confkey, confdeltype, confupdtype, conbin)::text
		FROM pg_constraint
		WHERE (contypid <> 0 OR conrelid IN (SELECT oid FROM rel)) AND (contype = 'f' OR conbin::text` + callsUserCode + `)
	UNION ALL SELECT (adrelid, adnum, regexp_matches(adbin::text, 'funcid \d{5,}', 'g'))::text
		FROM pg_attrdef WHERE adrelid IN (SELECT oid FROM rel)
	UNION ALL SELECT (inhrelid, inhparent, xmin)::text FROM pg_inherits WHERE inhrelid IN (SELECT oid FROM rel)
	UNION ALL SELECT (oid, xmin)::text FROM pg_trigger WHERE NOT tgisinternal AND tgrelid IN (SELECT oid FROM rel)
	UNION ALL SELECT (oid, xmin)::text FROM pg_rewrite WHERE ev_class IN (SELECT oid FROM rel)
	UNION ALL SELECT (oid, xmin)::text FROM pg_policy WHERE polrelid IN (SELECT oid FROM rel)
	UNION ALL SELECT (oid, xmin)::text FROM pg_proc
		WHERE oid >= ` + firstUserOID + ` AND pronamespace IN (SELECT oid FROM schemas)
	UNION ALL SELECT (oid, xmin)::text FROM pg_type
		WHERE oid >= ` + firstUserOID + ` AND typtype IN ('d', 'e', 'r') AND typnamespace IN (SELECT oid FROM schemas)
	UNION ALL SELECT (oid, xmin)::text FROM pg_enum
	UNION ALL SELECT (oid, xmin)::text FROM pg_event_trigger
	UNION ALL SELECT (oid, xmin)::text FROM pg_operator WHERE oid >= ` + firstUserOID + `
	UNION ALL SELECT (oid, xmin)::text FROM pg_cast WHERE oid >= ` + firstUserOID + `
	UNION ALL SELECT (oid, rolsuper, rolinherit, rolbypassrls)::text FROM pg_roles WHERE oid IN (SELECT oid FROM who)
	UNION ALL SELECT (roleid, member, xmin)::text FROM pg_auth_members
		WHERE roleid IN (SELECT oid FROM who) OR member IN (SELECT oid FROM who)
) items (item)`
