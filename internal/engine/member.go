package engine

import (
	"context"
	"database/sql"
	"fmt"
	"sync/atomic"

	"github.com/cacheplugin/cacheplugin/consistency"
	"github.com/cacheplugin/cacheplugin/internal/postgres"
)

// A member is the engine's part in the protocol, with its connections. It lasts
// until the engine and every commit that uses it have let go.
type member struct {
	node         *consistency.Node
	control      *sql.DB
	epoch        *postgres.Epoch
	transactions *postgres.Transactions

	users    atomic.Int64
	shutDown func()
	left     chan struct{}
}

func (e *Engine) join(ctx context.Context) (_ *member, err error) {
	m := &member{control: e.config.Control, left: make(chan struct{})}
	lifetime, stop := context.WithCancel(context.Background())
	if e.connector != nil {
		m.control = e.connector.Open()
	}
	m.shutDown = func() {
		if m.node != nil {
			m.node.Close(lifetime)
		}
		stop()
		if e.connector != nil {
			_ = m.control.Close() // nothing is left to lose
		}
		e.members.Delete(m)
		close(m.left)
	}
	m.users.Store(1)
	m.transactions = postgres.NewTransactions(lifetime, m.control)

	m.epoch = postgres.NewEpoch(m.control, e.config.Schema)
	if err = m.epoch.Install(ctx); err == nil {
		m.node, err = consistency.Start(ctx, consistency.Config{
			Redis: e.config.Redis, Arbiter: m.epoch, DeleteDelay: e.config.DeleteDelay,
			Timeout: e.config.RedisTimeout, Logger: e.config.Logger,
		})
	}
	if err != nil {
		m.shutDown()
		return nil, fmt.Errorf("the epoch table: %w", err)
	}
	e.members.Store(m, nil)
	return m, nil
}

// enter returns a member for one commit, which must leave it. Other processes go
// on serving after this one's Close, so a late write joins the protocol anew.
func (e *Engine) enter(ctx context.Context) (*member, error) {
	if e.retain() {
		return e.member, nil
	}
	for late := range e.members.Range {
		if m := late.(*member); m.retain() {
			return m, nil
		}
	}
	m, err := e.join(ctx)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", consistency.ErrUnprotected, err)
	}
	return m, nil
}

// retain adds a user, unless the last one has left.
func (m *member) retain() bool {
	for users := m.users.Load(); users > 0; users = m.users.Load() {
		if m.users.CompareAndSwap(users, users+1) {
			return true
		}
	}
	return false
}

func (m *member) leave() {
	if m.users.Add(-1) == 0 {
		m.shutDown()
	}
}
