package bloomsync

import (
	"context"
	"database/sql"
	"log/slog"
	"maps"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"

	"github.com/cacheplugin/cacheplugin/consistency"
	"github.com/cacheplugin/cacheplugin/internal/postgres"
	"github.com/cacheplugin/cacheplugin/internal/redisx"
	"github.com/cacheplugin/cacheplugin/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

const (
	patience = 30 * time.Second
	poll     = 5 * time.Millisecond
	// absentID starts the ids that no test inserts.
	absentID = 1 << 30
)

var (
	tableTag  = consistency.TableTag("public.users")
	columnTag = tableTag.Sub("id")
)

// ids returns the tags of count ids, starting at first.
func ids(first, count int) []consistency.Tag {
	tags := make([]consistency.Tag, count)
	for i := range tags {
		tags[i] = columnTag.Sub(strconv.Itoa(first + i))
	}
	return tags
}

func countTrue(flags []bool) (count int) {
	for _, flag := range flags {
		if flag {
			count++
		}
	}
	return count
}

// A fleet is processes that share a Redis, an epoch row and one column.
type fleet struct {
	t      *testing.T
	name   string
	config Config
	redis  redis.UniversalClient
	db     *sql.DB

	scans atomic.Int64
	// midScan runs once a scan has its rows, and before it yields them.
	midScan atomic.Pointer[func(context.Context) error]
	count   func(rows int) int

	mu   sync.Mutex
	rows map[consistency.Tag]struct{}
}

// newFleet has the ids from 0 up to rows.
func newFleet(t *testing.T, client redis.UniversalClient, placement Placement, rows int) *fleet {
	db, _ := testenv.Open(t, testenv.Database(t))
	require.NoError(t, postgres.NewEpoch(db, "public").Install(t.Context()))
	f := &fleet{
		t: t, name: "users.id", redis: client, db: db,
		config: Config{Placement: placement, MaxAge: time.Hour},
		count:  func(rows int) int { return rows },
		rows:   map[consistency.Tag]struct{}{},
	}
	f.put(ids(0, rows))
	return f
}

func connect(t *testing.T, options redis.UniversalOptions) redis.UniversalClient {
	client := redis.NewUniversalClient(&options)
	t.Cleanup(func() { require.NoError(t, client.Close()) })
	return client
}

func sharedRedis(t *testing.T) redis.UniversalClient {
	return connect(t, redis.UniversalOptions{Addrs: []string{testenv.RedisAddr(t)}})
}

// supports reports whether the server has what placement needs. If not, it checks the refusal.
func supports(t *testing.T, client redis.UniversalClient, placement Placement) bool {
	known, err := client.Do(t.Context(), "command", "info", "bf.mexists").Slice()
	require.NoError(t, err)
	err = Config{Placement: placement}.Validate(t.Context(), client)
	if placement == RedisModule && known[0] == nil {
		require.ErrorContains(t, err, "Placement is RedisModule, but the server lacks the Bloom module")
		return false
	}
	require.NoError(t, err)
	return true
}

var placements = []Placement{InProcess, RedisBitmap, RedisModule}

// inEachPlacement runs test on a fleet with the given number of rows, on the shared Redis.
func inEachPlacement(t *testing.T, rows int, test func(*testing.T, *fleet)) {
	for _, placement := range placements {
		t.Run(placement.String(), func(t *testing.T) {
			t.Parallel()
			if client := sharedRedis(t); supports(t, client, placement) {
				test(t, newFleet(t, client, placement, rows))
			}
		})
	}
}

// put writes rows behind the log's back.
func (f *fleet) put(values []consistency.Tag) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, value := range values {
		f.rows[value] = struct{}{}
	}
}

func (f *fleet) values() []consistency.Tag {
	f.mu.Lock()
	defer f.mu.Unlock()
	return slices.Collect(maps.Keys(f.rows))
}

func (f *fleet) scan(ctx context.Context, yield func(consistency.Tag)) error {
	f.scans.Add(1)
	values := f.values()
	if hook := f.midScan.Load(); hook != nil {
		if err := (*hook)(ctx); err != nil {
			return err
		}
	}
	for _, value := range values {
		yield(value)
	}
	return nil
}

func (f *fleet) onScan(hook func(context.Context) error) { f.midScan.Store(&hook) }

