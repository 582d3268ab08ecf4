package postgres

import (
	"context"
	"database/sql"
	"fmt"
)

// An EpochState is the epoch row as it is.
type EpochState struct {
	Epoch, Home, Reason string
	Off                 bool
	Lost                bool // it is missing, or from another database or server run
	Closed              bool
	Leased              bool // some process has used the cache in the last seconds
}

// Inspect reads the row, which unlike [Epoch.Renew] changes nothing.
func (e *Epoch) Inspect(ctx context.Context) (state EpochState, err error) {
	const query = `/* cacheplugin */ SELECT coalesce((SELECT json_build_object(
	  'Epoch', to_hex(epoch), 'Home', home, 'Reason', reason, 'Off', off, 'Lost', owner <> ` + ownerSQL + `,
	  'Closed', closed_until > clock_timestamp(), 'Leased', leased_until > clock_timestamp())::text FROM %s), '{"Lost": true}')`
	err = queryJSON(ctx, e.db, &state, fmt.Sprintf(query, e.table), e.table)
	return state, err
}

// Facts are what an operator needs to know of a server, as one role sees it.
type Facts struct {
	Version, Database, Role string

	WALLevel    string
	TrackCounts bool

	SchemaExists, MayCreate bool // the plugin's schema, and a table in it
	EpochExists             bool
	EpochLacks              []string // the privileges that the role lacks on the epoch table

	FeedRunning bool
	Unlogged    []string // tables that the feed cannot follow
}

// FeedName is the application name of the change feed's replication connection.
const FeedName = "cacheplugin_feed"

const factsSQL = `/* cacheplugin */
WITH home AS (SELECT oid FROM pg_catalog.pg_namespace WHERE nspname = $1::text),
  epoch AS (SELECT oid FROM pg_catalog.pg_class WHERE relname = '` + EpochTable + `' AND relnamespace IN (SELECT oid FROM home))
SELECT json_build_object(
  'Version', current_setting('server_version'),
  'Database', current_database(), 'Role', current_user,
  'WALLevel', current_setting('wal_level'), 'TrackCounts', current_setting('track_counts')::bool,
  'SchemaExists', EXISTS (SELECT FROM home), 'MayCreate', (SELECT has_schema_privilege(oid, 'CREATE') FROM home),
  'EpochExists', EXISTS (SELECT FROM epoch),
  'EpochLacks', ARRAY(SELECT needed FROM epoch, unnest('{SELECT,INSERT,UPDATE}'::text[]) needed WHERE NOT has_table_privilege(oid, needed)),
  'FeedRunning', EXISTS (SELECT FROM pg_catalog.pg_stat_activity WHERE datname = current_database() AND application_name = '` + FeedName + `'),
  'Unlogged', ARRAY(SELECT oid::regclass::text FROM pg_catalog.pg_class
    WHERE relkind = 'r' AND relpersistence = 'u' AND relname <> '` + EpochTable + `' ORDER BY 1))::text`

// Examine gathers the facts about a database whose epoch table is in schema.
func Examine(ctx context.Context, db *sql.DB, schema string) (facts Facts, err error) {
	err = queryJSON(ctx, db, &facts, factsSQL, schema)
	return facts, err
}
