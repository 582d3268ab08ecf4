package callbacks

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"reflect"

	"github.com/cacheplugin/cacheplugin/internal/rowset"
)

// The replay driver is the only way to make a *sql.Rows or a *sql.Row. Its one
// "query" takes a playback as its argument.
type replayDriver struct{ passive }

type playback struct {
	rows  rowset.Source
	err   error
	taken bool
}

func openReplay() *sql.DB {
	db := sql.OpenDB(replayDriver{})
	db.SetMaxIdleConns(maxFrontConnections)
	return db
}

func (d replayDriver) Connect(context.Context) (driver.Conn, error) { return d, nil }
func (d replayDriver) Open(string) (driver.Conn, error)             { return d, nil }
func (d replayDriver) Driver() driver.Driver                        { return d }
func (replayDriver) Close() error                                   { return nil }

func (replayDriver) QueryContext(_ context.Context, _ string, args []driver.NamedValue) (driver.Rows, error) {
	p := args[0].Value.(*playback)
	p.taken = true
	return asDriverRows(p.rows, p.err)
}

// play hands p to query. After Close it makes a pool for the one call; closing
// that leaves the rows readable.
func (a *Adapter) play(p *playback, query func(*sql.DB)) {
	if query(a.replay); !p.taken && a.closed.Load() {
		db := openReplay()
		query(db)
		_ = db.Close() // it holds no connection of its own
	}
	if !p.taken && p.rows != nil {
		_ = p.rows.Close() // the context's error is the one that is reported
	}
}

func (a *Adapter) replayRows(ctx context.Context, source rowset.Source) (rows *sql.Rows, err error) {
	p := &playback{rows: source}
	a.play(p, func(db *sql.DB) { rows, err = db.QueryContext(ctx, "", p) })
	return rows, err
}

func (a *Adapter) replayRow(source rowset.Source, err error) (row *sql.Row) {
	p := &playback{rows: source, err: err}
	a.play(p, func(db *sql.DB) { row = db.QueryRow("", p) })
	return row
}

func asDriverRows(source rowset.Source, err error) (driver.Rows, error) {
	if err != nil {
		return nil, err
	}
	return &driverRows{source, source.Columns()}, nil
}

type driverRows struct {
	rowset.Source
	columns []rowset.Column
}

// Columns returns a copy, because GORM renames columns in place.
func (r *driverRows) Columns() []string {
	names := make([]string, len(r.columns))
	for i := range r.columns {
		names[i] = r.columns[i].Name
	}
	return names
}

func (r *driverRows) ColumnTypeScanType(i int) reflect.Type   { return r.columns[i].ScanType }
func (r *driverRows) ColumnTypeDatabaseTypeName(i int) string { return r.columns[i].DatabaseType }

func (r *driverRows) ColumnTypeLength(i int) (int64, bool) {
	return r.columns[i].Length, r.columns[i].HasLength
}

func (r *driverRows) ColumnTypeNullable(i int) (nullable, ok bool) {
	return r.columns[i].Nullable, r.columns[i].HasNullable
}

func (r *driverRows) ColumnTypePrecisionScale(i int) (precision, scale int64, ok bool) {
	return r.columns[i].Precision, r.columns[i].Scale, r.columns[i].HasDecimals
}
