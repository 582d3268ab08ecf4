package bloomsync

import (
	"context"
	"errors"
	"time"

	"github.com/cacheplugin/cacheplugin/consistency"
	"github.com/cacheplugin/cacheplugin/internal/redisx"
	"github.com/cacheplugin/cacheplugin/internal/wait"
)

const (
	reviewEvery = 50 * time.Millisecond
	// persistFor is how long after the last lookup unfinished work is still tried.
	// It outlasts the closure that follows a new epoch.
	persistFor = 3 * consistency.FenceLease

	// A scan is followed by a rest of minRest plus restFactor times what it took.
	minRest    = 100 * time.Millisecond
	restFactor = 4
	maxBackoff = 30 * time.Second

	// A tracked value takes over ten times the memory of a scanned one, so the
	// backlog is kept to a share of the table, well short of where tracking gives up.
	minBacklog   = 1 << 14
	maxBacklog   = consistency.MaxTracked / 4
	backlogShare = 32
)

// A keeper is the goroutine that keeps a filter's snapshot current.
type keeper struct {
	*Filter
	unloadable  uint64    // the salt of a build that failed to load
	silentSince time.Time // since when Redis has not answered for the lock; zero if it did
	unshared    bool      // the last build could not be stored, which has been logged
	failure     failure
}

// A failure is a run of scans that failed. The zero value is none.
type failure struct {
	stamp         consistency.Stamp
	ended         time.Time
	rest, backoff time.Duration
}

func (k *keeper) run(ctx context.Context) {
	var demanded time.Time
	for settled := true; ; {
		if settled || time.Since(demanded) > persistFor || len(k.demand) > 0 {
			select {
			case <-k.demand:
				demanded = time.Now()
			case <-ctx.Done():
				return
			}
		}
		settled = k.review(ctx)
		if wait.Sleep(ctx, reviewEvery) != nil {
			return
		}
	}
}

// review takes one step towards a good snapshot, and reports whether there was none to take.
func (k *keeper) review(ctx context.Context) (settled bool) {
	view, ok := k.source.Node.View(ctx)
	if !ok {
		return false
	}
	current := k.current.Load()
	if !k.due(view, current) {
		return true
	}
	// While a write of unknown values is in flight, any snapshot is spoiled by its lift.
	if !view.Complete(view.Stamp(), k.dependency(nil)) {
		return false
	}
	shelf := newShelf(k.config, k.source, view)
	latest := shelf.latest(ctx)
	if k.improves(view, latest, current) {
		k.load(ctx, shelf, latest)
	} else if !k.backingOff(view) && !k.resting(view, latest) && (current == nil || !k.resting(view, &current.manifest)) {
		k.buildOnce(ctx, shelf, view, latest)
	}
	return false
}

func (k *keeper) due(view consistency.View, current *snapshot) bool {
	return !k.serves(view, current) || view.Now()-current.Began >= k.refreshAge(&current.manifest) || k.backlogged(view, current)
}

// backlogged reports whether too many values have been written since the snapshot.
// Older ones are forgotten only when they are in the way: that spoils every older
// snapshot, and two filters with one tag would otherwise take turns at it forever.
func (k *keeper) backlogged(view consistency.View, current *snapshot) bool {
	limit := min(max(minBacklog, int(current.Keys/backlogShare)), maxBacklog)
	return view.Forget(consistency.Stamp{}, k.source.Column) > limit && view.Forget(current.Stamp, k.source.Column) > limit
}

// refreshAge leaves the next scan twice the time of the last, if it can do so and
// still leave the table alone half of the time.
func (k *keeper) refreshAge(build *manifest) time.Duration {
	return max(k.config.MaxAge-max(k.config.MaxAge/4, 2*build.Took), 2*build.Took)
}

func (k *keeper) resting(view consistency.View, build *manifest) bool {
	return build != nil && view.Now()-build.Began < min(build.Took+restAfter(build.Took), k.refreshAge(build))
}

func restAfter(took time.Duration) time.Duration { return minRest + restFactor*took }

// backingOff is cut short by DDL, which may have created the table.
func (k *keeper) backingOff(view consistency.View) bool {
	waited := time.Since(k.failure.ended)
	return waited < k.failure.rest || waited < k.failure.backoff && view.SchemaValid(k.failure.stamp)
}

func (k *keeper) improves(view consistency.View, latest *manifest, current *snapshot) bool {
	if latest == nil || latest.Salt == k.unloadable || !k.vouches(view, latest) {
		return false
	}
	return current == nil || latest.Salt != current.Salt && (latest.Began > current.Began || !k.serves(view, current))
}

func (k *keeper) load(ctx context.Context, shelf *shelf, build *manifest) {
	bits, err := shelf.store(build.layout).open(ctx)
	if err != nil {
		k.unloadable = build.Salt
		k.source.Logger.Debug("cacheplugin: a shared filter did not load", "error", err)
		return
	}
	k.loads.Add(1)
	k.current.Store(&snapshot{manifest: *build, prober: bits, placement: k.config.Placement})
}

// buildOnce scans the table, unless another process is doing so or has done so since latest.
func (k *keeper) buildOnce(ctx context.Context, shelf *shelf, view consistency.View, latest *manifest) {
	lock, err := shelf.lock(latest)
	if err != nil && !errors.Is(err, redisx.ErrTaken) && !redisx.Answered(err) {
		// The log may be in reach while the lock, on another node of a cluster, is not.
		if k.silentSince.IsZero() {
			k.silentSince = time.Now()
		}
		if time.Since(k.silentSince) < lockLease {
			return
		}
	}
	k.silentSince = time.Time{}
	if errors.Is(err, redisx.ErrTaken) {
		return
	}
	if lock != nil {
		defer lock.Unlock()
	}

	began := time.Now()
	built, unstored, err := k.build(ctx, shelf, view)
	if err != nil {
		k.failed(ctx, err, view.Stamp(), time.Since(began))
		return
	}
	if unstored == nil {
		unstored = shelf.publish(ctx, &built.manifest, latest)
	}
	if unstored != nil && !k.unshared && ctx.Err() == nil {
		k.source.Logger.Warn("cacheplugin: a filter could not be stored in Redis; each process builds its own", "error", unstored)
	}
	k.unshared, k.failure = unstored != nil, failure{}
	k.builds.Add(1)
	k.current.Store(built)
}

func (k *keeper) failed(ctx context.Context, err error, stamp consistency.Stamp, took time.Duration) {
	if k.failure.ended.IsZero() && ctx.Err() == nil {
		k.source.Logger.Warn("cacheplugin: a filter could not be built; lookups go on without it, and it is tried again", "error", err)
	}
	k.failure = failure{stamp, time.Now(), restAfter(took), min(max(minRest, 2*k.failure.backoff), maxBackoff)}
}
