package main

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"net/url"
	"os"
	"regexp"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/stdlib"
	"github.com/redis/go-redis/v9"

	"github.com/cacheplugin/cacheplugin/internal/postgres"
	"github.com/cacheplugin/cacheplugin/internal/postgres/plan"
)

// servers are the connections of one command. No error from here repeats a DSN,
// because a malformed one hides its password from any attempt to mask it.
type servers struct {
	options
	db     *sql.DB
	epoch  *postgres.Epoch
	client redis.UniversalClient // nil if no Redis was given
}

func newServers(o options) (_ *servers, err error) {
	s := &servers{options: o}
	dsn := strings.TrimSpace(o.postgres)
	config, err := pgx.ParseConfig(dsn)
	if unreadable, ok := errors.AsType[*os.PathError](err); ok {
		return nil, misuse("--postgres: %w", unreadable)
	} else if err != nil || spillsPassword(dsn) || swallowedPassword.MatchString(config.Host+config.User+config.Database) {
		return nil, misuse("--postgres is neither a valid postgres:// URL nor a list of keyword=value%s", escapeAdvice)
	}
	// This mode prepares nothing by name, and so works through any pooler.
	config.DefaultQueryExecMode = pgx.QueryExecModeExec
	if address := strings.TrimSpace(o.redis); address != "" && o.command != "off" && o.command != "on" {
		if s.client, err = newRedis(address); err != nil {
			return nil, misuse("--redis is neither host:port nor a valid redis://, rediss:// or unix:// URL%s", escapeAdvice)
		}
	}
	s.db = stdlib.OpenDB(*config)
	s.epoch = postgres.NewEpoch(s.db, o.schema)
	return s, nil
}

const escapeAdvice = " (in a URL, write @ / ? # % in a password as %40 %2F %3F %23 %25)"

// swallowedPassword matches a field that ran on past a separator of another DSN format.
var swallowedPassword = regexp.MustCompile(`(?i)password=|pwd=`)

// spillsPassword reports a URL whose password has an unescaped / ? or #. Parts of
// it would be taken for the port, the database or an option, and be printed as such.
func spillsPassword(address string) bool {
	_, rest, isURL := strings.Cut(address, "://")
	end := strings.IndexAny(rest, "/?#")
	if !isURL || end <= 0 {
		return false
	}
	beyond := rest[end:]
	if options := strings.IndexByte(beyond, '='); options >= 0 && strings.Contains(beyond[:options], "?") {
		beyond = beyond[:options] // an option's value may have an @
	}
	return strings.Contains(beyond, "@")
}

func newRedis(address string) (redis.UniversalClient, error) {
	if strings.HasPrefix(address, "/") {
		address = "unix://" + address
	} else if !strings.Contains(address, "://") {
		address = "redis://" + address
	}
	parsed, err := url.Parse(address)
	if err != nil || spillsPassword(address) || swallowedPassword.MatchString(parsed.Host+parsed.Path) {
		return nil, errors.New("malformed")
	}
	password := os.Getenv("REDISCLI_AUTH")
	switch query := parsed.Query(); {
	case query.Has("master_name"):
		o, err := redis.ParseFailoverURL(address)
		if err != nil {
			return nil, err
		}
		o.Password, o.ContextTimeoutEnabled = cmp.Or(o.Password, password), true
		return redis.NewFailoverClient(o), nil
	case query.Has("addr"):
		o, err := redis.ParseClusterURL(address)
		if err != nil {
			return nil, err
		}
		o.Password, o.ContextTimeoutEnabled = cmp.Or(o.Password, password), true
		return redis.NewClusterClient(o), nil
	}
	o, err := redis.ParseURL(address)
	if err != nil {
		return nil, err
	}
	o.Password, o.ContextTimeoutEnabled = cmp.Or(o.Password, password), true
	return redis.NewClient(o), nil
}

// reachRedis turns a client of one node of a Cluster into a client of them all.
func (s *servers) reachRedis(ctx context.Context) error {
	if err := s.client.Ping(ctx).Err(); err != nil {
		return fmt.Errorf("cannot reach Redis: %w", err)
	}
	if node, ok := s.client.(*redis.Client); ok && node.ClusterInfo(ctx).Err() == nil {
		o := node.Options()
		s.client = redis.NewClusterClient(&redis.ClusterOptions{
			Addrs: []string{o.Addr}, Username: o.Username, Password: o.Password, TLSConfig: o.TLSConfig, ContextTimeoutEnabled: true,
		})
		return node.Close()
	}
	return nil
}

// reachPostgres returns the identity of the database.
func (s *servers) reachPostgres(ctx context.Context) (string, error) {
	server, err := postgres.Identify(ctx, s.db)
	if refused, ok := errors.AsType[*pgconn.ConnectError](err); ok {
		err = refused.Unwrap()
	}
	switch {
	case err != nil:
		return "", fmt.Errorf("cannot reach PostgreSQL: %w", err)
	case server.Standby:
		return "", errors.New("this PostgreSQL is a standby; connect to the primary")
	}
	return server.Database, nil
}

// reachCache is reachPostgres for a command that must not install a cache by mistake.
func (s *servers) reachCache(ctx context.Context) (string, error) {
	database, err := s.reachPostgres(ctx)
	if err != nil {
		return "", err
	}
	exists, err := s.epoch.Exists(ctx)
	if err == nil && !exists {
		err = errors.New(s.notInstalled())
	}
	return database, err
}

func (s *servers) notInstalled() string {
	return fmt.Sprintf("schema %q of this database has no table %s: check --postgres and --schema", s.schema, postgres.EpochTable)
}

func (s *servers) catalog(ctx context.Context) (*plan.Catalog, error) {
	session, err := postgres.Sample(ctx, s.db)
	if err != nil {
		return nil, err
	}
	return plan.Load(ctx, s.db, plan.Options{SearchPath: session.Schemas(), Uncached: []string{postgres.EpochTable}})
}

func (s *servers) close() {
	_ = s.db.Close() // the process is about to end
	if s.client != nil {
		_ = s.client.Close()
	}
}
