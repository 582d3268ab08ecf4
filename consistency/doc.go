// Package consistency is the protocol that keeps cached reads from ever being
// stale. It knows neither GORM nor SQL: reads are lists of [Dependency], writes
// are [Changes], and the database is an [Arbiter].
//
// The promise: a read that starts after a commit sees it, in every process.
// PostgreSQL has the final word. Redis only carries the news, and each doubt
// about it ends in a new epoch.
//
// # Fences
//
// Just before COMMIT a writer fences its changes ([Node.Protect]): entries under
// them are dead, and nothing under them is served. After the commit it lifts
// the fence ([Guard.Release]), which kills whatever was loaded meanwhile. Redis
// repeats that kill once more after a delay, and lifts by itself a fence that
// has not been renewed for a [FenceLease]. It does both at the start of the next
// call from anyone, so neither needs the writer to be alive. A later commit of the
// same changes takes over a second delete that is pending, so rows that are written
// without pause are still killed between one and two delays after each commit.
//
// Commits may also share one fence on whole tables, which stays up ([Node.Stand]).
//
// # The log and its mirrors
//
// Each fence, lift and second delete takes the next number of one log. Every
// process mirrors it into a table from tag to last number. An entry is stamped
// with the mirror's position before its query is sent, and is valid while none
// of its tags is fenced or newer than its stamp ([View.Valid]). A slow loader
// therefore cannot store an old value:
//
//	loader                 writer
//	stamp = 7
//	SELECT sees old
//	                       fence (8), COMMIT, lift (9)
//	store, stamp 7         every later read finds 9 > 7
//
// A process trusts its mirror for one read lease, 1 to 5 ms, from when it sent
// its last call. Past that, a read waits for the next call. Redis records the
// leases and tells a fencing writer how long those of others still run; the
// writer waits that long, and applies its own fence to its own mirror, before
// it commits. A process that reads rarely takes no lease and delays nobody,
// and leases are longest while nobody writes.
//
// The log belongs to a history, a random id that Redis replaces whenever the
// protocol's keys are missing or damaged, or its replication id has changed.
// Only log.lua writes those keys.
//
// # Epochs
//
// One row in the database names the current epoch and its home, the history
// that it lives on. Entries belong to one epoch. A process that has just heard
// from the home gets an [EpochLease], which it needs both to serve entries and
// to rely on its fences.
//
//	        a writer cannot fence, or the home is gone
//	open -----------------------------------------------> closed, new epoch
//	     <-----------------------------------------------
//	        nobody has extended the closure for a FenceLease
//
// A commit needs a fence under a live epoch lease, or a closure. Under a closure
// it first waits until the leases of the last open epoch have run out; all
// writers wait for that same moment. The home moves only when nobody has
// confirmed it for a whole lease, so one misconfigured process cannot take it
// away, and the cache stays closed until fences on the old home have expired. A
// lost row is treated as if a lease had just been granted.
//
// While a commit is in flight its fence and lease are renewed. If that fails,
// the writer closes the cache before the fence runs out, and keeps it closed
// until the commit ends. A writer that still cannot fence keeps its closure for
// ten seconds after its last write, so that it stalls, and flushes the others, once.
//
// A writer that has no connection to the row but its own transaction's closes the
// cache in that transaction. The row's lock keeps every lease from being renewed.
//
// The folder model holds this protocol in Promela; "make model" checks it.
//
// # Assumptions
//
// Monotonic clocks run at about the same rate, and the clocks of the two servers
// do not jump; they need not agree with each other or with ours. A writer is not
// frozen, or cut off from the epoch row while its fence is lost, for the seconds
// that are left of its protection when it is cleared to commit. One that finds
// this has happened invalidates everything before it returns.
package consistency
