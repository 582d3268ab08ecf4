// Package integration_test runs the plugin against real servers. Each test compares
// with a handle that has no plugin, and counts the statements that reach PostgreSQL.
package integration_test

import (
	"context"
	"database/sql"
	"fmt"
	"log/slog"
	"os"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/stdlib"
	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"
	"gorm.io/driver/postgres"
	"gorm.io/gorm"
	"gorm.io/gorm/logger"

	"github.com/cacheplugin/cacheplugin"
	"github.com/cacheplugin/cacheplugin/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// patience bounds every wait for something that is bound to happen.
const patience = 30 * time.Second

// scaled is the size of a test: quick by default, and full with CACHEPLUGIN_FULL set.
func scaled(quick, full int) int {
	if os.Getenv("CACHEPLUGIN_FULL") != "" {
		return full
	}
	return quick
}

// A world is one database and one Redis, which any number of instances share.
type world struct {
	t         testing.TB
	dsn       string
	redisAddr string
	plain     *gorm.DB // has no plugin
}

// newWorld makes a database on the shared servers, with a table for each model.
func newWorld(t testing.TB, models ...any) *world {
	t.Helper()
	return worldOn(t, testenv.Database(t), testenv.RedisAddr(t), models...)
}

func worldOn(t testing.TB, dsn, redisAddr string, models ...any) *world {
	t.Helper()
	pool, _ := testenv.Open(t, dsn)
	w := &world{t: t, dsn: dsn, redisAddr: redisAddr, plain: openGORM(t, pool, gorm.Config{})}
	require.NoError(t, w.plain.AutoMigrate(models...))
	return w
}

func openGORM(t testing.TB, pool *sql.DB, config gorm.Config) *gorm.DB {
	t.Helper()
	if config.Logger == nil {
		config.Logger = logger.Discard
	}
	db, err := gorm.Open(postgres.New(postgres.Config{Conn: pool}), &config)
	require.NoError(t, err)
	return db
}

// exec runs statements without the plugin.
func (w *world) exec(statements ...string) {
	w.t.Helper()
	for _, statement := range statements {
		require.NoError(w.t, w.plain.Exec(statement).Error, statement)
	}
}

// A setup is how an instance is made. Its Config starts with no second delete,
// which would make a hit a matter of timing, and with patience for a busy machine.
type setup struct {
	cacheplugin.Config
	gorm        gorm.Config
	dsn         string
	redisAddr   string // unless Config.Redis is set
	poolOptions []stdlib.OptionOpenDB
}

// An instance is one copy of an application, with its own pool, client and cache.
type instance struct {
	*gorm.DB
	world   *world
	cache   *cacheplugin.Plugin
	pool    *sql.DB
	counter *testenv.Counter
}

// prepare makes an instance, up to the point of db.Use.
func (w *world) prepare(changes ...func(*setup)) *instance {
	w.t.Helper()
	s := setup{dsn: w.dsn, redisAddr: w.redisAddr}
	s.DeleteDelay, s.RedisTimeout, s.Logger = -1, 5*time.Second, slog.New(slog.DiscardHandler)
	s.WatchEvery = -1 // tests write behind the plugin's back, and then expect hits
	for _, change := range changes {
		change(&s)
	}
	if s.Redis == nil {
		client := redis.NewClient(&redis.Options{Addr: s.redisAddr})
		w.t.Cleanup(func() { _ = client.Close() })
		s.Redis = client
	}
	in := &instance{world: w, cache: cacheplugin.New(s.Config)}
	w.t.Cleanup(func() {
		ctx, cancel := context.WithTimeout(context.Background(), patience)
		defer cancel()
		require.NoError(w.t, in.cache.Close(ctx))
	})
	in.pool, in.counter = testenv.Open(w.t, s.dsn, s.poolOptions...)
	in.DB = openGORM(w.t, in.pool, s.gorm)
	return in
}

// start makes an instance whose cache is serving.
func (w *world) start(changes ...func(*setup)) *instance {
	w.t.Helper()
	in := w.prepare(changes...)
	require.NoError(w.t, in.Use(in.cache))
	in.ready()
	return in
}

func (in *instance) ready() {
	in.world.t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	require.NoError(in.world.t, in.cache.Ready(ctx))
}

// statements counts those that work sends.
func (in *instance) statements(work func()) int {
	before := in.counter.Count()
	work()
	return in.counter.Count() - before
}

// eachMode runs a test under each way in which GORM sends statements.
func eachMode(t *testing.T, test func(t *testing.T, mode func(*setup))) {
	for _, prepare := range []bool{false, true} {
		for _, skip := range []bool{false, true} {
			t.Run(fmt.Sprintf("PrepareStmt=%t,SkipDefaultTransaction=%t", prepare, skip), func(t *testing.T) {
				t.Parallel()
				test(t, func(s *setup) { s.gorm.PrepareStmt, s.gorm.SkipDefaultTransaction = prepare, skip })
			})
		}
	}
}

// A read makes one call into dest.
type read[T any] = func(db *gorm.DB, dest *T) *gorm.DB

// An answer is all that a caller sees of a read.
type answer[T any] struct {
	Value T
	Error string
	Rows  int64
}

func ask[T any](db *gorm.DB, r read[T]) (a answer[T]) {
	result := r(db, &a.Value)
	if a.Rows = result.RowsAffected; result.Error != nil {
		a.Error = result.Error.Error()
	}
	return a
}

// same requires the answer of plain GORM, and returns it with the statements that it took.
func same[T any](in *instance, r read[T]) (value T, statements int) {
	in.world.t.Helper()
	var got answer[T]
	statements = in.statements(func() { got = ask(in.DB, r) })
	require.Equal(in.world.t, ask(in.world.plain, r), got)
	return got.Value, statements
}

// warm repeats a read, requiring the answer of plain GORM each time, until it sends nothing.
func warm[T any](in *instance, r read[T]) T {
	in.world.t.Helper()
	for deadline := time.Now().Add(patience); ; time.Sleep(time.Millisecond) {
		value, statements := same(in, r)
		if statements == 0 {
			return value
		}
		require.True(in.world.t, time.Now().Before(deadline), "the read never hit: %+v", in.cache.Stats())
	}
}

// hit requires the answer of plain GORM, with no statement.
func hit[T any](in *instance, r read[T]) T {
	in.world.t.Helper()
	value, statements := same(in, r)
	require.Zero(in.world.t, statements, "the read did not hit")
	return value
}

// bypassed requires that a read goes to the database however often it is made.
func bypassed[T any](in *instance, r read[T]) {
	in.world.t.Helper()
	for range 3 {
		_, statements := same(in, r)
		require.NotZero(in.world.t, statements, "the read was cached")
	}
}

// byID reads one row by its primary key.
func byID[T any](id any) read[T] {
	return func(db *gorm.DB, dest *T) *gorm.DB { return db.First(dest, "id = ?", id) }
}
