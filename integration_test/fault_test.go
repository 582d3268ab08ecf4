package integration_test

import (
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"

	"github.com/cacheplugin/cacheplugin/consistency"
	"github.com/cacheplugin/cacheplugin/internal/testenv"
)

// scenarios are subtests that mostly wait for leases to run out.
type scenarios map[string]func(*testing.T)

// run runs them all at once, which t.Parallel would limit to the number of cores.
func (s scenarios) run(t *testing.T) {
	t.Parallel()
	var running sync.WaitGroup
	for name, scenario := range s {
		running.Go(func() { t.Run(name, scenario) })
	}
	running.Wait()
}

// A pair is two instances of the shop, under a fault.
type pair struct {
	*world
	a, b   *instance
	writes int

	// Only if it has a Redis of its own:
	redis    *testenv.Redis
	toA, toB *testenv.Proxy
}

// defaultTimeout undoes the patience of a setup.
func defaultTimeout(s *setup) { s.RedisTimeout = 0 }

func through(addr string) func(*setup) { return func(s *setup) { s.redisAddr = addr } }

func withClient(t *testing.T, client redis.UniversalClient) func(*setup) {
	t.Cleanup(func() { _ = client.Close() })
	return func(s *setup) { s.Redis = client }
}

// newPair has a Redis of its own. The client of a would wait, and retry, for ever.
func newPair(t *testing.T, changes ...func(*setup)) *pair {
	return pairOn(t, testenv.Database(t), changes...)
}

func pairOn(t *testing.T, dsn string, changes ...func(*setup)) *pair {
	p := &pair{redis: testenv.StartRedis(t)}
	p.toA, p.toB = testenv.NewProxy(t, p.redis.Addr), testenv.NewProxy(t, p.redis.Addr)
	p.world = worldOn(t, dsn, p.redis.Addr)
	p.stock()
	stubborn := withClient(t, redis.NewClient(&redis.Options{Addr: p.toA.Addr, ReadTimeout: -1, MaxRetries: 1000}))
	p.a = p.start(append([]func(*setup){defaultTimeout, stubborn}, changes...)...)
	p.b = p.start(append([]func(*setup){defaultTimeout, through(p.toB.Addr)}, changes...)...)
	return p
}

func (p *pair) onBothLinks(apply func(*testenv.Proxy)) func() {
	return func() { apply(p.toA); apply(p.toB) }
}

func (p *pair) admin(args ...any) {
	p.t.Helper()
	require.NoError(p.t, p.redis.Admin.Do(p.t.Context(), args...).Err())
}

func (p *pair) write(writer *instance, id int64) {
	p.t.Helper()
	p.writes++
	rename(p.t, writer.DB, id, fmt.Sprint("write ", p.writes))
}

// exchange has each instance write, and requires that both see it at once.
func (p *pair) exchange() {
	p.t.Helper()
	for id, writer := range []*instance{p.a, p.b} {
		p.write(writer, int64(id+1))
		for _, reader := range []*instance{p.b, p.a, p.b, p.a} {
			same(reader, byID[User](id+1))
		}
	}
}

// warmAll requires right answers until both instances hit on every user.
func (p *pair) warmAll() {
	p.t.Helper()
	for _, in := range []*instance{p.a, p.b} {
		// Polling gently leaves the cores to the other scenarios.
		for deadline := time.Now().Add(patience); !in.cache.Stats().Serving && time.Now().Before(deadline); time.Sleep(50 * time.Millisecond) {
			same(in, byID[User](1))
		}
		for id := range 3 {
			warm(in, byID[User](id+1))
		}
	}
}

// survive requires that no call fails and no read is stale, during a fault and
// after it, and that hits resume. Nobody reads user 3 while the fault lasts.
func (p *pair) survive(inject, heal func()) {
	p.t.Helper()
	p.warmAll()
	inject()
	p.write(p.a, 3)
	p.exchange()
	if heal != nil {
		heal()
	}
	same(p.b, byID[User](3))
	p.warmAll()
	p.exchange()
}

// watch requires right answers for longer than any fence or closure lasts by itself.
func watch(reader *instance, id int64) {
	reader.world.t.Helper()
	for end := time.Now().Add(consistency.FenceLease + consistency.EpochLease + time.Second); time.Now().Before(end); time.Sleep(20 * time.Millisecond) {
		same(reader, byID[User](id))
	}
}

// A journal collects the lines that an operator would see.
type journal struct {
	mu    sync.Mutex
	lines []string
}

func (j *journal) Write(line []byte) (int, error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.lines = append(j.lines, strings.TrimSpace(string(line)))
	return len(line), nil
}

func (j *journal) read() []string {
	j.mu.Lock()
	defer j.mu.Unlock()
	return append([]string(nil), j.lines...)
}

func (j *journal) attach(s *setup) { s.Logger = slog.New(slog.NewTextHandler(j, nil)) }
