package integration_test

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"os"
	"runtime"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/cacheplugin/cacheplugin"
	"github.com/cacheplugin/cacheplugin/bloomsync"
)

// A Ticket is a row of the table that the filter tests make, with a key of any type.
type Ticket struct{ ID, Note string }

// A ticketKey is a type of key, which numbers its values alike in Go and in SQL.
type ticketKey struct {
	sqlType string
	sql     string // of the number n
	of      func(n int) any
}

var (
	integerTickets = ticketKey{"bigint", "n", func(n int) any { return n }}
	uuidTickets    = ticketKey{"uuid", "lpad(to_hex(n), 32, '0')::uuid", func(n int) any { return fmt.Sprintf("%032X", n) }}
	textTickets    = ticketKey{"text", "'É''' || n", func(n int) any { return "É'" + strconv.Itoa(n) }}
)

// firstAbsentTicket starts the numbers that no test inserts.
const firstAbsentTicket = 1 << 40

// A ticketWorld has a table of tickets, numbered from 1, and the filter that its instances put on it.
type ticketWorld struct {
	*world
	key    ticketKey
	filter bloomsync.Config
	admin  *redis.Client

	scans     atomic.Int64
	afterScan atomic.Pointer[func()]
}

func newTicketWorld(t *testing.T, placement bloomsync.Placement, key ticketKey, rows int) *ticketWorld {
	w := &ticketWorld{world: newWorld(t), key: key}
	w.admin = redis.NewClient(&redis.Options{Addr: w.redisAddr})
	t.Cleanup(func() { require.NoError(t, w.admin.Close()) })
	w.filter = bloomsync.Config{Placement: placement, Progress: func(p bloomsync.Progress) {
		if p.Done {
			w.scans.Add(1)
			if hook := w.afterScan.Load(); hook != nil {
				(*hook)()
			}
		}
	}}
	w.exec(`CREATE TABLE tickets (id `+key.sqlType+` PRIMARY KEY, note text NOT NULL DEFAULT '')`, w.insertSQL(1, rows))
	return w
}

// eachPlacement runs a test in each placement or, on a server that lacks the module, requires the refusal.
func eachPlacement(t *testing.T, key ticketKey, rows int, test func(*testing.T, *ticketWorld)) {
	for _, placement := range []bloomsync.Placement{bloomsync.InProcess, bloomsync.RedisBitmap, bloomsync.RedisModule} {
		t.Run(placement.String(), func(t *testing.T) {
			w := newTicketWorld(t, placement, key, rows)
			known, err := w.admin.Do(t.Context(), "command", "info", "bf.mexists").Slice()
			require.NoError(t, err)
			if placement == bloomsync.RedisModule && known[0] == nil {
				in := w.prepare(w.filtered)
				require.ErrorContains(t, in.Use(in.cache), "the server lacks the Bloom module")
				return
			}
			test(t, w)
		})
	}
}

func (w *ticketWorld) filtered(s *setup) {
	s.Tables = []cacheplugin.Table{{Model: &Ticket{}, Bloom: &w.filter}}
}

func (w *ticketWorld) insertSQL(first, last int) string {
	return fmt.Sprintf(`INSERT INTO tickets (id) SELECT %s FROM generate_series(%d, %d) AS n`, w.key.sql, first, last)
}

func (w *ticketWorld) create(in *instance, n int) {
	w.t.Helper()
	require.NoError(w.t, in.Create(&Ticket{ID: fmt.Sprint(w.key.of(n))}).Error)
}

func (w *ticketWorld) requireFound(in *instance, first, last int) {
	w.t.Helper()
	for n := first; n <= last; n++ {
		ticket, _ := same(in, byID[Ticket](w.key.of(n)))
		require.NotEmpty(w.t, ticket.ID, "ticket %d", n)
	}
}

var absentTickets atomic.Uint64

// leaked looks up random absent tickets, new ones at each call, and returns how many reached PostgreSQL.
func (w *ticketWorld) leaked(in *instance, lookups int) int {
	const callers = 10
	return in.statements(func() {
		var looking sync.WaitGroup
		for range callers {
			random := rand.New(rand.NewPCG(absentTickets.Add(1), 0))
			looking.Go(func() {
				for range lookups / callers {
					err := in.First(&Ticket{}, "id = ?", w.key.of(firstAbsentTicket+random.IntN(1<<62))).Error
					if !assert.ErrorIs(w.t, err, gorm.ErrRecordNotFound) {
						return
					}
				}
			})
		}
		looking.Wait()
	})
}

