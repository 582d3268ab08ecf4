package engine

import (
	"sync/atomic"
	"time"

	"github.com/cespare/xxhash/v2"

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
	hash := xxhash.Sum64(key[:])
	fingerprint := uint32(hash >> 32)
	return e.sightings[hash%uint64(len(e.sightings))].Swap(fingerprint) == fingerprint
}

// A load that is quicker than quickLoad costs about what asking Redis does. After
// quickRun of them in a row, with nobody else's entry or mutex in sight, only one
// new key in quickRun asks. A stampede on such a key costs one quick load a process.
const (
	quickLoad = time.Millisecond
	quickRun  = 16
)

func (st *Statement) outlook(outdated bool) store.Outlook {
	switch run := st.quickLoads.Load(); {
	case outdated: // it was in demand here, so it may be elsewhere
		return store.MayMiss
	case run > quickRun && run%quickRun != 0:
		return store.WillMiss
	case st.misses.Load() > 1:
		return store.MayMiss
	}
	return store.MayHit
}

func (st *Statement) noteFetch(result *store.Result) {
	if result.Origin == store.Database && result.Entry != nil && result.Entry.Took() < quickLoad {
		st.quickLoads.Add(1)
	} else if st.quickLoads.Load() != 0 {
		st.quickLoads.Store(0)
	}
}
