//go:build unix

package chaos

import (
	"cmp"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"sort"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/stretchr/testify/require"
)

func median[T cmp.Ordered](values []T) (middle T) {
	if len(values) > 0 {
		middle = slices.Sorted(slices.Values(values))[len(values)/2]
	}
	return middle
}

// reportLoad says what the calm phase cost Redis in calls to the log.
func (f *fleet) reportLoad() {
	stats, err := f.redis.Admin.Info(f.t.Context(), "commandstats").Result()
	require.NoError(f.t, err)
	match := regexp.MustCompile(`cmdstat_evalsha:calls=(\d+),usec=(\d+)`).FindStringSubmatch(stats)
	require.NotNil(f.t, match, stats)
	calls, _ := strconv.ParseFloat(match[1], 64) // digits
	micros, _ := strconv.ParseFloat(match[2], 64)
	f.t.Logf("the log, with no fault: %.0f calls a second from each process, %.0f µs a call, %.1f%% of Redis's time",
		calls/calm.Seconds()/float64(*processes), micros/calls, 100*micros/float64(calm.Microseconds()))
}

// wasStopped reports whether a call's own process was paused under it.
func (f *fleet) wasStopped(e event) bool {
	return slices.ContainsFunc(f.stops, func(s freeze) bool { return s.process == e.process && e.began < s.ended && s.began < e.ended })
}

// reportTimes prints what callers felt of each kind of fault. It asserts nothing,
// because times depend on the machine.
func (f *fleet) reportTimes(episodes []episode) {
	const slowRead, stall = 50 * time.Millisecond, time.Second
	type felt struct {
		read, write, late time.Duration
		slowReads         int
		stalls            map[int16]int
	}
	byEpisode := make([]felt, len(episodes))
	f.history.mu.Lock()
	defer f.history.mu.Unlock()
	for _, events := range append(f.history.byRegister[:], f.history.lateWakes) {
		for _, e := range events {
			at := sort.Search(len(episodes), func(i int) bool { return episodes[i].ended > e.ended })
			if at == len(episodes) || e.began < episodes[0].began || f.wasStopped(e) {
				continue
			}
			switch worst, took := &byEpisode[at], e.ended-e.began; e.kind {
			case hit, miss:
				if worst.read = max(worst.read, took); took > slowRead {
					worst.slowReads++
				}
			case usage:
				worst.late = max(worst.late, took)
			case write:
				if worst.write = max(worst.write, took); took > stall {
					if worst.stalls == nil {
						worst.stalls = map[int16]int{}
					}
					worst.stalls[e.process]++
				}
			}
		}
	}

	type column struct {
		reads, writes, resumes, lates []time.Duration
		slowReads                     []int
		stalls                        int
	}
	byFault := map[string]column{}
	for i, e := range episodes {
		c, worst := byFault[e.name], byEpisode[i]
		c.reads, c.writes = append(c.reads, worst.read), append(c.writes, worst.write)
		c.resumes, c.slowReads = append(c.resumes, e.resumed-e.healed), append(c.slowReads, worst.slowReads)
		c.lates = append(c.lates, worst.late)
		for _, stalls := range worst.stalls {
			c.stalls = max(c.stalls, stalls)
		}
		byFault[e.name] = c
	}

	var out strings.Builder
	table := tabwriter.NewWriter(&out, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "fault\ttimes\tslowest read\treads over 50 ms\tslowest write\tstalls of a process\thits resume\tlatest wake-up")
	spread := func(times []time.Duration) string {
		return fmt.Sprintf("%d / %d", median(times).Milliseconds(), slices.Max(times).Milliseconds())
	}
	for _, name := range slices.Sorted(maps.Keys(byFault)) {
		c := byFault[name]
		fmt.Fprintf(table, "%s\t%d\t%s\t%d\t%s\t%d\t%s\t%s\n",
			name, len(c.reads), spread(c.reads), median(c.slowReads), spread(c.writes), c.stalls, spread(c.resumes), spread(c.lates))
	}
	require.NoError(f.t, table.Flush())
	f.t.Logf("times in ms, as median / worst over the injections:\n%s", &out)
}
