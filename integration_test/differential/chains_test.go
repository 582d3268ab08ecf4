package differential_test

import (
	"database/sql"

	"gorm.io/gorm"
	"gorm.io/gorm/clause"
)

// link adds one call to a chain. Many differ in one detail, which the plugin must
// notice wherever it repeats the SQL that GORM built for a similar chain.
func (k keys[K]) link(c *call, db *gorm.DB) *gorm.DB {
	level := c.IntN(3)
	switch c.IntN(12) {
	case 0:
		return db.Unscoped()
	case 1:
		return db.Order(clause.OrderByColumn{Column: clause.Column{Name: pick(c.Rand, "level", "name")}, Desc: c.oneIn(2), Reorder: c.oneIn(4)})
	case 2:
		return db.Limit(c.IntN(4) - 1)
	case 3:
		return db.Offset(c.IntN(3) - 1)
	case 4:
		return db.Where(map[string]any{pick(c.Rand, "level", "name_length"): pick[any](c.Rand, level, nil, []int{}, []int{level}, []int{level, 3})})
	case 5:
		return db.Where(pick(c.Rand, "level = ?", "level IN (?)", "level = ? OR level = 3"), pick[any](c.Rand, level, &level, gorm.Expr("? + 1", level)))
	case 6:
		return db.Where("email", pick[any](c.Rand, c.email(), sql.NullString{}, sql.NullString{String: c.email(), Valid: true}))
	case 7:
		return db.Where(clause.IN{Column: clause.PrimaryColumn, Values: []any{k.key(c), k.key(c)}[:c.IntN(3)]})
	case 8:
		return pick(c.Rand, db.Where, db.Or, db.Not)(c.db.Where("level >= ?", level).Where("mood", c.mood()))
	case 9:
		return db.Session(&gorm.Session{QueryFields: true})
	}
	return db
}

// Each chain is finished twice, because GORM leaves clauses on it that shape the second statement.
func (k keys[K]) chain(c *call) {
	db := c.db.Model(&owner[K]{})
	for range c.IntN(3) {
		db = k.link(c, db)
	}
	db = db.Order(clause.OrderByColumn{Column: clause.PrimaryColumn})
	for range 2 {
		dest := pick[any](c.Rand, &owner[K]{}, &owner[K]{ID: k.key(c)}, &[]owner[K]{}, &[]struct{ Name string }{}, &map[string]any{})
		c.done(pick(c.Rand, db.Find, db.Find, db.First, db.Last)(dest), dest)
	}
}

// dryRuns builds many chains, which is cheap enough to reach rare pairs of them.
func (k keys[K]) dryRuns(c *call) {
	for range 8 {
		k.chain(c.on(c.db.Session(&gorm.Session{DryRun: true})))
	}
}
