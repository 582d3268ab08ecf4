package testenv

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/url"

	"github.com/jackc/pgx/v5/pgconn"
)

const (
	postgresURLVar = "CACHEPLUGIN_POSTGRES_URL"
	redisAddrVar   = "CACHEPLUGIN_REDIS_ADDR"
	redisModuleVar = "CACHEPLUGIN_REDIS_MODULE"
	serversVar     = "CACHEPLUGIN_SERVERS"
)

// checkGiven vets the servers that the environment names, if any.
func checkGiven(ctx context.Context, postgresURL, redisAddr string) error {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	if postgresURL != "" {
		err := checkPostgresURL(postgresURL)
		if err == nil {
			err = pingPostgres(ctx, postgresURL)
		}
		if err != nil {
			return fmt.Errorf("%s: %w", postgresURLVar, err)
		}
	}
	if redisAddr != "" {
		err := checkAddr(redisAddr)
		if err == nil {
			err = pingRedis(ctx, redisAddr)
		}
		if err != nil {
			return fmt.Errorf("%s: %w", redisAddrVar, err)
		}
	}
	return nil
}

func checkPostgresURL(dsn string) error {
	// url.Parse's error is left out because it quotes the password.
	u, err := url.Parse(dsn)
	if err != nil || u.Scheme != "postgres" && u.Scheme != "postgresql" {
		return errors.New("want a URL such as postgres://user:password@127.0.0.1:5432/postgres")
	}
	// A parameter would override the path, and send every test to one database.
	if u.Query().Has("dbname") || u.Query().Has("database") {
		return errors.New("name the database in the URL's path, not in a parameter")
	}
	// Parameters and PGHOST can name hosts too, so ask where pgx would connect.
	config, err := pgconn.ParseConfig(dsn)
	if err != nil {
		return err
	}
	for _, fallback := range config.Fallbacks {
		if err := checkHost(fallback.Host); err != nil {
			return err
		}
	}
	return checkHost(config.Host)
}

func checkAddr(addr string) error {
	host, _, err := net.SplitHostPort(addr)
	if err != nil {
		return errors.New("want host:port, such as 127.0.0.1:6379")
	}
	return checkHost(host)
}

// checkHost keeps load and faults away from other machines.
func checkHost(host string) error {
	if host != "localhost" && !net.ParseIP(host).IsLoopback() {
		return fmt.Errorf("%q is not a loopback address", host)
	}
	return nil
}
