package benchmarks

import (
	"errors"
	"os"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/cacheplugin/cacheplugin"
)

func (c *caller) popularID() int64 { return int64(c.zipf.Uint64()) + 1 }
func (c *caller) anyID() int64     { return c.Int64N(rowCount) + 1 }

func pointRead(c *caller) error { return c.point(c.popularID()) }
func listRead(c *caller) error  { return c.list(tenantOf(c.popularID())) }

// readAll is done twice, as a long run of misses is cached only on second sight.
func readAll(c *caller) (err error) {
	for id := int64(0); id < 2*rowCount && err == nil; id++ {
		if err = c.point(id%rowCount + 1); id%rowCount < tenantCount {
			err = errors.Join(err, c.list(id%rowCount+1))
		}
	}
	c.stale = 0
	return err
}

// mix is 15% lists, the given share of updates, half of them to uniform ids, and the rest point reads.
func mix(writes float64) func(*caller) error {
	return func(c *caller) error {
		switch dice := c.Float64(); {
		case dice < writes/2:
			return c.update(c.anyID())
		case dice < writes:
			return c.update(c.popularID())
		case dice < writes+0.15:
			return listRead(c)
		}
		return pointRead(c)
	}
}

func getMany(c *caller) error {
	ids := make([]int64, 100)
	for i := range ids {
		ids[i] = c.Int64N(20)*500 + int64(i) + 1
	}
	_, err := c.members.GetMany(c.db.Statement.Context, ids)
	return err
}

// everyReadMisses asks for a new key each time. One read in a hundred hits, or the
// statement would be taken for one that never repeats.
func everyReadMisses() func(*caller) error {
	var serial atomic.Int64
	return func(c *caller) error {
		id, n := c.anyID(), serial.Add(1)
		if n%100 == 0 {
			id, n = 1, 0
		}
		return c.db.Where("version > ?", -1-n).First(new(Member), id).Error
	}
}

func inTransaction(c *caller) error {
	return c.db.Transaction(func(tx *gorm.DB) (err error) {
		for range 10 {
			err = errors.Join(err, tx.First(new(Member), c.anyID()).Error)
		}
		return err
	})
}

// trickle keeps an instance holding its read lease, and leaves the cores to the writers.
func trickle(c *caller) error {
	time.Sleep(100 * time.Microsecond)
	return errors.Join(c.db.First(new(Tenant), 1).Error, c.db.First(new(Tenant), 2).Error)
}

func BenchmarkTargets(b *testing.B) {
	l := newLab(b)
	plain, aside, memory := l.plain(), l.aside(), l.memory()
	ours, redisOnly := l.ours(cacheplugin.Config{}), l.ours(cacheplugin.Config{MemoryBytes: -1})
	skipping := l.ours(cacheplugin.Config{Tables: []cacheplugin.Table{{Model: &Member{}, Skip: true}}})
	update := func(c *caller) error { return c.update(c.anyID()) }

	var results []result
	for _, r := range []race{
		{name: "point hit", work: pointRead, warmUp: readAll, ours: ours, rivals: []rival{{memory, 2}, {aside, 8}}},
		{name: "50-row hit", work: listRead, warmUp: readAll, ours: ours, rivals: []rival{{memory, 10}}},
		{name: "row from Redis, 1 caller", work: pointRead, warmUp: readAll, ours: redisOnly, rivals: []rival{{aside, 0.9}}},
		{name: "50 rows from Redis, 1 caller", work: listRead, warmUp: readAll, ours: redisOnly, rivals: []rival{{aside, 3}}},
		{name: "row from Redis, 64 callers", callers: 64, work: pointRead, warmUp: readAll, ours: redisOnly, rivals: []rival{{aside, 2}}},
		{name: "GetMany of 100 warm ids", work: getMany, ours: ours, rivals: []rival{{plain, 10}}},
		{name: "mix, 1% writes", callers: 16, work: mix(0.01), warmUp: readAll, ours: ours, rivals: []rival{{aside, 3}}},
		{name: "mix, 5% writes", callers: 16, work: mix(0.05), warmUp: readAll, ours: ours, rivals: []rival{{aside, 2}}},
		{name: "single-row update", work: update, ours: ours, rivals: []rival{{plain, 0.7}}},
		{name: "16 writers on one row", callers: 16, work: func(c *caller) error { return c.update(1) }, beside: trickle,
			ours: ours, rivals: []rival{{plain, 0.7}}},
		{name: "write to an uncached table", work: update, ours: skipping, rivals: []rival{{plain, 0.9}}},
		{name: "miss", work: everyReadMisses(), ours: ours, rivals: []rival{{plain, 0.5}}},
		{name: "bypassed read", work: func(c *caller) error {
			return c.db.First(new(Member), "id = ? AND created_at < now()", c.anyID()).Error
		},
			ours: ours, rivals: []rival{{plain, 0.95}}},
		{name: "10 reads in a transaction", work: inTransaction, ours: ours, rivals: []rival{{plain, 0.95}}},
		{name: "read that never repeats", work: func(c *caller) error {
			return c.db.Where("created_at < ?", time.Now()).First(new(Member), c.anyID()).Error
		},
			ours: ours, rivals: []rival{{plain, 0.95}}},
	} {
		results = append(results, r.run(b)...)
	}
	if *chartPath != "" {
		require.NoError(b, os.WriteFile(*chartPath, chart(results), 0o644))
	}
}
