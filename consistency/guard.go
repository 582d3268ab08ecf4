package consistency

import (
	"context"
	"errors"
	"fmt"
	"time"
)

const (
	// fencePatience is how long Redis may fail before a writer closes the cache.
	fencePatience = 500 * time.Millisecond
	// fenceLimit also allows for the call ahead of ours. With an EpochLease, it
	// makes the longest stall of a write.
	fenceLimit = 750 * time.Millisecond
	retryEvery = 25 * time.Millisecond
	// rowPatience is how long the epoch row may be out of reach before a writer
	// turns to its own transaction.
	rowPatience = time.Second
	// protectLimit bounds the wait for a fence or a closure.
	protectLimit = 8 * time.Second
)

// ErrUnprotected reports that neither a fence nor a closure could be had, because
// the epoch row is out of reach. The write must not be committed.
var ErrUnprotected = errors.New("cacheplugin: the write was not committed, because the cache could not be invalidated; it is safe to retry")

// A Guard keeps every process from serving what a commit is about to change.
type Guard struct {
	node        *Node
	scope       scope
	deleteDelay string
	brief       bool   // its commit follows at once, so it may borrow a standing fence
	fence       *fence // nil if none was asked for

	// Covered by keeper.mu.
	closing   string        // why the guard needs the cache closed; empty while its fence will do
	safeUntil time.Duration // stops moving once it has passed
}

// Protect returns once changes may be committed. They were worked out from a
// catalog read after basis; if that is out of date, they are widened to
// everything. The caller must end the guard with Release.
func (n *Node) Protect(ctx context.Context, changes *Changes, basis Stamp) (*Guard, error) {
	return n.ProtectCommit(ctx, changes, basis, nil)
}

// ProtectCommit is Protect with a last resort: own, if not nil, renews within the
// transaction that is about to commit, and keeps the row locked until that ends.
// Behind a pooler, waiting writers may hold every connection that there is.
func (n *Node) ProtectCommit(ctx context.Context, changes *Changes, basis Stamp, own Arbiter) (*Guard, error) {
	return n.protect(ctx, changes, basis, n.deleteDelay, own)
}

// InvalidateOnce is [Node.Invalidate] for changes that are known to be visible, and
// so need no second delete. Their basis is as for [Node.Protect].
func (n *Node) InvalidateOnce(ctx context.Context, changes *Changes, basis Stamp) error {
	g, err := n.protect(ctx, changes, basis, noSecondDelete, nil)
	if err == nil {
		g.drop()
	}
	return err
}

const noSecondDelete = "-000000001"

func (n *Node) protect(ctx context.Context, changes *Changes, basis Stamp, deleteDelay string, own Arbiter) (*Guard, error) {
	began := now()
	n.keeper.use(began)
	n.invalidations.Add(1)
	deadline := began + protectLimit
	for {
		g := &Guard{node: n, scope: changes.scope, deleteDelay: deleteDelay, brief: own != nil}
		err := g.acquire(ctx, changes, basis, deadline)
		if err == nil {
			return g, nil
		}
		g.drop()
		if own != nil && errors.Is(err, errNoRow) && now() >= began+rowPatience {
			if g, err = n.closeWithin(ctx, own, deadline); err == nil {
				return g, nil
			}
		}
		switch {
		case ctx.Err() != nil:
			return nil, ctx.Err()
		case now() >= deadline:
			return nil, fmt.Errorf("%w: %w", ErrUnprotected, err)
		case !errors.Is(err, errWidened):
			_ = sleepUntil(ctx, now()+retryEvery) // the next turn looks at ctx
		}
	}
}

var (
	errWidened = errors.New("the catalog changed")
	errNoRow   = errors.New("the epoch row is out of reach")
	errLapsed  = errors.New("the lease ran out before the commit")
)

