// Package wait has the small means by which goroutines wait for each other.
package wait

import (
	"context"
	"time"
)

// For reports whether done was closed within limit and before the end of ctx.
func For(ctx context.Context, done <-chan struct{}, limit time.Duration) bool {
	select {
	case <-done:
		return true
	default:
	}
	timer := time.NewTimer(limit)
	defer timer.Stop()
	select {
	case <-done:
		return true
	case <-timer.C:
	case <-ctx.Done():
	}
	return false
}

// Sleep returns after d, or sooner with the cause of the end of ctx.
func Sleep(ctx context.Context, d time.Duration) error {
	if d > 0 {
		For(ctx, nil, d)
	}
	return context.Cause(ctx)
}

// Wake leaves a token in a channel that has room for one, unless one is there.
func Wake(waiter chan<- struct{}) {
	select {
	case waiter <- struct{}{}:
	default:
	}
}
