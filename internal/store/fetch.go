package store

import (
	"context"
	"errors"
	"strconv"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/cacheplugin/cacheplugin/consistency"
	"github.com/cacheplugin/cacheplugin/internal/redisx"
	"github.com/cacheplugin/cacheplugin/internal/rowset"
	"github.com/cacheplugin/cacheplugin/internal/wait"
)

// ErrBusy reports that an impatient caller ran out of its wait for another's load.
var ErrBusy = errors.New("cacheplugin: another caller is still loading this result")

// A waiter looks again after firstPoll, and then less and less often.
const firstPoll, slowestPoll = time.Millisecond, 5 * time.Millisecond

// An Origin is where a result came from.
type Origin uint8

// The origins.
const (
	Database Origin = iota
	Memory
	Redis
	Merged // another caller's load
	Filter // known to be empty
)

// A Result is the answer to a read.
type Result struct {
	Rows *rowset.Set
	// Rest, if not nil, has the rows past the size limit, or the error that ended them.
	Rest   rowset.Source
	Origin Origin
	// Private keeps a loaded result out of the tiers, and from other callers.
	Private bool
	Entry   *Entry // nil if the result has none
	State   State

	turn time.Duration // in place of an answer: how long its reload has to wait
}

// A Loader runs a query.
type Loader func(context.Context) (Result, error)

// An Outlook is what a caller expects of Redis, which decides how much is worth asking it.
type Outlook uint8

// The outlooks.
const (
	MayHit   Outlook = iota // look, and take the mutex only after a miss
	MayMiss                 // take the mutex and look, in one round trip
	WillMiss                // just load
)

// A Request asks for the entry of a slot.
type Request struct {
	Slot
	Load      Loader
	Outlook   Outlook
	Impatient bool // fail with ErrBusy rather than load after a long wait
	// Split, if set, stores the parts of a loaded result, which is itself only shared
	// with the callers of this process that wait for it.
	Split func(Mark, *rowset.Set)

	refresh bool
}

// A flightKey keeps refreshes apart: a caller who can hit must not wait for one.
type flightKey struct {
	Key
	refresh bool
}

func (r *Request) flightKey() flightKey { return flightKey{r.Key, r.refresh} }

// A flight is one caller's fetch, which others of this process may share.
type flight struct {
	stamp consistency.Stamp
	done  chan struct{}
	// Set before done is closed.
	result    Result
	abandoned bool // its caller went away, which says nothing about the query
}

// Load runs load once it has its turn among the loads of this process.
func (s *Store) Load(ctx context.Context, load Loader) (Result, error) {
	select {
	case s.loads <- struct{}{}:
		defer func() { <-s.loads }()
		return load(ctx)
	case <-ctx.Done():
		return Result{}, ctx.Err()
	}
}

// Fetch answers a request from another caller's fetch, from Redis, or by loading.
func (s *Store) Fetch(ctx context.Context, r *Request) (Result, error) {
	for {
		result, err := s.share(ctx, r)
		if result.turn <= 0 {
			return result, err
		}
		if wait.Sleep(ctx, result.turn) != nil {
			return Result{}, ctx.Err()
		}
	}
}

// share leads a flight, or takes the result of one.
func (s *Store) share(ctx context.Context, r *Request) (Result, error) {
	giveUp := time.Now().Add(s.config.LockWait)
	for {
		f, leads := s.join(r)
		if leads {
			return s.lead(ctx, r, f, giveUp)
		}
		if !wait.For(ctx, f.done, time.Until(giveUp)) {
			return s.loadAlone(ctx, r)
		}
		shared := f.result
		switch {
		case f.abandoned, shared.turn > 0 && r.Lifetime.Spread == 0:
			continue
		case shared.turn > 0:
			return shared, nil
		case shared.Entry == nil:
			return s.Load(ctx, r.Load) // each caller gets its own error, or its own stream
		}
		// The leader's lifetime may be longer than ours, or allow a copy, and its
		// load may have begun before a deadline that we came after.
		if shared.State = shared.Entry.Judge(shared.State >= Due, r.View.Now(), &r.Lifetime); shared.State != Dead {
			shared.Origin = Merged
			return shared, nil
		}
	}
}

