package engine

import (
	"encoding/binary"
	"sync/atomic"

	"github.com/cacheplugin/cacheplugin/internal/store"
)

// coldAfter misses in a row, a statement's keys are cached only on their second
// sighting. A comparison with the current time then costs no lock and no entry.
const coldAfter = 256

// sightings remembers recent keys, approximately, in fixed memory.
type sightings [1 << 18]atomic.Uint32

func (e *Engine) worthCaching(q *Query, key *store.Key) bool {
	if q.misses.Load() < coldAfter || q.Options.Eager {
		return true
	}
	fingerprint := binary.LittleEndian.Uint32(key[4:])
	return e.sightings[binary.LittleEndian.Uint32(key[:])%uint32(len(e.sightings))].Swap(fingerprint) == fingerprint
}
