package callbacks

import (
	"context"
	"database/sql"

	"github.com/cacheplugin/cacheplugin/consistency"
	"github.com/cacheplugin/cacheplugin/internal/engine"
	"github.com/cacheplugin/cacheplugin/internal/postgres"
	"github.com/cacheplugin/cacheplugin/internal/postgres/plan"
)

// write picks the most precise way to have a write fenced before it can commit.
func (s *session) write(ctx context.Context, st *engine.Statement, c call) (outcome, error) {
	s.engine.WillWrite(st)
	_, inForeignTx := s.on.(*sql.Tx)
	switch {
	case st.EndsTransaction || s.tx != nil && s.tx.loose:
		return s.writeGuarded(ctx, st, c)
	case s.tx != nil:
		return s.execute(ctx, st, c, s.tx.pending.Begin(st), func(err error) error { return err })
	case inForeignTx:
		return s.writeInForeignTransaction(ctx, st, c)
	case st.Write == plan.Guarded || !s.autocommits():
		return s.writeGuarded(ctx, st, c)
	case st.Write == plan.Announced:
		return s.writeAnnounced(ctx, st, c)
	}
	return s.writeInNewTransaction(ctx, st, c)
}

// autocommits reports whether a statement is known to be a transaction of its own.
func (s *session) autocommits() bool {
	switch on := s.on.(type) {
	case *sql.DB:
		return true
	case *sql.Conn:
		return postgres.Idle(on)
	}
	return false
}

func (s *session) writeInNewTransaction(ctx context.Context, st *engine.Statement, c call) (outcome, error) {
	t, err := s.begin(ctx, nil)
	if err != nil {
		return outcome{}, err
	}
	return t.session.execute(ctx, st, c, t.pending.Begin(st), func(err error) error {
		if err != nil {
			_ = t.Rollback() // err is the cause
			return err
		}
		return t.Commit()
	})
}

// writeInForeignTransaction fences before it returns, as the commit will not be seen.
func (s *session) writeInForeignTransaction(ctx context.Context, st *engine.Statement, c call) (outcome, error) {
	pending, tx := new(engine.Pending), s.on.(*sql.Tx)
	return s.execute(ctx, st, c, pending.Begin(st), func(err error) error {
		if pending.Changes.Empty() {
			return err
		}
		ctx := context.WithoutCancel(ctx)
		xid, unprotected := postgres.CurrentXID(ctx, tx)
		if unprotected == nil {
			unprotected = s.engine.ProtectForeign(ctx, xid, pending)
		} else { // it has failed, but a savepoint may still rescue earlier parts of the text
			var guard *engine.Guard
			guard, unprotected = s.engine.Protect(ctx, pending)
			guard.Abandon()
		}
		if unprotected != nil {
			_ = tx.Rollback() // it must not commit; unprotected is the cause
			return unprotected
		}
		return err
	})
}

// writeGuarded fences all that a statement may write, from before it starts until
// it, and any transaction that it leaves open, has ended.
func (s *session) writeGuarded(ctx context.Context, st *engine.Statement, c call) (outcome, error) {
	pending := new(engine.Pending)
	if s.tx != nil {
		pending.Merge(&s.tx.pending)
	}
	st.Unobserved(pending.Begin(st))
	guard, err := s.engine.Protect(ctx, pending)
	if err != nil {
		return outcome{}, err
	}
	if s.tx != nil {
		s.tx.loose = true
	}
	return s.execute(ctx, st, c, nil, func(err error) error {
		if guard == nil || s.autocommits() || !postgres.Settled(err) {
			guard.Finish(err)
		} else if xid, unknown := postgres.CurrentXID(context.WithoutCancel(ctx), s.on); unknown != nil {
			guard.Abandon()
		} else {
			guard.Follow(xid)
		}
		return err
	})
}

// writeAnnounced runs a statement that changes the catalog but no result, and may take hours.
func (s *session) writeAnnounced(ctx context.Context, st *engine.Statement, c call) (outcome, error) {
	return s.execute(ctx, st, c, nil, func(err error) error {
		var changes consistency.Changes
		changes.AddSchema()
		_ = s.engine.Announce(context.WithoutCancel(ctx), &changes) // an old list of keys is only less precise
		return err
	})
}
