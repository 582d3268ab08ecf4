package integration_test

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"encoding/json"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/uuid"
	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"
	"gorm.io/gorm/schema"

	"github.com/cacheplugin/cacheplugin/internal/testenv"
)

// inBothTiers requires the answer of plain GORM on a miss, from memory and from Redis.
func inBothTiers[T any](a, b *instance, r read[T]) T {
	a.world.t.Helper()
	same(a, r)
	hit(a, r)
	return hit(b, r)
}

type Account struct {
	ID           int64
	Email        string
	PasswordHash string `json:"-"`
}

func (a Account) MarshalJSON() ([]byte, error) {
	return json.Marshal(map[string]string{"email": "***"})
}

func TestHiddenFieldsSurvive(t *testing.T) {
	t.Parallel()
	w := newWorld(t, &Account{})
	w.exec(`INSERT INTO accounts VALUES (1, 'ann@example.com', 'hash')`)
	require.Equal(t, Account{1, "ann@example.com", "hash"}, inBothTiers(w.start(), w.start(), byID[Account](1)))
}

func TestEveryKindOfDestination(t *testing.T) {
	t.Parallel()
	eachMode(t, func(t *testing.T, mode func(*setup)) {
		w := newShop(t)
		a, b := w.start(mode), w.start(mode)
		users := func(db *gorm.DB) *gorm.DB { return db.Model(&User{}).Order("id") }
		type brief struct{ Name string }

		require.EqualValues(t, 3, inBothTiers(a, b, func(db *gorm.DB, n *int64) *gorm.DB { return db.Model(&User{}).Count(n) }))
		require.EqualValues(t, 2, inBothTiers(a, b, func(db *gorm.DB, n *int64) *gorm.DB {
			return db.Model(&User{}).Group("company_id").Count(n)
		}))
		inBothTiers(a, b, func(db *gorm.DB, d *[]string) *gorm.DB { return users(db).Pluck("name", d) })
		inBothTiers(a, b, func(db *gorm.DB, d *[]*User) *gorm.DB { return users(db).Find(d) })
		inBothTiers(a, b, func(db *gorm.DB, d *[2]User) *gorm.DB { return users(db).Find(d) })
		inBothTiers(a, b, func(db *gorm.DB, d *User) *gorm.DB { return db.Last(d) })
		inBothTiers(a, b, func(db *gorm.DB, d *User) *gorm.DB { return db.Take(d, "email = ?", "bob@example.com") })
		inBothTiers(a, b, func(db *gorm.DB, d *[]map[string]any) *gorm.DB { return users(db).Find(d) })
		inBothTiers(a, b, func(db *gorm.DB, d *map[string]any) *gorm.DB { return db.Table("users").Where("id = 2").Take(d) })
		inBothTiers(a, b, func(db *gorm.DB, d *[]brief) *gorm.DB { return users(db).Find(d) })
		inBothTiers(a, b, func(db *gorm.DB, d *[]brief) *gorm.DB { return db.Raw("select name from users order by 1").Scan(d) })
		inBothTiers(a, b, func(db *gorm.DB, d *[]brief) *gorm.DB {
			return users(db).Select("email").MapColumns(map[string]string{"email": "name"}).Find(d)
		})
		inBothTiers(a, b, func(db *gorm.DB, d *[]int) *gorm.DB { return users(db).Pluck("email", d) }) // a scan error
		inBothTiers(a, b, func(db *gorm.DB, d *[]User) *gorm.DB {
			var err error
			*d, err = gorm.G[User](db).Where("age > ?", 30).Order("id").Find(t.Context())
			return &gorm.DB{Error: err}
		})
		inBothTiers(a, b, func(db *gorm.DB, d *int) *gorm.DB {
			return &gorm.DB{Error: db.Table("orders").Select("sum(total)").Row().Scan(d)}
		})
		inBothTiers(a, b, func(db *gorm.DB, d *[]string) *gorm.DB {
			rows, err := db.Raw("SELECT id, name::varchar(9), 1.5::numeric(4,2) AS n FROM users ORDER BY id").Rows()
			require.NoError(t, err)
			defer rows.Close()
			types, err := rows.ColumnTypes()
			for _, c := range types {
				*d = append(*d, c.Name(), c.DatabaseTypeName(), c.ScanType().String(),
					fmt.Sprint(c.Length()), fmt.Sprint(c.DecimalSize()), fmt.Sprint(c.Nullable()))
			}
			return &gorm.DB{Error: err}
		})
	})
}

