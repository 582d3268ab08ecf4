package benchmarks

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/cacheplugin/cacheplugin"
	"github.com/cacheplugin/cacheplugin/bloomsync"
	"github.com/cacheplugin/cacheplugin/internal/testenv"
)

// few keeps a workload to keys that one round is enough to warm.
func (c *caller) few() int64 { return c.Int64N(100) + 1 }

func absentRow(c *caller) error { return c.db.Find(new([]Member), rowCount+1+c.Int64N(1<<40)).Error }

// BenchmarkReads times each interface and each shape of result against plain GORM.
func BenchmarkReads(b *testing.B) {
	l := newLab(b)
	plain, ours, ctx := []rival{{l.plain(), 1}}, l.ours(cacheplugin.Config{}), context.Background()
	members := func(c *caller) *gorm.DB { return c.db.Model(&Member{}).Where("tenant_id = ?", c.few()) }
	races := []race{
		{name: "gorm.G", work: func(c *caller) error { _, err := gorm.G[Member](c.db).Where("id = ?", c.few()).First(ctx); return err }},
		{name: "repository Get", work: func(c *caller) error { _, err := c.members.Get(ctx, c.few()); return err }},
		{name: "Raw and Scan, a row", work: func(c *caller) error {
			return c.db.Raw("SELECT * FROM members WHERE id = ?", c.few()).Scan(new(Member)).Error
		}},
		{name: "Raw and Scan, 50 rows", work: func(c *caller) error {
			return c.db.Raw("SELECT * FROM members WHERE tenant_id = ?", c.few()).Scan(new([]Member)).Error
		}},
		{name: "50 maps", work: func(c *caller) error { return members(c).Find(new([]map[string]any)).Error }},
		{name: "Pluck", work: func(c *caller) error { return members(c).Pluck("email", new([]string)).Error }},
		{name: "Count", work: func(c *caller) error { return members(c).Count(new(int64)).Error }},
		{name: "Joins, 50 rows", work: func(c *caller) error { return members(c).Joins("Tenant").Find(new([]Member)).Error }},
		{name: "Preload of 50", work: func(c *caller) error { return c.db.Preload("Members").First(new(Tenant), c.few()).Error }},
		{name: "uuid and JSON", work: func(c *caller) error { return c.db.First(new(Document), documentID(int(c.few()))).Error }},
		{name: "absent row, repeated", work: func(c *caller) error { return c.db.Find(new([]Member), -c.few()).Error }},
	}
	for _, rows := range []int{1, 100, 10_000} {
		races = append(races, race{name: fmt.Sprint(rows, " rows"), work: func(c *caller) error {
			return c.db.Order("id").Limit(rows).Find(new([]Member)).Error
		}})
	}
	for _, r := range races {
		r.ours, r.rivals = ours, plain
		r.run(b)
	}

	for name, placement := range map[string]bloomsync.Placement{"in process": bloomsync.InProcess, "bitmap": bloomsync.RedisBitmap, "module": bloomsync.RedisModule} {
		filter := &bloomsync.Config{Placement: placement}
		if err := filter.Validate(ctx, l.redis.Admin); err != nil {
			b.Log("not measured:", err)
			continue
		}
		filtered := l.ours(cacheplugin.Config{Tables: []cacheplugin.Table{{Model: &Member{}, Bloom: filter}}})
		(&race{name: "absent row, filter " + name, work: absentRow, ours: filtered, rivals: plain}).run(b)
	}
}

// BenchmarkWrites times batches and long transactions against plain GORM.
func BenchmarkWrites(b *testing.B) {
	l := newLab(b)
	races := []race{
		{name: "Save", work: func(c *caller) error {
			id := c.anyID()
			return c.db.Save(&Member{ID: id, TenantID: tenantOf(id), Email: fmt.Sprint(id), Version: 1 << 40}).Error
		}},
		{name: "Exec", work: func(c *caller) error { return c.db.Exec("UPDATE members SET score = 1 WHERE id = ?", c.anyID()).Error }},
		{name: "update of 10000 rows", work: func(c *caller) error { return c.db.Model(&Member{}).Where("true").Update("score", 2).Error }},
		{name: "transaction of 1000 updates", work: func(c *caller) error {
			return c.db.Transaction(func(tx *gorm.DB) (err error) {
				for range 1000 {
					err = errors.Join(err, tx.Model(&Member{ID: c.anyID()}).Update("score", 3).Error)
				}
				return err
			})
		}},
	}
	for _, rows := range []int{1, 100, 10_000, 100_000} {
		races = append(races, race{name: fmt.Sprint("batch of ", rows), work: func(c *caller) error {
			return c.db.CreateInBatches(make([]Event, rows), 5000).Error
		}})
	}
	plain, ours := l.plain(), l.ours(cacheplugin.Config{})
	for _, r := range races {
		r.ours, r.rivals = ours, []rival{{plain, 0.7}}
		r.run(b)
	}
}

// BenchmarkDistant puts both servers behind proxies that add latency.
func BenchmarkDistant(b *testing.B) {
	l := newLab(b)
	toPostgres, toRedis := testenv.NewProxy(b, l.postgresAddr), testenv.NewProxy(b, l.redisAddr)
	l.postgresAddr, l.redisAddr = toPostgres.Addr, toRedis.Addr
	plain, aside, ours := l.plain(), l.aside(), l.ours(cacheplugin.Config{})
	for _, s := range []*side{aside, ours} {
		s.open(b)
		require.NoError(b, errors.Join(readAll(newCaller(s, 0)), readAll(newCaller(s, 1))))
	}
	// The proxies' own work makes up the rest of 0.5 ms.
	toPostgres.Delay(100 * time.Microsecond)
	toRedis.Delay(100 * time.Microsecond)
	(&race{name: "round trip", work: func(c *caller) error { return c.client.Ping(b.Context()).Err() }, ours: plain}).run(b)
	for _, r := range []race{
		{name: "point hit", work: func(c *caller) error { return c.point(c.few()) }, rivals: []rival{{aside, 8}}},
		{name: "mix, 1% writes", callers: 16, work: mix(0.01), rivals: []rival{{aside, 3}}},
		{name: "single-row update", work: func(c *caller) error { return c.update(c.anyID()) }, rivals: []rival{{plain, 0.7}}},
		{name: "miss", work: everyReadMisses(), rivals: []rival{{plain, 0.5}}},
	} {
		r.ours = ours
		r.run(b)
	}
}
