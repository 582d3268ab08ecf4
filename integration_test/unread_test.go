package integration_test

import (
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/cacheplugin/cacheplugin"
	"github.com/cacheplugin/cacheplugin/internal/testenv"
)

func skipOrders(s *setup) { s.Tables = []cacheplugin.Table{{Model: &Order{}, Skip: true}} }

// raise writes an order, and reports whether the statement was left as GORM built it,
// as it is under a standing fence.
func raise(in *instance) (standing bool) {
	in.counter.Reset()
	require.NoError(in.world.t, in.Model(&Order{ID: 1}).Update("total", gorm.Expr("total + 1")).Error)
	return !strings.Contains(in.counter.Statements()[0], "RETURNING")
}

func raiseUntil(in *instance, done func(standing bool) bool) {
	for deadline := time.Now().Add(patience); !done(raise(in)); time.Sleep(time.Millisecond) {
		require.True(in.world.t, time.Now().Before(deadline), "%+v", in.cache.Stats())
	}
}

func stand(in *instance) { raiseUntil(in, func(standing bool) bool { return standing }) }

func TestWritesToATableThatNobodyCaches(t *testing.T) {
	// In each pair, a skips the orders. b would cache them if it read them.
	start := func(t *testing.T) *pair {
		p := &pair{redis: testenv.StartRedis(t)}
		p.world = worldOn(t, testenv.Database(t), p.redis.Addr)
		p.stock()
		p.a, p.b = p.start(skipOrders), p.start()
		warm(p.b, byID[User](1))
		warm(p.b, byID[Order](1))
		stand(p.a)
		return p
	}
	scenarios{
		"add nothing to the log": func(t *testing.T) {
			p := start(t)
			head := p.redis.Admin.Keys(t.Context(), "*}:head").Val()[0]
			last, unchanged := "", 0
			raiseUntil(p.a, func(bool) bool {
				if seq := p.redis.Admin.HGet(t.Context(), head, "seq").Val(); seq != last {
					last, unchanged = seq, 0
				}
				unchanged++
				return unchanged > 50
			})
			changes(p.b, byID[User](1), func() error { return p.a.Model(&User{ID: 1}).Update("age", 1).Error })
		},
		"are fenced by row again once someone reads it": func(t *testing.T) {
			p := start(t)
			hits := 0
			raiseUntil(p.a, func(standing bool) bool {
				same(p.b, byID[Order](1))
				if _, statements := same(p.b, byID[Order](2)); statements > 0 || standing {
					hits = 0
				}
				hits++
				return hits > 200
			})
		},
		"give way to a warm-up": func(t *testing.T) {
			p := start(t)
			warmer, warmed := p.start(), make(chan error, 1)
			go func() { warmed <- warmer.cache.Warm(t.Context(), &Order{}, cacheplugin.WarmOptions{}) }()
			raiseUntil(p.a, func(bool) bool { return len(warmed) > 0 })
			require.NoError(t, <-warmed)
			hit(p.start(), byID[Order](2))
		},
		"give way to a copy that may be stale": func(t *testing.T) {
			p := start(t)
			raiseUntil(p.a, func(standing bool) bool {
				ask(p.b.Clauses(cacheplugin.AllowStale(time.Hour)), byID[Order](1))
				return !standing
			})
		},
		"leave the table cacheable when they stop": func(t *testing.T) {
			p := start(t)
			require.NoError(t, p.a.cache.Close(t.Context()))
			warm(p.b, byID[Order](1))
		},
		"see a trigger that is added under them": func(t *testing.T) {
			p := start(t)
			hold, written := p.a.counter.HoldBefore(`UPDATE "orders"`), make(chan error)
			go func() { written <- p.a.Model(&Order{ID: 1}).Update("total", 0).Error }()
			hold.Wait(t)
			require.NoError(t, p.b.Exec(`
				CREATE FUNCTION older() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN UPDATE users SET age = age + 1; RETURN NULL; END';
				CREATE TRIGGER older AFTER UPDATE ON orders FOR EACH ROW EXECUTE FUNCTION older()`).Error)
			changes(p.b, byID[User](1), func() error { hold.Release(); return <-written })
		},
		"outlast the loss of their fence": func(t *testing.T) {
			p := start(t)
			p.admin("flushall")
			raiseUntil(p.a, func(bool) bool {
				same(p.b, byID[Order](1))
				_, statements := same(p.b, byID[Order](1))
				return statements == 0
			})
			changes(p.b, byID[Order](1), func() error { raise(p.a); return nil })
		},
	}.run(t)
}
