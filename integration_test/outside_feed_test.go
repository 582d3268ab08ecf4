package integration_test

import (
	"context"
	"crypto/rand"
	"fmt"
	"net/url"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/cacheplugin/cacheplugin/changefeed"
	"github.com/cacheplugin/cacheplugin/internal/testenv"
)

// newFeedWorld has a server of its own, as a new slot waits for every transaction there.
func newFeedWorld(t testing.TB, settings ...string) *world {
	t.Helper()
	w := worldOn(t, testenv.StartPostgres(t, settings...).DSN, testenv.RedisAddr(t))
	w.exec(articleTables)
	return w
}

// startFed starts an instance that has a feed and no watcher.
func (w *world) startFed(config changefeed.Config) (*instance, *changefeed.Feed) {
	w.t.Helper()
	in := w.start(func(s *setup) { s.EmptyTTL = time.Hour })
	feed, err := changefeed.Start(w.t.Context(), in.DB, config)
	require.NoError(w.t, err)
	return in, feed
}

func (w *world) awaitCount(want int, from string) {
	w.t.Helper()
	require.Eventually(w.t, func() bool {
		var got int
		return w.plain.Raw(`SELECT count(*) FROM `+from).Scan(&got).Error == nil && got == want
	}, patience, 10*time.Millisecond, from)
}

// writeSteadily updates article 2 through the plugin until the test ends.
func writeSteadily(t testing.TB, in *instance) {
	var writing sync.WaitGroup
	t.Cleanup(writing.Wait)
	writing.Go(func() {
		for i := 0; t.Context().Err() == nil; i++ {
			assert.NoError(t, in.Model(&Article{ID: 2}).Update("name", fmt.Sprint(i)).Error)
			time.Sleep(5 * time.Millisecond)
		}
	})
}

func articleByCode(code string) read[[]Article] {
	return func(db *gorm.DB, dest *[]Article) *gorm.DB { return db.Find(dest, "code = ?", code) }
}

func TestFeedCatchesOneOutsideUpdateAmongSteadyWrites(t *testing.T) {
	t.Parallel()
	w := newFeedWorld(t)
	fed, _ := w.startFed(changefeed.Config{})
	reader := w.start()
	writeSteadily(t, fed)
	warm(reader, byID[Article](3))
	catchesUp(reader, byID[Article](1), func() { w.exec(`UPDATE articles SET name = 'uno' WHERE id = 1`) })
	hit(reader, byID[Article](3))
}

func TestFeedIsAsPreciseAsTheReplicaIdentity(t *testing.T) {
	t.Parallel()
	w := newFeedWorld(t)
	w.exec(`CREATE TABLE codes (code char(5), id uuid, PRIMARY KEY (code)) PARTITION BY HASH (code);
		CREATE TABLE "All codes" PARTITION OF codes FOR VALUES WITH (MODULUS 1, REMAINDER 0)`)
	in, _ := w.startFed(changefeed.Config{})
	outside := func(statement string) func() { return func() { w.exec(statement) } }

	warm(in, byID[Article](3))
	warm(in, articleByCode("c"))
	catchesUp(in, articleByCode("d"), outside(`INSERT INTO articles VALUES (4, 'd', 'four')`))
	hit(in, articleByCode("c"))
	catchesUp(in, articleByCode("d"), outside(`UPDATE articles SET code = 'e' WHERE id = 4`)) // the old code is not in the stream
	catchesUp(in, byID[Article](4), outside(`UPDATE articles SET id = 5 WHERE id = 4`))
	catchesUp(in, articleByCode("e"), outside(`DELETE FROM articles WHERE id = 5`))
	hit(in, byID[Article](3))

	w.exec(`ALTER TABLE articles REPLICA IDENTITY FULL`)
	warm(in, articleByCode("c"))
	catchesUp(in, articleByCode("a"), outside(`UPDATE articles SET code = 'f' WHERE id = 1`))
	catchesUp(in, articleByCode("g"), outside(`UPDATE articles SET code = 'g' WHERE id = 1`))
	hit(in, articleByCode("c"))

	padded := func(db *gorm.DB, dest *[]string) *gorm.DB {
		return db.Table("codes").Where("code = ?", "ab").Pluck("code", dest)
	}
	catchesUp(in, padded, outside(`INSERT INTO "All codes" VALUES ('ab')`))
	catchesUp(in, byID[Article](2), outside(`INSERT INTO articles SELECT n FROM generate_series(10, 12000) n; DELETE FROM articles WHERE id = 2`))
	catchesUp(in, byID[Article](3), outside(`TRUNCATE articles`))
}

