package consistency

import (
	"maps"
	"sync"
)

// MaxTracked is how many written values of one column a process remembers.
// Past it they are dropped, and no earlier stamp is [View.Complete].
const MaxTracked = 1 << 20

// A trackedColumn remembers exactly which values were written, and when. It is
// what the log adds to a filter after the scan that built it.
type trackedColumn struct {
	mu    sync.RWMutex
	floor uint64         // values written up to here are forgotten
	last  map[Tag]uint64 // the last record that named each value
}

func (t *trackedColumn) add(values []Tag, seq uint64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, value := range values {
		t.last[value] = seq
	}
	if len(t.last) > MaxTracked {
		t.floor, t.last = seq, map[Tag]uint64{}
	}
}

// Track makes the node remember the values that are written to a key column,
// from the oldest record that Redis keeps.
func (n *Node) Track(column Tag) { n.follower.track(column) }

// Complete reports whether, in the tracked column of dep, the view knows every
// value that was written after stamp. It ignores the values of dep.
func (v View) Complete(stamp Stamp, dep Dependency) bool {
	dep.Values = nil
	return v.Unwritten(stamp, dep)
}

// Unwritten reports whether none of the values of dep, in a tracked column, was
// written after stamp or is being written. If a scan that began after stamp did
// not find them, they are still absent.
func (v View) Unwritten(stamp Stamp, dep Dependency) bool {
	tracked := v.mirror.tracked[dep.Column]
	if tracked == nil || !v.Valid(stamp, nil) || v.mirror.columnState(&dep) > stamp.Seq {
		return false
	}
	// Fences first: a lift is tracked before it frees its slots.
	for _, value := range dep.Values {
		if v.mirror.valueState(value) > seqMask {
			return false
		}
	}
	tracked.mu.RLock()
	defer tracked.mu.RUnlock()
	for _, value := range dep.Values {
		if tracked.last[value] > stamp.Seq {
			return false
		}
	}
	return tracked.floor <= stamp.Seq
}

// Forget drops the values of a tracked column that were last written up to
// stamp, and returns how many are left.
func (v View) Forget(stamp Stamp, column Tag) (left int) {
	tracked := v.mirror.tracked[column]
	if tracked == nil {
		return 0
	}
	tracked.mu.Lock()
	defer tracked.mu.Unlock()
	if stamp.Epoch == v.lease.Epoch && stamp.Seq > tracked.floor {
		tracked.floor = stamp.Seq
		maps.DeleteFunc(tracked.last, func(_ Tag, seq uint64) bool { return seq <= stamp.Seq })
	}
	return len(tracked.last)
}
