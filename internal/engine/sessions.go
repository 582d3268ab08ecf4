package engine

import (
	"context"
	"database/sql"
	"log/slog"
	"reflect"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cacheplugin/cacheplugin/internal/postgres"
)

// samplesPerSecond loads check their session. Past that rate, some are enough:
// a difference that shows at all shows within moments.
const samplesPerSecond = 20

// sessions watches the assumption behind an unscoped key: that every connection
// of the pool has the same role and settings.
type sessions struct {
	first    postgres.Session
	hookKeys []any // what the pool's hooks look for in a context
	logger   *slog.Logger
	differ   atomic.Bool

	mu      sync.Mutex
	second  time.Time
	samples int
}

func newSessions(ctx context.Context, pool *sql.DB, logger *slog.Logger) (_ *sessions, err error) {
	s := &sessions{logger: logger}
	if s.first, err = postgres.Sample(ctx, pool); err != nil {
		return nil, err
	}
	// A hook that picks a tenant's role on checkout would not show until that
	// tenant's first load, and it might hit before. But it has to read the context.
	spy := &spyContext{Context: ctx}
	conn, err := pool.Conn(spy)
	if err != nil {
		return nil, err
	}
	spy.mu.Lock()
	s.hookKeys = slices.Clone(spy.keys)
	spy.mu.Unlock()
	return s, conn.Close()
}

type spyContext struct {
	context.Context
	mu   sync.Mutex
	keys []any
}

func (c *spyContext) Value(key any) any {
	value := c.Context.Value(key)
	// Package context finds its own values, and tracing changes no result.
	if value == nil && !strings.HasPrefix(reflect.TypeOf(key).PkgPath(), "go.opentelemetry.io/") {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.keys = append(c.keys, key)
	}
	return value
}

// uniform reports whether a read under ctx may be taken to run in the first session.
func (s *sessions) uniform(ctx context.Context) bool {
	for _, key := range s.hookKeys {
		if ctx.Value(key) != nil {
			return false
		}
	}
	return !s.differ.Load()
}

// confirm reports whether a load that just ran under ctx may be cached. The pool
// hands out the connection that it got back last, and runs the same hooks.
func (s *sessions) confirm(ctx context.Context, pool *sql.DB) bool {
	s.mu.Lock()
	if now := time.Now(); now.Sub(s.second) > time.Second {
		s.second, s.samples = now, 0
	}
	s.samples++
	due := s.samples <= samplesPerSecond
	s.mu.Unlock()
	if due {
		sample, err := postgres.Sample(ctx, pool)
		if err != nil {
			return false
		}
		if sample != s.first {
			s.diverge("two connections have different roles or settings")
		}
	}
	return !s.differ.Load()
}

func (s *sessions) diverge(cause string) {
	if !s.differ.Swap(true) {
		s.logger.Warn("cacheplugin: from now on only reads that have a Config.Scope are cached", "cause", cause)
	}
}

// SessionChanged notes that a statement has changed the role or settings of a connection.
func (e *Engine) SessionChanged() {
	e.sessions.diverge("a statement changed a connection's role or settings")
}

// Session is the role and settings that the cache's entries are for.
func (e *Engine) Session() postgres.Session { return e.sessions.first }
