package consistency

import (
	"context"
	"time"
)

// A standing fence covers whole tables, and stays up from one commit to the next.
type standing struct {
	tables Changes
	fence  *fence
}

// Stand keeps tables fenced until the next call, which must not overlap this one.
// A commit that writes only to them borrows that fence, and needs no call of its own.
// No process serves them meanwhile, so it suits tables that nobody caches.
//
// The fence protects nothing by itself: if it is lost, commits fence as usual.
func (n *Node) Stand(ctx context.Context, tables []Tag) {
	old, next := n.keeper.standing.Load(), new(standing)
	for _, table := range tables {
		next.tables.Add(table)
	}
	if old.covers(&next.tables) && next.tables.Covers(&old.tables) {
		return
	}
	if g := (&Guard{node: n, deleteDelay: n.deleteDelay}); len(tables) == 0 {
		next = nil
	} else if opened, _ := g.openFence(ctx, &next.tables); opened != nil {
		next.fence = g.fence
	} else {
		g.drop()
		next = nil
	}
	if n.keeper.standing.Store(next); old != nil {
		n.follower.release(old.fence)
	}
}

// Stands reports whether a commit of changes is likely to find them fenced already.
func (n *Node) Stands(changes *Changes) bool { return n.keeper.standing.Load().covers(changes) }

func (s *standing) covers(changes *Changes) bool {
	// A borrower needs some slack, or one late renewal would have it close the cache.
	return s != nil && s.tables.Covers(changes) && time.Duration(s.fence.expires.Load())-now() >= fenceMargin+RenewEvery
}

// borrowFence makes the standing fence the guard's, if that covers changes. It takes
// a view in place of a fence's reply, which would have brought news of DDL:
//
//	writer                      migrator
//	                            adds a trigger that writes to a cached table
//	INSERT, which fires it
//	COMMIT, on its old catalog
func (g *Guard) borrowFence(ctx context.Context, changes *Changes) *opening {
	s := g.node.keeper.standing.Load()
	if !g.brief || !s.covers(changes) {
		return nil
	}
	view, ok := g.node.View(ctx)
	opened := s.fence.opened.Load()
	if !ok || view.mirror.history != opened.mirror.history || !s.fence.holders.Retain() {
		return nil
	}
	g.fence = s.fence
	return &opening{view.mirror, opened.knownAt}
}
