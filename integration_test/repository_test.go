package integration_test

import (
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/google/uuid"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/cacheplugin/cacheplugin/repository"
)

func repositoryOf[T any, ID comparable](t testing.TB, db *gorm.DB) *repository.Repository[T, ID] {
	t.Helper()
	r, err := repository.New[T, ID](db)
	require.NoError(t, err)
	return r
}

// eachRepositoryHandle runs a test on a new shop with the plugin, with a disabled one, and with none.
func eachRepositoryHandle(t *testing.T, test func(t *testing.T, w *world, db *gorm.DB)) {
	for name, open := range map[string]func(*world) *gorm.DB{
		"plugin": func(w *world) *gorm.DB { return w.start().DB },
		"disabled": func(w *world) *gorm.DB {
			return w.start(func(s *setup) { s.Disabled = true }).DB
		},
		"plain": func(w *world) *gorm.DB { return w.plain },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			w := newShop(t)
			test(t, w, open(w))
		})
	}
}

func namesOfUsers(users []User, err error) string {
	if err != nil {
		return err.Error()
	}
	names := make([]string, len(users))
	for i, user := range users {
		names[i] = user.Name
	}
	return strings.Join(names, " ")
}

func TestRepositoryReadsAndWrites(t *testing.T) {
	t.Parallel()
	eachRepositoryHandle(t, func(t *testing.T, w *world, db *gorm.DB) {
		ctx, users := t.Context(), repositoryOf[User, int64](t, db)
		require.Equal(t, "ann bob cat", namesOfUsers(users.List(ctx)))
		require.Equal(t, "cat ann cat", namesOfUsers(users.GetMany(ctx, []int64{3, 0, 1, 4, 3})))
		require.Empty(t, namesOfUsers(users.GetMany(ctx, nil)))

		dan := User{Name: "dan", Email: "dan@example.com", Age: 55}
		require.NoError(t, users.Create(ctx, &dan))
		dan.Name, dan.Age, dan.Orders = "don", 0, []Order{{Total: 1}}
		require.NoError(t, users.Update(ctx, &dan))
		require.NoError(t, users.Update(ctx, &User{ID: 1, Name: "ada"}, "Name"))
		require.NoError(t, users.Delete(ctx, 3))
		require.Equal(t, "ada don", namesOfUsers(users.GetMany(ctx, []int64{3, 0, 1, 4, 3})))
		for _, id := range []int64{0, 1, 3, 4} {
			want := ask(w.plain, byID[User](id))
			got, err := users.Get(ctx, id)
			require.Equal(t, want.Value, got)
			require.Equal(t, want.Rows == 0, errors.Is(err, gorm.ErrRecordNotFound))
			exists, err := users.Exists(ctx, id)
			require.NoError(t, err)
			require.Equal(t, want.Rows == 1, exists)
		}

		page := func(db *gorm.DB) *gorm.DB { return db.Where("age < 50").Order("age").Offset(1).Limit(1) }
		require.Equal(t, "ada", namesOfUsers(users.List(ctx, page)))
		count, err := users.Count(ctx, page)
		require.NoError(t, err)
		require.EqualValues(t, 3, count)
		count, err = repositoryOf[Order, int64](t, db).Count(ctx)
		require.NoError(t, err)
		require.EqualValues(t, 3, count, "Update saved an association")

		for _, id := range []int64{0, 3, 404} {
			require.ErrorIs(t, users.Update(ctx, &User{ID: id, Name: "ghost"}), gorm.ErrRecordNotFound)
			require.ErrorIs(t, users.Delete(ctx, id), gorm.ErrRecordNotFound)
		}
		require.ErrorContains(t, users.Update(ctx, &dan, "Alias"), `no field "Alias"`)
		require.ErrorContains(t, users.Update(ctx, nil), "nil")

		require.ErrorIs(t, users.Transaction(ctx, func(tx *repository.Repository[User, int64]) error {
			require.NoError(t, tx.Delete(ctx, 1))
			require.Equal(t, "bob", namesOfUsers(tx.GetMany(ctx, []int64{1, 2})))
			return gorm.ErrInvalidData
		}), gorm.ErrInvalidData)
		require.NoError(t, users.Transaction(ctx, func(tx *repository.Repository[User, int64]) error {
			return errors.Join(tx.Delete(ctx, 2), repositoryOf[Order, int64](t, tx.DB()).Delete(ctx, 3))
		}))
		require.Equal(t, "ada don", namesOfUsers(users.List(ctx)))
		require.Equal(t, "ada don", namesOfUsers(repositoryOf[User, int64](t, w.plain).List(ctx)))
	})
}

func TestRepositoryKeepsAnOrWithinItsID(t *testing.T) {
	t.Parallel()
	w := newShop(t)
	in, ctx := w.start(), t.Context()
	annOrBob := func(db *gorm.DB) *gorm.DB { return db.Where("name = 'ann'").Or("name = 'bob'") }
	for _, db := range []*gorm.DB{annOrBob(in.Unscoped()), in.Unscoped().Scopes(annOrBob), in.Where("name = 'ann'\nOR name = 'bob'")} {
		users := repositoryOf[User, int64](t, db)
		require.Equal(t, "bob", namesOfUsers(users.GetMany(ctx, []int64{2, 3})))
		require.ErrorIs(t, users.Update(ctx, &User{ID: 3, Name: "ghost"}, "Name"), gorm.ErrRecordNotFound)
		require.ErrorIs(t, users.Delete(ctx, 3), gorm.ErrRecordNotFound)
	}
	require.Equal(t, "ann bob cat", namesOfUsers(repositoryOf[User, int64](t, w.plain).List(ctx)))

	loaded, err := repositoryOf[User, int64](t, in.Preload("Company").Preload("Orders")).GetMany(ctx, []int64{3, 1})
	require.NoError(t, err)
	require.Equal(t, "globex", loaded[0].Company.Name)
	require.Len(t, loaded[1].Orders, 2)
}

