package callbacks

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
)

// A sharedStatement is one statement prepared on the user's pool, for all the
// front's connections that have it.
type sharedStatement struct {
	*sql.Stmt
	holders int // covered by pool.mu
}

// shared returns the statement for a text, if there is one, and adds to its holders.
func (p *pool) shared(query string, holders int) (stmt *sql.Stmt, unused bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	s := p.prepared[query]
	if s == nil {
		return nil, false
	}
	if s.holders += holders; s.holders == 0 {
		delete(p.prepared, query)
	}
	return s.Stmt, s.holders == 0
}

func (p *pool) hold(ctx context.Context, query string) error {
	if stmt, _ := p.shared(query, +1); stmt != nil {
		return nil
	}
	stmt, err := p.DB.PrepareContext(ctx, query)
	if err != nil {
		return err
	}
	p.mu.Lock()
	s := p.prepared[query]
	if s == nil {
		s = &sharedStatement{Stmt: stmt}
		p.prepared[query] = s
	}
	s.holders++
	p.mu.Unlock()
	if s.Stmt != stmt {
		return stmt.Close()
	}
	return nil
}

// A frontStatement is a text on a connection of the front.
type frontStatement struct {
	conn  *frontConn
	query string
	holds bool // it is a holder of the pool's shared statement
}

func (c *frontConn) PrepareContext(ctx context.Context, query string) (driver.Stmt, error) {
	st := &frontStatement{conn: c, query: query}
	s, err := st.session(ctx)
	if err == nil && c.tx != nil {
		_, err = s.statement(ctx, query) // a bad statement fails here, as it would have
	}
	return st, err
}

func (st *frontStatement) session(ctx context.Context) (*session, error) {
	c := st.conn
	if c.tx != nil || c.pinned != nil {
		return c.current(ctx)
	}
	if !st.holds {
		if err := c.pool.hold(ctx, st.query); err != nil {
			return nil, err
		}
		st.holds = true
	}
	return &c.pool.session, nil
}

func (st *frontStatement) ExecContext(ctx context.Context, args []driver.NamedValue) (driver.Result, error) {
	s, err := st.session(ctx)
	if err != nil {
		return nil, err
	}
	return s.exec(ctx, call{sql: st.query, args: arguments(args), prepared: true})
}

func (st *frontStatement) QueryContext(ctx context.Context, args []driver.NamedValue) (driver.Rows, error) {
	s, err := st.session(ctx)
	if err != nil {
		return nil, err
	}
	return asDriverRows(s.query(ctx, call{sql: st.query, args: arguments(args), prepared: true}))
}

func (st *frontStatement) Close() error {
	if st.holds {
		if stmt, unused := st.conn.pool.shared(st.query, -1); unused {
			return stmt.Close()
		}
	}
	return nil
}

func (*frontStatement) NumInput() int                              { return -1 }
func (*frontStatement) Exec([]driver.Value) (driver.Result, error) { return nil, errors.ErrUnsupported }
func (*frontStatement) Query([]driver.Value) (driver.Rows, error)  { return nil, errors.ErrUnsupported }

// statement returns the real prepared statement for a text, or nil to run it as it is.
func (s *session) statement(ctx context.Context, query string) (stmt *sql.Stmt, err error) {
	t := s.tx
	if t == nil {
		if _, pinned := s.on.(*sql.Conn); pinned {
			return nil, nil
		}
		stmt, _ = s.pool.shared(query, 0)
		return stmt, nil
	}
	if stmt = t.prepared[query]; stmt != nil {
		return stmt, nil
	}
	// Preparing on the pool would need a second connection. These end with the transaction.
	if stmt, _ = s.pool.shared(query, 0); stmt != nil {
		// Not kept: in a failed transaction it holds the error, which a savepoint may undo.
		return t.real.StmtContext(ctx, stmt), nil
	}
	if stmt, err = t.real.PrepareContext(ctx, query); err != nil {
		return nil, err
	}
	if t.prepared == nil {
		t.prepared = map[string]*sql.Stmt{}
	}
	t.prepared[query] = stmt
	return stmt, nil
}
