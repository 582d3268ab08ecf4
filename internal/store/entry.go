package store

import (
	"encoding/binary"
	"sync/atomic"
	"time"

	"github.com/cacheplugin/cacheplugin/consistency"
	"github.com/cacheplugin/cacheplugin/internal/rowset"
)

// Format is hashed into every Key, so an entry of another version is a miss.
// Change it with the encoding of an entry or of its rows. Only tests assign to it.
var Format = "1"

// A Key identifies a statement with its arguments and its session.
type Key = [32]byte

// An Entry is one cached result.
type Entry struct {
	Rows  rowset.Set
	Deps  []consistency.Dependency
	Stamp consistency.Stamp

	loadedAt consistency.Time
	took     time.Duration
	deadline consistency.Time // zero for none
	keep     time.Duration    // how long the tiers hold it
	bytes    *atomic.Int64    // where its weight is counted

	validAt   atomic.Int64 // when it was last known to be up to date
	refreshAt atomic.Int64 // no refresh starts before

	// Most entries depend on one value, and keep it here: two objects fewer to mark and to fetch.
	onlyDep   [1]consistency.Dependency
	onlyValue [1]consistency.Tag
}

func (e *Entry) dependOn(deps []consistency.Dependency) {
	if e.Deps = deps; len(deps) == 1 && len(deps[0].Values) <= 1 {
		e.onlyDep[0] = deps[0]
		e.onlyDep[0].Values = append(e.onlyValue[:0], deps[0].Values...)
		e.Deps = e.onlyDep[:]
	}
}

// A Lifetime is how old a reader lets an entry be. The reader decides, not the
// loader, so queries and processes with different settings can share entries.
type Lifetime struct {
	TTL, EmptyTTL time.Duration
	Stale         time.Duration    // how far out of date a copy may be
	Deadline      consistency.Time // what is loaded before it expires at it; zero for none
	Spread        time.Duration    // over how long the reloads after a deadline are spread
	NotBefore     consistency.Time // what was loaded earlier is reloaded
}

// A State is what a reader may do with an entry.
type State uint8

// The states, from worst to best.
const (
	Dead  State = iota
	Stale       // serve it only as a copy, and refresh it
	Due         // serve it, and refresh it
	Fresh
)

// share is the entry's fixed, evenly spread part of d, the same in every process.
func (e *Entry) share(d time.Duration) time.Duration {
	return d >> 10 * time.Duration(uint64(e.loadedAt)*0x9e3779b97f4a7c15>>54)
}

// expiry is jittered downwards, so that a TTL stays an upper bound.
func (e *Entry) expiry(l *Lifetime) (expiry consistency.Time, byDeadline bool) {
	ttl := l.TTL
	if e.Rows.Rows == 0 {
		ttl = l.EmptyTTL
	}
	expiry = e.loadedAt + ttl - e.share(ttl/10)
	for _, deadline := range [...]consistency.Time{e.deadline, l.Deadline} {
		if e.loadedAt < deadline && deadline < expiry {
			expiry, byDeadline = deadline, true
		}
	}
	return expiry, byDeadline
}

// Judge returns the entry's state at now; valid says whether the log vouches for it.
func (e *Entry) Judge(valid bool, now consistency.Time, l *Lifetime) State {
	if e.loadedAt < l.NotBefore {
		return Dead
	}
	expiry, byDeadline := e.expiry(l)
	if valid && l.Stale > 0 {
		e.validAt.Store(int64(min(now, expiry)))
	}
	if valid && now < expiry {
		life := expiry - e.loadedAt
		if ahead := min(max(life/5, 3*e.took), life/2); now < expiry-ahead || byDeadline {
			return Fresh
		}
		return Due
	}
	if l.Stale > 0 && now < max(e.loadedAt, min(consistency.Time(e.validAt.Load()), expiry))+l.Stale {
		return Stale
	}
	return Dead
}

// Took is how long the entry's load took.
func (e *Entry) Took() time.Duration { return e.took }

// Span is when the entry was loaded and when it expires, and whether that is by a deadline.
func (e *Entry) Span(l *Lifetime) (loadedAt, expiry consistency.Time, byDeadline bool) {
	expiry, byDeadline = e.expiry(l)
	return e.loadedAt, expiry, byDeadline
}

// Turn is how long the reload of an entry that has just met its deadline must wait.
func (e *Entry) Turn(now consistency.Time, l *Lifetime) time.Duration {
	if expiry, byDeadline := e.expiry(l); byDeadline && now >= expiry {
		return expiry + e.share(l.Spread) - now
	}
	return 0
}

// weight estimates the memory that the entry takes, with its place in the tier.
func (e *Entry) weight() uint32 {
	const fixed, perDependency = 400, 48
	weight := fixed + e.Rows.Size()*9/8
	for _, dep := range e.Deps {
		weight += perDependency + 8*len(dep.Values)
	}
	return uint32(weight)
}

// An encoded entry is five little-endian numbers and then its rows. It names no
// dependencies: each reader works out its own, by its own catalog.
const entryHeaderSize = 5 * 8

func (e *Entry) encode() []byte {
	out := make([]byte, 0, entryHeaderSize+512+e.Rows.Size())
	for _, n := range [...]uint64{e.Stamp.Epoch, e.Stamp.Seq, uint64(e.loadedAt), uint64(e.took), uint64(e.deadline)} {
		out = binary.LittleEndian.AppendUint64(out, n)
	}
	return e.Rows.Append(out)
}

func decodeEntry(in []byte, likely *rowset.Header) *Entry {
	if len(in) < entryHeaderSize {
		return nil
	}
	rows, ok := rowset.Decode(in[entryHeaderSize:], likely)
	if !ok {
		return nil
	}
	number := func(i int) uint64 { return binary.LittleEndian.Uint64(in[8*i:]) }
	return &Entry{
		Rows:     rows,
		Stamp:    consistency.Stamp{Epoch: number(0), Seq: number(1)},
		loadedAt: consistency.Time(number(2)),
		took:     time.Duration(number(3)),
		deadline: consistency.Time(number(4)),
	}
}