// awaitFiltering drives lookups, and nothing else, until the filter answers them.
func (w *ticketWorld) awaitFiltering(in *instance) {
	w.t.Helper()
	require.Eventually(w.t, func() bool { return w.leaked(in, 100) < 5 }, patience, 10*time.Millisecond)
}

// holdScan stops the next scan once it has read the table, until release is called.
func (w *ticketWorld) holdScan() (reached, release func()) {
	var held atomic.Bool
	released := make(chan struct{})
	hook := func() {
		held.Store(true)
		select {
		case <-released:
		case <-w.t.Context().Done():
		}
	}
	w.afterScan.Store(&hook)
	return func() { require.Eventually(w.t, held.Load, patience, time.Millisecond) }, func() { close(released) }
}

// filterKeys returns the keys in Redis of this database's filters.
func (w *ticketWorld) filterKeys() []string {
	var oid string
	require.NoError(w.t, w.plain.Raw(`SELECT oid::text FROM pg_database WHERE datname = current_database()`).Scan(&oid).Error)
	keys, err := w.admin.Keys(w.t.Context(), "cacheplugin:*-"+oid+":bloom:*").Result()
	require.NoError(w.t, err)
	require.NotEmpty(w.t, keys)
	return keys
}

func sizeFromEnvironment(t *testing.T, name string, byDefault int) int {
	size, err := strconv.Atoi(cmp.Or(os.Getenv(name), strconv.Itoa(byDefault)))
	require.NoError(t, err, name)
	return size
}

func TestFilterStopsAbsentKeysAndPassesNewRows(t *testing.T) {
	t.Parallel()
	for _, key := range []ticketKey{integerTickets, uuidTickets, textTickets} {
		t.Run(key.sqlType, func(t *testing.T) {
			t.Parallel()
			eachPlacement(t, key, 2000, func(t *testing.T, w *ticketWorld) {
				scanner, loader, unfiltered := w.start(w.filtered), w.start(w.filtered), w.start()
				require.LessOrEqual(t, w.leaked(loader, 5000), 100)
				require.Equal(t, 100, w.leaked(unfiltered, 100))
				w.requireFound(loader, 1, 100)

				for i, writer := range []*instance{scanner, loader, unfiltered} {
					n := 3000 + i
					warm(scanner, byID[Ticket](key.of(n)))
					warm(loader, byID[Ticket](key.of(n)))
					w.create(writer, n)
					w.requireFound(scanner, n, n)
					w.requireFound(loader, n, n)
				}
				require.LessOrEqual(t, w.leaked(loader, 500), 10)
				require.EqualValues(t, 1, w.scans.Load())
			})
		})
	}
}

// CACHEPLUGIN_FILTER_ROWS sets the number of rows, and of lookups.
func TestFilterAccuracyAndSize(t *testing.T) {
	rows := sizeFromEnvironment(t, "CACHEPLUGIN_FILTER_ROWS", 5000)
	eachPlacement(t, integerTickets, rows, func(t *testing.T, w *ticketWorld) {
		in := w.start(w.filtered)
		var bytes int64
		for _, key := range w.filterKeys() {
			bytes += w.admin.MemoryUsage(t.Context(), key).Val()
		}
		leaked := w.leaked(in, rows)
		t.Logf("%d of %d absent ids reached PostgreSQL; Redis holds %.2f bytes a key", leaked, rows, float64(bytes)/float64(rows))
		assert.LessOrEqual(t, leaked, rows/100)
		assert.InDelta(t, 2*rows, bytes, float64(rows))
	})
}

