package main

import (
	"context"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/jackc/pgx/v5"
	"github.com/redis/go-redis/v9"

	"github.com/cacheplugin/cacheplugin/internal/postgres"
	"github.com/cacheplugin/cacheplugin/internal/postgres/plan"
)

type level string

const (
	fine    level = "ok"
	warning level = "warn" // the cache works, with a limit
	failure level = "fail"
)

type check struct {
	Level  level  `json:"level"`
	Name   string `json:"name"`
	Detail string `json:"detail"`
}

type uncachedTable struct {
	Table  string `json:"table"`
	Reason string `json:"reason"`
}

type diagnosis struct {
	Checks   []check         `json:"checks"`
	Uncached []uncachedTable `json:"uncached"`
}

func (d *diagnosis) add(l level, name, format string, args ...any) {
	d.Checks = append(d.Checks, check{l, name, fmt.Sprintf(format, args...)})
}

func (d *diagnosis) healthy() bool {
	return !slices.ContainsFunc(d.Checks, func(c check) bool { return c.Level == failure })
}

func (d *diagnosis) print(w io.Writer) {
	for _, c := range d.Checks {
		fmt.Fprintf(w, "%-5s %-12s %s\n", c.Level, c.Name, c.Detail)
	}
	for _, t := range d.Uncached {
		fmt.Fprintf(w, "not cached: %s: %s\n", t.Table, t.Reason)
	}
}

// doctor goes on past a server that fails, to say all that is wrong at once.
func doctor(ctx context.Context, s *servers) (report, error) {
	d := &diagnosis{Uncached: []uncachedTable{}}
	if err := d.checkPostgres(ctx, s); err != nil {
		d.add(failure, "postgres", "%v", err)
	}
	if s.client == nil {
		d.add(warning, "redis", "not checked: give --redis or $REDIS_URL")
	} else if err := d.checkRedis(ctx, s); err != nil {
		d.add(failure, "redis", "%v", err)
	}
	return d, nil
}

func (d *diagnosis) checkPostgres(ctx context.Context, s *servers) error {
	database, err := s.reachPostgres(ctx)
	if err != nil {
		return err
	}
	facts, err := postgres.Examine(ctx, s.db, s.schema)
	if err != nil {
		return err
	}
	d.add(fine, "postgres", "version %s, database %s, role %s", facts.Version, facts.Database, facts.Role)
	if d.checkPrivileges(s.schema, facts) {
		switch r, err := s.status(ctx, database, facts); {
		case err != nil:
			return err
		case r.redisFault:
			d.add(failure, "cache", "%s", r.Redis)
		case r.State != stateOpen:
			d.add(warning, "cache", "%s: %s", r.State, r.Reason)
		default:
			d.add(fine, "cache", stateOpen)
		}
	}
	if facts.TrackCounts {
		d.add(fine, "watcher", "table statistics are kept")
	} else {
		d.add(warning, "watcher", "track_counts is off, so outside writes go unnoticed until the TTL")
	}
	d.checkFeed(facts)

	catalog, err := s.catalog(ctx)
	if err != nil {
		return err
	}
	for _, table := range catalog.Tables() {
		switch p := catalog.Plan("SELECT * FROM " + table.SQL); {
		case table.Bypass == plan.Sequence || table.Bypass == plan.Uncached:
		case p.Bypass != "":
			d.Uncached = append(d.Uncached, uncachedTable{table.SQL, string(p.Bypass) + ": " + p.Detail})
		case p.NeedsScope:
			d.Uncached = append(d.Uncached, uncachedTable{table.SQL, "its rows depend on the session, as with row security; set Config.Scope"})
		case table.Ambiguous:
			d.Uncached = append(d.Uncached, uncachedTable{table.SQL, "another schema has the same name; qualify it, or set Config.Scope"})
		}
	}
	return nil
}

// checkPrivileges reports whether the epoch table is there to be read.
func (d *diagnosis) checkPrivileges(schema string, facts postgres.Facts) bool {
	table, role := pgx.Identifier{schema, postgres.EpochTable}.Sanitize(), pgx.Identifier{facts.Role}.Sanitize()
	switch {
	case !facts.SchemaExists:
		d.add(failure, "privileges", "there is no schema %q", schema)
	case !facts.EpochExists && facts.MayCreate:
		d.add(fine, "privileges", "%s does not exist yet, and the role may create it", table)
	case !facts.EpochExists:
		d.add(failure, "privileges", "%s does not exist, and the role may not create it; db.Use's error has the SQL for an administrator", table)
	case len(facts.EpochLacks) > 0:
		d.add(failure, "privileges", "run GRANT %s ON %s TO %s", strings.Join(facts.EpochLacks, ", "), table, role)
	default:
		d.add(fine, "privileges", "the role may use %s", table)
		return true
	}
	return false
}