func TestFeedWaitsUntilACommitIsVisible(t *testing.T) {
	t.Parallel()
	w := newFeedWorld(t, "synchronous_standby_names=absent", "synchronous_commit=local")
	in, _ := w.startFed(changefeed.Config{})
	warm(in, byID[Article](1))
	committed := make(chan error)
	go func() {
		committed <- w.plain.Exec(`SET LOCAL synchronous_commit = on; UPDATE articles SET name = 'uno' WHERE id = 1`).Error
	}()
	const held = `pg_stat_activity WHERE wait_event = 'SyncRep'`
	w.awaitCount(1, held)
	// The stream is in commit order, so the feed has now decoded the one that is held.
	catchesUp(in, byID[Article](2), func() { w.exec(`UPDATE articles SET name = 'dos' WHERE id = 2`) })
	catchesUp(in, byID[Article](1), func() {
		w.exec(`SELECT pg_cancel_backend(pid) FROM ` + held)
		require.NoError(t, <-committed)
	})
}

func nameByID(table string, id int) read[[]string] {
	return func(db *gorm.DB, dest *[]string) *gorm.DB {
		return db.Table(table).Where("id = ?", id).Pluck("name", dest)
	}
}

func TestFeedReadsAnyNameAndValue(t *testing.T) {
	t.Parallel()
	w := newFeedWorld(t)
	w.exec(`CREATE TYPE "odd]: ""type" AS ENUM ('x');
		ALTER TABLE articles ADD "new-tuple: ""a" "odd]: ""type"[] DEFAULT '{x}', ADD bits varbit DEFAULT B'01',
			ADD far float8 DEFAULT '-Infinity', ADD at timestamptz DEFAULT now(), ADD long text, ALTER long SET STORAGE EXTERNAL;
		UPDATE articles SET long = repeat('x', 10000); ALTER TABLE articles REPLICA IDENTITY FULL`)
	in, _ := w.startFed(changefeed.Config{})
	warm(in, articleByCode("c"))
	const odd = "it's\n\\ é' id[bigint]:3"
	for _, code := range []any{odd, nil, odd} { // an old NULL is not in the stream
		catchesUp(in, articleByCode(odd), func() {
			w.exec(`SELECT pg_logical_emit_message(true, 'a', 'COMMIT 1'), pg_logical_emit_message(false, 'b', 'BEGIN 1')`)
			require.NoError(t, w.plain.Exec(`UPDATE articles SET code = ? WHERE id = 1`, code).Error)
		})
	}
	hit(in, articleByCode("c"))
}

func TestFeedNeitherFailsNorMissesAMigration(t *testing.T) {
	t.Parallel()
	w := newFeedWorld(t)
	in, _ := w.startFed(changefeed.Config{})
	for i, migration := range []string{
		`ALTER TABLE articles REPLICA IDENTITY NOTHING; %s; ALTER TABLE articles REPLICA IDENTITY DEFAULT`,
		`ALTER TABLE articles DROP CONSTRAINT articles_pkey; %s; ALTER TABLE articles ADD PRIMARY KEY (id)`,
		`ALTER TABLE articles DROP CONSTRAINT articles_pkey; %s`,
		`%s; ALTER TABLE articles ADD PRIMARY KEY (id)`,
	} {
		id := 1 + 10*i // the stream has only the new id, as if that had not changed
		catchesUp(in, byID[Article](int64(id)), func() {
			w.exec(fmt.Sprintf(migration, fmt.Sprintf(`UPDATE articles SET id = id + 10 WHERE id = %d`, id)))
		})
	}
	warm(in, byID[Article](3))
	catchesUp(in, byID[Article](2), func() { w.exec(`UPDATE articles SET name = 'dos' WHERE id = 2`) })
	hit(in, byID[Article](3))
}

func TestFeedFollowsTablesWithNoIdentity(t *testing.T) {
	t.Parallel()
	w := newFeedWorld(t)
	w.exec(`CREATE TABLE keyless (id int, name text); CREATE INDEX ON keyless (id);
		CREATE TABLE deferred (id int PRIMARY KEY DEFERRABLE, name text);
		CREATE TABLE hidden (id int PRIMARY KEY, name text); ALTER TABLE hidden REPLICA IDENTITY NOTHING;
		CREATE TABLE included (id int UNIQUE, name text, PRIMARY KEY (name) INCLUDE (id))`)
	in, feed := w.startFed(changefeed.Config{})
	for _, table := range []string{"keyless", "deferred", "hidden", "included"} {
		catchesUp(in, nameByID(table, 7), func() { w.exec(`INSERT INTO ` + table + ` VALUES (7, 'seven')`) })
		catchesUp(in, nameByID(table, 7), func() { w.exec(`UPDATE ` + table + ` SET id = 8`) })
		catchesUp(in, nameByID(table, 8), func() { w.exec(`DELETE FROM ` + table) })
	}

	require.NoError(t, in.Exec(`CREATE TABLE later (id int)`).Error)
	catchesUp(in, rowsOf("later"), func() { w.exec(`INSERT INTO later VALUES (1)`) })

	require.NoError(t, feed.Close(t.Context()))
	require.NoError(t, feed.Close(t.Context()))
	w.awaitCount(0, `pg_replication_slots`)
}

