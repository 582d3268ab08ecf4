package testenv

import (
	"context"
	"errors"

	"github.com/redis/go-redis/v9"
	"gorm.io/driver/postgres"
	"gorm.io/gorm"
	"gorm.io/gorm/logger"
)

const shopSQL = `
CREATE TABLE categories (id bigint PRIMARY KEY);
CREATE TABLE products (id bigint PRIMARY KEY, category_id bigint REFERENCES categories, cents bigint);
CREATE TABLE users (id bigint PRIMARY KEY, name text, credits bigint DEFAULT 0);
CREATE TABLE audit_logs (note text);
INSERT INTO categories VALUES (1), (2);
INSERT INTO products VALUES (1, 1, 100), (2, 2, 250), (3, 2, 200);
INSERT INTO users VALUES (1, 'ann'), (2, 'bob'), (3, 'cat')`

// Shop returns a small database on the shared servers, with no plugin, for an
// Example. An Example has no test to fail, so errors are panics.
func Shop() (db *gorm.DB, rdb *redis.Client, stop func()) {
	servers := must(startShared())
	db = must(gorm.Open(postgres.Open(must(servers.NewDatabase(context.Background()))), &gorm.Config{Logger: logger.Discard}))
	must(db, db.Exec(shopSQL).Error)
	rdb = redis.NewClient(&redis.Options{Addr: servers.RedisAddr})
	return db, rdb, func() {
		var err error
		for _, plugin := range db.Plugins {
			if cache, ok := plugin.(interface{ Close(context.Context) error }); ok {
				err = errors.Join(err, cache.Close(context.Background()))
			}
		}
		must(db, errors.Join(err, must(db.DB()).Close(), rdb.Close()))
	}
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}