func (d *diagnosis) checkFeed(facts postgres.Facts) {
	const name = "change feed"
	switch {
	case facts.FeedRunning && len(facts.Unlogged) > 0:
		d.add(warning, name, "running, but not for unlogged tables: %s", strings.Join(facts.Unlogged, ", "))
	case facts.FeedRunning:
		d.add(fine, name, "running")
	default:
		d.add(fine, name, "not running (optional; it needs wal_level = logical, and that is %s)", facts.WALLevel)
	}
}

// probeScript does what the plugin's scripts need beyond data commands, and writes nothing.
const probeScript = `#!lua flags=no-writes
redis.call('TIME')
local denied = {}
for _, command in ipairs({{'HSET', KEYS[1], 'f', 'v'}, {'RPUSH', KEYS[1], 'v'}, {'ZADD', KEYS[1], '0', 'v'}, {'SET', KEYS[1], 'v'}, {'UNLINK', KEYS[1]}}) do
  if not redis.acl_check_cmd(unpack(command)) then denied[#denied + 1] = command[1] end
end
redis.call('INFO', 'replication')
return table.concat(denied, ', ')`

func (d *diagnosis) checkRedis(ctx context.Context, s *servers) error {
	if err := s.reachRedis(ctx); err != nil {
		return err
	}
	if err := d.checkMasters(ctx, s.client); err != nil {
		return fmt.Errorf("the plugin needs INFO: %w", err)
	}
	switch denied, err := s.client.Eval(ctx, probeScript, []string{"cacheplugin:doctor"}).Text(); {
	case err != nil:
		d.add(failure, "scripts", "the plugin needs Redis 7, and EVAL, TIME and INFO on keys that start with cacheplugin: %v", err)
	case denied != "":
		d.add(failure, "scripts", "the user may not run %s on keys that start with cacheplugin:", denied)
	default:
		d.add(fine, "scripts", "the user may run scripts that write")
	}
	return nil
}

func (d *diagnosis) checkMasters(ctx context.Context, client redis.UniversalClient) error {
	var mu sync.Mutex
	visit := func(ctx context.Context, master *redis.Client) error {
		info := master.InfoMap(ctx)
		mu.Lock()
		defer mu.Unlock()
		if info.Err() == nil {
			d.checkMaster(info)
		}
		return info.Err()
	}
	if cluster, ok := client.(*redis.ClusterClient); ok {
		return cluster.ForEachMaster(ctx, visit)
	}
	return visit(ctx, client.(*redis.Client))
}

func (d *diagnosis) checkMaster(info *redis.InfoCmd) {
	version, port := info.Item("Server", "redis_version"), info.Item("Server", "tcp_port")
	major, _ := strconv.Atoi(strings.Split(version, ".")[0]) // zero is too old as well
	switch {
	case info.Item("Server", "redis_mode") == "sentinel":
		d.add(failure, "redis", "port %s is a Sentinel: add ?master_name=NAME to the URL", port)
		return
	case major < 7:
		d.add(failure, "redis", "version %s on port %s; the plugin needs 7 or later", version, port)
	case info.Item("Replication", "role") != "master":
		d.add(failure, "redis", "port %s is a replica; the plugin needs the master", port)
	default:
		d.add(fine, "redis", "version %s on port %s", version, port)
	}
	switch policy := info.Item("Memory", "maxmemory_policy"); {
	case info.Item("Memory", "maxmemory") == "0":
		d.add(warning, "eviction", "maxmemory is not set, so only the TTL bounds Redis's memory; set it, with volatile-lru")
	case strings.HasPrefix(policy, "volatile-"):
		d.add(fine, "eviction", "%s evicts entries and spares the log", policy)
	case policy == "noeviction":
		d.add(warning, "eviction", "with noeviction, a full Redis takes no new entries; prefer volatile-lru")
	default:
		d.add(warning, "eviction", "%s can evict the log, which is safe but empties the cache; prefer volatile-lru", policy)
	}
}
