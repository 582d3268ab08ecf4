// Minimal is the README's program. It needs DATABASE_URL and REDIS_ADDR.
package main

import (
	"fmt"
	"log"
	"os"

	"github.com/redis/go-redis/v9"
	"gorm.io/driver/postgres"
	"gorm.io/gorm"

	"github.com/cacheplugin/cacheplugin"
)

type User struct {
	ID   int64
	Name string
}

func main() {
	db, err := gorm.Open(postgres.Open(os.Getenv("DATABASE_URL")))
	check(err)
	check(db.AutoMigrate(&User{}))

	rdb := redis.NewClient(&redis.Options{Addr: os.Getenv("REDIS_ADDR")})
	check(db.Use(cacheplugin.New(cacheplugin.Config{Redis: rdb})))

	user := User{Name: "Ada"}
	check(db.Create(&user).Error)
	check(db.First(&User{}, user.ID).Error) // from PostgreSQL
	check(db.First(&User{}, user.ID).Error) // from the cache

	check(db.Model(&user).Update("name", "Grace").Error)
	var fresh User
	check(db.First(&fresh, user.ID).Error) // sees the update, as every process does

	stats := cacheplugin.From(db).Stats()
	fmt.Println(fresh.Name, "hits:", stats.Hits(), "misses:", stats.Misses)
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
