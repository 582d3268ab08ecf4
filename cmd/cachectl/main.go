// Cachectl inspects and controls the cache of one database, for the whole fleet.
// Run it with --help.
package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/signal"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/redis/go-redis/v9/logging"
)

const usage = `Usage: cachectl [flags] COMMAND

Commands:
  status                 say whether the cache is open, and if not, why
  doctor                 check both servers and the role's privileges, and list
                         the tables that cannot be cached
  invalidate TABLE...    drop what is cached from these tables, in every process
  invalidate --all       drop everything
  off                    send every read to the database, in every process
  on                     cache again

status and doctor change nothing. off and on need only PostgreSQL.

Flags:
  --postgres DSN     a postgres:// URL, or "host=... dbname=..." (default
                     $DATABASE_URL; PGHOST, PGPASSWORD and the like fill the gaps)
  --redis URL        host:port, or a redis://, rediss:// or unix:// URL (default
                     $REDIS_URL, then $REDIS_ADDR; the password may be in
                     $REDISCLI_AUTH). For a Cluster, any of its nodes. For Sentinel,
                     redis://sentinel:26379?master_name=NAME&addr=other:26379
  --schema NAME      the plugin's Config.Schema (default public)
  --timeout 30s      give up after this long
  --json             print one JSON object, for an error too

Exit status:
  0  done; the cache is open; no check failed
  1  the cache is off, closed or not installed (status); a check failed (doctor)
  2  bad usage
  3  a server could not be reached, or refused
`

const (
	exitOK = iota
	exitUnhealthy
	exitUsage
	exitFailed
)

// A usageError is the caller's mistake.
type usageError struct{ error }

func misuse(format string, args ...any) error { return usageError{fmt.Errorf(format, args...)} }

// A report is what a command found or did. Its fields are its JSON form.
type report interface {
	print(io.Writer)
	healthy() bool
}

type options struct {
	postgres, redis, schema string
	timeout                 time.Duration
	json, all               bool
	command                 string
	tables                  []string
}

var commands = map[string]func(context.Context, *servers) (report, error){
	"status": status, "doctor": doctor, "invalidate": invalidate, "off": switchOff, "on": switchOn,
}

func main() {
	logging.Disable()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	code := run(ctx, os.Args[1:])
	stop()
	os.Exit(code)
}

func run(ctx context.Context, args []string) int {
	var found report
	o, err := parse(args)
	if err == nil {
		found, err = execute(ctx, o)
	}
	switch {
	case errors.Is(err, flag.ErrHelp):
		fmt.Print(usage)
		return exitOK
	case err != nil:
		return fail(err, o.json)
	case o.json:
		printJSON(found)
	default:
		found.print(os.Stdout)
	}
	if !found.healthy() {
		return exitUnhealthy
	}
	return exitOK
}

func execute(ctx context.Context, o options) (report, error) {
	ctx, cancel := context.WithTimeout(ctx, o.timeout)
	defer cancel()
	s, err := newServers(o)
	if err != nil {
		return nil, err
	}
	defer s.close()
	return commands[o.command](ctx, s)
}

func fail(err error, asJSON bool) int {
	code, hint := exitFailed, ""
	if errors.As(err, new(usageError)) {
		code, hint = exitUsage, "; see cachectl --help"
	}
	if asJSON {
		printJSON(map[string]string{"error": err.Error()})
	} else {
		fmt.Fprintf(os.Stderr, "cachectl: %v%s\n", err, hint)
	}
	return code
}

func printJSON(value any) {
	encoder := json.NewEncoder(os.Stdout)
	encoder.SetIndent("", "  ")
	encoder.SetEscapeHTML(false)
	_ = encoder.Encode(value) // as with any print
}

// parse takes flags before and after the command.
func parse(args []string) (o options, err error) {
	flags := flag.NewFlagSet("cachectl", flag.ContinueOnError)
	flags.SetOutput(io.Discard)
	flags.StringVar(&o.postgres, "postgres", os.Getenv("DATABASE_URL"), "")
	flags.StringVar(&o.redis, "redis", cmp.Or(os.Getenv("REDIS_URL"), os.Getenv("REDIS_ADDR")), "")
	flags.StringVar(&o.schema, "schema", "public", "")
	flags.DurationVar(&o.timeout, "timeout", 30*time.Second, "")
	flags.BoolVar(&o.json, "json", false, "")
	flags.BoolVar(&o.all, "all", false, "")
	var words []string
	for err = flags.Parse(args); err == nil && flags.NArg() > 0; err = flags.Parse(flags.Args()[1:]) {
		words = append(words, flags.Arg(0))
	}
	if len(words) > 0 {
		o.command, o.tables = strings.ToLower(words[0]), words[1:]
	}
	switch {
	case errors.Is(err, flag.ErrHelp) || o.command == "help":
		return o, flag.ErrHelp
	case err != nil:
		o.json = o.json || slices.Contains(args, "--json") || slices.Contains(args, "-json")
		return o, misuse("%s", withoutAddresses(err.Error()))
	case o.command == "":
		return o, misuse("no command")
	case commands[o.command] == nil:
		return o, misuse("unknown command %q", withoutAddresses(o.command))
	case o.command != "invalidate" && (o.all || len(o.tables) > 0):
		return o, misuse("%s takes no arguments; quote a DSN that has spaces", o.command)
	case o.command == "invalidate" && o.all == (len(o.tables) > 0):
		return o, misuse("invalidate takes either tables or --all")
	case o.timeout <= 0:
		return o, misuse("--timeout must be positive")
	}
	return o, nil
}

var address = regexp.MustCompile(`(?is)\S*(://|=|@).*`)

// withoutAddresses cuts short a text that repeats an argument, which may be a misplaced DSN.
func withoutAddresses(text string) string { return address.ReplaceAllString(text, "...") }
