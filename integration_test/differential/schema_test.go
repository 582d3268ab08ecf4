package differential_test

import (
	"database/sql"
	"database/sql/driver"
	_ "embed"
	"fmt"
	"math/rand/v2"
	"strings"
	"text/template"
	"time"

	"github.com/google/uuid"
	"gorm.io/gorm"
)

// Keys are drawn from few values, so that operations meet.
const (
	ownerCount = 8
	itemCount  = 24
	labelCount = 8
	shelfCount = 4
)

var tables = []string{"owners", "profiles", "items", "labels", "owner_labels", "related_labels", "tallies", "shelf_totals"}

type owner[K comparable] struct {
	ID         K `gorm:"primaryKey;autoIncrement:false"`
	Email      *string
	Name       string
	Level      int16
	Mood       mood
	NameLength int `gorm:"->"`
	ItemCount  int `gorm:"->"`
	Stamps
	DeletedAt gorm.DeletedAt

	Profile *profile[K]     `gorm:"foreignKey:OwnerID"`
	Items   []item[K]       `gorm:"foreignKey:OwnerID"`
	Labels  []ownerLabel[K] `gorm:"foreignKey:OwnerID"`
}

type Stamps struct{ CreatedAt, UpdatedAt time.Time }

type mood string

type profile[K comparable] struct {
	OwnerID K `gorm:"primaryKey;autoIncrement:false"`
	Bio     sql.NullString
	Links   []string `gorm:"serializer:json"`
}

type item[K comparable] struct {
	ID      uint
	OwnerID *K
	Owner   *owner[K] `gorm:"foreignKey:OwnerID"`
	Shelf   int
	Code    string
	Price   float64
	Data    []byte
}

type ownerLabel[K comparable] struct {
	OwnerID K     `gorm:"primaryKey;autoIncrement:false"`
	LabelID int32 `gorm:"primaryKey;autoIncrement:false"`
	Label   *label
}

// A label has the many-to-many relation, as GORM cannot make one for a generic model.
type label struct {
	ID      int32
	Name    string
	Found   int      `gorm:"-"`
	Related []*label `gorm:"many2many:related_labels"`
}

func (owner[K]) TableName() string   { return "owners" }
func (profile[K]) TableName() string { return "profiles" }
func (item[K]) TableName() string    { return "items" }

func (ownerLabel[K]) TableName() string { return "owner_labels" }

func (l *label) AfterFind(*gorm.DB) error {
	l.Found++
	return nil
}

// An application is a schema, and what a program does with it.
type application struct {
	schema                 string
	reads, dryRuns, writes menu
}

// keys makes the values of one type of key.
type keys[K comparable] struct {
	nth func(int) K
	// spellings gives other arguments that a program may pass for a key. Some match
	// it, some do not, and some are errors.
	spellings func(K) []any
}

// newApplication has no type of key that an argument can overflow. PostgreSQL finds
// that earlier or later, with other effects, by how often a connection has seen the statement.
func newApplication(r *rand.Rand) application {
	switch r.IntN(4) {
	case 0:
		return keys[uuid.UUID]{
			func(n int) uuid.UUID { return uuid.UUID{0: 0xab, 15: byte(n)} },
			func(k uuid.UUID) []any {
				text := k.String()
				return []any{text, strings.ToUpper(text), strings.ReplaceAll(text, "-", ""), "{" + text + "}", [16]byte(k), uuid.NullUUID{UUID: k, Valid: true}}
			},
		}.application(r, "uuid")
	case 1:
		return keys[string]{
			func(n int) string { return fmt.Sprint("k", n) },
			func(k string) []any {
				return []any{strings.ToUpper(k), k + " ", mood(k), []byte(k), sql.NullString{String: k, Valid: true}, shouted(k)}
			},
		}.application(r, pick(r, "text", "varchar(8)", "char(8)", "citext"))
	}
	return keys[int64]{
		func(n int) int64 { return int64(n) },
		func(k int64) []any {
			return []any{int(k), uint8(k), int32(k), float64(k), float64(k) + 0.5, fmt.Sprint(k), fmt.Sprintf(" +00%d", k), time.Month(k), sql.NullInt64{Int64: k, Valid: true}, k << 40}
		},
	}.application(r, pick(r, "bigint", "integer", "smallint", "numeric", "positive"))
}

// shouted is a Valuer that is not sent as what it holds.
type shouted string

func (s shouted) Value() (driver.Value, error) { return strings.ToUpper(string(s)), nil }

var (
	//go:embed testdata/schema.sql
	schemaTemplate string
	//go:embed testdata/samples.sql
	samplesSchema string
)

func (k keys[K]) application(r *rand.Rand, keyType string) application {
	var schema strings.Builder
	err := template.Must(template.New("schema").Funcs(template.FuncMap{
		"pick":  func(choices ...string) string { return pick(r, choices...) },
		"maybe": func() bool { return r.IntN(2) == 0 },
		"key":   func(n int) string { return fmt.Sprintf("'%v'", k.nth(n+1)) },
	}).Parse(schemaTemplate)).Execute(&schema, keyType)
	if err != nil {
		panic(err)
	}
	return application{samplesSchema + schema.String(), k.reads(), menu{"dry runs": k.dryRuns}, k.writes()}
}

func (k keys[K]) key(c *call) K { return k.nth(1 + c.IntN(ownerCount)) }

// argument is a key in any form.
func (k keys[K]) argument(c *call) any {
	key := k.key(c)
	switch c.IntN(8) {
	case 0:
		return &key
	case 1, 2:
		return pick(c.Rand, append(k.spellings(key), nil, (*K)(nil), "nonsense")...)
	}
	return key
}

func (c *call) itemID() uint   { return 1 + c.UintN(itemCount) }
func (c *call) labelID() int32 { return 1 + c.Int32N(labelCount) }
func (c *call) shelf() int     { return c.IntN(shelfCount) }
func (c *call) mood() mood     { return pick[mood](c.Rand, "sad", "calm", "glad") }
func (c *call) name() string   { return pick(c.Rand, "", "Al", "Bea", "O'Neil", "now", "é\x1f$1?") }
func (c *call) code() string   { return pick(c.Rand, "", "a", "A", "b", "c\x1fd") }
func (c *call) email() string {
	return fmt.Sprint(pick(c.Rand, "m", "m", "M"), c.IntN(2*ownerCount), "@example.com")
}
