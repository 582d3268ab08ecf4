package engine

import (
	"strings"
	"sync"
	"sync/atomic"

	"github.com/cacheplugin/cacheplugin/consistency"
	"github.com/cacheplugin/cacheplugin/internal/postgres/plan"
	"github.com/cacheplugin/cacheplugin/internal/store"
)

// Counts are what happened to the reads and writes of some tables.
type Counts struct {
	MemoryHits uint64 // reads answered from process memory
	RedisHits  uint64 // reads answered from Redis
	MergedHits uint64 // reads answered by another caller's load
	StaleHits  uint64 // reads answered with an out-of-date copy, under AllowStale
	Rejections uint64 // reads answered as empty by a filter or by key validation
	Misses     uint64 // reads loaded from the database and offered to the cache
	Refreshes  uint64 // background refreshes begun

	Bypasses map[string]uint64 // reads that the cache left to the database, by reason

	Verified    uint64 // hits compared with the database
	Differences uint64 // those that differed

	Invalidations uint64 // commits that invalidated entries
	OutsideWrites uint64 // times that this process invalidated a table, or everything, for a write made without the plugin
	Bytes         int64  // memory that entries take now
}

// Hits is the number of reads that sent no statement.
func (c Counts) Hits() uint64 {
	return c.MemoryHits + c.RedisHits + c.MergedHits + c.StaleHits + c.Rejections
}

// Stats is a snapshot of a cache. Counts start at zero with the process.
type Stats struct {
	Counts
	Tables map[string]Counts // a read of several tables counts for each

	Serving bool
	Reason  string // why it is not serving

	LeaseWaits uint64 // commits that waited for other processes' read leases
	Errors     uint64 // failed calls to Redis, and to PostgreSQL for the plugin's own needs
}

// counters belong to one set of tables, so that a hit costs one addition.
type counters struct {
	tables []string

	memoryHits, redisHits, mergedHits, staleHits atomic.Uint64
	rejections, misses, refreshes                atomic.Uint64
	verified, differences, invalidations         atomic.Uint64
	outsideWrites                                atomic.Uint64
	bytes                                        atomic.Int64
	bypasses                                     sync.Map // plan.Reason → *atomic.Uint64
}

type statistics struct {
	byTables      sync.Map // joined names → *counters
	invalidations atomic.Uint64
	errors        atomic.Uint64
}

func (s *statistics) of(tables ...string) *counters {
	found, _ := s.byTables.LoadOrStore(strings.Join(tables, "\x00"), &counters{tables: tables})
	return found.(*counters)
}

// Count notes a read that was bypassed.
func (st *Statement) Count(reason plan.Reason) {
	count, ok := st.counters.bypasses.Load(reason)
	if !ok {
		count, _ = st.counters.bypasses.LoadOrStore(reason, new(atomic.Uint64))
	}
	count.(*atomic.Uint64).Add(1)
}

func (st *Statement) countHit(origin store.Origin, state store.State) {
	if st.misses.Load() != 0 {
		st.misses.Store(0)
	}
	switch c := st.counters; {
	case state == store.Stale:
		c.staleHits.Add(1)
	case origin == store.Memory:
		c.memoryHits.Add(1)
	case origin == store.Redis:
		c.redisHits.Add(1)
	default:
		c.mergedHits.Add(1)
	}
}

func (e *Engine) countInvalidation(changes *consistency.Changes) {
	e.stats.invalidations.Add(1)
	byTag := e.catalog.Load().counters
	for table := range changes.Tables {
		if c := byTag[table]; c != nil {
			c.invalidations.Add(1)
		}
	}
}

func (c *counters) addTo(sum *Counts) {
	sum.MemoryHits += c.memoryHits.Load()
	sum.RedisHits += c.redisHits.Load()
	sum.MergedHits += c.mergedHits.Load()
	sum.StaleHits += c.staleHits.Load()
	sum.Rejections += c.rejections.Load()
	sum.Misses += c.misses.Load()
	sum.Refreshes += c.refreshes.Load()
	sum.Verified += c.verified.Load()
	sum.Differences += c.differences.Load()
	sum.Invalidations += c.invalidations.Load()
	sum.OutsideWrites += c.outsideWrites.Load()
	sum.Bytes += c.bytes.Load()
	for reason, count := range c.bypasses.Range {
		if sum.Bypasses == nil {
			sum.Bypasses = map[string]uint64{}
		}
		sum.Bypasses[string(reason.(plan.Reason))] += count.(*atomic.Uint64).Load()
	}
}

// Stats returns a snapshot.
func (e *Engine) Stats() Stats {
	status := e.node.Status()
	stats := Stats{
		Tables:     map[string]Counts{},
		Reason:     status.Closed,
		LeaseWaits: status.LeaseWaits,
		Errors:     status.Errors + e.stats.errors.Load(),
	}
	if e.closed.Load() {
		stats.Reason = "it has been closed"
	}
	stats.Serving = stats.Reason == ""
	for _, found := range e.stats.byTables.Range {
		c := found.(*counters)
		c.addTo(&stats.Counts)
		for _, table := range c.tables {
			counts := stats.Tables[table]
			c.addTo(&counts)
			stats.Tables[table] = counts
		}
	}
	stats.Invalidations = e.stats.invalidations.Load()
	return stats
}
