package integration_test

import (
	"context"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/cacheplugin/cacheplugin/consistency"
	"github.com/cacheplugin/cacheplugin/internal/testenv"
)

func TestFaultOnTheWayToRedis(t *testing.T) {
	everyLink := func(fault func(*testenv.Proxy)) func(*testing.T) {
		return func(t *testing.T) {
			p := newPair(t)
			p.survive(p.onBothLinks(fault), p.onBothLinks((*testenv.Proxy).Heal))
		}
	}
	scenarios{
		"refused": everyLink((*testenv.Proxy).Refuse),
		"hung":    everyLink((*testenv.Proxy).Hang),
		"slow":    everyLink(func(p *testenv.Proxy) { p.Delay(120 * time.Millisecond) }),
		"one instance cut off": func(t *testing.T) {
			p := newPair(t)
			p.survive(p.toA.Hang, p.toA.Heal)
		},
		"one instance on another server": func(t *testing.T) {
			p := newPair(t)
			steady := p.start()
			warm(steady, byID[User](1))
			stray := p.prepare(through(testenv.StartRedis(t).Addr))
			require.NoError(t, stray.Use(stray.cache))
			bypassed(stray, byID[User](1))
			hit(steady, byID[User](1))
			p.survive(func() {
				p.write(stray, 1)
				same(p.a, byID[User](1))
				p.write(p.b, 1)
				same(stray, byID[User](1))
			}, func() { require.NoError(t, stray.cache.Close(t.Context())) })
		},
		"one slow instance leaves the others cached": func(t *testing.T) {
			p := newPair(t)
			steady := p.start()
			warm(steady, byID[User](3))
			p.toA.Delay(40 * time.Millisecond)
			for range 5 {
				p.exchange()
				hit(steady, byID[User](3))
			}
		},
		"down at start-up": func(t *testing.T) {
			w := newWorld(t)
			proxy := testenv.NewProxy(t, w.redisAddr)
			proxy.Refuse()
			in := w.prepare(defaultTimeout, through(proxy.Addr))
			require.NoError(t, in.Use(in.cache))
			require.NoError(t, in.AutoMigrate(&Company{}))
			require.NoError(t, in.Create(&Company{Name: "acme"}).Error)
			bypassed(in, byID[Company](1))
			assert.Positive(t, in.cache.Stats().Errors)
			assert.Contains(t, in.cache.Stats().Reason, "Redis")
			proxy.Heal()
			in.ready()
			warm(in, byID[Company](1))
		},
		"reads do not wait, and writes stall once": func(t *testing.T) {
			p := newPair(t)
			p.warmAll()
			p.toA.Hang()
			p.write(p.a, 1)
			began := time.Now()
			for range 10 {
				p.write(p.a, 1)
				for range 20 {
					ask(p.a.DB, byID[User](1))
				}
			}
			// Either a stall for each write or a timeout for each read would take 20 s.
			assert.Less(t, time.Since(began), 15*time.Second)
			p.toA.Heal()
		},
		"one line says closed, and one reopened": func(t *testing.T) {
			p := newPair(t)
			var log journal
			p.a = p.start(log.attach, through(p.toA.Addr))
			p.survive(p.onBothLinks((*testenv.Proxy).Refuse), p.onBothLinks((*testenv.Proxy).Heal))
			lines := log.read()
			require.Len(t, lines, 2)
			assert.Regexp(t, "WARN.*the cache is closed.*reason=.*Redis", lines[0])
			assert.Regexp(t, "INFO.*the cache has reopened", lines[1])
		},
		"the context ends right after the commit": func(t *testing.T) {
			p := newPair(t)
			ctx, cancel := context.WithCancel(t.Context())
			changes(p.b, byID[User](1), func() error {
				defer cancel()
				return p.a.WithContext(ctx).Model(&User{ID: 1}).Update("name", "new").Error
			})
			p.warmAll()
		},
	}.run(t)
}

func TestFaultInRedis(t *testing.T) {
	once := func(command ...any) func(*testing.T) {
		return func(t *testing.T) {
			p := newPair(t)
			p.survive(func() { p.admin(command...) }, nil)
		}
	}
	all := scenarios{
		"flushed":         once("flushall"),
		"scripts flushed": once("script", "flush"),
		"restarted from an old snapshot": func(t *testing.T) {
			p := newPair(t, func(s *setup) { s.MemoryBytes = -1 })
			p.survive(func() {
				p.admin("save")
				p.write(p.a, 1)
				p.redis.Kill(t)
				p.redis.Start(t)
				same(p.b, byID[User](1))
			}, nil)
		},
		"corrupt, foreign and replayed values": func(t *testing.T) {
			p := newPair(t, func(s *setup) { s.MemoryBytes = -1 })
			p.warmAll()
			keys := p.redis.Admin.Keys(t.Context(), "*}").Val()
			require.Len(t, keys, 3)
			old := p.redis.Admin.MGet(t.Context(), keys...).Val()
			p.write(p.a, 1)
			for _, damage := range []func(i int){
				func(i int) { p.admin("set", keys[i], old[i]) },
				func(i int) { p.admin("set", keys[i], old[(i+1)%3]) },
				func(i int) { p.admin("setrange", keys[i], 30, "junk") },
				func(i int) { p.admin("del", keys[i]); p.admin("rpush", keys[i], "a list") },
			} {
				for i := range keys {
					damage(i)
				}
				p.warmAll()
			}
		},
	}
	for _, policy := range []string{"noeviction", "allkeys-lru", "allkeys-lfu", "allkeys-random", "volatile-lru", "volatile-lfu", "volatile-random", "volatile-ttl"} {
		all["full under "+policy] = func(t *testing.T) {
			p := newPair(t)
			p.survive(
				func() { p.admin("config", "set", "maxmemory-policy", policy, "maxmemory", 1) },
				func() { p.admin("config", "set", "maxmemory", 0) })
		}
	}
	all.run(t)
}

