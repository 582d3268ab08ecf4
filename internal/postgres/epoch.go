// Package postgres is all that the plugin knows of PostgreSQL, together with its
// subpackage plan: the epoch row, sessions, transactions and connections.
package postgres

import (
	"context"
	"crypto/rand"
	"database/sql"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/cacheplugin/cacheplugin/consistency"
)

// EpochTable is the name of the plugin's one table.
const EpochTable = "cacheplugin_epoch"

// The table is unlogged, so a crash, a failover or a physical restore empties it.
const createEpochSQL = `CREATE UNLOGGED TABLE %[1]s (
  only_row     boolean PRIMARY KEY DEFAULT true CHECK (only_row),
  owner        text NOT NULL,
  epoch        bigint NOT NULL,
  home         text NOT NULL,
  secret       bytea NOT NULL,
  leased_until timestamptz NOT NULL,
  drained_at   timestamptz NOT NULL,
  closed_until timestamptz NOT NULL,
  off          boolean NOT NULL DEFAULT false,
  reason       text NOT NULL
)`

// databaseSQL identifies the database: a clone copies the row, but not this.
const databaseSQL = `(SELECT to_hex(system_identifier) || '-' || d.oid
  FROM pg_catalog.pg_control_system(), pg_catalog.pg_database d WHERE d.datname = current_database())`

// ownerSQL also changes with a restart, which may be from a copy of the data
// directory, and with the table's file, which a logical restore replaces.
const ownerSQL = `concat_ws(' ', ` + databaseSQL + `, pg_relation_filenode($1::text::regclass),
  extract(epoch FROM pg_postmaster_start_time()))`

// replaceSQL is the first rule of [consistency.Arbiter]. $4 and $5 are how long
// earlier leases, and then earlier fences, may still run.
const replaceSQL = `/* cacheplugin */
INSERT INTO %[1]s AS old (owner, epoch, home, secret, leased_until, drained_at, closed_until, reason)
SELECT ` + ownerSQL + `, $2::bigint, '', $3::bytea, leased, leased, leased + $5::float8 * interval '1s',
  'the epoch row was lost, or PostgreSQL was restarted, restored or cloned'
FROM (SELECT clock_timestamp() + $4::float8 * interval '1s') AS earlier (leased)
ON CONFLICT (only_row) DO UPDATE SET
  (owner, epoch, home, secret, leased_until, drained_at, closed_until, reason) =
  (excluded.owner, excluded.epoch, '', excluded.secret, excluded.leased_until, excluded.drained_at,
   excluded.closed_until, excluded.reason)
WHERE old.owner <> excluded.owner`

// renewSQL is the other rules. Even a renewal that changes nothing takes the row's
// lock, or it could read the row as open while a closure is being committed. The
// row is only written when it changes, which bounds its dead versions however many
// processes there are. $9 keeps a renewal by itself from waiting for a synchronous standby.
const renewSQL = `/* cacheplugin */
WITH locked AS MATERIALIZED (
  SELECT * FROM %[1]s WHERE owner = ` + ownerSQL + ` FOR UPDATE
), timed AS MATERIALIZED (
  SELECT *, clock_timestamp() AS now, CASE WHEN $9::boolean THEN set_config('synchronous_commit', 'off', true) END,
    $2::text AS history, $3::text AS closing, $5::text AS who, $6::float8 * interval '1s' AS lease,
    $7::float8 * interval '1s' AS fence, $8::float8 * interval '1s' AS slack
  FROM locked
), judged AS (
  SELECT *, closed_until <= now AS open,
    history NOT IN ('', home) AND leased_until <= now AS moves,
    history <> '' AND history = home AND leased_until < now + lease - slack AS confirms,
    (closing <> '' OR off) AND closed_until < now + fence - slack AS closes
  FROM timed
), next AS (
  SELECT now, secret, off, moves OR confirms OR closes AS changed,
    CASE WHEN moves OR closes AND open THEN $4::bigint ELSE epoch END AS epoch,
    CASE WHEN moves THEN history ELSE home END AS home,
    CASE WHEN moves OR confirms THEN now + lease ELSE leased_until END AS leased_until,
    CASE WHEN closes AND open THEN leased_until ELSE drained_at END AS drained_at,
    greatest(closed_until, CASE WHEN moves THEN leased_until + fence END,
      CASE WHEN closes THEN now + fence END) AS closed_until,
    CASE WHEN off OR NOT open THEN reason
      WHEN closes THEN who || ' closed it: ' || closing
      WHEN moves THEN who || ' found that Redis has lost its data or been replaced'
      ELSE reason END AS reason
  FROM judged
), written AS (
  UPDATE %[1]s SET (epoch, home, leased_until, drained_at, closed_until, reason) =
    (next.epoch, next.home, next.leased_until, next.drained_at, next.closed_until, next.reason)
  FROM next WHERE next.changed
)
SELECT ` + databaseSQL + `, epoch, home, secret, off, reason, extract(epoch FROM now)::float8,
  extract(epoch FROM leased_until - now)::float8, extract(epoch FROM closed_until - now)::float8,
  extract(epoch FROM drained_at - now)::float8
FROM next`

