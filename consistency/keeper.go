package consistency

import (
	"context"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// idleAfter without a read or a write, a process stops renewing.
	idleAfter = 10 * time.Second
	// heardFor is how long a reply from Redis counts as having just heard from it.
	heardFor = 2*RenewEvery + fencePatience
)

// A keeper renews this process's epoch lease, and the protection of its commits in flight.
type keeper struct {
	lifetime context.Context
	arbiter  Arbiter
	follower *follower
	timeout  time.Duration
	logger   *slog.Logger
	failed   func(error)

	lease    atomic.Pointer[lease]
	standing atomic.Pointer[standing] // nil for none
	lastUse  atomic.Int64
	waking   atomic.Pointer[waking] // nil while idle
	wake     chan struct{}
	renewing chan struct{} // holds a token during a renewal, so that grants arrive in order

	mu       sync.Mutex
	guards   map[*Guard]struct{}
	renewErr error
	reported bool // that the cache is closed
	// Why and when a commit last needed a closure.
	lastClosing string
	lastClosed  time.Duration
}

// waking is the first renewal after a pause, the only one that reads wait for.
type waking struct {
	done     chan struct{}
	deadline time.Duration
}

// use notes activity, and wakes the keeper if it is idle.
func (k *keeper) use(at time.Duration) *waking {
	if at-time.Duration(k.lastUse.Load()) > RenewEvery {
		k.lastUse.Store(int64(at))
	}
	for {
		if w := k.waking.Load(); w != nil {
			return w
		}
		if k.waking.CompareAndSwap(nil, &waking{make(chan struct{}), at + k.timeout}) {
			k.wake <- struct{}{}
		}
	}
}

func (k *keeper) leaseFor(ctx context.Context, start time.Duration) *lease {
	w := k.use(start)
	if held := k.lease.Load(); held.serves(start) || start >= w.deadline {
		return held
	}
	await(ctx, w.done, w.deadline)
	return k.lease.Load()
}

func (k *keeper) run(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-k.wake:
		}
		began := now()
		k.tick(ctx)
		close(k.waking.Load().done)
		for k.active() {
			if sleepUntil(ctx, began+RenewEvery) != nil {
				return
			}
			began = now()
			k.tick(ctx)
		}
		k.waking.Store(nil)
		// A use since the last look found us awake, and woke nobody.
		if k.active() {
			k.use(now())
		}
	}
}

func (k *keeper) active() bool {
	k.mu.Lock()
	defer k.mu.Unlock()
	return len(k.guards) > 0 || k.reported || now()-time.Duration(k.lastUse.Load()) < idleAfter
}

// tick renews before it judges the guards, so that a process that was merely
// late does not close the cache for everyone.
func (k *keeper) tick(ctx context.Context) {
	fences := k.fences()
	if last := k.follower.contact.Load(); len(fences) > 0 || last.history == "" || now()-last.at > RenewEvery/2 {
		r := k.follower.join(func(r *round) { r.renewals = append(r.renewals, fences...) })
		await(ctx, r.done, now()+RenewEvery/2)
	}
	ctx, cancel := context.WithTimeout(ctx, EpochLease)
	defer cancel()
	closing := k.closing()
	_, _ = k.renew(ctx, closing, nil) // counted and reported there
	k.review()
	if closing == "" {
		if closing = k.closing(); closing != "" {
			_, _ = k.renew(ctx, closing, nil)
			k.review()
		}
	}
}

// fences returns those to renew. A guard that has turned to a closure keeps its
// fence, which is all that protects it if the epoch row is out of reach.
func (k *keeper) fences() (fences []*fence) {
	if s := k.standing.Load(); s != nil {
		fences = append(fences, s.fence)
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	for g := range k.guards {
		if g.fenced() && (len(fences) == 0 || g.fence != fences[0]) {
			fences = append(fences, g.fence)
		}
	}
	return fences
}

func (k *keeper) review() {
	k.mu.Lock()
	defer k.mu.Unlock()
	held := k.lease.Load()
	for g := range k.guards {
		g.reviewLocked(held)
	}
}

// closing says why this process needs the cache closed, if it does. A writer that
// still cannot fence keeps its closure between commits: otherwise the others would
// reopen in each gap, and each of its writes would stall and flush them again.
func (k *keeper) closing() string {
	k.mu.Lock()
	defer k.mu.Unlock()
	for g := range k.guards {
		if g.closing != "" {
			return g.closing
		}
	}
	if last := k.follower.contact.Load(); now()-k.lastClosed < idleAfter && (last.err != nil || last.history != k.lease.Load().Home) {
		return k.lastClosing
	}
	return ""
}

// renew asks the arbiter, unless the lease is enough by the time that its turn comes.
// The call outlives a caller that gives up: cancelling it would cost a connection,
// and a fleet that reconnects because the database is slow only makes it slower.
func (k *keeper) renew(ctx context.Context, closing string, enough func(*lease) bool) (*lease, error) {
	select {
	case k.renewing <- struct{}{}:
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
	if held := k.lease.Load(); enough != nil && enough(held) {
		<-k.renewing
		return held, nil
	}
	answered := make(chan error, 1)
	go func() {
		answered <- k.ask(closing)
		<-k.renewing
	}()
	select {
	case err := <-answered:
		return k.lease.Load(), err
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}

func (k *keeper) ask(closing string) error {
	ctx, cancel := context.WithTimeout(k.lifetime, FenceLease)
	defer cancel()
	request, sent := Request{Close: closing}, now()
	if last := k.follower.contact.Load(); sent-last.at < heardFor {
		request.History = last.history
	}
	grant, err := k.arbiter.Renew(ctx, request)
	if err == nil {
		k.lease.Store(newLease(k.lease.Load(), request, grant, sent, now()))
	} else {
		k.failed(err)
	}
	if k.lifetime.Err() == nil {
		k.report(err)
	}
	return err
}

// report logs each change between serving and not serving, once. The logger is
// the user's, so it is called outside the lock that commits take.
func (k *keeper) report(renewErr error) {
	k.mu.Lock()
	k.renewErr = renewErr
	reason, wasClosed := k.reasonLocked(), k.reported
	starting := k.follower.contact.Load().at == 0
	closed := reason != "" && !starting
	k.reported = closed
	k.mu.Unlock()
	switch {
	case closed && !wasClosed:
		k.logger.Warn("cacheplugin: the cache is closed; reads go to the database", "reason", reason)
	case wasClosed && !closed:
		k.logger.Info("cacheplugin: the cache has reopened")
	}
}

// reasonLocked says why this process does not serve, or nothing if it does or is merely idle.
func (k *keeper) reasonLocked() string {
	held, last := k.lease.Load(), k.follower.contact.Load()
	switch {
	case held.Off:
		return "switched off: " + held.Reason
	case last.err != nil:
		return "Redis: " + last.err.Error()
	case k.renewErr != nil && now() >= held.until:
		return "the epoch row: " + k.renewErr.Error()
	case !held.open():
		return held.Reason
	case last.history == "":
		return "Redis has not answered yet"
	case k.follower.roundTripsSlow.Load():
		return "Redis is slow"
	case last.history != held.Home:
		return "Redis lost its data, or is not the server that other instances use"
	}
	return ""
}
