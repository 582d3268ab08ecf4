package postgres

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/stdlib"
)

// A Connector makes the plugin's own connections, outside the user's pool, so
// that a full pool cannot keep a commit from being protected.
type Connector struct {
	pool   *sql.DB
	config atomic.Pointer[pgx.ConnConfig]
}

// NewConnector connects as one of pool's connections did.
func NewConnector(ctx context.Context, pool *sql.DB) (*Connector, error) {
	c := &Connector{pool: pool}
	return c, c.copyConfig(ctx)
}

func (c *Connector) copyConfig(ctx context.Context) error {
	conn, err := c.pool.Conn(ctx)
	if err != nil {
		return err
	}
	defer conn.Close()
	return conn.Raw(func(driverConn any) error {
		native, ok := driverConn.(*stdlib.Conn)
		if !ok {
			return fmt.Errorf("the pool's connections are %T, not pgx's, so they cannot be copied: set Config.Control", driverConn)
		}
		config := native.Conn().Config()
		config.Tracer, config.OnNotification = nil, nil
		c.config.Store(config)
		return nil
	})
}

// Open returns a pool of the plugin's own connections.
func (c *Connector) Open() *sql.DB {
	db := sql.OpenDB(c)
	db.SetConnMaxIdleTime(time.Minute)
	return db
}

// Connect implements driver.Connector. A password may be a token that has
// expired, so after a failure the next attempt has the pool's current one.
func (c *Connector) Connect(ctx context.Context) (driver.Conn, error) {
	conn, err := stdlib.GetConnector(*c.config.Load()).Connect(ctx)
	if err != nil {
		_ = c.copyConfig(ctx) // the first error is the one to report
	}
	return conn, err
}

// Driver implements driver.Connector.
func (c *Connector) Driver() driver.Driver { return stdlib.GetDefaultDriver() }

// Idle reports whether conn is known to be outside a transaction.
func Idle(conn *sql.Conn) (idle bool) {
	_ = conn.Raw(func(driverConn any) error { // a closed connection is not idle
		native, ok := driverConn.(*stdlib.Conn)
		idle = ok && native.Conn().PgConn().TxStatus() == 'I'
		return nil
	})
	return idle
}

// IsOption reports whether a statement's first argument is an instruction to the
// driver, after which arguments and parameters no longer line up.
func IsOption(arg any) bool {
	switch arg.(type) {
	case pgx.QueryExecMode, pgx.QueryResultFormats, pgx.QueryResultFormatsByOID, pgx.QueryRewriter:
		return true
	}
	return false
}

// Prepares reports whether the pool's connections keep their statements prepared.
func (c *Connector) Prepares() bool {
	return c.config.Load().DefaultQueryExecMode == pgx.QueryExecModeCacheStatement
}

// Config is how the next connection will be made. It must not be changed.
func (c *Connector) Config() *pgx.ConnConfig { return c.config.Load() }
