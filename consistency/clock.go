package consistency

import (
	"context"
	"time"

	"github.com/cacheplugin/cacheplugin/internal/wait"
)

// Time counts from the Unix epoch on the database's clock, which all processes
// share however far apart their own wall clocks are.
type Time = time.Duration

var processStart = time.Now()

// now reads the monotonic clock, on which all leases run.
func now() time.Duration { return time.Since(processStart) }

func sleepUntil(ctx context.Context, until time.Duration) error { return wait.Sleep(ctx, until-now()) }

// await reports whether done was closed before the deadline and the end of ctx.
func await(ctx context.Context, done <-chan struct{}, deadline time.Duration) bool {
	return wait.For(ctx, done, deadline-now())
}
