// Package testenv provides the real PostgreSQL and Redis servers that the
// tests, examples and benchmarks run on, and the means to watch and break them.
//
// Every server is on a loopback address. [Start] and the servers that a test
// binary shares (see [Main]) come from the first of these that is available:
//
//  1. CACHEPLUGIN_POSTGRES_URL and CACHEPLUGIN_REDIS_ADDR, each by itself.
//  2. Containers of the official images or, where those cannot be pulled, of
//     images built from Debian's packages.
//  3. The machine's own binaries.
//
// CACHEPLUGIN_SERVERS=docker or native forces the choice between the last two.
// CACHEPLUGIN_REDIS_MODULE is the path of a module for a native Redis to load.
package testenv

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net/url"
	"os"
	"slices"
	"strings"
	"sync"

	"github.com/jackc/pgx/v5"
)

// Servers is one PostgreSQL and one Redis.
type Servers struct {
	// RedisAddr is Redis's host:port.
	RedisAddr string

	adminDSN string

	mu       sync.Mutex
	cleanups []func() error
}

// A backend starts servers, and registers with s whatever stops them.
type backend interface {
	startPostgres(ctx context.Context, s *Servers) (addr string, err error)
	startRedis(ctx context.Context, s *Servers) (addr string, err error)
}

// Start returns servers that accept connections. The caller must close them.
func Start(ctx context.Context) (*Servers, error) {
	s := &Servers{
		RedisAddr: os.Getenv(redisAddrVar),
		adminDSN:  os.Getenv(postgresURLVar),
	}
	if err := s.start(ctx); err != nil {
		return nil, fmt.Errorf("testenv: %w", errors.Join(err, s.Close()))
	}
	return s, nil
}

func (s *Servers) start(ctx context.Context) error {
	if err := checkGiven(ctx, s.adminDSN, s.RedisAddr); err != nil {
		return err
	}
	if s.adminDSN != "" && s.RedisAddr != "" {
		return nil
	}
	from, err := chooseBackend(ctx)
	if err != nil {
		return err
	}
	if s.adminDSN == "" {
		addr, err := from.startPostgres(ctx, s)
		if err != nil {
			return fmt.Errorf("start PostgreSQL: %w", err)
		}
		s.adminDSN = superuserDSN(addr)
	}
	if s.RedisAddr == "" {
		if s.RedisAddr, err = from.startRedis(ctx, s); err != nil {
			return fmt.Errorf("start Redis: %w", err)
		}
	}
	return nil
}

func chooseBackend(ctx context.Context) (backend, error) {
	switch choice := os.Getenv(serversVar); choice {
	case "native":
		return native{}, nil
	case "docker":
		return findImages(ctx)
	case "":
		images, err := findImages(ctx)
		if err != nil {
			fmt.Fprintf(os.Stderr, "testenv: using this machine's own servers: %v\n", err)
			return native{}, nil
		}
		return images, nil
	default:
		return nil, fmt.Errorf("%s is %q, want native or docker", serversVar, choice)
	}
}

// NewDatabase creates an empty database that lasts until Close, and returns
// the URL that connects to it as a superuser.
func (s *Servers) NewDatabase(ctx context.Context) (dsn string, err error) {
	dsn, drop, err := createDatabase(ctx, s.adminDSN)
	if err != nil {
		return "", err
	}
	s.onClose(drop)
	return dsn, nil
}

// Close drops the databases and stops the servers that s created. Calling it
// again does nothing.
func (s *Servers) Close() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	var err error
	for _, cleanup := range slices.Backward(s.cleanups) {
		err = errors.Join(err, cleanup())
	}
	s.cleanups = nil
	return err
}

func (s *Servers) onClose(cleanup func() error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.cleanups = append(s.cleanups, cleanup)
}

func createDatabase(ctx context.Context, adminDSN string) (dsn string, drop func() error, err error) {
	u, err := url.Parse(adminDSN)
	if err != nil {
		return "", nil, err
	}
	name := "cacheplugin_" + strings.ToLower(rand.Text()[:12])
	if err := execOnce(ctx, adminDSN, "CREATE DATABASE "+name+" TEMPLATE template0"); err != nil {
		return "", nil, fmt.Errorf("testenv: create a database: %w", err)
	}
	u.Path = "/" + name
	return u.String(), func() error {
		ctx, cancel := context.WithTimeout(context.Background(), patience)
		defer cancel()
		return execOnce(ctx, adminDSN, "DROP DATABASE IF EXISTS "+name+" WITH (FORCE)")
	}, nil
}

// execOnce runs a statement on a connection of its own.
func execOnce(ctx context.Context, dsn, statement string) error {
	conn, err := pgx.Connect(ctx, dsn)
	if err != nil {
		return err
	}
	_, err = conn.Exec(ctx, statement)
	return errors.Join(err, conn.Close(ctx))
}
