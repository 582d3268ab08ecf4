// Package redisx calls Redis under deadlines of our own. The client belongs to
// the user, and by default go-redis ignores a context while it waits for a
// reply, for seconds, and then retries.
package redisx

import (
	"context"
	"errors"
	"time"
)

// ErrTimeout reports a call that Redis did not answer in time.
var ErrTimeout = errors.New("redis did not answer in time")

// Within runs call, and gives up on it after limit or when ctx ends. A call
// that was given up may still reach Redis, so it must be safe to run late.
func Within[T any](ctx context.Context, limit time.Duration, call func(context.Context) (T, error)) (T, error) {
	type result struct {
		value T
		err   error
	}
	ctx, cancel := context.WithTimeoutCause(ctx, limit, ErrTimeout)
	defer cancel()
	done := make(chan result, 1)
	go func() {
		value, err := call(ctx)
		done <- result{value, err}
	}()
	select {
	case r := <-done:
		return r.value, r.err
	case <-ctx.Done():
		var none T
		return none, context.Cause(ctx)
	}
}
