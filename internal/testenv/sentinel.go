package testenv

import (
	"context"
	"net"
	"testing"
)

// Sentinel is a Redis master and its replica, watched by three sentinels.
type Sentinel struct {
	// MasterName and Addrs, the sentinels' addresses, configure a failover client.
	MasterName string
	Addrs      []string

	servers, sentinels redisGroup
}

// StartSentinel returns once the sentinels are able to fail over. They do so
// by themselves about two seconds after the master stops answering.
func StartSentinel(t testing.TB) *Sentinel {
	t.Helper()
	master, replica := StartRedis(t), StartRedis(t)
	s := &Sentinel{MasterName: "main", servers: redisGroup{master, replica}}
	replica.do(t, "REPLICAOF", "127.0.0.1", master.daemon.port)
	replica.do(t, "CONFIG", "REWRITE")
	s.servers.replicaOf(t, master)

	for range 3 {
		sentinel := StartRedis(t, "--sentinel")
		// With the stock periods, each discovery takes up to ten seconds.
		sentinel.do(t, "SENTINEL", "DEBUG", "publish-period", 200, "info-period", 500)
		sentinel.do(t, "SENTINEL", "MONITOR", s.MasterName, "127.0.0.1", master.daemon.port, 2)
		sentinel.do(t, "SENTINEL", "SET", s.MasterName, "down-after-milliseconds", 2000, "failover-timeout", 3000)
		s.sentinels = append(s.sentinels, sentinel)
	}
	s.Addrs = s.sentinels.addrs()
	for _, sentinel := range s.sentinels {
		await(t, func(ctx context.Context) error {
			return sentinel.reports(ctx, "INFO sentinel",
				"master0:name="+s.MasterName+",status=ok,address="+master.Addr+",slaves=1,sentinels=3")
		})
	}
	return s
}

// Master waits until the sentinels agree on a live master. After the old one
// is killed or paused, that is the wait for their failover.
func (s *Sentinel) Master(t testing.TB) *Redis {
	t.Helper()
	return s.servers.agreedMaster(t, s.sentinels, s.masterAddr)
}

// Replica waits until the other server is in step with the master.
func (s *Sentinel) Replica(t testing.TB) *Redis {
	t.Helper()
	return s.servers.replicaOf(t, s.Master(t))
}

// Failover has the sentinels promote the replica, and returns it once they all
// name it. The old master accepts writes, and loses them, for a little longer.
func (s *Sentinel) Failover(t testing.TB) *Redis {
	t.Helper()
	replica := s.Replica(t)
	await(t, func(ctx context.Context) error {
		return s.sentinels[0].Admin.Do(ctx, "SENTINEL", "FAILOVER", s.MasterName).Err()
	})
	return redisGroup{replica}.agreedMaster(t, s.sentinels, s.masterAddr)
}

func (s *Sentinel) masterAddr(ctx context.Context, sentinel *Redis) (string, error) {
	addr, err := sentinel.Admin.Do(ctx, "SENTINEL", "GET-MASTER-ADDR-BY-NAME", s.MasterName).StringSlice()
	if err != nil {
		return "", err
	}
	return net.JoinHostPort(addr[0], addr[1]), nil
}
