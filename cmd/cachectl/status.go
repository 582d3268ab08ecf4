package main

import (
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/cacheplugin/cacheplugin/consistency"
	"github.com/cacheplugin/cacheplugin/internal/postgres"
)

const stateOpen = "open"

type statusReport struct {
	State      string `json:"state"` // open, closed, off or not installed
	Reason     string `json:"reason,omitempty"`
	InUse      bool   `json:"in_use"`
	Epoch      string `json:"epoch,omitempty"`
	KeyPrefix  string `json:"key_prefix"`
	Redis      string `json:"redis"`
	ChangeFeed bool   `json:"change_feed"`

	redisFault bool
}

func (r *statusReport) healthy() bool { return r.State == stateOpen && !r.redisFault }

func (r *statusReport) print(w io.Writer) {
	yesNo := map[bool]string{true: "yes", false: "no"}
	for _, line := range [][2]string{
		{"state", r.State}, {"reason", r.Reason}, {"in use", yesNo[r.InUse]}, {"epoch", r.Epoch},
		{"key prefix", r.KeyPrefix}, {"redis", r.Redis}, {"change feed", yesNo[r.ChangeFeed]},
	} {
		if line[1] != "" {
			fmt.Fprintf(w, "%-12s %s\n", line[0], line[1])
		}
	}
}

func status(ctx context.Context, s *servers) (report, error) {
	database, err := s.reachPostgres(ctx)
	if err != nil {
		return nil, err
	}
	facts, err := postgres.Examine(ctx, s.db, s.schema)
	if err != nil {
		return nil, err
	}
	return s.status(ctx, database, facts)
}

func (s *servers) status(ctx context.Context, database string, facts postgres.Facts) (*statusReport, error) {
	r := &statusReport{KeyPrefix: consistency.KeyPrefix(database), Redis: "not checked", ChangeFeed: facts.FeedRunning}
	if !facts.EpochExists {
		r.State, r.Reason = "not installed", s.notInstalled()
		return r, nil
	}
	row, err := s.epoch.Inspect(ctx)
	if err != nil {
		return nil, err
	}
	r.Epoch, r.InUse = row.Epoch, row.Leased
	switch {
	case row.Off:
		r.State, r.Reason = "off", row.Reason
	case row.Lost:
		r.State, r.Reason = "closed", "PostgreSQL was restarted, restored or cloned; the cache reopens some seconds after its next use"
	case row.Closed:
		r.State, r.Reason = "closed", row.Reason
	default:
		r.State = stateOpen
	}
	if s.client != nil {
		r.Redis = "holds the cache's log"
		if err := s.checkHome(ctx, database, row); err != nil {
			r.Redis, r.redisFault = err.Error(), true
		}
	}
	return r, nil
}

// checkHome returns an error unless the given Redis is the one that the cache lives on.
func (s *servers) checkHome(ctx context.Context, database string, row postgres.EpochState) error {
	if err := s.reachRedis(ctx); err != nil {
		return err
	}
	history, err := consistency.History(ctx, s.client, database)
	if err == nil && (history == "" || history != row.Home) {
		return errNotHome
	}
	return err
}

var errNotHome = errors.New("this Redis does not hold the cache's log: the application uses another, or it has lost its data")