// The fence of a commit in flight is lost with its server:
//
//	writer                    reader
//	fence, COMMIT waits
//	                          Redis fails over; the cache reopens; loads the old row
//	the standby answers
func commitWaitsForAStandby(t *testing.T) {
	primary, sentinel := testenv.StartPostgres(t, "synchronous_commit=on"), testenv.StartSentinel(t)
	standby := primary.Standby(t)
	p := pairWith(t, primary.DSN, func() redis.UniversalClient { return sentinelClient(sentinel) })
	p.warmAll()
	primary.Synchronous(t)
	standby.Stop(t)

	committed := make(chan error, 1)
	go func() { committed <- p.a.Model(&User{ID: 1}).Update("name", "late").Error }()
	require.Eventually(t, func() bool {
		var waiting int
		p.plain.Raw("SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'SyncRep'").Scan(&waiting)
		return waiting > 0
	}, patience, 10*time.Millisecond)
	sentinel.Master(t).Kill(t)
	sentinel.Master(t)
	watch(p.b, 1)
	bypassed(p.b, byID[User](1))

	standby.Start(t)
	require.NoError(t, <-committed)
	user, _ := same(p.b, byID[User](1))
	assert.Equal(t, "late", user.Name)
	p.warmAll()
}

func sentinelClient(s *testenv.Sentinel) redis.UniversalClient {
	return redis.NewFailoverClient(&redis.FailoverOptions{MasterName: s.MasterName, SentinelAddrs: s.Addrs})
}

func pairWith(t *testing.T, dsn string, connect func() redis.UniversalClient) *pair {
	p := &pair{world: worldOn(t, dsn, "")}
	p.stock()
	p.a, p.b = p.start(defaultTimeout, withClient(t, connect())), p.start(defaultTimeout, withClient(t, connect()))
	return p
}

// onCluster returns a pair on a cluster, a client of the test's own, and a key of the log.
func onCluster(t *testing.T, cluster *testenv.Cluster) (p *pair, client *redis.ClusterClient, head string) {
	p = pairWith(t, testenv.Database(t), func() redis.UniversalClient {
		return redis.NewClusterClient(&redis.ClusterOptions{Addrs: cluster.Addrs, RouteRandomly: true})
	})
	client = redis.NewClusterClient(&redis.ClusterOptions{Addrs: cluster.Addrs})
	t.Cleanup(func() { _ = client.Close() })
	var database string
	require.NoError(t, p.plain.Raw("SELECT split_part(owner, ' ', 1) FROM cacheplugin_epoch").Scan(&database).Error)
	head = consistency.KeyPrefix(database) + "{" + database + "}:head"
	require.EqualValues(t, 1, client.Exists(t.Context(), head).Val())
	return p, client, head
}

func TestFaultInSentinelAndCluster(t *testing.T) {
	scenarios{
		"a commit waits for a standby while the master dies": commitWaitsForAStandby,
		"the old master goes on taking writes": func(t *testing.T) {
			sentinel := testenv.StartSentinel(t)
			p := pairWith(t, testenv.Database(t), func() redis.UniversalClient { return sentinelClient(sentinel) })
			p.survive(func() { sentinel.Failover(t) }, nil)
		},
		"the master of the log's slot dies": func(t *testing.T) {
			cluster := testenv.StartCluster(t, testenv.WithReplicas())
			p, _, head := onCluster(t, cluster)
			master := cluster.Master(t, head)
			p.survive(func() { master.Kill(t) }, func() { cluster.Master(t, head) })
		},
		"values spread, and the log's slot moves": func(t *testing.T) {
			cluster := testenv.StartCluster(t)
			p, client, head := onCluster(t, cluster)
			changes(p.b, func(db *gorm.DB, rows *[]string) *gorm.DB {
				return db.Raw(`SELECT u.name || c.name || o.total FROM users u
					JOIN companies c ON c.id = u.company_id JOIN orders o ON o.user_id = u.id ORDER BY o.id`).Scan(rows)
			}, func() error {
				return p.a.Transaction(func(tx *gorm.DB) error {
					rename(t, tx, 1, "anne")
					require.NoError(t, tx.Model(&Company{ID: 1}).Update("name", "initech").Error)
					return tx.Model(&Order{ID: 1}).Update("total", 11).Error
				})
			})
			for id := range 40 {
				warm(p.a, byID[User](id))
			}
			require.NoError(t, client.ForEachMaster(t.Context(), func(ctx context.Context, node *redis.Client) error {
				assert.Contains(t, strings.Join(node.Keys(ctx, "*}").Val(), " "), "cacheplugin:", "a node has no entry")
				return nil
			}))
			p.survive(func() { cluster.MoveSlot(t, head) }, nil)
		},
		"a ring is refused": func(t *testing.T) {
			w := newWorld(t)
			in := w.prepare(withClient(t, redis.NewRing(&redis.RingOptions{Addrs: map[string]string{"only": w.redisAddr}})))
			assert.ErrorContains(t, in.Use(in.cache), "Ring")
		},
	}.run(t)
}