type Greeting struct {
	ID   int64
	Name string
}

func (g *Greeting) AfterFind(*gorm.DB) error {
	g.Name += "!"
	return nil
}

func TestHooksRunOnEveryHit(t *testing.T) {
	t.Parallel()
	w := newWorld(t, &Greeting{})
	w.exec(`INSERT INTO greetings VALUES (1, 'hi')`)
	a := w.start()
	require.Equal(t, "hi!", inBothTiers(a, w.start(), byID[Greeting](1)).Name)
	require.Equal(t, "hi", hit(a, func(db *gorm.DB, g *Greeting) *gorm.DB {
		return byID[Greeting](1)(db.Session(&gorm.Session{SkipHooks: true}), g)
	}).Name)
}

func TestNullStaysDistinctFromZero(t *testing.T) {
	t.Parallel()
	type Nullable struct {
		ID    int64
		Text  *string
		Plain string
		Count sql.NullInt64
		Flag  *bool
		Bytes []byte
		At    *time.Time
	}
	w := newWorld(t, &Nullable{})
	w.exec(`INSERT INTO nullables (id) VALUES (1); INSERT INTO nullables VALUES (2, '', '', 0, false, '', 'epoch')`)
	a, b := w.start(), w.start()
	require.Equal(t, Nullable{ID: 1}, inBothTiers(a, b, byID[Nullable](1)))
	require.Equal(t, []byte{}, inBothTiers(a, b, byID[Nullable](2)).Bytes)
	for id := 1; id <= 2; id++ {
		hit(a, func(db *gorm.DB, d *Nullable) *gorm.DB {
			*d = Nullable{0, new("old"), "old", sql.NullInt64{Int64: 7, Valid: true}, new(true), []byte("old"), new(time.Unix(7, 0))}
			return byID[Nullable](id)(db, d)
		})
	}
}

// opaque keeps the very bytes that it is given.
type opaque struct{ kept []byte }

func (o *opaque) Scan(value any) error {
	o.kept, _ = value.([]byte)
	return nil
}

func (o opaque) Value() (driver.Value, error) { return o.kept, nil }

func TestCallersNeverShareMemory(t *testing.T) {
	t.Parallel()
	type Odd struct {
		ID     uuid.UUID
		Moods  string
		Words  *string
		Raw    []byte
		Opaque opaque
	}
	type Serialized struct {
		Odd
		Doc map[string][]int `gorm:"serializer:json"`
	}
	w := newWorld(t)
	w.exec(`CREATE TYPE mood AS ENUM ('sad', 'glad');
		CREATE TABLE odds (id uuid PRIMARY KEY, moods mood[], words text[], raw bytea, opaque bytea, doc jsonb);
		INSERT INTO odds VALUES (gen_random_uuid(), '{sad,glad}', '{}', '\xff00fe', '\x01', '{"a": [1]}'),
			(gen_random_uuid(), '{}', NULL, '\x80', '\x02', '{"a": [2]}')`)
	a, b := w.start(), w.start()
	direct := func(db *gorm.DB, d *[]Odd) *gorm.DB { return db.Order("id").Find(d) }
	replayed := func(db *gorm.DB, d *[]Serialized) *gorm.DB { return db.Table("odds").Order("id").Find(d) }
	for _, odd := range inBothTiers(a, b, direct) {
		odd.Raw[0], odd.Opaque.kept[0] = 'x', 'x'
	}
	for _, odd := range inBothTiers(a, b, replayed) {
		odd.Raw[0], odd.Opaque.kept[0], odd.Doc["a"][0] = 'x', 'x', 9
	}
	hit(b, direct)
	hit(b, replayed)
}

func TestTimesKeepTheirZones(t *testing.T) {
	t.Parallel()
	type Moment struct {
		ID               int64
		Zoned, Wall, Day time.Time
		Never            string
	}
	for _, parameters := range []string{"", "&timezone=Asia/Shanghai", "&default_query_exec_mode=simple_protocol&timezone=America/St_Johns"} {
		w := worldOn(t, testenv.Database(t)+parameters, testenv.RedisAddr(t))
		w.exec(`CREATE TABLE moments (id int PRIMARY KEY, zoned timestamptz, wall timestamp, day date, never timestamptz);
			INSERT INTO moments VALUES (1, '2024-07-01 12:00:00.123456+02', '1969-12-31 23:59:59.5', '0001-01-01', 'infinity')`)
		a, b := w.start(), w.start()
		got := inBothTiers(a, b, byID[Moment](1))
		require.True(t, reflect.DeepEqual(ask(w.plain, byID[Moment](1)).Value, got), parameters)
	}
}

