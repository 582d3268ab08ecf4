package integration_test

import (
	"bytes"
	"log/slog"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"gorm.io/gorm"
	"gorm.io/gorm/clause"

	"github.com/cacheplugin/cacheplugin"
	"github.com/cacheplugin/cacheplugin/bloomsync"
)

func TestControls(t *testing.T) {
	t.Parallel()
	w := newShop(t)
	w.exec(`CREATE FUNCTION twice(n bigint) RETURNS bigint LANGUAGE sql AS 'SELECT n * 2';
		CREATE FUNCTION spent(id bigint) RETURNS bigint STABLE LANGUAGE sql AS 'SELECT sum(total)::bigint FROM orders WHERE user_id = $1';
		CREATE FUNCTION refund() RETURNS int LANGUAGE plpgsql AS $$ BEGIN EXECUTE 'UPDATE orders SET total = 0'; RETURN 1; END $$`)
	with := func(c clause.Expression, r read[User]) read[User] {
		return func(db *gorm.DB, u *User) *gorm.DB { return r(db.Clauses(c), u) }
	}
	expires := func(in *instance, r func() error) {
		require.NoError(t, r())
		require.Eventually(t, func() bool { return in.statements(func() { require.NoError(t, r()) }) > 0 }, patience, 100*time.Millisecond)
	}

	t.Run("per query", func(t *testing.T) {
		a := w.start()
		warm(a, byID[User](1))
		bypassed(a, with(cacheplugin.Skip(), byID[User](1)))
		bypassed(a, func(db *gorm.DB, u *User) *gorm.DB {
			return byID[User](1)(db.WithContext(cacheplugin.WithoutCache(t.Context())), u)
		})
		preload := func(db *gorm.DB, u *User) *gorm.DB { return db.Preload("Orders").First(u, 1) }
		warm(a, preload)
		_, statements := same(a, with(cacheplugin.Skip(), preload))
		require.Equal(t, 2, statements)
		expires(a, func() error { return with(cacheplugin.TTL(50*time.Millisecond), byID[User](1))(a.DB, new(User)).Error })
	})
	t.Run("per table", func(t *testing.T) {
		a := w.start(func(s *setup) {
			s.Tables = []cacheplugin.Table{{Model: " Orders", Skip: true}, {Model: &Role{}, TTL: 50 * time.Millisecond}}
		})
		bypassed(a, byID[Order](1))
		bypassed(a, func(db *gorm.DB, u *[]User) *gorm.DB { return db.Find(u, "id IN (SELECT user_id FROM orders)") })
		warm(a, byID[Company](1))
		expires(a, func() error { return a.First(new(Role)).Error })
	})
	t.Run("empty results", func(t *testing.T) {
		a := w.start(func(s *setup) { s.EmptyTTL = 50 * time.Millisecond })
		warm(a, byID[User](3))
		expires(a, func() error { return a.Find(new([]User), 404).Error })
		hit(a, byID[User](3))
	})
	t.Run("only listed", func(t *testing.T) {
		a := w.start(func(s *setup) { s.OnlyListed, s.Tables = true, []cacheplugin.Table{{Model: &User{}}} })
		warm(a, byID[User](1))
		bypassed(a, byID[Company](1))
	})
	t.Run("either tier off", func(t *testing.T) {
		noMemory, noRedis := w.start(func(s *setup) { s.MemoryBytes = -1 }), w.start(func(s *setup) { s.NoRedisTier = true })
		warm(noRedis, byID[Order](3))
		_, statements := same(noMemory, byID[Order](3))
		require.Equal(t, 1, statements)
		warm(noMemory, byID[Order](3))
		require.Zero(t, noMemory.cache.Stats().MemoryHits)
		require.Zero(t, noRedis.cache.Stats().RedisHits)
	})
	t.Run("functions", func(t *testing.T) {
		a := w.start(func(s *setup) {
			s.Functions = map[string]cacheplugin.Function{
				"twice": {Pure: true}, "spent": {Reads: []string{"orders"}}, "refund": {Writes: []string{"orders"}},
			}
		})
		spent := func(db *gorm.DB, n *int64) *gorm.DB {
			return db.Raw("SELECT twice(spent(id)) FROM users WHERE id = 1").Scan(n)
		}
		require.EqualValues(t, 60, warm(a, spent))
		warm(a, byID[User](1))
		require.NoError(t, a.Exec("SELECT refund()").Error)
		require.Zero(t, warm(a, spent))
		hit(a, byID[User](1))
	})
}

func TestInvalidate(t *testing.T) {
	t.Parallel()
	w := newShop(t)
	a, b := w.start(), w.start()
	for i, models := range [][]any{{&User{}}, {`public."users"`}, {}} {
		warm(b, byID[User](1))
		warm(b, byID[Company](1))
		w.exec("UPDATE users SET age = age + 1")
		require.NoError(t, a.cache.Invalidate(t.Context(), models...))
		user, _ := same(b, byID[User](1))
		require.Equal(t, 26+i, user.Age)
		_, statements := same(b, byID[Company](1))
		require.Equal(t, len(models) == 0, statements == 1)
	}
	require.ErrorContains(t, a.cache.Invalidate(t.Context(), "usrs"), `no table "usrs"`)
	require.ErrorContains(t, a.cache.Invalidate(t.Context(), 7), "unknown model int")
}

