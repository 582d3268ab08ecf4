package store

import (
	"context"
	"math"
	"time"
)

const (
	refreshLimit = time.Minute
	refreshPause = 100 * time.Millisecond // after one that failed
)

// Refresh replaces an entry in the background, unless that is under way. Callers
// go on hitting meanwhile, and the mutex leaves the load to one process.
func (s *Store) Refresh(ctx context.Context, old *Entry, request func() *Request) {
	at := old.refreshAt.Load()
	if int64(s.config.Now()) < at || !old.refreshAt.CompareAndSwap(at, math.MaxInt64) {
		return
	}
	r := request()
	r.Outlook, r.Impatient, r.refresh = MayMiss, true, true
	r.Lifetime.NotBefore = old.loadedAt + 1

	s.mu.Lock()
	defer s.mu.Unlock()
	if s.lifetime.Err() != nil || s.flights[r.flightKey()] != nil {
		old.refreshAt.Store(int64(s.config.Now() + refreshPause))
		return
	}
	s.refreshing.Go(func() {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), refreshLimit)
		defer cancel()
		defer context.AfterFunc(s.lifetime, cancel)()
		if result, err := s.Fetch(ctx, r); err == nil && result.Rest != nil {
			_ = result.Rest.Close() // the next caller to load will see the error
		}
		old.refreshAt.Store(int64(s.config.Now() + refreshPause))
	})
}
