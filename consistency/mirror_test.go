package consistency

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func fenceID(n int) string { return fmt.Sprintf("%0*d", fenceIDSize, n) }

// feed appends a record to a mirror's log.
func (m *mirror) feed(kind string, fence int, changes *Changes) {
	seq := m.position.Load() + 1
	m.apply(seq, kind+fenceID(fence)+changes.encode())
	m.position.Store(seq)
}

func viewOf(m *mirror) View { return View{mirror: m, lease: &lease{Grant: Grant{Epoch: 1}}} }

// reaches is the plain statement of what the slots compute.
func reaches(changes *Changes, dep Dependency) bool {
	for table, covered := range changes.Tables {
		if table == dep.Table {
			at := indexColumn(covered, dep.Column)
			return at < 0 || slices.ContainsFunc(dep.Values, func(v Tag) bool { return slices.Contains(covered[at].Values, v) })
		}
	}
	return changes.Everything()
}

func TestAnEntryIsValidExactlyWhileNoWriteReachesIt(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	someTable := func() Tag { return TableTag(strconv.Itoa(random.IntN(3))) }
	someKeys := func(table Tag, column int) Keys {
		return keysOf(table.Sub(strconv.Itoa(column)), strconv.Itoa(random.IntN(4)))
	}
	for range 40 {
		m := newMirror("history", 0, nil)
		var log []*Changes
		open := map[int]*Changes{}
		for range 60 {
			fence := random.IntN(3)
			changes := open[fence]
			if changes != nil {
				delete(open, fence)
				m.feed(kindLift, fence, changes)
			} else {
				table := someTable()
				var covered []Keys
				for _, column := range random.Perm(3)[:random.IntN(4)] {
					covered = append(covered, someKeys(table, column))
				}
				if changes = written(table, covered...); random.IntN(30) == 0 {
					changes.AddEverything()
				}
				open[fence] = changes
				m.feed(kindFence, fence, changes)
			}
			log = append(log, changes)

			for range 20 {
				dep := Dependency{Table: someTable()}
				if column := random.IntN(4); column < 3 {
					dep.Keys = someKeys(dep.Table, column)
				}
				stamp := max(0, len(log)-random.IntN(4))
				want := !slices.ContainsFunc(log[stamp:], func(c *Changes) bool { return reaches(c, dep) })
				for _, fenced := range open {
					want = want && !reaches(fenced, dep)
				}
				require.Equal(t, want, viewOf(m).Valid(Stamp{1, uint64(stamp)}, []Dependency{dep}))
			}
		}
	}
}

func TestStampsBeforeTheFloorOrOfAnotherEpochAreInvalid(t *testing.T) {
	view := viewOf(newMirror("history", 7, nil))
	for stamp, want := range map[Stamp]bool{{1, 7}: true, {1, 6}: false, {2, 7}: false, {}: false} {
		assert.Equal(t, want, view.Valid(stamp, nil), "%+v", stamp)
		assert.Equal(t, want, view.SchemaValid(stamp), "%+v", stamp)
	}
}

// A new mirror is told of the open fences, and then replays the records that opened them.
func TestAFenceThatIsReplayedCountsOnce(t *testing.T) {
	m, changes := newMirror("history", 0, nil), written(users)
	deps := []Dependency{{Table: users}}
	m.feed(kindFence, 1, changes)
	m.feed(kindFence, 1, changes)
	m.feed(kindLift, 2, changes)
	assert.False(t, viewOf(m).Valid(viewOf(m).Stamp(), deps), "the lift of another fence")
	m.feed(kindLift, 1, changes)
	assert.True(t, viewOf(m).Valid(viewOf(m).Stamp(), deps))
	assert.Empty(t, m.holds)
}

func TestAMalformedRecordInvalidatesEverything(t *testing.T) {
	m := newMirror("history", 0, nil)
	m.apply(1, "junk")
	assert.False(t, viewOf(m).Valid(Stamp{1, 0}, nil))
	assert.False(t, viewOf(m).SchemaValid(Stamp{1, 0}))
}

func TestATrackedValueIsUnwrittenUntilAFenceNamesIt(t *testing.T) {
	m := newMirror("history", 0, []Tag{id})
	view, changes := viewOf(m), written(users, keysOf(id, "1"))
	one, two := Dependency{users, keysOf(id, "1")}, Dependency{users, keysOf(id, "2")}
	before := view.Stamp()
	m.feed(kindFence, 1, changes)
	during := view.Stamp()
	assert.False(t, view.Unwritten(during, one), "a scan may miss what is being committed")
	m.feed(kindLift, 1, changes)
	assert.False(t, view.Unwritten(during, one))
	assert.True(t, view.Unwritten(before, two))

	assert.Zero(t, view.Forget(view.Stamp(), id))
	assert.False(t, view.Complete(before, two), "what was forgotten")
	after := view.Stamp()
	assert.True(t, view.Unwritten(after, one))
	m.feed("D", 2, written(users))
	assert.False(t, view.Complete(after, two), "rows that are not known")
}
