package postgres

import (
	"context"
	"database/sql"
	"fmt"
	"regexp"
	"strings"
	"time"

	"github.com/cacheplugin/cacheplugin/internal/postgres/plan"
	"github.com/cacheplugin/cacheplugin/internal/rowset"
)

// Dialect is the name of GORM's dialector for PostgreSQL.
const Dialect = "postgres"

// A Server is what a pool is connected to.
type Server struct {
	Database string // the same for a primary and its physical standbys
	Standby  bool
}

// Identify asks a pool what it is connected to.
func Identify(ctx context.Context, pool *sql.DB) (s Server, err error) {
	err = pool.QueryRowContext(ctx, `/* cacheplugin */ SELECT `+databaseSQL+`, pg_is_in_recovery()`).Scan(&s.Database, &s.Standby)
	return s, err
}

// A Session is all about a connection that can change what a statement returns.
type Session struct {
	Role, SearchPath string
	Settings         string // also how the driver sends arguments and decodes times
}

// sessionSQL has an argument because its meaning depends on the driver's protocol.
// Bytes are text to a driver that asks for the parameter's type, and hexadecimal to
// one that does not; the simple protocol also makes it a constant in the text.
var sessionSQL = `/* cacheplugin */ SELECT current_user::text, current_setting('search_path'),
  concat_ws(chr(31), $1::text, strpos(current_query(), '$' || '1') > 0, current_setting('` + strings.Join(plan.SessionSettings, `', true), current_setting('`) + `', true)),
  '2001-01-01 00:00+00'::timestamptz, '2001-07-01 00:00+00'::timestamptz, '2001-01-01'::timestamp`

// Sample reads the session of a connection that pool hands to ctx.
func Sample(ctx context.Context, pool *sql.DB) (s Session, err error) {
	var probes [3]time.Time
	if err = pool.QueryRowContext(ctx, sessionSQL, []byte("x")).Scan(&s.Role, &s.SearchPath, &s.Settings, &probes[0], &probes[1], &probes[2]); err != nil {
		return s, err
	}
	for _, probe := range probes {
		rowset.LearnZone(probe)
		s.Settings += fmt.Sprintf("\x1f%s %s", probe.Location(), probe.Format("-07:00"))
	}
	return s, nil
}

var pathElement = regexp.MustCompile(`"((?:[^"]|"")*)"|[^,\s]+`)

// Schemas returns the search path as a list of names.
func (s Session) Schemas() (schemas []string) {
	for _, match := range pathElement.FindAllStringSubmatch(s.SearchPath, -1) {
		name := strings.ToLower(match[0])
		if match[0][0] == '"' {
			name = strings.ReplaceAll(match[1], `""`, `"`)
		}
		if name == "$user" {
			name = s.Role
		}
		schemas = append(schemas, name)
	}
	return schemas
}
