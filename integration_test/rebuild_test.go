package integration_test

import (
	"context"
	"database/sql/driver"
	"errors"
	"sync"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/cacheplugin/cacheplugin/internal/testenv"
)

// patient keeps waiters from ever loading for themselves.
func patient(s *setup) { s.LockWait = time.Hour }

func TestStampedeSendsOneStatement(t *testing.T) {
	t.Parallel()
	w := newShop(t)
	instances := []*instance{w.start(patient), w.start(patient), w.start(patient), w.start(patient)}
	want := ask(w.plain, byID[User](1))
	start := make(chan struct{})
	var callers sync.WaitGroup
	for i := range 1000 {
		callers.Go(func() {
			<-start
			assert.Equal(t, want, ask(instances[i%4].DB, byID[User](1)))
		})
	}
	close(start)
	callers.Wait()
	sent := 0
	for _, in := range instances {
		sent += in.counter.Count()
	}
	require.Equal(t, 1, sent)
}

func TestSlowLoaderCannotStoreAnOldValue(t *testing.T) {
	t.Parallel()
	w := newShop(t)
	slow, other := w.start(patient), w.start(patient)
	hold := slow.counter.HoldAfter(`FROM "users"`)
	late := make(chan User)
	go func() { late <- ask(slow.DB, byID[User](1)).Value }()
	hold.Wait(t)

	rename(t, other.DB, 1, "anna")
	// Neither joins the held load, nor waits for its lock.
	require.Equal(t, "anna", warm(slow, byID[User](1)).Name)
	require.Equal(t, "anna", warm(other, byID[User](1)).Name)
	hold.Release()
	require.Equal(t, "ann", (<-late).Name)
	hit(slow, byID[User](1))
	hit(w.start(), byID[User](1))
}

type requestKey struct{}

// arrival is a context that reports when a caller first waits on it.
type arrival struct {
	context.Context
	once    *sync.Once
	waiting *sync.WaitGroup
}

func (a arrival) Done() <-chan struct{} {
	a.once.Do(a.waiting.Done)
	return a.Context.Done()
}

// crowd starts n callers of r, and returns once they wait. Each sends its error.
func crowd[T any](ctx context.Context, in *instance, n int, r read[T]) <-chan error {
	errs := make(chan error, n)
	var waiting sync.WaitGroup
	waiting.Add(n)
	for range n {
		go func() { errs <- r(in.WithContext(arrival{ctx, new(sync.Once), &waiting}), new(T)).Error }()
	}
	waiting.Wait()
	return errs
}

func TestOnlyCancelledCallersFail(t *testing.T) {
	t.Parallel()
	a := newShop(t).start(patient)
	hold := a.counter.HoldBefore(`FROM "users"`)
	leaderCtx, cancelLeader := context.WithCancel(t.Context())
	leader := crowd(leaderCtx, a, 1, byID[User](1))
	hold.Wait(t)
	waiterCtx, cancelWaiter := context.WithCancel(t.Context())
	waiter, others := crowd(waiterCtx, a, 1, byID[User](1)), crowd(t.Context(), a, 50, byID[User](1))

	cancelWaiter()
	require.ErrorIs(t, <-waiter, context.Canceled)
	cancelLeader()
	require.ErrorIs(t, <-leader, context.Canceled)
	for range 50 {
		require.NoError(t, <-others)
	}
	require.Equal(t, 2, a.counter.Count())
}

func TestFailedLoadIsNotAnEmptySuccess(t *testing.T) {
	t.Parallel()
	a := newShop(t).start(patient)
	failing := func(db *gorm.DB, u *[]User) *gorm.DB { return db.Find(u, "1 / (age - 25) = 0") }
	hold := a.counter.HoldBefore(`FROM "users"`)
	errs := crowd(t.Context(), a, 50, failing)
	hold.Wait(t)
	hold.Release()
	for range 50 {
		require.ErrorContains(t, <-errs, "division by zero")
	}
	bypassed(a, failing)
}

func TestContextValuesReachTheLoad(t *testing.T) {
	t.Parallel()
	var seen sync.Map
	a := newShop(t).start(onCheckout(func(ctx context.Context) string {
		seen.Store(ctx.Value(requestKey{}), true)
		return ""
	}), func(s *setup) { s.Scope = func(context.Context) string { return "all" } })
	require.NoError(t, a.WithContext(context.WithValue(t.Context(), requestKey{}, 7)).First(&User{}).Error)
	_, ok := seen.Load(7)
	require.True(t, ok)
	require.EqualValues(t, 1, a.cache.Stats().Misses)
}

