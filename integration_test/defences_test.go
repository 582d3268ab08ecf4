package integration_test

import (
	"context"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"
	"gorm.io/gorm/clause"

	"github.com/cacheplugin/cacheplugin"
	"github.com/cacheplugin/cacheplugin/internal/testenv"
)

// userName reads the name of a user, or the error in its place.
func userName(db *gorm.DB, id int64, options ...clause.Expression) string {
	var user User
	if err := db.Clauses(options...).First(&user, id).Error; err != nil {
		return err.Error()
	}
	return user.Name
}

// meanwhile starts work, whose result comes on the channel.
func meanwhile[T any](work func() T) <-chan T {
	result := make(chan T, 1)
	go func() { result <- work() }()
	return result
}

// until repeats a check, on the test's goroutine, until it holds.
func until(t testing.TB, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !holds(); time.Sleep(2 * time.Millisecond) {
		require.True(t, time.Now().Before(deadline), "waited in vain until %s", what)
	}
}

// eachWayToRead is the half of eachMode that changes a read.
func eachWayToRead(t *testing.T, test func(t *testing.T, mode func(*setup))) {
	for name, prepare := range map[string]bool{"direct": false, "prepared": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, func(s *setup) { s.gorm.PrepareStmt = prepare })
		})
	}
}

// justPast returns a moment after all earlier loads that has passed on the cache's
// clock too, which lags by a round trip to PostgreSQL, however busy the machine.
func justPast() time.Time {
	defer time.Sleep(500 * time.Millisecond)
	return time.Now()
}

// A pipelineLog notes the pipelines in which the cache reaches entries, locks and jobs.
type pipelineLog struct {
	mu        sync.Mutex
	pipelines [][]redis.Cmder
}

func (l *pipelineLog) on(w *world) func(*setup) {
	return func(s *setup) {
		client := redis.NewClient(&redis.Options{Addr: w.redisAddr})
		client.AddHook(l)
		w.t.Cleanup(func() { _ = client.Close() })
		s.Redis = client
	}
}

func (*pipelineLog) DialHook(next redis.DialHook) redis.DialHook          { return next }
func (*pipelineLog) ProcessHook(next redis.ProcessHook) redis.ProcessHook { return next }

func (l *pipelineLog) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return func(ctx context.Context, commands []redis.Cmder) error {
		err := next(ctx, commands)
		l.mu.Lock()
		defer l.mu.Unlock()
		l.pipelines = append(l.pipelines, commands)
		return err
	}
}

// with counts the answered pipelines that have a command, and those commands.
func (l *pipelineLog) with(name string) (pipelines, commands int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, pipeline := range l.pipelines {
		before := commands
		for _, command := range pipeline {
			if command.Name() == name {
				commands++
			}
		}
		pipelines += min(commands-before, 1)
	}
	return pipelines, commands
}

func TestDefenceValidKeyAnswersWithNoIO(t *testing.T) {
	t.Parallel()
	w := newShop(t)
	var log pipelineLog
	in := w.start(log.on(w), func(s *setup) {
		s.Tables = []cacheplugin.Table{{Model: &User{}, ValidKey: cacheplugin.KeyRange(1, 1000)}}
	})
	users := repositoryOf[User, int64](t, in.DB)
	for _, id := range []int64{-1, 0, 1001} {
		hit(in, byID[User](id))
		require.Empty(t, namesOfUsers(users.GetMany(t.Context(), []int64{id, -7})))
	}
	require.ErrorIs(t, in.First(&User{}, "id = ?", "1; DROP").Error, gorm.ErrRecordNotFound)
	gets, _ := log.with("get")
	require.Zero(t, gets+in.counter.Count())
	require.EqualValues(t, 7, in.cache.Stats().Rejections)

	require.Equal(t, "bob", warm(in, byID[User](" 002")).Name)
	require.Equal(t, "cat ann", namesOfUsers(users.GetMany(t.Context(), []int64{3, -1, 1})))
	warm(in, func(db *gorm.DB, found *[]User) *gorm.DB { return db.Order("id").Find(found, []int{-1, 2}) })
	warm(in, func(db *gorm.DB, n *int64) *gorm.DB { return db.Model(&User{}).Where("id = ?", -1).Count(n) })
	warm(in, func(db *gorm.DB, found *[]User) *gorm.DB { return db.Where("id = ?", -1).Or("age = 25").Find(found) })
}

