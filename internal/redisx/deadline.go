// Package redisx calls Redis under deadlines of our own. The client belongs to
// the user, and by default go-redis ignores a context while it waits for a
// reply, for seconds, and then retries.
package redisx

import (
	"context"
	"errors"
	"time"

	"github.com/redis/go-redis/v9"
)

// ErrTimeout reports a call that Redis did not answer in time.
var ErrTimeout = errors.New("redis did not answer in time")

// Answered reports whether err is a reply from Redis.
func Answered(err error) bool {
	_, replied := errors.AsType[redis.Error](err)
	return replied
}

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

// A Client is the user's client under a limit of ours, for calls that are frequent
// enough for the goroutine of [Within] to matter.
type Client struct {
	redis.UniversalClient
	limit time.Duration
	// direct is set if its sockets have the limit too, so a call may block its caller.
	direct bool
}

// Limit returns client under limit. Only a single server's client can be given
// timeouts of its own; the copy shares the pool and the hooks.
func Limit(client redis.UniversalClient, limit time.Duration) Client {
	if single, ok := client.(*redis.Client); ok {
		return Client{single.WithTimeout(limit), limit, true}
	}
	return Client{client, limit, false}
}

// Direct reports whether [Call] runs on its caller's goroutine.
func (c Client) Direct() bool { return c.direct }

// Call is [Within] the client's limit, except that it may outlast ctx by that much.
func Call[T any](ctx context.Context, c Client, call func(context.Context, redis.UniversalClient) (T, error)) (T, error) {
	if !c.direct {
		return Within(ctx, c.limit, func(ctx context.Context) (T, error) { return call(ctx, c.UniversalClient) })
	}
	ctx, cancel := context.WithTimeout(ctx, c.limit) // ends the wait for a connection, and the retries
	defer cancel()
	return call(ctx, c.UniversalClient)
}
