//go:build unix

// Package chaos runs applications in separate processes against real servers,
// breaks their links, the servers and the processes, and checks with porcupine
// that what they read and wrote is linearizable. The seed fixes the faults and
// each process's choices, but not their interleaving.
package chaos

import (
	"flag"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/cacheplugin/cacheplugin/internal/testenv"
)

var (
	seed       = flag.Uint64("chaos.seed", 1, "the seed")
	processes  = flag.Int("chaos.processes", 4, "the number of processes, at least 2")
	keys       = flag.Int64("chaos.keys", registers, "how many of the registers to use")
	repeats    = flag.Int("chaos.repeats", 60, "how often a reader repeats each query")
	calm       = flag.Duration("chaos.calm", 3*time.Second, "how long to run before the first fault")
	only       = flag.String("chaos.only", "one-slow-loads,redis-flushed,one-cut-off,one-killed,postgres-reply-lost", "the faults to choose from; empty for all")
	faultCount = flag.Int("chaos.faults", 5, "how many faults to inject")
	operations = flag.Int("chaos.operations", 0, "go on until this many calls were made, and check what only a long run shows")
	pause      = flag.Duration("chaos.pause", 25*time.Millisecond, "the mean pause after a write or a burst of reads")
	roundTrip  = flag.Duration("chaos.rtt", 0, "the round trip to add on the way to Redis")
)

// timeToCheck is kept from the test's timeout, so that a slow run is still checked.
const timeToCheck = 90 * time.Second

func TestMain(m *testing.M) {
	orders := os.Getenv(workerVariable)
	if orders == "" {
		testenv.Main(m)
	} else if err := work(orders); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

// An episode is one fault, up to the moment when the next may begin.
type episode struct {
	fault
	began, healed, resumed, ended time.Duration
	// At its end:
	goroutines, heap, redisKeys int64
}

func TestChaos(t *testing.T) {
	chosen := chosenFaults(t)
	require.GreaterOrEqual(t, *processes, 2)
	require.True(t, 0 < *keys && *keys <= registers, "-chaos.keys must be from 1 to %d", registers)
	f := newFleet(t)
	f.awaitHits()
	f.command("config", "resetstat")
	episodes := []episode{f.run(fault{"none", func(f *fleet) { time.Sleep(*calm); f.reportLoad() }})}
	for i := 0; i < *faultCount || f.history.operations() < *operations; i++ {
		if deadline, ok := t.Deadline(); ok && time.Until(deadline) < timeToCheck {
			t.Error("the run was cut short by the test's timeout")
			break
		}
		if i%len(chosen) == 0 {
			f.random.Shuffle(len(chosen), func(a, b int) { chosen[a], chosen[b] = chosen[b], chosen[a] })
		}
		episodes = append(episodes, f.run(chosen[i%len(chosen)]))
	}
	f.stop()

	h := f.history
	reads := h.counts[hit] + h.counts[miss]
	t.Logf("seed %d: %d processes, %d faults, %d operations in %v; %d writes; %.1f%% of reads hit; %d calls failed",
		*seed, *processes, len(episodes)-1, h.operations(), (clock() - episodes[0].began).Round(time.Second),
		h.counts[write], 100*float64(h.counts[hit])/float64(reads), len(h.failures))
	f.reportTimes(episodes)

	violations := h.check(f.freezes)
	assert.Zero(t, len(violations), strings.Join(violations[:min(len(violations), 3)], "\n"))
	assert.Positive(t, h.counts[write])
	for _, failed := range h.failures {
		require.True(t, slices.ContainsFunc(episodes, func(e episode) bool {
			return e.failsCalls() && e.began < failed.ended && failed.began < e.ended
		}), "the call that ended at %v failed while PostgreSQL was well:\n%s", failed.ended, &f.complaints)
	}
	if *operations > 0 {
		assert.GreaterOrEqual(t, 2*h.counts[hit], reads, "hits")
		assertFlat(t, "goroutines", episodes, func(e episode) int64 { return e.goroutines })
		assertFlat(t, "live heap", episodes, func(e episode) int64 { return e.heap })
		assertFlat(t, "Redis keys", episodes, func(e episode) int64 { return e.redisKeys })
	}
}

func chosenFaults(t *testing.T) (chosen []fault) {
	if *only == "" {
		return slices.Clone(faults)
	}
	for name := range strings.SplitSeq(*only, ",") {
		at := slices.IndexFunc(faults, func(f fault) bool { return f.name == name })
		require.NotEqual(t, -1, at, "there is no fault %q", name)
		chosen = append(chosen, faults[at])
	}
	return chosen
}

func (f *fleet) run(fault fault) episode {
	e := episode{fault: fault, began: clock()}
	f.t.Logf("%v: %s", e.began, fault.name)
	fault.inject(f)
	for _, p := range f.processes {
		p.heal()
	}
	e.healed = clock()
	e.resumed = f.awaitHits()
	e.ended = clock()

	var err error
	e.redisKeys, err = f.redis.Admin.DBSize(f.t.Context()).Result()
	require.NoError(f.t, err)
	f.history.mu.Lock()
	defer f.history.mu.Unlock()
	e.goroutines, e.heap = int64(f.history.lastUsage[0].key), f.history.lastUsage[0].value
	return e
}

// assertFlat compares the medians of the run's quarters. The first includes warming up.
func assertFlat(t *testing.T, name string, episodes []episode, measure func(episode) int64) {
	var quarters [4][]int64
	for i, e := range episodes {
		quarters[4*i/len(episodes)] = append(quarters[4*i/len(episodes)], measure(e))
	}
	var medians []int64
	for _, quarter := range quarters {
		medians = append(medians, median(quarter))
	}
	t.Logf("%s, by quarter of the run: %v", name, medians)
	assert.LessOrEqual(t, medians[3], max(medians[0], medians[1])*5/4, name)
}
