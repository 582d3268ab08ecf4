package engine

import (
	"context"
	"database/sql"

	"github.com/cacheplugin/cacheplugin/consistency"
	"github.com/cacheplugin/cacheplugin/internal/postgres"
)

// Pending is what a transaction has written so far. The zero value is empty.
type Pending struct {
	Changes consistency.Changes
	basis   consistency.Stamp // of the oldest catalog that was used
}

// Begin notes that the changes of st are about to be added.
func (p *Pending) Begin(st *Statement) *consistency.Changes {
	if p.Changes.Empty() {
		p.basis = st.catalog.stamp()
	}
	return &p.Changes
}

// Merge adds other, which is the later of the two.
func (p *Pending) Merge(other *Pending) {
	if p.Changes.Empty() {
		p.basis = other.basis
	}
	p.Changes.Merge(&other.Changes)
}

// A Guard keeps every process from serving what a commit changes. End it with
// exactly one of its methods. A nil Guard protects nothing.
type Guard struct {
	engine  *Engine
	member  *member
	guard   *consistency.Guard
	changes *consistency.Changes
}

// Prepare gets ready for a commit that is likely to come.
func (e *Engine) Prepare(ctx context.Context) {
	if !e.closed.Load() {
		e.node.Prepare(ctx)
	}
}

// Protect returns once pending may be committed. After an error it must not be.
func (e *Engine) Protect(ctx context.Context, pending *Pending) (*Guard, error) {
	return e.ProtectCommit(ctx, pending, nil)
}

// ProtectCommit is Protect for tx, which must end as soon as it returns.
func (e *Engine) ProtectCommit(ctx context.Context, pending *Pending, tx *sql.Tx) (*Guard, error) {
	if pending.Changes.Empty() {
		return nil, nil
	}
	e.attempts.note(&pending.Changes)
	e.countUnread(&pending.Changes)
	m, err := e.enter(ctx)
	if err != nil {
		return nil, err
	}
	var own consistency.Arbiter
	if tx != nil {
		own = m.epoch.Within(tx)
	}
	guard, err := m.node.ProtectCommit(ctx, &pending.Changes, pending.basis, own)
	if err != nil {
		m.leave()
		return nil, err
	}
	e.countInvalidation(&pending.Changes)
	return &Guard{e, m, guard, &pending.Changes}, nil
}

// Announce reports changes that are committed already.
func (e *Engine) Announce(ctx context.Context, changes *consistency.Changes) error {
	m, err := e.enter(ctx)
	if err != nil {
		return err
	}
	defer m.leave()
	e.countInvalidation(changes)
	if err = m.node.Invalidate(ctx, changes); err != nil {
		e.failed(err)
	}
	return err
}

// Finish ends the guard of a statement, or COMMIT, that returned err. If that
// leaves the outcome open, the guard stays until the server has settled it.
func (g *Guard) Finish(err error) {
	switch {
	case g == nil:
	case postgres.Settled(err):
		g.release()
	default:
		g.Abandon()
	}
}

// Abandon ends the guard of a transaction that cannot be followed.
func (g *Guard) Abandon() {
	if g != nil {
		g.releaseWhen(g.member.transactions.AllEnded(), nil)
	}
}

// Follow ends the guard when the transaction xid, which someone else commits, has ended.
func (g *Guard) Follow(xid postgres.XID) {
	if g == nil {
		return
	}
	foreign := &g.engine.foreign
	if xid == 0 || !foreign.add(xid, g.changes) {
		g.release()
		return
	}
	g.releaseWhen(g.member.transactions.Ended(xid), func() { foreign.remove(xid) })
}

func (g *Guard) release() {
	g.guard.Release()
	g.member.leave()
}

func (g *Guard) releaseWhen(ended <-chan struct{}, first func()) {
	go func() {
		<-ended
		if first != nil {
			first()
		}
		g.release()
	}()
}