// An Epoch is the epoch row. It implements [consistency.Arbiter].
type Epoch struct {
	db    *sql.DB
	table string
	who   string
	renew string
}

// NewEpoch returns the epoch row in schema, reached through db.
func NewEpoch(db *sql.DB, schema string) *Epoch {
	host, _ := os.Hostname() // only a label
	table := pgx.Identifier{schema, EpochTable}.Sanitize()
	return &Epoch{db, table, fmt.Sprintf("%s[%d]", host, os.Getpid()), fmt.Sprintf(renewSQL, table)}
}

// Exists reports whether the table has been created.
func (e *Epoch) Exists(ctx context.Context) (exists bool, err error) {
	err = e.db.QueryRowContext(ctx, `/* cacheplugin */ SELECT to_regclass($1::text) IS NOT NULL`, e.table).Scan(&exists)
	return exists, err
}

// Install creates the table if there is none. Nobody can hold a lease on a table
// that did not exist, so this is the one way into an epoch without a wait.
func (e *Epoch) Install(ctx context.Context) error {
	exists, err := e.Exists(ctx)
	if err == nil && !exists {
		err = e.create(ctx, -consistency.FenceLease)
	}
	if err == nil {
		_, err = e.Renew(ctx, consistency.Request{})
	}
	if !hasCode(err, insufficientPrivilege, readOnlyTransaction, undefinedSchema) {
		return err
	}
	var role string
	_ = e.db.QueryRowContext(ctx, `/* cacheplugin */ SELECT quote_ident(current_user)`).Scan(&role) // only for the message
	setup := fmt.Sprintf("GRANT SELECT, INSERT, UPDATE ON %s TO %s;", e.table, role)
	if !exists {
		setup = fmt.Sprintf(createEpochSQL, e.table) + ";\n" + setup
	}
	return fmt.Errorf("%w; have an administrator run:\n%s", err, setup)
}

func (e *Epoch) create(ctx context.Context, leased time.Duration) error {
	tx, err := e.db.BeginTx(ctx, nil)
	if err != nil {
		return err
	}
	defer tx.Rollback() //nolint:errcheck // nothing to do after a commit
	if _, err = tx.ExecContext(ctx, "/* cacheplugin */ "+fmt.Sprintf(createEpochSQL, e.table)); err == nil {
		err = e.replace(ctx, tx, leased)
	}
	if err == nil {
		err = tx.Commit()
	}
	if hasCode(err, duplicateTable, duplicateObject, uniqueViolation) {
		return nil // another process was first
	}
	return err
}

type execer interface {
	ExecContext(ctx context.Context, query string, args ...any) (sql.Result, error)
}

