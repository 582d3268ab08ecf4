package changefeed

import (
	"context"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/cacheplugin/cacheplugin/internal/engine"
)

const (
	// maxBatch commits share one look at the snapshot, and one invalidation.
	maxBatch = 1024
	// visibleEvery paces the looks at a commit that is not visible yet.
	visibleEvery = 5 * time.Millisecond
)

// announce invalidates for each commit once it is visible. One that waits for a
// standby does not hold up the others.
func (r *runner) announce(ctx context.Context, ids *identities, commits <-chan *commit) error {
	var waiting []*commit
	for {
		var again <-chan time.Time
		if len(waiting) > 0 {
			again = time.After(visibleEvery)
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case first := <-commits:
			waiting = append(waiting, first)
			for range len(commits) {
				waiting = append(waiting, <-commits)
			}
		case <-again:
		}

		now, err := r.snapshot(ctx)
		if err != nil {
			return err
		}
		var visible engine.Pending
		assumed := map[assumption]bool{}
		waiting = slices.DeleteFunc(waiting, func(c *commit) bool {
			shown := now.shows(c.xid)
			if shown {
				visible.Merge(&c.Pending)
				maps.Copy(assumed, c.assumed)
			}
			return shown
		})
		if err := ids.verify(ctx, assumed, &visible.Changes); err != nil {
			return err
		}
		if !visible.Changes.Empty() {
			if err := r.engine.AnnounceOutside(ctx, &visible); err != nil {
				return err
			}
		}
	}
}

// A snapshot says which transactions have ended, by the low 32 bits of their ids,
// which is all that the stream has.
type snapshot struct {
	next    uint32
	running []uint32
}

func (s snapshot) shows(xid uint32) bool {
	return int32(xid-s.next) < 0 && !slices.Contains(s.running, xid)
}

func (r *runner) snapshot(ctx context.Context) (snapshot, error) {
	ctx, cancel := context.WithTimeout(ctx, callLimit)
	defer cancel()
	var text string // xmin:xmax:running,running
	if err := r.db.QueryRowContext(ctx, `/* cacheplugin */ SELECT pg_current_snapshot()::text`).Scan(&text); err != nil {
		return snapshot{}, err
	}
	var xids []uint32
	for field := range strings.FieldsFuncSeq(text, func(c rune) bool { return c == ':' || c == ',' }) {
		xid, err := strconv.ParseUint(field, 10, 64)
		if err != nil {
			return snapshot{}, err
		}
		xids = append(xids, uint32(xid))
	}
	return snapshot{xids[1], xids[2:]}, nil
}