func TestFeedTurnsAGapIntoAFullInvalidation(t *testing.T) {
	t.Parallel()
	w := newFeedWorld(t)
	first, _ := w.startFed(changefeed.Config{})
	second, _ := w.startFed(changefeed.Config{})
	w.awaitCount(1, `pg_replication_slots`)

	catchesUp(second, byID[Article](1), func() {
		require.NoError(t, first.cache.Close(t.Context()))
		w.exec(`UPDATE articles SET name = 'in a handover' WHERE id = 1`)
	})
	catchesUp(second, byID[Article](1), func() {
		w.exec(`SELECT pg_terminate_backend(active_pid) FROM pg_replication_slots`, `UPDATE articles SET name = 'in a gap' WHERE id = 1`)
	})

	var written string
	require.NoError(t, w.plain.Raw(`SELECT pg_current_wal_flush_lsn()::text`).Scan(&written).Error)
	w.awaitCount(1, `pg_replication_slots WHERE temporary AND confirmed_flush_lsn >= '`+written+`'`)
}

func TestFeedSaysWhatIsMissing(t *testing.T) {
	t.Parallel()
	refused := func(in *instance, config changefeed.Config, advice string) {
		t.Helper()
		_, err := changefeed.Start(t.Context(), in.DB, config)
		require.ErrorContains(t, err, advice)
		require.NotContains(t, err.Error(), "hunter2")
	}
	other := newFeedWorld(t, "wal_level=replica")
	refused(other.start(), changefeed.Config{}, "set wal_level = logical")

	w := newFeedWorld(t, "max_replication_slots=1")
	refused(w.prepare(), changefeed.Config{}, "has not been installed")
	in := w.start()
	refused(in, changefeed.Config{DSN: other.dsn}, "the database that is cached")
	refused(in, changefeed.Config{DSN: "password = hunter2 port=x"}, "Config.DSN")

	role := "feed_" + strings.ToLower(rand.Text())
	w.exec(`CREATE ROLE ` + role + ` LOGIN PASSWORD 'hunter2'`)
	address, err := url.Parse(w.dsn)
	require.NoError(t, err)
	address.User = url.UserPassword(role, "hunter2")
	config := changefeed.Config{DSN: address.String()}
	refused(in, config, "REPLICATION")
	w.exec(`ALTER ROLE `+role+` REPLICATION`, `SELECT pg_create_physical_replication_slot('taken')`)
	refused(in, config, "max_replication_slots")
	w.exec(`SELECT pg_drop_replication_slot('taken')`)
	w.exec(`ALTER ROLE ` + role + ` SET dynamic_library_path = '$libdir/absent'`)
	w.awaitCount(0, `pg_locks WHERE locktype = 'advisory'`)
	refused(in, config, "install the test_decoding plugin")
	w.exec(`ALTER ROLE ` + role + ` RESET ALL`)
	w.awaitCount(0, `pg_locks WHERE locktype = 'advisory'`)

	fed, _ := w.startFed(config) // as a role that owns nothing, and may create nothing
	catchesUp(fed, byID[Article](1), func() { w.exec(`UPDATE articles SET name = 'uno' WHERE id = 1`) })

	refused(newFeedWorld(t, "synchronous_standby_names=*", "synchronous_commit=local").start(), changefeed.Config{}, "list the standbys by name")
}

// BenchmarkFeedBound reports the time from an outside commit to a fresh read in
// another instance than the feed's, on a table that the plugin keeps writing.
func BenchmarkFeedBound(b *testing.B) {
	w := newFeedWorld(b, "fsync=on")
	fed, feed := w.startFed(changefeed.Config{})
	defer feed.Close(context.Background())
	reader := w.start()
	writeSteadily(b, fed)
	var delays []time.Duration
	for b.Loop() {
		delays = append(delays, catchesUp(reader, byID[Article](1), func() {
			w.exec(fmt.Sprintf(`UPDATE articles SET name = '%d' WHERE id = 1`, len(delays)))
		}))
	}
	slices.Sort(delays)
	for unit, at := range map[string]int{"p50-ms": len(delays) / 2, "p99-ms": len(delays) * 99 / 100, "max-ms": len(delays) - 1} {
		b.ReportMetric(delays[at].Seconds()*1000, unit)
	}
}
