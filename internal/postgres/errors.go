package postgres

import (
	"context"
	"database/sql"
	"errors"
	"slices"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
)

// SQLSTATE codes.
const (
	duplicateObject       = "42710"
	duplicateTable        = "42P07"
	insufficientPrivilege = "42501"
	readOnlyTransaction   = "25006"
	serializationFailure  = "40001"
	undefinedDatabase     = "3D000"
	undefinedSchema       = "3F000"
	undefinedTable        = "42P01"
	uniqueViolation       = "23505"
)

func hasCode(err error, codes ...string) bool {
	pgErr, ok := errors.AsType[*pgconn.PgError](err)
	return ok && slices.Contains(codes, pgErr.Code)
}

// Settled reports whether a statement that returned err is known to be over. If
// not, the server may still be running it, and may yet commit.
func Settled(err error) bool {
	if pgErr, ok := errors.AsType[*pgconn.PgError](err); ok {
		// A FATAL, or a pooler's report of a lost connection, can come after the commit began.
		return pgErr.SeverityUnlocalized == "ERROR"
	}
	// pgx also calls it safe to retry when the connection breaks before the reply to
	// a COMMIT. Only a context that had ended already proves that nothing was sent.
	unsent := pgconn.SafeToRetry(err) && (errors.Is(err, context.Canceled) || errors.Is(err, context.DeadlineExceeded))
	return err == nil || unsent || errors.Is(err, pgx.ErrTxCommitRollback) || errors.Is(err, sql.ErrTxDone)
}
