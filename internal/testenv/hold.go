package testenv

import (
	"context"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"
)

type moment int

const (
	beforeSend moment = iota
	afterRead
)

// A Hold stops one statement until it is released or its context ends, so that
// a test can force a race:
//
//	hold := counter.HoldAfter(`FROM "users"`)
//	go read()
//	hold.Wait(t) // the reader has the old row and has not returned
//	write()
//	hold.Release()
type Hold struct {
	at       moment
	parts    []string
	caught   bool // guarded by Counter.mu
	reached  chan struct{}
	released chan struct{}
	release  sync.Once
}

// HoldBefore stops the next statement that contains all of parts, in any case,
// before it is sent or counted. "COMMIT" holds a commit. The plugin's own
// statements match only if [Housekeeping] is one of the parts.
func (c *Counter) HoldBefore(parts ...string) *Hold { return c.hold(beforeSend, parts) }

// HoldAfter is like [Counter.HoldBefore], but stops the statement once
// PostgreSQL has finished it and its rows have been read.
func (c *Counter) HoldAfter(parts ...string) *Hold { return c.hold(afterRead, parts) }

// Reached is closed once a statement is held.
func (h *Hold) Reached() <-chan struct{} { return h.reached }

// Wait returns once a statement is held, and fails the test if none comes.
func (h *Hold) Wait(t testing.TB) {
	t.Helper()
	select {
	case <-h.reached:
	case <-time.After(patience):
		t.Fatalf("no statement with %q reached its hold", h.parts)
	}
}

// Release lets the statement go on, or cancels a hold that none has reached.
// It may be called more than once.
func (h *Hold) Release() { h.release.Do(func() { close(h.released) }) }

func (h *Hold) isReleased() bool {
	select {
	case <-h.released:
		return true
	default:
		return false
	}
}

func (h *Hold) matches(statement string) bool {
	if isHousekeeping(statement) != slices.Contains(h.parts, Housekeeping) {
		return false
	}
	// Only the verb counts, or "COMMIT" would match "BEGIN ... READ COMMITTED".
	if control := transactionControl.FindStringSubmatch(statement); control != nil {
		statement = control[1]
	}
	statement = strings.ToLower(statement)
	return !slices.ContainsFunc(h.parts, func(part string) bool {
		return !strings.Contains(statement, strings.ToLower(part))
	})
}

func (c *Counter) hold(at moment, parts []string) *Hold {
	h := &Hold{at: at, parts: parts, reached: make(chan struct{}), released: make(chan struct{})}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.holds = append(slices.DeleteFunc(c.holds, (*Hold).isReleased), h)
	return h
}

// pause blocks a statement that a hold is waiting for.
func (c *Counter) pause(ctx context.Context, at moment, statement string) {
	if h := c.catch(at, statement); h != nil {
		close(h.reached)
		select {
		case <-h.released:
		case <-ctx.Done():
		}
	}
}

func (c *Counter) catch(at moment, statement string) *Hold {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, h := range c.holds {
		if h.at == at && !h.caught && !h.isReleased() && h.matches(statement) {
			h.caught = true
			return h
		}
	}
	return nil
}

func (c *Counter) releaseAll() {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, h := range c.holds {
		h.Release()
	}
}
