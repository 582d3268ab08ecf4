package cacheplugin_test

import (
	"context"
	"fmt"
	"log"

	"gorm.io/gorm"

	"github.com/cacheplugin/cacheplugin"
)

func ExamplePlugin_Stats() {
	db := shopDB

	stats := cacheplugin.From(db).Stats()
	if !stats.Serving {
		fmt.Println("reads go to the database:", stats.Reason)
	}
	products := stats.Tables["products"]
	fmt.Println(products.Hits(), products.Misses, products.Bypasses)
}

func ExampleExplain_cacheable() {
	db := shopDB

	x, err := cacheplugin.Explain(db, func(tx *gorm.DB) *gorm.DB {
		return tx.Where("category_id = ?", 7).Find(&[]Product{})
	})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(x.Cached, x.Tags, x.Reason, x.Detail)
}

func ExampleConfig_shadow() {
	db, rdb := shopDB, shopRedis

	if err := db.Use(cacheplugin.New(cacheplugin.Config{Redis: rdb, Shadow: true})); err != nil {
		log.Fatal(err)
	}
}

func ExamplePlugin_Invalidate() {
	db, ctx := shopDB, context.Background()

	if err := cacheplugin.From(db).Invalidate(ctx, &Product{}, "categories"); err != nil {
		log.Fatal(err)
	}
}
