package callbacks

import (
	"database/sql/driver"
	"encoding/binary"
	"maps"
	"reflect"
	"slices"
	"sync"
	"time"

	"gorm.io/gorm"
	gormcallbacks "gorm.io/gorm/callbacks"
	"gorm.io/gorm/clause"
	"gorm.io/gorm/schema"

	"github.com/cacheplugin/cacheplugin/internal/engine"
)

// The most templates that a builder keeps, and the longest shape of one.
const (
	maxTemplates = 2048
	maxShapeSize = 1024
)

// A builder is a shortcut for GORM's BuildQuerySQL, which takes a third of a hit.
// For a statement made only of plain conditions, an order and a limit, it has GORM
// build the first of each shape, and repeats the outcome for the others: the same
// text, the same arguments, and the same clauses left on the statement.
type builder struct {
	mu        sync.RWMutex
	templates map[string]*template // by shape
}

type template struct {
	model      *schema.Schema // its address is in the shape, and must not be reused
	sql        string
	conditions []clause.Expression // what soft delete adds to WHERE
	clauses    []namedClause       // the others that were added
	number     int
}

type namedClause struct {
	name string
	clause.Clause
}

// build returns the template that it repeated, if any.
func (b *builder) build(db *gorm.DB) *template {
	stmt := db.Statement
	var buffer [256]byte
	s := shape{vars: stmt.Vars}
	text, ok := s.statement(buffer[:0], db)
	if !ok || len(text) > maxShapeSize {
		gormcallbacks.BuildQuerySQL(db)
		return nil
	}
	b.mu.RLock()
	t := b.templates[string(text)]
	b.mu.RUnlock()
	if t == nil {
		vars, before := slices.Clone(s.vars), maps.Clone(stmt.Clauses)
		gormcallbacks.BuildQuerySQL(db)
		if db.Error == nil && reflect.DeepEqual(vars, stmt.Vars) {
			b.learn(string(text), stmt, before, len(s.conditions))
		}
		return nil
	}

	stmt.SQL.WriteString(t.sql)
	stmt.Vars = s.vars
	if len(t.conditions) > 0 {
		stmt.Clauses["WHERE"] = clause.Clause{Name: "WHERE", Expression: clause.Where{Exprs: slices.Concat(s.conditions, t.conditions)}}
	}
	for i := range t.clauses {
		stmt.Clauses[t.clauses[i].name] = t.clauses[i].Clause
	}
	return t
}

// planBy returns the plan of query, which t has built unless it is nil.
func (t *template) planBy(e *engine.Engine, query string) *engine.Statement {
	if t == nil {
		return e.Plan(query)
	}
	return e.PlanNumbered(query, t.number)
}

