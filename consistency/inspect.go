package consistency

import (
	"context"
	"errors"

	"github.com/redis/go-redis/v9"
)

// History returns the id of the log's history in Redis, or nothing if there is no
// log. Unlike a [Node], it changes nothing.
func History(ctx context.Context, client redis.UniversalClient, database string) (string, error) {
	history, err := client.HGet(ctx, logKeys(database)[0], "history").Result()
	if errors.Is(err, redis.Nil) {
		err = nil
	}
	return history, err
}

// logKeys are the protocol's keys, which share a slot.
func logKeys(database string) []string {
	slot := KeyPrefix(database) + "{" + database + "}:"
	return []string{slot + "head", slot + "log", slot + "due"}
}
