package engine

import (
	"time"

	"github.com/cacheplugin/cacheplugin/consistency"
)

// Options are the settings of one read.
type Options struct {
	Skip      bool
	TTL       time.Duration
	Stale     time.Duration
	ExpireAt  time.Time
	Spread    time.Duration
	NotBefore consistency.Time // an entry that was loaded earlier is reloaded
	Eager     bool             // cache on first sight, however many misses came before
	Impatient bool             // fail with store.ErrBusy rather than load after a long wait
	Rowwise   bool             // the order of the rows does not matter, so a list of keys may be cached key by key
	Trail     *Trail           // notes what the read depends on
	Priming   *Priming         // makes a rowwise read a warm-up
}

// byRow reports whether a list of keys is cached key by key. A copy and a
// deadline belong to a whole result.
func (o *Options) byRow() bool { return o.Rowwise && o.Stale == 0 && o.Spread == 0 }
