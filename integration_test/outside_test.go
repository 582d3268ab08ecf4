package integration_test

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/cacheplugin/cacheplugin"
	"github.com/cacheplugin/cacheplugin/bloomsync"
	"github.com/cacheplugin/cacheplugin/internal/testenv"
)

// watching looks often, and keeps empty results for as long as any others, so
// that no TTL can pass for the watcher.
func watching(s *setup) { s.WatchEvery, s.EmptyTTL = 200*time.Millisecond, time.Hour }

// psql runs statements in a session that then ends, which reports its counters at once.
func (w *world) psql(statements ...string) {
	w.t.Helper()
	pool, _, err := testenv.Connect(w.dsn)
	require.NoError(w.t, err)
	defer pool.Close()
	for _, statement := range statements {
		_, err := pool.Exec(statement)
		require.NoError(w.t, err, statement)
	}
}

// newQuietWorld has tables whose counters have stopped moving.
func newQuietWorld(t testing.TB, statements ...string) *world {
	t.Helper()
	w := newWorld(t)
	w.psql(statements...)
	w.awaitCounters()
	return w
}

// awaitCounters waits until the sessions that psql ended are gone.
func (w *world) awaitCounters() {
	w.t.Helper()
	require.Eventually(w.t, func() bool {
		var others int
		err := w.plain.Raw(`SELECT count(*) FROM pg_stat_activity
			WHERE datname = current_database() AND backend_type = 'client backend' AND pid <> pg_backend_pid()`).Scan(&others).Error
		return err == nil && others == 0
	}, patience, 5*time.Millisecond)
}

type Article struct {
	ID   int64
	Code string
	Name string
}

const articleTables = `CREATE TABLE articles (id bigint PRIMARY KEY, code text UNIQUE, name text);
	INSERT INTO articles VALUES (1, 'a', 'one'), (2, 'b', 'two'), (3, 'c', 'three');
	CREATE TABLE others (id bigint PRIMARY KEY, name text); INSERT INTO others VALUES (1, 'other')`

func rowsOf(table string) read[[]map[string]any] {
	return func(db *gorm.DB, dest *[]map[string]any) *gorm.DB { return db.Table(table).Order("id").Find(dest) }
}

// catchesUp warms a read, requires that write changes its answer, and returns how
// long after the write the cache gave the new one.
func catchesUp[T any](in *instance, r read[T], write func()) time.Duration {
	in.world.t.Helper()
	warm(in, r)
	old := ask(in.world.plain, r)
	write()
	written := time.Now()
	want := ask(in.world.plain, r)
	require.NotEqual(in.world.t, old, want, "the write changed nothing")
	for !assert.ObjectsAreEqual(want, ask(in.DB, r)) {
		require.Less(in.world.t, time.Since(written), patience, "the write was never noticed")
		time.Sleep(200 * time.Microsecond)
	}
	return time.Since(written)
}

func TestWatcherNoticesOutsideWrites(t *testing.T) {
	t.Parallel()
	w := newQuietWorld(t, articleTables, `
		CREATE TABLE events (id bigint, name text) PARTITION BY RANGE (id);
		CREATE TABLE "Early events" PARTITION OF events FOR VALUES FROM (0) TO (10);
		CREATE MATERIALIZED VIEW names AS SELECT id, name FROM articles`)
	a, b := w.start(watching), w.start(watching)
	warm(b, rowsOf("others"))
	for _, step := range []struct{ table, statement string }{
		{"articles", `UPDATE articles SET name = 'uno' WHERE id = 1`},
		{"articles", `UPDATE articles SET name = 'eins' WHERE id = 1`}, // the last invalidation must not mask it
		{"articles", `INSERT INTO articles VALUES (4, 'd', 'four')`},
		{"articles", `DELETE FROM articles WHERE id = 2`},
		{"names", `REFRESH MATERIALIZED VIEW names`},
		{"events", `INSERT INTO "Early events" VALUES (1, 'first')`},
		{"events", `TRUNCATE "Early events"`},
		{"articles", `TRUNCATE articles`},
	} {
		catchesUp(a, rowsOf(step.table), func() { w.psql(step.statement) })
		same(b, rowsOf(step.table))
		hit(b, rowsOf("others"))
	}
	assert.Positive(t, a.cache.Stats().Tables["articles"].OutsideWrites+b.cache.Stats().Tables["articles"].OutsideWrites)

	catchesUp(a, rowsOf("others"), func() { w.psql(`UPDATE others SET name = 'reset'`, `SELECT pg_stat_reset()`) })
	name := func(db *gorm.DB, dest *[]string) *gorm.DB { return db.Table("others").Pluck("name", dest) }
	catchesUp(a, name, func() {
		w.psql(`ALTER TABLE others RENAME name TO old_name; ALTER TABLE others ADD name text DEFAULT 'new'`)
	})
	same(b, name)
}