func (e *Epoch) replace(ctx context.Context, db execer, leased time.Duration) error {
	secret := make([]byte, len(consistency.Grant{}.Secret))
	_, _ = rand.Read(secret) // never fails
	_, err := db.ExecContext(ctx, fmt.Sprintf(replaceSQL, e.table),
		e.table, newEpoch(), secret, leased.Seconds(), consistency.FenceLease.Seconds())
	return err
}

func newEpoch() int64 {
	var random [8]byte
	_, _ = rand.Read(random[:]) // never fails
	return int64(binary.LittleEndian.Uint64(random[:]) | 1)
}

// Renew implements [consistency.Arbiter].
func (e *Epoch) Renew(ctx context.Context, request consistency.Request) (grant consistency.Grant, err error) {
	for range 4 {
		switch grant, err = e.renewOnce(ctx, e.db, request); {
		case errors.Is(err, sql.ErrNoRows):
			if err := e.replace(ctx, e.db, consistency.EpochLease); err != nil {
				return grant, err
			}
		case hasCode(err, undefinedTable):
			if err := e.create(ctx, consistency.EpochLease); err != nil {
				return grant, err
			}
		case !hasCode(err, serializationFailure): // under a stricter default isolation
			return grant, err
		}
	}
	return grant, err
}

// Within returns the epoch row as seen from a transaction of the user's.
func (e *Epoch) Within(tx *sql.Tx) consistency.Arbiter { return epochWithin{e, tx} }

type epochWithin struct {
	epoch *Epoch
	tx    *sql.Tx
}

// Renew leaves the transaction as it was if it fails, as it may under another
// role or a stricter isolation.
func (w epochWithin) Renew(ctx context.Context, request consistency.Request) (grant consistency.Grant, err error) {
	if _, err = w.tx.ExecContext(ctx, `/* cacheplugin */ SAVEPOINT cacheplugin_epoch`); err != nil {
		return grant, err
	}
	if grant, err = w.epoch.renewOnce(ctx, w.tx, request); errors.Is(err, sql.ErrNoRows) {
		if err = w.epoch.replace(ctx, w.tx, consistency.EpochLease); err == nil {
			grant, err = w.epoch.renewOnce(ctx, w.tx, request)
		}
	}
	if err != nil {
		_, _ = w.tx.ExecContext(ctx, `/* cacheplugin */ ROLLBACK TO cacheplugin_epoch`) // if not, COMMIT fails
	}
	return grant, err
}

func (e *Epoch) renewOnce(ctx context.Context, db RowQuerier, request consistency.Request) (g consistency.Grant, err error) {
	_, alone := db.(*sql.DB)
	var epoch int64
	var secret []byte
	var now, leased, closed, draining float64
	err = db.QueryRowContext(ctx, e.renew, e.table, request.History, request.Close, newEpoch(), e.who,
		consistency.EpochLease.Seconds(), consistency.FenceLease.Seconds(), consistency.RenewEvery.Seconds(), alone,
	).Scan(&g.Database, &epoch, &g.Home, &secret, &g.Off, &g.Reason, &now, &leased, &closed, &draining)
	seconds := func(s float64) time.Duration { return time.Duration(s * float64(time.Second)) }
	g.Epoch, g.Now, g.Leased, g.Closed, g.Draining = uint64(epoch), seconds(now), seconds(leased), seconds(closed), seconds(draining)
	copy(g.Secret[:], secret)
	return g, err
}

// Switch turns the cache off, or on again, for every process. It returns how long
// some may still serve.
func (e *Epoch) Switch(ctx context.Context, off bool) (draining time.Duration, err error) {
	if _, err = e.Renew(ctx, consistency.Request{}); err != nil {
		return 0, err
	}
	query := fmt.Sprintf(`/* cacheplugin */ UPDATE %s SET off = $1, reason = $2 WHERE off <> $1`, e.table)
	if _, err = e.db.ExecContext(ctx, query, off, e.who+" switched it off"); err != nil {
		return 0, err
	}
	grant, err := e.Renew(ctx, consistency.Request{})
	return max(grant.Draining, 0), err
}