// join shares a flight only if nothing that r depends on was written since it began:
//
//	A  stamp = 7, SELECT sees old, ... still reading
//	W  fence (8), COMMIT, lift (9)
//	B  starts; sharing A's result would give it the old row
func (s *Store) join(r *Request) (f *flight, leads bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if f = s.flights[r.flightKey()]; f != nil && r.View.Valid(f.stamp, r.Deps) {
		return f, false
	}
	f = &flight{stamp: r.View.Stamp(), done: make(chan struct{}), abandoned: true}
	s.flights[r.flightKey()] = f
	return f, true
}

func (s *Store) lead(ctx context.Context, r *Request, f *flight, giveUp time.Time) (Result, error) {
	defer func() {
		s.mu.Lock()
		if s.flights[r.flightKey()] == f {
			delete(s.flights, r.flightKey())
		}
		s.mu.Unlock()
		close(f.done)
	}()
	result, err := s.obtain(ctx, r, giveUp)
	f.result, f.abandoned = result, err != nil && (ctx.Err() != nil || errors.Is(err, ErrBusy))
	return result, err
}

// obtain finds the entry in Redis, or loads it under the fleet's mutex.
func (s *Store) obtain(ctx context.Context, r *Request, giveUp time.Time) (Result, error) {
	vault := r.vault()
	found := func(get *redis.StringCmd) (Result, bool) {
		entry, state := s.adopt(&r.Slot, &vault, get)
		switch {
		case state != Dead:
			return Result{Rows: &entry.Rows, Origin: Redis, Entry: entry, State: state}, true
		case entry == nil || r.Lifetime.Spread == 0:
			return Result{}, false
		}
		turn := entry.Turn(s.config.Now(), &r.Lifetime)
		return Result{turn: turn}, turn > 0
	}
	if s.config.Redis == nil || r.Split != nil || r.Outlook == WillMiss {
		return s.rebuild(ctx, r, &vault, nil)
	}
	if r.Outlook == MayHit {
		get := newGet(&vault)
		if s.config.Redis.Do(ctx, vault.Name, get) != nil {
			return s.rebuild(ctx, r, &vault, nil)
		}
		if result, ok := found(get); ok {
			return result, nil
		}
	}

	// A write renames the lock, so that nobody waits for a load that it has made useless.
	version, _ := r.View.Version(r.Deps)
	name := vault.Name + ":lock:" + strconv.FormatUint(version, 36)
	for pause := firstPoll; ; pause = min(2*pause, slowestPoll) {
		// The GET follows the attempt: a holder stores before it unlocks.
		get := newGet(&vault)
		lock, err := s.config.Redis.TryLock(name, s.config.LockLease, get)
		if err != nil && !errors.Is(err, redisx.ErrTaken) {
			return s.rebuild(ctx, r, &vault, nil)
		}
		if result, ok := found(get); ok {
			if lock != nil {
				lock.Unlock()
			}
			return result, nil
		}
		if lock != nil {
			return s.rebuild(ctx, r, &vault, lock)
		}
		if wait.Sleep(ctx, pause) != nil || time.Now().After(giveUp) {
			return s.loadAlone(ctx, r)
		}
	}
}

// loadAlone is what a caller does whose wait for another's load has ended early.
func (s *Store) loadAlone(ctx context.Context, r *Request) (Result, error) {
	if err := ctx.Err(); err != nil {
		return Result{}, err
	}
	if r.Impatient {
		return Result{}, ErrBusy
	}
	vault := r.vault()
	return s.rebuild(ctx, r, &vault, nil)
}

// rebuild loads and stores the entry, and releases lock, if there is one, whatever happens.
func (s *Store) rebuild(ctx context.Context, r *Request, vault *redisx.Vault, lock *redisx.Lock) (Result, error) {
	var set []redis.Cmder
	defer func() {
		if lock != nil {
			lock.Unlock(set...)
		} else if set != nil {
			s.config.Redis.SendSoon(vault.Name, set...)
		}
	}()
	var mark Mark
	result, err := s.Load(ctx, func(ctx context.Context) (Result, error) {
		mark = Mark{r.View.Stamp(), s.config.Now()}
		return r.Load(ctx)
	})
	if err != nil || result.Rest != nil || result.Private {
		return result, err
	}
	result.Entry, result.State = s.newEntry(&r.Slot, mark, *result.Rows), Fresh
	if r.Split != nil {
		r.Split(mark, result.Rows)
	} else {
		set = s.fill(&r.Slot, vault, result.Entry)
	}
	return result, nil
}
