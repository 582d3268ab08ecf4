package plan_test

import (
	"database/sql"
	"database/sql/driver"
	_ "embed"
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/cacheplugin/cacheplugin/consistency"
	"github.com/cacheplugin/cacheplugin/internal/postgres/plan"
	"github.com/cacheplugin/cacheplugin/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

//go:embed testdata/schema.sql
var schema string

var options = plan.Options{
	SearchPath: []string{"public"},
	Uncached:   []string{"public.epoch"},
	Functions: map[string]plan.Function{
		"TRIPLE":       {Pure: true},
		"public.spent": {Reads: []string{"orders"}},
		"declared":     {Writes: []string{"heap"}},
	},
}

// A fixture is a database with the test schema, and its catalog.
type fixture struct {
	*plan.Catalog
	db  *sql.DB
	dsn string
}

func newFixture(t testing.TB, setup ...string) *fixture {
	f := &fixture{dsn: testenv.Database(t)}
	f.db, _ = testenv.Open(t, f.dsn)
	f.exec(t, schema)
	f.exec(t, setup...)
	f.reload(t)
	return f
}

func (f *fixture) exec(t testing.TB, statements ...string) {
	t.Helper()
	for _, statement := range statements {
		_, err := f.db.ExecContext(t.Context(), statement)
		require.NoError(t, err, statement)
	}
}

func (f *fixture) reload(t testing.TB) {
	var err error
	f.Catalog, err = plan.Load(t.Context(), f.db, options)
	require.NoError(t, err)
}

func (f *fixture) table(t testing.TB, name string) *plan.Table {
	table, ok := f.Table(name)
	require.True(t, ok, name)
	return table
}

// names turns tags back into text, trying each of values in each key column.
func (f *fixture) names(values ...any) map[consistency.Tag]string {
	names := map[consistency.Tag]string{}
	for _, table := range f.Tables() {
		names[table.Tag] = table.Name
		for _, key := range table.Keys {
			names[key.Tag] = table.Name + "." + key.Name
			for _, value := range values {
				names[key.Tag.Sub(fmt.Sprint(value))] = fmt.Sprintf("%s.%s=%v", table.Name, key.Name, value)
			}
		}
	}
	return names
}

func args(values ...driver.Value) []driver.Value {
	for i, value := range values {
		if n, ok := value.(int); ok {
			values[i] = int64(n)
		}
	}
	return values
}
