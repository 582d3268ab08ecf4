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

func TestFeedPublishesOnlyTablesWhoseWritesStillWork(t *testing.T) {
	t.Parallel()
	w := newFeedWorld(t)
	w.exec(`CREATE TABLE keyless (id int); CREATE TABLE deferred (id int PRIMARY KEY DEFERRABLE);
		CREATE TABLE hidden (id int PRIMARY KEY); ALTER TABLE hidden REPLICA IDENTITY NOTHING;
		CREATE TABLE heir () INHERITS (articles); CREATE UNLOGGED TABLE scratch (id int PRIMARY KEY)`)
	in, feed := w.startFed(changefeed.Config{})
	for _, table := range []string{"keyless", "deferred", "hidden", "heir", "scratch"} {
		w.exec(`INSERT INTO `+table+` (id) VALUES (7)`, `UPDATE `+table+` SET id = 8`, `DELETE FROM `+table)
	}

	require.NoError(t, in.Exec(`CREATE TABLE later (id int PRIMARY KEY); ALTER TABLE others DROP CONSTRAINT others_pkey`).Error)
	w.awaitCount(0, `pg_publication_tables WHERE tablename = 'others'`)
	w.exec(`UPDATE others SET name = 'keyless'`)
	for id := range 2 { // the first may be covered by the new slot's invalidation
		catchesUp(in, rowsOf("later"), func() { w.exec(fmt.Sprintf(`INSERT INTO later VALUES (%d)`, id)) })
	}

	require.NoError(t, feed.Close(t.Context()))
	require.NoError(t, feed.Close(t.Context()))
	w.awaitCount(0, `pg_replication_slots`)
	w.awaitCount(0, `pg_publication`)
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
	refused(in, config, "which it does not own")
	w.exec(`ALTER TABLE articles OWNER TO `+role, `ALTER TABLE others OWNER TO `+role)
	refused(in, config, "GRANT CREATE ON DATABASE")
	config.Publication = `Bob's "tables"`
	refused(in, config, "there is no publication")
	w.exec(`CREATE PUBLICATION "Bob's ""tables""" FOR TABLE articles WITH (publish = 'insert')`)
	refused(in, config, "SET (publish =")
	w.exec(`ALTER PUBLICATION "Bob's ""tables""" SET (publish = 'insert, update, delete, truncate')`)
	refused(in, config, "REPLICATION")
	w.exec(`ALTER ROLE `+role+` REPLICATION`, `SELECT pg_create_physical_replication_slot('taken')`)
	refused(in, config, "max_replication_slots")
	w.exec(`SELECT pg_drop_replication_slot('taken')`)
	w.awaitCount(0, `pg_locks WHERE locktype = 'advisory'`)

	fed, _ := w.startFed(config)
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
