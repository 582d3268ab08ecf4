package consistency

import (
	"crypto/rand"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/cacheplugin/cacheplugin/internal/redisx"
	"github.com/cacheplugin/cacheplugin/internal/testenv"
)

// A caller runs the script by hand, and follows the log.
type caller struct {
	t      *testing.T
	client *redis.Client
	logCall
}

func newCaller(t *testing.T, addr string) *caller {
	client := redis.NewClient(&redis.Options{Addr: addr})
	t.Cleanup(func() { _ = client.Close() })
	return &caller{t, client, logCall{database: rand.Text(), holder: "first..."}}
}

func (c caller) another() *caller {
	c.logCall = logCall{database: c.database, holder: "second.."}
	return &c
}

func (c *caller) call(operations ...any) logReply {
	c.t.Helper()
	c.operations = operations
	reply, err := c.run(c.t.Context(), redisx.Limit(c.client, time.Minute))
	require.NoError(c.t, err)
	c.history, c.position = reply.history, reply.after+uint64(len(reply.records))
	return reply
}

func (c *caller) fence(n int, changes string) logReply {
	return c.call(kindFence+fenceID(n), "-000000001"+changes)
}
func (c *caller) lift(n int) logReply  { return c.call(kindLift+fenceID(n), "") }
func (c *caller) renew(n int) logReply { return c.call(kindRenew+fenceID(n), "") }

func (c *caller) key(name string) string {
	return KeyPrefix(c.database) + "{" + c.database + "}:" + name
}

func TestOperationsThatRunTwiceCountOnce(t *testing.T) {
	c := newCaller(t, testenv.RedisAddr(t))
	assert.Equal(t, []string{"F" + fenceID(1) + "x"}, c.fence(1, "x").records)
	assert.Empty(t, c.fence(1, "x").records)
	assert.Equal(t, []string{"L" + fenceID(1) + "x"}, c.lift(1).records)
	assert.Empty(t, c.lift(1).records)
}

func TestALaterCommitTakesOverAPendingSecondDelete(t *testing.T) {
	c := newCaller(t, testenv.RedisAddr(t))
	const minute, hour = "0000060000", "0003600000"
	var dueAt []float64
	for n, value := range []string{minute + "x", minute + "x", minute + "y", hour + "x"} {
		c.call(kindFence+fenceID(n), value)
		c.lift(n)
		dueAt = append(dueAt, c.client.ZScore(t.Context(), c.key("due"), "D000000"+minute+"x").Val())
	}
	assert.EqualValues(t, 3+1, c.client.ZCard(t.Context(), c.key("due")).Val(), "with the history")
	assert.Less(t, dueAt[0], dueAt[1])
	assert.Equal(t, dueAt[1], dueAt[3], "other changes, or another delay, must not put it off")
}

func TestMoreSecondDeletesThanOneCallDoes(t *testing.T) {
	c := newCaller(t, testenv.RedisAddr(t))
	const commits = 9000
	var operations []any
	for n := range commits {
		operations = append(operations, kindFence+fenceID(n), "0000000000"+fenceID(n), kindLift+fenceID(n), "")
	}
	history := c.call(operations...).history
	for deadline := now() + time.Minute; c.position < 3*commits; require.Less(t, now(), deadline) {
		require.Equal(t, history, c.call().history)
	}
	assert.EqualValues(t, 1, c.client.ZCard(t.Context(), c.key("due")).Val())
}

func TestAFenceThatArrivesAfterItsLiftExpires(t *testing.T) {
	t.Parallel()
	c := newCaller(t, testenv.RedisAddr(t))
	c.lift(1)
	c.fence(1, "x")
	for deadline := now() + 5*FenceLease; len(c.call().records) == 0; time.Sleep(50 * time.Millisecond) {
		require.Less(t, now(), deadline)
	}
	assert.Empty(t, c.another().call().open)
	assert.Equal(t, []string{fenceID(1)}, c.renew(1).lost, "renewing must not bring it back")
}

func TestLostOrDamagedStateIsNeverSilence(t *testing.T) {
	for name, damage := range map[string]func(c *caller) []any{
		"head lost":     func(c *caller) []any { return []any{"del", c.key("head")} },
		"due lost":      func(c *caller) []any { return []any{"del", c.key("due")} },
		"head replaced": func(c *caller) []any { return []any{"set", c.key("head"), "junk"} },
		"log replaced":  func(c *caller) []any { return []any{"set", c.key("log"), "junk"} },
		"due replaced":  func(c *caller) []any { return []any{"set", c.key("due"), "junk"} },
		"log too long":  func(c *caller) []any { return []any{"rpush", c.key("log"), "junk"} },
		"field lost":    func(c *caller) []any { return []any{"hdel", c.key("head"), "seq"} },
		"rolled back":   func(c *caller) []any { return []any{"hset", c.key("head"), "seq", 0} },
		"other server":  func(c *caller) []any { return []any{"hset", c.key("head"), "server", "0"} },
	} {
		t.Run(name, func(t *testing.T) {
			reader := newCaller(t, testenv.RedisAddr(t))
			before := reader.fence(1, "x")
			reader.another().fence(2, "y")
			require.NoError(t, reader.client.Do(t.Context(), damage(reader)...).Err())
			after := reader.renew(1)
			assert.NotEqual(t, before.history, after.history)
			assert.True(t, after.restart)
			assert.Equal(t, after.history, reader.call().history)
		})
	}
}

