package plan_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/cacheplugin/cacheplugin/consistency"
	"github.com/cacheplugin/cacheplugin/internal/postgres/plan"
	"github.com/cacheplugin/cacheplugin/internal/sqlscan"
)

// cachedReads gives the tags of each text.
var cachedReads = map[string]string{
	// As GORM writes them.
	`SELECT * FROM "users" WHERE "users"."id" = $1 AND "users"."deleted_at" IS NULL ORDER BY "users"."id" LIMIT $2`:                                                     "users.id=$1",
	`SELECT * FROM "orders" WHERE "orders"."user_id" IN ($1,$2)`:                                                                                                        "orders.user_id=$1 orders.user_id=$2",
	`SELECT count(*) FROM "users" WHERE (company_id = $1 AND age > $2) AND "users"."deleted_at" IS NULL`:                                                                "users.company_id=$1",
	`SELECT "users"."id","Company"."id" AS "Company__id" FROM "users" LEFT JOIN "companies" "Company" ON "users"."company_id" = "Company"."id" WHERE "users"."id" = $1`: "users.id=$1 companies:any",
	`SELECT * FROM "members" WHERE ("members"."user_id","members"."team_id") IN (($1,$2))`:                                                                              "members:any",
	`SELECT * FROM "orders" WHERE "orders"."user_id" IN (NULL)`:                                                                                                         "orders:any",

	// Spelling.
	"select/**/*from PUBLIC . Users U--x\nwhere((U.ID=-7));":                                                           "users.id=-7",
	`SELECT * FROM users WHERE $1 = id`:                                                                                "users.id=$1",
	`SELECT * FROM users WHERE id = ANY($1::bigint[])`:                                                                 "users.id=ANY($1)",
	"SELECT * FROM users WHERE email = 'a''b'\n'c'":                                                                    "users.email=a'bc",
	`SELECT * FROM "Odd ""Name" WHERE "select" = $x$;$x$`:                                                              `Odd "Name.select=;`,
	`SELECT columns, 1 AS from, 2 AS orders FROM domains`:                                                              "domains:any",
	`SELECT extract(year FROM updated_at), name IS DISTINCT FROM email, 'FROM orders' FROM users /* /* */ , orders */`: "users:any",

	// Which conditions bound the rows.
	`SELECT * FROM users WHERE company_id = $1 AND email = $2`:                            "users.email=$2",
	`SELECT age, count(*) FROM users WHERE company_id = $1 GROUP BY age ORDER BY 2`:       "users.company_id=$1",
	`SELECT * FROM users WHERE (age = 1 OR age = 2) AND id = $1`:                          "users.id=$1",
	`SELECT * FROM users WHERE age BETWEEN 1 AND 2 AND id = $1`:                           "users.id=$1",
	`SELECT * FROM users u JOIN orders o ON o.user_id = u.id WHERE u.id = 1 AND o.id = 2`: "users.id=1 orders.id=2",
	`SELECT * FROM users WHERE age = 1 OR age = 2 AND id = $1`:                            "users:any",
	`SELECT * FROM users WHERE NOT (id = $1)`:                                             "users:any",
	`SELECT * FROM users WHERE id = $1 + 1`:                                               "users:any",
	`SELECT * FROM users WHERE id = $1 IS NOT TRUE`:                                       "users:any",
	`SELECT * FROM users WHERE id = 1.0`:                                                  "users:any",
	`SELECT * FROM users WHERE id = $1::float4`:                                           "users:any",
	`SELECT * FROM users WHERE $1::citext = 'a' AND email = $1`:                           "users:any",
	`SELECT * FROM users WHERE email = $1 COLLATE caseless`:                               "users:any",
	`SELECT * FROM users WHERE active BETWEEN false AND id IN (1)`:                        "users:any",
	`SELECT * FROM users WHERE CASE WHEN active AND id = 1 AND active THEN true END`:      "users:any",
	`SELECT * FROM users WHERE (SELECT true FROM orders WHERE total > 0 AND id = 1)`:      "users:any orders:any",
	`SELECT * FROM users WHERE id = 1 AND age > (SELECT avg(age) FROM users)`:             "users:any",
	`SELECT * FROM users a, users b WHERE a.id = 1`:                                       "users:any",
	`SELECT * FROM users u(email, id) WHERE id = '1'`:                                     "users:any",
	`SELECT * FROM users FULL JOIN orders USING (id) WHERE id = 1`:                        "users:any orders:any",
	`SELECT * FROM users LEFT JOIN orders ON orders.id = 1`:                               "users:any orders:any",
	`SELECT id FROM users UNION SELECT id FROM orders WHERE id = 1`:                       "users:any orders:any",
	`WITH users AS (SELECT total AS id FROM orders) SELECT * FROM users WHERE id = 1`:     "orders:any users:any",
	`WITH RECURSIVE t(n) AS (TABLE boats) SELECT * FROM t, (VALUES (1), (2)) v(x)`:        "boats:any",
	`SELECT * FROM kinds WHERE folded = $1 AND loose = $2 AND amount = $3`:                "kinds:any",

	`SELECT * FROM users WHERE id = 1 AND COLLATION FOR (name) = '' OR true`: "users:any",
	`SELECT 1 AS delete FROM users update, orders set`:                       "users:any orders:any",

	// Casts to a time of what cannot be the text 'now'.
	`SELECT u.updated_at::date, CAST(updated_at AS time), $1::date, '2020-01-01'::timestamp::date, lower(name) AS date FROM users u`:                                "users:any",
	`SELECT date_trunc('day', updated_at)::date, max(updated_at)::date, date(updated_at + interval '1h') FROM users GROUP BY (updated_at AT TIME ZONE 'UTC')::date`: "users:any",

	// Through the catalog.
	`SELECT * FROM events_1 WHERE id = $1`:     "events.id=$1",
	`SELECT * FROM boats WHERE id = $1`:        "boats:any",
	`SELECT * FROM a.notes WHERE owner = $1`:   "notes.owner=$1",
	`SELECT * FROM spenders WHERE id = 1`:      "adults:any users:any orders:any spenders:any",
	`SELECT * FROM totals WHERE user_id = $1`:  "totals.user_id=$1",
	`SELECT triple(age), spent(id) FROM users`: "users:any orders:any",
	`SELECT lower(name), replace(name, 'a', 'b'), concat(age), date(updated_at), max(age) FILTER (WHERE active) OVER (), similarity(name, 'a'), price::numeric(4,1) FROM users`: "users:any",
}