func TestWatcherNoticesDDLRightAfterThePluginsOwn(t *testing.T) {
	t.Parallel()
	w := newQuietWorld(t, articleTables, `CREATE VIEW labels AS SELECT id, name FROM others`)
	in := w.start(watching)
	require.NoError(t, in.Exec(`CREATE TABLE more (id int)`).Error)
	catchesUp(in, rowsOf("labels"), func() { w.psql(`CREATE OR REPLACE VIEW labels AS SELECT id, name FROM articles`) })
}

func TestWatcherBehindPgBouncer(t *testing.T) {
	t.Parallel()
	w := newQuietWorld(t, articleTables)
	pooled := testenv.StartPgBouncer(t, w.dsn) + "&default_query_exec_mode=simple_protocol"
	in := w.start(watching, func(s *setup) { s.dsn = pooled })
	catchesUp(in, byID[Article](1), func() { w.psql(`UPDATE articles SET name = 'uno' WHERE id = 1`) })
}

func TestWatcherSpoilsTheFilter(t *testing.T) {
	t.Parallel()
	w := newQuietWorld(t, articleTables)
	in := w.start(watching, func(s *setup) { s.Tables = []cacheplugin.Table{{Model: &Article{}, Bloom: &bloomsync.Config{}}} })
	warm(in, byID[Article](1))
	hit(in, byID[Article](77))
	require.Positive(t, in.cache.Stats().Rejections)
	catchesUp(in, byID[Article](77), func() { w.psql(`INSERT INTO articles VALUES (77, 'z', 'outside')`) })
}

func TestFirstReadAfterAShutdownSeesOutsideWrites(t *testing.T) {
	t.Parallel()
	w := newQuietWorld(t, articleTables)
	first := w.start(watching)
	warm(first, byID[Article](1))
	warm(first, rowsOf("others"))
	second := w.start(watching)
	require.Eventually(t, func() bool { // entries reach Redis in the background
		_, a := same(second, byID[Article](1))
		_, b := same(second, rowsOf("others"))
		return a+b == 0
	}, patience, time.Millisecond)
	for _, in := range []*instance{first, second} {
		require.NoError(t, in.cache.Close(t.Context()))
		require.NoError(t, in.pool.Close())
	}
	w.psql(`UPDATE articles SET name = 'uno' WHERE id = 1`)
	w.awaitCounters()

	// Its first turn is due at once, and it has no need of a second.
	next := w.start(watching, func(s *setup) { s.WatchEvery = time.Millisecond })
	article, _ := same(next, byID[Article](1))
	assert.Equal(t, "uno", article.Name)
	hit(next, rowsOf("others"))
}

func TestWatcherWorksWhileTheFleetIsIdle(t *testing.T) {
	t.Parallel()
	w := newQuietWorld(t, articleTables)
	in := w.start(watching)
	warm(in, byID[Article](1))
	w.awaitCount(1, `cacheplugin_epoch WHERE leased_until < now()`) // nobody renews the lease

	w.psql(`UPDATE articles SET name = 'uno' WHERE id = 1`)
	require.Eventually(t, func() bool { return in.cache.Stats().OutsideWrites > 0 }, patience, 10*time.Millisecond)
	same(in, byID[Article](1))
}

func TestReadsBypassWhileALookIsOverdue(t *testing.T) {
	t.Parallel()
	w := newQuietWorld(t, articleTables)
	control, counter := testenv.Open(t, w.dsn)
	in := w.start(watching, func(s *setup) { s.Control = control })
	warm(in, byID[Article](1))
	frozen := counter.HoldBefore(testenv.Housekeeping, "pg_stat_get_tuples_inserted")
	frozen.Wait(t)
	catchesUp(in, byID[Article](1), func() { w.psql(`UPDATE articles SET name = 'uno' WHERE id = 1`) })
	require.Zero(t, in.cache.Stats().OutsideWrites)
	frozen.Release()
	require.Eventually(t, func() bool { return in.cache.Stats().OutsideWrites > 0 }, patience, 10*time.Millisecond)
	warm(in, byID[Article](1))
}

func TestWatcherInvalidatesEverythingWithoutItsLastObservation(t *testing.T) {
	t.Parallel()
	server := testenv.StartRedis(t)
	w := worldOn(t, testenv.Database(t), server.Addr)
	w.psql(articleTables)
	in := w.start(watching)
	catchesUp(in, byID[Article](1), func() {
		require.NoError(t, in.Create(&Article{ID: 9}).Error) // hides the next write from the counters
		w.psql(`UPDATE articles SET name = 'uno' WHERE id = 1`)
		keys := server.Admin.Keys(t.Context(), "*:watcher:*").Val()
		require.Len(t, keys, 1)
		require.NoError(t, server.Admin.Set(t.Context(), keys[0], "garbage", redis.KeepTTL).Err())
	})
}

