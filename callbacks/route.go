package callbacks

import (
	"database/sql"
	"fmt"

	"gorm.io/gorm"

	"github.com/cacheplugin/cacheplugin/internal/engine"
	"github.com/cacheplugin/cacheplugin/internal/postgres/plan"
)

// A route is where one statement runs.
type route struct {
	pool     *pool
	conn     gorm.ConnPool // sees what the statement writes
	reader   gorm.ConnPool // the shortest way for one that writes nothing
	prepared bool
	bypass   plan.Reason // why nothing is cached there
}

func unwrap(conn gorm.ConnPool) (_ gorm.ConnPool, prepared bool) {
	for {
		switch outer := conn.(type) {
		case *gorm.PreparedStmtDB:
			conn = outer.ConnPool
		case *gorm.PreparedStmtTX:
			conn = outer.Tx
		default:
			return conn, prepared
		}
		prepared = true
	}
}

// route finds the way for a statement that GORM would send to given. GORM's
// prepared statements belong to the front, so anything else runs without them.
func (a *Adapter) route(given gorm.ConnPool) route {
	inner, prepared := unwrap(given)
	p, bypass := a.root, engine.OtherPool
	switch inner := inner.(type) {
	case *pool:
		if prepared && !a.closed.Load() {
			return inner.route(given, given, true)
		}
		return inner.route(inner, inner.DB, false)
	case *sql.DB: // a handle made before Use
		if p = a.poolOf(inner); p.DB == inner && p.session.engine != nil {
			return p.route(p, inner, false)
		}
	case *sql.Tx:
		if found, ok := a.transactions.Load(inner); ok {
			t := found.(*transaction)
			switch {
			case !prepared:
				return route{t.session.pool, inner, t.real, false, engine.InTransaction}
			case a.closed.Load():
				return route{t.session.pool, inner, inner, false, engine.InTransaction}
			}
			return route{t.session.pool, given, given, true, engine.InTransaction}
		}
		user, _ := (&gorm.DB{Config: &gorm.Config{ConnPool: inner}}).DB() // nil for a failed Begin
		p, bypass = a.poolOf(user), engine.InTransaction
	}
	if p.session.engine == nil {
		return route{pool: p, conn: given}
	}
	return route{p, p.session.over(inner), inner, false, bypass}
}

func (p *pool) route(conn, reader gorm.ConnPool, prepared bool) route {
	if p.sharing == ShareNothing {
		return route{p, conn, reader, prepared, engine.OtherPool}
	}
	return route{p, conn, reader, prepared, ""}
}

// poolOf takes a pool that it has not met to be one more on the cached database.
func (a *Adapter) poolOf(user *sql.DB) *pool {
	if found, ok := a.pools.Load(user); ok {
		return found.(*pool)
	}
	return a.root
}

// tapWrite runs a callback of GORM's on a connection that sees what it writes.
func (a *Adapter) tapWrite(callback func(*gorm.DB)) func(*gorm.DB) {
	return func(db *gorm.DB) {
		if db.Error != nil || db.DryRun || refusesCompany(db) {
			callback(db)
			return
		}
		runOn(db, a.route(db.Statement.ConnPool).conn, callback)
	}
}

func runOn(db *gorm.DB, conn gorm.ConnPool, callback func(*gorm.DB)) {
	stmt, given := db.Statement, db.Statement.ConnPool
	stmt.ConnPool = conn
	defer func() { stmt.ConnPool = given }()
	callback(db)
}

// refusesCompany fails a statement under a plugin that came after Use could refuse it.
func refusesCompany(db *gorm.DB) bool {
	_, sharded := db.Plugins["gorm:sharding"]
	if sharded {
		_ = db.AddError(fmt.Errorf("cacheplugin: %w", errSharding))
	}
	return sharded
}