func TestCachedReads(t *testing.T) {
	f := newFixture(t)
	for sql, tags := range cachedReads {
		p := f.Plan(sql)
		assert.Empty(t, p.Bypass, "%s: %s", sql, p.Detail)
		assert.ElementsMatch(t, strings.Fields(tags), strings.Fields(strings.Join(p.Describe(), " ")), sql)
		assert.False(t, p.NeedsScope || p.UnknownName || p.ChangesSession || p.Write != plan.None, sql)
	}
	for sql, tags := range map[string][]string{
		`SELECT * FROM notes WHERE id = $1`:    {"notes.id=$1"},
		`SELECT * FROM notes WHERE owner = $1`: {"notes:any"},
		`SELECT * FROM hidden`:                 {"hidden:any"},
		`SELECT * FROM secrets WHERE id = $1`:  {"secrets.id=$1", "members:any"},
	} {
		p := f.Plan(sql)
		assert.Empty(t, p.Bypass, "%s: %s", sql, p.Detail)
		assert.True(t, p.NeedsScope, sql)
		assert.Equal(t, tags, p.Describe(), sql)
	}
}

var bypassedReads = map[plan.Reason][]string{
	plan.LockingRead: {`SELECT * FROM users FOR UPDATE OF users`, `SELECT * FROM (SELECT * FROM users FOR KEY SHARE) u`, `TABLE locked`},
	plan.FunctionCall: {
		`SELECT * FROM users ORDER BY RANDOM()`, `SELECT pg_catalog."now"() FROM users`, `SELECT nextval('users_id_seq')`,
		`SELECT pg_try_advisory_lock(1)`, `SELECT double(age) FROM users`, `SELECT uuid_generate_v4() FROM users`,
		`SELECT current_setting('a.b') FROM users`, `SELECT age(updated_at) FROM users`, `TABLE recent`,
		`SELECT DISTINCT ON (id) random() FROM users`, `SELECT (age).pg_sleep FROM users`, `SELECT * FROM users WHERE name % $1`,
	},
	plan.UnstableValue: {
		`SELECT * FROM users WHERE updated_at > CURRENT_DATE`, `SELECT user FROM users`, `SELECT xmax FROM users`,
		`SELECT * FROM users WHERE updated_at > ' Today 10:00'`, `SELECT * FROM users WHERE updated_at > E'n\x6fw'`,
		`SELECT * FROM users TABLESAMPLE system (1)`, `SELECT name::date FROM users`,
		`SELECT ('n' || 'ow')::date FROM users`, `SELECT CAST(lower(name) AS timestamptz) FROM users`, `SELECT date(name) FROM users`,
		`SELECT (to_jsonb(users) ->> 'name')::date FROM users`, `SELECT name::varchar(3)::time FROM users`, `SELECT tags[1]::date FROM users`,
		`SELECT x::date FROM (SELECT name AS x FROM users) u`, `SELECT coalesce($1, name)::date FROM users`, `SELECT name::tstzrange FROM users`,
		`SELECT updated_at::date FROM (SELECT name updated_at FROM users) u`, `SELECT u.updated_at::date FROM users u (id, updated_at)`,
		`WITH u (updated_at) AS (SELECT name FROM users) SELECT updated_at::date FROM u`,
		`SELECT x.updated_at::date FROM users, lower(name) x (updated_at)`,
		`SELECT CASE WHEN age + 1 > 0 THEN name END::date FROM users`, `SELECT max(name) OVER (ORDER BY age + 1)::date FROM users`,
		`TABLE todays`, `TABLE nows`, `TABLE mine`, `TABLE sampled`,
	},
	plan.SystemTable:    {`TABLE pg_class`, `TABLE information_schema.domains`, `TABLE sessions`, `SELECT $1::regclass FROM users`},
	plan.TemporaryTable: {`TABLE scratch`, `TABLE pg_temp.scratch`},
	plan.ForeignTable:   {`TABLE remote`},
	plan.Sequence:       {`TABLE users_id_seq`},
	plan.Uncached:       {`TABLE epoch`},
	plan.NoTable:        {`SELECT 1`, `SELECT * FROM generate_series(1, 3)`},
	plan.Unknown:        {`SELECT * FROM users, missing`},
	plan.Writes:         {`UPDATE epoch SET id = 1`},
	plan.NotAQuery: {
		``, `TABLE users; TABLE orders`, `SHOW timezone`, `SET LOCAL search_path = a`, `SAVEPOINT s`, `RELEASE s`,
		`ROLLBACK TO SAVEPOINT s`, `LOCK users`, `VACUUM users`, `ANALYZE`, `NOTIFY x`, `COMMENT ON TABLE users IS 'x'`,
		`CREATE DATABASE x`, `EXPLAIN DELETE FROM users`, `COPY users TO STDOUT`, `PREPARE p AS DELETE FROM users`,
		`ALTER TABLE "users" ALTER COLUMN "age" SET DEFAULT 3`, `ALTER TABLE users ALTER age DROP NOT NULL, ALTER name DROP DEFAULT`,
		`ALTER TABLE "kinds" ALTER COLUMN "token" SET DEFAULT uuid_generate_v4()`,
		`ALTER TABLE "users" ALTER COLUMN "name" TYPE varchar(50) USING "name"::varchar(50)`,
		`ALTER TABLE "users" ALTER COLUMN "price" TYPE decimal(10, 2) USING "price"::decimal(10, 2)`,
		`ALTER TABLE users ALTER deleted_at TYPE timestamptz, ALTER tags SET DATA TYPE text[] USING tags`,
	},
}

