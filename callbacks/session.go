package callbacks

import (
	"context"
	"database/sql"

	"gorm.io/gorm"

	"github.com/cacheplugin/cacheplugin/internal/engine"
	"github.com/cacheplugin/cacheplugin/internal/postgres/plan"
	"github.com/cacheplugin/cacheplugin/internal/rowset"
)

// A session runs statements on a pool, a connection or a transaction, and sees
// to it that what they write is invalidated. It caches nothing.
type session struct {
	adapter *Adapter
	engine  *engine.Engine
	pool    *pool
	on      gorm.ConnPool
	tx      *transaction // if on is a transaction that we began
}

// A call is one statement.
type call struct {
	sql      string
	args     []any
	prepared bool
	wantRows bool
}

// An outcome has rows if the call wanted them, and otherwise a result.
type outcome struct {
	result sql.Result
	rows   rowset.Source
}

// over returns a session like s on something else.
func (s *session) over(on gorm.ConnPool) *session {
	return &session{adapter: s.adapter, engine: s.engine, pool: s.pool, on: on}
}

func (s *session) plan(ctx context.Context, query string) *engine.Statement {
	st := s.engine.Plan(query)
	// After DDL of its own, a transaction sees a catalog that nobody else can read.
	if s.tx == nil || !s.tx.pending.Changes.Schema() {
		st = s.engine.Review(ctx, st)
	}
	if st.ChangesSession {
		s.engine.SessionChanged()
	}
	return st
}

func (s *session) exec(ctx context.Context, c call) (sql.Result, error) {
	if st := s.plan(ctx, c.sql); st.Write != plan.None {
		out, err := s.write(ctx, st, c)
		return out.result, err
	}
	return s.sendExec(ctx, c)
}

func (s *session) query(ctx context.Context, c call) (rowset.Source, error) {
	if st := s.plan(ctx, c.sql); st.Write != plan.None {
		return s.writeRows(ctx, st, c)
	}
	return s.sendQuery(ctx, c)
}

// writeRows reads ahead, so that a write is over when the call returns, as it is
// on the server, unless its result is too large for that.
func (s *session) writeRows(ctx context.Context, st *engine.Statement, c call) (rowset.Source, error) {
	c.wantRows = true
	out, err := s.write(ctx, st, c)
	if err != nil {
		return nil, err
	}
	set, rest := rowset.Read(out.rows, s.engine.MaxResultBytes(), nil)
	return set.Replay(rest), nil
}

func (s *session) sendExec(ctx context.Context, c call) (sql.Result, error) {
	if c.prepared {
		if stmt, err := s.statement(ctx, c.sql); err != nil {
			return nil, err
		} else if stmt != nil {
			return stmt.ExecContext(ctx, c.args...)
		}
	}
	return s.on.ExecContext(ctx, c.sql, c.args...)
}

func (s *session) sendQuery(ctx context.Context, c call) (_ rowset.Source, err error) {
	var stmt *sql.Stmt
	if c.prepared {
		if stmt, err = s.statement(ctx, c.sql); err != nil {
			return nil, err
		}
	}
	var rows *sql.Rows
	if stmt != nil {
		rows, err = stmt.QueryContext(ctx, c.args...)
	} else {
		rows, err = s.on.QueryContext(ctx, c.sql, c.args...)
	}
	if err != nil {
		return nil, err
	}
	return rowset.Live(rows), nil
}

// The methods below make a session a gorm.ConnPool.

func (s *session) PrepareContext(ctx context.Context, query string) (*sql.Stmt, error) {
	return s.on.PrepareContext(ctx, query)
}

func (s *session) ExecContext(ctx context.Context, query string, args ...any) (sql.Result, error) {
	return s.exec(ctx, call{sql: query, args: args})
}

func (s *session) QueryContext(ctx context.Context, query string, args ...any) (*sql.Rows, error) {
	st := s.plan(ctx, query)
	if st.Write == plan.None {
		return s.on.QueryContext(ctx, query, args...)
	}
	rows, err := s.writeRows(ctx, st, call{sql: query, args: args})
	if err != nil {
		return nil, err
	}
	return s.adapter.replayRows(ctx, rows)
}

func (s *session) QueryRowContext(ctx context.Context, query string, args ...any) *sql.Row {
	st := s.plan(ctx, query)
	if st.Write == plan.None {
		return s.on.QueryRowContext(ctx, query, args...)
	}
	return s.adapter.replayRow(s.writeRows(ctx, st, call{sql: query, args: args}))
}
