package cacheplugin

import (
	"cmp"
	"context"
	"fmt"
	"reflect"
	"time"

	"gorm.io/gorm"
	"gorm.io/gorm/clause"
	"gorm.io/gorm/schema"

	"github.com/cacheplugin/cacheplugin/callbacks"
	"github.com/cacheplugin/cacheplugin/internal/engine"
	"github.com/cacheplugin/cacheplugin/internal/wait"
)

// WarmOptions set up a warm-up. A zero value is the default.
type WarmOptions struct {
	// BatchSize is how many rows, or sets of arguments, make a batch: 500, and at most 5,000.
	BatchSize int
	// Progress is called after each batch. A table's total is its size at the start.
	Progress func(done, total int)
}

func (o *WarmOptions) batchSize() (int, error) {
	if err := within("WarmOptions.BatchSize", o.BatchSize, 5000); err != nil {
		return 0, fmt.Errorf("cacheplugin: %w", err)
	}
	return cmp.Or(o.BatchSize, 500), nil
}

func (o *WarmOptions) report(done, total int) {
	if o.Progress != nil {
		o.Progress(done, max(done, total))
	}
}

// Warm loads every row of a model into memory and Redis, in place of whatever is cached,
// with two statements a batch. Then db.First(&row, id), db.First(&row, "id = ?", id) and
// the repository's Get and GetMany hit, in every process.
//
// Other processes keep what they have in memory: after writing without the plugin,
// call [Plugin.Invalidate] first.
func (p *Plugin) Warm(ctx context.Context, model any, options WarmOptions) error {
	in, err := p.active()
	if in == nil {
		return err
	}
	size, err := options.batchSize()
	if err != nil {
		return err
	}
	db := in.db.Session(&gorm.Session{NewDB: true, Context: ctx, SkipHooks: true})
	stmt := gorm.Statement{DB: db}
	if err := stmt.Parse(model); err != nil {
		return fmt.Errorf("cacheplugin: Warm needs a model, and %T is none: %w", model, err)
	}
	if len(stmt.Schema.PrimaryFields) != 1 {
		return fmt.Errorf("cacheplugin: table %s cannot be warmed, as its primary key is not one column", stmt.Schema.Table)
	}
	w := tableWarming{in.engine, db, stmt.Schema, engine.Priming{Column: stmt.Quote(clause.PrimaryColumn)}}
	w.priming.Spellings = []string{w.priming.Column, "id"}
	if err := w.run(ctx, size, &options); err != nil {
		return fmt.Errorf("cacheplugin: warming %s: %w", stmt.Schema.Table, err)
	}
	return nil
}

type tableWarming struct {
	engine  *engine.Engine
	db      *gorm.DB
	model   *schema.Schema
	priming engine.Priming
}

func (w *tableWarming) run(ctx context.Context, size int, options *WarmOptions) error {
	uncached := w.db.Clauses(skip).Model(reflect.New(w.model.ModelType).Interface()).Session(&gorm.Session{})
	var total int64
	if options.Progress != nil {
		if err := uncached.Count(&total).Error; err != nil {
			return err
		}
	}
	key := w.model.PrimaryFields[0]
	for done, rest := 0, uncached; ; {
		page := reflect.New(reflect.SliceOf(key.IndirectFieldType))
		err := rest.Order(clause.OrderByColumn{Column: clause.PrimaryColumn}).Limit(size).Pluck(key.DBName, page.Interface()).Error
		if err != nil || page.Elem().Len() == 0 {
			return err
		}
		ids := make([]any, page.Elem().Len())
		for i := range ids {
			ids[i] = page.Elem().Index(i).Interface()
		}
		if err := w.loadPatiently(ctx, ids); err != nil {
			return err
		}
		done += len(ids)
		if options.report(done, int(total)); len(ids) < size {
			return nil
		}
		rest = uncached.Where(clause.Gt{Column: clause.PrimaryColumn, Value: ids[len(ids)-1]})
	}
}

// loadPatiently keeps one slow reply from Redis, or a passing fence, from ending a long warm-up.
func (w *tableWarming) loadPatiently(ctx context.Context, ids []any) error {
	const attempts, pause = 12, 250 * time.Millisecond
	for attempt := 1; ; attempt++ {
		if err := w.load(ctx, ids); err == nil || attempt == attempts || ctx.Err() != nil {
			return err
		}
		_ = wait.Sleep(ctx, pause) // the next attempt looks at ctx
	}
}

// load reads one batch as the repository's GetMany does.
func (w *tableWarming) load(ctx context.Context, ids []any) error {
	reload, err := w.engine.Reload(ctx)
	if err != nil {
		return err
	}
	priming := w.priming
	prime := callbacks.Option(func(o *engine.Options) { reload(o); o.Rowwise, o.Priming = true, &priming })
	read := func(db *gorm.DB) *gorm.DB {
		rows := reflect.New(reflect.SliceOf(w.model.ModelType)).Interface()
		return db.Where(clause.IN{Column: clause.PrimaryColumn, Values: ids}).Find(rows)
	}
	if err := read(w.db.Clauses(prime)).Error; err != nil || priming.Done {
		return cmp.Or(err, priming.Err)
	}
	if why, err := Explain(w.db, read); err == nil && !why.Cached {
		return fmt.Errorf("its reads are not cached: %s: %s", why.Reason, why.Detail)
	}
	return fmt.Errorf("a batch was not cached; that takes a serving cache, an integer, uuid or text key, and %d rows to fit the size limit", len(ids))
}