func TestBypassesThatWriteNothing(t *testing.T) {
	f := newFixture(t, `CREATE TEMP TABLE scratch (id int)`)
	for reason, texts := range bypassedReads {
		for _, sql := range texts {
			p := f.Plan(sql)
			assert.Equal(t, reason, p.Bypass, sql)
			assert.NotEmpty(t, p.Detail, sql)
			assert.Equal(t, plan.None, p.Write, sql)
			assert.Equal(t, reason == plan.Unknown, p.UnknownName, sql)
			assert.False(t, p.ChangesSession || p.EndsTransaction, sql)
		}
	}
}

// writes gives the tables that each text may write when it is not observed.
var writes = map[plan.Mode]map[string]string{
	plan.InTransaction: {
		`/* x */ INSERT INTO "users" ("name") VALUES ($1) RETURNING "id"`: "users",
		`UPDATE ONLY users u SET name = 'DELETE FROM orders' FROM orders`: "users",
		`DELETE FROM users`:                                                  "audit items orders users",
		`DELETE FROM companies USING users`:                                  "companies users",
		`UPDATE companies SET name = code`:                                   "companies",
		`UPDATE companies SET (name, code) = (1, 2)`:                         "companies offices",
		`UPDATE companies SET name = name IS DISTINCT FROM code, code = 'x'`: "companies offices",
		`INSERT INTO companies SELECT * FROM companies ON CONFLICT (id) DO UPDATE SET name = 1, code = 2`:                                        "companies offices",
		`WITH gone AS (DELETE FROM items RETURNING id) SELECT * FROM gone`:                                                                       "audit items",
		`MERGE INTO heap h USING users u ON true WHEN MATCHED THEN UPDATE SET what = 1, what = 2 WHEN NOT MATCHED THEN INSERT (what) VALUES (1)`: "heap",
		`TRUNCATE heap, ONLY audit`:                                  "audit heap",
		`TRUNCATE TABLE orders CASCADE`:                              "items orders",
		`COPY heap (what) FROM STDIN`:                                "heap",
		`COPY (DELETE FROM heap RETURNING *) TO STDOUT`:              "heap",
		`EXPLAIN (ANALYZE, BUFFERS) DELETE FROM heap`:                "heap",
		`REFRESH MATERIALIZED VIEW CONCURRENTLY totals`:              "totals",
		`SELECT 1; DELETE FROM heap; DELETE FROM audit`:              "audit heap",
		`UPDATE adults SET age = 1`:                                  "adults users",
		`DELETE FROM events_2`:                                       "events",
		`DELETE FROM cars`:                                           "boats cars",
		`INSERT INTO ruled VALUES (1)`:                               "heap ruled",
		`INSERT INTO tickets DEFAULT VALUES`:                         "audit tickets",
		`SELECT note('x')`:                                           "audit",
		`SELECT sly()`:                                               "audit",
		`SELECT u.visit FROM users u`:                                "audit",
		`SELECT 1 <+> 2`:                                             "audit",
		`SELECT noisy_sum(age) FROM users`:                           "audit",
		`SELECT 1::noted`:                                            "audit",
		`TABLE noisy`:                                                "audit",
		`SELECT declared('x')`:                                       "heap",
		`SELECT wipe('heap')`:                                        "everything",
		`SELECT missing()`:                                           "everything",
		`DELETE FROM missing`:                                        "everything",
		`EXECUTE p(1)`:                                               "everything",
		`SELECT run('x')`:                                            "schema",
		`SELECT * INTO copied FROM users`:                            "schema",
		`SELECT 'open`:                                               "schema",
		`FROBNICATE`:                                                 "schema",
		`GRANT SELECT ON users TO public`:                            "schema",
		`UPDATE pg_class SET relname = relname`:                      "schema",
		`CREATE INDEX ON heap (what); DELETE FROM heap`:              "schema",
		`ALTER TABLE users ALTER name TYPE varchar(40)`:              "schema",
		`ALTER TABLE users ALTER age TYPE int USING age + 1`:         "schema",
		`ALTER TABLE kinds ALTER loose TYPE text`:                    "schema",
		`ALTER TABLE users ALTER age SET DEFAULT note('x')`:          "schema",
		`ALTER TABLE users ALTER age DROP DEFAULT, DROP name`:        "schema",
		`CREATE FUNCTION f() RETURNS int BEGIN ATOMIC SELECT 1; END`: "schema",
	},
	plan.Guarded: {
		`DO $$ DECLARE n int; BEGIN FOR n IN SELECT 1 LOOP DELETE FROM heap; END LOOP; END $$`: "heap",
		`CALL purge()`:                         "audit",
		`DO $$ BEGIN DELETE FROM heap; END $$`: "heap",
		`DO $$ BEGIN DROP TABLE heap; END $$`:  "schema",
		`DO LANGUAGE plperl 'x'`:               "schema",
		`BEGIN`:                                "",
		`COMMIT`:                               "",
		`BEGIN; DELETE FROM heap; COMMIT`:      "heap",
		`COMMIT PREPARED 'x'`:                  "schema",
		`ALTER TABLE events DETACH PARTITION events_1 CONCURRENTLY`: "schema",
	},
	plan.Announced: {`CREATE UNIQUE INDEX CONCURRENTLY ON heap (what)`: "schema", `DROP INDEX x`: "schema"},
}

