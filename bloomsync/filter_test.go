package bloomsync

import (
	"context"
	"errors"
	"math"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/cacheplugin/cacheplugin/consistency"
	"github.com/cacheplugin/cacheplugin/internal/testenv"
)

func TestValidate(t *testing.T) {
	client := sharedRedis(t)
	require.NoError(t, Config{}.Validate(t.Context(), client))
	require.ErrorContains(t, Config{MaxAge: -1}.Validate(t.Context(), client), "MaxAge is negative")
	require.ErrorContains(t, Config{Placement: 3}.Validate(t.Context(), client), "Placement is 3")
	require.ErrorContains(t, Config{Placement: -1}.Validate(t.Context(), client), "Placement is -1")

	plain := testenv.StartRedis(t)
	supports(t, plain.Admin, RedisModule)
	plain.Pause(t)
	require.NoError(t, Config{Placement: RedisModule}.Validate(t.Context(), plain.Admin), "a silent server")
}

func TestOneProcessScansAndAllAnswer(t *testing.T) {
	const rows = 150_000 // more than one chunk
	inEachPlacement(t, rows, func(t *testing.T, f *fleet) {
		f.config.MaxAge = math.MaxInt64
		reached, release := f.holdScans()
		processes := []*process{f.join().start(), f.join().start(), f.join().start()}
		reached()
		for _, p := range processes {
			require.Zero(t, p.denied(ids(0, 100)), "before the first build has ended")
		}
		release()
		processes[0].ready()
		processes = append(processes, f.join().start())

		var builds, loads uint64
		for _, p := range processes {
			status := p.ready().Status()
			builds, loads = builds+status.Builds, loads+status.Loads
			assert.Equal(t, f.config.Placement, status.Placement)
			assert.Equal(t, rows, status.Keys)
			assert.LessOrEqual(t, status.Bytes, 3*rows)
		}
		assert.Equal(t, []uint64{1, 1, 3}, []uint64{uint64(f.scans.Load()), builds, loads})

		late := processes[3]
		for first := 0; first < rows; first += maxBatched {
			require.Zero(t, late.denied(ids(first, maxBatched)))
		}
		assert.Greater(t, late.denied(ids(absentID, 20_000)), 19_900)
		for _, key := range late.storedKeys() {
			assert.Positive(t, f.redis.PTTL(t.Context(), key).Val())
		}
	})
}

func TestAnswersKeepTheOrderAsked(t *testing.T) {
	inEachPlacement(t, 0, func(t *testing.T, f *fleet) {
		f.put(ids(1, 1))
		p := f.join().start().ready()
		p.insert(ids(3, 1))
		assert.Equal(t, []bool{true, false, true, false}, p.Absent(t.Context(), p.view(), ids(0, 4)))
		assert.Nil(t, p.Absent(t.Context(), p.view(), ids(3, 1)))
		assert.Nil(t, p.Absent(t.Context(), p.view(), nil))
	})
}

func TestALookupInProcessAllocatesOnlyItsAnswer(t *testing.T) {
	p := newFleet(t, sharedRedis(t), InProcess, 1).join().start().ready()
	p.Close() // only the lookups are to be counted
	ctx, view, present, absent := t.Context(), p.view(), ids(0, 1), ids(absentID, 1)
	assert.Zero(t, testing.AllocsPerRun(1000, func() { p.Absent(ctx, view, present) }))
	assert.LessOrEqual(t, testing.AllocsPerRun(1000, func() { p.Absent(ctx, view, absent) }), 1.0)
	assert.Equal(t, []bool{true}, p.Absent(ctx, view, absent))
}

// The schedule in the package's documentation, and its two neighbours.
func TestInsertsThatTheScanMisses(t *testing.T) {
	inEachPlacement(t, 100, func(t *testing.T, f *fleet) {
		writer, spanning, early, during := f.join(), ids(1000, 50), ids(2000, 50), ids(3000, 50)
		outlastsTheBuild, endsInTheBuild := writer.fence(named(spanning)), writer.fence(named(early))
		reached, release := f.holdScans()
		reader := f.join().start()
		reached()
		f.put(spanning)
		f.put(early)
		writer.release(endsInTheBuild)
		writer.insert(during)
		release()

		require.Equal(t, 100, reader.ready().Status().Keys)
		reader.view().Forget(reader.current.Load().Stamp, columnTag)
		reader.requireWorking()
		writer.release(outlastsTheBuild)
		reader.requireWorking()
		f.join().start().ready().requireWorking()
		assert.EqualValues(t, 1, f.scans.Load())
	})
}

