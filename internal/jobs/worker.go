package jobs

import (
	"context"
	"strings"
	"time"

	"github.com/cacheplugin/cacheplugin/internal/wait"
)

const (
	pollEvery = 500 * time.Millisecond
	// lease is how long a job outlives the process that claimed it.
	lease    = 3 * time.Second
	jobLimit = time.Minute
	// firstRetry doubles with each attempt.
	firstRetry = 250 * time.Millisecond
)

// A job is one that this process has claimed.
type job struct {
	id, query string
	payload   string
	attempt   int64
	handler   Handler
}

// work does one job at a time, so that the queue adds at most one load per process.
func (q *Queue) work(ctx context.Context) {
	for ctx.Err() == nil {
		if keys, ok := q.config.Keyring(ctx); ok {
			if j, ok := q.claim(ctx, keys); ok {
				q.do(ctx, keys, j)
				continue
			}
		}
		_ = wait.Sleep(ctx, pollEvery) // the loop looks at ctx
	}
}

func (q *Queue) claim(ctx context.Context, keys Keyring) (job, bool) {
	args, known := []any{lease.Milliseconds()}, map[string]job{}
	q.mu.Lock()
	for query, handler := range q.handlers {
		kind := name(keys, query)
		args, known[kind] = append(args, kind), job{query: query, handler: handler}
	}
	q.mu.Unlock()

	reply, _ := q.call(ctx, keys, "claim", args...)
	fields, _ := reply.([]any)
	if len(fields) != 3 {
		return job{}, false
	}
	id, _ := fields[0].(string)
	kind, _, _ := strings.Cut(id, ".")
	j, ok := known[kind]
	j.id = id
	j.payload, _ = fields[1].(string)
	j.attempt, _ = fields[2].(int64)
	return j, ok
}

// do leaves the job to its lease if the process is closing.
func (q *Queue) do(ctx context.Context, keys Keyring, j job) {
	if arguments, genuine := vault(keys, j.id).Open([]byte(j.payload)); genuine && q.runLeased(ctx, keys, j, arguments) != nil {
		switch {
		case ctx.Err() != nil:
			return
		case j.attempt < maxAttempts:
			q.call(ctx, keys, "delay", j.id, firstRetry.Milliseconds()<<max(j.attempt-1, 0))
			return
		}
		q.config.GaveUp(j.query)
	}
	q.call(ctx, keys, "remove", j.id)
}

func (q *Queue) runLeased(ctx context.Context, keys Keyring, j job, arguments []byte) error {
	ctx, cancel := context.WithTimeout(ctx, jobLimit)
	defer cancel()
	done := make(chan error, 1)
	go func() { done <- j.handler(ctx, arguments) }()
	for {
		select {
		case err := <-done:
			return err
		case <-time.After(lease / 3):
			if ctx.Err() == nil {
				q.call(ctx, keys, "delay", j.id, lease.Milliseconds())
			}
		}
	}
}
