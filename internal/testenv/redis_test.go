package testenv_test

import (
	"context"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/cacheplugin/cacheplugin/internal/testenv"
)

func briefly(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
	t.Cleanup(cancel)
	return ctx
}

// replicate stores a key on a master and its replica.
func replicate(t *testing.T, master *testenv.Redis, key string) {
	t.Helper()
	conn := master.Admin.Conn()
	defer conn.Close()
	require.NoError(t, conn.Set(t.Context(), key, "value", 0).Err())
	require.EqualValues(t, 1, conn.Wait(t.Context(), 1, time.Minute).Val())
}

func TestRedisPausesAndRestartsFromASnapshot(t *testing.T) {
	t.Parallel()
	server := testenv.StartRedis(t, "--maxmemory-policy", "allkeys-lru")
	assert.Equal(t, "allkeys-lru", server.Admin.ConfigGet(t.Context(), "maxmemory-policy").Val()["maxmemory-policy"])
	require.NoError(t, server.Admin.Set(t.Context(), "key", "old", 0).Err())
	require.NoError(t, server.Admin.Save(t.Context()).Err())

	server.Pause(t)
	require.Error(t, server.Admin.Ping(briefly(t)).Err())
	server.Resume(t)
	require.NoError(t, server.Admin.Set(t.Context(), "key", "new", 0).Err())

	server.Kill(t)
	server.Start(t)
	assert.Equal(t, "old", server.Admin.Get(t.Context(), "key").Val())
}

func TestSentinelFailsOver(t *testing.T) {
	t.Parallel()
	sentinel := testenv.StartSentinel(t)
	first := sentinel.Master(t)
	replicate(t, first, "key")

	second := sentinel.Failover(t)
	assert.NotEqual(t, first.Addr, second.Addr)
	require.Equal(t, first.Addr, sentinel.Replica(t).Addr)
	second.Kill(t)
	assert.Equal(t, first.Addr, sentinel.Master(t).Addr)

	rdb := redis.NewFailoverClient(&redis.FailoverOptions{MasterName: sentinel.MasterName, SentinelAddrs: sentinel.Addrs})
	defer rdb.Close()
	assert.Equal(t, "value", rdb.Get(t.Context(), "key").Val())
}

func TestClusterMovesASlot(t *testing.T) {
	t.Parallel()
	cluster := testenv.StartCluster(t)
	rdb := redis.NewClusterClient(&redis.ClusterOptions{Addrs: cluster.Addrs})
	defer rdb.Close()
	require.NoError(t, rdb.Set(t.Context(), "key", "value", 0).Err())

	from := cluster.Master(t, "key")
	to := cluster.MoveSlot(t, "key")
	assert.ErrorContains(t, from.Admin.Get(t.Context(), "key").Err(), "MOVED")
	assert.Equal(t, "value", to.Admin.Get(t.Context(), "key").Val())
}

func TestClusterFailsOver(t *testing.T) {
	t.Parallel()
	cluster := testenv.StartCluster(t, testenv.WithReplicas())
	first := cluster.Master(t, "key")
	replicate(t, first, "key")

	second := cluster.Failover(t, "key")
	assert.NotEqual(t, first.Addr, second.Addr)
	require.Equal(t, first.Addr, cluster.Replica(t, "key").Addr)
	second.Kill(t)
	assert.Equal(t, "value", cluster.Master(t, "key").Admin.Get(t.Context(), "key").Val())
}
