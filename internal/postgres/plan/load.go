package plan

import (
	"context"
	"database/sql"
	"encoding/json"
	"fmt"
)

// A snapshot is the catalog's rows, as of one moment.
type snapshot struct {
	fingerprint, temporary string
	oldStrings             bool
	transcodes             bool // the client's bytes for a text are not the server's

	relations     []relationRow
	columns       []columnRow
	types         []typeRow
	indexes       []indexRow
	foreignKeys   []foreignKeyRow
	inheritance   []inheritanceRow
	triggers      []triggerRow
	eventTriggers []triggerRow
	trees         []treeRow
	routines      []routineRow
	operators     []operatorRow
}

// Load reads the catalog in one snapshot. It needs no privilege, and locks none
// of the user's tables.
func Load(ctx context.Context, db *sql.DB, options Options) (*Catalog, error) {
	var rows snapshot
	if err := rows.read(ctx, db); err != nil {
		return nil, fmt.Errorf("reading the catalog: %w", err)
	}
	c := build(&rows, options)
	c.temporary = rows.temporary
	return c, nil
}

// Current reports whether Load is known to find what it found for c, at a fraction of its cost.
func (c *Catalog) Current(ctx context.Context, db *sql.DB) bool {
	rows, err := glance(ctx, db)
	return err == nil && rows.fingerprint == c.Fingerprint && rows.temporary == c.temporary
}

// Fingerprint returns a text that changes with any definition or privilege that
// a plan or a result depends on. Temporary relations do not count.
func Fingerprint(ctx context.Context, db *sql.DB) (string, error) {
	rows, err := glance(ctx, db)
	return rows.fingerprint, err
}

// glance reads only the fingerprints of a snapshot.
func glance(ctx context.Context, db *sql.DB) (rows snapshot, _ error) {
	tx, err := rows.begin(ctx, db)
	if err != nil {
		return rows, fmt.Errorf("reading the catalog's fingerprint: %w", err)
	}
	_ = tx.Rollback() // it wrote nothing
	return rows, nil
}

const prepareQuery = `/* cacheplugin */ SELECT
	pg_catalog.current_setting('standard_conforming_strings') = 'off',
	pg_catalog.current_setting('client_encoding') <> pg_catalog.current_setting('server_encoding'),
	pg_catalog.concat(
		pg_catalog.set_config('search_path', 'pg_catalog, pg_temp', true),
		pg_catalog.set_config('standard_conforming_strings', 'on', true),
		pg_catalog.set_config('lock_timeout', '1s', true),
		pg_catalog.set_config('jit', 'off', true))`

// begin starts the snapshot's transaction, and reads the fingerprint in it.
func (s *snapshot) begin(ctx context.Context, db *sql.DB) (*sql.Tx, error) {
	tx, err := db.BeginTx(ctx, &sql.TxOptions{Isolation: sql.LevelRepeatableRead, ReadOnly: true})
	if err != nil {
		return nil, err
	}
	if err = tx.QueryRowContext(ctx, prepareQuery).Scan(&s.oldStrings, &s.transcodes, new(string)); err == nil {
		err = tx.QueryRowContext(ctx, fingerprintQuery).Scan(&s.fingerprint, &s.temporary)
	}
	if err != nil {
		_ = tx.Rollback()
		return nil, err
	}
	return tx, nil
}

func (s *snapshot) read(ctx context.Context, db *sql.DB) error {
	tx, err := s.begin(ctx, db)
	if err != nil {
		return err
	}
	defer func() { _ = tx.Rollback() }()

	for query, rows := range map[string]any{
		relationsQuery: &s.relations, columnsQuery: &s.columns, typesQuery: &s.types,
		indexesQuery: &s.indexes, foreignKeysQuery: &s.foreignKeys, inheritanceQuery: &s.inheritance,
		triggersQuery: &s.triggers, treesQuery: &s.trees, routinesQuery: &s.routines,
		operatorsQuery: &s.operators, eventTriggersQuery: &s.eventTriggers,
	} {
		var encoded []byte
		query = "/* cacheplugin */ SELECT coalesce(json_agg(r), '[]')::text FROM (" + query + ") r"
		if err := tx.QueryRowContext(ctx, query).Scan(&encoded); err != nil {
			return err
		}
		if err := json.Unmarshal(encoded, rows); err != nil {
			return err
		}
	}
	return nil
}