func TestDefenceRefreshAheadLoadsOnceWhileCallersHit(t *testing.T) {
	t.Parallel()
	w := newShop(t)
	threeSeconds := func(s *setup) { s.TTL = 3 * time.Second }
	a, b := w.start(threeSeconds), w.start(threeSeconds)
	// After a load this slow, the whole second half of an entry's life is near its expiry.
	slow := a.counter.HoldAfter(`FROM "users"`)
	first := meanwhile(func() string { return userName(a.DB, 1) })
	slow.Wait(t)
	time.Sleep(500 * time.Millisecond)
	slow.Release()
	require.Equal(t, "ann", <-first)

	refresh := a.counter.HoldAfter(`FROM "users"`)
	until(t, "a refreshes", func() bool { return userName(a.DB, 1) == "ann" && a.cache.Stats().Refreshes > 0 })
	refresh.Wait(t)
	for range 10 {
		require.Equal(t, "ann ann", userName(a.DB, 1)+" "+userName(b.DB, 1))
	}
	require.NotZero(t, b.cache.Stats().Refreshes)
	refresh.Release()
	require.Equal(t, []int{2, 0}, []int{a.counter.Count(), b.counter.Count()})
	require.EqualValues(t, 1, a.cache.Stats().Misses+b.cache.Stats().Misses)
}

func TestDefenceAllowStaleServesTheCopyWhileOneCallerRebuilds(t *testing.T) {
	t.Parallel()
	w := newShop(t)
	a, b, stale := w.start(), w.start(), cacheplugin.AllowStale(time.Hour)
	require.Equal(t, "ann ann", userName(a.DB, 1, stale)+" "+userName(b.DB, 1, stale))
	rename(t, a.DB, 1, "ada")
	a.counter.Reset()
	b.counter.Reset()

	rebuild := a.counter.HoldAfter(`FROM "users"`)
	require.Equal(t, "ann", userName(a.DB, 1, stale))
	rebuild.Wait(t)
	for range 10 {
		require.Equal(t, "ann ann", userName(a.DB, 1, stale)+" "+userName(b.DB, 1, stale))
	}
	require.Equal(t, []int{1, 0}, []int{a.counter.Count(), b.counter.Count()})
	require.EqualValues(t, 10, b.cache.Stats().StaleHits)
	strict := meanwhile(func() string { return userName(b.DB, 1) })
	rebuild.Release()
	require.Equal(t, "ada", <-strict, "a caller who did not ask for it got the copy")
	until(t, "the copy is replaced", func() bool { return userName(a.DB, 1, stale) == "ada" })
}

func TestDefenceAllowStaleIsNeverFurtherOutOfDate(t *testing.T) {
	t.Parallel()
	const d = 100 * time.Millisecond
	w := newShop(t)
	a, b := w.start(), w.start()
	long, short := cacheplugin.AllowStale(time.Hour), cacheplugin.AllowStale(d)
	require.Equal(t, "ann", userName(a.DB, 1, long))
	rename(t, a.DB, 1, "ada")
	rebuild := a.counter.HoldBefore(`FROM "users"`)
	require.Equal(t, "ann", userName(a.DB, 1, long))
	rebuild.Wait(t)
	time.Sleep(d)

	// One has the copy in memory, and the other finds it in Redis.
	here := meanwhile(func() string { return userName(a.DB, 1, short) })
	there := meanwhile(func() string { return userName(b.DB, 1, short) })
	require.Equal(t, "ann", userName(a.DB, 1, long))
	rebuild.Release()
	require.Equal(t, "ada ada", <-here+" "+<-there)
}

