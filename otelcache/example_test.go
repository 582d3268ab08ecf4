package otelcache_test

import (
	"log"

	"gorm.io/gorm"
	"gorm.io/plugin/opentelemetry/tracing"

	"github.com/cacheplugin/cacheplugin/otelcache"
)

func ExampleNew() {
	var db *gorm.DB // has the cache

	if err := db.Use(otelcache.New(otelcache.Config{})); err != nil {
		log.Fatal(err)
	}
	if err := db.Use(tracing.NewPlugin()); err != nil { // starts a span for each statement
		log.Fatal(err)
	}
}
