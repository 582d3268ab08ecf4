package repository_test

import (
	"context"
	"errors"
	"fmt"
	"testing"

	"gorm.io/gorm"

	"github.com/cacheplugin/cacheplugin"
	"github.com/cacheplugin/cacheplugin/internal/testenv"
	"github.com/cacheplugin/cacheplugin/repository"
)

func TestMain(m *testing.M) { testenv.Main(m) }

type User struct {
	ID      int64
	Name    string
	Credits int
}

func Example() {
	db, rdb, stop := testenv.Shop() // has the users ann, bob and cat
	defer stop()
	check(db.Use(cacheplugin.New(cacheplugin.Config{Redis: rdb})))
	ctx := context.Background()
	users := must(repository.New[User, int64](db))

	ann := must(users.Get(ctx, 1))
	ann.Credits = 5
	check(users.Update(ctx, &ann))
	fmt.Println(users.Get(ctx, 1))

	// In the order asked; there is no user 404.
	fmt.Println(users.GetMany(ctx, []int64{3, 404, 2}))

	broke := func(db *gorm.DB) *gorm.DB { return db.Where("credits = 0") }
	fmt.Println(users.Count(ctx, broke))

	// Zero is an id like any other.
	fmt.Println(users.Delete(ctx, 0))

	err := users.Transaction(ctx, func(tx *repository.Repository[User, int64]) error {
		check(tx.Delete(ctx, 2))
		return errors.New("rolled back")
	})
	fmt.Println(err, must(users.Exists(ctx, 2)))
	// Output:
	// {1 ann 5} <nil>
	// [{3 cat 0} {2 bob 0}] <nil>
	// 2 <nil>
	// record not found
	// rolled back true
}

func ExampleNew() {
	db := must(gorm.Open(nil))
	_, err := repository.New[User, string](db)
	fmt.Println(err)
	// Output: repository: the model repository_test.User: the type of its primary key ID is int64, not string
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}