func TestStats(t *testing.T) {
	t.Parallel()
	w := newShop(t)
	a, b := w.start(), w.start()
	joined := func(db *gorm.DB, u *User) *gorm.DB { return db.Joins("Company").First(u, 1) }
	inBothTiers(a, b, joined)
	inBothTiers(a, b, byID[Order](1))
	require.NoError(t, a.Transaction(func(tx *gorm.DB) error { return tx.First(&Order{}).Error }))
	require.NoError(t, a.Create(&Role{Name: "owner"}).Error)

	stats := a.cache.Stats()
	require.True(t, stats.Serving)
	require.Positive(t, stats.Bytes)
	require.Equal(t, stats.Bytes, stats.Tables["users"].Bytes+stats.Tables["orders"].Bytes)
	stats.Bytes = 0
	require.Equal(t, cacheplugin.Counts{MemoryHits: 2, Misses: 2, Invalidations: 1, Bypasses: map[string]uint64{"transaction": 1}}, stats.Counts)
	require.EqualValues(t, 1, stats.Tables["companies"].MemoryHits)
	require.EqualValues(t, 1, stats.Tables["roles"].Invalidations)
	require.EqualValues(t, 2, b.cache.Stats().RedisHits)
}

func TestExplain(t *testing.T) {
	t.Parallel()
	a := newShop(t).start()
	explain := func(db *gorm.DB, statement func(*gorm.DB) *gorm.DB) (x cacheplugin.Explanation) {
		var err error
		require.Zero(t, a.statements(func() { x, err = cacheplugin.Explain(db, statement) }))
		require.NoError(t, err)
		return x
	}
	first := func(tx *gorm.DB) *gorm.DB { return tx.First(&User{}, 1) }

	x := explain(a.DB, first)
	require.True(t, x.Cached)
	require.Equal(t, []string{"users.id=$1"}, x.Tags)

	x = explain(a.DB, func(tx *gorm.DB) *gorm.DB { return tx.Find(&[]User{}, "updated_at < now()") })
	require.False(t, x.Cached)
	require.Contains(t, x.Detail, "now")

	x = explain(a.DB, func(tx *gorm.DB) *gorm.DB { return tx.Unscoped().Delete(&User{ID: 1}) })
	require.True(t, x.Write)
	require.Contains(t, x.Tags, "orders:unknown")

	tx := a.Begin()
	defer tx.Rollback()
	require.Equal(t, "transaction", explain(tx, first).Reason)
	require.Equal(t, "skipped", explain(a.Clauses(cacheplugin.Skip()), first).Reason)
}

func TestShadowModeCountsDifferencesWithoutFalseAlarms(t *testing.T) {
	t.Parallel()
	w := newShop(t)
	var logged bytes.Buffer
	shadow := w.start(func(s *setup) { s.Shadow, s.Logger = true, slog.New(slog.NewTextHandler(&logged, nil)) })
	writer := w.start()
	byEmail := func(db *gorm.DB, u *User) *gorm.DB { return db.First(u, "email = ?", "ann@example.com") }
	bypassed(shadow, byEmail)
	require.EqualValues(t, 2, shadow.cache.Stats().Hits())

	// A commit lands between the cache's answer and the database's.
	hold := shadow.counter.HoldBefore(`FROM "users"`)
	var reading sync.WaitGroup
	reading.Go(func() { same(shadow, byEmail) })
	hold.Wait(t)
	rename(t, writer.DB, 1, "anna")
	hold.Release()
	reading.Wait()
	require.Zero(t, shadow.cache.Stats().Differences)

	require.Eventually(t, func() bool {
		hits := shadow.cache.Stats().Hits()
		same(shadow, byEmail)
		return shadow.cache.Stats().Hits() > hits
	}, patience, time.Millisecond)
	w.exec("UPDATE users SET name = 'outside'")
	same(shadow, byEmail)
	require.EqualValues(t, 1, shadow.cache.Stats().Differences)
	require.NoError(t, shadow.cache.Close(t.Context()))
	require.Contains(t, logged.String(), "differs")
	require.NotContains(t, logged.String(), "ann@")
}

func TestAnotherChoiceAmongTiedRowsIsNoDifference(t *testing.T) {
	t.Parallel()
	w := newShop(t)
	a := w.start(func(s *setup) { s.Shadow = true })
	anyone := func(db *gorm.DB, u *User) *gorm.DB { return db.Take(u, "company_id = 1") }
	first, _ := same(a, anyone)
	w.exec("UPDATE users SET age = age WHERE id = 1") // moves the row, and changes nothing
	second, _ := same(a, anyone)
	require.NotEqual(t, first.ID, second.ID)
	require.EqualValues(t, 1, a.cache.Stats().Verified)
	require.Zero(t, a.cache.Stats().Differences)
}

func TestVerifySamplesLiveHits(t *testing.T) {
	t.Parallel()
	a := newShop(t).start(func(s *setup) { s.Verify = 0.25 })
	sent := a.statements(func() {
		for range 401 {
			require.NoError(t, a.First(&User{}, 1).Error)
		}
	})
	require.InDelta(t, 100, sent, 60)
	require.EqualValues(t, sent-1, a.cache.Stats().Verified)
}

func TestShortTTLIsNotAnsweredByAnOlderFilter(t *testing.T) {
	t.Parallel()
	w := newShop(t)
	a := w.start(func(s *setup) { s.Tables = []cacheplugin.Table{{Model: &Role{}, Bloom: &bloomsync.Config{}}} })
	same(a, byID[Role](1))
	hit(a, byID[Role](9))
	w.exec("INSERT INTO roles VALUES (9, 'outside')")
	same(a, func(db *gorm.DB, r *Role) *gorm.DB {
		return byID[Role](9)(db.Clauses(cacheplugin.TTL(time.Millisecond)), r)
	})
}
