package changefeed

import (
	"context"
	"database/sql"
	"sync"

	"github.com/cacheplugin/cacheplugin/consistency"
)

// An identity is the columns whose old values PostgreSQL logs for a table. The zero
// value promises nothing.
type identity struct {
	full    bool
	columns []string
	version string // of the catalog rows that define it; DDL never brings one back
}

// An assumption is an identity by which a change was read.
type assumption struct {
	name    tableName
	version string
	table   consistency.Tag
}

// identities holds what the catalog last said, for the stream does not say which
// identity a change was logged under. Two rules make up for that:
//
//   - A table is invalidated after its identity is read and found to be new. That
//     covers changes under an earlier one, which ended before the DDL could.
//   - An identity that a commit assumed is read again once the commit is visible.
//     That finds a later one, even from the same transaction.
type identities struct {
	db *sql.DB

	mu    sync.Mutex
	known map[tableName]identity
}

// loadIdentities must be followed by an invalidation of everything.
func loadIdentities(ctx context.Context, db *sql.DB) (*identities, error) {
	known, err := queryIdentities(ctx, db, identitiesSQL)
	return &identities{db: db, known: known}, err
}

func (ids *identities) of(name tableName) identity {
	ids.mu.Lock()
	defer ids.mu.Unlock()
	return ids.known[name]
}

// verify adds to changes each table for which a visible commit assumed wrongly.
func (ids *identities) verify(ctx context.Context, assumed map[assumption]bool, changes *consistency.Changes) error {
	if len(assumed) == 0 {
		return nil
	}
	var names []string
	for a := range assumed {
		names = append(names, a.name.name)
	}
	ctx, cancel := context.WithTimeout(ctx, callLimit)
	defer cancel()
	current, err := queryIdentities(ctx, ids.db, identitiesSQL+` AND c.relname = ANY ($1::name[])`, names)
	if err != nil {
		return err
	}
	ids.mu.Lock()
	defer ids.mu.Unlock()
	for a := range assumed {
		id, exists := current[a.name]
		if id.version != a.version {
			changes.Add(a.table)
		}
		if exists {
			ids.known[a.name] = id
		} else {
			delete(ids.known, a.name)
		}
	}
	return nil
}

// identitiesSQL has a row for each column of an identity, and one for a table with
// none. A deferrable key is no identity, and an INCLUDE column is not part of one.
const identitiesSQL = `/* cacheplugin */
SELECT n.nspname::text, c.relname::text, c.relreplident = 'f', a.attname::text,
  concat_ws(' ', n.xmin, c.oid, c.xmin, i.indexrelid, i.xmin,
    ARRAY(SELECT xmin FROM pg_catalog.pg_attribute WHERE attrelid = c.oid AND attnum > 0 ORDER BY attnum))
FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace
  LEFT JOIN pg_catalog.pg_index i ON i.indrelid = c.oid AND i.indisvalid AND i.indislive AND i.indimmediate
    AND CASE c.relreplident WHEN 'd' THEN i.indisprimary WHEN 'i' THEN i.indisreplident END
  LEFT JOIN pg_catalog.pg_attribute a ON a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped
    AND (c.relreplident = 'f' OR a.attnum = ANY ((i.indkey::int2[])[0:i.indnkeyatts - 1]))
WHERE c.oid >= 16384 AND c.relkind IN ('r', 'm') AND c.relpersistence = 'p'`

func queryIdentities(ctx context.Context, db *sql.DB, query string, args ...any) (map[tableName]identity, error) {
	rows, err := db.QueryContext(ctx, query, args...)
	if err != nil {
		return nil, err
	}
	defer rows.Close()
	found := map[tableName]identity{}
	for rows.Next() {
		var name tableName
		var id identity
		var column sql.NullString
		if err := rows.Scan(&name.schema, &name.name, &id.full, &column, &id.version); err != nil {
			return nil, err
		}
		if column.Valid {
			id.columns = append(found[name].columns, column.String)
		}
		found[name] = id
	}
	return found, rows.Err()
}