type explosive struct{}

func (*explosive) Scan(any) error { panic("boom") }

func (explosive) Value() (driver.Value, error) { return "", nil }

func TestRebuildLockIsAlwaysReleased(t *testing.T) {
	t.Parallel()
	w := newShop(t)
	small := func(s *setup) { s.MaxResultBytes = 100 }

	t.Run("the result is too large", func(t *testing.T) {
		a, b := w.start(patient, small), w.start(patient, small)
		hold := a.counter.HoldAfter(`FROM "users"`)
		here := crowd(t.Context(), a, 5, allUsers)
		hold.Wait(t)
		there := crowd(t.Context(), b, 5, allUsers)
		hold.Release()
		for range 5 {
			require.NoError(t, errors.Join(<-here, <-there))
		}
	})
	t.Run("a Scanner panics", func(t *testing.T) {
		a := w.start(patient)
		type volatile struct {
			ID   int64
			Name explosive `gorm:"type:text"`
		}
		require.Panics(t, func() { a.Raw("SELECT id, name FROM roles").Find(new([]volatile)) })
		hit(w.start(patient), func(db *gorm.DB, r *[]Role) *gorm.DB { return db.Raw("SELECT id, name FROM roles").Find(r) })
	})
	t.Run("its holder dies", func(t *testing.T) {
		proxy := testenv.NewProxy(t, w.redisAddr)
		dying := w.start(func(s *setup) { s.redisAddr = proxy.Addr })
		hold := dying.counter.HoldBefore(`FROM "orders"`)
		late := crowd(t.Context(), dying, 1, byID[Order](1))
		hold.Wait(t)
		proxy.Refuse()
		warm(w.start(patient), byID[Order](1))
		hold.Release()
		require.NoError(t, <-late)
	})
}

func TestALockOutlivesItsHolderByNoMoreThanAReadWaitsForRedis(t *testing.T) {
	t.Parallel()
	p := newPair(t)
	p.warmAll()
	var left time.Duration
	for id, deadline := 1, time.Now().Add(patience); left <= 0; id++ { // a busy machine may load without one
		require.True(t, time.Now().Before(deadline))
		hold := p.b.counter.HoldBefore(`FROM "orders"`)
		loaded := crowd(t.Context(), p.b, 1, func(db *gorm.DB, orders *[]Order) *gorm.DB { return db.Find(orders, "total > ?", id) })
		hold.Wait(t)
		for _, lock := range p.redis.Admin.Keys(t.Context(), "*:lock:*").Val() {
			left = max(left, p.redis.Admin.PTTL(t.Context(), lock).Val())
		}
		hold.Release()
		require.NoError(t, <-loaded)
	}
	require.LessOrEqual(t, left, 100*time.Millisecond)
}

func TestEntriesCostAWriteNothingAndLeaveNothingBehind(t *testing.T) {
	t.Parallel()
	w := worldOn(t, testenv.Database(t), testenv.StartRedis(t).Addr)
	w.stock()
	a := w.start(func(s *setup) { s.TTL = 2 * time.Second })
	client := redis.NewClient(&redis.Options{Addr: w.redisAddr})
	defer client.Close()
	for age := range scaled(1000, 200_000) {
		for range 2 {
			require.NoError(t, a.Find(new([]User), "age < ?", age).Error)
		}
	}
	require.Greater(t, client.DBSize(t.Context()).Val(), int64(10))

	require.NoError(t, client.ConfigResetStat(t.Context()).Err())
	rename(t, a.DB, 1, "anna")
	require.NotRegexp(t, "cmdstat_(scan|keys|unlink|smembers)", client.Info(t.Context(), "commandstats").Val())
	same(a, func(db *gorm.DB, u *[]User) *gorm.DB { return db.Find(u, "age < ?", 30) })

	require.Eventually(t, func() bool {
		return a.cache.Stats().Bytes == 0 && client.DBSize(t.Context()).Val() < 10 // the log, and the watcher's notes
	}, patience, 100*time.Millisecond)
}

func TestRunOfQuickMissesStillFindsWhatOthersHaveLoaded(t *testing.T) {
	t.Parallel()
	w := newShop(t)
	a, b := w.start(), w.start()
	for id := range 100 {
		same(a, byID[User](100+id))
		same(b, byID[User](200+id))
	}
	sent := 0
	for id := range 100 {
		_, statements := same(a, byID[User](200+id))
		sent += statements
	}
	require.Less(t, sent, 16)
}
