package plan_test

import (
	"database/sql"
	"database/sql/driver"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/cacheplugin/cacheplugin/consistency"
)

const rows = `
	INSERT INTO companies VALUES (1, 'one', 'a'), (2, 'two', 'b'), (3, 'three', 'c');
	INSERT INTO users (id, email, company_id) VALUES (1, 'a', 1), (2, 'b', 1);
	INSERT INTO orders VALUES (1, 1, 0), (2, 2, 0);
	INSERT INTO members VALUES (1, 2);
	INSERT INTO nodes VALUES (1, NULL), (2, 1);
	INSERT INTO events VALUES (1, 1);
	INSERT INTO posts VALUES (1, 'A')`

// observe runs the rewritten text, and returns what it is seen to change.
func (f *fixture) observe(t *testing.T, tx *sql.Tx, text string) (changes consistency.Changes) {
	p := f.Plan(text)
	if !assert.NotEmpty(t, p.Returning, text) {
		return changes
	}
	result, err := tx.QueryContext(t.Context(), p.Returning)
	if !assert.NoError(t, err, p.Returning) {
		return changes
	}
	defer func() { assert.NoError(t, result.Close()) }()
	columns, _ := result.Columns()
	assert.Equal(t, p.HasReturning, len(columns) > p.Extra, text)

	observer := p.Observe()
	values, targets := make([]driver.Value, len(columns)), make([]any, len(columns))
	for i := range values {
		targets[i] = (*any)(&values[i])
	}
	for result.Next() {
		assert.NoError(t, result.Scan(targets...))
		observer.Row(values[len(values)-p.Extra:])
	}
	assert.NoError(t, result.Err(), p.Returning)
	observer.Done(&changes)
	return changes
}

// describe lists key values, each uncovered column as table.column?, and each
// table with no covered column by its name.
func (f *fixture) describe(t *testing.T, changes consistency.Changes) string {
	names := f.names(1, 2, 3, 9, "a", "b", "z", "zz", "")
	var lines []string
	for tag, covered := range changes.Tables {
		if len(covered) == 0 {
			lines = append(lines, names[tag])
			continue
		}
		for _, key := range f.table(t, names[tag]).Keys {
			at := slices.IndexFunc(covered, func(keys consistency.Keys) bool { return keys.Column == key.Tag })
			if at < 0 {
				lines = append(lines, key.Name+"?")
				continue
			}
			for _, value := range covered[at].Values {
				lines = append(lines, strings.TrimPrefix(names[value], names[tag]+"."))
			}
		}
	}
	slices.Sort(lines)
	return strings.Join(slices.Compact(lines), " ")
}

func (f *fixture) begin(t *testing.T) *sql.Tx {
	tx, err := f.db.BeginTx(t.Context(), nil)
	require.NoError(t, err)
	t.Cleanup(func() { _ = tx.Rollback() })
	return tx
}

func (f *fixture) assertObserved(t *testing.T, cases map[string]string) {
	for text, want := range cases {
		tx := f.begin(t)
		assert.Equal(t, want, f.describe(t, f.observe(t, tx, text)), text)
		require.NoError(t, tx.Rollback())
	}
}

func TestObservedWrites(t *testing.T) {
	f := newFixture(t, rows)
	f.assertObserved(t, map[string]string{
		`INSERT INTO users (id, email) VALUES (9, 'z') RETURNING id;`:                                         "email=z id=9",
		"UPDATE users SET age = 1 WHERE id = 1 -- done\n; /* x */":                                            "company_id=1 email=a id=1",
		`UPDATE public.users SET company_id = 2, email = 'z' WHERE id = 1`:                                    "company_id=1 company_id=2 email=a email=z id=1",
		`UPDATE users u SET company_id = o.id FROM orders o WHERE o.id = 2 AND u.id = 1`:                      "company_id=1 company_id=2 email=a id=1",
		`WITH o AS (TABLE orders) UPDATE orders SET user_id = NULL WHERE id = 1`:                              "id=1 user_id=1",
		`UPDATE orders SET id = 9 WHERE id = 1`:                                                               "id? user_id=1",
		`UPDATE orders SET id = id WHERE id = 1`:                                                              "id=1 user_id=1",
		`UPDATE members SET role = 'x', team_id = 2`:                                                          "team_id=2 user_id=1",
		`UPDATE posts SET title = 'ZZ'`:                                                                       "id=1 size=1 size=2 slug=a slug=zz",
		`UPDATE events SET day = 2`:                                                                           "day? id=1",
		`INSERT INTO events_1 VALUES (9, 9)`:                                                                  "day=9 id=9",
		`INSERT INTO "Odd ""Name" VALUES (1, 'a')`:                                                            "I d=1 select=a",
		`DELETE FROM users WHERE id = 1`:                                                                      "audit company_id=1 email=a id=1 items orders",
		`DELETE FROM users WHERE id = 9`:                                                                      "",
		`DELETE FROM items`:                                                                                   "audit",
		`DELETE FROM nodes WHERE id = 1`:                                                                      "nodes",
		`INSERT INTO users (id, email) VALUES (9, E'a' || chr(31))`:                                           "users",
		`INSERT INTO orders VALUES (1, 2) ON CONFLICT DO NOTHING`:                                             "",
		`INSERT INTO orders VALUES (1, 2), (9, 2) ON CONFLICT (id) DO UPDATE SET user_id = excluded.user_id`:  "id=1 id=9 user_id=1 user_id=2",
		`INSERT INTO users AS u (id, email) VALUES (9, 'a') ON CONFLICT (email) DO UPDATE SET company_id = 3`: "company_id=1 company_id=3 email=a id=1",
	})
}