func TestWrites(t *testing.T) {
	f := newFixture(t)
	var schemaChange consistency.Changes
	schemaChange.AddSchema()
	for mode, texts := range writes {
		for sql, want := range texts {
			p := f.Plan(sql)
			var changes consistency.Changes
			p.Unobserved(&changes)
			var tables []string
			for tag := range changes.Tables {
				tables = append(tables, f.names()[tag])
			}
			slices.Sort(tables)
			if changes.Covers(&schemaChange) {
				tables = []string{"schema"}
			} else if changes.Everything() {
				tables = []string{"everything"}
			}
			assert.Equal(t, want, strings.Join(tables, " "), sql)
			assert.Equal(t, mode, p.Write, sql)
			assert.NotEmpty(t, p.Bypass, sql)
			assert.Equal(t, strings.Contains(sql, "missing"), p.UnknownName, sql)
			assert.Equal(t, strings.HasSuffix(sql, "COMMIT"), p.EndsTransaction, sql)
		}
	}
}

func TestCodeThatRunsUnnamed(t *testing.T) {
	f := newFixture(t, `
		CREATE FUNCTION weight(mood) RETURNS int STABLE LANGUAGE sql AS 'SELECT count(*)::int FROM heap';
		CREATE CAST (mood AS int) WITH FUNCTION weight AS IMPLICIT;
		CREATE FUNCTION ddl() RETURNS event_trigger LANGUAGE plpgsql AS $$ BEGIN INSERT INTO audit DEFAULT VALUES; END $$;
		CREATE EVENT TRIGGER ddl ON ddl_command_end EXECUTE FUNCTION ddl()`)
	assert.Equal(t, plan.FunctionCall, f.Plan(`SELECT abs(mood) FROM kinds`).Bypass)
	for _, sql := range []string{`COMMENT ON TABLE users IS ''`, `ALTER TABLE users ALTER age DROP DEFAULT`} {
		assert.Equal(t, []string{"audit:any", "audit:unknown"}, f.Plan(sql).Describe(), sql)
	}
}

