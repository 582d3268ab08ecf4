package cacheplugin_test

import (
	"context"
	"fmt"
	"log"
	"time"

	"github.com/redis/go-redis/v9"
	"gorm.io/gorm"

	"github.com/cacheplugin/cacheplugin"
	"github.com/cacheplugin/cacheplugin/bloomsync"
)

type Product struct {
	ID         int64
	CategoryID int64
	Cents      int64
}

// These stand for a program's own.
var (
	shopDB    *gorm.DB
	shopRedis *redis.Client
)

func ExampleKeyRange() {
	db, rdb := shopDB, shopRedis

	err := db.Use(cacheplugin.New(cacheplugin.Config{
		Redis: rdb,
		Tables: []cacheplugin.Table{
			{Model: &Product{}, ValidKey: cacheplugin.KeyRange(1, 1<<40), Bloom: &bloomsync.Config{}},
		},
	}))
	if err != nil {
		log.Fatal(err)
	}
}

func ExampleRegister() {
	db, ctx := shopDB, context.Background()

	cheapest, err := cacheplugin.Register(db, "cheapest", func(db *gorm.DB, category int64) ([]Product, error) {
		var found []Product
		err := db.Where("category_id = ?", category).Order("cents").Limit(10).Find(&found).Error
		return found, err
	})
	if err != nil {
		log.Fatal(err)
	}
	if err := cheapest.KeepWarm(ctx, 1, time.Minute); err != nil {
		log.Fatal(err)
	}
	products, fellBack, err := cheapest.GetOr(ctx, 2, []Product{})
	fmt.Println(products, fellBack, err)
}

func ExamplePlugin_Warm() {
	db, ctx := shopDB, context.Background()

	err := cacheplugin.From(db).Warm(ctx, &Product{}, cacheplugin.WarmOptions{
		Progress: func(done, total int) { log.Printf("warmed %d of %d", done, total) },
	})
	if err != nil {
		log.Fatal(err)
	}
}

func ExampleExpireAt() {
	db := shopDB

	midnight := time.Now().UTC().Truncate(24 * time.Hour).Add(24 * time.Hour)
	var product Product
	err := db.Clauses(cacheplugin.ExpireAt(midnight, 2*time.Second)).First(&product, 1).Error
	fmt.Println(product, err)
}
