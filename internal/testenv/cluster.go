package testenv

import (
	"context"
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
)

const (
	clusterMasters = 3
	clusterSlots   = 16384
)

// Cluster is a Redis Cluster of three masters. Its methods name a slot by any
// key in it.
type Cluster struct {
	// Addrs configures a cluster client.
	Addrs []string

	nodes redisGroup
	size  int
}

// A ClusterOption adjusts the cluster that [StartCluster] starts.
type ClusterOption func(*Cluster)

// WithReplicas gives each master a replica, which takes over about three
// seconds after the master stops answering.
func WithReplicas() ClusterOption {
	return func(c *Cluster) { c.size = 2 * clusterMasters }
}

// StartCluster returns once every node serves, and every replica is in step.
func StartCluster(t testing.TB, options ...ClusterOption) *Cluster {
	t.Helper()
	c := &Cluster{size: clusterMasters}
	for _, option := range options {
		option(c)
	}
	for i := range c.size {
		bus, err := freePort()
		require.NoError(t, err)
		node := StartRedis(t, "--cluster-enabled", "yes", "--cluster-port", bus, "--cluster-node-timeout", "2000",
			"--cluster-replica-validity-factor", "0", "--repl-ping-replica-period", "1")
		node.do(t, "CLUSTER", "SET-CONFIG-EPOCH", i+1)
		if i < clusterMasters {
			node.do(t, "CLUSTER", "ADDSLOTSRANGE", i*clusterSlots/clusterMasters, (i+1)*clusterSlots/clusterMasters-1)
		}
		for _, earlier := range c.nodes {
			earlier.do(t, "CLUSTER", "MEET", "127.0.0.1", node.daemon.port, bus)
		}
		c.nodes = append(c.nodes, node)
	}
	c.Addrs = c.nodes.addrs()

	for i, replica := range c.nodes[clusterMasters:] {
		id := nodeID(t, c.nodes[i])
		await(t, func(ctx context.Context) error { return replica.Admin.ClusterReplicate(ctx, id).Err() })
	}
	for _, master := range c.nodes[:c.size-clusterMasters] {
		c.awaitKnown(t, master, c.nodes.replicaOf(t, master))
	}
	c.awaitServing(t)
	return c
}

// Master waits until the nodes agree on a live master for key, and all serve.
// After the old one is killed or paused, that is the wait for the failover.
func (c *Cluster) Master(t testing.TB, key string) *Redis {
	t.Helper()
	return c.owner(t, key, c.nodes)
}

// Replica waits until the master for key has a replica that is in step.
func (c *Cluster) Replica(t testing.TB, key string) *Redis {
	t.Helper()
	return c.nodes.replicaOf(t, c.Master(t, key))
}

// Failover promotes the replica for key without waiting for it to catch up,
// and returns it. It needs [WithReplicas].
func (c *Cluster) Failover(t testing.TB, key string) *Redis {
	t.Helper()
	master, replica := c.Master(t, key), c.Replica(t, key)
	c.awaitKnown(t, master, replica)
	replica.do(t, "CLUSTER", "FAILOVER", "TAKEOVER")
	return c.owner(t, key, redisGroup{replica})
}

// MoveSlot migrates key's slot to another master, as resharding does, and
// returns that master. Keys move one at a time, so clients meet ASK and TRYAGAIN.
func (c *Cluster) MoveSlot(t testing.TB, key string) *Redis {
	t.Helper()
	from := c.Master(t, key)
	others := slices.DeleteFunc(c.nodes.live(), func(node *Redis) bool {
		return node == from || node.isMaster(t.Context()) != nil
	})
	require.NotEmpty(t, others, "no master to move the slot to")
	to, slot := others[0], c.slot(t, key)

	to.do(t, "CLUSTER", "SETSLOT", slot, "IMPORTING", nodeID(t, from))
	from.do(t, "CLUSTER", "SETSLOT", slot, "MIGRATING", nodeID(t, to))
	for {
		keys, err := from.Admin.ClusterGetKeysInSlot(t.Context(), slot, 100).Result()
		require.NoError(t, err)
		if len(keys) == 0 {
			break
		}
		for _, key := range keys {
			from.do(t, "MIGRATE", "127.0.0.1", to.daemon.port, key, 0, patience.Milliseconds(), "REPLACE")
		}
	}
	to.do(t, "CLUSTER", "SETSLOT", slot, "NODE", nodeID(t, to))
	from.do(t, "CLUSTER", "SETSLOT", slot, "NODE", nodeID(t, to))
	return c.owner(t, key, redisGroup{to})
}

// owner waits until all nodes say that one of the candidates serves key.
func (c *Cluster) owner(t testing.TB, key string, candidates redisGroup) *Redis {
	t.Helper()
	slot := c.slot(t, key)
	master := candidates.agreedMaster(t, c.nodes, func(ctx context.Context, node *Redis) (string, error) {
		//nolint:staticcheck // CLUSTER SHARDS lists a failed master beside its successor.
		ranges, err := node.Admin.ClusterSlots(ctx).Result()
		for _, r := range ranges {
			if r.Start <= slot && slot <= r.End {
				return r.Nodes[0].Addr, nil
			}
		}
		return "", err
	})
	c.awaitServing(t)
	return master
}

func (c *Cluster) awaitServing(t testing.TB) {
	t.Helper()
	for _, node := range c.nodes.live() {
		await(t, func(ctx context.Context) error { return node.reports(ctx, "CLUSTER INFO", "cluster_state:ok") })
	}
}

// awaitKnown waits until all nodes know of a replica, or they would not elect it.
func (c *Cluster) awaitKnown(t testing.TB, master, replica *Redis) {
	t.Helper()
	id := nodeID(t, master)
	for _, node := range c.nodes.live() {
		await(t, func(ctx context.Context) error {
			replicas, err := node.Admin.Do(ctx, "CLUSTER", "REPLICAS", id).StringSlice()
			if err == nil && len(replicas) == 0 {
				err = fmt.Errorf("%s does not know the replica %s", node.Addr, replica.Addr)
			}
			return err
		})
	}
}

func (c *Cluster) slot(t testing.TB, key string) int {
	t.Helper()
	slot, err := c.nodes.live()[0].Admin.ClusterKeySlot(t.Context(), key).Result()
	require.NoError(t, err)
	return int(slot)
}

func nodeID(t testing.TB, node *Redis) string {
	t.Helper()
	id, err := node.Admin.ClusterMyID(t.Context()).Result()
	require.NoError(t, err)
	return id
}
