//go:build unix

package chaos

import (
	"bufio"
	"context"
	"database/sql"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"math/rand/v2"
	"os"
	"runtime"
	"runtime/metrics"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/stdlib"
	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/logging"
	"gorm.io/driver/postgres"
	"gorm.io/gorm"
	"gorm.io/gorm/logger"

	"github.com/cacheplugin/cacheplugin"
	"github.com/cacheplugin/cacheplugin/internal/store"
)

// workerVariable holds the orders of a test binary that is run as a worker.
const workerVariable = "CACHEPLUGIN_CHAOS_WORKER"

const (
	registers = 32
	shelfSize = 4
)

// A Register is a row to which no value is written twice.
type Register struct {
	ID    int64
	Name  string `gorm:"uniqueIndex"`
	Shelf int64  `gorm:"index"`
	Value int64
}

func register(id, value int64) *Register {
	return &Register{id, fmt.Sprint("r", id), (id - 1) / shelfSize, value}
}

type orders struct {
	DSN, Redis string
	Mode       int
	Seed       uint64
	Life       int64 // unique among the processes of a run
	Keys       int64
	Repeats    int
	Pause      time.Duration
}

// A worker is an application. It reports each call on its standard output.
type worker struct {
	orders
	db *gorm.DB

	mu  sync.Mutex
	out *bufio.Writer
}

// work runs a worker until its standard input is closed.
func work(encoded string) error {
	w := &worker{out: bufio.NewWriterSize(os.Stdout, 1<<16)}
	if err := json.Unmarshal([]byte(encoded), &w.orders); err != nil {
		return err
	}
	if err := w.connect(); err != nil {
		return err
	}
	ctx, stop := context.WithCancel(context.Background())
	var running sync.WaitGroup
	for i, step := range []func(*rand.Rand){w.readBurst, w.readBurst, w.write} {
		random := rand.New(rand.NewPCG(w.Seed, uint64(w.Life)<<8|uint64(i)))
		running.Go(func() {
			for ctx.Err() == nil {
				step(random)
				time.Sleep(time.Duration(random.Int64N(int64(2*w.Pause + 1))))
			}
		})
	}
	running.Go(func() { w.sample(ctx) })
	_, _ = io.Copy(io.Discard, os.Stdin) // any end is the signal
	stop()
	running.Wait()
	if err := w.out.Flush(); err != nil {
		return err
	}
	return cacheplugin.From(w.db).Close(context.Background())
}

func (w *worker) connect() error {
	logging.Disable()
	if w.Mode%4 == 3 { // as in a rolling deploy
		store.Format += " and later"
	}
	config, err := pgx.ParseConfig(w.DSN)
	if err != nil {
		return err
	}
	config.Tracer = tracer{}
	pool := sql.OpenDB(stdlib.GetConnector(*config))
	pool.SetMaxIdleConns(4)
	if err := fill(pool, 3); err != nil {
		return err
	}
	w.db, err = gorm.Open(postgres.New(postgres.Config{Conn: pool}), &gorm.Config{
		Logger: logger.Discard, PrepareStmt: w.Mode&1 != 0, SkipDefaultTransaction: w.Mode&2 != 0,
	})
	if err != nil {
		return err
	}
	return w.db.Use(cacheplugin.New(cacheplugin.Config{
		Redis:  redis.NewClient(&redis.Options{Addr: w.Redis}),
		TTL:    30 * time.Second, // so that a run outlasts many entries
		Logger: slog.New(slog.DiscardHandler),
	}))
}

// fill opens connections ahead, or a fault would be timed with the forks of a whole fleet's backends.
func fill(pool *sql.DB, connections int) error {
	for range connections {
		conn, err := pool.Conn(context.Background())
		if err != nil {
			return err
		}
		defer conn.Close()
		if _, err := conn.ExecContext(context.Background(), "SELECT FROM registers WHERE id = 1"); err != nil {
			return err
		}
	}
	return nil
}

// A tracer marks the reads that reach PostgreSQL, so that hits are not the plugin's own claim.
type tracer struct{}

