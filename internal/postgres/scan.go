package postgres

import (
	"context"
	"database/sql"

	"github.com/cacheplugin/cacheplugin/consistency"
	"github.com/cacheplugin/cacheplugin/internal/postgres/plan"
)

// CountRows counts the rows of a table.
func CountRows(ctx context.Context, db *sql.DB, table *plan.Table) (rows int, err error) {
	err = db.QueryRowContext(ctx, `/* cacheplugin */ SELECT count(*) FROM `+table.SQL).Scan(&rows)
	return rows, err
}

// ScanKeys yields the tag of every value of a key column.
func ScanKeys(ctx context.Context, db *sql.DB, table *plan.Table, key *plan.Column, yield func(consistency.Tag)) error {
	rows, err := db.QueryContext(ctx, `/* cacheplugin */ SELECT `+key.SQL+`::text FROM `+table.SQL+` WHERE `+key.SQL+` IS NOT NULL`)
	if err != nil {
		return err
	}
	defer rows.Close() //nolint:errcheck // Err reports the same
	var text string
	for rows.Next() {
		if err := rows.Scan(&text); err != nil {
			return err
		}
		yield(key.Tag.Sub(text))
	}
	return rows.Err()
}
