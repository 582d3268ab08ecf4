package integration_test

import (
	"context"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"
	"gorm.io/gorm/utils/tests"
	"gorm.io/plugin/dbresolver"

	"github.com/cacheplugin/cacheplugin"
	"github.com/cacheplugin/cacheplugin/bloomsync"
)

func (in *instance) install() error { return in.Use(in.cache) }

func TestBadConfigIsRefusedAndChangesNothing(t *testing.T) {
	t.Parallel()
	type Keyless struct{ Name string }
	w := newShop(t)
	w.exec("CREATE TABLE prices (amount numeric PRIMARY KEY)")
	table := func(tables ...cacheplugin.Table) func(*setup) { return func(s *setup) { s.Tables = tables } }
	for cause, change := range map[string]func(*setup){
		"Config.Redis is nil":                 func(s *setup) { s.Redis = (*redis.Client)(nil) },
		"Config.TTL is -1s":                   func(s *setup) { s.TTL = -time.Second },
		"Config.EmptyTTL":                     func(s *setup) { s.EmptyTTL = -1 },
		"Config.Verify":                       func(s *setup) { s.Verify = 50 },
		"Config.MaxLoads":                     func(s *setup) { s.MaxLoads = -1 },
		"Config.Tables[0]: unknown model int": table(cacheplugin.Table{Model: 7}),
		"unknown model <nil>":                 table(cacheplugin.Table{}),
		`there is no table "usrs"`:            table(cacheplugin.Table{Model: "usrs", Skip: true}),
		"Config.Tables[0]: TTL":               table(cacheplugin.Table{Model: &User{}, TTL: -1}),
		"is in Config.Tables[0] too":          table(cacheplugin.Table{Model: &User{}}, cacheplugin.Table{Model: "users"}),
		"keylesses cannot have a Bloom":       table(cacheplugin.Table{Model: &Keyless{}, Bloom: &bloomsync.Config{}}),
		"prices cannot have a Bloom":          table(cacheplugin.Table{Model: "prices", Bloom: &bloomsync.Config{}}),
		`"age" is not a unique`:               table(cacheplugin.Table{Model: &User{}, Bloom: &bloomsync.Config{Column: "age"}}),
	} {
		a := w.prepare(change)
		require.ErrorContains(t, a.install(), cause)
		require.Nil(t, cacheplugin.From(a.DB))
		require.Same(t, a.pool, a.ConnPool)
		bypassed(a, byID[User](1))
		require.Error(t, a.cache.Ready(t.Context()))
	}
	require.ErrorContains(t, w.prepare().Use(cacheplugin.New(cacheplugin.Config{})), "Config.Redis is nil")
}

type namedPlugin string

func (p namedPlugin) Name() string            { return string(p) }
func (namedPlugin) Initialize(*gorm.DB) error { return nil }

func TestCompanyThatCannotWorkIsRefused(t *testing.T) {
	t.Parallel()
	w := newShop(t)
	a := w.start()
	require.Same(t, a.cache, cacheplugin.From(a.WithContext(t.Context())))
	require.ErrorIs(t, a.Use(w.prepare().cache), gorm.ErrRegistered)
	require.ErrorContains(t, w.prepare().Use(a.cache), "in use by another")
	warm(a, byID[User](1))
	require.NoError(t, a.Use(namedPlugin("gorm:sharding")))
	require.ErrorContains(t, a.First(&User{}).Error, "sharding")

	for cause, before := range map[string]func(*instance) error{
		"sharding":   func(in *instance) error { return in.Use(namedPlugin("gorm:sharding")) },
		"dbresolver": func(in *instance) error { return in.Use(dbresolver.Register(dbresolver.Config{})) },
		"gorm:query": func(in *instance) error { return in.Callback().Query().Replace("gorm:query", func(*gorm.DB) {}) },
		"transaction": func(in *instance) error {
			in.DB = in.Begin()
			t.Cleanup(func() { in.Rollback() })
			return in.Error
		},
	} {
		in := w.prepare()
		require.NoError(t, before(in))
		require.ErrorContains(t, in.install(), cause)
	}
}

