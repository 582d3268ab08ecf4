// Package engine is the cache of one database, in terms of SQL texts and
// arguments. It joins the planner, the protocol, the two tiers and the filters,
// and knows nothing of GORM.
package engine

import (
	"context"
	"database/sql"
	"log/slog"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/cacheplugin/cacheplugin/bloomsync"
	"github.com/cacheplugin/cacheplugin/internal/postgres/plan"
)

// Config is the public Config, validated and with its defaults filled in.
type Config struct {
	Redis        redis.UniversalClient
	RedisTimeout time.Duration
	Control      *sql.DB // nil to make connections like the pool's
	Schema       string
	Logger       *slog.Logger

	TTL, EmptyTTL, DeleteDelay time.Duration
	LockWait                   time.Duration
	MaxLoads                   int
	MemoryBytes                int64 // zero for no memory tier
	NoRedisTier                bool
	MaxResultBytes             int

	Tables     []Table
	OnlyListed bool
	Functions  map[string]plan.Function
	Scope      func(context.Context) string

	Shadow bool
	Verify float64
}

// A Table is the settings of one table. Zero values leave the defaults.
type Table struct {
	Name      string
	MustExist bool
	Skip      bool
	TTL       time.Duration
	Bloom     *bloomsync.Config
	ValidKey  func(string) bool
}

// Options are the settings of one read.
type Options struct {
	Skip      bool
	TTL       time.Duration
	Stale     time.Duration
	ExpireAt  time.Time
	Spread    time.Duration
	Reload    bool // load even if there is an entry
	Eager     bool // cache on first sight, however many misses came before
	Impatient bool // fail with store.ErrBusy rather than load after a long wait
	Rowwise   bool // the order of the rows does not matter, so a list of keys may be cached key by key
}
