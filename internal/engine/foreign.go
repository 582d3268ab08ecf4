package engine

import (
	"context"
	"sync"

	"github.com/cacheplugin/cacheplugin/consistency"
	"github.com/cacheplugin/cacheplugin/internal/postgres"
)

// ProtectForeign protects what was just written in the open transaction xid,
// whose commit will not be seen, until that has ended.
func (e *Engine) ProtectForeign(ctx context.Context, xid postgres.XID, pending *Pending) error {
	if !e.foreign.needs(xid, &pending.Changes) {
		return nil
	}
	guard, err := e.Protect(ctx, pending)
	guard.Follow(xid)
	return err
}

// maxPreciseGuards is how many writes of one foreign transaction name their rows.
// Later ones fence whole tables, so that its guards stay few.
const maxPreciseGuards = 16

// foreignWrites is what is fenced for each transaction that we do not commit.
type foreignWrites struct {
	mu   sync.Mutex
	open map[postgres.XID]*foreignTransaction
}

type foreignTransaction struct {
	guards int
	whole  consistency.Changes // what its guards cover entirely
}

// needs reports whether changes need a guard of their own, and may coarsen them.
func (f *foreignWrites) needs(xid postgres.XID, changes *consistency.Changes) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	tx := f.open[xid]
	if tx != nil && tx.guards >= maxPreciseGuards {
		changes.Coarsen()
	}
	return tx == nil || !tx.whole.Covers(changes)
}

// add reports whether a guard for changes adds to those that the transaction has.
func (f *foreignWrites) add(xid postgres.XID, changes *consistency.Changes) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	tx := f.open[xid]
	if tx == nil {
		if tx = new(foreignTransaction); f.open == nil {
			f.open = map[postgres.XID]*foreignTransaction{}
		}
		f.open[xid] = tx
	} else if tx.whole.Covers(changes) {
		return false
	}
	tx.guards++
	if changes.Everything() {
		tx.whole.Merge(changes)
	}
	for table, covered := range changes.Tables {
		if len(covered) == 0 {
			tx.whole.Add(table)
		}
	}
	return true
}

func (f *foreignWrites) remove(xid postgres.XID) {
	f.mu.Lock()
	defer f.mu.Unlock()
	delete(f.open, xid)
}
