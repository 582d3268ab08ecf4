package plan_test

import (
	"net/url"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/cacheplugin/cacheplugin/internal/postgres/plan"
	"github.com/cacheplugin/cacheplugin/internal/testenv"
)

func TestTableNames(t *testing.T) {
	f := newFixture(t)
	for name, want := range map[string]string{
		`users`: `"public"."users"`, `USERS`: `"public"."users"`, `"public" . Users`: `"public"."users"`,
		`Odd "Name`: `"public"."Odd ""Name"`, `odd "name`: `"public"."Odd ""Name"`, `b.notes`: `"b"."notes"`,
		`events_1`: `"public"."events"`, `domains`: `"public"."domains"`,
	} {
		assert.Equal(t, want, f.table(t, name).SQL)
	}
	_, found := f.Table("a.users")
	assert.False(t, found)
	assert.True(t, f.table(t, "a.notes").Ambiguous)
	assert.False(t, f.table(t, "domains").Ambiguous)
}

func TestFingerprint(t *testing.T) {
	f := newFixture(t, rows)
	last := f.Fingerprint
	changedBy := func(statement string) bool {
		f.exec(t, statement)
		before := last
		var err error
		last, err = plan.Fingerprint(t.Context(), f.db)
		require.NoError(t, err)
		return last != before
	}
	for _, statement := range []string{
		`UPDATE users SET age = 1`, `VACUUM FULL ANALYZE users`, `TRUNCATE audit`, `REFRESH MATERIALIZED VIEW totals`,
		`CREATE TEMP TABLE scratch (id serial PRIMARY KEY)`, `COMMENT ON TABLE users IS 'x'`,
		`ALTER TABLE users ALTER age SET DEFAULT 1, ALTER age SET NOT NULL`,
		`ALTER TABLE kinds ALTER token SET DEFAULT uuid_generate_v4()`,
		`ALTER TABLE companies ALTER code TYPE text USING code::text`,
	} {
		assert.False(t, changedBy(statement), statement)
	}
	for _, statement := range []string{
		`CREATE TABLE added (id int)`, `ALTER TABLE added RENAME TO renamed`, `ALTER TABLE renamed SET SCHEMA a`,
		`ALTER TABLE heap ADD n int`, `ALTER TABLE heap RENAME n TO m`, `ALTER TABLE heap ALTER m TYPE bigint`,
		`CREATE INDEX ON heap (m)`, `ALTER TABLE heap ADD FOREIGN KEY (m) REFERENCES users`, `ALTER TABLE heap DROP m`,
		`ALTER TABLE heap ALTER what SET DEFAULT note('x')`, `GRANT SELECT ON heap TO public`, `GRANT UPDATE (what) ON heap TO public`,
		`GRANT USAGE ON SCHEMA a TO public`, `ALTER TABLE heap ENABLE ROW LEVEL SECURITY`, `ALTER POLICY own ON secrets USING (true)`,
		`CREATE OR REPLACE VIEW sessions AS SELECT 1 AS pid`, `DROP TRIGGER stamp ON users`, `DROP RULE copy ON ruled`,
		`CREATE OR REPLACE FUNCTION triple(int) RETURNS int LANGUAGE sql AS 'SELECT 3'`,
		`ALTER TYPE mood RENAME VALUE 'sad' TO 'blue'`, `ALTER TABLE events DETACH PARTITION events_2`,
	} {
		assert.True(t, changedBy(statement), statement)
	}
}

func TestLoadNeedsNoPrivilegeAndNoTableLock(t *testing.T) {
	f := newFixture(t)
	_, err := f.begin(t).ExecContext(t.Context(), `LOCK users, adults, secrets, tickets, ruled, events`)
	require.NoError(t, err)

	dsn, err := url.Parse(f.dsn)
	require.NoError(t, err)
	dsn.RawQuery += "&role=pg_signal_backend&default_query_exec_mode=simple_protocol"
	db, statements := testenv.Open(t, dsn.String())
	catalog, err := plan.Load(t.Context(), db, options)
	require.NoError(t, err)
	assert.Equal(t, f.Fingerprint, catalog.Fingerprint)
	assert.Equal(t, f.Plan(`TABLE spenders`).Describe(), catalog.Plan(`TABLE spenders`).Describe())
	assert.Zero(t, statements.Count(), "every statement is marked as housekeeping")
}
