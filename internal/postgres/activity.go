package postgres

import (
	"context"
	"database/sql"
	"encoding/json"
	"time"

	"github.com/cacheplugin/cacheplugin/consistency"
)

// ReportLag is how long after a write its session may wait before it adds to the
// table's counters: one second while it is busy, and then ten while it is idle.
const ReportLag = 11 * time.Second

// Activity is what PostgreSQL tells any role about the writes to a database.
type Activity struct {
	At       consistency.Time
	Snapshot string // the same for as long as no transaction that has written ends
	ResetAt  string // when the counters were last reset
	// LongRunning is when each transaction that has been open for some seconds
	// began. Its session reports nothing until it ends, earlier writes included.
	LongRunning []consistency.Time
	Relations   map[uint32]Relation // by oid
}

// A Relation is a table, a partition or a materialized view.
type Relation struct {
	Schema string `json:",omitempty"`
	Name   string `json:",omitempty"`
	Writes int64  // rows inserted, updated or deleted, whether or not that was committed
	File   uint32 // TRUNCATE and REFRESH replace it
}

// activitySQL calls the functions behind pg_stat_user_tables, which also sums over
// every index. It locks none of the user's tables.
const activitySQL = `/* cacheplugin */ SELECT json_build_object(
  'At', (extract(epoch FROM statement_timestamp()) * 1e9)::bigint,
  'Snapshot', pg_current_snapshot()::text,
  'ResetAt', (SELECT extract(epoch FROM pg_stat_get_db_stat_reset_time(oid))::text
    FROM pg_catalog.pg_database WHERE datname = current_database()),
  'LongRunning', ARRAY(SELECT (extract(epoch FROM xact_start) * 1e9)::bigint FROM pg_catalog.pg_stat_activity
    WHERE datname = current_database() AND backend_type = 'client backend'
      AND xact_start < statement_timestamp() - interval '5s'),
  'Relations', (SELECT json_object_agg(c.oid, json_build_object('Schema', n.nspname, 'Name', c.relname, 'File', c.relfilenode::bigint,
      'Writes', pg_stat_get_tuples_inserted(c.oid) + pg_stat_get_tuples_updated(c.oid) + pg_stat_get_tuples_deleted(c.oid)))
    FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace
    WHERE c.oid >= 16384 AND c.relkind IN ('r', 'm') AND c.relpersistence <> 't' AND c.relname <> '` + EpochTable + `'))::text`

// ReadActivity reads the counters of every relation that has rows.
func ReadActivity(ctx context.Context, db *sql.DB) (a Activity, err error) {
	err = queryJSON(ctx, db, &a, activitySQL)
	return a, err
}

// Login returns the role that db logs in as.
func Login(ctx context.Context, db *sql.DB) (role string, err error) {
	err = db.QueryRowContext(ctx, `/* cacheplugin */ SELECT session_user::text`).Scan(&role)
	return role, err
}

func queryJSON(ctx context.Context, db *sql.DB, into any, query string, args ...any) error {
	var encoded []byte
	if err := db.QueryRowContext(ctx, query, args...).Scan(&encoded); err != nil {
		return err
	}
	return json.Unmarshal(encoded, into)
}
