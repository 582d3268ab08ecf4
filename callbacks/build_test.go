package callbacks

import (
	"database/sql"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/google/uuid"
	"github.com/stretchr/testify/require"
	"gorm.io/driver/postgres"
	"gorm.io/gorm"
	"gorm.io/gorm/clause"
	"gorm.io/gorm/logger"
)

type note struct {
	ID        int64
	Text      string
	DeletedAt gorm.DeletedAt
}

type label struct {
	ID   int64
	Text string
}

// randomChain makes the same calls for the same seed.
func randomChain(db *gorm.DB, seed uint64) *gorm.DB {
	r := rand.New(rand.NewPCG(seed, 0))
	value := func() any {
		return []any{
			r.Int(), r.Int64(), "a", "b", true, time.Unix(r.Int64N(9), 0), uuid.UUID{byte(seed)}, nil, (*int)(nil),
			sql.NullInt64{Valid: r.IntN(2) == 0}, []int{1, 2, 3}[:r.IntN(4)], []byte("x"), gorm.Expr("now()"),
		}[r.IntN(1+r.IntN(13))]
	}
	steps := []func(){
		func() { db = db.Where("id = ?", value()) },
		func() { db = db.Where("text IN (?) OR id > ?", value(), value()) },
		func() { db = db.Where("text", value()) },
		func() { db = db.Limit(r.IntN(3) - 1) },
		func() { db = db.Offset(r.IntN(3) - 1) },
		func() { db = db.Order([]string{"id", "text DESC"}[r.IntN(2)]) },
		func() { db = db.Unscoped() },
		func() { db = db.Where(map[string]any{"id": value(), "text": value()}) },
		func() { db = db.Where(&label{Text: "x"}) },
		func() { db = db.Where([]int64{1, 2, 3}[:r.IntN(4)]) },
		func() { db = db.Model(&note{}) },
		func() { db = db.Session(&gorm.Session{QueryFields: true}) },
		func() { db = db.Or("id = ?", value()) },
		func() { db = db.Not("text", value()) },
		func() { db = db.Table("others") },
		func() { db = db.Select("text") },
		func() { db = db.Distinct() },
		func() { db = db.Clauses(clause.Locking{Strength: "UPDATE"}) },
	}
	for range r.IntN(4) {
		steps[r.IntN(1+r.IntN(len(steps)))]()
	}
	dest := []any{&note{}, &label{}, &[]note{}, &[]*label{}, &note{ID: 7}}[r.IntN(5)]
	return []func(any, ...any) *gorm.DB{db.First, db.Last, db.Take, db.Find}[r.IntN(4)](dest, []any{r.Int64N(9)}[:r.IntN(2)]...)
}

func TestBuilderLeavesWhatGORMLeaves(t *testing.T) {
	open := func() *gorm.DB {
		db, err := gorm.Open(postgres.New(postgres.Config{Conn: &session{}}), &gorm.Config{DryRun: true, Logger: logger.Discard})
		require.NoError(t, err)
		return db
	}
	plain, short, b := open(), open(), new(builder)
	repeated := 0
	require.NoError(t, short.Callback().Query().Replace("gorm:query", func(db *gorm.DB) {
		_, plain := new(shape).statement(nil, db)
		known := len(b.templates)
		if b.build(db); plain && len(b.templates) == known {
			repeated++
		}
	}))
	const chains = 20_000
	for seed := range uint64(chains) {
		want, got := randomChain(plain, seed).Statement, randomChain(short, seed).Statement
		require.Equal(t, want.SQL.String(), got.SQL.String(), "seed %d", seed)
		require.Equal(t, want.Vars, got.Vars, "seed %d", seed)
		require.Equal(t, want.Clauses, got.Clauses, "seed %d", seed)
	}
	require.Greater(t, repeated, chains/3)
}
