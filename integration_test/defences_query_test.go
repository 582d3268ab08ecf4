package integration_test

import (
	"context"
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/uuid"
	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/cacheplugin/cacheplugin"
	"github.com/cacheplugin/cacheplugin/internal/testenv"
)

func nameByEmail(db *gorm.DB, email string) (string, error) {
	var user User
	err := db.First(&user, "email = ?", email).Error
	return user.Name, err
}

func registerOn[A, R any](in *instance, name string, run func(*gorm.DB, A) (R, error)) *cacheplugin.Query[A, R] {
	in.world.t.Helper()
	q, err := cacheplugin.Register(in.DB, name, run)
	require.NoError(in.world.t, err)
	return q
}

func annByEmail(db *gorm.DB, user *User) *gorm.DB {
	return db.First(user, "email = ?", "ann@example.com")
}

func TestDefenceRegisterRefusesWhatCannotWork(t *testing.T) {
	t.Parallel()
	w := newShop(t)
	in := w.start()
	q := registerOn(in, "name", nameByEmail)
	require.ErrorContains(t, q.KeepWarm(t.Context(), "", 0), "must be positive")
	_, err := cacheplugin.Register(in.DB, "name", nameByEmail)
	require.ErrorContains(t, err, `query "name": it is registered already`)
	_, err = cacheplugin.Register(in.DB, "", nameByEmail)
	require.ErrorContains(t, err, "needs a name")
	_, err = cacheplugin.Register(w.plain, "name", nameByEmail)
	require.ErrorContains(t, err, "db.Use")
	_, err = cacheplugin.Register(in.DB, "any", func(*gorm.DB, []any) (int, error) { return 0, nil })
	require.ErrorContains(t, err, "plain data")
	_, err = cacheplugin.Register(in.DB, "hidden", func(*gorm.DB, struct{ id int }) (int, error) { return 0, nil })
	require.ErrorContains(t, err, "leaves out the field id")
	type plain struct {
		At   time.Time
		IDs  map[string][]uuid.UUID
		Next *plain
	}
	registerOn(in, "plain", func(*gorm.DB, plain) (int, error) { return 0, nil })

	disabled := w.start(func(s *setup) { s.Disabled = true })
	q = registerOn(disabled, "name", nameByEmail)
	require.NoError(t, q.KeepWarm(t.Context(), "ann@example.com", time.Second))
	require.NoError(t, q.Warm(t.Context(), []string{"ann@example.com"}, cacheplugin.WarmOptions{}))
	require.NoError(t, disabled.cache.Warm(t.Context(), &User{}, cacheplugin.WarmOptions{}))
	name, fellBack, err := q.GetOr(t.Context(), "ann@example.com", "someone")
	require.Equal(t, "ann false <nil>", fmt.Sprint(name, " ", fellBack, err))
}

func TestDefenceKeepWarmReloadsAfterEachWriteOnOneInstance(t *testing.T) {
	t.Parallel()
	w := newShop(t)
	a, b, writer := w.start(), w.start(), w.start()
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	var seen [2]atomic.Value
	for i, in := range []*instance{a, b} {
		q := registerOn(in, "name", func(db *gorm.DB, email string) (string, error) {
			name, err := nameByEmail(db, email)
			seen[i].Store(name)
			return name, err
		})
		require.NoError(t, q.KeepWarm(ctx, "ann@example.com", time.Hour))
	}
	for writes, name := range []string{"ann", "ada", "amy"} {
		if writes > 0 {
			rename(t, writer.DB, 1, name)
		}
		until(t, "both have reloaded", func() bool { return seen[0].Load() == name && seen[1].Load() == name })
		require.Equal(t, name, hit(a, annByEmail).Name)
		require.Equal(t, name, hit(b, annByEmail).Name)
		require.Equal(t, writes+1, a.counter.Count()+b.counter.Count())
	}

	stop()
	rename(t, writer.DB, 1, "abe")
	time.Sleep(300 * time.Millisecond)
	require.Equal(t, 3, a.counter.Count()+b.counter.Count(), "it went on after its context")
}

func TestDefenceKeepWarmFollowsItsScheduleAndOutlivesTheTTL(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct{ ttl, every, period time.Duration }{
		"schedule": {time.Hour, 300 * time.Millisecond, 300 * time.Millisecond},
		"TTL":      {2 * time.Second, time.Hour, 900 * time.Millisecond},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			w := newShop(t)
			ttl := func(s *setup) { s.TTL = c.ttl }
			a, b, reader := w.start(ttl), w.start(ttl), w.start(ttl)
			loads, start := func() int { return a.counter.Count() + b.counter.Count() }, time.Now()
			for _, in := range []*instance{a, b} {
				require.NoError(t, registerOn(in, "name", nameByEmail).KeepWarm(t.Context(), "ann@example.com", c.every))
			}
			until(t, "it has been reloaded three times", func() bool { return loads() >= 4 })
			require.LessOrEqual(t, loads(), 2+int(time.Since(start)/c.period), "each instance loads for itself")
			hit(reader, annByEmail)
		})
	}
}

