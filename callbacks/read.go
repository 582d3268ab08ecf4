package callbacks

import (
	"context"
	"database/sql"
	"strings"

	"gorm.io/gorm"

	"github.com/cacheplugin/cacheplugin/internal/engine"
	"github.com/cacheplugin/cacheplugin/internal/postgres/plan"
	"github.com/cacheplugin/cacheplugin/internal/rowset"
	"github.com/cacheplugin/cacheplugin/internal/store"
)

// query replaces gorm:query, and does as that does with rows from the cache.
func (a *Adapter) query(b *builder, db *gorm.DB) {
	if db.Error != nil {
		return
	}
	repeated := b.build(db)
	if db.DryRun || db.Error != nil || refusesCompany(db) {
		return
	}
	stmt := db.Statement
	result, conn, err := a.read(stmt, stmt.ConnPool, repeated, stmt.SQL.String(), stmt.Vars)
	if err == nil && (conn != nil || result.Rest != nil || !fill(db, result.Rows)) {
		var rows *sql.Rows
		if conn != nil {
			rows, err = conn.QueryContext(stmt.Context, stmt.SQL.String(), stmt.Vars...)
		} else { // a context that can end would cost a goroutine
			rows, err = a.replayRows(context.Background(), result.Rows.Replay(result.Rest))
		}
		if err == nil {
			defer func() { _ = db.AddError(rows.Close()) }()
			gorm.Scan(rows, db, 0)
		}
	}
	if err != nil {
		_ = db.AddError(err)
	} else if stmt.Result != nil {
		stmt.Result.RowsAffected = db.RowsAffected
	}
}

// read answers a statement through the cache, or returns where to send it.
func (a *Adapter) read(stmt *gorm.Statement, given gorm.ConnPool, repeated *template, query string, args []any) (result store.Result, _ gorm.ConnPool, _ error) {
	r, ctx := a.route(given), stmt.Context
	e := r.pool.session.engine
	if e == nil {
		return store.Result{}, given, nil
	}
	q := a.newQuery(&r, stmt, e.Review(ctx, repeated.planBy(e, query)), args)
	if e.Observed() {
		defer func() { e.Report(ctx, &q, result) }()
	}
	switch {
	case q.Write != plan.None:
	case q.Bypass != "":
		q.Count(q.Bypass)
	case r.bypass != "":
		q.Count(r.bypass)
	case ctx.Err() == nil && !IsClosed(r.pool.DB): // else the pool has the right error
		if result, err := e.Read(ctx, &q); err != nil || result.Rows != nil {
			return result, nil, err
		}
	}
	if q.Write != plan.None || q.ChangesSession {
		return store.Result{}, r.conn, nil
	}
	return store.Result{}, r.reader, nil
}

func (a *Adapter) newQuery(r *route, stmt *gorm.Statement, st *engine.Statement, args []any) engine.Query {
	q := engine.Query{Statement: st, Args: args, Prepared: r.prepared, Options: optionsOf(stmt), Primary: r.reader, Chosen: r.reader}
	if r.pool != a.root {
		q.Primary, q.Prepared = a.root.DB, false
		if r.bypass == "" && r.pool.sharing == ShareUnscoped && st.NeedsScope {
			r.bypass = engine.OtherPool
		}
	}
	return q
}

// tapRow puts the cache under gorm:row, which serves Row, Rows and Scan.
func (a *Adapter) tapRow(callback func(*gorm.DB)) func(*gorm.DB) {
	return func(db *gorm.DB) {
		if db.Error != nil || db.DryRun || refusesCompany(db) {
			callback(db)
			return
		}
		runOn(db, &rowTap{db.Statement.ConnPool, a, db.Statement}, callback)
	}
}

type rowTap struct {
	gorm.ConnPool
	adapter *Adapter
	stmt    *gorm.Statement
}

func (t *rowTap) read(query string, args []any) (store.Result, gorm.ConnPool, error) {
	// The Migrator learns a table's column types from this probe.
	_, filtered := t.stmt.Clauses["WHERE"]
	if t.stmt.Schema == nil && !filtered && strings.HasPrefix(query, "SELECT * FROM ") && strings.HasSuffix(query, " LIMIT $1") &&
		len(args) > 0 && args[len(args)-1] == 1 {
		return store.Result{}, t.adapter.route(t.ConnPool).conn, nil
	}
	result, conn, err := t.adapter.read(t.stmt, t.ConnPool, nil, query, args)
	if result.Origin == store.Filter && len(result.Rows.Header.Columns) == 0 { // the caller may ask for them
		return store.Result{}, t.adapter.route(t.ConnPool).conn, nil
	}
	return result, conn, err
}

func (t *rowTap) QueryContext(ctx context.Context, query string, args ...any) (*sql.Rows, error) {
	result, conn, err := t.read(query, args)
	switch {
	case err != nil:
		return nil, err
	case conn != nil:
		return conn.QueryContext(ctx, query, args...)
	}
	return t.adapter.replayRows(ctx, result.Rows.Replay(result.Rest))
}

func (t *rowTap) QueryRowContext(ctx context.Context, query string, args ...any) *sql.Row {
	result, conn, err := t.read(query, args)
	switch {
	case err != nil:
		return t.adapter.replayRow(nil, err)
	case conn == nil:
		return t.adapter.replayRow(result.Rows.Replay(result.Rest), nil)
	}
	if _, prepared := unwrap(conn); !prepared {
		return conn.QueryRowContext(ctx, query, args...)
	}
	// Where preparing fails, as in a failed transaction, GORM returns a Row that panics.
	// A statement that has only ever hit is not prepared yet, though it would have been.
	rows, err := conn.QueryContext(ctx, query, args...)
	if err != nil {
		return t.adapter.replayRow(nil, err)
	}
	return t.adapter.replayRow(rowset.Live(rows), nil)
}

// Explain says what would become of the statement that a dry run has built.
func (a *Adapter) Explain(stmt *gorm.Statement) engine.Explanation {
	r, query := a.route(stmt.ConnPool), stmt.SQL.String()
	e := r.pool.session.engine
	if e == nil {
		return engine.Explanation{SQL: query, Reason: string(engine.OtherPool)}
	}
	q := a.newQuery(&r, stmt, e.Plan(query), stmt.Vars)
	return e.Explain(stmt.Context, &q, r.bypass)
}
