// Package callbacks is all that the plugin knows of GORM. Programs do not use it
// directly; package cacheplugin wires it up.
//
// Reads are served by replacing gorm:query and tapping gorm:row, and results go
// through GORM's own scanning, or through a shortcut that gives the same values.
//
// Writes are seen below GORM, by a pool that stands in for the user's *sql.DB.
// Its transactions are real *sql.Tx values, because other libraries assert that:
// they come from a second sql.DB, the front, whose thin driver forwards to the
// user's pool and sees every statement and the commit.
//
//	GORM ─ PreparedStmtDB ─ pool ─┬─────────────────── session ─ user's *sql.DB
//	                              └─ front *sql.Tx ─── session ─ user's *sql.Tx
//
// A statement on anything else, such as a pinned connection or a caller's own
// transaction, gets a session from the tap.
package callbacks

import (
	"database/sql"
	"errors"
	"fmt"
	"reflect"
	"sync"
	"sync/atomic"

	"gorm.io/gorm"
	gormcallbacks "gorm.io/gorm/callbacks"

	"github.com/cacheplugin/cacheplugin/internal/engine"
)

// An Adapter connects GORM handles to engines.
type Adapter struct {
	root   *pool
	replay *sql.DB
	closed atomic.Bool

	pools        sync.Map // the user's *sql.DB → *pool
	transactions sync.Map // the front's *sql.Tx → *transaction
}

// A Sharing says which reads on a pool may be served from the first pool's cache.
type Sharing uint8

// The degrees of sharing.
const (
	ShareNothing  Sharing = iota
	ShareUnscoped         // its role differs, so none that depends on the role
	ShareAll
)

// Check returns the *sql.DB under db, or why the plugin cannot be right with db.
func Check(db *gorm.DB) (*sql.DB, error) {
	if _, ok := db.Plugins["gorm:sharding"]; ok {
		return nil, errSharding
	}
	if _, ok := db.Plugins["gorm:db_resolver"]; ok {
		return nil, errors.New("dbresolver is installed already, and its transactions would go unseen: install cacheplugin first")
	}
	if query := db.Callback().Query().Get("gorm:query"); reflect.ValueOf(query).Pointer() != reflect.ValueOf(gormcallbacks.Query).Pointer() {
		return nil, errors.New("another plugin has replaced gorm:query, and hits would skip it: install cacheplugin first")
	}
	if db.Statement.ConnPool != db.ConnPool {
		return nil, errors.New("the handle is a transaction or a pinned connection: call Use on the one that gorm.Open returned")
	}
	return Pool(db)
}

var errSharding = errors.New("it cannot work with the sharding plugin, which rewrites statements after the cache has read them")

// Pool returns the *sql.DB that db was opened on.
func Pool(db *gorm.DB) (*sql.DB, error) {
	inner, _ := unwrap(db.ConnPool)
	user, ok := inner.(*sql.DB)
	if !ok {
		return nil, fmt.Errorf("the connection pool is a %T, and commits can only be seen on a *sql.DB", inner)
	}
	return user, nil
}

// EngineOf returns the cache under db, or nil if it has none.
func EngineOf(db *gorm.DB) *engine.Engine {
	inner, _ := unwrap(db.ConnPool)
	if p, ok := inner.(*pool); ok {
		return p.session.engine
	}
	return nil
}

// New returns an adapter with no handle yet.
func New() *Adapter { return &Adapter{replay: openReplay()} }

// Attach puts the cache under db, whose pool is user. The first pool attached is
// the one that fills the cache. A nil engine is a database that nobody caches.
func (a *Adapter) Attach(db *gorm.DB, user *sql.DB, e *engine.Engine, sharing Sharing) error {
	if err := a.register(db); err != nil {
		return err
	}
	found, ok := a.pools.Load(user)
	if !ok {
		found = a.newPool(user, e, sharing)
		a.pools.Store(user, found)
	}
	p := found.(*pool)
	if a.root == nil {
		a.root = p
	}
	if e == nil {
		return nil
	}

	// PreparedStmtDB stays outermost, as GORM looks for it there. What it has
	// prepared so far belongs to the user's pool, and would go around ours.
	for _, prepared := range preparedPools(db) {
		prepared.ConnPool = p
		prepared.Close()
	}
	if _, prepared := db.ConnPool.(*gorm.PreparedStmtDB); !prepared {
		db.ConnPool, db.Statement.ConnPool = p, p
	}
	return nil
}

// preparedPools finds the statement caches of db. That of Session{PrepareStmt: true}
// is private, and asking for it would start one, with a goroutine that never ends.
func preparedPools(db *gorm.DB) (pools []*gorm.PreparedStmtDB) {
	if prepared, ok := db.ConnPool.(*gorm.PreparedStmtDB); ok {
		pools = append(pools, prepared)
	}
	if field := reflect.ValueOf(db.Config).Elem().FieldByName("cacheStore"); field.IsValid() && field.Type() == reflect.TypeFor[*sync.Map]() {
		own, _ := unwrap(db.ConnPool)
		for _, value := range (*sync.Map)(field.UnsafePointer()).Range {
			if prepared, ok := value.(*gorm.PreparedStmtDB); ok && prepared.ConnPool == own {
				pools = append(pools, prepared)
			}
		}
	}
	return pools
}

func (a *Adapter) register(db *gorm.DB) error {
	c, b := db.Callback(), new(builder)
	return errors.Join(
		c.Query().Replace("gorm:query", func(db *gorm.DB) { a.query(b, db) }),
		c.Row().Replace("gorm:row", a.tapRow(c.Row().Get("gorm:row"))),
		c.Raw().Replace("gorm:raw", a.tapWrite(c.Raw().Get("gorm:raw"))),
		c.Create().Replace("gorm:create", a.tapWrite(c.Create().Get("gorm:create"))),
		c.Update().Replace("gorm:update", a.tapWrite(c.Update().Get("gorm:update"))),
		c.Delete().Replace("gorm:delete", a.tapWrite(c.Delete().Get("gorm:delete"))),
	)
}

// Close frees the adapter's own pools. Its handles go on working, on the user's
// pool, where each transaction is treated as a caller's own.
func (a *Adapter) Close() {
	if a.closed.Swap(true) {
		return
	}
	_ = a.replay.Close() // neither holds a connection of its own
	for _, found := range a.pools.Range {
		if p := found.(*pool); p.front != nil {
			_ = p.front.Close()
		}
	}
}