func TestDefenceKeepWarmRestsWhenNothingIsKept(t *testing.T) {
	t.Parallel()
	server := testenv.StartRedis(t)
	w := worldOn(t, testenv.Database(t), server.Addr)
	w.stock()
	in, start := w.start(), time.Now()
	var runs atomic.Int64
	for name, run := range map[string]func(*gorm.DB) error{
		"uncacheable": func(db *gorm.DB) error { return db.Find(&[]User{}, "random() < 2").Error },
		"failing":     func(db *gorm.DB) error { return db.Find(&[]User{}, "age / 0 = 1").Error },
		"panicking":   func(*gorm.DB) error { panic("oops") },
	} {
		q := registerOn(in, name, func(db *gorm.DB, _ struct{}) (int, error) { runs.Add(1); return 0, run(db) })
		require.NoError(t, q.KeepWarm(t.Context(), struct{}{}, time.Millisecond))
	}
	until(t, "each has run", func() bool { return runs.Load() >= 3 })
	time.Sleep(500 * time.Millisecond)
	require.LessOrEqual(t, runs.Load(), 3*int64(1+time.Since(start)/time.Second))

	server.Kill(t)
	until(t, "the cache has closed", func() bool { userName(in.DB, 1); return !in.cache.Stats().Serving })
	in.counter.Reset()
	require.NoError(t, registerOn(in, "name", nameByEmail).KeepWarm(t.Context(), "ann@example.com", time.Millisecond))
	time.Sleep(300 * time.Millisecond)
	require.Zero(t, in.counter.Count())
}

// A jam is a world with a Redis of its own, in which one load of ann's name is stuck.
type jam struct {
	*world
	admin  redis.UniversalClient
	client func(*setup)
	free   func()
}

func newJam(t *testing.T, addrs ...string) *jam {
	j := &jam{world: worldOn(t, testenv.Database(t), addrs[0])}
	j.stock()
	j.admin = redis.NewUniversalClient(&redis.UniversalOptions{Addrs: addrs})
	t.Cleanup(func() { _ = j.admin.Close() })
	j.client = func(s *setup) { s.Redis, s.LockWait = j.admin, 20*time.Millisecond }

	holder := j.start(j.client)
	ctx, cancel := context.WithCancel(t.Context())
	stuck := holder.counter.HoldBefore(`FROM "users"`)
	ended := meanwhile(func() error { return annByEmail(holder.WithContext(ctx), &User{}).Error })
	stuck.Wait(t)
	j.free = func() { cancel(); require.Error(t, <-ended) }
	return j
}

// fallBack queues the job from an instance that then goes away with it undone.
func (j *jam) fallBack(times int) {
	type asCaller struct{}
	in := j.start(j.client)
	q := registerOn(in, "name of a user", func(db *gorm.DB, email string) (string, error) {
		if ctx := db.Statement.Context; ctx.Value(asCaller{}) == nil {
			<-ctx.Done()
		}
		return nameByEmail(db, email)
	})
	for range times {
		name, fellBack, err := q.GetOr(context.WithValue(j.t.Context(), asCaller{}, true), "ann@example.com", "someone")
		require.Equal(j.t, "someone true <nil>", fmt.Sprint(name, " ", fellBack, err))
	}
	require.Zero(j.t, in.counter.Count())
	require.NoError(j.t, in.cache.Close(j.t.Context()))
}

func (j *jam) queueKeys() []string { return j.admin.Keys(j.t.Context(), "*:jobs1:*").Val() }

func TestDefenceFallbackLeavesTheRebuildToAnyInstance(t *testing.T) {
	t.Parallel()
	j := newJam(t, testenv.StartRedis(t).Addr)
	var log pipelineLog
	bystander := j.start(log.on(j.world))
	j.fallBack(3)
	j.free()

	require.Len(t, j.queueKeys(), 2)
	for _, key := range j.queueKeys() {
		content := fmt.Sprint(key, j.admin.HGetAll(t.Context(), key).Val(), j.admin.ZRange(t.Context(), key, 0, -1).Val())
		require.NotRegexp(t, "example|name of|SELECT", content)
		require.LessOrEqual(t, j.admin.ZCard(t.Context(), key).Val(), int64(1), "the job is there twice")
	}

	worker := j.start(j.client)
	var attempts atomic.Int64
	q := registerOn(worker, "name of a user", func(db *gorm.DB, email string) (string, error) {
		if attempts.Add(1) == 1 {
			return "", gorm.ErrInvalidData
		}
		return nameByEmail(db, email)
	})
	until(t, "the queue is empty", func() bool { return len(j.queueKeys()) == 0 })
	require.EqualValues(t, 2, attempts.Load())
	name, fellBack, err := q.GetOr(t.Context(), "ann@example.com", "someone")
	require.Equal(t, "ann false <nil>", fmt.Sprint(name, " ", fellBack, err))
	require.Equal(t, 1, worker.counter.Count())

	evals, _ := log.with("eval")
	require.Zero(t, evals+bystander.counter.Count(), "an instance with no queries took part")
}

