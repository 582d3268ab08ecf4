// Package repository gives a model typed methods. They are ordinary GORM calls, so
// hooks, scopes, soft deletes and other plugins apply, and they work the same with
// the cache plugin, without it, or with a disabled one.
//
// An id is always a value. A zero id is not a missing condition, and one that looks
// like SQL is not SQL.
package repository

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"

	"gorm.io/gorm"
	"gorm.io/gorm/clause"
	"gorm.io/gorm/schema"
)

// A Repository reads and writes the rows of the model T, whose primary key has the
// type ID. It is safe for concurrent use.
type Repository[T any, ID comparable] struct {
	db  *gorm.DB
	key key[ID]
}

// A Scope narrows a query, as in db.Scopes.
type Scope = func(*gorm.DB) *gorm.DB

// New returns the repository of T. The conditions, scopes, preloads and clauses that
// db has apply to all its calls, and so does its transaction. It does no I/O.
func New[T any, ID comparable](db *gorm.DB) (*Repository[T, ID], error) {
	model := reflect.TypeFor[T]()
	switch {
	case db == nil:
		return nil, errors.New("repository: the *gorm.DB is nil")
	case model.Kind() != reflect.Struct:
		return nil, fmt.Errorf("repository: the model %s is not a struct", model)
	}
	stmt := gorm.Statement{DB: db}
	if err := stmt.Parse(new(T)); err != nil {
		return nil, fmt.Errorf("repository: the model %s: %w", model, err)
	}
	k, err := keyOf[ID](stmt.Schema, db.Dialector)
	if err != nil {
		return nil, fmt.Errorf("repository: the model %s: %w", model, err)
	}
	return &Repository[T, ID]{db.WithContext(db.Statement.Context), k}, nil
}

// DB returns the repository's handle. In [Repository.Transaction] it is the
// transaction, on which [New] makes the repositories of other models.
func (r *Repository[T, ID]) DB() *gorm.DB { return r.db }

// Get returns the row with id, or gorm.ErrRecordNotFound.
func (r *Repository[T, ID]) Get(ctx context.Context, id ID) (T, error) {
	var row, none T
	id, possible := r.key.canonical(id)
	if !possible {
		return none, gorm.ErrRecordNotFound
	}
	if err := r.having(ctx, id).First(&row).Error; err != nil {
		return none, err
	}
	return row, nil
}

// Exists reports whether [Repository.Get] would find a row.
func (r *Repository[T, ID]) Exists(ctx context.Context, id ID) (bool, error) {
	id, possible := r.key.canonical(id)
	if !possible {
		return false, nil
	}
	tx := r.having(ctx, id).Clauses(clause.Select{Columns: []clause.Column{clause.PrimaryColumn}}).Limit(1)
	tx.Statement.SkipHooks, tx.Statement.Preloads = true, nil
	tx = tx.Find(new(T))
	return tx.RowsAffected > 0, tx.Error
}

// List returns the rows that scopes select, by primary key unless they order or group them.
func (r *Repository[T, ID]) List(ctx context.Context, scopes ...Scope) ([]T, error) {
	var rows []T
	if err := r.scoped(ctx, scopes...).Scopes(inKeyOrder).Find(&rows).Error; err != nil {
		return nil, err
	}
	return rows, nil
}

func inKeyOrder(tx *gorm.DB) *gorm.DB {
	_, ordered := tx.Statement.Clauses["ORDER BY"]
	if _, grouped := tx.Statement.Clauses["GROUP BY"]; ordered || grouped || tx.Statement.Distinct {
		return tx
	}
	return tx.Order(clause.OrderByColumn{Column: clause.PrimaryColumn})
}

// Count returns the number of rows that scopes select. It ignores their order, limit
// and offset, so the scopes of one page count all pages.
func (r *Repository[T, ID]) Count(ctx context.Context, scopes ...Scope) (count int64, err error) {
	tx := r.scoped(ctx).Model(new(T))
	for _, scope := range scopes { // GORM's Count would not see what they select or group
		tx = scope(tx)
	}
	err = tx.Scopes(unpaged).Count(&count).Error
	return count, err
}

func unpaged(tx *gorm.DB) *gorm.DB {
	tx = tx.Limit(-1).Offset(-1)
	delete(tx.Statement.Clauses, "ORDER BY")
	return tx
}

// Create inserts row, and fills in its generated values.
func (r *Repository[T, ID]) Create(ctx context.Context, row *T) error {
	if row == nil {
		return errNilRow
	}
	return r.scoped(ctx).Create(row).Error
}

var errNilRow = errors.New("repository: the row is nil")

