package consistency

import (
	"context"
	"math"
	"time"
)

// closeCache protects the guard by a closure, which the keeper then renews.
func (g *Guard) closeCache(ctx context.Context, reason string, deadline time.Duration) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	n := g.node
	held := n.keeper.lease.Load()
	if !held.closes() {
		var err error
		if held, err = n.renewBy(ctx, deadline, reason, (*lease).closes); err != nil {
			return err
		}
	}
	g.register(reason, held.closedUntil)
	// Others go on serving the old epoch until their leases end.
	if err := sleepUntil(ctx, held.drainedAt); err != nil {
		return err
	}
	if !g.safeFor(EpochLease) {
		return errLapsed
	}
	return nil
}

// closeWithin closes the cache in the writer's own transaction. Nobody can renew a
// lease while that holds the row, and the new epoch appears with the commit, so
// the guard needs no renewing. Nor may other writers rely on it: it may roll back.
func (n *Node) closeWithin(ctx context.Context, own Arbiter, deadline time.Duration) (*Guard, error) {
	const reason = "it has no connection to the epoch row but that of its transaction"
	limited, cancel := context.WithTimeout(ctx, deadline-now())
	defer cancel()
	grant, err := own.Renew(limited, Request{Close: reason})
	if err != nil {
		return nil, err
	}
	k := n.keeper
	k.mu.Lock()
	k.lastClosing, k.lastClosed = reason, now()
	k.mu.Unlock()
	return &Guard{node: n, safeUntil: math.MaxInt64}, sleepUntil(ctx, now()+grant.Draining)
}
