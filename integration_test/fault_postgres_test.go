package integration_test

import (
	"crypto/rand"
	"database/sql"
	"net/url"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/cacheplugin/cacheplugin"
	"github.com/cacheplugin/cacheplugin/consistency"
	"github.com/cacheplugin/cacheplugin/internal/testenv"
)

// reconnect gets rid of the connections that a restart has broken, as plain GORM must too.
func (p *pair) reconnect() {
	for _, db := range []*gorm.DB{p.plain, p.a.DB, p.b.DB} {
		pool, err := db.DB()
		require.NoError(p.t, err)
		pool.SetMaxIdleConns(0)
		pool.SetMaxIdleConns(2)
	}
}

func TestFaultInPostgres(t *testing.T) {
	epochRow := func(statement string) func(*testing.T) {
		return func(t *testing.T) {
			p := newPair(t)
			p.survive(func() { p.exec(statement); p.toA.Refuse() }, p.toA.Heal)
		}
	}
	scenarios{
		"the epoch table is emptied": epochRow("TRUNCATE cacheplugin_epoch"),
		"the epoch table is dropped": epochRow("DROP TABLE cacheplugin_epoch"),
		"restarted during a transaction": func(t *testing.T) {
			server := testenv.StartPostgres(t)
			p := pairOn(t, server.DSN)
			p.survive(func() {
				tx := p.a.Begin()
				rename(t, tx, 1, "lost")
				server.Restart(t)
				require.Error(t, tx.Commit().Error)
				p.reconnect()
			}, nil)
		},
		"cloned, and then restored": func(t *testing.T) {
			server := testenv.StartPostgres(t)
			p := pairOn(t, server.DSN)
			backup := server.Backup(t)
			clone := worldOn(t, server.Clone(t).DSN, p.redisAddr)
			p.reconnect()
			p.exchange()
			p.warmAll()

			// It has the identity of the original, and so the same log.
			changes(clone.start(), byID[User](1), func() error { return clone.start().Delete(&User{ID: 1}).Error })
			p.warmAll()

			server.Restore(t, backup)
			p.reconnect()
			time.Sleep(consistency.EpochLease) // a restore is no write through the plugin
			p.warmAll()
			assert.Equal(t, "ann", warm(p.b, byID[User](1)).Name)
		},
		"the reply to a commit is lost": func(t *testing.T) {
			p, link := pairWithLinkToPostgres(t)
			p.warmAll()
			link.DropReply("COMMIT\x00")
			require.Error(t, p.a.Model(&User{ID: 1}).Update("name", "unknown").Error)
			user, _ := same(p.b, byID[User](1))
			assert.Equal(t, "unknown", user.Name)
			p.warmAll()
		},
		// The connection breaks, but the server is still running the COMMIT.
		"a commit lands long after its error": func(t *testing.T) {
			p, link := pairWithLinkToPostgres(t)
			p.exec(`CREATE FUNCTION linger() RETURNS trigger LANGUAGE plpgsql AS
					$$ BEGIN PERFORM pg_advisory_xact_lock(1); RETURN NULL; END $$;
				CREATE CONSTRAINT TRIGGER linger AFTER UPDATE ON users INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION linger()`)
			p.warmAll()
			blocker := p.plain.Begin()
			defer blocker.Rollback()
			require.NoError(t, blocker.Exec("SELECT pg_advisory_xact_lock(1)").Error)
			failed := make(chan error, 1)
			go func() { failed <- p.a.Model(&User{ID: 1}).Update("name", "late").Error }()
			p.awaitTrue("SELECT count(*) > 0 FROM pg_stat_activity WHERE wait_event = 'advisory' AND datname = current_database()")
			link.Refuse() // also to pgx's request to cancel
			require.Error(t, <-failed)

			watch(p.b, 1)
			blocker.Rollback()
			p.awaitTrue("SELECT name = 'late' FROM users WHERE id = 1")
			same(p.b, byID[User](1))
			link.Heal()
			p.reconnect()
			p.warmAll()
		},
		"its clock is minutes ahead": func(t *testing.T) {
			dsn := testenv.Database(t)
			worldOn(t, dsn, "").exec(`CREATE SCHEMA ahead; CREATE FUNCTION ahead.clock_timestamp() RETURNS timestamptz
				LANGUAGE sql AS $$ SELECT pg_catalog.clock_timestamp() + interval '10 minutes' $$`)
			p := pairOn(t, dsn+"&search_path=public,ahead,pg_catalog")
			p.awaitTrue("SELECT leased_until > now() + interval '9 minutes' FROM cacheplugin_epoch")
			p.survive(p.toA.Refuse, p.toA.Heal)
		},
		"a role that may not create the table": func(t *testing.T) {
			w := newShop(t)
			role := "app_" + strings.ToLower(rand.Text())
			w.exec("CREATE ROLE "+role+" LOGIN PASSWORD 'test'", "GRANT ALL ON users TO "+role, "REVOKE CREATE ON SCHEMA public FROM PUBLIC")
			t.Cleanup(func() { w.exec("DROP OWNED BY "+role, "DROP ROLE "+role) })
			dsn, err := url.Parse(w.dsn)
			require.NoError(t, err)
			dsn.User = url.UserPassword(role, "test")
			asRole := func(s *setup) { s.dsn = dsn.String() }

			refused := w.prepare(asRole)
			err = refused.Use(refused.cache)
			require.ErrorContains(t, err, "have an administrator run:")
			_, statements, _ := strings.Cut(err.Error(), "run:")
			w.exec(statements)
			in := w.start(asRole)
			changes(in, byID[User](1), func() error { return in.Model(&User{ID: 1}).Update("name", "new").Error })
		},
	}.run(t)
}

