package benchmarks

import (
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/stdlib"
	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"
	"gorm.io/driver/postgres"
	"gorm.io/gorm"
	"gorm.io/gorm/callbacks"
	"gorm.io/gorm/logger"

	"github.com/cacheplugin/cacheplugin"
	"github.com/cacheplugin/cacheplugin/internal/testenv"
	"github.com/cacheplugin/cacheplugin/repository"
)

// A lab is a PostgreSQL with stock durability, and a Redis.
type lab struct {
	b        *testing.B
	postgres *testenv.Postgres
	redis    *testenv.Redis
	// Where the sides connect, which may be proxies.
	postgresAddr, redisAddr string
	databases               int
}

func newLab(b *testing.B) *lab {
	server := testenv.StartPostgres(b, "fsync=on", "full_page_writes=on", "wal_level=replica")
	args := []string{"--save", ""}
	if module := os.Getenv("CACHEPLUGIN_REDIS_MODULE"); module != "" {
		args = append(args, "--loadmodule", module)
	}
	cache := testenv.StartRedis(b, args...)
	return &lab{b: b, postgres: server, redis: cache, postgresAddr: server.Addr, redisAddr: cache.Addr}
}

// A side is two instances of one way to read and write, on a database of their own.
type side struct {
	name      string
	lab       *lab
	install   func(*instance)
	instances []*instance

	statements atomic.Int64
	committed  [rowCount + 1]atomic.Int64 // updates of each row that have returned
}

type instance struct {
	*side
	db     *gorm.DB
	client *redis.Client
	aside  bool
	cache  *cacheplugin.Plugin

	members *repository.Repository[Member, int64]
}

func (l *lab) plain() *side { return &side{name: "plain", lab: l, install: func(*instance) {}} }

func (l *lab) aside() *side {
	return &side{name: "aside", lab: l, install: func(in *instance) { in.aside = true }}
}

func (l *lab) ours(config cacheplugin.Config) *side {
	return &side{name: "ours", lab: l, install: func(in *instance) {
		config.Redis = in.client
		in.cache = cacheplugin.New(config)
		require.NoError(l.b, in.db.Use(in.cache))
		l.b.Cleanup(func() { require.NoError(l.b, in.cache.Close(context.Background())) })
		require.NoError(l.b, in.cache.Ready(l.b.Context()))
	}}
}

// memory keeps JSON in a map behind the query callback, and never invalidates.
func (l *lab) memory() *side {
	type stored struct {
		Dest         any
		RowsAffected int64
	}
	return &side{name: "memory", lab: l, install: func(in *instance) {
		var entries sync.Map
		require.NoError(l.b, in.db.Callback().Query().Replace("gorm:query", func(db *gorm.DB) {
			callbacks.BuildQuerySQL(db)
			key := fmt.Sprintf("%s-%v", db.Statement.SQL.String(), db.Statement.Vars)
			entry := stored{Dest: db.Statement.Dest}
			if text, ok := entries.Load(key); ok {
				_ = db.AddError(json.Unmarshal(text.([]byte), &entry))
				db.RowsAffected = entry.RowsAffected
				return
			}
			callbacks.Query(db)
			entry.RowsAffected = db.RowsAffected
			text, err := json.Marshal(entry)
			if db.AddError(err) == nil {
				entries.Store(key, text)
			}
		}))
	}}
}

// open makes the side's database and instances, unless it has them.
func (s *side) open(b *testing.B) {
	if s.instances != nil {
		return
	}
	l := s.lab
	config, err := pgx.ParseConfig(testenv.Redirect(b, l.postgres.DSN, l.postgresAddr))
	require.NoError(b, err)
	l.databases++
	config.Database, config.Tracer = fmt.Sprint("side", l.databases), (*statementCounter)(&s.statements)
	l.postgres.Exec(b, "CREATE DATABASE "+config.Database)
	// A session that has ended has reported its writes, so the watcher finds none later.
	seeding := stdlib.OpenDB(*config)
	require.NoError(b, errors.Join(fill(openGORM(b, seeding)), seeding.Close()))
	for range 2 {
		pool := stdlib.OpenDB(*config)
		pool.SetMaxIdleConns(64)
		in := &instance{side: s, client: redis.NewClient(&redis.Options{Addr: l.redisAddr})}
		l.b.Cleanup(func() { require.NoError(l.b, errors.Join(pool.Close(), in.client.Close())) })
		in.db = openGORM(b, pool)
		s.install(in)
		in.members, err = repository.New[Member, int64](in.db)
		require.NoError(b, err)
		s.instances = append(s.instances, in)
	}
}

func openGORM(b *testing.B, pool *sql.DB) *gorm.DB {
	db, err := gorm.Open(postgres.New(postgres.Config{Conn: pool}), &gorm.Config{Logger: logger.Discard})
	require.NoError(b, err)
	return db
}

// statementCounter counts reads and writes of rows, for less than testenv's costs.
type statementCounter atomic.Int64

func (c *statementCounter) TraceQueryStart(ctx context.Context, _ *pgx.Conn, data pgx.TraceQueryStartData) context.Context {
	if data.SQL[0] >= 'A' && data.SQL[0] <= 'Z' { // begin and commit are in lower case, housekeeping is a comment
		(*atomic.Int64)(c).Add(1)
	}
	return ctx
}

func (*statementCounter) TraceQueryEnd(context.Context, *pgx.Conn, pgx.TraceQueryEndData) {}

// read is hand-written cache-aside on that side, and just load on the others.
func read[T any](in *instance, kind string, id int64, load func(*T) error) (value T, err error) {
	if !in.aside {
		return value, load(&value)
	}
	ctx, key := context.Background(), kind+strconv.FormatInt(id, 10)
	text, err := in.client.Get(ctx, key).Bytes()
	if err == nil {
		return value, json.Unmarshal(text, &value)
	}
	if err = load(&value); err != nil {
		return value, err
	}
	if text, err = json.Marshal(value); err != nil {
		return value, err
	}
	return value, in.client.Set(ctx, key, text, 5*time.Minute).Err()
}

func (c *caller) point(id int64) error {
	floor := c.committed[id].Load()
	row, err := read(c.instance, "member:", id, func(m *Member) error { return c.db.First(m, id).Error })
	if row.Version < floor {
		c.stale++
	}
	return err
}

func (c *caller) list(tenant int64) error {
	var floors [rowCount / tenantCount]int64
	for i := range floors {
		floors[i] = c.committed[tenant+int64(i)*tenantCount].Load()
	}
	rows, err := read(c.instance, "tenant:", tenant, func(m *[]Member) error { return c.db.Where("tenant_id = ?", tenant).Find(m).Error })
	for i := range rows {
		if rows[i].Version < floors[(rows[i].ID-1)/tenantCount] {
			c.stale++
			break
		}
	}
	return err
}

func (c *caller) update(id int64) error {
	if err := c.db.Model(&Member{ID: id}).Update("version", gorm.Expr("version + 1")).Error; err != nil {
		return err
	}
	if c.aside {
		drop := func() {
			c.client.Del(context.Background(), "member:"+strconv.FormatInt(id, 10), "tenant:"+strconv.FormatInt(tenantOf(id), 10))
		}
		drop()
		time.AfterFunc(500*time.Millisecond, drop)
	}
	c.committed[id].Add(1)
	return nil
}
