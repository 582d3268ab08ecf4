package cacheplugin_test

import (
	"context"
	"fmt"
	"log"
	"time"

	"github.com/redis/go-redis/v9"
	"gorm.io/gorm"
	"gorm.io/gorm/utils/tests"
	"gorm.io/plugin/dbresolver"

	"github.com/cacheplugin/cacheplugin"
	"github.com/cacheplugin/cacheplugin/bloomsync"
	"github.com/cacheplugin/cacheplugin/repository"
)

func Example() {
	db, ctx := shopDB, context.Background()

	cache := cacheplugin.New(cacheplugin.Config{
		Redis: redis.NewClient(&redis.Options{Addr: "localhost:6379"}),
		Tables: []cacheplugin.Table{
			{Model: &Product{}, TTL: time.Minute, Bloom: &bloomsync.Config{}},
			{Model: "audit_logs", Skip: true},
		},
	})
	if err := db.Use(cache); err != nil {
		log.Fatal(err)
	}
	defer cache.Close(ctx)
}

func ExampleSkip() {
	db, ctx := shopDB, context.Background()

	var product Product
	db.Clauses(cacheplugin.Skip()).First(&product, 1)
	db.Clauses(cacheplugin.TTL(10*time.Second)).First(&product, 1)
	db.WithContext(cacheplugin.WithoutCache(ctx)).First(&product, 1)
}

func Example_repository() {
	type User struct{ ID int64 }
	db, ctx := shopDB, context.Background()

	users, err := repository.New[User, int64](db)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(users.Get(ctx, 1))
	fmt.Println(users.GetMany(ctx, []int64{3, 404, 2}))
}

type tenantKey struct{}

func ExampleConfig_scope() {
	config := cacheplugin.Config{
		Redis: shopRedis,
		Scope: func(ctx context.Context) string {
			tenant, _ := ctx.Value(tenantKey{}).(string)
			return tenant
		},
	}
	log.Print(shopDB.Use(cacheplugin.New(config)))
}

func ExampleFunction() {
	config := cacheplugin.Config{
		Redis: shopRedis,
		Functions: map[string]cacheplugin.Function{
			"slugify":       {Pure: true},
			"stock_of":      {Reads: []string{"stock"}},
			"archive_order": {Writes: []string{"orders", "archived_orders"}},
		},
	}
	log.Print(shopDB.Use(cacheplugin.New(config)))
}

func Example_replicas() {
	db, rdb := shopDB, shopRedis
	var replicas []gorm.Dialector

	err := db.Use(cacheplugin.New(cacheplugin.Config{Redis: rdb}))
	if err == nil {
		err = db.Use(dbresolver.Register(dbresolver.Config{Replicas: replicas}))
	}
	log.Print(err)
}

// A program's own tests can run with any dialect, and with no Redis.
func ExampleConfig_disabled() {
	db, _ := gorm.Open(tests.DummyDialector{})

	err := db.Use(cacheplugin.New(cacheplugin.Config{Disabled: true}))
	fmt.Println(err, cacheplugin.From(db).Stats().Reason)
	// Output: <nil> it is disabled
}