func TestDefenceAllowStaleAnswersWhilePostgresIsDown(t *testing.T) {
	t.Parallel()
	server := testenv.StartPostgres(t)
	w := worldOn(t, server.DSN, testenv.RedisAddr(t))
	w.stock()
	in, stale := w.start(func(s *setup) { s.TTL = 200 * time.Millisecond }), cacheplugin.AllowStale(time.Hour)
	require.Equal(t, "ann", userName(in.DB, 1, stale))
	server.Stop(t)
	until(t, "the cache has closed", func() bool {
		require.Equal(t, "ann", userName(in.DB, 1, stale))
		return !in.cache.Stats().Serving
	})
	require.Equal(t, "ann", userName(in.DB, 1, stale))
	require.Error(t, in.First(&User{}, 1).Error)
	require.Error(t, in.Clauses(cacheplugin.AllowStale(100*time.Millisecond)).First(&User{}, 1).Error)
}

func TestDefenceLockWaitEndsInALoadOfOnesOwn(t *testing.T) {
	t.Parallel()
	w := newShop(t)
	brief := func(s *setup) { s.LockWait = 20 * time.Millisecond }
	a, b := w.start(brief), w.start(brief)
	for id, waiter := range map[int64]*instance{1: a, 2: b} {
		stuck := a.counter.HoldBefore(`FROM "users"`)
		holder := meanwhile(func() string { return userName(a.DB, id) })
		stuck.Wait(t)
		require.Equal(t, 1, waiter.statements(func() { require.Equal(t, userName(w.plain, id), userName(waiter.DB, id)) }))
		stuck.Release()
		require.Equal(t, userName(w.plain, id), <-holder)
	}
}

func TestDefenceMaxLoadsQueuesUnderTheContext(t *testing.T) {
	t.Parallel()
	w := newShop(t)
	in := w.start(func(s *setup) { s.MaxLoads = 1 })
	require.Equal(t, "cat", userName(in.DB, 3))
	running := in.counter.HoldAfter(`FROM "users"`)
	first := meanwhile(func() string { return userName(in.DB, 1) })
	running.Wait(t)

	queued := meanwhile(func() string { return userName(in.DB, 2) })
	ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
	defer cancel()
	require.ErrorIs(t, in.WithContext(ctx).First(&User{}, 4).Error, context.DeadlineExceeded)
	require.Equal(t, "cat", userName(in.DB, 3), "a hit needs no turn")
	require.Equal(t, 2, in.counter.Count())
	running.Release()
	require.Equal(t, "ann bob", <-first+" "+<-queued)
}

func TestDefenceExpireAtSpreadsTheReloads(t *testing.T) {
	t.Parallel()
	const keys, spread = 40, 2 * time.Second
	for _, tier := range []string{"memory", "Redis"} {
		t.Run(tier, func(t *testing.T) {
			t.Parallel()
			w := newShop(t)
			in := w.start(func(s *setup) {
				if s.LockWait = time.Millisecond; tier == "Redis" {
					s.MemoryBytes = -1
				}
			})
			at := time.Now().Add(time.Hour)
			ask := func(key int, at time.Time) (n int64) {
				assert.NoError(t, in.Clauses(cacheplugin.ExpireAt(at, spread)).Model(&User{}).Where("age > ?", -key).Count(&n).Error)
				return n
			}
			for key := range keys {
				until(t, "it hits", func() bool { return in.statements(func() { ask(key, at) }) == 0 })
			}
			in.counter.Reset()

			at = justPast()
			var callers sync.WaitGroup
			var late atomic.Int64
			for key := range keys {
				callers.Go(func() {
					assert.EqualValues(t, 3, ask(key, at))
					if time.Since(at) > spread/2 {
						late.Add(1)
					}
				})
			}
			callers.Wait()
			require.Equal(t, keys, in.counter.Count(), "an entry outlived its deadline")
			require.Greater(t, late.Load(), int64(keys/8), "the reloads were not put off")
			until(t, "it hits again", func() bool { return in.statements(func() { ask(0, at) }) == 0 })
		})
	}
}

