package differential_test

import (
	"database/sql"
	"testing"
	"time"

	"github.com/google/uuid"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/cacheplugin/cacheplugin"
)

type withDefaults struct {
	gorm.Model
	Token   uuid.UUID `gorm:"type:uuid;default:gen_random_uuid()"`
	Name    string    `gorm:"default:'it''s';not null"`
	Blank   string    `gorm:"default:''"`
	Absent  *string   `gorm:"default:null"`
	Count   int       `gorm:"default:-1"`
	Ratio   float64   `gorm:"default:0.50"`
	Active  bool      `gorm:"default:TRUE"`
	Seen    time.Time `gorm:"default:current_timestamp"`
	Expires time.Time `gorm:"default:(now() + interval '1 day')"`
	Doc     string    `gorm:"type:jsonb;default:'{}'"`
	Mood    mood      `gorm:"type:mood;default:'calm'"`
	Doubled int       `gorm:"->;type:bigint GENERATED ALWAYS AS (count * 2) STORED"`
}

type withNumbers struct {
	ID      int32
	Serial  int64   `gorm:"autoIncrement"`
	Tiny    int8    `gorm:"check:tiny < 100"`
	Natural uint32  `gorm:"check:positive_natural,\"natural\" > 0"`
	Single  float32 `gorm:"type:real"`
	Double  float64 `gorm:"type:double precision"`
	Float   float64 `gorm:"type:float"`
	Price   float64 `gorm:"type:decimal(10,2)"`
	Spaced  float64 `gorm:"type:NUMERIC(10, 2)"`
	Whole   float64 `gorm:"type:numeric(10)"`
	Scaled  float64 `gorm:"precision:12;scale:4"`
	Rounded float64 `gorm:"precision:12"`
	Plain   int     `gorm:"type:int"`
	List    string  `gorm:"type:int[]"`
}

type withTexts struct {
	ID      string `gorm:"size:36"`
	Sized   string `gorm:"size:100;comment:what it's called;uniqueIndex"`
	Typed   string `gorm:"type:VARCHAR(20);unique"`
	Spelled string `gorm:"type:character varying(20);index:pair,priority:2"`
	Padded  string `gorm:"type:char(3);index:pair,priority:1,sort:desc"`
	Letter  string `gorm:"type:char"`
	Long    string `gorm:"type:text;size:500;index:,where:long <> ''"`
	Folded  string `gorm:"type:citext;index:,expression:lower(folded)"`
	Sorted  string `gorm:"type:text COLLATE \"C\""`
	List    string `gorm:"type:varchar(10)[]"`
	Bits    string `gorm:"type:bit(3)"`
	Note    sql.NullString
	Blob    []byte   `gorm:"size:64"`
	Tags    []string `gorm:"serializer:json"`
}

type withTimes struct {
	ID      uint
	Exact   time.Time `gorm:"precision:3"`
	Clock   time.Time `gorm:"type:timestamp"`
	Short   time.Time `gorm:"type:timestamp(0)"`
	Spelled time.Time `gorm:"type:timestamp(3) with time zone"`
	Day     time.Time `gorm:"type:date"`
	Hour    string    `gorm:"type:time(0)"`
	Span    string    `gorm:"type:interval"`
	Stamp   int64     `gorm:"autoUpdateTime:milli"`

	ParentID *uint
	Parent   *withTimes `gorm:"constraint:OnDelete:SET NULL"`
	Labels   []label    `gorm:"many2many:timed_labels"`
}

func TestRepeatedAutoMigrateInvalidatesNothing(t *testing.T) {
	t.Parallel()
	w := newWorld(t, samplesSchema+"CREATE EXTENSION citext", mode{Protocol: "cache_statement"})
	db := w.cached[0]
	models := []any{&withDefaults{}, &withNumbers{}, &withTexts{}, &withTimes{}}
	require.NoError(t, db.AutoMigrate(models...))
	require.NoError(t, w.plain[0].AutoMigrate(models...))

	read := operation{name: "a sample", run: func(c *call) { c.rows(c.db.Table("samples").Where("id = 3").Rows()) }}
	for _, model := range models {
		for deadline := time.Now().Add(time.Minute); w.compare(0, read).statements > 0; {
			require.True(t, time.Now().Before(deadline), "the read never hit")
		}
		before, j := cacheplugin.From(db.DB).Stats().Invalidations, new(journal)
		require.NoError(t, db.Session(&gorm.Session{Logger: recorder{db.Logger, j}}).AutoMigrate(model))

		var invalidating []string
		for _, statement := range j.Statements {
			explained, err := cacheplugin.Explain(db.DB, func(tx *gorm.DB) *gorm.DB { return tx.Exec(statement.SQL) })
			if require.NoError(t, err); explained.Write {
				invalidating = append(invalidating, statement.SQL)
			}
		}
		assert.Equal(t, before, cacheplugin.From(db.DB).Stats().Invalidations, "%T: %q", model, invalidating)
		assert.Zero(t, w.compare(0, read).statements, "%T", model)
	}
}