// holdScans stops scans once they have their rows, until release is called.
func (f *fleet) holdScans() (reached func(), release func()) {
	var held atomic.Bool
	released := make(chan struct{})
	f.onScan(func(ctx context.Context) error {
		held.Store(true)
		select {
		case <-released:
			return nil
		case <-ctx.Done():
			return ctx.Err()
		}
	})
	return func() { require.Eventually(f.t, held.Load, patience, poll) }, func() { close(released) }
}

// A process is a node with a filter, or without one until start.
type process struct {
	*Filter
	fleet    *fleet
	node     *consistency.Node
	warnings warningCounter
}

type warningCounter struct{ atomic.Int64 }

func (w *warningCounter) Write(line []byte) (int, error) {
	w.Add(1)
	return len(line), nil
}

func (f *fleet) join() *process {
	node, err := consistency.Start(f.t.Context(), consistency.Config{
		Redis:       f.redis,
		Arbiter:     postgres.NewEpoch(f.db, "public"),
		DeleteDelay: -1,
		Timeout:     5 * time.Second,
		Logger:      slog.New(slog.DiscardHandler),
	})
	require.NoError(f.t, err)
	f.t.Cleanup(func() { node.Close(context.Background()) })
	p := &process{fleet: f, node: node}
	p.view()
	return p
}

func (p *process) start() *process {
	f := p.fleet
	p.Filter = Start(f.config, Source{
		Name:    f.name,
		Node:    p.node,
		Redis:   f.redis,
		Batcher: redisx.NewBatcher(f.redis, 5*time.Second, func(error) {}),
		Logger:  slog.New(slog.NewTextHandler(&p.warnings, &slog.HandlerOptions{Level: slog.LevelWarn})),
		Table:   tableTag,
		Column:  columnTag,
		Count:   func(context.Context) (int, error) { return f.count(len(f.values())), nil },
		Scan:    f.scan,
	})
	f.t.Cleanup(p.Close)
	return p
}

func (p *process) until(what string, holds func() bool) {
	p.fleet.t.Helper()
	for deadline := time.Now().Add(patience); !holds(); time.Sleep(poll) {
		require.True(p.fleet.t, time.Now().Before(deadline), "gave up waiting until %s", what)
	}
}

func (p *process) view() (view consistency.View) {
	p.until("the node serves", func() (ok bool) {
		view, ok = p.node.View(p.fleet.t.Context())
		return ok
	})
	return view
}

func (p *process) ready() *process {
	p.fleet.t.Helper()
	p.until("the filter is ready", func() bool { return p.Ready(p.view()) })
	return p
}

// denied returns how many of values the filter reports absent.
func (p *process) denied(values []consistency.Tag) int {
	return countTrue(p.Absent(p.fleet.t.Context(), p.view(), values))
}

// requireWorking checks that no row is denied, and that nearly all absent values are.
func (p *process) requireWorking() {
	p.fleet.t.Helper()
	require.Zero(p.fleet.t, p.denied(p.fleet.values()), "rows denied")
	require.Greater(p.fleet.t, p.denied(ids(absentID, 2000)), 1980, "absent values denied")
}

// fence starts a commit that names the given keys, or with none, that has unknown rows.
func (p *process) fence(covered ...consistency.Keys) *consistency.Guard {
	var changes consistency.Changes
	changes.Add(tableTag, covered...)
	guard, err := p.node.Protect(p.fleet.t.Context(), &changes, consistency.AnySchema)
	require.NoError(p.fleet.t, err)
	return guard
}

func (p *process) release(guard *consistency.Guard) {
	guard.Release()
	p.node.Settle(p.fleet.t.Context())
}

func named(values []consistency.Tag) consistency.Keys {
	return consistency.Keys{Column: columnTag, Values: values}
}

func (p *process) insert(values []consistency.Tag) {
	guard := p.fence(named(values))
	p.fleet.put(values)
	p.release(guard)
}

func (p *process) insertUnnamed(values []consistency.Tag) {
	guard := p.fence()
	p.fleet.put(values)
	p.release(guard)
}

// storedKeys returns the Redis keys that hold the bits of the current snapshot.
func (p *process) storedKeys() []string {
	return newShelf(p.config, p.source, p.view()).store(p.current.Load().layout).keys()
}
