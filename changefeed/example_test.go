package changefeed_test

import (
	"context"
	"log"

	"gorm.io/gorm"

	"github.com/cacheplugin/cacheplugin/changefeed"
)

var (
	ctx = context.Background()
	db  *gorm.DB // has the cache
)

func ExampleStart() {
	feed, err := changefeed.Start(ctx, db, changefeed.Config{})
	if err != nil {
		log.Fatal(err) // says which setting or privilege is missing
	}
	defer feed.Close(ctx)
}
