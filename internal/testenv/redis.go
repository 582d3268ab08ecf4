package testenv

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"
)

// Redis is a native Redis that belongs to one test, which may break it.
type Redis struct {
	// Addr is the server's host:port. It stays the same across restarts.
	Addr string
	// Admin is a client for the test's own commands, such as SAVE and FLUSHALL.
	Admin *redis.Client

	daemon *daemon
	args   []string
	paused bool
}

// StartRedis starts a server with the given redis-server arguments. It takes
// a snapshot only when told to, and is removed when the test ends.
func StartRedis(t testing.TB, args ...string) *Redis {
	t.Helper()
	d := testDaemon(t, "redis", syscall.SIGKILL)
	r := &Redis{
		Addr:   d.addr(),
		Admin:  redis.NewClient(&redis.Options{Addr: d.addr(), Protocol: 2, ContextTimeoutEnabled: true}),
		daemon: d,
		args:   append([]string{"--repl-diskless-sync-delay", "0"}, args...),
	}
	t.Cleanup(func() { require.NoError(t, r.Admin.Close()) })
	r.Start(t)
	return r
}

// Start starts a killed server on the same port, from its last snapshot.
func (r *Redis) Start(t testing.TB) {
	t.Helper()
	require.NoError(t, launchRedis(context.Background(), r.daemon, r.args))
}

// Kill ends the server with no chance to save.
func (r *Redis) Kill(t testing.TB) {
	t.Helper()
	require.NoError(t, r.daemon.stop(syscall.SIGKILL))
	r.paused = false
}

// Pause freezes the server: connections open, but nothing is answered.
func (r *Redis) Pause(t testing.TB) {
	t.Helper()
	require.NoError(t, r.daemon.process.Signal(syscall.SIGSTOP))
	r.paused = true
}

// Resume undoes Pause. The server then runs what was sent meanwhile.
func (r *Redis) Resume(t testing.TB) {
	t.Helper()
	require.NoError(t, r.daemon.process.Signal(syscall.SIGCONT))
	r.paused = false
}

func (r *Redis) do(t testing.TB, command ...any) {
	t.Helper()
	require.NoError(t, r.Admin.Do(t.Context(), command...).Err())
}

// reports returns an error unless the reply to a command such as INFO has all
// the lines.
func (r *Redis) reports(ctx context.Context, command string, lines ...string) error {
	var args []any
	for word := range strings.FieldsSeq(command) {
		args = append(args, word)
	}
	reply, err := r.Admin.Do(ctx, args...).Text()
	if err != nil {
		return err
	}
	for _, line := range lines {
		if !slices.Contains(strings.Fields(reply), line) {
			return fmt.Errorf("%s on %s lacks %s", command, r.Addr, line)
		}
	}
	return nil
}

func (r *Redis) isMaster(ctx context.Context) error {
	return r.reports(ctx, "INFO replication", "role:master")
}

func (r *Redis) follows(ctx context.Context, master *Redis) error {
	return r.reports(ctx, "INFO replication", "master_port:"+master.daemon.port, "master_link_status:up")
}

// redisGroup is the servers of one deployment.
type redisGroup []*Redis

func (g redisGroup) addrs() (addrs []string) {
	for _, r := range g {
		addrs = append(addrs, r.Addr)
	}
	return addrs
}

// live leaves out the servers that the test has killed or paused.
func (g redisGroup) live() redisGroup {
	return slices.DeleteFunc(slices.Clone(g), func(r *Redis) bool { return r.paused || !r.daemon.running() })
}

// agreedMaster waits until all live voters name the same live master in g.
func (g redisGroup) agreedMaster(t testing.TB, voters redisGroup, vote func(context.Context, *Redis) (addr string, err error)) (master *Redis) {
	t.Helper()
	await(t, func(ctx context.Context) error {
		var votes []string
		for _, voter := range voters.live() {
			addr, err := vote(ctx, voter)
			if err != nil {
				return err
			}
			votes = append(votes, addr)
		}
		votes = slices.Compact(votes)
		for _, master = range g.live() {
			if slices.Equal(votes, []string{master.Addr}) {
				return master.isMaster(ctx)
			}
		}
		return fmt.Errorf("no one live master among %v", votes)
	})
	return master
}

// replicaOf waits until a live server in g is in step with master.
func (g redisGroup) replicaOf(t testing.TB, master *Redis) (replica *Redis) {
	t.Helper()
	await(t, func(ctx context.Context) error {
		for _, replica = range g.live() {
			if replica.follows(ctx, master) == nil {
				return nil
			}
		}
		return fmt.Errorf("%s has no replica", master.Addr)
	})
	return replica
}
