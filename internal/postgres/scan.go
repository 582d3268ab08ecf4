package postgres

import (
	"context"
	"database/sql"

	"github.com/cacheplugin/cacheplugin/consistency"
	"github.com/cacheplugin/cacheplugin/internal/postgres/plan"
)

// CountKeys counts the values of a key column.
func CountKeys(ctx context.Context, db *sql.DB, table *plan.Table, key *plan.Column) (count int, err error) {
	err = scan(ctx, db, `SELECT count(`+key.SQL+`) FROM `+table.SQL, func(rows *sql.Rows) error { return rows.Scan(&count) })
	return count, err
}

// ScanKeys yields the tag of every value of a key column.
func ScanKeys(ctx context.Context, db *sql.DB, table *plan.Table, key *plan.Column, yield func(consistency.Tag)) error {
	var text string
	return scan(ctx, db, `SELECT `+key.SQL+`::text FROM `+table.SQL+` WHERE `+key.SQL+` IS NOT NULL`, func(rows *sql.Rows) error {
		err := rows.Scan(&text)
		yield(key.Tag.Sub(text))
		return err
	})
}

// scan reads a whole table, however long that takes, and fails rather than leave out rows.
func scan(ctx context.Context, db *sql.DB, query string, each func(*sql.Rows) error) error {
	tx, err := db.BeginTx(ctx, &sql.TxOptions{ReadOnly: true})
	if err != nil {
		return err
	}
	defer tx.Rollback() //nolint:errcheck // it has written nothing
	if _, err := tx.ExecContext(ctx, `/* cacheplugin */ SET LOCAL statement_timeout = 0; SET LOCAL row_security = off`); err != nil {
		return err
	}
	rows, err := tx.QueryContext(ctx, `/* cacheplugin */ `+query)
	if err != nil {
		return err
	}
	defer rows.Close()
	for rows.Next() {
		if err := each(rows); err != nil {
			return err
		}
	}
	return rows.Err()
}
