package cacheplugin_test

import (
	"fmt"
	"log"

	"gorm.io/gorm"

	"github.com/cacheplugin/cacheplugin"
	"github.com/cacheplugin/cacheplugin/internal/testenv"
)

func ExamplePlugin_Stats() {
	db, stop := cachedShop()
	defer stop()
	for range 3 {
		db.First(&Product{}, 1)
	}
	db.Clauses(cacheplugin.Skip()).First(&Product{}, 1)

	stats := cacheplugin.From(db).Stats()
	if !stats.Serving {
		fmt.Println("reads go to the database:", stats.Reason)
	}
	products := stats.Tables["products"]
	fmt.Println(products.Hits(), products.Misses, products.Bypasses)
	// Output: 2 1 map[skipped:1]
}

func ExampleExplain() {
	db, stop := cachedShop()
	defer stop()

	x, err := cacheplugin.Explain(db, func(tx *gorm.DB) *gorm.DB {
		return tx.Where("category_id = ?", 7).Find(&[]Product{})
	})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(x.Cached, x.Tags, x.Reason, x.Detail)
	// Output: true [products.category_id=$1]
}

func ExampleConfig_shadow() {
	db, rdb, stop := testenv.Shop()
	defer stop()

	if err := db.Use(cacheplugin.New(cacheplugin.Config{Redis: rdb, Shadow: true})); err != nil {
		log.Fatal(err)
	}
	for cacheplugin.From(db).Stats().Verified == 0 {
		db.First(&Product{}, 1)
	}
	fmt.Println(cacheplugin.From(db).Stats().Differences)
	// Output: 0
}

func ExamplePlugin_Invalidate() {
	db, stop := cachedShop()
	defer stop()
	var product Product
	db.First(&product, 1)
	outside, _ := db.DB()
	if _, err := outside.Exec("UPDATE products SET cents = 99"); err != nil {
		log.Fatal(err)
	}

	if err := cacheplugin.From(db).Invalidate(ctx, &Product{}, "categories"); err != nil {
		log.Fatal(err)
	}
	db.First(&product, 1)
	fmt.Println(product.Cents)
	// Output: 99
}
