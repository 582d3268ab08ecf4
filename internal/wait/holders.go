package wait

import "sync/atomic"

// Holders counts who keeps a thing from ending. The zero value is one holder, its maker.
type Holders struct{ others atomic.Int64 }

// Retain adds a holder, unless the last one has let go.
func (h *Holders) Retain() bool {
	for others := h.others.Load(); others >= 0; others = h.others.Load() {
		if h.others.CompareAndSwap(others, others+1) {
			return true
		}
	}
	return false
}

// Release removes a holder, and reports whether it was the last.
func (h *Holders) Release() bool { return h.others.Add(-1) < 0 }
