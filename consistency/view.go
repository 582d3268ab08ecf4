package consistency

import (
	"context"
	"time"
)

// A Stamp is a position in the log of one epoch. The zero Stamp is never valid.
type Stamp struct {
	Epoch uint64
	Seq   uint64
}

// A View knows of every commit that ended before it was asked for. It serves one read.
type View struct {
	mirror *mirror
	lease  *lease
	taken  time.Duration
}

// View returns a view for a read that starts now, or false if the read must go
// to the database. It waits no longer than the configured timeout, and not at
// all once a fault is known.
func (n *Node) View(ctx context.Context) (View, bool) {
	start := now()
	held := n.keeper.leaseFor(ctx, start)
	if !held.serves(start) {
		return View{}, false
	}
	mirror := n.follower.mirrorFor(ctx, start)
	if mirror == nil || mirror.history != held.Home {
		return View{}, false
	}
	return View{mirror, held, start}, true
}

// SchemaMoved reports, without asking Redis, whether a catalog that was read after
// stamp is known to be out of date. A writer needs no more: its fence finds out the rest.
func (n *Node) SchemaMoved(stamp Stamp) bool {
	last := View{mirror: n.follower.trusted.Load().mirror, lease: n.keeper.lease.Load()}
	return last.mirror == nil || !last.SchemaValid(stamp)
}

// Settle brings the lifts of this process's finished commits into its mirror,
// and reports whether there were any. Lifts are sent lazily, and a read that
// follows a write should not find its own fence in the way.
func (n *Node) Settle(ctx context.Context) bool { return n.follower.settle(ctx) }

// Stamp returns the stamp for a query that has not been sent yet.
func (v View) Stamp() Stamp { return Stamp{v.lease.Epoch, v.mirror.position.Load()} }

// Valid reports whether what was loaded after stamp still holds for deps.
func (v View) Valid(stamp Stamp, deps []Dependency) bool {
	return stamp.Epoch == v.lease.Epoch && v.mirror.everything.Load() <= stamp.Seq && v.mirror.untouched(deps, stamp.Seq)
}

// Version returns a number that changes whenever deps are written, and whether
// a commit to them is under way. Processes that have followed the log for long
// enough agree on it.
func (v View) Version(deps []Dependency) (version uint64, fenced bool) {
	version = v.mirror.state(deps)
	return version, max(version, v.mirror.everything.Load()) > seqMask
}

// SchemaValid reports whether a catalog that was read after stamp is current.
func (v View) SchemaValid(stamp Stamp) bool {
	return stamp.Epoch == v.lease.Epoch && v.mirror.schema.Load() <= stamp.Seq
}

// SchemaFenced reports whether DDL is being committed.
func (v View) SchemaFenced() bool { return v.mirror.schema.Load() > seqMask }

// Now is the time at which the view was asked for, on the clock of [Node.Now].
func (v View) Now() Time { return v.lease.clock(v.taken) }

// Secret is the key that seals this database's values in Redis.
func (v View) Secret() *[32]byte { return &v.lease.Secret }

// KeyPrefix starts the name of every key that belongs to this database.
func (v View) KeyPrefix() string { return v.lease.keyPrefix }