// Update writes the named fields of row, zero values too, to the row with its id.
// With no names it writes those that the handle selects, or else all but a zero
// creation time. It never inserts, leaves associations alone, and returns
// gorm.ErrRecordNotFound if there is no such row.
func (r *Repository[T, ID]) Update(ctx context.Context, row *T, fields ...string) error {
	if row == nil {
		return errNilRow
	}
	value := reflect.ValueOf(row).Elem()
	columns, err := r.columnsToUpdate(ctx, value, fields)
	if err != nil {
		return err
	}
	id, present := r.key.of(ctx, value)
	if _, possible := r.key.canonical(id); !present || !possible {
		return gorm.ErrRecordNotFound
	}
	tx := r.having(ctx, id).Model(row).Select(columns)
	tx.Statement.Omits = append(slices.Clip(tx.Statement.Omits), clause.Associations)
	return affected(tx.Updates(row))
}

func (r *Repository[T, ID]) columnsToUpdate(ctx context.Context, row reflect.Value, names []string) (columns []string, err error) {
	model := r.key.field.Schema
	writable := func(f *schema.Field) bool { return f != nil && f.DBName != "" && f.Updatable && !f.PrimaryKey }
	for _, name := range names {
		field := model.LookUpField(name)
		if !writable(field) {
			return nil, fmt.Errorf("repository: %s has no field %q that can be updated", model.Name, name)
		}
		columns = append(columns, field.DBName)
	}
	if len(columns) > 0 {
		return columns, nil
	}
	if selected := r.db.Statement.Selects; len(selected) > 0 { // the others were never read
		return selected, nil
	}
	for _, field := range model.FieldsByDBName {
		if _, zero := field.ValueOf(ctx, row); writable(field) && (field.AutoCreateTime == 0 || !zero) {
			columns = append(columns, field.DBName)
		}
	}
	if len(columns) == 0 {
		return nil, fmt.Errorf("repository: %s has no field that can be updated", model.Name)
	}
	return columns, nil
}

// Delete deletes the row with id, softly if T has a gorm.DeletedAt. It returns
// gorm.ErrRecordNotFound if there is no such row. Hooks see a T with only its id.
func (r *Repository[T, ID]) Delete(ctx context.Context, id ID) error {
	id, possible := r.key.canonical(id)
	if !possible {
		return gorm.ErrRecordNotFound
	}
	row := new(T)
	if err := r.key.field.Set(ctx, reflect.ValueOf(row).Elem(), id); err != nil {
		return err
	}
	return affected(r.having(ctx, id).Delete(row))
}

func affected(tx *gorm.DB) error {
	if tx.Error == nil && tx.RowsAffected == 0 {
		return gorm.ErrRecordNotFound
	}
	return tx.Error
}

// Transaction runs work with a repository in a transaction, which commits unless
// work fails or panics. Inside another transaction it is a savepoint.
func (r *Repository[T, ID]) Transaction(ctx context.Context, work func(tx *Repository[T, ID]) error) error {
	return r.db.WithContext(ctx).Transaction(func(tx *gorm.DB) error {
		return work(&Repository[T, ID]{tx.WithContext(ctx), r.key})
	})
}

// scoped starts a statement. WithContext would copy it twice, and GORM's config too.
func (r *Repository[T, ID]) scoped(ctx context.Context, scopes ...Scope) *gorm.DB {
	tx := r.db.Scopes(scopes...)
	tx.Statement.Context = ctx
	return tx
}

// having starts a statement on the rows with ids. It is a scope, to come after the
// handle's own: an OR among their conditions must not reach past the ids.
func (r *Repository[T, ID]) having(ctx context.Context, ids ...any) *gorm.DB {
	return r.scoped(ctx, func(tx *gorm.DB) *gorm.DB {
		tx = tx.Clauses()
		conditions := []clause.Expression{clause.IN{Column: clause.PrimaryColumn, Values: ids}}
		where := tx.Statement.Clauses["WHERE"]
		if earlier, ok := where.Expression.(clause.Where); ok && len(earlier.Exprs) > 0 {
			conditions = append(conditions, parenthesized(earlier.Exprs))
		}
		where.Name, where.Expression = "WHERE", clause.Where{Exprs: conditions}
		tx.Statement.Clauses["WHERE"] = where
		return tx
	})
}

type parenthesized []clause.Expression

func (p parenthesized) Build(builder clause.Builder) {
	_ = builder.WriteByte('(')                          // it writes to memory
	clause.Where{Exprs: slices.Clone(p)}.Build(builder) // which may reorder them
	_ = builder.WriteByte(')')
}