func TestWritesThatAreNotRewritten(t *testing.T) {
	f := newFixture(t, `GRANT INSERT ON audit TO public`, `GRANT UPDATE (total), SELECT (id) ON orders TO public`)
	for _, text := range []string{
		`INSERT INTO audit DEFAULT VALUES`, `UPDATE orders SET total = 1`, `DELETE FROM secrets`, `INSERT INTO ruled VALUES (1)`,
		`DELETE FROM adults`, `DELETE FROM heap`, `DELETE FROM remote`, `DELETE FROM cars`, `DELETE FROM nodes; DELETE FROM nodes`,
		`WITH d AS (DELETE FROM nodes RETURNING id) TABLE d`, `EXPLAIN ANALYZE DELETE FROM nodes`, `TRUNCATE nodes`,
		`UPDATE a.notes SET owner = 1 FROM b.notes`,
	} {
		assert.Empty(t, f.Plan(text).Returning, text)
	}
}

func TestWriteToANameInSeveralSchemas(t *testing.T) {
	f := newFixture(t)
	for _, schema := range []string{"a", "b"} {
		tx := f.begin(t)
		_, err := tx.ExecContext(t.Context(), "SET LOCAL search_path = "+schema)
		require.NoError(t, err)
		assert.Equal(t, "id=1 owner?", f.describe(t, f.observe(t, tx, `INSERT INTO notes VALUES (1)`)))
	}
}

func TestRewriteOutlivesItsColumns(t *testing.T) {
	f := newFixture(t, rows)
	f.exec(t, `ALTER TABLE users DROP email CASCADE`, `ALTER TABLE orders RENAME id TO renamed`)
	f.assertObserved(t, map[string]string{
		`INSERT INTO users (id) VALUES (9)`:                                                "users",
		`UPDATE users SET company_id = 2`:                                                  "users",
		`UPDATE orders SET user_id = 2`:                                                    "orders",
		`UPDATE orders SET user_id = 2 FROM companies WHERE companies.id = 1`:              "orders",
		`INSERT INTO orders VALUES (1, 2) ON CONFLICT (renamed) DO UPDATE SET user_id = 2`: "orders",
	})
}

// The statement's snapshot says that the old value was 1, but it replaces a 2.
func TestOldValuesAreNotTrustedAfterAConcurrentUpdate(t *testing.T) {
	for _, text := range []string{
		`UPDATE users SET company_id = 3 WHERE id = 1`,
		`INSERT INTO users (id) VALUES (1) ON CONFLICT (id) DO UPDATE SET company_id = 3`,
	} {
		f := newFixture(t, rows)
		first, second := f.begin(t), f.begin(t)
		_, err := first.ExecContext(t.Context(), `UPDATE users SET company_id = 2 WHERE id = 1`)
		require.NoError(t, err)

		done := make(chan consistency.Changes)
		go func() { done <- f.observe(t, second, text) }()
		require.Eventually(t, func() (waiting bool) {
			const query = `SELECT count(*) > 0 FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'`
			return f.db.QueryRowContext(t.Context(), query).Scan(&waiting) == nil && waiting
		}, time.Minute, time.Millisecond)
		require.NoError(t, first.Commit())
		assert.Equal(t, "company_id? email=a id=1", f.describe(t, <-done), text)
	}
}

func TestBulkWriteKeepsItsNarrowColumns(t *testing.T) {
	f := newFixture(t, rows)
	f.assertObserved(t, map[string]string{`INSERT INTO orders SELECT n, 2 FROM generate_series(10, 25000) n`: "id? user_id=2"})
}

func TestRewriteReadsOnlyKeyColumns(t *testing.T) {
	f := newFixture(t)
	var explained string
	text := f.Plan(`UPDATE users SET company_id = 2 WHERE id = 1`).Returning
	require.NoError(t, f.db.QueryRowContext(t.Context(), "EXPLAIN (VERBOSE, FORMAT YAML) "+text).Scan(&explained))
	assert.Contains(t, explained, "users.email")
	assert.NotContains(t, explained, "users.name")
	assert.NotContains(t, explained, "users.*")
	assert.NotContains(t, explained, "Seq Scan")
}
