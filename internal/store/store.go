// Package store keeps entries in two tiers, process memory and Redis, and holds
// the one path on which a missing entry is loaded.
//
// Merging and locks only reduce load. Whether an entry may be served is always
// decided by its stamp and a [consistency.View].
package store

import (
	"context"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"github.com/maypok86/otter/v2"
	"github.com/redis/go-redis/v9"

	"github.com/cacheplugin/cacheplugin/consistency"
	"github.com/cacheplugin/cacheplugin/internal/redisx"
	"github.com/cacheplugin/cacheplugin/internal/rowset"
)

// Config sets up a [Store].
type Config struct {
	MemoryBytes int64           // zero turns the memory tier off
	Redis       *redisx.Batcher // nil turns the Redis tier, and the mutex, off
	LockWait    time.Duration   // the longest wait for another caller's load
	LockLease   time.Duration   // how long the mutex outlives its holder
	MaxLoads    int             // the most loads at once
	Now         func() consistency.Time
}

// A Store is the two tiers of one database.
type Store struct {
	config Config
	memory *otter.Cache[Key, *Entry]
	clock  *otter.CoarseClock // only frees memory; an entry has its own times
	loads  chan struct{}      // a token for each load under way

	lifetime   context.Context
	stop       context.CancelFunc
	refreshing sync.WaitGroup

	mu      sync.Mutex
	flights map[flightKey]*flight
}

const clockTick = time.Second

// InPlace runs otter's housekeeping on its caller, for less than a goroutine costs to wake.
func InPlace(work func()) { work() }

// New returns an empty store.
func New(config Config) *Store {
	s := &Store{config: config, loads: make(chan struct{}, config.MaxLoads), flights: map[flightKey]*flight{}}
	s.lifetime, s.stop = context.WithCancel(context.Background())
	if config.MemoryBytes > 0 {
		s.clock = otter.NewCoarseClock(clockTick)
		s.memory = otter.Must(&otter.Options[Key, *Entry]{
			Clock:            s.clock,
			Executor:         InPlace,
			MaximumWeight:    uint64(config.MemoryBytes),
			Weigher:          func(_ Key, e *Entry) uint32 { return e.weight() },
			ExpiryCalculator: otter.ExpiryWritingFunc(func(e otter.Entry[Key, *Entry]) time.Duration { return e.Value.keep + 2*clockTick }),
			OnAtomicDeletion: func(e otter.DeletionEvent[Key, *Entry]) { e.Value.bytes.Add(-int64(e.Value.weight())) },
		})
	}
	return s
}

// Close ends the refreshes under way and frees the memory tier.
func (s *Store) Close() {
	s.mu.Lock()
	s.stop()
	s.mu.Unlock()
	s.refreshing.Wait()
	if s.memory != nil {
		s.memory.InvalidateAll()
		s.memory.StopAllGoroutines()
		s.clock.Stop()
	}
}

// A Slot is the place of one entry, as one read sees it.
type Slot struct {
	Key      Key
	View     consistency.View
	Deps     []consistency.Dependency
	Lifetime Lifetime
	Header   *rowset.Header // what the rows' header is likely to be
	Bytes    *atomic.Int64  // counts the memory that the entry takes
}

// Memory returns the entry in the memory tier, whatever its state, or nil.
func (s *Store) Memory(key *Key) *Entry {
	if s.memory == nil {
		return nil
	}
	// A sample of the reads tells the eviction policy what is popular, at a fraction of the cost.
	if rand.Uint32()%8 != 0 {
		found, _ := s.memory.GetEntryQuietly(*key)
		return found.Value
	}
	entry, _ := s.memory.GetIfPresent(*key)
	return entry
}

// Drop removes an entry from this process and from Redis.
func (s *Store) Drop(slot *Slot) {
	if s.memory != nil {
		s.memory.Invalidate(slot.Key)
	}
	if s.config.Redis != nil {
		name := slot.vault().Name
		s.config.Redis.Send(name, redis.NewIntCmd(context.Background(), "unlink", name))
	}
}

