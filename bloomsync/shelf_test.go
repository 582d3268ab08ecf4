package bloomsync

import (
	"context"
	"strings"
	"testing"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/cacheplugin/cacheplugin/consistency"
	"github.com/cacheplugin/cacheplugin/internal/testenv"
)

// damages are scripts that spoil KEYS[1]. KEYS[2] is the same key of an empty table's filter.
var damages = map[string]string{
	"deleted":      `redis.call('del', KEYS[1])`,
	"another type": `redis.call('del', KEYS[1]) redis.call('rpush', KEYS[1], 'x')`,
	"foreign":      `redis.call('rename', KEYS[2], KEYS[1])`,
	"recreated by an add": `local kind = redis.call('type', KEYS[1]).ok
		redis.call('del', KEYS[1])
		if kind == 'string' then redis.call('setbit', KEYS[1], 1e6, 1) else redis.call('bf.add', KEYS[1], 'x') end`,
	"truncated":       `redis.call('set', KEYS[1], string.sub(tostring(redis.pcall('get', KEYS[1])), 1, 100))`,
	"zeroed within":   editBytes + `string.sub(s, 1, 72) .. string.rep('\0', 64) .. string.sub(s, 137))`,
	"records swapped": editBytes + `string.sub(s, 73, 144) .. string.sub(s, 1, 72) .. string.sub(s, 145))`,
}

const editBytes = `local s = tostring(redis.pcall('get', KEYS[1])) redis.call('set', KEYS[1], `

func TestADamagedKeyDeniesNothing(t *testing.T) {
	for name, script := range damages {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			inEachPlacement(t, 500, func(t *testing.T, f *fleet) {
				other := newFleet(t, f.redis, f.config.Placement, 0).join().start().ready()
				first := f.join().start().ready()
				keys := []string{first.storedKeys()[0], other.storedKeys()[0]}
				require.NoError(t, f.redis.Eval(t.Context(), script+" return 1", keys).Err())

				first.insert(ids(1000, 1))
				require.Zero(t, first.denied(f.values()))
				second := f.join().start()
				for _, p := range []*process{second, first} {
					p.until("the filter works", func() bool {
						require.Zero(t, p.denied(f.values()))
						return p.denied(ids(absentID, 1000)) > 990
					})
				}
				assert.EqualValues(t, 2, f.scans.Load())
			})
		})
	}
}

func TestADamagedManifestIsIgnored(t *testing.T) {
	inEachPlacement(t, 100, func(t *testing.T, f *fleet) {
		first := f.join().start().ready()
		name := newShelf(first.config, first.source, first.view()).manifest.Name
		require.NoError(t, f.redis.SetRange(t.Context(), name, 20, "damage").Err())
		f.join().start().ready().requireWorking()
		assert.EqualValues(t, 2, f.scans.Load())
	})
}

func TestAKeyThatIsSpoiledDuringItsBuildDeniesNothing(t *testing.T) {
	for name, script := range map[string]string{
		"evicted":     `redis.call('del', KEYS[1])`,
		"rolled back": `redis.call('restore', KEYS[1], 60000, ARGV[1], 'replace')`,
	} {
		t.Run(name, func(t *testing.T) {
			client := sharedRedis(t)
			if !supports(t, client, RedisModule) {
				return
			}
			ctx, p := t.Context(), newFleet(t, client, RedisModule, 0).join().start().ready()
			build := newShelf(p.config, p.source, p.view()).store(layout{Salt: 1, Blocks: 100})
			var earlier string
			for i, value := range ids(0, 3*itemsPerCommand) {
				switch build.add(ctx, value); i {
				case itemsPerCommand:
					earlier = client.Dump(ctx, build.keys()[0]).Val()
				case 2 * itemsPerCommand:
					require.NoError(t, client.Eval(ctx, script+" return 1", build.keys(), earlier).Err())
				}
			}
			_, _, err := build.save(ctx, nil)
			require.Error(t, err)
		})
	}
}

func TestAFullRedisLeavesEachProcessItsOwnFilter(t *testing.T) {
	for _, placement := range placements {
		for _, when := range []string{"before the lock", "during the scan"} {
			t.Run(placement.String()+"/"+when, func(t *testing.T) {
				t.Parallel()
				server := testenv.StartRedis(t)
				f := newFleet(t, connect(t, redis.UniversalOptions{Addrs: []string{server.Addr}}), placement, 2000)
				fill := func(ctx context.Context) error { return server.Admin.ConfigSet(ctx, "maxmemory", "1").Err() }
				first, second := f.join(), f.join()
				if when == "before the lock" {
					require.NoError(t, fill(t.Context()))
				}
				f.onScan(fill)
				for _, p := range []*process{first, second} {
					p.start().ready().requireWorking()
					assert.Equal(t, InProcess, p.Status().Placement)
					assert.EqualValues(t, 1, p.warnings.Load())
				}
			})
		}
	}
}

func TestEveryKeyExpires(t *testing.T) {
	inEachPlacement(t, 2000, func(t *testing.T, f *fleet) {
		p := f.join().start().ready()
		keys, err := f.redis.Keys(t.Context(), p.view().KeyPrefix()+"bloom:*").Result()
		require.NoError(t, err)
		require.GreaterOrEqual(t, len(keys), 2)
		for _, key := range keys {
			if !strings.HasSuffix(key, ":lock") { // which may be gone by now
				assert.InDelta(t, f.config.MaxAge, f.redis.PTTL(t.Context(), key).Val(), float64(patience), key)
			}
		}
	})
}

func BenchmarkBitsetLacks(b *testing.B) {
	const keys = 1 << 20
	bits := newBitset(layout{Salt: 1, Blocks: keys / keysPerBlock})
	for value := range consistency.Tag(keys) {
		bits.add(value)
	}
	var passed int
	value := []consistency.Tag{keys}
	for b.Loop() {
		value[0]++
		if lacked, _ := bits.lacks(b.Context(), value); lacked == nil {
			passed++
		}
	}
	b.ReportMetric(100*float64(passed)/float64(b.N), "%passed")
}