// reversed stands in for encryption.
type reversed struct{}

func reverse(text string) string {
	letters := []byte(text)
	slices.Reverse(letters)
	return string(letters)
}

func (reversed) Scan(ctx context.Context, field *schema.Field, dest reflect.Value, stored any) error {
	return field.Set(ctx, dest, reverse(stored.(string)))
}

func (reversed) Value(_ context.Context, _ *schema.Field, _ reflect.Value, value any) (any, error) {
	return reverse(value.(string)), nil
}

func init() { schema.RegisterSerializer("reversed", reversed{}) }

func TestRedisHoldsNothingInTheClear(t *testing.T) {
	t.Parallel()
	type Secret struct {
		ID    int64
		Email string `gorm:"uniqueIndex"`
		Token string `gorm:"serializer:reversed"`
	}
	w := worldOn(t, testenv.Database(t), testenv.StartRedis(t).Addr, &Secret{})
	a := w.start()
	require.NoError(t, a.Create(&Secret{Email: "ann@example.com", Token: "open sesame"}).Error)
	secret := inBothTiers(a, w.start(), func(db *gorm.DB, s *Secret) *gorm.DB { return db.Where("email = ?", "ann@example.com").First(s) })
	require.Equal(t, "open sesame", secret.Token)

	client := redis.NewClient(&redis.Options{Addr: w.redisAddr})
	defer client.Close()
	require.NoError(t, client.ConfigSet(t.Context(), "rdbcompression", "no").Err())
	var dump strings.Builder
	for _, key := range client.Keys(t.Context(), "*").Val() {
		dump.WriteString(key + client.Dump(t.Context(), key).Val())
	}
	require.Contains(t, dump.String(), "history")
	for _, text := range []string{"open sesame", reverse("open sesame"), "ann@example.com"} {
		require.NotContains(t, dump.String(), text)
	}
}

type Pair struct {
	ID   int64
	A, B *string
}

func TestDifferentArgumentsGetDifferentRows(t *testing.T) {
	t.Parallel()
	w := newWorld(t, &Pair{})
	w.exec(`INSERT INTO pairs (a, b) VALUES ('x y', 'z'), ('x', 'y z'), ('x:y', 'z'), ('x', 'y:z'), ('<nil>', ''), (NULL, ''), ('', '')`)
	a := w.start()
	for i, args := range [][]any{{"x y", "z"}, {"x", "y z"}, {"x:y", "z"}, {"x", "y:z"}, {"<nil>", ""}, {nil, ""}, {"", ""}} {
		require.EqualValues(t, i+1, warm(a, func(db *gorm.DB, p *Pair) *gorm.DB {
			return db.Where("a IS NOT DISTINCT FROM ? AND b = ?", args...).First(p)
		}).ID)
	}
	for _, ids := range [][]int64{{1, 2}, {12}, {1, 3}} {
		warm(a, func(db *gorm.DB, p *[]Pair) *gorm.DB { return db.Where("id = ANY(?)", array{ids}).Order("id").Find(p) })
	}
}

// array is one argument, where GORM would spread a slice.
type array struct{ items []int64 }

func (a array) Value() (driver.Value, error) {
	return "{" + strings.ReplaceAll(strings.Trim(fmt.Sprint(a.items), "[]"), " ", ",") + "}", nil
}

func TestKeysHoldValuesNotAddresses(t *testing.T) {
	t.Parallel()
	a := newShop(t).start()
	named := func(name any) read[User] {
		return func(db *gorm.DB, u *User) *gorm.DB { return db.Where("name = ?", name).First(u) }
	}
	first, second := "ann", "ann"
	same(a, named(&first))
	hit(a, named(&second))
	second = "bob"
	require.Equal(t, "bob", warm(a, named(&second)).Name)

	valuer := &sql.NullString{String: "ann", Valid: true}
	same(a, named(&sql.NullString{String: "ann", Valid: true}))
	hit(a, named(valuer))
	valuer.String = "cat"
	require.Equal(t, "cat", warm(a, named(valuer)).Name)
}