// CACHEPLUGIN_FILTER_BUILD_ROWS sets the number of rows. The test is not parallel, as it reads the heap.
func TestFilterBuildHoldsOnlyItsBits(t *testing.T) {
	rows := sizeFromEnvironment(t, "CACHEPLUGIN_FILTER_BUILD_ROWS", 300_000)
	heap := func() int {
		var stats runtime.MemStats
		runtime.ReadMemStats(&stats)
		return int(stats.HeapAlloc)
	}
	liveHeap := func() int {
		runtime.GC()
		return heap()
	}
	var peak, live int
	var took time.Duration
	w := newTicketWorld(t, bloomsync.InProcess, integerTickets, 0)
	w.filter.Progress = func(p bloomsync.Progress) {
		if peak, took = max(peak, heap()), p.Elapsed; live == 0 || p.Done {
			live = max(live, liveHeap())
		}
	}
	in := w.start(w.filtered)
	w.exec(w.insertSQL(1, rows))
	peak, live = 0, 0
	before := liveHeap()
	require.NoError(t, in.cache.Invalidate(t.Context(), &Ticket{}))
	in.ready()

	t.Logf("%d rows scanned in %v; the heap had %d KiB before, at most %d KiB with garbage, and %d KiB live", rows, took, before>>10, peak>>10, live>>10)
	assert.Less(t, live-before, 3*rows+1<<20)
	w.requireFound(in, rows, rows)
	w.awaitFiltering(in)
}

func TestFilterIsNotConsultedUntilItIsComplete(t *testing.T) {
	t.Parallel()
	eachPlacement(t, integerTickets, 20, func(t *testing.T, w *ticketWorld) {
		writer, reader := w.start(), w.prepare(w.filtered)
		reached, release := w.holdScan()
		require.NoError(t, reader.Use(reader.cache))
		reached()
		w.create(writer, 21) // too late for the scan
		w.requireFound(reader, 1, 10)
		release()
		w.awaitFiltering(reader)
		w.requireFound(reader, 1, 21)

		reached, release = w.holdScan()
		require.NoError(t, writer.Exec(`DO $$ BEGIN EXECUTE '`+w.insertSQL(22, 30)+`'; END $$`).Error)
		w.requireFound(reader, 22, 25)
		reached()
		w.create(writer, 31)
		w.requireFound(reader, 26, 28)
		release()
		w.awaitFiltering(reader)
		w.requireFound(reader, 1, 31)
	})
}

func TestFilterDeniesNoRowAfterItsKeysAreDeleted(t *testing.T) {
	t.Parallel()
	eachPlacement(t, integerTickets, 50, func(t *testing.T, w *ticketWorld) {
		first := w.start(w.filtered)
		w.awaitFiltering(first)
		require.NoError(t, w.admin.Del(t.Context(), w.filterKeys()...).Err())
		w.create(first, 51)
		w.requireFound(first, 1, 51)
		w.awaitFiltering(first)
		second := w.start(w.filtered)
		w.awaitFiltering(second)
		w.requireFound(second, 1, 51)
	})
}

func TestFilterPassesOutsideInserts(t *testing.T) {
	t.Parallel()
	eachPlacement(t, integerTickets, 20, func(t *testing.T, w *ticketWorld) {
		const ttl = 500 * time.Millisecond
		told, untold := w.start(w.filtered), w.start(w.filtered, func(s *setup) { s.TTL = ttl })
		w.awaitFiltering(told)
		w.awaitFiltering(untold)
		w.exec(w.insertSQL(21, 30))
		time.Sleep(ttl + ttl/10)
		w.requireFound(untold, 21, 30)
		require.NoError(t, untold.cache.Invalidate(t.Context(), &Ticket{}))
		w.requireFound(told, 21, 30)
	})
}

func TestFilterPassesEveryKindOfNewKey(t *testing.T) {
	t.Parallel()
	w := newTicketWorld(t, bloomsync.InProcess, integerTickets, 20)
	w.exec(`CREATE TABLE orders (ticket bigint);
		CREATE FUNCTION issue() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN INSERT INTO tickets VALUES (NEW.ticket); RETURN NEW; END $$;
		CREATE TRIGGER issue AFTER INSERT ON orders FOR EACH ROW EXECUTE FUNCTION issue()`)
	writer, reader := w.start(), w.start(w.filtered)
	for i, statement := range []string{
		`INSERT INTO tickets (id) VALUES (%d)`,
		`INSERT INTO tickets (id) SELECT %d`,
		`INSERT INTO tickets (id) VALUES (1) ON CONFLICT (id) DO UPDATE SET id = %d`,
		`UPDATE tickets SET id = %d WHERE id = 2`,
		`WITH added AS (INSERT INTO tickets (id) VALUES (%d) RETURNING id) SELECT * FROM added`,
		`MERGE INTO tickets USING (SELECT %d AS n) AS new ON id = n WHEN NOT MATCHED THEN INSERT (id) VALUES (n)`,
		`INSERT INTO orders VALUES (%d)`,
		`INSERT INTO tickets (id) SELECT generate_series(%[1]d, %[1]d + 20000)`,
	} {
		n := 100 + i
		w.awaitFiltering(reader)
		require.NoError(t, writer.Exec(fmt.Sprintf(statement, n)).Error, statement)
		w.requireFound(reader, n, n)
	}
}

