package cacheplugin_test

import (
	"fmt"
	"log"
	"time"

	"gorm.io/gorm"

	"github.com/cacheplugin/cacheplugin"
	"github.com/cacheplugin/cacheplugin/bloomsync"
	"github.com/cacheplugin/cacheplugin/internal/testenv"
)

func ExampleKeyRange() {
	db, rdb, stop := testenv.Shop()
	defer stop()

	err := db.Use(cacheplugin.New(cacheplugin.Config{
		Redis: rdb,
		Tables: []cacheplugin.Table{
			{Model: &Product{}, ValidKey: cacheplugin.KeyRange(1, 1<<40), Bloom: &bloomsync.Config{}},
		},
	}))
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(db.First(&Product{}, -1).Error, cacheplugin.From(db).Stats().Rejections)
	// Output: record not found 1
}

func ExampleRegister() {
	db, stop := cachedShop()
	defer stop()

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
	// Output: [{3 2 200} {2 2 250}] false <nil>
}

func ExamplePlugin_Warm() {
	db, stop := cachedShop()
	defer stop()

	err := cacheplugin.From(db).Warm(ctx, &Product{}, cacheplugin.WarmOptions{
		Progress: func(done, total int) { fmt.Printf("warmed %d of %d\n", done, total) },
	})
	if err != nil {
		log.Fatal(err)
	}
	// Output: warmed 3 of 3
}

func ExampleExpireAt() {
	db, stop := cachedShop()
	defer stop()

	midnight := time.Now().UTC().Truncate(24 * time.Hour).Add(24 * time.Hour)
	var product Product
	err := db.Clauses(cacheplugin.ExpireAt(midnight, 2*time.Second)).First(&product, 1).Error
	fmt.Println(product, err)
	// Output: {1 1 100} <nil>
}