func TestOtherDialectsNeedDisabled(t *testing.T) {
	t.Parallel()
	db, err := gorm.Open(tests.DummyDialector{})
	require.NoError(t, err)
	require.ErrorContains(t, db.Use(cacheplugin.New(cacheplugin.Config{})), "Config.Disabled")

	cache := cacheplugin.New(cacheplugin.Config{Disabled: true})
	require.NoError(t, db.Use(cache))
	require.Equal(t, "SELECT * FROM `orders`", db.ToSQL(func(tx *gorm.DB) *gorm.DB { return tx.Clauses(cacheplugin.Skip()).Find(&[]Order{}) }))
	require.NoError(t, cache.Ready(t.Context()))
	require.NoError(t, cache.Invalidate(t.Context(), &User{}))
	require.False(t, cache.Stats().Serving)
	require.NoError(t, cache.Close(t.Context()))
}

func TestWritesAfterCloseStillInvalidate(t *testing.T) {
	t.Parallel()
	eachMode(t, func(t *testing.T, mode func(*setup)) {
		w := newShop(t)
		a, b := w.start(mode), w.start()
		warm(a, byID[User](1))
		older := func(db *gorm.DB) error { return db.Model(&User{ID: 1}).Update("age", gorm.Expr("age + 1")).Error }
		open := a.Begin()
		require.NoError(t, older(open))
		for range 2 {
			require.NoError(t, a.cache.Close(t.Context()))
		}
		changes(b, byID[User](1), func() error { return open.Commit().Error })
		changes(b, byID[User](1), func() error { return older(a.DB) })
		changes(b, allUsers, func() error { return a.Create(&User{}).Error })
		bypassed(a, byID[User](1))
		require.Error(t, a.cache.Ready(t.Context()))
	})
}

func TestCloseWaitsForACommitInFlight(t *testing.T) {
	t.Parallel()
	w := newShop(t)
	a, b := w.start(), w.start()
	hold := a.counter.HoldBefore("COMMIT")
	committed := make(chan error)
	go func() { committed <- a.Delete(&User{ID: 1}).Error }()
	hold.Wait(t)
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	require.ErrorIs(t, a.cache.Close(ended), context.Canceled)
	bypassed(b, byID[User](1))
	hold.Release()
	require.NoError(t, <-committed)
	require.NoError(t, a.cache.Close(t.Context()))
	require.Zero(t, warm(b, byID[User](1)).ID)
}

func TestCloseWaitsForAWriteThatCameAfterIt(t *testing.T) {
	t.Parallel()
	w := newShop(t)
	a := w.start()
	require.NoError(t, a.cache.Close(t.Context()))
	open := a.Begin()
	require.NoError(t, open.Delete(&User{ID: 1}).Error)
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	require.ErrorIs(t, a.cache.Close(ended), context.Canceled)

	// The end of the database is the end of its transactions, though nobody can ask it.
	newWorld(t).exec("DROP DATABASE " + databaseName(t, w.dsn) + " WITH (FORCE)")
	limited, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	require.NoError(t, a.cache.Close(limited))
	require.Error(t, open.Commit().Error)
}

func TestMigratingAfterUseCountsCatalogReadsAsSystemTables(t *testing.T) {
	t.Parallel()
	type Note struct{ ID int64 }
	in := newWorld(t).start()
	require.NoError(t, in.AutoMigrate(&Note{}))
	require.NoError(t, in.AutoMigrate(&Note{}))
	bypasses := in.cache.Stats().Bypasses
	require.Positive(t, bypasses["system table"])
	require.NotContains(t, bypasses, "unstable value")

	require.NoError(t, in.Create(&Note{ID: 1}).Error)
	require.Equal(t, Note{ID: 1}, warm(in, byID[Note](1)))
}
