package changefeed_test

import (
	"context"
	"fmt"
	"log"
	"testing"

	"github.com/cacheplugin/cacheplugin"
	"github.com/cacheplugin/cacheplugin/changefeed"
	"github.com/cacheplugin/cacheplugin/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func ExampleStart() {
	ctx := context.Background()
	db, rdb, stop := testenv.Shop()
	defer stop()
	if err := db.Use(cacheplugin.New(cacheplugin.Config{Redis: rdb})); err != nil {
		log.Fatal(err)
	}

	feed, err := changefeed.Start(ctx, db, changefeed.Config{})
	if err != nil {
		log.Fatal(err) // says which setting or privilege is missing
	}
	defer feed.Close(ctx)

	var temporary bool
	db.Raw("SELECT temporary FROM pg_replication_slots WHERE database = current_database()").Scan(&temporary)
	fmt.Println("its slot ends with it:", temporary)
	// Output: its slot ends with it: true
}