func (tracer) TraceQueryStart(ctx context.Context, _ *pgx.Conn, _ pgx.TraceQueryStartData) context.Context {
	if sent, ok := ctx.Value(tracer{}).(*atomic.Bool); ok {
		sent.Store(true)
	}
	return ctx
}

func (tracer) TraceQueryEnd(context.Context, *pgx.Conn, pgx.TraceQueryEndData) {}

// readBurst reads without a pause, as a process must to be given a read lease. It
// dwells on each query, so that a read is likely to follow a commit closely.
func (w *worker) readBurst(random *rand.Rand) {
	const queries, mostMisses = 3, 3
	misses := 0
	for range queries {
		id, shape := 1+random.Int64N(w.Keys), random.IntN(100)
		for range w.Repeats {
			if !w.read(id, shape) {
				if misses++; misses == mostMisses {
					return
				}
			}
		}
	}
}

func (w *worker) read(id int64, shape int) (wasHit bool) {
	var sent atomic.Bool
	db := w.db.WithContext(context.WithValue(context.Background(), tracer{}, &sent))
	wanted, rows := register(id, 0), 1
	var found []Register
	began := clock()
	switch {
	case shape < 70:
		db = db.Find(&found, wanted.ID)
	case shape < 90:
		db = db.Find(&found, "name = ?", wanted.Name)
	case shape < 98:
		db, rows = db.Find(&found, "shelf = ?", wanted.Shelf), shelfSize
	default: // ever new entries, which must not pile up
		db = db.Find(&found, "id = ? AND value <> ?", wanted.ID, -int64(began/(5*time.Second))-1)
	}
	e := event{kind: hit, began: began, ended: clock()}
	if db.Error != nil || len(found) != rows {
		w.fail(e, fmt.Errorf("read %d of %d rows: %w", len(found), rows, db.Error))
		return false
	}
	if sent.Load() {
		e.kind = miss
	}
	for _, row := range found {
		e.key, e.value = int32(row.ID), row.Value
		w.report(e)
		e.kind = furtherRow
	}
	return !sent.Load()
}

var writes atomic.Int64

func (w *worker) write(random *rand.Rand) {
	row := register(1+random.Int64N(w.Keys), w.Life<<32|writes.Add(1))
	e := event{kind: attempt, key: int32(row.ID), value: row.Value, began: clock()}
	w.report(e)
	var err error
	switch random.IntN(4) {
	case 0:
		err = w.db.Model(&Register{ID: row.ID}).Update("value", row.Value).Error
	case 1:
		err = w.db.Save(row).Error
	case 2:
		err = w.db.Exec("UPDATE registers SET value = ? WHERE name = ?", row.Value, row.Name).Error
	default:
		err = w.db.Transaction(func(tx *gorm.DB) error {
			return tx.Model(&Register{}).Where("id = ?", row.ID).Update("value", row.Value).Error
		})
	}
	if e.kind, e.ended = write, clock(); err != nil {
		w.fail(e, err)
	} else {
		w.report(e)
	}
}

func (w *worker) sample(ctx context.Context) {
	heap := []metrics.Sample{{Name: "/gc/heap/live:bytes"}}
	for ctx.Err() == nil {
		e := nap(100 * time.Millisecond)
		metrics.Read(heap)
		e.key, e.value = int32(runtime.NumGoroutine()), int64(heap[0].Value.Uint64())
		w.report(e)
	}
}

// nap returns how much longer than d a sleep lasted, which is the machine's doing.
func nap(d time.Duration) event {
	due := clock() + d
	time.Sleep(d)
	return event{kind: usage, process: -1, began: due, ended: clock()}
}

func (w *worker) fail(e event, err error) {
	fmt.Fprintf(os.Stderr, "%v: %v\n", e.ended, err)
	e.kind = failure
	w.report(e)
}

// report sends an attempt at once, for the process may be killed in it. Reads that
// a kill loses only leave less to check.
func (w *worker) report(e event) {
	w.mu.Lock()
	defer w.mu.Unlock()
	_, _ = w.out.Write(e.append(w.out.AvailableBuffer())) // the last Flush has the error
	if e.kind == attempt || e.kind == usage {
		_ = w.out.Flush()
	}
}
