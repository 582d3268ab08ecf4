package engine

import (
	"context"
	"encoding/json"
	"slices"
	"time"

	"github.com/cacheplugin/cacheplugin/consistency"
	"github.com/cacheplugin/cacheplugin/internal/postgres"
	"github.com/cacheplugin/cacheplugin/internal/postgres/plan"
)

// noteTravel is how long a look waits for a note that a quick write has overtaken.
const noteTravel = 100 * time.Millisecond

// An observation is the database as one look saw it.
type observation struct {
	postgres.Activity
	Fingerprint string
	// Ended is the start of the oldest long transaction that had just ended, or zero.
	// Its session may have reported only after this look.
	Ended consistency.Time
}

func (o *observation) encode() []byte {
	for oid, relation := range o.Relations {
		o.Relations[oid] = postgres.Relation{Writes: relation.Writes, File: relation.File} // no names in Redis
	}
	encoded, _ := json.Marshal(o) // it holds nothing that can fail
	return encoded
}

// decodeObservation returns nil for one that is missing or damaged.
func decodeObservation(encoded string) *observation {
	o := new(observation)
	if json.Unmarshal([]byte(encoded), o) != nil || o.Fingerprint == "" {
		return nil
	}
	return o
}

// look invalidates what has changed since last with no attempt of the plugin's to explain it.
func (w *watcher) look(ctx context.Context, last *observation) (_ *observation, err error) {
	seen := new(observation)
	if seen.Activity, err = postgres.ReadActivity(ctx, w.control); err != nil {
		return nil, err
	}
	if last != nil && last.Snapshot == seen.Snapshot {
		seen.Fingerprint = last.Fingerprint
	} else if seen.Fingerprint, err = plan.Fingerprint(ctx, w.control); err != nil {
		return nil, err
	}
	if last == nil { // anything may have happened
		var changes consistency.Changes
		changes.AddEverything()
		return seen, w.node.InvalidateOnce(ctx, &changes, consistency.AnySchema)
	}
	for _, began := range last.LongRunning {
		if !slices.Contains(seen.LongRunning, began) && (seen.Ended == 0 || began < seen.Ended) {
			seen.Ended = began
		}
	}

	changes, err := w.unexplained(ctx, last, seen)
	if err == nil && !changes.Empty() {
		time.Sleep(noteTravel)
		changes, err = w.unexplained(ctx, last, seen)
	}
	if err != nil {
		return nil, err
	}
	return seen, w.reportOutside(ctx, &changes)
}

func (w *watcher) unexplained(ctx context.Context, last, seen *observation) (changes consistency.Changes, err error) {
	var moved []uint32
	for oid, is := range seen.Relations {
		was, known := last.Relations[oid]
		if is.Writes != was.Writes || known && (is.File != was.File || seen.ResetAt != last.ResetAt) {
			moved = append(moved, oid)
		}
	}
	if len(moved) == 0 && seen.Fingerprint == last.Fingerprint {
		return changes, nil
	}

	// After a gap, an attempt says little about all the rest of that time.
	var noted map[consistency.Tag]consistency.Time
	if gap := seen.At - last.At; 0 <= gap && gap <= w.patience() {
		if noted, err = w.attemptsSince(ctx, explainsSince(last, seen)); err != nil {
			return changes, err
		}
	}
	// Definitions and files show at once, so only the newest DDL explains them.
	ownDDL := noted[anyDDL] >= last.At-2*noteEvery
	if seen.Fingerprint != last.Fingerprint && !ownDDL {
		changes.AddSchema()
		return changes, nil
	}
	if noted[anyTable] != 0 {
		return changes, nil
	}
	_, c, _ := w.current(ctx)
	for _, oid := range moved {
		is := seen.Relations[oid]
		tag := consistency.TableTag(is.Name)
		if root, ok := c.Root(is.Schema, is.Name); ok {
			tag = root.Tag
		}
		if rewritten := ownDDL && is.Writes == last.Relations[oid].Writes; noted[tag] == 0 && !rewritten {
			changes.Add(tag)
		}
	}
	return changes, nil
}

// explainsSince is the time of the oldest attempt whose counts may have arrived between two looks.
func explainsSince(last, seen *observation) consistency.Time {
	since := last.At - lately
	for _, began := range [...]consistency.Time{last.Ended, seen.Ended} {
		if began != 0 {
			since = min(since, began-3*noteEvery)
		}
	}
	return since
}