func pairWithLinkToPostgres(t *testing.T) (*pair, *testenv.Proxy) {
	p := newPair(t)
	dsn, err := url.Parse(p.dsn)
	require.NoError(t, err)
	link := testenv.NewProxy(t, dsn.Host)
	p.a = p.start(func(s *setup) { s.dsn = testenv.Redirect(t, p.dsn, link.Addr) })
	return p, link
}

func (w *world) awaitTrue(query string) {
	w.t.Helper()
	require.Eventually(w.t, func() (holds bool) {
		return w.plain.Raw(query).Scan(&holds).Error == nil && holds
	}, patience, 10*time.Millisecond, query)
}

func TestFaultWithFewConnections(t *testing.T) {
	behindPgBouncer := func(t *testing.T) *pair {
		return pairOn(t, testenv.StartPgBouncer(t, testenv.Database(t))+"&default_query_exec_mode=simple_protocol")
	}
	// withoutControl starts an instance, and takes its own connections away.
	withoutControl := func(p *pair) *instance {
		control, _ := testenv.Open(p.t, p.dsn)
		in := p.start(through(p.toA.Addr), func(s *setup) { s.Control = control })
		require.NoError(p.t, control.Close())
		return in
	}
	scenarios{
		"a pool of one": func(t *testing.T) {
			p := newPair(t)
			p.a.pool.SetMaxOpenConns(1)
			p.survive(p.toA.Hang, p.toA.Heal)
		},
		"PgBouncer": func(t *testing.T) {
			p := behindPgBouncer(t)
			p.survive(p.onBothLinks((*testenv.Proxy).Hang), p.onBothLinks((*testenv.Proxy).Heal))
		},
		// Each writer needs a closure, and none of PgBouncer's connections is left to make one.
		"PgBouncer is full of writers": func(t *testing.T) {
			const defaultPoolSize = 20
			p := behindPgBouncer(t)
			p.survive(func() {
				open := make([]*gorm.DB, defaultPoolSize)
				for i := range open {
					open[i] = p.a.Begin()
					require.NoError(t, open[i].Create(&Order{UserID: 3}).Error)
				}
				p.toA.Refuse()
				var committing sync.WaitGroup
				for _, tx := range open {
					committing.Go(func() { assert.NoError(t, tx.Commit().Error) })
				}
				committing.Wait()
			}, p.toA.Heal)
		},
		"a writer with only its transaction's connection": func(t *testing.T) {
			p := newPair(t)
			lone := withoutControl(p)
			p.survive(func() {
				p.toA.Refuse()
				p.write(lone, 1)
				same(p.b, byID[User](1))
			}, p.toA.Heal)
		},
		"a writer that cannot close the cache is rolled back": func(t *testing.T) {
			p := newPair(t)
			lone := withoutControl(p)
			p.toA.Refuse()
			err := lone.Transaction(func(tx *gorm.DB) error {
				rename(t, tx, 1, "never")
				p.exec("UPDATE cacheplugin_epoch SET reason = reason") // after its snapshot
				return nil
			}, &sql.TxOptions{Isolation: sql.LevelRepeatableRead})
			require.ErrorIs(t, err, cacheplugin.ErrUnprotected)
			assert.Equal(t, "ann", warm(p.b, byID[User](1)).Name)
		},
	}.run(t)
}