func TestDefenceExpireAtSharesNoLoadFromBeforeIt(t *testing.T) {
	t.Parallel()
	w := newShop(t)
	in := w.start()
	early := in.counter.HoldAfter(`FROM "users"`)
	first := meanwhile(func() string { return userName(in.DB, 1) })
	early.Wait(t)
	at := justPast()
	second := meanwhile(func() string { return userName(in.DB, 1, cacheplugin.ExpireAt(at, 0)) })
	time.Sleep(20 * time.Millisecond) // if it comes too late to wait for the first, it must load all the same
	early.Release()
	require.Equal(t, "ann ann", <-first+" "+<-second)
	require.Equal(t, 2, in.counter.Count())
}

func TestDefenceGetManyCachesRowByRow(t *testing.T) {
	t.Parallel()
	eachWayToRead(t, func(t *testing.T, mode func(*setup)) {
		w := newShop(t)
		var logA, logB pipelineLog
		a, b := w.start(mode, logA.on(w)), w.start(mode, logB.on(w))
		many := func(in *instance, ids ...int64) []string {
			in.counter.Reset()
			got, err := repositoryOf[User, int64](t, in.DB).GetMany(t.Context(), ids)
			require.NoError(t, err)
			want, err := repositoryOf[User, int64](t, w.plain).GetMany(t.Context(), ids)
			require.NoError(t, err)
			require.Equal(t, want, got)
			return in.counter.Statements()
		}
		keysSent := func(statements []string) int {
			require.Len(t, statements, 1)
			return strings.Count(statements[0], "$")
		}

		require.Equal(t, 3, keysSent(many(a, 2, 4, 1)))
		require.Empty(t, many(a, 4, 1, 1, 2))
		require.Empty(t, many(a, 4))
		until(t, "Redis has them", func() bool { _, sets := logA.with("set"); return sets == 3 })

		require.Equal(t, 2, keysSent(many(b, 5, 4, 3, 2, 1)))
		calls, gets := logB.with("get")
		require.Equal(t, []int{1, 5}, []int{calls, gets})

		rename(t, a.DB, 2, "ben")
		require.NoError(t, a.Create(&User{Name: "dan"}).Error)
		require.NoError(t, a.Delete(&User{}, 3).Error)
		require.Equal(t, 3, keysSent(many(b, 5, 4, 3, 2, 1)))
	})
}

func TestDefenceGetManyMergesItsCallers(t *testing.T) {
	t.Parallel()
	w := newShop(t)
	var log pipelineLog
	in := w.start(log.on(w), func(s *setup) { s.LockWait = patience })
	many := func() string {
		return namesOfUsers(repositoryOf[User, int64](t, in.DB).GetMany(t.Context(), []int64{2, 1}))
	}
	load := in.counter.HoldAfter(`FROM "users"`)
	first := meanwhile(many)
	load.Wait(t)
	second := meanwhile(many)
	until(t, "the second has missed too", func() bool { _, gets := log.with("get"); return gets == 4 })
	time.Sleep(100 * time.Millisecond) // nothing shows that it has begun to wait

	rename(t, in.DB, 1, "ada")
	require.Equal(t, "bob ada", many(), "it shared a load from before the write")
	load.Release()
	require.Equal(t, "bob ann, bob ann", <-first+", "+<-second)
	require.Equal(t, "bob ada", many())
	require.EqualValues(t, 2, in.cache.Stats().MergedHits)
}

func TestDefenceGetManyLimitsEachRowByItself(t *testing.T) {
	t.Parallel()
	w := newShop(t)
	w.exec(`UPDATE users SET name = repeat(name, CASE id WHEN 3 THEN 400 ELSE 200 END)`)
	in := w.start(func(s *setup) { s.MaxResultBytes = 1000 })
	for _, step := range []struct {
		ids        []int64
		statements int
	}{{[]int64{1, 2, 3}, 1}, {[]int64{2, 1}, 0}, {[]int64{3, 1}, 1}} {
		want := namesOfUsers(repositoryOf[User, int64](t, w.plain).GetMany(t.Context(), step.ids))
		require.Equal(t, step.statements, in.statements(func() {
			require.Equal(t, want, namesOfUsers(repositoryOf[User, int64](t, in.DB).GetMany(t.Context(), step.ids)))
		}))
	}
}
