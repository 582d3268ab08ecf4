// Quickstart runs two instances of an application on one PostgreSQL and one Redis,
// and shows what each step costs. `make demo` runs it, and starts the servers.
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"os/signal"
	"time"

	"github.com/redis/go-redis/v9"
	"golang.org/x/sync/errgroup"
	"gorm.io/driver/postgres"
	"gorm.io/gorm"
	"gorm.io/gorm/logger"

	"github.com/cacheplugin/cacheplugin"
	"github.com/cacheplugin/cacheplugin/bloomsync"
	"github.com/cacheplugin/cacheplugin/internal/testenv"
)

type User struct {
	ID   int64
	Name string
}

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	err := run(ctx)
	stop()
	if err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context) error {
	servers, err := testenv.Start(ctx)
	if err != nil {
		return err
	}
	defer servers.Close()
	dsn, err := servers.NewDatabase(ctx)
	if err != nil {
		return err
	}
	var a, b instance
	for _, in := range []*instance{&a, &b} {
		defer in.close()
		if err := in.open(ctx, dsn, servers.RedisAddr); err != nil {
			return err
		}
	}

	fmt.Printf("%-44s %10s %11s  %s\n", "Two instances, A and B", "time", "statements", "result")
	for _, step := range []struct {
		name string
		run  func() (string, error)
	}{
		{"A reads user 1: a miss", func() (string, error) { return a.name(1) }},
		{"A reads it again: a hit in memory", func() (string, error) { return a.name(1) }},
		{"B reads it: a hit in Redis", func() (string, error) { return b.name(1) }},
		{"A renames user 1", func() (string, error) { return "committed", a.db.Model(&User{ID: 1}).Update("name", "Anna").Error }},
		{"B reads it at once", func() (string, error) { return b.name(1) }},
		{"B reads an absent id: the Bloom filter", func() (string, error) { return b.name(404) }},
		{"1,000 callers on A and B miss user 2", func() (string, error) { return stampede(2, &a, &b) }},
	} {
		a.counter.Reset()
		b.counter.Reset()
		start := time.Now()
		result, err := step.run()
		took := time.Since(start).Round(time.Microsecond)
		if err != nil {
			return fmt.Errorf("%s: %w", step.name, err)
		}
		fmt.Printf("%-44s %10v %11d  %s\n", step.name, took, a.counter.Count()+b.counter.Count(), result)
	}
	return nil
}

// An instance has its own pool, Redis client and cache, as a process would.
type instance struct {
	db      *gorm.DB
	redis   *redis.Client
	cache   *cacheplugin.Plugin
	counter *testenv.Counter // of the statements that reach PostgreSQL
}

func (in *instance) open(ctx context.Context, dsn, redisAddr string) error {
	pool, counter, err := testenv.Connect(dsn)
	if err != nil {
		return err
	}
	db, err := gorm.Open(postgres.New(postgres.Config{Conn: pool}), &gorm.Config{Logger: logger.Discard})
	if err != nil {
		return err
	}
	if !db.Migrator().HasTable(&User{}) {
		if err := errors.Join(db.AutoMigrate(&User{}), db.Create([]User{{Name: "Ann"}, {Name: "Bob"}}).Error); err != nil {
			return err
		}
	}

	in.counter, in.redis = counter, redis.NewClient(&redis.Options{Addr: redisAddr})
	in.cache = cacheplugin.New(cacheplugin.Config{
		Redis:        in.redis, // the rest is optional
		Tables:       []cacheplugin.Table{{Model: &User{}, Bloom: &bloomsync.Config{}}},
		RedisTimeout: time.Second, // the callers and both servers share this machine's cores
	})
	if err := db.Use(in.cache); err != nil {
		return err
	}
	in.db = db.WithContext(ctx)
	return in.cache.Ready(ctx)
}

func (in *instance) close() {
	if in.cache != nil {
		_ = errors.Join(in.cache.Close(context.Background()), in.redis.Close()) // the program is ending
	}
}

// name is plain GORM: nothing in it knows of the cache.
func (in *instance) name(id int64) (string, error) {
	var user User
	err := in.db.First(&user, id).Error
	if errors.Is(err, gorm.ErrRecordNotFound) {
		return err.Error(), nil
	}
	return user.Name, err
}

func stampede(id int64, instances ...*instance) (string, error) {
	names, start := make([]string, 1000), make(chan struct{})
	var callers errgroup.Group
	for i := range names {
		callers.Go(func() (err error) {
			<-start
			names[i], err = instances[i%len(instances)].name(id)
			return err
		})
	}
	close(start)
	err := callers.Wait()
	tally := map[string]int{}
	for _, name := range names {
		tally[name]++
	}
	return fmt.Sprintf("%s, %d times", names[0], tally[names[0]]), err
}
