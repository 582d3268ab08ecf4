package callbacks

import (
	"context"
	"database/sql/driver"
	"io"

	"github.com/cacheplugin/cacheplugin/consistency"
	"github.com/cacheplugin/cacheplugin/internal/engine"
	"github.com/cacheplugin/cacheplugin/internal/postgres"
	"github.com/cacheplugin/cacheplugin/internal/postgres/plan"
	"github.com/cacheplugin/cacheplugin/internal/rowset"
)

// execute sends a write and adds what it wrote to changes, unless that is nil.
// When the statement is over, which with rows may be after execute has returned,
// it calls finish, once, and reports the error that finish returns.
func (s *session) execute(ctx context.Context, st *engine.Statement, c call, changes *consistency.Changes, finish func(error) error) (outcome, error) {
	w := &written{st: st, changes: changes, finish: finish}
	if changes != nil && !changes.Everything() && s.engine.Observable(st) && (len(c.args) == 0 || !postgres.IsOption(c.args[0])) {
		w.observer, w.hidden = st.Observe(), st.Extra
		c.sql, c.prepared = st.Returning, c.prepared && !s.engine.DriverPrepares()
	}
	if w.observer == nil && !c.wantRows {
		result, err := s.sendExec(ctx, c)
		if err = w.end(err); err != nil {
			return outcome{}, err
		}
		return outcome{result: result}, nil
	}

	var err error
	if w.Source, err = s.sendQuery(ctx, c); err != nil {
		return outcome{}, w.end(err)
	}
	w.row = make([]driver.Value, len(w.Source.Columns()))
	if c.wantRows && (w.observer == nil || st.HasReturning) {
		return outcome{rows: w}, nil
	}
	// The caller expects no rows: all that came back is ours.
	if err := w.Close(); err != nil {
		return outcome{}, err
	}
	return outcome{result: driver.RowsAffected(w.rows), rows: rowset.None.Replay(nil)}, nil
}

// written is the rows of a write, without the columns that were added to observe it.
type written struct {
	rowset.Source
	st       *engine.Statement
	changes  *consistency.Changes
	observer *plan.Observer
	hidden   int
	finish   func(error) error

	row   []driver.Value
	rows  int64
	ended bool
}

func (w *written) Columns() []rowset.Column {
	return w.Source.Columns()[:max(len(w.row)-w.hidden, 0)]
}

func (w *written) Next(row []driver.Value) error {
	if w.ended {
		return io.EOF
	}
	err := w.Source.Next(w.row)
	if err == nil {
		if w.rows++; w.observer != nil {
			w.observer.Row(w.row[len(w.row)-w.hidden:])
		}
		copy(row, w.row)
		return nil
	}
	if closeErr := w.Source.Close(); rowset.IsEnd(err) {
		err = closeErr
	}
	if err = w.end(err); err != nil {
		return err
	}
	return io.EOF
}

// Close reads to the end: the rows that the caller did not want were written too.
func (w *written) Close() error {
	for {
		if err := w.Next(nil); rowset.IsEnd(err) {
			return nil
		} else if err != nil {
			return err
		}
	}
}

func (w *written) end(err error) error {
	w.ended = true
	switch {
	case w.changes == nil:
	case w.observer != nil && err == nil:
		w.observer.Done(w.changes)
	case w.observer == nil || !postgres.Settled(err): // a single statement that failed wrote nothing
		w.st.Unobserved(w.changes)
	}
	return w.finish(err)
}
