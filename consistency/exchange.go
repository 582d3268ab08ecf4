package consistency

import (
	"context"
	"slices"
	"sync/atomic"
	"time"

	"github.com/cacheplugin/cacheplugin/internal/wait"
)

// A fence is this process's record of one fence that it asks Redis for.
type fence struct {
	id    string
	value string // the second delete's delay, then the encoded changes

	holders   wait.Holders // only a standing fence has several
	opened    atomic.Pointer[opening]
	expires   atomic.Int64 // a lower bound, on the monotonic clock; zero if it was lost
	contended atomic.Bool

	// Covered by follower.mu.
	liftAt  time.Duration
	lingers bool
}

// An opening is Redis's answer to a fence.
type opening struct {
	mirror  *mirror       // has applied the log through the fence
	knownAt time.Duration // when no process can trust a mirror that lacks it
}

// exchange carries out a round: it sends the round's operations and follows the log to its end.
func (f *follower) exchange(ctx context.Context, r *round, tracked []Tag) error {
	call := logCall{database: f.database(), holder: f.holder, operations: r.operations()}
	if r.wantLease {
		call.lease = f.usefulLease()
	}
	if f.mirror != nil && len(f.mirror.tracked) == len(tracked) {
		call.history, call.position = f.mirror.history, f.mirror.position.Load()
	}

	var first logReply
	var firstSent, firstReceived time.Duration
	for {
		sent := now()
		reply, err := call.run(ctx, f.client)
		received := now()
		f.record(reply.history, sent, received, err)
		if err != nil {
			return err
		}
		if first.history == "" {
			first, firstSent, firstReceived = reply, sent, received
		}
		f.apply(&reply, tracked)
		if position := f.mirror.position.Load(); position < reply.seq {
			call.history, call.position, call.operations = reply.history, position, nil
			continue
		}
		f.trust(sent, reply.lease)
		break
	}

	for _, renewed := range r.renewals {
		if opened := renewed.opened.Load(); slices.Contains(first.lost, renewed.id) || opened.mirror.history != first.history {
			renewed.expires.Store(0)
		} else if firstReceived < time.Duration(renewed.expires.Load()) {
			renewed.expires.Store(int64(firstSent + FenceLease))
		}
	}
	for _, sent := range r.fences {
		held := f.mirror.open[sent.id]
		if held == nil || f.mirror.history != first.history {
			continue // its writer gave up and lifted it, or Redis lost it between two pages
		}
		// Whoever has seen an earlier fence with the same changes goes on seeing
		// them fenced until it learns of ours, so only older leases matter.
		sent.contended.Store(held.fences > 1)
		sent.expires.Store(int64(firstSent + FenceLease))
		sent.opened.Store(&opening{f.mirror, min(firstReceived+first.wait, held.since+maxReadLease)})
	}
	return nil
}

// operations puts fences before lifts, so that successive writers of one row keep it fenced.
func (r *round) operations() []any {
	var operations []any
	for _, f := range r.fences {
		operations = append(operations, kindFence+f.id, f.value)
	}
	for _, f := range r.renewals {
		operations = append(operations, kindRenew+f.id, "")
	}
	for _, f := range r.lifts {
		operations = append(operations, kindLift+f.id, "")
	}
	return operations
}

func (f *follower) apply(reply *logReply, tracked []Tag) {
	if reply.restart {
		f.mirror = newMirror(reply.history, reply.after, tracked)
		for _, record := range reply.open {
			f.mirror.apply(reply.after, record)
		}
	}
	if len(reply.records) > 0 {
		f.lastRecord = now()
	}
	for i, record := range reply.records {
		seq := reply.after + uint64(i) + 1
		f.mirror.apply(seq, record)
		f.mirror.position.Store(seq)
	}
}

// trust publishes the mirror. Its lease runs from when the call was sent, which
// is before Redis began to count it.
func (f *follower) trust(sent, lease time.Duration) {
	if old := f.trusted.Load(); old.mirror != f.mirror || old.until <= sent+lease {
		ahead := max(lease/4, f.usualRoundTrip()*5/4)
		f.trusted.Store(&trust{mirror: f.mirror, until: sent + lease, renewAt: sent + lease - ahead})
	}
}

// roundTrip is the shortest of the recent ones; the others include our own scheduling.
func (f *follower) roundTrip() time.Duration { return slices.Min(f.roundTrips[:]) }

// usualRoundTrip is their median, which is what a renewal has to allow for.
func (f *follower) usualRoundTrip() time.Duration {
	sorted := f.roundTrips
	slices.Sort(sorted[:])
	return sorted[len(sorted)/2]
}

// usefulLease is a lease that outlasts its own renewal, or zero if Redis is too far away for one.
func (f *follower) usefulLease() time.Duration {
	if f.roundTrip() > maxReadLease*2/3 {
		return 0
	}
	if now()-f.lastRecord > quietAfter {
		return maxReadLease
	}
	return min(max(minReadLease, 4*f.usualRoundTrip()), maxReadLease)
}

func (f *follower) record(history string, sent, received time.Duration, err error) {
	last := &contact{history: history, at: received, err: err}
	if err != nil {
		last.failingSince = sent
		if previous := f.contact.Load(); previous.err != nil {
			last.failingSince = previous.failingSince
		}
		f.failed(err)
	} else {
		f.roundTrips[f.calls%len(f.roundTrips)] = received - sent
		f.calls++
	}
	f.contact.Store(last)
	// A miss makes up to four calls, which together must fit the timeout.
	f.roundTripsSlow.Store(f.roundTrip() > f.timeout/4)
	f.slow.Store(err != nil || received-sent > f.timeout || f.roundTripsSlow.Load())
}
