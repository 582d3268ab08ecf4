package cacheplugin_test

import (
	"context"
	"fmt"
	"log"
	"testing"
	"time"

	"gorm.io/driver/postgres"
	"gorm.io/gorm"
	"gorm.io/gorm/utils/tests"
	"gorm.io/plugin/dbresolver"

	"github.com/cacheplugin/cacheplugin"
	"github.com/cacheplugin/cacheplugin/bloomsync"
	"github.com/cacheplugin/cacheplugin/internal/testenv"
	"github.com/cacheplugin/cacheplugin/repository"
)

func Example() {
	db, rdb, stop := testenv.Shop()
	defer stop()

	cache := cacheplugin.New(cacheplugin.Config{
		Redis: rdb,
		Tables: []cacheplugin.Table{
			{Model: &Product{}, TTL: time.Minute, Bloom: &bloomsync.Config{}},
			{Model: "audit_logs", Skip: true},
		},
	})
	if err := db.Use(cache); err != nil {
		log.Fatal(err)
	}
	defer cache.Close(ctx)

	var product Product
	fmt.Println(cache.Ready(ctx), db.First(&product, 1).Error)
	fmt.Println(product)
	// Output:
	// <nil> <nil>
	// {1 1 100}
}

func ExampleSkip() {
	db, stop := cachedShop()
	defer stop()

	var product Product
	db.Clauses(cacheplugin.Skip()).First(&product, 1)
	db.Clauses(cacheplugin.TTL(10*time.Second)).First(&product, 1)
	db.WithContext(cacheplugin.WithoutCache(ctx)).First(&product, 1)

	fmt.Println(product, cacheplugin.From(db).Stats().Bypasses)
	// Output: {1 1 100} map[skipped:2]
}

func Example_repository() {
	db, stop := cachedShop()
	defer stop()

	users, err := repository.New[User, int64](db)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(users.Get(ctx, 1))
	fmt.Println(users.GetMany(ctx, []int64{3, 404, 2}))
	// Output:
	// {1 ann} <nil>
	// [{3 cat} {2 bob}] <nil>
}

type tenantKey struct{}

func ExampleConfig_scope() {
	db, rdb, stop := testenv.Shop()
	defer stop()
	db.Exec("ALTER TABLE products ENABLE ROW LEVEL SECURITY")

	config := cacheplugin.Config{
		Redis: rdb,
		Scope: func(ctx context.Context) string {
			tenant, _ := ctx.Value(tenantKey{}).(string)
			return tenant
		},
	}
	if err := db.Use(cacheplugin.New(config)); err != nil {
		log.Fatal(err)
	}

	for _, tenant := range []string{"", "acme"} {
		x, _ := cacheplugin.Explain(db.WithContext(context.WithValue(ctx, tenantKey{}, tenant)), func(tx *gorm.DB) *gorm.DB {
			return tx.First(&Product{}, 1)
		})
		fmt.Printf("%t %q\n", x.Cached, x.Reason)
	}
	// Output:
	// false "needs scope"
	// true ""
}

func ExampleFunction() {
	db, rdb, stop := testenv.Shop()
	defer stop()
	db.Exec("CREATE FUNCTION slugify(text) RETURNS text LANGUAGE sql RETURN lower($1)")

	config := cacheplugin.Config{
		Redis: rdb,
		Functions: map[string]cacheplugin.Function{
			"slugify":       {Pure: true},
			"stock_of":      {Reads: []string{"stock"}},
			"archive_order": {Writes: []string{"orders", "archived_orders"}},
		},
	}
	if err := db.Use(cacheplugin.New(config)); err != nil {
		log.Fatal(err)
	}

	x, _ := cacheplugin.Explain(db, func(tx *gorm.DB) *gorm.DB { return tx.Find(&[]User{}, "slugify(name) = ?", "ann") })
	fmt.Println(x.Cached)
	// Output: true
}

func Example_replicas() {
	db, rdb, stop := testenv.Shop()
	defer stop()
	pool, _ := db.DB()
	replicas := []gorm.Dialector{postgres.New(postgres.Config{Conn: pool})} // the primary stands in for one

	err := db.Use(cacheplugin.New(cacheplugin.Config{Redis: rdb}))
	if err == nil {
		err = db.Use(dbresolver.Register(dbresolver.Config{Replicas: replicas}))
	}
	fmt.Println(err, db.First(&Product{}, 1).Error)
	// Output: <nil> <nil>
}

// A program's own tests can run with any dialect, and with no Redis.
func ExampleConfig_disabled() {
	db, _ := gorm.Open(tests.DummyDialector{})

	err := db.Use(cacheplugin.New(cacheplugin.Config{Disabled: true}))
	fmt.Println(err, cacheplugin.From(db).Stats().Reason)
	// Output: <nil> it is disabled
}

func TestMain(m *testing.M) { testenv.Main(m) }

type Product struct {
	ID         int64
	CategoryID int64
	Cents      int64
}

type User struct {
	ID   int64
	Name string
}

var ctx = context.Background()

// cachedShop returns a database whose cache is serving, with patience for a busy machine.
func cachedShop() (_ *gorm.DB, stop func()) {
	db, rdb, stop := testenv.Shop()
	if err := db.Use(cacheplugin.New(cacheplugin.Config{Redis: rdb, RedisTimeout: 5 * time.Second, WatchEvery: -1})); err != nil {
		log.Fatal(err)
	}
	if err := cacheplugin.From(db).Ready(ctx); err != nil {
		log.Fatal(err)
	}
	return db, stop
}
