package engine

import (
	"context"
	"database/sql"
	"fmt"

	"github.com/cacheplugin/cacheplugin/consistency"
	"github.com/cacheplugin/cacheplugin/internal/postgres"
	"github.com/cacheplugin/cacheplugin/internal/wait"
)

// A member is the engine's part in the protocol, with its connections. It lasts
// until the engine and every commit that uses it have let go.
type member struct {
	node         *consistency.Node
	control      *sql.DB
	epoch        *postgres.Epoch
	transactions *postgres.Transactions

	users    wait.Holders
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
	if e.users.Retain() {
		return e.member, nil
	}
	for late := range e.members.Range {
		if m := late.(*member); m.users.Retain() {
			return m, nil
		}
	}
	m, err := e.join(ctx)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", consistency.ErrUnprotected, err)
	}
	return m, nil
}

func (m *member) leave() {
	if m.users.Release() {
		m.shutDown()
	}
}
