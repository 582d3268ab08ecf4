package bloomsync

import (
	"context"
	"fmt"
	"log/slog"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/cacheplugin/cacheplugin/consistency"
	"github.com/cacheplugin/cacheplugin/internal/redisx"
)

// A Placement is where a filter's bits are kept.
type Placement int

const (
	// InProcess keeps a copy in each process, at 2 bytes a key. A lookup makes no round trip.
	InProcess Placement = iota
	// RedisBitmap keeps one copy in a Redis string. A lookup makes one round trip.
	RedisBitmap
	// RedisModule is like RedisBitmap, but uses the BF commands, which the server must have.
	RedisModule
)

// String returns the name of the constant.
func (p Placement) String() string {
	switch p {
	case InProcess:
		return "InProcess"
	case RedisBitmap:
		return "RedisBitmap"
	case RedisModule:
		return "RedisModule"
	}
	return fmt.Sprintf("Placement(%d)", int(p))
}

// Config describes one filter. The zero value is a filter on the primary key,
// kept in each process. Filters size themselves.
type Config struct {
	// Column is a unique column of integers, uuids or text. The default is the primary key.
	Column string
	// Placement is where the bits are kept. The default is InProcess.
	Placement Placement
	// MaxAge is how long one scan of the table is relied on, and so the longest that
	// a row inserted without the plugin is denied. It should be at least three times
	// what a scan takes. The default is the table's TTL.
	MaxAge time.Duration
	// Progress, if set, is called as a scan goes on and when it ends. The scan waits for it.
	Progress func(Progress)
}

// Progress says how far a scan has come.
type Progress struct {
	Name    string // of the filter
	Keys    int    // scanned so far
	Total   int    // counted before the scan, so Keys may end elsewhere
	Elapsed time.Duration
	Done    bool
}

// validateTimeout is all that a Redis that is down may delay a program's start. It
// allows for a first connection on a busy machine, or a missing module would go unreported.
const validateTimeout = 3 * time.Second

// Validate reports the first field that cannot work. A Redis that does not answer is no error.
func (c Config) Validate(ctx context.Context, client redis.UniversalClient) error {
	switch {
	case c.MaxAge < 0:
		return fmt.Errorf("bloomsync: MaxAge is negative (%v)", c.MaxAge)
	case c.Placement < InProcess || c.Placement > RedisModule:
		return fmt.Errorf("bloomsync: Placement is %d, which is none of InProcess, RedisBitmap and RedisModule", int(c.Placement))
	case c.Placement != RedisModule:
		return nil
	}
	_, err := redisx.Within(ctx, validateTimeout, func(ctx context.Context) (bool, error) {
		return client.BFExists(ctx, consistency.KeyPrefix("bloom"), "").Result()
	})
	if redis.HasErrorPrefix(err, "unknown command") {
		return fmt.Errorf("bloomsync: Placement is RedisModule, but the server lacks the Bloom module; load it, or use InProcess or RedisBitmap: %w", err)
	}
	return nil
}

// A Source is a column, and the means to follow it. Every field is required.
type Source struct {
	// Name tells the column from all others in its database, as tags do not: tables of
	// one name in two schemas share theirs. Only filters of one name share snapshots.
	Name          string
	Node          *consistency.Node
	Redis         redis.UniversalClient
	Batcher       *redisx.Batcher
	Logger        *slog.Logger
	Table, Column consistency.Tag

	// Count returns the number of values that Scan would yield now.
	Count func(ctx context.Context) (int, error)
	// Scan yields, one at a time, every value that was committed before the call
	// and is not written during it. It must not return nil after yielding less.
	Scan func(ctx context.Context, yield func(value consistency.Tag)) error
}
