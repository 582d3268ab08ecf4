package integration_test

import (
	"context"
	"net/url"
	"path"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/stdlib"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/cacheplugin/cacheplugin/internal/testenv"
)

func databaseName(t *testing.T, dsn string) string {
	parsed, err := url.Parse(dsn)
	require.NoError(t, err)
	return path.Base(parsed.Path)
}

func TestTwoDatabasesOnOneRedis(t *testing.T) {
	t.Parallel()
	first, second := newShop(t), newShop(t)
	second.exec("UPDATE users SET name = 'other'")
	a := first.start()
	warm(a, byID[User](1))
	require.Equal(t, "other", warm(second.start(), byID[User](1)).Name)

	require.NoError(t, a.cache.Close(t.Context()))
	name := databaseName(t, first.dsn)
	second.exec("DROP DATABASE "+name+" WITH (FORCE)", "CREATE DATABASE "+name)
	reborn := worldOn(t, first.dsn, first.redisAddr)
	a = reborn.start()
	require.NoError(t, a.AutoMigrate(&Company{}, &User{}))
	require.Zero(t, warm(a, byID[User](1)).ID)
}

type tenantKey struct{}

func tenantOf(ctx context.Context) string {
	tenant, _ := ctx.Value(tenantKey{}).(string)
	return tenant
}

// onCheckout runs a statement, unless it is empty, whenever the pool hands out a connection.
func onCheckout(statement func(context.Context) string) func(*setup) {
	hook := func(ctx context.Context, conn *pgx.Conn) (err error) {
		if text := statement(ctx); text != "" {
			_, err = conn.Exec(ctx, testenv.Housekeeping+text)
		}
		return err
	}
	return func(s *setup) {
		s.poolOptions = []stdlib.OptionOpenDB{stdlib.OptionAfterConnect(hook), stdlib.OptionResetSession(hook)}
	}
}

// forTenant runs the statement with the tenant in the place of ?, and resets the session if there is none.
func forTenant(statement string) func(*setup) {
	return onCheckout(func(ctx context.Context) string {
		if tenantOf(ctx) == "" {
			return "RESET ALL; RESET ROLE"
		}
		return strings.ReplaceAll(statement, "?", tenantOf(ctx))
	})
}

func scoped(s *setup) { s.Scope = tenantOf }

// greetingsOf reads three times, and returns the answer with the number of statements.
func greetingsOf(in *instance, tenant string) (got answer[[]string], statements int) {
	db := in.DB
	if tenant != "" {
		db = db.WithContext(context.WithValue(context.Background(), tenantKey{}, tenant))
	}
	names := func(db *gorm.DB, names *[]string) *gorm.DB { return db.Table("greetings").Pluck("name", names) }
	statements = in.statements(func() {
		got = ask(db, names)
		require.Equal(in.world.t, got, ask(db, names))
		require.Equal(in.world.t, got, ask(db, names))
	})
	return got, statements
}

func requireIsolated(t *testing.T, w *world, hook func(*setup), write string) {
	t.Helper()
	unscoped, withScope := w.start(hook), w.start(hook, scoped)
	for _, tenant := range []string{"north", "south"} {
		got, statements := greetingsOf(unscoped, tenant)
		require.Equal(t, []string{tenant}, got.Value)
		require.Equal(t, 3, statements)
		got, statements = greetingsOf(withScope, tenant)
		require.Equal(t, []string{tenant}, got.Value)
		require.Equal(t, 1, statements)
	}
	require.NoError(t, unscoped.WithContext(context.WithValue(t.Context(), tenantKey{}, "south")).Exec(write).Error)
	got, _ := greetingsOf(withScope, "south")
	require.Empty(t, got.Value)
}

func TestSchemaPerTenant(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.exec(`CREATE SCHEMA north; CREATE TABLE north.greetings AS SELECT 'north' AS name;
		CREATE SCHEMA south; CREATE TABLE south.greetings AS SELECT 'south' AS name`)
	requireIsolated(t, w, forTenant("SET search_path = ?"), "DELETE FROM greetings")

	for _, tenant := range []string{"north", "south"} {
		got, _ := greetingsOf(w.start(func(s *setup) { s.dsn += "&search_path=" + tenant }), "")
		require.Equal(t, ask(w.plain, func(db *gorm.DB, n *[]string) *gorm.DB { return db.Table(tenant+".greetings").Pluck("name", n) }), got)
	}
}

// newRole makes a role, which is the server's and so is named after the database.
func newRole(t *testing.T, w *world) string {
	role := databaseName(t, w.dsn) + "_role"
	w.exec("CREATE ROLE " + role)
	t.Cleanup(func() { w.exec("DROP OWNED BY "+role, "DROP ROLE "+role) })
	return role
}

func TestRowSecurity(t *testing.T) {
	t.Parallel()
	w := newWorld(t, &Greeting{})
	role := newRole(t, w)
	w.exec(`CREATE TABLE grants AS SELECT unnest(ARRAY['north', 'south']) AS tenant;
		INSERT INTO greetings (name) VALUES ('north'), ('south'); ALTER TABLE greetings ENABLE ROW LEVEL SECURITY;
		CREATE POLICY own ON greetings USING (name = current_setting('app.tenant') AND name IN (SELECT tenant FROM grants));
		GRANT ALL ON greetings, grants TO ` + role)
	requireIsolated(t, w, forTenant("SET ROLE "+role+"; SET app.tenant = '?'"), "DELETE FROM grants")
}

func TestRoleWithoutThePrivilegeGetsNoHit(t *testing.T) {
	t.Parallel()
	w := newWorld(t, &Greeting{})
	role := newRole(t, w)
	w.exec("INSERT INTO greetings (name) VALUES ('secret')")
	a := w.start(forTenant("SET ROLE ?"))
	_, statements := greetingsOf(a, "")
	require.Equal(t, 1, statements)
	got, _ := greetingsOf(a, role)
	require.Contains(t, got.Error, "permission denied")
}

func TestChangedSessionsAreNoticed(t *testing.T) {
	t.Parallel()
	w := newShop(t)
	hour := func(db *gorm.DB, text *string) *gorm.DB {
		return db.Raw("SELECT to_char(updated_at, 'TZ') FROM users WHERE id = 1").Scan(text)
	}
	const travel = "SET TIME ZONE 'Asia/Tokyo'"
	for _, change := range []func(*instance){
		func(a *instance) { require.NoError(t, a.Exec(travel).Error) },
		func(a *instance) {
			_, err := a.pool.Exec(travel)
			require.NoError(t, err)
			require.NoError(t, a.First(&Company{}).Error) // the next load finds out
		},
	} {
		a := w.start()
		a.pool.SetMaxOpenConns(1)
		warm(a, hour)
		change(a)
		require.Equal(t, "JST", ask(a.DB, hour).Value)
	}
	hit(w.start(), hour)
}

func TestTemporaryTableHidesNothingFromOthers(t *testing.T) {
	t.Parallel()
	w := newShop(t)
	a, b := w.start(), w.start()
	a.pool.SetMaxOpenConns(1)
	warm(a, byID[Company](1))
	require.NoError(t, a.Exec("CREATE TEMP TABLE companies AS SELECT 1::bigint AS id, 'temporary' AS name").Error)
	for range 3 {
		require.NoError(t, a.pool.Ping())
		var name string
		require.NoError(t, a.Raw("SELECT name FROM companies WHERE id = 1").Scan(&name).Error)
		require.Equal(t, "temporary", name)
		same(b, func(db *gorm.DB, name *string) *gorm.DB {
			return db.Raw("SELECT name FROM companies WHERE id = 1").Scan(name)
		})
	}
}
