package consistency

import (
	"context"
	"time"
)

// Time counts from the Unix epoch on the database's clock, which all processes
// share however far apart their own wall clocks are.
type Time = time.Duration

var processStart = time.Now()

// now reads the monotonic clock, on which all leases run.
func now() time.Duration { return time.Since(processStart) }

func sleepUntil(ctx context.Context, until time.Duration) error {
	if left := until - now(); left > 0 {
		await(ctx, nil, until)
	}
	return context.Cause(ctx)
}

// await reports whether done was closed before the deadline and the end of ctx.
func await(ctx context.Context, done <-chan struct{}, deadline time.Duration) bool {
	select {
	case <-done:
		return true
	default:
	}
	timer := time.NewTimer(deadline - now())
	defer timer.Stop()
	select {
	case <-done:
		return true
	case <-timer.C:
	case <-ctx.Done():
	}
	return false
}
