package callbacks

import (
	"context"
	"database/sql"
	"errors"
	"sync"

	"github.com/cacheplugin/cacheplugin/internal/engine"
)

// A pool stands in for the user's *sql.DB, whose other methods it keeps.
type pool struct {
	*sql.DB
	session session
	front   *sql.DB
	sharing Sharing

	mu       sync.Mutex
	prepared map[string]*sharedStatement
}

// maxFrontConnections are kept when idle. They hold no connection to the database.
const maxFrontConnections = 1024

func (a *Adapter) newPool(user *sql.DB, e *engine.Engine, sharing Sharing) *pool {
	p := &pool{DB: user, sharing: sharing, prepared: map[string]*sharedStatement{}}
	p.session = session{adapter: a, engine: e, pool: p, on: user}
	if e != nil {
		p.front = sql.OpenDB(frontConnector{p})
		p.front.SetMaxIdleConns(maxFrontConnections)
	}
	return p
}

// GetDBConn lets db.DB() return the user's own pool.
func (p *pool) GetDBConn() (*sql.DB, error) { return p.DB, nil }

func (p *pool) ExecContext(ctx context.Context, query string, args ...any) (sql.Result, error) {
	return p.session.ExecContext(ctx, query, args...)
}

func (p *pool) QueryContext(ctx context.Context, query string, args ...any) (*sql.Rows, error) {
	return p.session.QueryContext(ctx, query, args...)
}

func (p *pool) QueryRowContext(ctx context.Context, query string, args ...any) *sql.Row {
	return p.session.QueryRowContext(ctx, query, args...)
}

// PrepareContext prepares on the front, because a statement can only join the
// transactions of the sql.DB that made it.
func (p *pool) PrepareContext(ctx context.Context, query string) (*sql.Stmt, error) {
	return p.front.PrepareContext(ctx, query)
}

// begunKey carries a **transaction from BeginTx to the front's driver.
type begunKey struct{}

func (p *pool) BeginTx(ctx context.Context, options *sql.TxOptions) (*sql.Tx, error) {
	a := p.session.adapter
	var begun *transaction
	tx, err := p.front.BeginTx(context.WithValue(ctx, begunKey{}, &begun), options)
	if err != nil {
		if a.closed.Load() {
			return p.DB.BeginTx(ctx, options)
		}
		return nil, err
	}
	a.transactions.Store(tx, begun)
	// A context that ends at once may have rolled it back already.
	if begun.front.Swap(tx) != nil {
		a.transactions.Delete(tx)
	}
	return tx, nil
}

var cancelled = func() context.Context {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	return ctx
}()

// IsClosed reports, with no I/O, whether db has been closed. database/sql has no
// method for it, but checks that before it looks at the context.
func IsClosed(db *sql.DB) bool {
	_, err := db.Conn(cancelled)
	return !errors.Is(err, context.Canceled)
}
