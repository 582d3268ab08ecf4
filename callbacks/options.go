package callbacks

import (
	"context"
	"sync"
	"unsafe"

	"gorm.io/gorm"
	"gorm.io/gorm/clause"

	"github.com/cacheplugin/cacheplugin/internal/engine"
)

const optionsSetting = "cacheplugin:options"

// An Option changes how reads are cached. As a value for db.Clauses it applies to
// one statement and its preloads, and adds nothing to the SQL.
type Option func(*engine.Options)

// Build implements clause.Expression.
func (Option) Build(clause.Builder) {}

// ModifyStatement implements gorm.StatementModifier.
func (o Option) ModifyStatement(stmt *gorm.Statement) {
	earlier, _ := stmt.Settings.Load(optionsSetting)
	stmt.Settings.Store(optionsSetting, o.after(earlier))
}

type optionsKey struct{}

// In returns a context under which the option applies to every read, before those of the statement.
func (o Option) In(ctx context.Context) context.Context {
	return context.WithValue(ctx, optionsKey{}, o.after(ctx.Value(optionsKey{})))
}

func (o Option) after(stored any) Option {
	earlier, ok := stored.(Option)
	if !ok {
		return o
	}
	return func(options *engine.Options) {
		earlier(options)
		o(options)
	}
}

var noOptions engine.Options

// untouched reports whether m is still its zero value. The first look into it would allocate.
func untouched(m *sync.Map) bool {
	type bytes [unsafe.Sizeof(*m)]byte
	return *(*bytes)(unsafe.Pointer(m)) == bytes{}
}

func optionsOf(stmt *gorm.Statement) *engine.Options {
	inContext := stmt.Context.Value(optionsKey{})
	var inStatement any
	if !untouched(&stmt.Settings) {
		inStatement, _ = stmt.Settings.Load(optionsSetting)
	}
	if inContext == nil && inStatement == nil {
		return &noOptions
	}
	options := new(engine.Options)
	for _, stored := range [...]any{inContext, inStatement} {
		if option, ok := stored.(Option); ok {
			option(options)
		}
	}
	return options
}