func TestDefenceFallbackWorksOnACluster(t *testing.T) {
	t.Parallel()
	j := newJam(t, testenv.StartCluster(t).Addrs...)
	j.fallBack(1)
	j.free()
	worker := j.start(j.client)
	registerOn(worker, "name of a user", nameByEmail)
	until(t, "the job is done", func() bool { return worker.cache.Stats().Misses == 1 })
	hit(worker, annByEmail)
}

func TestDefenceWarmLoadsATableInBatches(t *testing.T) {
	t.Parallel()
	eachWayToRead(t, func(t *testing.T, mode func(*setup)) {
		w := newShop(t)
		w.exec(`INSERT INTO users (name, email) SELECT n, n FROM generate_series(4, 8) n; UPDATE users SET deleted_at = now() WHERE id = 4`)
		a, b := w.start(mode), w.start(mode)
		var progress []string
		options := cacheplugin.WarmOptions{BatchSize: 3, Progress: func(done, total int) { progress = append(progress, fmt.Sprint(done, "/", total)) }}
		for range 2 { // the second time is a reload
			require.Equal(t, 1+3*2, a.statements(func() { require.NoError(t, a.cache.Warm(t.Context(), &User{ID: 2}, options)) }))
		}
		require.Equal(t, []string{"3/7", "6/7", "7/7"}, progress[3:])

		for _, in := range []*instance{a, b} {
			in.counter.Reset()
			users := repositoryOf[User, int64](t, in.DB)
			for _, id := range []int64{1, 3, 5, 8} {
				want := hit(in, byID[User](id))
				hit(in, func(db *gorm.DB, user *User) *gorm.DB { return db.First(user, id) })
				got, err := users.Get(t.Context(), id)
				require.NoError(t, err)
				require.Equal(t, want, got)
			}
			require.Equal(t, "8 bob 6", namesOfUsers(users.GetMany(t.Context(), []int64{8, 2, 6})))
			require.Zero(t, in.counter.Count())
		}
		rename(t, b.DB, 1, "ada")
		require.Equal(t, "ada", userName(a.DB, 1))
		require.Equal(t, "ada", warm(a, byID[User](1)).Name)
	})
}

func TestDefenceWarmKeepsNoRowThatAWriteOvertook(t *testing.T) {
	t.Parallel()
	w := newShop(t)
	a, b := w.start(), w.start()
	batch := a.counter.HoldAfter(`SELECT * FROM "users"`)
	warmed := meanwhile(func() error { return a.cache.Warm(t.Context(), &User{}, cacheplugin.WarmOptions{}) })
	batch.Wait(t)
	rename(t, b.DB, 1, "ada")
	batch.Release()
	require.NoError(t, <-warmed)
	require.Equal(t, "ada ada", userName(a.DB, 1)+" "+userName(b.DB, 1))
	hit(b, byID[User](2))
}

func TestDefenceWarmTakesUUIDsAndQueriesAndSaysWhatItCannot(t *testing.T) {
	t.Parallel()
	type Token struct {
		Code uuid.UUID `gorm:"type:uuid;primaryKey"`
	}
	w := newWorld(t, &Token{})
	w.stock()
	tokens := []Token{{uuid.New()}, {uuid.New()}, {uuid.New()}}
	require.NoError(t, w.plain.Create(tokens).Error)
	in := w.start(func(s *setup) { s.Tables = []cacheplugin.Table{{Model: &Role{}, Skip: true}} })
	ctx, none := t.Context(), cacheplugin.WarmOptions{}

	require.NoError(t, in.cache.Warm(ctx, Token{}, cacheplugin.WarmOptions{BatchSize: 1}))
	for _, token := range tokens {
		require.Equal(t, token, hit(in, func(db *gorm.DB, found *Token) *gorm.DB { return db.First(found, token.Code) }))
	}

	q, emails := registerOn(in, "name", nameByEmail), []string{"nobody", "bob@example.com", "ann@example.com"}
	var progress []int
	options := cacheplugin.WarmOptions{BatchSize: 2, Progress: func(done, _ int) { progress = append(progress, done) }}
	for range 2 {
		require.Equal(t, 3, in.statements(func() { require.NoError(t, q.Warm(ctx, emails, options)) }))
		hit(in, annByEmail)
	}
	require.Equal(t, []int{2, 3, 2, 3}, progress)

	roles := registerOn(in, "roles", func(db *gorm.DB, _ int) (all []Role, _ error) { return all, db.Find(&all).Error })
	require.ErrorContains(t, roles.Warm(ctx, []int{0}, none), "none of its reads is cached")
	require.ErrorContains(t, in.cache.Warm(ctx, &Role{}, none), "roles has Skip")
	require.ErrorContains(t, in.cache.Warm(ctx, "users", none), "needs a model")
	require.ErrorContains(t, in.cache.Warm(ctx, &User{}, cacheplugin.WarmOptions{BatchSize: -1}), "BatchSize is -1")
}
