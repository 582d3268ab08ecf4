package cacheplugin

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"log/slog"
	"reflect"
	"strconv"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"
	"gorm.io/gorm"

	"github.com/cacheplugin/cacheplugin/bloomsync"
	"github.com/cacheplugin/cacheplugin/internal/engine"
	"github.com/cacheplugin/cacheplugin/internal/postgres/plan"
)

// Config sets up a [Plugin]. Only Redis is required; a zero value is the default.
// Processes that share a database need not agree on anything but Redis and Schema.
type Config struct {
	// Redis is a single server, Sentinel or Cluster client, for Redis 7 or later.
	Redis redis.UniversalClient

	// TTL is the longest that a result is cached: 5 minutes. Each entry's is up to
	// a tenth shorter, so that entries do not expire together.
	TTL time.Duration
	// EmptyTTL is the same for a result with no rows: 30 seconds, or TTL if that is less.
	EmptyTTL time.Duration
	// DeleteDelay is how long after a commit its entries are deleted a second
	// time: 500 ms. A negative value turns the second delete off.
	DeleteDelay time.Duration
	// WatchEvery is how often one process of the fleet looks at PostgreSQL's statistics
	// for writes made without the plugin: 3 seconds. A negative value turns that off.
	WatchEvery time.Duration

	// Tables overrides settings by table. Every table is cached unless OnlyListed is set.
	Tables     []Table
	OnlyListed bool
	// Functions declares what database functions do, by name, in place of their bodies.
	Functions map[string]Function
	// Scope names the tenant of a read, for a program that changes the role or
	// settings of its connections. Reads with the same scope must see the same
	// rows. An empty scope is none.
	Scope func(context.Context) string

	// MemoryBytes bounds the memory tier: 64 MiB. A negative value turns it off.
	MemoryBytes int64
	// NoRedisTier keeps entries out of Redis, which then only carries invalidations.
	NoRedisTier bool
	// MaxResultBytes is the largest result that is cached: 4 MiB. Larger ones stream on.
	MaxResultBytes int
	// MaxLoads bounds how many cacheable reads of this process are at the database
	// at once, whether or not the cache is working: 32. The others queue.
	MaxLoads int
	// LockWait is how long a caller waits for another's load before it loads for itself: 5 seconds.
	LockWait time.Duration
	// RedisTimeout is how long a read waits for Redis, whatever the client's own timeouts,
	// and for the mutex of a process that has fallen silent: 100 ms.
	RedisTimeout time.Duration

	// Shadow answers every read from the database, and counts in [Stats] what the
	// cache would have answered and whether that differs.
	Shadow bool
	// Verify is the share of hits, from 0 to 1, that are checked in the same way.
	Verify float64

	// Schema holds the plugin's one table: "public".
	Schema string
	// Control is a pool to the same database for the plugin's own statements. It must
	// not be the application's. By default the plugin connects as that pool does.
	Control *sql.DB
	// Logger is slog.Default() by default. It never gets an argument's value.
	Logger *slog.Logger

	// Disabled leaves plain GORM, on any dialect and with no Redis, for a program's own tests.
	Disabled bool
}

// A Table is the settings of one table.
type Table struct {
	// Model is a model, or the name of a table that exists already.
	Model any
	// Skip keeps reads of the table out of the cache.
	Skip bool
	// TTL replaces Config.TTL. A read of several tables has the least of theirs.
	TTL time.Duration
	// Bloom answers lookups of absent keys without the database. Building it scans the table.
	Bloom *bloomsync.Config
	// ValidKey reports whether a row could have key, in text form, as its primary
	// key. A lookup of keys that could not is answered as empty, with no I/O.
	ValidKey func(key string) bool
}

// KeyRange is a [Table.ValidKey] for integers from low to high, inclusive.
func KeyRange(low, high int64) func(key string) bool {
	return func(key string) bool {
		n, err := strconv.ParseInt(key, 10, 64)
		return err == nil && low <= n && n <= high
	}
}

// A Function declares what a database function does. Reads that call one that is
// Pure, or has Reads, are cached; a call of one that has Writes invalidates just those tables.
type Function = plan.Function

// maxDuration bounds every duration, far above any use and far below an overflow.
const maxDuration = 10 * 365 * 24 * time.Hour

func (c *Config) validate() error {
	if client := reflect.ValueOf(c.Redis); !client.IsValid() || client.Kind() == reflect.Pointer && client.IsNil() {
		return errors.New("Config.Redis is nil")
	}
	if _, ring := c.Redis.(*redis.Ring); ring {
		return errors.New("Config.Redis is a Ring, whose clients may disagree on where a key lives; use a Client or a ClusterClient")
	}
	return errors.Join(
		within("Config.TTL", c.TTL, maxDuration),
		within("Config.EmptyTTL", c.EmptyTTL, maxDuration),
		within("Config.DeleteDelay", max(c.DeleteDelay, 0), time.Hour),
		within("Config.WatchEvery", max(c.WatchEvery, 0), time.Hour),
		within("Config.LockWait", c.LockWait, maxDuration),
		within("Config.RedisTimeout", c.RedisTimeout, time.Minute),
		within("Config.MaxResultBytes", c.MaxResultBytes, 256<<20),
		within("Config.MaxLoads", c.MaxLoads, 1<<20),
		within("Config.Verify", c.Verify, 1),
	)
}

