package cacheplugin

import (
	"errors"

	"gorm.io/gorm"

	"github.com/cacheplugin/cacheplugin/internal/engine"
)

// An Explanation says whether a statement is cached and under which tags, or why
// not and what would make it cacheable; for a write, what it invalidates.
type Explanation = engine.Explanation

// Explain builds a statement on db without running it, as db.ToSQL does, and says
// what the cache would do with it.
func Explain(db *gorm.DB, statement func(tx *gorm.DB) *gorm.DB) (Explanation, error) {
	p := From(db)
	if p == nil {
		return Explanation{}, errNotInstalled
	}
	built := statement(db.Session(&gorm.Session{DryRun: true, SkipDefaultTransaction: true}))
	if built.Error != nil && !errors.Is(built.Error, gorm.ErrDryRunModeUnsupported) {
		return Explanation{}, built.Error
	}
	if built.Statement.SQL.Len() == 0 {
		return Explanation{}, errors.New("cacheplugin: no statement was built; end the chain with a method such as Find")
	}
	in, err := p.active()
	if in == nil {
		return Explanation{SQL: built.Statement.SQL.String(), Reason: "disabled"}, err
	}
	return in.adapter.Explain(built.Statement), nil
}
