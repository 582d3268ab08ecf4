package consistency

import (
	"context"
	"time"
)

const (
	// EpochLease is how long a process may go on without hearing from the database.
	EpochLease = 2 * time.Second
	// FenceLease is how long a fence, or a closure, lasts unless it is renewed. It
	// leaves a writer that loses Redis time to close the cache and outwait an EpochLease.
	FenceLease = 4 * time.Second
	// RenewEvery is the pace of both renewals while a process is active.
	RenewEvery = 400 * time.Millisecond
)

// An Arbiter keeps the epoch row. Renew must apply these rules in one atomic
// step, reading its clock once it has the row to itself:
//
//  1. A missing row, or one written for another database or server run, is replaced
//     by one with no home, leased and draining for an EpochLease, and closed for a
//     FenceLease more.
//  2. If the request's History is not the home and the lease has run out, it becomes
//     the home of a new epoch, closed until a FenceLease after the lease's end.
//  3. If the request's History is the home, the lease is extended to an EpochLease.
//  4. To close, or while the cache is switched off, the closure is extended to a
//     FenceLease. If the row was open, that is a new epoch, which drains until the
//     lease ends.
//
// An extension by less than RenewEvery may be left out. No time ever moves back.
type Arbiter interface {
	Renew(context.Context, Request) (Grant, error)
}

// A Request is what a process tells the [Arbiter].
type Request struct {
	History string // what it has just heard from Redis; empty if nothing
	Close   string // why it closes the cache; empty if it does not
}

// A Grant is the epoch row after a [Request]. Its durations count from Now, and may be negative.
type Grant struct {
	Database string // the identity of the database
	Epoch    uint64 // random, never zero
	Home     string
	Secret   [32]byte
	Off      bool
	Reason   string // who last closed the cache, and why

	Now                      Time
	Leased, Closed, Draining time.Duration
}

// A lease is a Grant on the monotonic clock, with each bound rounded to its safe side.
type lease struct {
	Grant
	keyPrefix   string
	clockOffset time.Duration // from the monotonic clock to the database's
	until       time.Duration // zero unless this process confirmed the home
	closedUntil time.Duration
	drainedAt   time.Duration
}

func newLease(previous *lease, request Request, grant Grant, sent, received time.Duration) *lease {
	l := &lease{
		Grant:       grant,
		keyPrefix:   KeyPrefix(grant.Database),
		clockOffset: grant.Now - received,
		closedUntil: sent + grant.Closed,
		drainedAt:   received + grant.Draining,
	}
	// The clock was read between sent and received. Moving no further than that
	// demands keeps one slow reply from setting it back.
	if previous != nil {
		l.clockOffset = min(max(l.clockOffset, previous.clockOffset), grant.Now-sent)
	}
	if request.History != "" && request.History == grant.Home {
		l.until = sent + grant.Leased
	}
	return l
}

func (l *lease) open() bool { return l.Closed <= 0 }

func (l *lease) serves(at time.Duration) bool { return l.open() && at < l.until }

// backs reports whether a fence in history can be relied on.
func (l *lease) backs(history string) bool { return l.Home == history && now() < l.until }

// closes reports whether the closure leaves a commit time to be renewed.
func (l *lease) closes() bool { return l.closedUntil-now() > FenceLease-2*RenewEvery }

func (l *lease) clock(at time.Duration) Time { return at + l.clockOffset }