func TestAWriteOfUnknownValuesSilencesTheFilterUntilItIsRebuilt(t *testing.T) {
	inEachPlacement(t, 100, func(t *testing.T, f *fleet) {
		writer, reader := f.join(), f.join().start().ready()
		replaced := reader.storedKeys()
		reached, release := f.holdScans()
		writer.insertUnnamed(ids(1000, 50))
		require.Zero(t, reader.denied(ids(1000, 50)))
		require.False(t, reader.Ready(reader.view()))

		reached()
		writer.insertUnnamed(ids(2000, 50)) // spoils the build that is under way
		release()
		reader.ready().requireWorking()
		assert.Equal(t, 200, reader.Status().Keys)
		reader.until("the first build expires early", func() bool { return f.redis.PTTL(t.Context(), replaced[0]).Val() <= handover })
	})
}

func TestANewEpochSilencesTheFilterUntilItIsRebuilt(t *testing.T) {
	inEachPlacement(t, 100, func(t *testing.T, f *fleet) {
		p := f.join().start().ready()
		old := p.view().Stamp().Epoch
		f.put(ids(1000, 50)) // as under a closure
		_, err := f.db.Exec(`UPDATE cacheplugin_epoch SET epoch = epoch # 2`)
		require.NoError(t, err)
		p.until("the epoch is new", func() bool { return p.view().Stamp().Epoch != old })
		require.Zero(t, p.denied(f.values()))
		p.ready().requireWorking()
	})
}

func TestMaxAgeBoundsAnOutsideInsert(t *testing.T) {
	inEachPlacement(t, 100, func(t *testing.T, f *fleet) {
		f.config.MaxAge = time.Second
		p := f.join().start().ready()
		_, release := f.holdScans()
		f.put(ids(1000, 50))
		inserted := p.node.Now()
		p.until("MaxAge has passed", func() bool { return p.view().Now()-inserted > f.config.MaxAge })
		require.Zero(t, p.denied(ids(1000, 50)))
		release()
		p.ready().requireWorking()
	})
}

func TestAnAgeingFilterServesWhileItIsRebuiltAndShedsDeletedKeys(t *testing.T) {
	inEachPlacement(t, 1000, func(t *testing.T, f *fleet) {
		f.config.MaxAge = 3 * time.Second
		p := f.join().start().ready()
		first := p.current.Load()
		f.mu.Lock()
		clear(f.rows)
		f.mu.Unlock()
		var age atomic.Int64
		f.onScan(func(context.Context) error {
			age.CompareAndSwap(0, int64(p.node.Now()-first.Began))
			return nil
		})
		p.until("it is rebuilt", func() bool { return p.Ready(p.view()) && p.current.Load() != first })
		assert.Less(t, time.Duration(age.Load()), f.config.MaxAge)
		assert.Equal(t, 1000, p.denied(ids(0, 1000)))
	})
}

func TestAGrowingFilterServesWhileItIsRebuilt(t *testing.T) {
	inEachPlacement(t, 100, func(t *testing.T, f *fleet) {
		p := f.join().start().ready()
		reached, release := f.holdScans()
		p.insert(ids(1000, minBacklog/2))
		p.insert(ids(1000+minBacklog/2, minBacklog/2+1))
		p.requireWorking()
		reached()
		p.requireWorking()
		release()
		p.until("the backlog is in the snapshot", func() bool {
			require.True(t, p.Ready(p.view()))
			return p.view().Forget(consistency.Stamp{}, columnTag) == 0
		})
		p.requireWorking()
		assert.Equal(t, 101+minBacklog, p.Status().Keys)
	})
}

func TestAWrongCountStillGivesTheRightSize(t *testing.T) {
	const rows = 10_000
	for name, count := range map[string]int{"negative": -1, "none": 0, "low": rows * 85 / 100, "high": rows * 124 / 100, "far too high": 20 * rows} {
		t.Run(name, func(t *testing.T) {
			inEachPlacement(t, rows, func(t *testing.T, f *fleet) {
				f.count = func(int) int { return count }
				p := f.join().start().ready()
				p.requireWorking()
				assert.Equal(t, f.config.Placement, p.Status().Placement)
				assert.LessOrEqual(t, p.Status().Bytes, 3*rows)
			})
		})
	}
}

func TestAFailingScanIsLoggedOnceAndTriedAgain(t *testing.T) {
	inEachPlacement(t, 100, func(t *testing.T, f *fleet) {
		f.onScan(func(context.Context) error { return errors.New("no such table") })
		p := f.join().start()
		p.until("three scans have failed", func() bool { return f.scans.Load() > 3 })
		require.Zero(t, p.denied(ids(0, 100)))
		f.midScan.Store(nil)
		p.ready().requireWorking()
		assert.EqualValues(t, 1, p.warnings.Load())
	})
}

