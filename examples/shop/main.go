// Shop is a small HTTP service on the repository, with products, categories and
// orders. It starts a PostgreSQL and a Redis of its own, and listens on loopback.
//
//	go run ./examples/shop          serves until it is interrupted
//	go run ./examples/shop -storm   is `make storm`
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"net/http/httptest"
	"os"
	"os/signal"
	"time"

	"github.com/redis/go-redis/v9"
	"gorm.io/driver/postgres"
	"gorm.io/gorm"
	"gorm.io/gorm/logger"

	"github.com/cacheplugin/cacheplugin"
	"github.com/cacheplugin/cacheplugin/internal/testenv"
)

// poolSize is the connections of one instance.
const poolSize = 40

func main() {
	storm := flag.Bool("storm", false, "drive three storms at two instances, with and without the plugin")
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	err := run(ctx, *storm)
	stop()
	if err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, storm bool) error {
	servers, err := testenv.Start(ctx)
	if err != nil {
		return err
	}
	defer servers.Close()
	at := site{redisAddr: servers.RedisAddr}
	if at.dsn, err = servers.NewDatabase(ctx); err != nil {
		return err
	}
	if err := at.stock(); err != nil {
		return err
	}
	if storm {
		return at.storms(ctx)
	}
	in, err := at.start(ctx, true)
	if err != nil {
		return err
	}
	defer in.close()
	fmt.Printf("Try %s/bestsellers, /categories, /products/1 or /products?ids=3,1,2\n", in.server.URL)
	<-ctx.Done()
	return nil
}

// A site is the servers that instances share.
type site struct{ dsn, redisAddr string }

// An instance has its own pool, Redis client, cache and listener, as a process would.
type instance struct {
	db      *gorm.DB
	redis   *redis.Client
	cache   *cacheplugin.Plugin
	counter *testenv.Counter // of the statements that reach PostgreSQL
	server  *httptest.Server
}

func (at site) connect() (*instance, error) {
	pool, counter, err := testenv.Connect(at.dsn)
	if err != nil {
		return nil, err
	}
	pool.SetMaxOpenConns(poolSize)
	pool.SetMaxIdleConns(poolSize)
	db, err := gorm.Open(postgres.New(postgres.Config{Conn: pool}), &gorm.Config{Logger: logger.Discard})
	if err != nil {
		return nil, err
	}
	return &instance{db: db, counter: counter, redis: redis.NewClient(&redis.Options{Addr: at.redisAddr})}, nil
}

func (at site) stock() error {
	in, err := at.connect()
	if err != nil {
		return err
	}
	defer in.close()
	return stock(in.db)
}

func (at site) start(ctx context.Context, cached bool) (*instance, error) {
	in, err := at.connect()
	if err != nil {
		return nil, err
	}
	// A storm shares this machine's cores with Redis, which may then be slow to answer.
	config := cacheplugin.Config{Redis: in.redis, RedisTimeout: time.Second, Disabled: !cached}
	defend(&config)
	in.cache = cacheplugin.New(config)
	if err = in.db.Use(in.cache); err == nil {
		err = in.cache.Ready(ctx)
	}
	var s *shop
	if err == nil {
		s, err = newShop(in.db)
	}
	if err != nil {
		in.close()
		return nil, err
	}
	in.server = httptest.NewServer(s.routes())
	return in, nil
}

func (in *instance) close() {
	var errs []error
	if in.server != nil {
		in.server.Close()
	}
	if in.cache != nil {
		errs = append(errs, in.cache.Close(context.Background()))
	}
	if pool, err := in.db.DB(); err == nil {
		errs = append(errs, pool.Close())
	}
	if err := errors.Join(append(errs, in.redis.Close())...); err != nil {
		log.Print(err)
	}
}
