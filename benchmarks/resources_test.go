package benchmarks

import (
	"fmt"
	"regexp"
	"runtime"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/cacheplugin/cacheplugin"
)

// cacheKeys has an instance cache the ids from 1 to n, each as an entry of its own.
func cacheKeys(b *testing.B, in *instance, n int) {
	ids := make([]int64, 1000)
	for done := 0; done < n; done += len(ids) {
		for i := range ids {
			ids[i] = int64(done + i + 1)
		}
		_, err := in.members.GetMany(b.Context(), ids)
		require.NoError(b, err)
	}
}

func liveHeap() float64 {
	runtime.GC()
	var memory runtime.MemStats
	runtime.ReadMemStats(&memory)
	return float64(memory.HeapAlloc) / (1 << 20)
}

// BenchmarkMemoryBound reports how far 10,000,000 keys grow the heap, under the default 64 MiB.
func BenchmarkMemoryBound(b *testing.B) {
	ours := newLab(b).ours(cacheplugin.Config{NoRedisTier: true, EmptyTTL: 5 * time.Minute})
	ours.open(b)
	before := liveHeap()
	cacheKeys(b, ours.instances[0], 10_000_000)
	b.ReportMetric(liveHeap()-before, "heap-MiB")
	b.ReportMetric(float64(ours.instances[0].cache.Stats().Bytes)/(1<<20), "counted-MiB")
}

// BenchmarkWriteAmongEntries compares a write among 1,000,000 entries with one among 1,000.
func BenchmarkWriteAmongEntries(b *testing.B) {
	l, config := newLab(b), cacheplugin.Config{MemoryBytes: 1 << 30, EmptyTTL: 5 * time.Minute}
	many, few := l.ours(config), l.ours(config)
	few.name = "few"
	for s, n := range map[*side]int{many: 1_000_000, few: 1000} {
		s.open(b)
		cacheKeys(b, s.instances[0], n)
	}
	(&race{name: "update", work: func(c *caller) error { return c.update(c.anyID()) }, ours: many, rivals: []rival{{few, 1}}}).run(b)
}

// BenchmarkIdle reports what an instance sends to Redis once it has been idle for a while.
func BenchmarkIdle(b *testing.B) {
	const period = 9 * time.Second
	l := newLab(b)
	ours := l.ours(cacheplugin.Config{})
	ours.open(b)
	time.Sleep(12 * time.Second)
	require.NoError(b, l.redis.Admin.ConfigResetStat(b.Context()).Err())
	time.Sleep(period)
	stats := l.redis.Admin.Info(b.Context(), "stats").Val()
	replies, err := strconv.Atoi(regexp.MustCompile(`total_writes_processed:(\d+)`).FindStringSubmatch(stats)[1])
	require.NoError(b, err)
	b.ReportMetric(float64(replies-1)/period.Seconds()/float64(len(ours.instances)), "calls/s")
}

// BenchmarkStartUp reports the time that db.Use and Ready take on 2,000 tables.
func BenchmarkStartUp(b *testing.B) {
	l := newLab(b)
	plain := l.plain()
	plain.open(b)
	in := plain.instances[0]
	for i := range 2000 {
		require.NoError(b, in.db.Exec(fmt.Sprintf(
			"CREATE TABLE t%d (id bigserial PRIMARY KEY, member_id bigint REFERENCES members, name text UNIQUE, at timestamptz)", i)).Error)
	}
	b.ResetTimer()
	l.ours(cacheplugin.Config{}).install(in)
	b.StopTimer()
}
