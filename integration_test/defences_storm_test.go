package integration_test

import (
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/cacheplugin/cacheplugin"
	"github.com/cacheplugin/cacheplugin/internal/testenv"
)

func TestDefenceHotKeyAcrossExpiries(t *testing.T) {
	t.Parallel()
	callers, expiries, ttl := scaled(40, 1000), scaled(2, 10), time.Duration(scaled(1500, 4000))*time.Millisecond
	w := newShop(t)
	w.exec(`CREATE FUNCTION slowly(name text) RETURNS text LANGUAGE sql AS 'SELECT name FROM pg_sleep(0.2)'`)
	var fleet [4]*instance
	for i := range fleet {
		fleet[i] = w.start(func(s *setup) { s.TTL, s.Functions = ttl, map[string]cacheplugin.Function{"slowly": {Pure: true}} })
	}
	// Waits are the reads that were answered by a load, their own or another's.
	tally := func() (loads int, hits, waits, bypasses uint64) {
		for _, in := range fleet {
			stats := in.cache.Stats()
			loads, hits, waits = loads+in.counter.Count(), hits+stats.MemoryHits, waits+stats.Misses+stats.MergedHits+stats.RedisHits
			bypasses += stats.Bypasses["cache closed"]
		}
		return loads, hits, waits, bypasses
	}
	read := func(caller int) time.Duration {
		var name string
		start := time.Now()
		assert.NoError(t, fleet[caller%len(fleet)].Raw(`SELECT slowly(name) FROM users WHERE id = ?`, 1).Find(&name).Error)
		assert.Equal(t, "ann", name)
		return time.Since(start)
	}
	everyCaller := func(work func(caller int)) {
		var all sync.WaitGroup
		for caller := range callers {
			all.Go(func() { work(caller) })
		}
		all.Wait()
	}

	start := time.Now()
	everyCaller(func(caller int) { read(caller) })
	firstLoads, _, firstWaits, _ := tally()
	longest, end := make([]time.Duration, callers), time.Now().Add(time.Duration(expiries)*ttl)
	everyCaller(func(caller int) {
		for ; time.Now().Before(end); time.Sleep(50 * time.Millisecond) {
			longest[caller] = max(longest[caller], read(caller))
		}
	})

	loads, hits, waits, bypasses := tally()
	t.Logf("%d callers, %d TTLs of %v: %d load at first and %d after; %d hits, %d waits and %d bypasses; the longest read took %v",
		callers, expiries, ttl, firstLoads, loads-firstLoads, hits, waits-firstWaits, bypasses, slices.Max(longest))
	// An entry lives for at least nine tenths of the TTL, and is not refreshed in the first half of that.
	require.LessOrEqual(t, loads-int(bypasses), 1+int(time.Since(start)/(ttl*9/20)))
	require.GreaterOrEqual(t, loads, expiries)
	if scaled(0, 1) == 1 { // in the quick run, a busy machine could outlast the short TTL
		require.Zero(t, waits-firstWaits+bypasses)
	}
}

func TestDefenceAvalancheAndThenNoRedis(t *testing.T) {
	t.Parallel()
	keys, callers, bound := scaled(200, 100_000), scaled(40, 1000), scaled(3, 32)
	server := testenv.StartRedis(t)
	w := worldOn(t, testenv.Database(t), server.Addr, &Company{})
	w.exec(fmt.Sprintf(`INSERT INTO companies (name) SELECT n FROM generate_series(1, %d) n`, keys))
	bounded := func(s *setup) { s.MaxLoads, s.MemoryBytes = bound, 256<<20 }
	fleet := []*instance{w.start(bounded), w.start(bounded)}
	for _, in := range fleet {
		in.pool.SetMaxIdleConns(bound)
	}
	require.NoError(t, fleet[0].cache.Warm(t.Context(), &Company{}, cacheplugin.WarmOptions{}))

	// readAll reads each key once, with whatever was loaded before deadline expired.
	readAll := func(phase string, deadline time.Time, midway func()) (statements int) {
		for _, in := range fleet {
			in.counter.Reset()
		}
		var next atomic.Int64
		var group errgroup.Group
		start, reached := time.Now(), make(chan struct{})
		signal := sync.OnceFunc(func() { close(reached) })
		for caller := range callers {
			group.Go(func() error {
				defer signal()
				db := fleet[caller%len(fleet)].Clauses(cacheplugin.ExpireAt(deadline, 0)).WithContext(t.Context())
				for id := next.Add(1); id <= int64(keys); id = next.Add(1) {
					if id > int64(keys/4) {
						signal()
					}
					var company Company
					if err := db.First(&company, id).Error; err != nil || company.Name != fmt.Sprint(id) {
						return fmt.Errorf("company %d is %q: %w", id, company.Name, err)
					}
				}
				return nil
			})
		}
		<-reached
		midway()
		require.NoError(t, group.Wait())
		peak := 0
		for _, in := range fleet {
			statements, peak = statements+in.counter.Count(), max(peak, in.counter.Peak())
		}
		t.Logf("%s: %d reads by %d callers in %v, %d statements, at most %d at once", phase, keys, callers, time.Since(start), statements, peak)
		require.LessOrEqual(t, peak, bound)
		return statements
	}

	require.Less(t, readAll("warm", time.Now().Add(time.Hour), func() {}), keys/2)
	require.Equal(t, keys, readAll("expired together", justPast(), func() {}))
	require.Greater(t, readAll("Redis killed", justPast(), func() { server.Kill(t) }), keys/2)
	require.Equal(t, keys, readAll("Redis dead", time.Now(), func() {}))
}
