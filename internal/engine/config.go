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
	WatchEvery                 time.Duration // zero for no watcher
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
