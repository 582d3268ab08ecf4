package callbacks

import (
	"context"
	"database/sql"
	"errors"
	"sync/atomic"

	"github.com/cacheplugin/cacheplugin/internal/engine"
)

// A transaction is one that we began, and so one whose commit we can fence.
// database/sql calls it from one goroutine at a time.
type transaction struct {
	session session
	real    *sql.Tx
	ctx     context.Context
	// pending keeps what savepoints have rolled back, which only invalidates more.
	pending  engine.Pending
	prepared map[string]*sql.Stmt
	// loose is set once a statement has ended the transaction behind our back.
	loose bool

	conn  *frontConn
	front atomic.Pointer[sql.Tx]
}

type beginner interface {
	BeginTx(context.Context, *sql.TxOptions) (*sql.Tx, error)
}

func (s *session) begin(ctx context.Context, options *sql.TxOptions) (*transaction, error) {
	s.engine.Prepare(ctx)
	real, err := s.on.(beginner).BeginTx(ctx, options)
	if err != nil {
		return nil, err
	}
	t := &transaction{session: *s, real: real, ctx: ctx}
	t.session.on, t.session.tx = real, t
	return t, nil
}

// Commit fences first. Once COMMIT is sent, its own outcome is all that is reported.
func (t *transaction) Commit() error {
	defer t.end()
	guard, err := t.session.engine.ProtectCommit(t.ctx, &t.pending, t.real)
	if err != nil {
		_ = t.real.Rollback() // err is the cause
		return err
	}
	err = t.real.Commit()
	guard.Finish(err)
	return err
}

func (t *transaction) Rollback() error {
	defer t.end()
	if err := t.real.Rollback(); !errors.Is(err, sql.ErrTxDone) { // its context got there first
		return err
	}
	return nil
}

func (t *transaction) end() {
	if t.conn != nil {
		t.conn.tx = nil
		if front := t.front.Swap(t.real); front != nil {
			t.session.adapter.transactions.Delete(front)
		}
	}
}
