package consistency

import (
	"context"
	_ "embed"
	"errors"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/cacheplugin/cacheplugin/internal/redisx"
)

//go:embed log.lua
var logSource string

var logScript = redis.NewScript(logSource)

// Kinds of operations and of log records. Each is followed by a fence's id.
const (
	kindFence   = "F"
	kindLift    = "L"
	kindRenew   = "R"
	fenceIDSize = 16
)

// KeyPrefix starts the name of every key that belongs to a database.
func KeyPrefix(database string) string { return "cacheplugin:" + database + ":" }

// A logCall is one run of log.lua.
type logCall struct {
	database   string
	holder     string
	history    string
	position   uint64
	lease      time.Duration // the read lease wanted; zero for none
	operations []any         // pairs of kind+id and, for a fence, its value
}

type logReply struct {
	history string
	seq     uint64 // the number of the log's last record
	after   uint64 // the number of the record before records[0]
	restart bool   // records do not continue from the caller's position
	lease   time.Duration
	wait    time.Duration // how long the read leases of others still run
	records []string
	open    []string // with restart: the records of the open fences
	lost    []string // the ids of fences that could not be renewed
}

var errBadReply = errors.New("redis gave a malformed reply to the log script")

func (c logCall) run(ctx context.Context, client redisx.Client) (logReply, error) {
	keys := logKeys(c.database)
	args := append([]any{
		c.history, c.position, c.holder, c.lease.Microseconds(),
		minReadLease.Microseconds(), maxReadLease.Microseconds(), FenceLease.Microseconds(),
	}, c.operations...)
	fields, err := redisx.Call(ctx, client, func(ctx context.Context, client redis.UniversalClient) ([]any, error) {
		return logScript.Run(ctx, client, keys, args...).Slice()
	})
	if err != nil {
		return logReply{}, err
	}
	if len(fields) != 9 {
		return logReply{}, errBadReply
	}
	wellFormed := true
	reply := logReply{
		history: field[string](fields[0], &wellFormed),
		seq:     uint64(field[int64](fields[1], &wellFormed)),
		after:   uint64(field[int64](fields[2], &wellFormed)),
		restart: field[int64](fields[3], &wellFormed) == 1,
		lease:   time.Duration(field[int64](fields[4], &wellFormed)) * time.Microsecond,
		wait:    time.Duration(field[int64](fields[5], &wellFormed)) * time.Microsecond,
		records: texts(fields[6], &wellFormed),
		open:    texts(fields[7], &wellFormed),
		lost:    texts(fields[8], &wellFormed),
	}
	if !wellFormed {
		return logReply{}, errBadReply
	}
	return reply, nil
}

func field[T any](value any, wellFormed *bool) T {
	typed, ok := value.(T)
	*wellFormed = *wellFormed && ok
	return typed
}

func texts(value any, wellFormed *bool) []string {
	items := field[[]any](value, wellFormed)
	out := make([]string, len(items))
	for i, item := range items {
		out[i] = field[string](item, wellFormed)
	}
	return out
}
