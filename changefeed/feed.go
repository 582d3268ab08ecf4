// Package changefeed invalidates the cache within a moment of any commit, whoever
// made it, by following PostgreSQL's logical decoding:
//
//	feed, err := changefeed.Start(ctx, db, changefeed.Config{})
//
// Every process of a fleet may start one. An advisory lock lets one of them run,
// and the others stand by.
//
// The output plugin is test_decoding, which adds nothing to the database. pgoutput
// needs a publication, whose tables refuse updates once they lose their primary key.
//
// The slot is temporary, so no WAL is held when nobody runs. What was committed
// before a slot was made is therefore unknown, and each new slot begins by
// invalidating everything. A commit can be decoded before other sessions can see
// it, so its invalidation waits until they can:
//
//	writer                 feed              reader
//	COMMIT is flushed
//	waits for a standby    invalidates
//	                                         loads the old row
//	becomes visible                          would go on serving it
package changefeed

import (
	"context"
	"errors"
	"fmt"
	"time"

	"gorm.io/gorm"

	"github.com/cacheplugin/cacheplugin"
	"github.com/cacheplugin/cacheplugin/callbacks"
)

// Config sets up a [Feed]. The zero value works for a role that has REPLICATION.
type Config struct {
	// DSN connects to the cached database directly, not through a pooler. By default
	// the feed connects as the plugin does.
	DSN string
}

// A Feed follows the commits of one database, or stands by while another does.
type Feed struct {
	stop context.CancelFunc
	done chan struct{}
}

// retryEvery paces the attempts of a feed that stands by, or that has failed.
const retryEvery = time.Second

// Start returns once the feed is running or standing by; ctx bounds only that wait,
// which lasts until the transactions now writing have ended. The error says which
// privilege, setting or plugin is missing. Later failures are logged and retried.
//
// db must have the plugin. If that is disabled, the feed does nothing.
func Start(ctx context.Context, db *gorm.DB, config Config) (*Feed, error) {
	if cacheplugin.From(db) == nil {
		return nil, errors.New("changefeed: the cache has not been installed with db.Use")
	}
	lifetime, stop := context.WithCancel(context.Background())
	f := &Feed{stop, make(chan struct{})}
	e := callbacks.EngineOf(db)
	if e == nil {
		close(f.done)
		return f, nil
	}
	r, err := newRunner(ctx, e, config)
	if err != nil {
		stop()
		return nil, fmt.Errorf("changefeed: %w", err)
	}
	first, err := r.open(ctx)
	if err != nil {
		stop()
		r.close()
		return nil, fmt.Errorf("changefeed: %w", err)
	}
	go func() {
		defer close(f.done)
		defer r.close()
		r.run(lifetime, first)
	}()
	e.Go(func(cache context.Context) {
		select {
		case <-cache.Done():
			stop()
			<-f.done
		case <-f.done:
		}
	})
	select {
	case <-e.Done(): // it may have been too late for Go
		stop()
	default:
	}
	return f, nil
}

// Close stops the feed, and waits for that as long as ctx allows. It may be
// repeated, and also happens when the cache is closed.
func (f *Feed) Close(ctx context.Context) error {
	f.stop()
	select {
	case <-f.done:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