func TestChangesSession(t *testing.T) {
	f := newFixture(t)
	for sql, want := range map[string]bool{
		`SET search_path TO a`: true, `set session "TimeZone" = 'UTC'`: true, `SET TIME ZONE 'UTC'`: true,
		`SET ROLE x`: true, `SET SESSION AUTHORIZATION x`: true, `SET SCHEMA 'a'`: true, `SELECT enter('a')`: true,
		`SELECT set_config('DateStyle', $1, false)`: true, `SELECT set_config($1, $2, $3)`: true,
		`DO $$ BEGIN SET ROLE x; END $$`: true,

		`SET LOCAL ROLE x`: false, `SET statement_timeout = 1`: false, `SET TRANSACTION READ ONLY`: false,
		`SELECT set_config($1, $2, true)`: false, `SELECT set_config('app.user', $1, false)`: false,
		`UPDATE members SET role = 'x'`: false,
	} {
		assert.Equal(t, want, f.Plan(sql).ChangesSession, sql)
	}
}

func TestTextsPastTheLimitsAssumeTheWorst(t *testing.T) {
	f := newFixture(t)
	nested := func(depth int) string {
		return "SELECT " + strings.Repeat("(", depth) + "id" + strings.Repeat(")", depth) + " FROM users"
	}
	assert.Empty(t, f.Plan(nested(sqlscan.MaxNesting)).Bypass)
	for _, sql := range []string{
		nested(sqlscan.MaxNesting + 1), "TABLE users" + strings.Repeat(" ", sqlscan.MaxLength),
		"SELECT " + strings.Repeat("+", sqlscan.MaxTokens), strings.Repeat("SHOW x;", sqlscan.MaxStatements+1),
	} {
		p := f.Plan(sql)
		var changes consistency.Changes
		p.Unobserved(&changes)
		assert.Equal(t, plan.TooLong, p.Bypass)
		assert.Equal(t, plan.Guarded, p.Write)
		assert.True(t, changes.Everything())
	}
}

func FuzzPlan(f *testing.F) {
	catalog := newFixture(f)
	for sql := range cachedReads {
		f.Add(sql)
	}
	for _, texts := range writes {
		for sql := range texts {
			f.Add(sql)
		}
	}
	for _, texts := range bypassedReads {
		for _, sql := range texts {
			f.Add(sql)
		}
	}
	f.Fuzz(func(t *testing.T, sql string) {
		p := catalog.Plan(sql)
		var changes consistency.Changes
		p.Unobserved(&changes)
		deps, cacheable := p.Dependencies(args(1, "a", nil))
		p.Describe()
		if cacheable {
			assert.NotEmpty(t, deps)
			assert.True(t, p.Write == plan.None && changes.Empty())
		}
		if p.Returning != "" {
			_, err := sqlscan.Parse(p.Returning)
			assert.NoError(t, err)
		}
		if p.Lookup != nil {
			p.Lookup.WellFormed(args(1))
		}
		// A comment changes nothing.
		commented := catalog.Plan("/* DELETE FROM users */" + sql)
		assert.Equal(t, p.Write, commented.Write)
		assert.Equal(t, p.Bypass == "", commented.Bypass == "")
	})
}
