package consistency

import (
	"context"
	"slices"
	"time"
)

func (f *follower) settle(ctx context.Context) bool {
	return f.unlifted.Load() > 0 && !f.slow.Load() && f.wait(ctx, f.join(nil), now()+f.timeout)
}

// release lifts a fence once its last holder has let go.
func (f *follower) release(held *fence) {
	if held.holders.Release() {
		f.lift(held)
	}
}

// lift queues the lift of a fence whose commit has ended.
func (f *follower) lift(ended *fence) {
	f.mu.Lock()
	defer f.mu.Unlock()
	ended.liftAt = now()
	if ended.contended.Load() {
		ended.lingers, ended.liftAt = true, ended.liftAt+lingerDelay
	} else {
		f.unlifted.Add(1)
	}
	f.lifts = append(f.lifts, ended)
	f.scheduleLiftsLocked(liftDelay)
}

func (f *follower) scheduleLiftsLocked(delay time.Duration) {
	if !f.liftsDue && len(f.lifts) > 0 {
		f.liftsDue = true
		f.liftTimer.Reset(delay)
	}
}

func (f *follower) flushLifts() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.liftsDue = false
	if slices.ContainsFunc(f.lifts, func(ended *fence) bool { return ended.liftAt <= now() }) {
		f.nextLocked()
	} else {
		f.scheduleLiftsLocked(liftDelay)
	}
}
