package plan_test

import (
	"database/sql/driver"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/cacheplugin/cacheplugin/internal/postgres/plan"
)

func TestDependencies(t *testing.T) {
	f := newFixture(t)
	names := f.names(7, 8, "now")
	const byID, byIDs = `SELECT * FROM users WHERE id = $1`, `SELECT * FROM users WHERE id = ANY($1)`
	for _, c := range []struct {
		sql  string
		args []driver.Value
		want []string // nil if it is not cacheable
	}{
		{byID, args(7), []string{"users.id=7"}},
		{byID, args(" +007"), []string{"users.id=7"}},
		{byID, args("0x7"), []string{"users"}},
		{byID, args(7.0), []string{"users"}},
		{byID, args(struct{}{}), []string{"users"}},
		{byID, args(), []string{"users"}},
		{byIDs, args(args(7, "8")), []string{"users.id=7", "users.id=8"}},
		{byIDs, args(`{7,"8"}`), []string{"users.id=7", "users.id=8"}},
		{byIDs, args(`{{7},{8}}`), []string{"users"}},
		{byIDs, args(slices.Repeat(args(7), plan.MaxValues+1)), []string{"users"}},
		{`SELECT * FROM users WHERE id = $1 AND company_id = $2`, args(nil, 8), []string{"users.company_id=8"}},
		{`SELECT * FROM users WHERE email = $1`, args("now"), []string{"users.email=now"}},
		{`SELECT * FROM users WHERE updated_at > $1`, args("snow"), []string{"users"}},
		{`SELECT * FROM users WHERE updated_at > $1`, args("NOW"), nil},
		{`SELECT * FROM users WHERE updated_at = ANY($1)`, args(args("yesterday")), nil},
		{`SELECT * FROM users WHERE updated_at <@ $1::tstzrange`, args("[today,)"), nil},
	} {
		deps, ok := f.Plan(c.sql).Dependencies(c.args)
		var got []string
		for _, dep := range deps {
			if dep.Column == 0 {
				got = append(got, names[dep.Table])
			}
			for _, value := range dep.Values {
				got = append(got, names[value])
			}
		}
		assert.Equal(t, c.want != nil, ok, c.sql)
		assert.Equal(t, c.want, got, "%s %v", c.sql, c.args)
	}
}

func TestCanonicalAgreesWithTheServer(t *testing.T) {
	f := newFixture(t)
	types := map[string]string{"small": "int2", "token": "uuid", "mood": "mood", "padded": "bpchar"}
	texts := []string{
		"", "7", "007", " -0 ", "+7", "32767", "32768", "-32768", "-32769", "7.0", "7 7", "sad", "Sad", "sad  ", " sad", "\xff",
		"A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11", "{a0eebc999c0b4ef8bb6d6bb9bd380a11}", "a0ee-bc99-9c0b-4ef8-bb6d-6bb9-bd38-0a11",
		"a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11-", "{a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11", "a0e-ebc999c0b4ef8bb6d6bb9bd380a11",
		"urn:uuid:a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11", "g0eebc999c0b4ef8bb6d6bb9bd380a11",
	}
	keys := f.table(t, "kinds").Keys
	require.Len(t, keys, len(types))
	for _, key := range keys {
		for _, text := range texts {
			var want string
			err := f.db.QueryRowContext(t.Context(), "SELECT $1::text::"+types[key.Name]+"::text", text).Scan(&want)
			got, ok := key.Canonical(text)
			if assert.Equal(t, err == nil, ok, "%s %q", key.Name, text) && ok {
				assert.Equal(t, want, got)
			}
		}
	}
	_, fits := keys[0].Canonical(int64(-32768))
	_, overflows := keys[0].Canonical(int64(32768))
	assert.True(t, fits)
	assert.False(t, overflows)
}

func TestLookup(t *testing.T) {
	f := newFixture(t)
	for _, sql := range []string{
		`SELECT count(*) FROM users WHERE id = $1`, `SELECT users.count FROM users WHERE id = $1`,
		`SELECT DISTINCT age FROM users WHERE id = $1`, `SELECT age FROM users WHERE id = $1 GROUP BY age`,
		`SELECT * FROM users, orders WHERE users.id = $1`, `SELECT * FROM users WHERE age = $1`,
		`SELECT * FROM events_1 WHERE id = $1`, `SELECT * FROM notes WHERE id = $1`, `SELECT * FROM adults WHERE id = $1`,
	} {
		assert.Nil(t, f.Plan(sql).Lookup, sql)
	}

	first := f.Plan(`SELECT * FROM users WHERE company_id = $1 AND updated_at > $2 AND active = $3 AND "users"."id" = $4
		AND deleted_at IS NULL ORDER BY "users"."id" DESC LIMIT $5`).Lookup
	require.NotNil(t, first)
	assert.Equal(t, "id", first.Column.Name)
	assert.Equal(t, []int{3}, first.Params)
	assert.False(t, first.Rowwise)
	good := args(1, time.Now(), true, 7, 1)
	assert.True(t, first.WellFormed(good))
	assert.False(t, first.WellFormed(good[:4]))
	for i, bad := range args("x", "x", "x", "x", -1) {
		assert.False(t, first.WellFormed(slices.Replace(slices.Clone(good), i, i+1, bad)), i)
	}
	for _, rest := range []string{"AND 1/0 = 1", "AND missing IS NULL", "ORDER BY missing", "AND email = 5"} {
		assert.False(t, f.Plan(`SELECT * FROM users WHERE id = $1 `+rest).Lookup.WellFormed(args(1)), rest)
	}
}

func TestRowwiseLookup(t *testing.T) {
	f := newFixture(t)
	one := f.Plan(`SELECT id, name FROM users WHERE age > $1 AND id = $2 AND name <> $3`).Lookup
	three := f.Plan(`SELECT id, name FROM users WHERE age > $1 AND id IN ($2,$3,$4) AND name <> $5`).Lookup
	require.True(t, one.Rowwise && three.Rowwise)
	assert.Equal(t, one.Shape, three.Shape)

	sql, kept := three.Subset([]any{18, 1, 2, 3, "x"}, []int{0, 2})
	assert.Equal(t, `SELECT id, name FROM users WHERE age > $1 AND id  IN ($2,$3) AND name <> $4`, sql)
	assert.Equal(t, []any{18, 1, 3, "x"}, kept)

	for _, sql := range []string{
		`SELECT name FROM users WHERE id IN ($1,$2)`, `SELECT id, age AS id FROM users WHERE id IN ($1,$2)`,
		`SELECT * FROM users WHERE company_id IN ($1,$2)`, `SELECT * FROM users WHERE id IN ($1,$2) LIMIT 1`,
		`SELECT * FROM users WHERE id IN ($2,$1)`, `SELECT * FROM users WHERE id IN ($1,$2) ORDER BY age`,
	} {
		assert.False(t, f.Plan(sql).Lookup.Rowwise, sql)
	}
}
