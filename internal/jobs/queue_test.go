package jobs

import (
	"context"
	"errors"
	"strconv"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"

	"github.com/cacheplugin/cacheplugin/internal/redisx"
	"github.com/cacheplugin/cacheplugin/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// A bench is a queue with no worker: the test claims and does its jobs.
type bench struct {
	*Queue
	t      *testing.T
	redis  *redis.Client
	failed []error
	gaveUp []string
}

const (
	dueKey      = "db:{q61QrL8v9CsUq5A6Umzvyijc}:jobs1:due"
	payloadsKey = "db:{q61QrL8v9CsUq5A6Umzvyijc}:jobs1:payloads"
)

func (*bench) KeyPrefix() string { return "db:" }
func (*bench) Secret() *[32]byte { return &[32]byte{1} }

func newBench(t *testing.T, handler Handler) *bench {
	b := &bench{t: t, redis: testenv.StartRedis(t).Admin}
	b.Queue = New(Config{
		Redis:   redisx.NewBatcher(b.redis, time.Minute, func(err error) { t.Error(err) }),
		Keyring: func(context.Context) (Keyring, bool) { return b, true },
		Go:      func(func(context.Context)) {},
		Failed:  func(err error) { b.failed = append(b.failed, err) },
		GaveUp:  func(query string) { b.gaveUp = append(b.gaveUp, query) },
	})
	b.Handle("known", handler)
	return b
}

func (b *bench) ids() []string { return b.redis.ZRange(b.t.Context(), dueKey, 0, -1).Val() }

// pass brings every job d nearer.
func (b *bench) pass(d time.Duration) {
	_, err := b.redis.Pipelined(b.t.Context(), func(p redis.Pipeliner) error {
		for _, id := range b.ids() {
			p.ZIncrBy(b.t.Context(), dueKey, -float64(d.Milliseconds()), id)
		}
		return nil
	})
	require.NoError(b.t, err)
}

func (b *bench) step() bool {
	j, ok := b.claim(b.t.Context(), b)
	if ok {
		b.do(b.t.Context(), b, j)
	}
	return ok
}

func TestTheFormatIsThatOfVersion1(t *testing.T) {
	b := newBench(t, func(context.Context, []byte) error { return nil })
	b.Add(t.Context(), "known", []byte("42"))
	require.ElementsMatch(t, []string{dueKey, payloadsKey}, b.redis.Keys(t.Context(), "*").Val())
	require.Equal(t, []string{"2n4rN1C__UPqVqC5no4OYtM6.TNVUiAC4YA9AZ-uq0iK2KWhP"}, b.ids())
	require.Positive(t, b.redis.PTTL(t.Context(), payloadsKey).Val())
}

func TestAJobOutlivesTheProcessThatClaimedIt(t *testing.T) {
	var done []string
	b := newBench(t, func(_ context.Context, arguments []byte) error { done = append(done, string(arguments)); return nil })
	b.Add(t.Context(), "unknown", []byte("1"))
	b.Add(t.Context(), "known", []byte("2"))
	_, ok := b.claim(t.Context(), b)
	require.True(t, ok)
	b.Add(t.Context(), "known", []byte("2"))
	require.False(t, b.step(), "it was claimed twice")
	b.pass(lease)
	require.True(t, b.step())
	require.Equal(t, []string{"2"}, done)
	require.Len(t, b.ids(), 1, "the other is for a process that knows its query")
}

func TestAJobIsTriedOnlySoOften(t *testing.T) {
	attempts := 0
	b := newBench(t, func(context.Context, []byte) error { attempts++; return errors.New("no") })
	b.Add(t.Context(), "known", []byte("1"))
	for b.step() {
		b.pass(time.Minute)
	}
	require.Equal(t, maxAttempts, attempts)
	require.Equal(t, []string{"known"}, b.gaveUp)
	require.Zero(t, b.redis.DBSize(t.Context()).Val())
}

func TestTheQueueIsBounded(t *testing.T) {
	b := newBench(t, func(context.Context, []byte) error { return nil })
	for i := range capacity + 1 {
		b.Add(t.Context(), "unknown", []byte(strconv.Itoa(i)))
	}
	b.Add(t.Context(), "known", make([]byte, maxArguments+1))
	require.Equal(t, []error{errFull, errTooLarge}, b.failed)
	require.Len(t, b.ids(), capacity)

	b.pass(patience)
	b.Add(t.Context(), "known", []byte("1"))
	require.Len(t, b.ids(), 1, "jobs that nobody knows stay for ever")
}

func TestADamagedJobIsDropped(t *testing.T) {
	b := newBench(t, func(context.Context, []byte) error { t.Error("it ran"); return nil })
	b.Add(t.Context(), "known", []byte("1"))
	b.Add(t.Context(), "known", []byte("2"))
	ids := b.ids()
	b.redis.HSet(t.Context(), payloadsKey, ids[0], b.redis.HGet(t.Context(), payloadsKey, ids[1]).Val())
	b.redis.HDel(t.Context(), payloadsKey, ids[1])
	b.step()
	b.step()
	require.Zero(t, b.redis.DBSize(t.Context()).Val())
}
