package cacheplugin

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"time"

	"gorm.io/gorm"

	"github.com/cacheplugin/cacheplugin/callbacks"
	"github.com/cacheplugin/cacheplugin/internal/engine"
	"github.com/cacheplugin/cacheplugin/internal/jobs"
	"github.com/cacheplugin/cacheplugin/internal/store"
)

// A Query is a function of reads that the plugin can run by itself, to warm it, to
// keep it warm, or to rebuild it for a caller who could not wait. A is its arguments
// and R its result. What is cached is its statements, which any caller shares.
type Query[A, R any] struct {
	name string
	db   *gorm.DB
	run  func(*gorm.DB, A) (R, error)
	in   *installation // nil if the plugin is disabled
}

// Register names a query, which must mean the same in every process. run must only
// read, through the handle that it is given, and return the errors that it gets. A is
// plain data that survives JSON; struct{} will do for no arguments.
//
// From its first query on, a process looks for queued rebuilds twice a second.
func Register[A, R any](db *gorm.DB, name string, run func(db *gorm.DB, args A) (R, error)) (*Query[A, R], error) {
	p := From(db)
	if p == nil {
		return nil, errNotInstalled
	}
	in, err := p.active()
	if err != nil {
		return nil, err
	}
	q := &Query[A, R]{name, db.WithContext(context.Background()), run, in}
	_, inTransaction := db.Statement.ConnPool.(gorm.TxCommitter)
	switch err = jobs.CheckArguments(reflect.TypeFor[A]()); {
	case err != nil:
	case name == "" || run == nil:
		err = errors.New("it needs a name and a function")
	case inTransaction:
		err = errors.New("the handle is a transaction, whose reads are not cached")
	case in != nil && !in.jobs.Handle(name, q.rebuild):
		err = errors.New("it is registered already")
	}
	if err != nil {
		return nil, q.named(err)
	}
	return q, nil
}

// Get runs the query.
func (q *Query[A, R]) Get(ctx context.Context, args A) (R, error) {
	return q.run(q.db.WithContext(ctx), args)
}

var impatient callbacks.Option = func(o *engine.Options) { o.Impatient = true }

// GetOr is [Query.Get] for a caller who would rather have fallback than load for itself,
// once it has waited Config.LockWait for another's load. fellBack marks that value, which
// is never cached. The rebuild then goes to a queue in Redis that any process works off,
// with none of the values of ctx; so under a Config.Scope it is left to the next caller.
func (q *Query[A, R]) GetOr(ctx context.Context, args A, fallback R) (result R, fellBack bool, err error) {
	if result, err = q.Get(impatient.In(ctx), args); !errors.Is(err, store.ErrBusy) || q.in == nil {
		return result, false, err
	}
	if scope := q.in.config.Scope; scope == nil || scope(ctx) == "" {
		if encoded, err := json.Marshal(args); err == nil { // NaN, say, has no job
			q.in.jobs.Add(ctx, q.name, encoded)
		}
	}
	return fallback, true, nil
}

// KeepWarm reloads the query in the background after each write to what it read, once
// its entries are every old, and before they expire, until ctx ends or the plugin is
// closed. It returns at once. However many processes keep a query warm, one loads it.
//
// A caller who comes between a write and the reload loads, or waits for the load, as usual.
func (q *Query[A, R]) KeepWarm(ctx context.Context, args A, every time.Duration) error {
	if every <= 0 {
		return q.named(fmt.Errorf("the time between reloads is %v, and must be positive", every))
	}
	if q.in != nil {
		q.in.engine.KeepWarm(ctx, q.name, min(every, maxDuration), func(ctx context.Context, option func(*engine.Options)) error {
			return q.load(ctx, option, args)
		})
	}
	return nil
}

// Warm loads the query for each of args in turn, in place of whatever is cached.
func (q *Query[A, R]) Warm(ctx context.Context, args []A, options WarmOptions) error {
	size, err := options.batchSize()
	if err != nil || q.in == nil {
		return err
	}
	for i := range args {
		reload, err := q.in.engine.Reload(ctx)
		if err != nil {
			return err
		}
		var trail engine.Trail
		if err := q.load(ctx, func(o *engine.Options) { reload(o); o.Trail = &trail }, args[i]); err != nil {
			return q.named(err)
		}
		if i == 0 && !trail.Cached() {
			return q.named(errors.New("none of its reads is cached; Explain says why"))
		}
		if done := i + 1; done%size == 0 || done == len(args) {
			options.report(done, len(args))
		}
	}
	return nil
}

func (q *Query[A, R]) rebuild(ctx context.Context, encoded []byte) error {
	var args A
	if err := json.Unmarshal(encoded, &args); err != nil {
		return err
	}
	return q.load(ctx, func(o *engine.Options) { o.Eager = true }, args)
}

// load runs the query for the cache's sake. No rows is a result like any other, and
// a panic would have no caller to recover it.
func (q *Query[A, R]) load(ctx context.Context, option callbacks.Option, args A) (err error) {
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("it panicked: %v", cause)
		}
	}()
	if _, err = q.Get(option.In(ctx), args); errors.Is(err, gorm.ErrRecordNotFound) {
		return nil
	}
	return err
}

func (q *Query[A, R]) named(err error) error {
	return fmt.Errorf("cacheplugin: query %q: %w", q.name, err)
}
