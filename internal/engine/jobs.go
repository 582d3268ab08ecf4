package engine

import (
	"context"

	"github.com/cacheplugin/cacheplugin/internal/jobs"
)

// NewQueue returns access to the database's compensation queue, which lasts until Close.
func (e *Engine) NewQueue() *jobs.Queue {
	return jobs.New(jobs.Config{
		Redis: e.batcher,
		Keyring: func(ctx context.Context) (jobs.Keyring, bool) {
			view, _, ok := e.current(ctx)
			return view, ok
		},
		Go:     e.Go,
		Failed: e.failed,
		GaveUp: func(query string) {
			e.config.Logger.Warn("cacheplugin: a queued rebuild failed at every attempt", "query", query)
		},
	})
}
