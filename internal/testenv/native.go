package testenv

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/jackc/pgx/v5/pgconn"
)

var (
	testSettings = []string{"wal_level=logical", "max_connections=400", "fsync=off", "full_page_writes=off"}

	// The locale is fixed so that text sorts the same on every machine.
	initdbArgs = []string{"--username=postgres", "--encoding=UTF8", "--no-locale", "--no-sync"}
)

// native is the backend that runs the machine's own binaries.
type native struct{}

func (native) startPostgres(ctx context.Context, s *Servers) (string, error) {
	d, err := newDaemon("postgres", syscall.SIGQUIT)
	if err != nil {
		return "", err
	}
	s.onClose(d.remove)
	if err := initdb(ctx, d); err != nil {
		return "", err
	}
	return d.addr(), launchPostgres(ctx, d, testSettings)
}

func (native) startRedis(ctx context.Context, s *Servers) (string, error) {
	d, err := newDaemon("redis", syscall.SIGKILL)
	if err != nil {
		return "", err
	}
	s.onClose(d.remove)
	var args []string
	if module := os.Getenv(redisModuleVar); module != "" {
		if module, err = filepath.Abs(module); err != nil {
			return "", err
		}
		args = []string{"--loadmodule", module}
	}
	return d.addr(), launchRedis(ctx, d, args)
}

// postgresProgram finds one of PostgreSQL's programs. All come from the
// directory of initdb, so that they are of one version.
func postgresProgram(name string) (string, error) {
	path, err := findProgram("initdb", "/usr/lib/postgresql/*/bin", "/usr/pgsql-*/bin",
		"/opt/homebrew/opt/postgresql*/bin", "/usr/local/opt/postgresql*/bin")
	if err == nil {
		path, err = filepath.EvalSymlinks(path)
	}
	return filepath.Join(filepath.Dir(path), name), err
}

func initdb(ctx context.Context, d *daemon) error {
	program, err := postgresProgram("initdb")
	if err != nil {
		return err
	}
	return d.run(ctx, program, append([]string{"--pgdata=data", "--auth=trust"}, initdbArgs...)...)
}

func launchPostgres(ctx context.Context, d *daemon, settings []string) error {
	program, err := postgresProgram("postgres")
	if err != nil {
		return err
	}
	args := append([]string{"-D", "data", "-h", "127.0.0.1", "-p", d.port, "-k", ""}, settingFlags(settings)...)
	ready := func(ctx context.Context) error { return pingPostgres(ctx, superuserDSN(d.addr())) }
	return d.start(ctx, ready, program, args...)
}

func settingFlags(settings []string) (flags []string) {
	for _, setting := range settings {
		flags = append(flags, "-c", setting)
	}
	return flags
}

func superuserDSN(addr string) string {
	return "postgres://postgres@" + addr + "/postgres?sslmode=disable"
}

func pingPostgres(ctx context.Context, dsn string) error {
	conn, err := pgconn.Connect(ctx, dsn)
	if err != nil {
		return err
	}
	return conn.Close(ctx)
}

func launchRedis(ctx context.Context, d *daemon, args []string) error {
	program, err := findProgram("redis-server")
	if err != nil {
		return err
	}
	// Sentinels keep their own state, and each server's role, in this file.
	if _, err := os.Stat(d.path("redis.conf")); err != nil {
		if err := d.writeFile("redis.conf", ""); err != nil {
			return err
		}
	}
	args = append([]string{"redis.conf", "--bind", "127.0.0.1", "--port", d.port, "--save", ""}, args...)
	ready := func(ctx context.Context) error { return pingRedis(ctx, d.addr()) }
	return d.start(ctx, ready, program, args...)
}

// pingRedis does without go-redis, which logs and retries each failed dial.
func pingRedis(ctx context.Context, addr string) error {
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", addr)
	if err != nil {
		return err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	if _, err := io.WriteString(conn, "PING\r\n"); err != nil {
		return err
	}
	reply, err := bufio.NewReader(conn).ReadString('\n')
	if err == nil && !strings.HasPrefix(reply, "+PONG") && !strings.HasPrefix(reply, "-NOAUTH") {
		err = fmt.Errorf("the reply to PING is %q", reply)
	}
	return err
}
