package consistency_test

import (
	"context"
	"database/sql"
	"errors"
	"log/slog"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"

	"github.com/cacheplugin/cacheplugin/consistency"
	"github.com/cacheplugin/cacheplugin/internal/postgres"
	"github.com/cacheplugin/cacheplugin/internal/testenv"
)

const patience = 30 * time.Second

var (
	users  = consistency.TableTag("users")
	onUser = []consistency.Dependency{{Table: users}}
)

func userChange() *consistency.Changes {
	changes := new(consistency.Changes)
	changes.Add(users)
	return changes
}

// A fleet is an epoch row and a Redis.
type fleet struct {
	t           *testing.T
	db          *sql.DB
	redisAddr   string
	deleteDelay time.Duration
}

func newFleet(t *testing.T) *fleet {
	t.Parallel()
	db, _ := testenv.Open(t, testenv.Database(t))
	require.NoError(t, postgres.NewEpoch(db, "public").Install(t.Context()))
	return &fleet{t, db, testenv.RedisAddr(t), -1}
}

// A process is a node whose links to both servers can be cut.
type process struct {
	*consistency.Node
	t     *testing.T
	redis *testenv.Proxy
	row   *cuttableArbiter
}

type cuttableArbiter struct {
	consistency.Arbiter
	cut atomic.Bool
}

func (a *cuttableArbiter) Renew(ctx context.Context, r consistency.Request) (consistency.Grant, error) {
	if a.cut.Load() {
		return consistency.Grant{}, errors.New("cut off")
	}
	return a.Arbiter.Renew(ctx, r)
}

// join starts a process, and waits until it serves.
func (f *fleet) join() *process {
	p := f.start()
	p.serving()
	return p
}

func (f *fleet) start() *process {
	p := &process{t: f.t, redis: testenv.NewProxy(f.t, f.redisAddr), row: &cuttableArbiter{Arbiter: postgres.NewEpoch(f.db, "public")}}
	client := redis.NewClient(&redis.Options{Addr: p.redis.Addr})
	var err error
	p.Node, err = consistency.Start(f.t.Context(), consistency.Config{
		Redis: client, Arbiter: p.row, DeleteDelay: f.deleteDelay, Timeout: time.Second, Logger: slog.New(slog.DiscardHandler),
	})
	require.NoError(f.t, err)
	f.t.Cleanup(func() {
		p.Close(f.t.Context())
		_ = client.Close()
	})
	return p
}

func (p *process) eventually(what string, holds func(consistency.View) bool) consistency.View {
	p.t.Helper()
	for deadline := time.Now().Add(patience); ; time.Sleep(5 * time.Millisecond) {
		if view, ok := p.View(p.t.Context()); ok && holds(view) {
			return view
		}
		require.True(p.t, time.Now().Before(deadline), "never %s: %+v", what, p.Status())
	}
}

func (p *process) serving() consistency.View {
	p.t.Helper()
	return p.eventually("served", func(v consistency.View) bool { return v.Valid(v.Stamp(), onUser) })
}

// serves reports whether a read that starts now would hit an entry with stamp.
func (p *process) serves(stamp consistency.Stamp) bool {
	view, ok := p.View(p.t.Context())
	return ok && view.Valid(stamp, onUser)
}

// caches reports whether a read that starts now could store a result that the next one hits.
func (p *process) caches() bool {
	view, ok := p.View(p.t.Context())
	return ok && view.Valid(view.Stamp(), onUser)
}

// neverCaches watches for longer than any fence or closure lasts by itself.
func (p *process) neverCaches() {
	p.t.Helper()
	for end := time.Now().Add(consistency.FenceLease + consistency.EpochLease + time.Second); time.Now().Before(end); time.Sleep(5 * time.Millisecond) {
		require.False(p.t, p.caches(), "served under a commit in flight")
	}
}

func (p *process) protect() *consistency.Guard {
	p.t.Helper()
	guard, err := p.Protect(p.t.Context(), userChange(), consistency.AnySchema)
	require.NoError(p.t, err)
	return guard
}

// lease reads without a pause, which earns a read lease.
func (p *process) lease() {
	for range 10 {
		p.View(p.t.Context())
	}
}