func TestVolatileReadsAreBypassedAndInvalidateNothing(t *testing.T) {
	t.Parallel()
	w := newShop(t)
	w.exec(`CREATE SEQUENCE tickets; CREATE VIEW recent AS SELECT * FROM users WHERE updated_at < now();
		CREATE FUNCTION headcount() RETURNS bigint STABLE LANGUAGE sql AS 'SELECT count(*) FROM users'`)
	a := w.start()
	warm(a, byID[User](1))
	for _, query := range []string{
		"SELECT id FROM users ORDER BY random()", "SELECT id FROM users WHERE updated_at < now()", "SELECT id FROM recent",
		"SELECT id FROM users WHERE updated_at < 'now'", "SELECT nextval('tickets')", "SELECT pg_try_advisory_lock(1)::int",
		"SELECT headcount()", "SELECT 1", "SELECT count(*) FROM pg_class", "select id from users for update",
	} {
		require.Equal(t, 3, a.statements(func() {
			for range 3 {
				require.NoError(t, a.Raw(query).Scan(new([]int64)).Error)
			}
		}), query)
	}
	bypassed(a, func(db *gorm.DB, u *[]User) *gorm.DB { return db.Order("id").Find(u, "updated_at < ?", "now") })
	hit(a, byID[User](1))
	require.Zero(t, a.cache.Stats().Invalidations)
}

func TestClosedPoolsAndEndedContextsFailAsTheyWould(t *testing.T) {
	t.Parallel()
	w := newShop(t)
	a := w.start()
	warm(a, byID[User](1))
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	require.ErrorIs(t, byID[User](1)(a.WithContext(ctx), new(User)).Error, context.Canceled)

	require.NoError(t, a.pool.Close())
	require.EqualError(t, byID[User](1)(a.DB, new(User)).Error, "sql: database is closed")
	require.Eventually(t, func() bool { return !a.cache.Stats().Serving }, patience, time.Millisecond)
}

func TestHugeResultsStreamOn(t *testing.T) {
	t.Parallel()
	w := worldOn(t, testenv.Database(t), testenv.StartRedis(t).Addr, &Greeting{})
	rows := scaled(50_000, 1_000_000)
	w.exec(fmt.Sprintf(`INSERT INTO greetings SELECT i, repeat('x', 100) FROM generate_series(1, %d) i`, rows))
	a := w.start(func(s *setup) { s.MemoryBytes, s.MaxResultBytes = 4<<20, 1<<20 })

	for range 2 {
		var all []Greeting
		require.Equal(t, 1, a.statements(func() { require.NoError(t, a.Limit(20_000).Order("id").Find(&all).Error) }))
		require.Len(t, all, 20_000)
		require.EqualValues(t, 20_000, all[19_999].ID)
	}

	// The error is in the last row, so it arrives only if all the others did.
	stream, err := a.Raw("SELECT id, name, 1 / (id - ?) FROM greetings ORDER BY id", rows).Rows()
	require.NoError(t, err)
	seen := 0
	for stream.Next() {
		seen++
	}
	require.ErrorContains(t, stream.Err(), "division by zero")
	require.NoError(t, stream.Close())
	require.Equal(t, rows-1, seen)
	require.EqualValues(t, 3, a.cache.Stats().Bypasses["too large"])
	require.Zero(t, a.cache.Stats().Bytes)

	var batch []Greeting
	result := a.FindInBatches(&batch, 1000, func(*gorm.DB, int) error { return nil })
	require.NoError(t, result.Error)
	require.EqualValues(t, rows, result.RowsAffected)
	require.Eventually(t, func() bool { return a.cache.Stats().Bytes <= 4<<20 }, patience, time.Millisecond)
}

func TestQueryThatNeverRepeatsIsNotStored(t *testing.T) {
	t.Parallel()
	a := newShop(t).start()
	before := func(at time.Time) read[[]User] {
		return func(db *gorm.DB, u *[]User) *gorm.DB { return db.Order("id").Find(u, "updated_at < ?", at) }
	}
	for range 1000 {
		require.NoError(t, before(time.Now())(a.DB, new([]User)).Error)
	}
	stats := a.cache.Stats()
	require.EqualValues(t, 256, stats.Misses)
	require.EqualValues(t, 1000-256, stats.Bypasses["never repeats"])

	repeated := before(time.Now())
	same(a, repeated)
	same(a, repeated)
	hit(a, repeated)
}