func within[T time.Duration | int | float64](field string, value, most T) error {
	if value >= 0 && value <= most {
		return nil
	}
	return fmt.Errorf("%s is %v, and must be from 0 to %v", field, value, most)
}

// resolve checks the config, and fills in its defaults.
func (c *Config) resolve(ctx context.Context, db *gorm.DB) (engine.Config, error) {
	if err := c.validate(); err != nil {
		return engine.Config{}, err
	}
	if pool, _ := db.DB(); c.Control == pool { // it has been checked to have one
		return engine.Config{}, errors.New("Config.Control is the application's own pool, which may be full when a commit needs it")
	}
	if c.Control != nil && c.Control.Stats().MaxOpenConnections > 0 && c.Control.Stats().MaxOpenConnections < 4+len(c.Tables) {
		return engine.Config{}, errors.New("Config.Control must allow four connections and one for each of Tables, or a scan could hold up a commit")
	}
	resolved := engine.Config{
		Redis:          c.Redis,
		RedisTimeout:   cmp.Or(c.RedisTimeout, 100*time.Millisecond),
		Control:        c.Control,
		Schema:         cmp.Or(c.Schema, "public"),
		Logger:         cmp.Or(c.Logger, slog.Default()),
		TTL:            cmp.Or(c.TTL, 5*time.Minute),
		EmptyTTL:       cmp.Or(c.EmptyTTL, 30*time.Second),
		DeleteDelay:    cmp.Or(c.DeleteDelay, 500*time.Millisecond),
		WatchEvery:     max(cmp.Or(c.WatchEvery, 3*time.Second), 0),
		LockWait:       cmp.Or(c.LockWait, 5*time.Second),
		MaxLoads:       cmp.Or(c.MaxLoads, 32),
		MemoryBytes:    max(cmp.Or(c.MemoryBytes, 64<<20), 0),
		NoRedisTier:    c.NoRedisTier,
		MaxResultBytes: cmp.Or(c.MaxResultBytes, 4<<20),
		OnlyListed:     c.OnlyListed,
		Functions:      c.Functions,
		Scope:          c.Scope,
		Shadow:         c.Shadow,
		Verify:         c.Verify,
	}
	listed := map[string]int{}
	for i := range c.Tables {
		table, err := c.Tables[i].resolve(ctx, db, &resolved)
		if earlier, twice := listed[table.Name]; err == nil && twice {
			err = fmt.Errorf("table %q is in Config.Tables[%d] too", table.Name, earlier)
		}
		if err != nil {
			return engine.Config{}, fmt.Errorf("Config.Tables[%d]: %w", i, err)
		}
		listed[table.Name] = i
		resolved.Tables = append(resolved.Tables, table)
	}
	return resolved, nil
}

func (t *Table) resolve(ctx context.Context, db *gorm.DB, config *engine.Config) (engine.Table, error) {
	name, primaryFields, err := tableOf(db, t.Model)
	if err != nil {
		return engine.Table{}, err
	}
	_, named := t.Model.(string)
	resolved := engine.Table{Name: name, MustExist: named, Skip: t.Skip, TTL: t.TTL, ValidKey: t.ValidKey}
	if err := within("TTL", t.TTL, maxDuration); err != nil || t.Bloom == nil {
		return resolved, err
	}
	switch {
	case t.Skip:
		return resolved, errors.New("it has both Skip and Bloom")
	case !named && t.Bloom.Column == "" && primaryFields != 1:
		return resolved, fmt.Errorf("table %s cannot have a Bloom filter: it has no usable key, as its primary key is not one column", name)
	}
	bloom := *t.Bloom
	bloom.MaxAge = cmp.Or(bloom.MaxAge, t.TTL, config.TTL)
	resolved.Bloom = &bloom
	return resolved, bloom.Validate(ctx, config.Redis)
}

// tableOf takes a model or a table name, as GORM's Migrator does.
func tableOf(db *gorm.DB, model any) (name string, primaryFields int, err error) {
	if name, ok := model.(string); ok {
		return strings.TrimSpace(name), 0, nil
	}
	stmt := gorm.Statement{DB: db}
	if err := stmt.Parse(model); err != nil {
		return "", 0, fmt.Errorf("unknown model %T: %w", model, err)
	}
	return stmt.Schema.Table, len(stmt.Schema.PrimaryFields), nil
}