func (b *builder) learn(key string, built *gorm.Statement, before map[string]clause.Clause, conditions int) {
	t := &template{model: built.Schema, sql: built.SQL.String()}
	for name, c := range built.Clauses {
		if where, ok := c.Expression.(clause.Where); ok {
			t.conditions = slices.Clone(where.Exprs[conditions:])
		} else if _, had := before[name]; !had {
			t.clauses = append(t.clauses, namedClause{name, c})
		}
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.templates == nil || len(b.templates) >= maxTemplates { // literals make shapes without end
		b.templates = map[string]*template{}
	}
	t.number = len(b.templates)
	b.templates[key] = t
}

// A shape spells out all about a statement that decides its text, and collects
// its arguments. Each method reports false at anything that it does not know.
type shape struct {
	vars       []any
	conditions []clause.Expression
}

var queryClauses = []string{"SELECT", "FROM", "WHERE", "GROUP BY", "ORDER BY", "LIMIT", "FOR"}

func isPlain(db *gorm.DB) bool {
	stmt := db.Statement
	if stmt.Schema == nil || stmt.Table == "" || stmt.TableExpr != nil || !stmt.ReflectValue.IsValid() || stmt.Distinct ||
		stmt.SQL.Len()+len(stmt.Vars)+len(stmt.Selects)+len(stmt.Omits)+len(stmt.Joins)+len(db.ClauseBuilders) > 0 ||
		!slices.Equal(stmt.BuildClauses, queryClauses) {
		return false
	}
	for _, added := range stmt.Schema.QueryClauses {
		if _, known := added.(gorm.SoftDeleteQueryClause); !known {
			return false
		}
	}
	if stmt.ReflectValue.Type() == stmt.Schema.ModelType { // a key in the destination becomes a condition
		for _, field := range stmt.Schema.PrimaryFields {
			if index := field.StructField.Index; slices.Min(index) < 0 || !stmt.ReflectValue.FieldByIndex(index).IsZero() {
				return false // a negative index is an embedded pointer
			}
		}
	}
	return true
}

func (s *shape) statement(out []byte, db *gorm.DB) (_ []byte, ok bool) {
	if !isPlain(db) {
		return nil, false
	}
	stmt, seen := db.Statement, 0
	out = appendAddress(appendAddress(out, stmt.Schema), stmt.ReflectValue.Type())
	out = appendFlags(appendName(out, stmt.Table), stmt.Unscoped, db.QueryFields)
	for i, name := range [...]string{"WHERE", "ORDER BY", "LIMIT"} {
		c, has := stmt.Clauses[name]
		if !has {
			continue
		}
		seen++
		if c.Builder != nil || c.BeforeExpression != nil || c.AfterNameExpression != nil || c.AfterExpression != nil {
			return nil, false
		}
		out = appendName(append(out, byte(i)), c.Name)
		switch e := c.Expression.(type) {
		case clause.Where:
			s.conditions = e.Exprs
			out, ok = s.all(out, e.Exprs)
			ok = ok && name == "WHERE" && c.Name == name
		case clause.OrderBy:
			out, ok = binary.AppendUvarint(out, uint64(len(e.Columns))), e.Expression == nil && name == "ORDER BY"
			for _, by := range e.Columns {
				out = appendFlags(appendColumn(out, by.Column), by.Desc, by.Reorder)
			}
		case clause.Limit:
			limited := e.Limit != nil && *e.Limit >= 0
			if out, ok = appendFlags(out, limited, e.Offset > 0), name == "LIMIT"; limited {
				s.vars = append(s.vars, *e.Limit)
			}
			if e.Offset > 0 {
				s.vars = append(s.vars, e.Offset)
			}
		default:
			ok = false
		}
		if !ok {
			return nil, false
		}
	}
	return out, seen == len(stmt.Clauses)
}

func (s *shape) all(out []byte, conditions []clause.Expression) (_ []byte, ok bool) {
	out = binary.AppendUvarint(out, uint64(len(conditions)))
	for _, condition := range conditions {
		switch c := condition.(type) {
		case clause.IN:
			out, ok = s.comparison(append(out, 'I'), c.Column, c.Values)
		case clause.Eq:
			_, valuer := c.Value.(driver.Valuer) // it may stand for NULL
			out, ok = s.comparison(append(out, '='), c.Column, []any{c.Value})
			ok = ok && !valuer
		case clause.Expr:
			out, ok = s.comparison(appendFlags(append(out, '?'), c.WithoutParentheses, false), c.SQL, c.Vars)
		case clause.AndConditions:
			out, ok = s.all(append(out, '&'), c.Exprs)
		default:
			ok = false
		}
		if !ok {
			return nil, false
		}
	}
	return out, true
}

func (s *shape) comparison(out []byte, subject any, values []any) ([]byte, bool) {
	switch subject := subject.(type) {
	case string:
		out = appendName(append(out, 's'), subject)
	case clause.Column:
		out = appendColumn(append(out, 'c'), subject)
	default:
		return nil, false
	}
	for _, value := range values {
		switch value.(type) {
		case int, int64, uint, uint64, int32, uint32, string, bool, float64, time.Time:
		case gorm.Valuer, clause.Expression:
			return nil, false
		case driver.Valuer:
			if kind := reflect.TypeOf(value).Kind(); kind != reflect.Array && kind != reflect.Struct {
				return nil, false
			}
		default:
			return nil, false
		}
	}
	s.vars = append(s.vars, values...)
	return binary.AppendUvarint(out, uint64(len(values))), true
}

func appendAddress(out []byte, pointer any) []byte {
	return binary.LittleEndian.AppendUint64(out, uint64(reflect.ValueOf(pointer).Pointer()))
}

func appendName(out []byte, name string) []byte {
	return append(binary.AppendUvarint(out, uint64(len(name))), name...)
}

func appendColumn(out []byte, c clause.Column) []byte {
	return appendFlags(appendName(appendName(appendName(out, c.Table), c.Name), c.Alias), c.Raw, false)
}

func appendFlags(out []byte, first, second bool) []byte {
	var flags byte
	if first {
		flags |= 1
	}
	if second {
		flags |= 2
	}
	return append(out, flags)
}
