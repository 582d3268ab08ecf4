// Package benchmarks measures the plugin beside its alternatives; see docs/performance.md.
// Each figure is a ratio within one run, from rounds that alternate between the two sides.
package benchmarks

import (
	"context"
	"flag"
	"fmt"
	"math/rand/v2"
	"runtime"
	"runtime/pprof"
	"slices"
	"sync"
	"testing"
	"time"
)

var (
	rounds    = flag.Int("rounds", 7, "how many times each side of a comparison runs")
	roundTime = flag.Duration("round", 400*time.Millisecond, "how long a round lasts")
	only      = flag.String("only", "", "run only the side of this name, for a profile")
	chartPath = flag.String("chart", "", "draw the targets into this SVG file")
)

// A caller is one goroutine's state. Callers alternate between a side's two instances.
type caller struct {
	*rand.Rand
	*instance
	zipf  *rand.Zipf
	stale int
}

// A race runs the same work on ours and on its rivals.
type race struct {
	name    string
	callers int
	work    func(*caller) error
	// warmUp runs on each instance first. By default, it is a round of the work.
	warmUp func(*caller) error
	// beside runs on each instance, unmeasured, throughout each round.
	beside func(*caller) error
	ours   *side
	rivals []rival
}

// A rival is a side with the ratio that we aim for against it.
type rival struct {
	*side
	target float64
}

// A tally is what one side did in one round, or in all.
type tally struct {
	operations, statements, stale int
	allocations                   uint64
	elapsed                       time.Duration
}

func (t tally) rate() float64 { return float64(t.operations) / t.elapsed.Seconds() }

func (t *tally) add(other tally) {
	t.operations += other.operations
	t.statements += other.statements
	t.stale += other.stale
	t.allocations += other.allocations
	t.elapsed += other.elapsed
}

func (t tally) String() string {
	each := func(n float64) float64 { return n / float64(t.operations) }
	return fmt.Sprintf("%9.0f/s %9.1f µs %7.0f allocs %6.3f statements %5d stale",
		t.rate(), 1e6/t.rate(), each(float64(t.allocations)), each(float64(t.statements)), t.stale)
}

// A result is one line of the table.
type result struct {
	name, rival               string
	target, low, median, high float64
}

func newCaller(s *side, number int) *caller {
	random := rand.New(rand.NewPCG(rand.Uint64(), uint64(number)))
	return &caller{Rand: random, instance: s.instances[number%len(s.instances)], zipf: rand.NewZipf(random, 1.01, 1, rowCount-1)}
}

func (r *race) run(b *testing.B) (results []result) {
	b.Run(r.name, func(b *testing.B) {
		sides := []*side{r.ours}
		for _, rival := range r.rivals {
			sides = append(sides, rival.side)
		}
		sides = slices.DeleteFunc(sides, func(s *side) bool { return *only != "" && s.name != *only })
		for _, s := range sides {
			s.open(b)
			for i := range s.instances {
				if r.warmUp == nil {
					break
				} else if err := r.warmUp(newCaller(s, i)); err != nil {
					b.Fatal(err)
				}
			}
			r.round(b, s)
		}

		totals, rates := make([]tally, len(sides)), make([][]float64, len(sides))
		for range *rounds {
			for i, s := range sides {
				var t tally
				pprof.Do(b.Context(), pprof.Labels("side", s.name), func(context.Context) { t = r.round(b, s) })
				totals[i].add(t)
				rates[i] = append(rates[i], t.rate())
			}
		}
		fmt.Printf("\n%s\n", r.name)
		for i, s := range sides {
			fmt.Printf("  %-8s %s", s.name, totals[i])
			if i > 0 && *only == "" {
				res := compare(r.name, r.rivals[i-1], rates[0], rates[i])
				fmt.Printf("   ours is %.2fx (%.2f to %.2f), target %gx", res.median, res.low, res.high, res.target)
				results = append(results, res)
			}
			fmt.Println()
			if s == r.ours && totals[i].stale > 0 {
				b.Errorf("%d stale reads", totals[i].stale)
			}
		}
		b.ReportMetric(0, "ns/op")
	})
	return results
}

func compare(name string, r rival, ours, theirs []float64) result {
	ratios := make([]float64, len(ours))
	for i := range ours {
		ratios[i] = ours[i] / theirs[i]
	}
	slices.Sort(ratios)
	return result{name, r.name, r.target, ratios[0], ratios[len(ratios)/2], ratios[len(ratios)-1]}
}

func (r *race) round(b *testing.B, s *side) (t tally) {
	runtime.GC()
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	statements := s.statements.Load()

	var mu sync.Mutex
	var running sync.WaitGroup
	over := make(chan struct{})
	repeat := func(c *caller, work func(*caller) error) (done int) {
		for ; ; done++ {
			select {
			case <-over:
				return done
			default:
			}
			if err := work(c); err != nil {
				b.Error(err)
				return done
			}
		}
	}
	start := time.Now()
	time.AfterFunc(*roundTime, func() { close(over) })
	for i := range max(r.callers, 1) {
		running.Go(func() {
			c := newCaller(s, i)
			done := repeat(c, r.work)
			mu.Lock()
			defer mu.Unlock()
			t.add(tally{operations: done, stale: c.stale})
		})
	}
	for i := 0; r.beside != nil && i < len(s.instances); i++ {
		running.Go(func() { repeat(newCaller(s, i), r.beside) })
	}
	running.Wait()

	t.elapsed = time.Since(start)
	runtime.ReadMemStats(&after)
	t.allocations, t.statements = after.Mallocs-before.Mallocs, int(s.statements.Load()-statements)
	return t
}
