package differential_test

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"math/rand/v2"
	"reflect"
	"regexp"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"gorm.io/gorm"
	"gorm.io/gorm/logger"
)

// A call is one run of an operation, on one side.
type call struct {
	*rand.Rand
	*journal
	db     *gorm.DB
	peer   *gorm.DB // the other instance
	side   []handle
	recent []operation
	// A text that a connection has prepared ignores its protocol from then on. So where
	// that shows, plain GORM has one answer only if every statement is prepared, or none.
	mayPrepare, mustReconnect bool
}

// perform takes a panic as one more result, since GORM has some for odd destinations.
func (c call) perform(op operation) {
	defer func() {
		if cause := recover(); cause != nil {
			c.note(fmt.Errorf("panic: %v", cause))
		}
	}()
	c.Rand = newRand(op.seed)
	op.run(&c)
}

var errRowFailed = errors.New("the statement of a prepared Row failed")

// scanRow hides why a prepared statement failed: if that was in preparing it, plain
// GORM has lost the error, and returns a Row that panics.
func (c *call) scanRow(row *sql.Row, dest ...any) error {
	if c.db.PrepareStmt && (*row == sql.Row{} || row.Err() != nil) {
		return errRowFailed
	}
	return row.Scan(dest...)
}

func (c call) on(db *gorm.DB) *call {
	c.db = db
	return &c
}

// leavePrepared comes before work that goes around GORM's prepared statements.
func (c *call) leavePrepared() {
	if c.mustReconnect {
		reconnect(c.db)
	}
}

func reconnect(db *gorm.DB) {
	pool, _ := db.DB()
	pool.SetMaxIdleConns(0)
	pool.SetMaxIdleConns(2)
}

func (c *call) oneIn(n int) bool { return c.IntN(n) == 0 }

// A journal is all that a program can see of an operation.
type journal struct {
	Results    []result
	Statements []statement
}

type result struct {
	Values []any
	Error  string
	Failed bool
}

type statement struct{ SQL, Outcome string }

func (j *journal) done(db *gorm.DB, dest ...any) {
	j.note(db.Error, dest...)
	j.note(nil, db.RowsAffected)
}

func (j *journal) note(err error, values ...any) {
	r := result{Values: values}
	if err != nil {
		r.Error, r.Failed = describe(err), !errors.Is(err, gorm.ErrRecordNotFound) && !errors.Is(err, sql.ErrNoRows) && !errors.Is(err, errAbandoned)
		// After a failed conversion, GORM fills the other fields from whatever its pools hold.
		if strings.Contains(r.Error, "sql: Scan error") {
			r.Values = nil
		}
	}
	j.Results = append(j.Results, r)
}

// arbitrary matches what differs between any two runs: the name of a savepoint, and the oid of a type of the schema's own.
var arbitrary = regexp.MustCompile(`(^|OID |\bsp)\d{5,}`)

func mask(text string) string { return arbitrary.ReplaceAllString(text, "$1#") }

// describe leaves out the error's own type, which depends on what a connection has prepared before.
func describe(err error) string {
	_, fromServer := errors.AsType[*pgconn.PgError](err)
	return mask(fmt.Sprint(err, fromServer))
}

// rows notes the columns and the driver's values.
func (j *journal) rows(rows *sql.Rows, err error) {
	if j.note(err); err != nil {
		return
	}
	columns, err := rows.ColumnTypes()
	for _, column := range columns {
		j.note(nil, column.Name(), mask(column.DatabaseTypeName()), column.ScanType().String(),
			fmt.Sprint(column.Length()), fmt.Sprint(column.DecimalSize()), fmt.Sprint(column.Nullable()))
	}
	for err == nil && rows.Next() {
		values := make([]any, len(columns))
		for i := range values {
			values[i] = new(any)
		}
		j.note(rows.Scan(values...), values...)
	}
	j.note(errors.Join(err, rows.Err(), rows.Close()))
}

// failure returns the first error that was not asked for.
func (j *journal) failure() string {
	for _, r := range j.Results {
		if r.Failed {
			return r.Error
		}
	}
	return ""
}

// A recorder is a logger that keeps each statement, with its arguments.
type recorder struct {
	logger.Interface
	journal *journal
}

func (r recorder) Trace(_ context.Context, _ time.Time, explain func() (string, int64), err error) {
	text, rows := explain()
	r.journal.Statements = append(r.journal.Statements, statement{mask(text), fmt.Sprint(rows, " ", describe(err))})
}

// scribble overwrites every byte slice in a result, as its owner may. If the cache
// shares one, a later hit shows it.
func scribble(v reflect.Value) {
	switch v.Kind() {
	case reflect.Pointer, reflect.Interface:
		scribble(v.Elem())
	case reflect.Struct:
		for i := range v.NumField() {
			if v.Type().Field(i).IsExported() {
				scribble(v.Field(i))
			}
		}
	case reflect.Map:
		for _, value := range v.Seq2() {
			scribble(value)
		}
	case reflect.Slice:
		if v.Type().Elem().Kind() == reflect.Uint8 {
			clear(v.Bytes())
			return
		}
		for i := range v.Len() {
			scribble(v.Index(i))
		}
	default:
	}
}
