package changefeed

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5"

	"github.com/cacheplugin/cacheplugin/internal/postgres"
)

// A publication is the set of tables whose changes are decoded.
type publication struct {
	db      *sql.DB
	name    string
	managed bool // by the feed, not by an administrator
}

func newPublication(db *sql.DB, name string) publication {
	return publication{db, cmp.Or(name, postgres.Publication), name == ""}
}

func (p publication) identifier() string { return pgx.Identifier{p.name}.Sanitize() }

// publishable lists the tables that can be published with no harm to their writers.
// Partitions are named one by one, as their parent would bring in any later one.
const publishable = `SELECT c.oid, pg_has_role(c.relowner, 'USAGE') AS owned FROM pg_catalog.pg_class c
  WHERE c.oid >= 16384 AND c.relkind = 'r' AND c.relpersistence = 'p' AND ` + postgres.HasReplicaIdentity + `
    AND NOT EXISTS (SELECT FROM pg_catalog.pg_depend
      WHERE classid = 'pg_catalog.pg_class'::regclass AND objid = c.oid AND deptype = 'e')`

func (p publication) checkPrivileges(ctx context.Context) error {
	if !p.managed {
		return p.review(ctx)
	}
	const alternative = "or have an administrator create a publication, and name it in Config.Publication"
	var role, database, unowned string
	var mayCreate bool
	err := p.db.QueryRowContext(ctx, `/* cacheplugin */ SELECT quote_ident(current_user), quote_ident(current_database()),
		has_database_privilege(current_database(), 'CREATE'),
		coalesce((SELECT min(oid::regclass::text) FROM (`+publishable+`) t WHERE NOT owned), '')`).Scan(&role, &database, &mayCreate, &unowned)
	switch {
	case err != nil:
		return err
	case unowned != "":
		return fmt.Errorf("role %s cannot publish table %s, which it does not own: set Config.DSN to the owner, %s", role, unowned, alternative)
	case !mayCreate:
		return fmt.Errorf("role %s cannot create a publication: run GRANT CREATE ON DATABASE %s TO %[1]s, %[3]s", role, database, alternative)
	}
	return nil
}

// alterations returns the statements that bring the publication up to date, those
// first that save a table's writers from an error.
func (p publication) alterations(ctx context.Context) (statements []string, err error) {
	rows, err := p.db.QueryContext(ctx, `/* cacheplugin */
		WITH own AS (SELECT oid FROM pg_catalog.pg_publication WHERE pubname = $1::text),
			present AS (SELECT prrelid AS oid FROM pg_catalog.pg_publication_rel WHERE prpubid IN (SELECT oid FROM own)),
			wanted AS (SELECT oid FROM (`+publishable+`) t WHERE owned)
		SELECT format('CREATE PUBLICATION %I', $1::text), 0 WHERE NOT EXISTS (SELECT FROM own)
		UNION ALL SELECT format('ALTER PUBLICATION %I %s TABLE ONLY %s', $1::text,
				CASE WHEN wanted.oid IS NULL THEN 'DROP' ELSE 'ADD' END, oid::regclass),
			CASE WHEN wanted.oid IS NULL THEN 1 ELSE 2 END
		FROM present FULL JOIN wanted USING (oid) WHERE present.oid IS NULL OR wanted.oid IS NULL
		ORDER BY 2`, p.name)
	if err != nil {
		return nil, err
	}
	defer rows.Close()
	for rows.Next() {
		var statement string
		if err := rows.Scan(&statement, new(int)); err != nil {
			return nil, err
		}
		statements = append(statements, statement)
	}
	return statements, rows.Err()
}

func (p publication) update(ctx context.Context) error {
	if !p.managed {
		return p.review(ctx)
	}
	statements, err := p.alterations(ctx)
	for i := 0; err == nil && i < len(statements); i++ {
		err = p.exec(ctx, statements[i])
	}
	return err
}

// review returns an error if the stream cannot go on with the publication as it is.
func (p publication) review(ctx context.Context) error {
	if p.managed {
		statements, err := p.alterations(ctx)
		if err == nil && len(statements) > 0 {
			err = cmp.Or(p.update(ctx), errTablesChanged)
		}
		return err
	}
	var complete bool
	err := p.db.QueryRowContext(ctx, `/* cacheplugin */ SELECT pubinsert AND pubupdate AND pubdelete AND pubtruncate
		FROM pg_catalog.pg_publication WHERE pubname = $1::text`, p.name).Scan(&complete)
	switch {
	case errors.Is(err, sql.ErrNoRows):
		return fmt.Errorf("there is no publication %s: create it, or leave Config.Publication empty", p.identifier())
	case err == nil && !complete:
		return fmt.Errorf("some writes are not published: run ALTER PUBLICATION %s SET (publish = 'insert, update, delete, truncate')", p.identifier())
	}
	return err
}

// drop removes the feed's own publication, unless another session than holder has taken over.
func (p publication) drop(ctx context.Context, holder uint32) error {
	if !p.managed {
		return nil
	}
	var others bool
	err := p.db.QueryRowContext(ctx, `/* cacheplugin */ SELECT EXISTS (SELECT FROM pg_catalog.pg_locks
		WHERE locktype = 'advisory' AND (classid::bigint << 32 | objid::bigint) = `+lockKey+` AND pid <> $1::bigint
		  AND database = (SELECT oid FROM pg_catalog.pg_database WHERE datname = current_database()))`, holder).Scan(&others)
	if err != nil || others {
		return err
	}
	return p.exec(ctx, "DROP PUBLICATION IF EXISTS "+p.identifier())
}

// exec takes no lock that blocks a write, and does not queue long behind a migration.
func (p publication) exec(ctx context.Context, statement string) error {
	_, err := p.db.ExecContext(ctx, `/* cacheplugin */ SET LOCAL lock_timeout = '3s'; SET LOCAL synchronous_commit = local; `+statement)
	return err
}
