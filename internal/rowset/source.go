package rowset

import (
	"database/sql"
	"database/sql/driver"
	"io"
)

// A Source is a result that is being read. Next returns io.EOF at its end.
type Source interface {
	Columns() []Column
	Next(row []driver.Value) error
	Close() error
}

// Live reads rows with their values exactly as the driver gave them.
func Live(rows *sql.Rows) Source {
	types, _ := rows.ColumnTypes() // if the rows are closed, Next has the error
	l := &live{rows: rows, columns: describe(types), cells: make([]cell, len(types)), targets: make([]any, len(types))}
	for i := range l.cells {
		l.targets[i] = &l.cells[i]
	}
	return l
}

type live struct {
	rows    *sql.Rows
	columns []Column
	cells   []cell
	targets []any
}

type cell struct{ value driver.Value }

func (c *cell) Scan(value any) error {
	c.value = value
	return nil
}

func (l *live) Columns() []Column { return l.columns }
func (l *live) Close() error      { return l.rows.Close() }

func (l *live) Next(row []driver.Value) error {
	if !l.rows.Next() {
		if err := l.rows.Err(); err != nil {
			return err
		}
		return io.EOF
	}
	if err := l.rows.Scan(l.targets...); err != nil {
		return err
	}
	for i := range row {
		row[i] = l.cells[i].value
	}
	return nil
}

// Replay reads the rows of the set and then, unless it is nil, those of rest.
func (s *Set) Replay(rest Source) Source {
	return &replay{columns: s.Header.Columns, reader: s.Reader(), left: s.Rows, rest: rest}
}

type replay struct {
	columns []Column
	reader  Reader
	left    int
	rest    Source
}

func (r *replay) Columns() []Column { return r.columns }

func (r *replay) Next(row []driver.Value) error {
	switch {
	case r.left > 0:
		r.left--
		for i := range row {
			row[i] = r.reader.Value(r.reader.Kind())
		}
		return nil
	case r.rest != nil:
		return r.rest.Next(row)
	}
	return io.EOF
}

func (r *replay) Close() error {
	if r.rest != nil {
		return r.rest.Close()
	}
	return nil
}

// resumed is a Source with a row, or an error, that was read ahead.
type resumed struct {
	Source
	row       []driver.Value
	err       error
	delivered bool
}

func (r *resumed) Next(row []driver.Value) error {
	if r.row != nil {
		copy(row, r.row)
		r.row = nil
		return nil
	}
	if r.err != nil {
		r.delivered = true
		return r.err
	}
	return r.Source.Next(row)
}

func (r *resumed) Close() error {
	if err := r.Source.Close(); r.err == nil {
		return err
	}
	if r.delivered {
		return nil
	}
	return r.err
}

// IsEnd reports whether err is the end of a Source, and not the error of a
// broken connection, which may wrap io.EOF.
func IsEnd(err error) bool { return err == io.EOF } //nolint:errorlint // as said
