package otelcache_test

import (
	"fmt"
	"log"

	"gorm.io/plugin/opentelemetry/tracing"

	"github.com/cacheplugin/cacheplugin"
	"github.com/cacheplugin/cacheplugin/internal/testenv"
	"github.com/cacheplugin/cacheplugin/otelcache"
)

func ExampleNew() {
	db, rdb, stop := testenv.Shop()
	defer stop()
	if err := db.Use(cacheplugin.New(cacheplugin.Config{Redis: rdb})); err != nil {
		log.Fatal(err)
	}

	if err := db.Use(otelcache.New(otelcache.Config{})); err != nil {
		log.Fatal(err)
	}
	if err := db.Use(tracing.NewPlugin()); err != nil { // starts a span for each statement
		log.Fatal(err)
	}

	var user User
	fmt.Println(db.First(&user, 1).Error, user.Name)
	// Output: <nil> ann
}