func TestALostLogIsAGapThatKeepsTheOpenFences(t *testing.T) {
	reader := newCaller(t, testenv.RedisAddr(t))
	history := reader.call().history
	reader.another().fence(1, "x")
	require.NoError(t, reader.client.Del(t.Context(), reader.key("log")).Err())
	reply := reader.call()
	assert.Equal(t, history, reply.history)
	assert.True(t, reply.restart)
	assert.EqualValues(t, 1, reply.after)
	assert.Equal(t, []string{"F" + fenceID(1) + "x"}, reply.open)
}

func TestTheLogIsBoundedInBytes(t *testing.T) {
	reader := newCaller(t, testenv.RedisAddr(t))
	reader.call()
	writer := reader.another()
	for n := range 100 {
		writer.fence(n, strings.Repeat("x", 8*MaxKeys))
		writer.lift(n)
	}
	reply := reader.call()
	assert.True(t, reply.restart)
	assert.EqualValues(t, 200, reply.seq)
	assert.Less(t, len(reply.records)*8*MaxKeys, 8_500_000)
	assert.NotEmpty(t, reply.records, "a new process must not start cold")
}

func TestAWriterWaitsOnlyForTheLeasesOfOthers(t *testing.T) {
	reader := newCaller(t, testenv.RedisAddr(t))
	reader.lease = maxReadLease
	writer := reader.another()
	for deadline := now() + time.Minute; ; require.Less(t, now(), deadline) {
		require.Equal(t, maxReadLease, reader.call().lease)
		require.Zero(t, reader.call().wait)
		if wait := writer.call().wait; wait > 0 {
			require.LessOrEqual(t, wait, maxReadLease)
			return
		}
	}
}

func TestTheLogWorksOnAFullRedis(t *testing.T) {
	c := newCaller(t, testenv.StartRedis(t, "--maxmemory", "1").Addr)
	require.ErrorContains(t, c.client.Set(t.Context(), "key", "value", 0).Err(), "OOM")
	assert.Len(t, c.fence(1, "x").records, 1)
}

func TestAWritableReplicaIsRefused(t *testing.T) {
	host, port, _ := strings.Cut(testenv.StartRedis(t).Addr, ":")
	replica := testenv.StartRedis(t, "--replica-read-only", "no")
	require.NoError(t, replica.Admin.Do(t.Context(), "replicaof", host, port).Err())
	_, err := logCall{database: "d", holder: "h"}.run(t.Context(), redisx.Limit(replica.Admin, time.Minute))
	assert.ErrorContains(t, err, "cannot keep its log on a replica")
}

// newFollower has no goroutine: the test runs its rounds.
func newFollower(c *caller) *follower {
	f := &follower{
		client: redisx.Limit(c.client, time.Minute), holder: "follower", timeout: time.Minute,
		database: func() string { return c.database }, failed: func(error) {},
		liftTimer: time.AfterFunc(time.Hour, func() {}),
	}
	f.trusted.Store(new(trust))
	f.contact.Store(new(contact))
	return f
}

func (f *follower) runRound(t *testing.T, fences ...*fence) {
	f.join(func(r *round) { r.fences = fences })
	r, tracked := f.begin()
	require.NoError(t, f.exchange(t.Context(), r, tracked))
	f.end(r)
}

func fenceOn(n int, changes *Changes) *fence {
	return &fence{id: fenceID(n), value: "-000000001" + changes.encode()}
}

func TestAMirrorFollowsALongLogPageByPage(t *testing.T) {
	c := newCaller(t, testenv.RedisAddr(t))
	for n := range 25 {
		var operations []any
		for i := range 100 {
			id := fenceID(100*n + i)
			operations = append(operations, kindFence+id, "-000000001"+written(orders).encode(), kindLift+id, "")
		}
		c.call(operations...)
	}
	f, own := newFollower(c), fenceOn(9999, written(users))
	f.runRound(t, own)
	assert.EqualValues(t, 5001, own.opened.Load().mirror.position.Load())
	assert.Len(t, f.mirror.open, 1)
}

// A writer whose context ends lifts a fence that has not been sent yet. The reads
// and the other writers of that round must not fail for it.
func TestAFenceThatIsLiftedInItsOwnRoundHarmsNobody(t *testing.T) {
	f := newFollower(newCaller(t, testenv.RedisAddr(t)))
	abandoned, wanted := fenceOn(1, written(users)), fenceOn(2, written(orders))
	f.lift(abandoned)
	f.runRound(t, abandoned, wanted)
	assert.Nil(t, abandoned.opened.Load())
	assert.NotNil(t, wanted.opened.Load())
}

func TestOnlyAContendedFenceLingers(t *testing.T) {
	f := newFollower(newCaller(t, testenv.RedisAddr(t)))
	first, second := fenceOn(1, written(users)), fenceOn(2, written(users))
	f.runRound(t, first)
	f.runRound(t, second)
	ended := now()
	f.lift(first)
	f.lift(second)
	assert.False(t, first.lingers)
	assert.GreaterOrEqual(t, second.liftAt, ended+lingerDelay)

	time.Sleep(lingerDelay)
	f.runRound(t)
	assert.Empty(t, f.mirror.open)
	assert.Zero(t, f.unlifted.Load())
}