func TestScansRestAndNeedALookup(t *testing.T) {
	t.Parallel()
	const scanTakes = 50 * time.Millisecond
	f := newFleet(t, sharedRedis(t), InProcess, 100)
	f.onScan(func(context.Context) error { time.Sleep(scanTakes); return nil })
	began := time.Now()
	first, second := f.join().start(), f.join().start()
	first.until("four scans have begun", func() bool {
		first.insertUnnamed(nil)
		first.Ready(first.view())
		second.Ready(second.view())
		return f.scans.Load() >= 4
	})
	assert.Greater(t, time.Since(began), 3*(scanTakes+restAfter(scanTakes)), "the fleet rests as one")

	idle := newFleet(t, sharedRedis(t), InProcess, 100)
	idle.config.MaxAge = time.Second
	p := idle.join().start()
	p.until("it is built", func() bool { return p.Status().Builds > 0 })
	time.Sleep(2 * idle.config.MaxAge)
	assert.EqualValues(t, 1, idle.scans.Load())
	p.ready().requireWorking()
}

func TestTablesOfOneNameInTwoSchemas(t *testing.T) {
	inEachPlacement(t, 100, func(t *testing.T, f *fleet) {
		first := f.join().start().ready()
		other := &fleet{t: t, name: "other.users.id", config: f.config, redis: f.redis, db: f.db, count: f.count, rows: map[consistency.Tag]struct{}{}}
		other.put(ids(1000, 100))
		first.insert(ids(2000, 1))
		second := (&process{fleet: other, node: first.node}).start().ready()
		for range 5 {
			first.requireWorking()
			second.requireWorking()
			time.Sleep(reviewEvery)
		}
		assert.EqualValues(t, 2, f.scans.Load()+other.scans.Load())
	})
}

func TestProgress(t *testing.T) {
	const rows = 2*progressEvery + 5
	f := newFleet(t, sharedRedis(t), InProcess, rows)
	var reports []Progress
	f.config.Progress = func(p Progress) {
		p.Elapsed = 0
		reports = append(reports, p)
	}
	f.join().start().ready()
	assert.Equal(t, []Progress{
		{Name: "users.id", Keys: progressEvery, Total: rows},
		{Name: "users.id", Keys: 2 * progressEvery, Total: rows},
		{Name: "users.id", Keys: rows, Total: rows, Done: true},
	}, reports)
}

func TestAnotherProcessTakesOverFromOneThatClosesMidScan(t *testing.T) {
	inEachPlacement(t, 100, func(t *testing.T, f *fleet) {
		reached, release := f.holdScans()
		first := f.join().start()
		reached()
		second := f.join().start()
		first.Close()
		release()
		second.ready().requireWorking()
		assert.Zero(t, first.warnings.Load())
	})
}

func TestNoRowIsDeniedAmidInsertsRebuildsAndLosses(t *testing.T) {
	inEachPlacement(t, 100, func(t *testing.T, f *fleet) {
		writer := f.join()
		readers := []*process{f.join().start().ready(), f.join().start().ready()}
		var committed, answered atomic.Int64
		committed.Store(100)
		ctx, stop := context.WithCancel(t.Context())
		var reading sync.WaitGroup
		defer reading.Wait()
		defer stop()
		for _, reader := range readers {
			reading.Go(func() {
				for ; ctx.Err() == nil; time.Sleep(time.Millisecond) {
					values := append(ids(int(committed.Load())-20, 20), ids(absentID, 5)...)
					if view, ok := reader.node.View(ctx); ok {
						if absent := reader.Absent(ctx, view, values); absent != nil {
							answered.Add(1)
							assert.NotContains(t, absent[:20], true)
						}
					}
				}
			})
		}
		for round := range 6 {
			seen := answered.Load()
			writer.until("the filters have answered", func() bool {
				writer.insert(ids(int(committed.Load()), 1))
				committed.Add(1)
				return answered.Load() > seen+40
			})
			if round%2 == 0 {
				writer.insertUnnamed(ids(int(committed.Load()), 1))
				committed.Add(1)
			} else {
				require.NoError(t, f.redis.Del(ctx, readers[0].storedKeys()[0]).Err())
			}
		}
		assert.Greater(t, f.scans.Load(), int64(3))
	})
}

func TestOtherClients(t *testing.T) {
	cluster := testenv.StartCluster(t)
	for name, options := range map[string]redis.UniversalOptions{
		"cluster": {Addrs: cluster.Addrs},
		"RESP2":   {Addrs: []string{testenv.RedisAddr(t)}, Protocol: 2},
	} {
		for _, placement := range placements {
			t.Run(name+"/"+placement.String(), func(t *testing.T) {
				client := connect(t, options)
				if !supports(t, client, placement) {
					return
				}
				f := newFleet(t, client, placement, 2000)
				first, second := f.join().start().ready(), f.join().start().ready()
				first.insert(ids(5000, 10))
				second.requireWorking()
				assert.Equal(t, placement, first.Status().Placement)
				assert.EqualValues(t, 1, f.scans.Load())
			})
		}
	}
}
