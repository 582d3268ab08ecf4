package consistency

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cacheplugin/cacheplugin/internal/redisx"
	"github.com/cacheplugin/cacheplugin/internal/wait"
)

const (
	minReadLease = time.Millisecond
	maxReadLease = 5 * time.Millisecond
	// quietAfter without a write, leases are as long as they may be: only the first
	// writer will wait for one, and Redis is spared most of the calls meanwhile.
	quietAfter = time.Second
	// liftDelay lets a lift travel with the next call instead of costing one.
	liftDelay = time.Millisecond
	// lingerDelay keeps a contended fence up until the next writer's is, who then
	// has no read lease to wait for while it holds the row's lock.
	lingerDelay = 4 * time.Millisecond
	probeEvery  = 50 * time.Millisecond
)

// A follower makes this process's calls to the log, one at a time, and applies
// the replies to its mirror. Whoever needs a call joins the next round.
type follower struct {
	client   redisx.Client
	holder   string
	timeout  time.Duration
	database func() string
	failed   func(error)
	wake     chan struct{}

	trusted        atomic.Pointer[trust]
	contact        atomic.Pointer[contact]
	slow           atomic.Bool  // reads do not wait for Redis
	roundTripsSlow atomic.Bool  // and not because of one late reply
	unlifted       atomic.Int64 // finished commits, not lingering, that the mirror still shows as fenced

	mu         sync.Mutex
	next       *round
	current    *round
	lifts      []*fence
	liftTimer  *time.Timer
	liftsDue   bool // liftTimer is running
	tracked    []Tag
	lastDemand time.Duration // when a read last had to wait

	// Only whoever carries out the current round reads these.
	mirror     *mirror
	roundTrips [8]time.Duration
	calls      int
	lastRecord time.Duration
}

// trust is a mirror with its read lease.
type trust struct {
	mirror         *mirror
	renewAt, until time.Duration
	renewing       atomic.Bool
}

// contact is the outcome of the last call.
type contact struct {
	history      string
	at           time.Duration
	err          error
	failingSince time.Duration
}

type round struct {
	fences, renewals, lifts []*fence
	wantLease               bool

	done chan struct{}
	err  error
}

func (f *follower) nextLocked() *round {
	if f.next == nil {
		f.next = &round{done: make(chan struct{})}
		wait.Wake(f.wake)
	}
	return f.next
}

// join returns the next round, after letting add, if given, put work into it.
func (f *follower) join(add func(*round)) *round {
	f.mu.Lock()
	defer f.mu.Unlock()
	next := f.nextLocked()
	if add != nil {
		add(next)
	}
	return next
}

// mirrorFor returns a mirror that has every record from before start, or nil.
func (f *follower) mirrorFor(ctx context.Context, start time.Duration) *mirror {
	trusted := f.trusted.Load()
	if start < trusted.until {
		if start >= trusted.renewAt && trusted.renewing.CompareAndSwap(false, true) {
			f.join(func(r *round) { r.wantLease = true })
		}
		return trusted.mirror
	}
	for start >= trusted.until {
		if f.slow.Load() {
			f.probe()
			return nil
		}
		if !f.wait(ctx, f.roundFor(start), start+f.timeout) {
			return nil
		}
		trusted = f.trusted.Load()
	}
	return trusted.mirror
}

// roundFor picks the round most likely to be the first to cover start.
func (f *follower) roundFor(start time.Duration) *round {
	f.mu.Lock()
	defer f.mu.Unlock()
	// A lease makes writers wait, so only a process that is busy takes one.
	busy := start-max(f.lastDemand, f.trusted.Load().until) < minReadLease
	f.lastDemand = start
	if f.current != nil && f.current.wantLease {
		return f.current
	}
	next := f.nextLocked()
	next.wantLease = next.wantLease || busy
	return next
}

// wait waits for a round on behalf of a read.
func (f *follower) wait(ctx context.Context, r *round, deadline time.Duration) bool {
	if await(ctx, r.done, deadline) {
		return r.err == nil
	}
	if ctx.Err() == nil {
		f.slow.Store(true)
	}
	return false
}

// probe finds out, without waiting, whether a failing Redis has recovered.
func (f *follower) probe() {
	if now()-f.contact.Load().at < probeEvery {
		return
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.current == nil {
		f.nextLocked()
	}
}

func (f *follower) track(column Tag) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if !slices.Contains(f.tracked, column) {
		f.tracked = append(f.tracked, column)
		f.nextLocked()
	}
}

func (f *follower) run(ctx context.Context) {
	defer f.liftTimer.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-f.wake:
		}
		f.carryOut(ctx)
	}
}

// fence returns the round that asks for a fence. If no call is under way the writer
// makes this one itself, which spares its row locks the wait for two wake-ups.
func (f *follower) fence(ctx context.Context, wanted *fence) *round {
	f.mu.Lock()
	alone := f.current == nil && f.next == nil && f.client.Direct()
	if alone {
		f.next = &round{done: make(chan struct{})}
	}
	r := f.nextLocked()
	r.fences = append(r.fences, wanted)
	f.mu.Unlock()
	if alone {
		f.carryOut(ctx)
	}
	return r
}

// carryOut runs the next round, unless there is none or one is under way.
func (f *follower) carryOut(ctx context.Context) {
	if r, tracked := f.begin(); r != nil {
		r.err = f.exchange(ctx, r, tracked)
		f.end(r)
	}
}

func (f *follower) begin() (*round, []Tag) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.next == nil || f.current != nil {
		return nil, nil
	}
	r, start := f.next, now()
	f.current, f.next = r, nil
	f.lifts = slices.DeleteFunc(f.lifts, func(ended *fence) bool {
		if ended.liftAt <= start {
			r.lifts = append(r.lifts, ended)
		}
		return ended.liftAt <= start
	})
	if len(f.lifts) == 0 && f.liftsDue {
		f.liftsDue = !f.liftTimer.Stop()
	}
	return r, f.tracked
}

func (f *follower) end(r *round) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, ended := range r.lifts {
		// A lift that failed is tried again until the fence has expired anyway.
		if r.err != nil && now() < ended.liftAt+FenceLease {
			f.lifts = append(f.lifts, ended)
		} else if !ended.lingers {
			f.unlifted.Add(-1)
		}
	}
	if r.err != nil {
		f.scheduleLiftsLocked(probeEvery)
	}
	f.scheduleLiftsLocked(liftDelay)
	if f.current = nil; f.next != nil {
		wait.Wake(f.wake)
	}
	close(r.done)
}
