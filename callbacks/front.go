package callbacks

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
)

// passive is the part of a driver connection that both of ours have in common.
type passive struct{}

// CheckNamedValue leaves every argument as it is, for the real driver.
func (passive) CheckNamedValue(*driver.NamedValue) error { return nil }
func (passive) Prepare(string) (driver.Stmt, error)      { return nil, errors.ErrUnsupported }
func (passive) Begin() (driver.Tx, error)                { return nil, errors.ErrUnsupported }

type frontConnector struct{ pool *pool }

func (c frontConnector) Driver() driver.Driver { return c.pool.Driver() }

func (c frontConnector) Connect(context.Context) (driver.Conn, error) {
	return &frontConn{pool: c.pool}, nil
}

// Close passes on a Close of the front, which is what DB() returns in a transaction.
func (c frontConnector) Close() error {
	if c.pool.session.adapter.closed.Load() {
		return nil
	}
	return c.pool.Close()
}

// A frontConn forwards to the user's pool. It holds a real connection only while
// it is itself in use, so the pool's limits mean what they did.
type frontConn struct {
	passive
	pool   *pool
	tx     *transaction
	pinned *sql.Conn
}

func (c *frontConn) BeginTx(ctx context.Context, options driver.TxOptions) (driver.Tx, error) {
	s := &c.pool.session
	if c.pinned != nil {
		s = s.over(c.pinned)
	}
	tx, err := s.begin(ctx, &sql.TxOptions{Isolation: sql.IsolationLevel(options.Isolation), ReadOnly: options.ReadOnly})
	if err != nil {
		return nil, err
	}
	if begun, ok := ctx.Value(begunKey{}).(**transaction); ok {
		*begun = tx
	}
	c.tx, tx.conn = tx, c
	return tx, nil
}

// current returns the session for a statement that is not prepared. Outside a
// transaction, the caller may be counting on staying on one connection.
func (c *frontConn) current(ctx context.Context) (_ *session, err error) {
	if c.tx != nil {
		return &c.tx.session, nil
	}
	if c.pinned == nil {
		if c.pinned, err = c.pool.Conn(ctx); err != nil {
			return nil, err
		}
	}
	return c.pool.session.over(c.pinned), nil
}

func (c *frontConn) ExecContext(ctx context.Context, query string, args []driver.NamedValue) (driver.Result, error) {
	s, err := c.current(ctx)
	if err != nil {
		return nil, err
	}
	return s.exec(ctx, call{sql: query, args: arguments(args)})
}

func (c *frontConn) QueryContext(ctx context.Context, query string, args []driver.NamedValue) (driver.Rows, error) {
	s, err := c.current(ctx)
	if err != nil {
		return nil, err
	}
	return asDriverRows(s.query(ctx, call{sql: query, args: arguments(args)}))
}

func (c *frontConn) Ping(ctx context.Context) error { return c.pool.PingContext(ctx) }

// ResetSession, with IsValid, tells database/sql to keep the connection after a rollback.
func (c *frontConn) ResetSession(context.Context) error { return nil }

// IsValid is called whenever the connection goes back to the front's pool.
func (c *frontConn) IsValid() bool { return c.Close() == nil }

func (c *frontConn) Close() (err error) {
	if c.pinned != nil {
		err, c.pinned = c.pinned.Close(), nil
	}
	return err
}

func arguments(named []driver.NamedValue) []any {
	args := make([]any, len(named))
	for i, arg := range named {
		if args[i] = arg.Value; arg.Name != "" {
			args[i] = sql.Named(arg.Name, arg.Value)
		}
	}
	return args
}
