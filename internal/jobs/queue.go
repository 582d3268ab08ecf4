// Package jobs is the compensation queue: rebuilds that callers gave up waiting for,
// kept in Redis until any process that knows the query has done them. A job only
// saves a later caller a load, so one that is lost, or done twice, does no harm.
//
// # Format
//
// Processes of different releases share the queue. Any change to what follows, or to
// queue.lua's use of it, needs a new [version], and so other keys.
//
// With name(x) the 24 characters between the braces of the [redisx.Vault] whose id is
// the SHA-256 of "jobs/1", a zero byte and x, the two keys are in one cluster slot:
//
//	<prefix>{name("")}:jobs1:due       sorted set: id → when it may be claimed, in Unix ms
//	<prefix>{name("")}:jobs1:payloads  hash: id → payload; id + "#" → attempts so far
//
// An id is name(query) + "." + name(query + "\x00" + arguments). Its payload is the
// arguments, in JSON, sealed by the vault for the id itself. So Redis sees neither a
// query's name nor its arguments, and cannot make up a job.
package jobs

import (
	"context"
	"crypto/sha256"
	_ "embed"
	"errors"
	"strings"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/cacheplugin/cacheplugin/internal/redisx"
)

const (
	version = "1"

	capacity     = 1024
	maxArguments = 4 << 10
	maxAttempts  = 5
	// patience is how long a job waits for a process that knows its query.
	patience = 10 * time.Minute
)

var (
	errFull     = errors.New("the compensation queue is full")
	errTooLarge = errors.New("a job's arguments are too large for the compensation queue")
)

//go:embed queue.lua
var script string

// A Keyring names and seals what belongs to one database.
type Keyring interface {
	KeyPrefix() string
	Secret() *[32]byte
}

// A Handler does one job.
type Handler func(ctx context.Context, arguments []byte) error

// Config sets up a [Queue].
type Config struct {
	Redis *redisx.Batcher
	// Keyring returns false while the cache is not serving, when a rebuild would be wasted.
	Keyring func(context.Context) (Keyring, bool)
	// Go starts the worker, and ends its context in the end.
	Go     func(func(context.Context))
	Failed func(error)
	GaveUp func(query string)
}

// A Queue is one process's access to the jobs of a database. It sends nothing
// until it has a handler.
type Queue struct {
	config Config

	mu       sync.Mutex
	handlers map[string]Handler
}

// New returns a queue with no handlers.
func New(config Config) *Queue { return &Queue{config: config, handlers: map[string]Handler{}} }

// Handle has this process do the jobs of a query. It reports false if the name is taken.
func (q *Queue) Handle(query string, handler Handler) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.handlers[query] != nil {
		return false
	}
	if q.handlers[query] = handler; len(q.handlers) == 1 {
		q.config.Go(q.work)
	}
	return true
}

// Add queues a job, unless it is there already. A failure goes to Config.Failed.
func (q *Queue) Add(ctx context.Context, query string, arguments []byte) {
	if len(arguments) > maxArguments {
		q.config.Failed(errTooLarge)
		return
	}
	keys, ok := q.config.Keyring(ctx)
	if !ok {
		return
	}
	id := name(keys, query) + "." + name(keys, query+"\x00"+string(arguments))
	if reply, ok := q.call(ctx, keys, "add", id, vault(keys, id).Seal(arguments)); ok && reply == int64(0) {
		q.config.Failed(errFull)
	}
}

func (q *Queue) call(ctx context.Context, keys Keyring, operation string, args ...any) (reply any, ok bool) {
	base := vault(keys, "").Name + ":jobs" + version
	head := []any{"eval", script, 2, base + ":due", base + ":payloads", operation, capacity, maxAttempts, patience.Milliseconds()}
	eval := redis.NewCmd(context.Background(), append(head, args...)...)
	if q.config.Redis.Do(ctx, base, eval) != nil { // it reports its own failures
		return nil, false
	}
	if err := eval.Err(); err != nil {
		q.config.Failed(err)
	}
	return eval.Val(), eval.Err() == nil
}

func vault(keys Keyring, of string) *redisx.Vault {
	id := sha256.Sum256([]byte("jobs/" + version + "\x00" + of))
	return new(redisx.NewVault(keys.KeyPrefix(), keys.Secret(), &id))
}

func name(keys Keyring, of string) string {
	return strings.Trim(strings.TrimPrefix(vault(keys, of).Name, keys.KeyPrefix()), "{}")
}
