// Package differential_test looks for any way in which a program could tell that
// the plugin is there. Each round generates a schema in two databases, one used by
// two cached instances and the other by their plain twins, and makes the same calls
// on both. Values, errors, RowsAffected and the logged SQL must be equal.
//
// DIFFERENTIAL_OPERATIONS sets the length of a run, and DIFFERENTIAL_SEED the seed
// of its first round. With the same settings, -run repeats one round.
package differential_test

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/cacheplugin/cacheplugin/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

const (
	defaultOperations = 8000
	// A run has at least this many rounds, and more once they reach their longest.
	leastRounds  = 4
	longestRound = 20_000
	// workingSet reads are repeated at any one time, so that writes meet live entries.
	workingSet = 24
	// leastHitRate keeps a cache that bypasses everything from passing.
	leastHitRate = 0.35
)

func TestSameAsPlainGORM(t *testing.T) {
	operations, first := setting(t, "DIFFERENTIAL_OPERATIONS", defaultOperations), setting(t, "DIFFERENTIAL_SEED", 1)
	total := &tally{failures: map[string]string{}}
	length := min(max(operations/leastRounds, 1), longestRound)
	t.Run("seed", func(t *testing.T) {
		for seed := first; (seed-first)*length < operations; seed++ {
			t.Run(strconv.FormatUint(seed, 10), func(t *testing.T) {
				t.Parallel()
				playRound(t, seed, int(length), total)
				t.Log("so far:", total)
			})
		}
	})
	require.NotZero(t, total.reads)
	t.Log(total)
	if total.operations >= defaultOperations {
		assert.GreaterOrEqual(t, total.hitRate(), leastHitRate)
		for name, failure := range total.failures {
			assert.Empty(t, failure, "%q only ever fails, so it tests little", name)
		}
	}
}

func setting(t *testing.T, name string, fallback uint64) uint64 {
	text := os.Getenv(name)
	if text == "" {
		return fallback
	}
	n, err := strconv.ParseUint(text, 10, 64)
	require.NoError(t, err, name)
	return n
}

// A menu is kinds of operation, by name.
type menu map[string]func(*call)

// An operation does the same whenever it is run, as its choices come from its seed.
type operation struct {
	name string
	seed uint64
	run  func(*call)
}

func (m menu) draw(r *rand.Rand) operation {
	name := pick(r, slices.Sorted(maps.Keys(m))...)
	return operation{name, r.Uint64(), m[name]}
}

func pick[T any](r *rand.Rand, choices ...T) T { return choices[r.IntN(len(choices))] }

func newRand(seed uint64) *rand.Rand { return rand.New(rand.NewPCG(seed, 0)) }

func playRound(t *testing.T, seed uint64, length int, total *tally) {
	r := newRand(seed)
	app := newApplication(r)
	w := newWorld(t, app.schema, randomMode(r), randomMode(r))

	w.recent = make([]operation, workingSet)
	drawRead := func() operation { return pick(r, app.reads, app.reads, scans).draw(r) }
	for i := range w.recent {
		w.recent[i] = drawRead()
	}
	for range length {
		op, isRead := pick(r, w.recent...), false
		switch n := r.IntN(1000); {
		case r.IntN(length) < 4: // few, as each makes both instances load the catalog
			op = migrations.draw(r)
		case n < 10:
			op = bulkWrites.draw(r)
		case n < 30:
			op = transactions(app.writes).draw(r)
		case n < 110:
			op = app.writes.draw(r)
		case n < 130:
			op = app.dryRuns.draw(r)
		case n < 200:
			op = drawRead()
			w.recent[r.IntN(workingSet)] = op
			fallthrough
		default:
			isRead = true
		}
		total.add(op.name, isRead, w.compare(r.IntN(2), op))
	}
	w.compare(0, operation{name: "every table", run: readEveryTable})
}

func readEveryTable(c *call) {
	for _, table := range tables {
		var rows []string
		c.done(c.db.Raw(fmt.Sprintf("SELECT t::text FROM %s t ORDER BY 1", table)).Scan(&rows), &rows)
	}
}

type tally struct {
	mu                              sync.Mutex
	operations, reads, hits, failed int
	failures                        map[string]string // by kind of operation; "" once it has succeeded
}

func (t *tally) hitRate() float64 { return float64(t.hits) / float64(t.reads) }

func (t *tally) String() string {
	t.mu.Lock()
	defer t.mu.Unlock()
	return fmt.Sprintf("%d operations, of which %d met an error; %d reads, of which %.1f%% sent no statement",
		t.operations, t.failed, t.reads, 100*t.hitRate())
}

func (t *tally) add(name string, isRead bool, v verdict) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.operations++
	if isRead {
		if t.reads++; v.statements == 0 && v.built {
			t.hits++
		}
	}
	if v.failure != "" {
		t.failed++
	}
	if earlier, seen := t.failures[name]; !seen || earlier != "" {
		t.failures[name] = v.failure
	}
}
