package main

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"strings"
	"time"

	"github.com/cacheplugin/cacheplugin/consistency"
)

// done is the report of a command that changes something.
type done struct {
	Result string   `json:"result"` // off, on or invalidated
	Tables []string `json:"tables,omitempty"`

	message string
}

func (done) healthy() bool       { return true }
func (d done) print(w io.Writer) { fmt.Fprintln(w, d.message) }

// switchOff returns once no process can serve an entry.
func switchOff(ctx context.Context, s *servers) (report, error) {
	if _, err := s.reachCache(ctx); err != nil {
		return nil, err
	}
	draining, err := s.epoch.Switch(ctx, true)
	if err != nil {
		return nil, err
	}
	time.Sleep(draining)
	return done{Result: "off", message: "The cache is off: every read goes to the database."}, nil
}

func switchOn(ctx context.Context, s *servers) (report, error) {
	if _, err := s.reachCache(ctx); err != nil {
		return nil, err
	}
	_, err := s.epoch.Switch(ctx, false)
	return done{Result: "on", message: "The cache is on: processes serve from it within a few seconds."}, err
}

func invalidate(ctx context.Context, s *servers) (report, error) {
	if s.client == nil {
		return nil, misuse("invalidate needs --redis or $REDIS_URL")
	}
	database, err := s.reachCache(ctx)
	if err != nil {
		return nil, err
	}
	changes, tables, err := s.changes(ctx)
	if err != nil {
		return nil, err
	}
	// A node on another Redis would close the cache, or even move it there.
	row, err := s.epoch.Inspect(ctx)
	if err == nil {
		err = s.checkHome(ctx, database, row)
	}
	if err != nil {
		return nil, fmt.Errorf("%w; off and then on drops everything without Redis", err)
	}
	node, err := consistency.Start(ctx, consistency.Config{
		Redis: s.client, Arbiter: s.epoch, DeleteDelay: 500 * time.Millisecond, Timeout: time.Second, Logger: slog.New(slog.DiscardHandler),
	})
	if err != nil {
		return nil, err
	}
	defer node.Close(ctx)
	what := strings.Join(tables, ", ")
	if changes.Everything() {
		tables, what = nil, "everything"
	}
	return done{Result: "invalidated", Tables: tables, message: "Invalidated " + what + "."}, node.Invalidate(ctx, changes)
}

// changes returns what to invalidate, and the tables that it names.
func (s *servers) changes(ctx context.Context) (*consistency.Changes, []string, error) {
	changes := new(consistency.Changes)
	if s.all {
		changes.AddSchema()
		return changes, nil, nil
	}
	catalog, err := s.catalog(ctx)
	if err != nil {
		return nil, nil, err
	}
	var tables []string
	for _, name := range s.tables {
		table, ok := catalog.Table(strings.TrimSpace(name))
		if !ok {
			return nil, nil, misuse("there is no table %q", withoutAddresses(name))
		}
		table.AddWhole(changes)
		tables = append(tables, table.Name)
	}
	return changes, tables, nil
}