// Shared returns the entries that Redis has for slots, in one round trip. Those
// that are missing or may not be served are nil.
func (s *Store) Shared(ctx context.Context, slots []Slot) []*Entry {
	entries := make([]*Entry, len(slots))
	if s.config.Redis == nil || len(slots) == 0 {
		return entries
	}
	vaults, gets := make([]redisx.Vault, len(slots)), make([]redis.Cmder, len(slots))
	for i := range slots {
		vaults[i] = slots[i].vault()
		gets[i] = newGet(&vaults[i])
	}
	if s.config.Redis.Do(ctx, vaults[0].Name, gets...) == nil {
		likely := slots[0].Header
		for i := range slots {
			slots[i].Header = likely
			if entry, state := s.adopt(&slots[i], &vaults[i], gets[i].(*redis.StringCmd)); state >= Due {
				entries[i], likely = entry, entry.Rows.Header
			}
		}
	}
	return entries
}

// A Mark is taken just before a query is sent.
type Mark struct {
	stamp consistency.Stamp
	at    consistency.Time
}

// Put stores the rows of each slot, which were loaded after mark, in one round trip.
// With confirm it waits for that.
func (s *Store) Put(ctx context.Context, slots []Slot, rows []rowset.Set, mark Mark, confirm bool) error {
	var name string
	var sets []redis.Cmder
	for i := range slots {
		vault := slots[i].vault()
		if sets == nil {
			name = vault.Name
		}
		sets = append(sets, s.fill(&slots[i], &vault, s.newEntry(&slots[i], mark, rows[i]))...)
	}
	switch {
	case sets == nil:
	case confirm:
		if err := s.config.Redis.Do(ctx, name, sets...); err != nil {
			return err
		}
		return sets[len(sets)-1].Err()
	default:
		s.config.Redis.Send(name, sets...)
	}
	return nil
}

func (s *Store) newEntry(slot *Slot, mark Mark, rows rowset.Set) *Entry {
	entry := &Entry{Rows: rows, Stamp: mark.stamp, loadedAt: mark.at, took: s.config.Now() - mark.at, deadline: slot.Lifetime.Deadline}
	entry.dependOn(slot.Deps)
	return entry
}

// fill keeps an entry in memory and returns the command that shares it, unless a
// write has overtaken it.
func (s *Store) fill(slot *Slot, vault *redisx.Vault, entry *Entry) []redis.Cmder {
	// An overtaken result is still a good copy, and on a busy table the only kind there is.
	if !slot.View.Valid(entry.Stamp, entry.Deps) && slot.Lifetime.Stale == 0 {
		return nil
	}
	if !s.keep(slot, entry) || s.config.Redis == nil {
		return nil
	}
	return []redis.Cmder{
		redis.NewStatusCmd(context.Background(), "set", vault.Name, vault.Seal(entry.encode()), "px", entry.keep.Milliseconds()+1),
	}
}

// keep puts an entry into memory, and reports whether it has any life left.
func (s *Store) keep(slot *Slot, entry *Entry) bool {
	expiry, _ := entry.expiry(&slot.Lifetime)
	entry.keep = expiry + max(slot.Lifetime.Stale, slot.Lifetime.Spread) - s.config.Now()
	if entry.keep > 0 && s.memory != nil {
		entry.bytes = slot.Bytes
		entry.bytes.Add(int64(entry.weight()))
		s.memory.Set(slot.Key, entry)
	}
	return entry.keep > 0
}

// adopt opens the reply to a GET, and keeps the entry if it may be served.
func (s *Store) adopt(slot *Slot, vault *redisx.Vault, get *redis.StringCmd) (*Entry, State) {
	sealed, err := get.Bytes()
	if err != nil {
		return nil, Dead
	}
	plain, _ := vault.Open(sealed) // what does not open does not decode
	entry := decodeEntry(plain, slot.Header)
	if entry == nil {
		return nil, Dead
	}
	entry.dependOn(slot.Deps)
	// The view vouches for the entry as of its own time, however long the caller has waited since.
	state := entry.Judge(slot.View.Valid(entry.Stamp, entry.Deps), slot.View.Now(), &slot.Lifetime)
	if state != Dead {
		s.keep(slot, entry)
	}
	return entry, state
}

func (slot *Slot) vault() redisx.Vault {
	return redisx.NewVault(slot.View.KeyPrefix(), slot.View.Secret(), &slot.Key)
}

func newGet(vault *redisx.Vault) *redis.StringCmd {
	return redis.NewStringCmd(context.Background(), "get", vault.Name)
}
