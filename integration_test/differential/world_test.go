package differential_test

import (
	"context"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"reflect"
	"slices"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"
	"gorm.io/driver/postgres"
	"gorm.io/gorm"
	"gorm.io/gorm/logger"

	"github.com/cacheplugin/cacheplugin"
	"github.com/cacheplugin/cacheplugin/bloomsync"
	"github.com/cacheplugin/cacheplugin/internal/testenv"
)

// A mode is how one instance and its twin are set up.
type mode struct {
	Protocol                            string
	PrepareStmt, SkipDefaultTransaction bool
	TranslateError, QueryFields         bool

	NoMemoryTier, SmallResults, Bloom bool
}

// describes reports whether the driver asks for the types of parameters, as it does when it prepares.
func (m mode) describes() bool { return m.Protocol != "simple_protocol" && m.Protocol != "exec" }

func randomMode(r *rand.Rand) mode {
	oneIn := func(n int) bool { return r.IntN(n) == 0 }
	return mode{
		Protocol:    pick(r, "cache_statement", "cache_statement", "cache_statement", "simple_protocol", "simple_protocol", "exec", "cache_describe"),
		PrepareStmt: oneIn(2), SkipDefaultTransaction: oneIn(2), TranslateError: oneIn(4), QueryFields: oneIn(6),
		NoMemoryTier: oneIn(5), SmallResults: oneIn(6), Bloom: oneIn(3),
	}
}

type handle struct {
	*gorm.DB
	counter *testenv.Counter
}

func open(t *testing.T, dsn string, m mode) handle {
	pool, counter := testenv.Open(t, dsn+"&default_query_exec_mode="+m.Protocol)
	db, err := gorm.Open(postgres.New(postgres.Config{Conn: pool}), &gorm.Config{
		Logger: logger.Discard, PrepareStmt: m.PrepareStmt, SkipDefaultTransaction: m.SkipDefaultTransaction,
		TranslateError: m.TranslateError, QueryFields: m.QueryFields,
	})
	require.NoError(t, err)
	return handle{db, counter}
}

func openCached(t *testing.T, dsn string, m mode) handle {
	client := redis.NewClient(&redis.Options{Addr: testenv.RedisAddr(t)})
	t.Cleanup(func() { _ = client.Close() })
	// No second delete, which would hide a first one that is missing.
	config := cacheplugin.Config{Redis: client, DeleteDelay: -1, RedisTimeout: 5 * time.Second, Logger: slog.New(slog.DiscardHandler)}
	if m.NoMemoryTier {
		config.MemoryBytes = -1
	}
	if m.SmallResults {
		config.MaxResultBytes = 400
	}
	if m.Bloom {
		config.Tables = []cacheplugin.Table{{Model: "labels", Bloom: &bloomsync.Config{}}}
	}
	h, cache := open(t, dsn, m), cacheplugin.New(config)
	require.NoError(t, h.Use(cache))
	t.Cleanup(func() { require.NoError(t, cache.Close(context.Background())) })
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	require.NoError(t, cache.Ready(ctx))
	return h
}

// A world is two equal databases. cached[i] and plain[i] have modes[i].
type world struct {
	t             *testing.T
	modes         []mode
	cached, plain []handle
	recent        []operation // the reads that are likely to be cached
	history       []string    // the statements of writes, to explain a failure
}

func newWorld(t *testing.T, schema string, modes ...mode) *world {
	w := &world{t: t, modes: modes}
	cached, plain := newDatabase(t, schema), newDatabase(t, schema)
	for _, m := range modes {
		w.cached, w.plain = append(w.cached, openCached(t, cached, m)), append(w.plain, open(t, plain, m))
	}
	return w
}

func newDatabase(t *testing.T, schema string) (dsn string) {
	dsn = testenv.Database(t)
	pool, _ := testenv.Open(t, dsn)
	_, err := pool.ExecContext(t.Context(), schema)
	require.NoError(t, err)
	require.NoError(t, pool.Close())
	return dsn
}

// A verdict is what became of an operation on which both sides agreed.
type verdict struct {
	statements int  // that the cached instance sent
	built      bool // GORM got as far as a statement
	failure    string
}

// compare runs op on instance i and on its twin.
func (w *world) compare(i int, op operation) verdict {
	w.cached[i].counter.Reset()
	w.plain[i].counter.Reset()
	want, got := w.run(w.plain, i, op), w.run(w.cached, i, op)
	if !reflect.DeepEqual(want, got) {
		require.Equal(w.t, want, got, "%s, on instance %d of %+v\nstatements: %q\nafter: %s",
			op.name, i, w.modes, want.Statements, w.history[max(len(w.history)-4, 0):])
	}
	for _, statement := range got.Statements {
		if statement.SQL[0] != 'S' && statement.SQL[0] != 's' {
			w.history = append(w.history, fmt.Sprintf("\n%d: %q", i, statement))
		}
	}
	scribble(reflect.ValueOf(got.Results))
	return verdict{w.cached[i].counter.Count(), w.plain[i].counter.Count() > 0, got.failure()}
}

func (w *world) run(side []handle, i int, op operation) *journal {
	j := new(journal)
	now := time.Unix(1_700_000_000+int64(op.seed%1000), 0).UTC()
	session := &gorm.Session{Logger: recorder{logger.Discard, j}, NowFunc: func() time.Time { return now }}
	c := call{journal: j, db: side[i].Session(session), peer: side[(i+1)%len(side)].Session(session), side: side, recent: w.recent}
	c.mayPrepare = !slices.ContainsFunc(w.modes, func(m mode) bool { return !m.describes() && !m.PrepareStmt })
	c.mustReconnect = !w.modes[i].describes() && w.modes[i].PrepareStmt
	c.perform(op)
	return j
}