type labelled[ID any] struct {
	ID        ID
	Label     string
	CreatedAt time.Time
}

func TestRepositoryTakesAnyTextAsAnID(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.exec(`CREATE TABLE texts (id text PRIMARY KEY, label text, created_at timestamptz DEFAULT now());
		INSERT INTO texts VALUES ('', 'empty'), ('1=1', 'sql'), ('a', 'lower'), ('7', 'number')`)
	ctx, texts := t.Context(), repositoryOf[labelled[string], string](t, w.start().Table("texts"))
	for id, label := range map[string]string{"": "empty", "1=1": "sql", "7": "number"} {
		require.NoError(t, texts.Update(ctx, &labelled[string]{ID: id, Label: label + "!"}))
		row, err := texts.Get(ctx, id)
		require.NoError(t, err)
		require.Equal(t, label+"!", row.Label)
		require.NotZero(t, row.CreatedAt)
		require.NoError(t, texts.Delete(ctx, id))
	}
	for _, id := range []string{"", "true", "id IS NOT NULL", "' OR ''='", "?", "@id"} {
		_, err := texts.Get(ctx, id)
		require.ErrorIs(t, err, gorm.ErrRecordNotFound)
		require.ErrorIs(t, texts.Delete(ctx, id), gorm.ErrRecordNotFound)
	}
	rows, err := texts.GetMany(ctx, []string{"A", "a", "a ", "true"})
	require.NoError(t, err)
	require.Len(t, rows, 1)
	require.Equal(t, "lower", rows[0].Label)
}

func TestRepositoryKnowsTheSpellingsOfAUUID(t *testing.T) {
	t.Parallel()
	type tagged struct {
		ID    string `gorm:"type:uuid"`
		Label string
	}
	const first, second = "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11", "b0eebc99-9c0b-4ef8-bb6d-6bb9bd380a12"
	w := newWorld(t)
	w.exec(`CREATE TABLE things (id uuid PRIMARY KEY, label text, created_at timestamptz);
		INSERT INTO things VALUES ('` + first + `', 'first'), ('` + second + `', 'second')`)
	in, ctx := w.start(), t.Context()
	ids := []string{"{" + second + "}", uuid.Nil.String(), strings.ToUpper(first), first, strings.ReplaceAll(second, "-", "")}

	for round, statements := range []int{1, 0} {
		require.Equal(t, statements, in.statements(func() {
			rows, err := repositoryOf[tagged, string](t, in.Table("things")).GetMany(ctx, append(ids, "", "1=1"))
			require.NoError(t, err)
			require.Equal(t, []tagged{{second, "second"}, {first, "first"}, {first, "first"}, {second, "second"}}, rows, round)
		}))
		rows, err := repositoryOf[labelled[string], string](t, in.Table("things")).GetMany(ctx, ids)
		require.NoError(t, err)
		require.Equal(t, []labelled[string]{{ID: second, Label: "second"}, {ID: first, Label: "first"}, {ID: first, Label: "first"}, {ID: second, Label: "second"}}, rows)
		in.counter.Reset()
	}

	typed := repositoryOf[labelled[uuid.UUID], uuid.UUID](t, in.Table("things"))
	require.ErrorIs(t, typed.Delete(ctx, uuid.Nil), gorm.ErrRecordNotFound)
	require.NoError(t, typed.Delete(ctx, uuid.MustParse(first)))
	rows, err := typed.GetMany(ctx, []uuid.UUID{uuid.MustParse(first), uuid.Nil, uuid.MustParse(second)})
	require.NoError(t, err)
	require.Equal(t, []labelled[uuid.UUID]{{ID: uuid.MustParse(second), Label: "second"}}, rows)
}

func TestRepositoryRefusesAModelWithNoSingleKey(t *testing.T) {
	t.Parallel()
	type keyless struct{ Name string }
	type pair struct {
		A, B int `gorm:"primaryKey"`
	}
	db, err := gorm.Open(nil)
	require.NoError(t, err)
	_, err = repository.New[keyless, int](db)
	require.ErrorContains(t, err, "must be one field, and has 0")
	_, err = repository.New[pair, int](db)
	require.ErrorContains(t, err, "must be one field, and has 2")
	_, err = repository.New[*User, int64](db)
	require.ErrorContains(t, err, "not a struct")
	_, err = repository.New[User, uint](db)
	require.ErrorContains(t, err, "ID is int64, not uint")
	_, err = repository.New[User, int64](nil)
	require.ErrorContains(t, err, "nil")
}

func TestRepositoryGetsMoreIDsThanAStatementTakes(t *testing.T) {
	t.Parallel()
	w := newShop(t)
	ids := make([]int64, 70_000)
	for i := range ids {
		ids[i] = int64(len(ids) - i)
	}
	ids[0] = 2
	require.Equal(t, "bob cat bob ann", namesOfUsers(repositoryOf[User, int64](t, w.plain).GetMany(t.Context(), ids)))
}
