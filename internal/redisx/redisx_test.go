package redisx

import (
	"context"
	"crypto/rand"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/cacheplugin/cacheplugin/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

const patience, lockLease = 30 * time.Second, 2 * time.Second

// A rig is a Batcher on a client that would wait for ever, behind a proxy.
type rig struct {
	*Batcher
	proxy    *testenv.Proxy
	key      string
	failures atomic.Int64
}

func newRig(t *testing.T, timeout time.Duration) *rig {
	t.Parallel()
	r := &rig{proxy: testenv.NewProxy(t, testenv.RedisAddr(t)), key: rand.Text()}
	client := redis.NewClient(&redis.Options{Addr: r.proxy.Addr, ReadTimeout: -1})
	t.Cleanup(func() { _ = client.Close() })
	r.Batcher = NewBatcher(client, timeout, func(error) { r.failures.Add(1) })
	return r
}

func (r *rig) echo(text string) (string, error) {
	echo := redis.NewStringCmd(context.Background(), "echo", text)
	if err := r.Do(context.Background(), r.key, echo); err != nil {
		return "", err
	}
	return echo.Result()
}

func (r *rig) value() string { return r.client.Get(context.Background(), r.key).Val() }

func TestWithinGivesUpOnACallThatIgnoresItsContext(t *testing.T) {
	release := make(chan struct{})
	defer close(release)
	_, err := Within(t.Context(), time.Millisecond, func(context.Context) (int, error) { <-release; return 1, nil })
	assert.ErrorIs(t, err, ErrTimeout)
}

func TestEachCallerOfABatchGetsItsOwnReply(t *testing.T) {
	r := newRig(t, patience)
	var callers sync.WaitGroup
	for i := range 200 {
		callers.Go(func() {
			if i%10 == 0 {
				bad := redis.NewCmd(t.Context(), "get")
				assert.NoError(t, r.Do(t.Context(), r.key, bad))
				assert.ErrorContains(t, bad.Err(), "wrong number of arguments")
			}
			got, err := r.echo(strconv.Itoa(i))
			assert.NoError(t, err)
			assert.Equal(t, strconv.Itoa(i), got)
		})
	}
	callers.Wait()
	assert.Zero(t, r.failures.Load())
}

func TestABatcherRefusesCallsUntilRedisIsBack(t *testing.T) {
	for name, fault := range map[string]func(*testenv.Proxy){"hung": (*testenv.Proxy).Hang, "refused": (*testenv.Proxy).Refuse} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, 200*time.Millisecond)
			for range maxSenders + 1 { // a sender that is stuck must give up its place
				fault(r.proxy)
				_, err := r.echo("lost")
				require.Error(t, err)
				_, err = r.echo("refused")
				require.ErrorIs(t, err, ErrUnavailable)
				r.proxy.Heal()
				require.Eventually(t, func() bool { got, _ := r.echo("back"); return got == "back" }, patience, 10*time.Millisecond)
			}
			assert.Positive(t, r.failures.Load())
		})
	}
}

func TestALockLastsUntilItIsUnlocked(t *testing.T) {
	r := newRig(t, patience)
	lock, err := r.TryLock(r.key, lockLease)
	require.NoError(t, err)
	for end := time.Now().Add(lockLease * 3 / 2); time.Now().Before(end); time.Sleep(50 * time.Millisecond) {
		companion := redis.NewStringCmd(t.Context(), "echo", "answered")
		_, err = r.TryLock(r.key, lockLease, companion)
		require.ErrorIs(t, err, ErrTaken)
		require.Equal(t, "answered", companion.Val())
	}
	lock.Unlock()
	lock.Unlock()
	require.Eventually(t, func() bool { return r.value() == "" }, patience, time.Millisecond)
}

func TestUnlockLeavesTheLockOfAnotherHolder(t *testing.T) {
	r := newRig(t, patience)
	lock, err := r.TryLock(r.key, lockLease)
	require.NoError(t, err)
	require.NoError(t, r.client.Set(t.Context(), r.key, "another", time.Minute).Err())
	done := r.key + ":done"
	lock.Unlock(redis.NewStatusCmd(t.Context(), "set", done, 1, "ex", 60))
	require.Eventually(t, func() bool { return r.client.Exists(t.Context(), done).Val() == 1 }, patience, time.Millisecond)
	lock.mu.Lock() // held until the release has been answered
	defer lock.mu.Unlock()
	assert.Equal(t, "another", r.value())
}

// SET NX runs, its reply is lost, and go-redis sends it again. If that counted as
// taken, every reader would wait out a lock that nobody holds.
func TestALockIsNotTakenByItsOwnRetry(t *testing.T) {
	r := newRig(t, patience)
	dropped := r.proxy.DropReply(r.key)
	lock, err := r.TryLock(r.key, lockLease)
	require.NoError(t, err)
	<-dropped
	lock.Unlock()
	require.Eventually(t, func() bool { return r.value() == "" }, patience, time.Millisecond)
}

func TestJunkUnderALocksNameIsNoHolder(t *testing.T) {
	r := newRig(t, patience)
	require.NoError(t, r.client.Set(t.Context(), r.key, "junk", time.Minute).Err())
	_, err := r.TryLock(r.key, lockLease)
	require.ErrorIs(t, err, errNotALock)
}

func TestAVaultOpensOnlyWhatItSealed(t *testing.T) {
	secret, id, other := &[32]byte{1}, &[32]byte{2}, &[32]byte{3}
	vault := NewVault("prefix:", secret, id)
	sealed := vault.Seal([]byte("a row"))
	assert.NotContains(t, string(sealed), "a row")
	plain, ok := vault.Open(sealed)
	assert.True(t, ok)
	assert.Equal(t, "a row", string(plain))

	for _, foreign := range []Vault{NewVault("prefix:", other, id), NewVault("prefix:", secret, other)} {
		assert.NotEqual(t, vault.Name, foreign.Name)
		_, ok := foreign.Open(sealed)
		assert.False(t, ok)
	}
	for i := range sealed {
		_, cut := vault.Open(sealed[:i])
		sealed[i] ^= 1
		_, flipped := vault.Open(sealed)
		sealed[i] ^= 1
		assert.False(t, cut || flipped, "byte %d", i)
	}
}
