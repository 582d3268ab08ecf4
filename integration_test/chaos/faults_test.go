//go:build unix

package chaos

import (
	"strings"
	"syscall"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/cacheplugin/cacheplugin/consistency"
	"github.com/cacheplugin/cacheplugin/internal/testenv"
)

// A fault is over when inject returns and the proxies have been healed.
type fault struct {
	name   string
	inject func(*fleet)
}

// failsCalls reports whether plain GORM would fail calls under the fault too.
func (f fault) failsCalls() bool { return strings.HasPrefix(f.name, "postgres-") }

var faults = []fault{
	{"redis-refused", func(f *fleet) { f.everyLink((*testenv.Proxy).Refuse); f.hold() }},
	{"redis-hung", func(f *fleet) { f.everyLink((*testenv.Proxy).Hang); f.hold() }},
	{"redis-slow", func(f *fleet) { f.everyLink(f.slowDown()); f.hold() }},
	{"redis-paused", func(f *fleet) { f.redis.Pause(f.t); f.hold(); f.redis.Resume(f.t) }},
	{"redis-full", func(f *fleet) { f.squeeze("noeviction") }},
	{"redis-evicting", func(f *fleet) {
		f.squeeze(pick(f, "allkeys-lru", "allkeys-lfu", "allkeys-random", "volatile-lru", "volatile-ttl"))
	}},
	{"redis-flushed", func(f *fleet) { f.command("flushall") }},
	{"redis-scripts-flushed", func(f *fleet) { f.command("script", "flush") }},
	{"redis-old-snapshot", func(f *fleet) { f.command("save"); f.hold(); f.redis.Kill(f.t); f.redis.Start(f.t) }},
	{"redis-key-lost", func(f *fleet) { f.eachKey("*}:"+pick(f, "head", "log", "due"), "del") }},
	{"redis-values-corrupt", func(f *fleet) { f.eachKey("*}", "set", "junk", "ex", 30) }},

	{"one-refused", func(f *fleet) { f.victim().toRedis.Refuse(); f.hold() }},
	{"one-cut-off", func(f *fleet) { f.victim().toRedis.Hang(); f.hold() }},
	{"one-slow", func(f *fleet) { f.slowDown()(f.victim().toRedis); f.hold() }},
	{"one-slow-loads", func(f *fleet) { f.victim().toPostgres.Delay(10 * time.Millisecond); f.hold() }},
	{"one-without-postgres", func(f *fleet) { f.victim().toPostgres.Hang(); f.hold() }},
	{"one-on-another-redis", func(f *fleet) {
		p := f.victim()
		p.kill()
		p.start(f.otherRedis.Addr)
		p.awaitWrite()
		f.hold()
		p.restart()
	}},
	{"one-killed-loading", func(f *fleet) {
		p := f.victim()
		p.toPostgres.Delay(25 * time.Millisecond) // so that it is likely to hold a mutex
		time.Sleep(200 * time.Millisecond)
		p.kill()
		p.heal()
		p.start(p.toRedis.Addr)
	}},
	{"one-killed", func(f *fleet) { f.victim().restart() }},
	{"one-killed-in-outage", func(f *fleet) { f.everyLink((*testenv.Proxy).Hang); f.hold(); f.victim().restart() }},
	{"one-paused", func(f *fleet) { f.victim().freeze(f.between(50*time.Millisecond, consistency.EpochLease)) }},
	{"one-frozen", func(f *fleet) {
		f.freezes = append(f.freezes, f.victim().freeze(consistency.FenceLease+f.between(0, time.Second)))
	}},

	{"epoch-emptied", func(f *fleet) { f.postgres.Exec(f.t, pick(f, "DELETE FROM", "TRUNCATE")+" cacheplugin_epoch") }},
	{"postgres-restarted", func(f *fleet) { f.postgres.Restart(f.t) }},
	{"postgres-crashed", func(f *fleet) { f.postgres.Crash(f.t); f.postgres.Start(f.t) }},
	{"postgres-reply-lost", func(f *fleet) {
		select {
		case <-f.victim().toPostgres.DropReply("COMMIT\x00"):
		case <-time.After(patience):
			f.t.Fatal("no commit came")
		}
	}},
}

func pick(f *fleet, choices ...string) string { return choices[f.random.IntN(len(choices))] }

func (f *fleet) between(low, high time.Duration) time.Duration {
	return low + time.Duration(f.random.Int64N(int64(high-low)))
}

// hold lets a fault last: less than a writer's patience, or past an epoch lease.
func (f *fleet) hold() { time.Sleep(f.between(200*time.Millisecond, 3500*time.Millisecond)) }

func (f *fleet) everyLink(apply func(*testenv.Proxy)) {
	for _, p := range f.processes {
		apply(p.toRedis)
	}
}

func (f *fleet) slowDown() func(*testenv.Proxy) {
	delay := f.between(5*time.Millisecond, 150*time.Millisecond)
	return func(p *testenv.Proxy) { p.Delay(delay) }
}

func (f *fleet) command(args ...any) {
	require.NoError(f.t, f.redis.Admin.Do(f.t.Context(), args...).Err())
}

func (f *fleet) eachKey(pattern, command string, args ...any) {
	names, err := f.redis.Admin.Keys(f.t.Context(), pattern).Result()
	require.NoError(f.t, err)
	require.NotEmpty(f.t, names)
	for _, key := range names {
		f.command(append([]any{command, key}, args...)...)
	}
}

func (f *fleet) squeeze(policy string) {
	f.command("config", "set", "maxmemory-policy", policy, "maxmemory", 1)
	f.hold()
	f.command("config", "set", "maxmemory", 0)
}

// awaitWrite returns once the process, which has just been started, has begun a write.
func (p *process) awaitWrite() {
	require.Eventually(p.t, func() bool {
		p.history.mu.Lock()
		defer p.history.mu.Unlock()
		return p.history.latestLife == p.lives
	}, patience, 10*time.Millisecond)
}

func (p *process) restart() {
	p.kill()
	p.start(p.toRedis.Addr)
}

func (p *process) freeze(d time.Duration) freeze {
	p.signal(syscall.SIGSTOP)
	defer p.signal(syscall.SIGCONT)
	time.Sleep(d / 2) // the signal has taken effect
	middle := clock()
	time.Sleep(d / 2)
	stopped := freeze{p.number, middle, clock()}
	p.stops = append(p.stops, stopped)
	return stopped
}
