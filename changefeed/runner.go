package changefeed

import (
	"context"
	"crypto/rand"
	"database/sql"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/jackc/pglogrepl"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/stdlib"
	"golang.org/x/sync/errgroup"

	"github.com/cacheplugin/cacheplugin/internal/engine"
	"github.com/cacheplugin/cacheplugin/internal/postgres"
	"github.com/cacheplugin/cacheplugin/internal/wait"
)

const (
	// lockKey is the advisory lock that the running feed holds: "cachefee" in ASCII.
	lockKey = "7161114182524757349"
	// callLimit bounds a statement that should take no time.
	callLimit = 10 * time.Second
)

// A runner opens one stream after another.
type runner struct {
	engine    *engine.Engine
	connector *postgres.Connector // nil with Config.DSN
	config    *pgx.ConnConfig     // nil without
	db        *sql.DB
}

func newRunner(ctx context.Context, e *engine.Engine, config Config) (_ *runner, err error) {
	r := &runner{engine: e}
	if config.DSN == "" {
		if r.connector, err = postgres.NewConnector(ctx, e.Control()); err != nil {
			return nil, fmt.Errorf("the plugin's connections cannot be copied, so set Config.DSN: %w", err)
		}
		r.db = r.connector.Open()
	} else {
		if r.config, err = pgx.ParseConfig(config.DSN); err != nil { // its text may hold the password
			return nil, errors.New("Config.DSN is neither a postgres:// URL nor a list of keyword=value")
		}
		r.db = stdlib.OpenDB(*r.config)
	}
	if err = r.checkDatabase(ctx); err != nil {
		r.close()
		return nil, err
	}
	return r, nil
}

func (r *runner) close() { _ = r.db.Close() } // it has only idle connections

func (r *runner) checkDatabase(ctx context.Context) error {
	cached, err := postgres.Identify(ctx, r.engine.Control())
	if err != nil {
		return err
	}
	followed, err := postgres.Identify(ctx, r.db)
	if err == nil && followed != cached {
		return errors.New("Config.DSN must lead to the primary of the database that is cached")
	}
	return err
}

// checkSettings also reports whether another feed is running.
func (r *runner) checkSettings(ctx context.Context) (taken bool, err error) {
	var level, standbys string
	err = r.db.QueryRowContext(ctx, `/* cacheplugin */ SELECT current_setting('wal_level'),
		current_setting('synchronous_standby_names'), NOT pg_try_advisory_xact_lock(`+lockKey+`)`).Scan(&level, &standbys, &taken)
	switch {
	case err != nil:
	case level != "logical":
		err = fmt.Errorf("wal_level is %s: set wal_level = logical and restart PostgreSQL", level)
	case strings.Contains(standbys, "*"):
		err = errors.New("synchronous_standby_names has *, so commits would count the feed as a standby: list the standbys by name")
	}
	return taken, err
}

// open returns a stream that has missed nothing, or nil if another feed is running.
func (r *runner) open(ctx context.Context) (*stream, error) {
	if taken, err := r.checkSettings(ctx); err != nil || taken {
		return nil, err
	}
	conn, err := r.connect(ctx)
	if err != nil {
		return nil, advise(err)
	}
	s := &stream{engine: r.engine, conn: conn, unicode: conn.ParameterStatus("server_encoding") == "UTF8"}
	// The lock lasts as long as the connection, which the server ends if we fall silent.
	locked, err := conn.Exec(ctx, `SELECT pg_try_advisory_lock(`+lockKey+`)`).ReadAll()
	if err != nil || string(locked[0].Rows[0][0]) != "t" {
		s.close()
		return nil, err
	}
	if err = r.subscribe(ctx, s); err != nil {
		s.close()
		return nil, advise(err)
	}
	return s, nil
}

func (r *runner) connect(ctx context.Context) (*pgconn.PgConn, error) {
	from := r.config
	if from == nil {
		from = r.connector.Config()
	}
	config := from.Config.Copy()
	config.RuntimeParams["replication"] = "database"
	config.RuntimeParams["application_name"] = postgres.FeedName
	config.RuntimeParams["statement_timeout"], config.RuntimeParams["lock_timeout"] = "0", "0"
	config.RuntimeParams["wal_sender_timeout"] = fmt.Sprint(silenceLimit.Milliseconds())
	return pgconn.ConnectConfig(ctx, config)
}

// subscribe starts at a new slot. That is made only once every transaction that
// it will not decode has ended, so the invalidation covers those.
func (r *runner) subscribe(ctx context.Context, s *stream) error {
	slot := "cacheplugin_" + strings.ToLower(rand.Text())
	_, err := pglogrepl.CreateReplicationSlot(ctx, s.conn, slot, "test_decoding", pglogrepl.CreateReplicationSlotOptions{
		Temporary: true, Mode: pglogrepl.LogicalReplication, SnapshotAction: "NOEXPORT_SNAPSHOT",
	})
	if err != nil {
		return err
	}
	err = pglogrepl.StartReplication(ctx, s.conn, slot, 0, pglogrepl.StartReplicationOptions{
		Mode: pglogrepl.LogicalReplication, PluginArgs: []string{`"include-xids" 'on'`, `"skip-empty-xacts" 'on'`},
	})
	if err != nil {
		return err
	}
	if s.identities, err = loadIdentities(ctx, r.db); err != nil {
		return err
	}
	var missed engine.Pending
	missed.Changes.AddEverything()
	return r.engine.AnnounceOutside(ctx, &missed)
}

// run follows s, if it is not nil, and then whichever stream can be opened.
func (r *runner) run(ctx context.Context, s *stream) {
	var reported string
	for err := error(nil); ; s, err = r.open(ctx) {
		if s != nil {
			reported = ""
			r.engine.Logger().Info("cacheplugin: the change feed is running")
			err = r.follow(ctx, s)
			s.close()
		}
		if err != nil && ctx.Err() == nil && err.Error() != reported {
			reported = err.Error()
			r.engine.Logger().Warn("cacheplugin: the change feed has stopped, and will try again", "error", err)
		}
		if wait.Sleep(ctx, retryEvery) != nil {
			return
		}
	}
}

func (r *runner) follow(ctx context.Context, s *stream) error {
	group, ctx := errgroup.WithContext(ctx)
	commits := make(chan *commit, maxBatch)
	group.Go(func() error { return s.read(ctx, commits) })
	group.Go(func() error { return r.announce(ctx, s.identities, commits) })
	group.Go(func() error {
		for wait.Sleep(ctx, retryEvery) == nil {
			if _, err := r.checkSettings(ctx); err != nil {
				return err
			}
		}
		return ctx.Err()
	})
	return group.Wait()
}

// advise adds to the server's refusals what to change.
func advise(err error) error {
	refusal, ok := errors.AsType[*pgconn.PgError](err)
	switch {
	case !ok:
		return err
	case refusal.Code == "42501": // insufficient_privilege
		return fmt.Errorf("%w; run ALTER ROLE ... REPLICATION, or set Config.DSN to a role that has it", err)
	case refusal.Code == "53400" || refusal.Code == "53300": // no free slot, or no free sender
		return fmt.Errorf("%w; raise max_replication_slots and max_wal_senders", err)
	case refusal.Code == "58P01": // undefined_file
		return fmt.Errorf("%w; install the test_decoding plugin on the server: it is in PostgreSQL's contrib package, such as postgresql-contrib", err)
	case refusal.Code == "08P01": // how PgBouncer refuses a startup parameter
		return fmt.Errorf("%w; set Config.DSN to PostgreSQL itself, not a pooler", err)
	}
	return err
}