func TestFilterOnAPartitionedTable(t *testing.T) {
	t.Parallel()
	w := newTicketWorld(t, bloomsync.InProcess, integerTickets, 0)
	w.exec(`DROP TABLE tickets;
		CREATE TABLE tickets (id bigint PRIMARY KEY, note text NOT NULL DEFAULT '') PARTITION BY RANGE (id);
		CREATE TABLE first_tickets PARTITION OF tickets FOR VALUES FROM (0) TO (100);
		CREATE TABLE next_tickets (LIKE tickets INCLUDING ALL);
		INSERT INTO next_tickets VALUES (100)`)
	writer, reader := w.start(), w.start(w.filtered)
	w.awaitFiltering(reader)
	require.NoError(t, writer.Exec(`INSERT INTO first_tickets VALUES (1)`).Error)
	w.requireFound(reader, 1, 1)
	w.awaitFiltering(reader)
	require.NoError(t, writer.Exec(`ALTER TABLE tickets ATTACH PARTITION next_tickets FOR VALUES FROM (100) TO (200)`).Error)
	w.requireFound(reader, 100, 100)
}

func TestFilterOnATableThatIsMigratedLater(t *testing.T) {
	t.Parallel()
	w := newTicketWorld(t, bloomsync.InProcess, textTickets, 0)
	w.exec(`DROP TABLE tickets`)
	in := w.start(w.filtered)
	require.NoError(t, in.AutoMigrate(&Ticket{}))
	w.create(in, 1)
	w.awaitFiltering(in)
	w.requireFound(in, 1, 1)
}

func TestFilterOnAUniqueColumn(t *testing.T) {
	t.Parallel()
	for column, meant := range map[string]string{"code": "code", ` "code" `: "code", `"Code"`: `"Code"`, "Code": `"Code"`, "SERIAL": "serial"} {
		t.Run(column, func(t *testing.T) {
			w := newTicketWorld(t, bloomsync.InProcess, integerTickets, 20)
			w.exec(`ALTER TABLE tickets ADD code char(8) UNIQUE, ADD "Code" char(8) UNIQUE, ADD serial varchar UNIQUE`,
				`UPDATE tickets SET code = 'c' || id, "Code" = 'c' || id, serial = 'c' || id WHERE id <= 10`)
			w.filter.Column = column
			byCode := func(code string) read[Ticket] {
				return func(db *gorm.DB, dest *Ticket) *gorm.DB { return db.First(dest, meant+" = ?", code) }
			}
			writer, reader := w.start(), w.start(w.filtered)
			ticket, _ := same(reader, byCode("c7"))
			require.Equal(t, "7", ticket.ID)
			hit(reader, byCode("new"))

			require.NoError(t, writer.Exec(`UPDATE tickets SET `+meant+` = 'new' WHERE id = 11`).Error)
			ticket, _ = same(reader, byCode("new"))
			require.Equal(t, "11", ticket.ID)
		})
	}
}

func TestFilterThatCannotWorkIsRefused(t *testing.T) {
	t.Parallel()
	w := newTicketWorld(t, bloomsync.InProcess, integerTickets, 0)
	for message, filter := range map[string]bloomsync.Config{
		`"note" is not a unique`:    {Column: "note"},
		`"missing" is not a unique`: {Column: "missing"},
		"MaxAge is negative":        {MaxAge: -time.Second},
		"Placement is 7":            {Placement: 7},
	} {
		w.filter = filter
		in := w.prepare(w.filtered)
		require.ErrorContains(t, in.Use(in.cache), message)
	}
}
