package integration_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"gorm.io/driver/postgres"
	"gorm.io/gorm"
	"gorm.io/plugin/dbresolver"

	"github.com/cacheplugin/cacheplugin"
	"github.com/cacheplugin/cacheplugin/internal/testenv"
)

func dialector(t *testing.T, dsn string) ([]gorm.Dialector, *testenv.Counter) {
	pool, counter := testenv.Open(t, dsn)
	return []gorm.Dialector{postgres.New(postgres.Config{Conn: pool})}, counter
}

func TestLaggingReplicaNeverFillsTheCache(t *testing.T) {
	t.Parallel()
	primary := testenv.StartPostgres(t)
	w := worldOn(t, primary.DSN, testenv.RedisAddr(t))
	w.stock()
	standby := primary.Standby(t)
	standby.Exec(t, "SELECT pg_wal_replay_pause()")

	for _, prepare := range []bool{false, true} {
		a := w.start(func(s *setup) { s.gorm.PrepareStmt = prepare })
		sources, _ := dialector(t, primary.DSN)
		replicas, atReplica := dialector(t, standby.DSN)
		require.NoError(t, a.Use(dbresolver.Register(dbresolver.Config{Sources: sources, Replicas: replicas})))

		older := func(db *gorm.DB) error { return db.Model(&User{ID: 1}).Update("age", gorm.Expr("age + 1")).Error }
		for _, write := range []func() error{
			func() error { return older(a.DB) },
			func() error { return older(a.Session(&gorm.Session{SkipDefaultTransaction: true})) },
			func() error { return a.Clauses(dbresolver.Write).Transaction(older) },
			func() error { return a.Transaction(func(tx *gorm.DB) error { return tx.Transaction(older) }) },
		} {
			changes(a, byID[User](1), write)
			same(a, func(db *gorm.DB, u *User) *gorm.DB { return byID[User](1)(db.Clauses(dbresolver.Write), u) })
		}
		require.Zero(t, atReplica.Count())
		require.Equal(t, 25, ask(a.Clauses(cacheplugin.Skip()), byID[User](1)).Value.Age)
		require.Equal(t, 1, atReplica.Count())
	}

	require.ErrorContains(t, worldOn(t, standby.DSN, w.redisAddr).prepare().install(), "standby")
}

func TestResolverWithAnotherDatabase(t *testing.T) {
	t.Parallel()
	home, cachedElsewhere, uncached := newShop(t), newShop(t), newShop(t)
	cachedElsewhere.exec("UPDATE companies SET name = 'elsewhere'")
	a, elsewhere := home.start(), cachedElsewhere.start()
	companies, _ := dialector(t, cachedElsewhere.dsn)
	orders, _ := dialector(t, uncached.dsn)
	require.NoError(t, a.Use(dbresolver.Register(dbresolver.Config{Sources: companies}, &Company{}).
		Register(dbresolver.Config{Sources: orders}, &Order{})))

	warm(a, byID[User](1))
	require.Equal(t, "elsewhere", ask(a.DB, byID[Company](1)).Value.Name)
	changes(elsewhere, byID[Company](1), func() error { return a.Model(&Company{ID: 1}).Update("name", "renamed").Error })
	require.Equal(t, "renamed", ask(a.DB, byID[Company](1)).Value.Name)
	require.NoError(t, a.Delete(&Order{ID: 1}).Error)
	require.Equal(t, ask(uncached.plain, byID[Order](1)), ask(a.DB, byID[Order](1)))
	hit(a, byID[User](1))
}

func TestPgBouncerAndTheSimpleProtocol(t *testing.T) {
	t.Parallel()
	const simple = "&default_query_exec_mode=simple_protocol"
	direct := newShop(t)
	w := worldOn(t, testenv.StartPgBouncer(t, direct.dsn)+simple, direct.redisAddr)
	a, b := w.start(), w.start()
	inBothTiers(a, b, allUsers)
	warm(b, byID[User](2))
	changes(b, byID[User](1), func() error { return a.Save(&User{ID: 1, Name: "it's", UpdatedAt: time.Now()}).Error })
	hit(b, byID[User](2))
	changes(b, allUsers, func() error { return direct.start().Delete(&User{ID: 3}).Error })
	require.NoError(t, a.AutoMigrate(&Greeting{}))
	changes(b, byID[Greeting](1), func() error {
		return a.Connection(func(conn *gorm.DB) error { return conn.Create(&Greeting{}).Error })
	})
}