func TestOwnWritesDoNotSetOffTheWatcher(t *testing.T) {
	t.Parallel()
	w := newQuietWorld(t, articleTables, `
		CREATE TABLE parts (id bigint PRIMARY KEY, article_id bigint REFERENCES articles ON DELETE CASCADE);
		INSERT INTO parts VALUES (1, 3);
		CREATE TABLE rolled_back (id int); CREATE TABLE failed (id int PRIMARY KEY); CREATE TABLE slow (id int);
		CREATE TABLE emptied (id int); CREATE TABLE audit (id bigint);
		CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO audit VALUES (OLD.id); RETURN NULL; END';
		CREATE TRIGGER audit AFTER DELETE ON articles FOR EACH ROW EXECUTE FUNCTION audit()`)
	watcher := w.start(watching)
	// Each has its own sessions, and none of them watches.
	steady, brief, lingering := w.start(func(s *setup) { s.DeleteDelay = 0 }), w.start(), w.start()

	require.NoError(t, brief.Exec(`CREATE TABLE added (id int)`).Error)
	open := lingering.Begin()
	require.NoError(t, open.Exec(`INSERT INTO slow VALUES (1)`).Error)
	began := time.Now()
	undo := errors.New("undo")
	require.ErrorIs(t, brief.Transaction(func(tx *gorm.DB) error {
		return errors.Join(tx.Exec(`INSERT INTO rolled_back VALUES (1)`).Error, undo)
	}), undo)
	require.Error(t, brief.Exec(`INSERT INTO failed VALUES (1), (1)`).Error)
	require.NoError(t, brief.Exec(`TRUNCATE emptied`).Error)
	require.NoError(t, brief.Delete(&Article{ID: 3}).Error)

	// The transaction has to outlast the time for which a write explains its table.
	for i := 0; time.Since(began) < 15*time.Second; i++ {
		require.NoError(t, steady.Model(&Article{ID: 2}).Update("name", fmt.Sprint(i)).Error)
		time.Sleep(50 * time.Millisecond)
	}
	warm(watcher, byID[Article](1))
	require.NoError(t, open.Rollback().Error)
	require.Eventually(t, func() bool {
		var reported int
		err := w.plain.Raw(`SELECT count(*) FROM pg_stat_user_tables WHERE n_tup_del > 0 AND relname = 'parts'
			OR n_tup_ins > 0 AND relname IN ('slow', 'rolled_back', 'failed', 'audit')`).Scan(&reported).Error
		return err == nil && reported == 5
	}, patience, 50*time.Millisecond)

	// A look that sees this has seen all of the above.
	catchesUp(watcher, rowsOf("others"), func() { w.psql(`UPDATE others SET name = 'outside'`) })
	hit(watcher, byID[Article](1))
	require.Eventually(t, func() bool { return watcher.cache.Stats().Tables["others"].OutsideWrites == 1 }, patience, time.Millisecond)
	assert.EqualValues(t, 1, watcher.cache.Stats().OutsideWrites, "%+v", watcher.cache.Stats().Tables)
}

// BenchmarkWatcherBound reports how long each kind of outside write stays unseen with
// the default settings, at worst: its session has just reported, and then stays idle.
func BenchmarkWatcherBound(b *testing.B) {
	for _, write := range []struct{ name, statement string }{
		{"insert", `INSERT INTO articles VALUES (4, 'd', 'four')`},
		{"update", `UPDATE articles SET name = 'uno' WHERE id = 1`},
		{"delete", `DELETE FROM articles WHERE id = 2`},
		{"truncate", `TRUNCATE articles`},
		{"ddl", `ALTER TABLE articles RENAME name TO old_name; ALTER TABLE articles ADD name text`},
	} {
		b.Run(write.name, func(b *testing.B) {
			var worst time.Duration
			for b.Loop() {
				w := newQuietWorld(b, articleTables)
				in := w.start(func(s *setup) { s.WatchEvery = 0 })
				names := func(db *gorm.DB, dest *[]sql.NullString) *gorm.DB {
					return db.Table("articles").Order("id").Pluck("name", dest)
				}
				worst = max(worst, catchesUp(in, names, func() {
					pool, _ := testenv.Open(b, w.dsn)
					for _, statement := range []string{`SELECT count(*) FROM others`, write.statement} {
						_, err := pool.ExecContext(context.Background(), statement)
						require.NoError(b, err)
					}
				}))
			}
			b.ReportMetric(worst.Seconds(), "s-unseen")
		})
	}
}