func (g *Guard) acquire(ctx context.Context, changes *Changes, basis Stamp, deadline time.Duration) error {
	n := g.node
	opened := g.borrowFence(ctx, changes)
	if opened == nil {
		var closing string
		if opened, closing = g.openFence(ctx, changes); opened == nil {
			return g.closeCache(ctx, closing, deadline)
		}
	}

	history := opened.mirror.history
	held := n.keeper.lease.Load()
	if !held.backs(history) {
		var err error
		held, err = n.renewBy(ctx, deadline, "", func(l *lease) bool { return l.backs(history) || l.Home != history && l.closes() })
		if err != nil {
			return err
		}
		if !held.backs(history) {
			return g.closeCache(ctx, "its Redis is not the one that the cache lives on", deadline)
		}
	}
	// DDL under a closure leaves no record, so only an open epoch vouches for a catalog.
	if current := (View{mirror: opened.mirror, lease: held}); !changes.Everything() && basis != AnySchema && (!held.open() || !current.SchemaValid(basis)) {
		changes.AddEverything()
		return errWidened
	}
	// Without this wait:
	//
	//	reader                     writer
	//	catches up, leased 1 ms
	//	                           fence, COMMIT, return
	//	serves from its mirror
	if opened.knownAt > now() {
		n.leaseWaits.Add(1)
		if err := sleepUntil(ctx, opened.knownAt); err != nil {
			return err
		}
	}
	expires := time.Duration(g.fence.expires.Load())
	if !held.backs(history) || expires-now() < fenceMargin {
		return errLapsed
	}
	g.register("", expires)
	return nil
}

// AnySchema is the basis of changes that were not worked out from a catalog.
var AnySchema = Stamp{Seq: seqMask}

// fenceMargin is what must be left of a fence for a closure to take over in time.
const fenceMargin = EpochLease + 2*RenewEvery

// openFence returns Redis's answer to the guard's fence, or why there is none.
func (g *Guard) openFence(ctx context.Context, changes *Changes) (opened *opening, reason string) {
	n := g.node
	if n.keeper.lease.Load().Off {
		return nil, "the cache is switched off"
	}
	var sent *round
	for giveUp := now() + fenceLimit; ctx.Err() == nil && now() < giveUp; {
		if last := n.follower.contact.Load(); last.err != nil && now() >= last.failingSince+fencePatience {
			n.follower.probe()
			return nil, "it cannot reach Redis: " + last.err.Error()
		}
		if g.fence == nil {
			g.fence = n.newFence(g.deleteDelay + changes.encode())
		}
		if sent == nil {
			sent = n.follower.fence(n.lifetime, g.fence)
		}
		ended := await(ctx, sent.done, now()+retryEvery)
		if opened := g.fence.opened.Load(); opened != nil {
			return opened, ""
		}
		if ended {
			sent = nil
			_ = sleepUntil(ctx, now()+retryEvery) // the next turn looks at ctx
		}
	}
	return nil, "Redis does not take its fence"
}

func (g *Guard) register(closing string, safeUntil time.Duration) {
	k := g.node.keeper
	k.mu.Lock()
	defer k.mu.Unlock()
	g.closing, g.safeUntil = closing, safeUntil
	k.guards[g] = struct{}{}
	if closing != "" {
		k.lastClosing, k.lastClosed = closing, now()
	}
}

func (g *Guard) safeFor(d time.Duration) bool {
	k := g.node.keeper
	k.mu.Lock()
	defer k.mu.Unlock()
	return now()+d < g.safeUntil
}

// reviewLocked extends safeUntil by what has been renewed, and turns to a closure
// while there is still time for the epoch leases of others to run out.
func (g *Guard) reviewLocked(held *lease) {
	unbroken := now() < g.safeUntil
	if g.closing != "" {
		if unbroken && held.drainedAt < g.safeUntil {
			g.safeUntil = max(g.safeUntil, held.closedUntil)
		}
		return
	}
	expires := time.Duration(g.fence.expires.Load())
	if unbroken && held.backs(g.fence.opened.Load().mirror.history) {
		g.safeUntil = max(g.safeUntil, expires)
	}
	if expires == 0 || g.safeUntil-now() < fenceMargin {
		g.closing = "the fence of a commit in flight cannot be renewed"
	}
}

// fenced reports whether the guard has a fence that can still be renewed.
func (g *Guard) fenced() bool {
	return g.fence != nil && g.fence.opened.Load() != nil && g.fence.expires.Load() != 0
}

func (g *Guard) drop() {
	k := g.node.keeper
	k.mu.Lock()
	delete(k.guards, g)
	k.mu.Unlock()
	if g.fence != nil {
		g.node.follower.release(g.fence)
	}
}

// Release ends the guard, once the transaction is known to have ended. It waits
// only if the guard had lapsed, to invalidate everything:
//
//	writer                 reader
//	fence, then frozen
//	                       sees the fence expire, loads the old row
//	COMMIT
//	Release                would go on serving it
func (g *Guard) Release() {
	if !g.safeFor(0) {
		if err := g.node.Invalidate(g.node.lifetime, &Changes{scope: max(g.scope, allTables)}); err != nil {
			g.node.failed(err)
		}
	}
	g.drop()
}
