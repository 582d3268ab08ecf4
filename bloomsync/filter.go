package bloomsync

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"

	"github.com/cacheplugin/cacheplugin/consistency"
	"github.com/cacheplugin/cacheplugin/internal/wait"
)

// A Filter knows values that a column does not have. It is safe for concurrent use.
type Filter struct {
	config Config
	source Source

	current       atomic.Pointer[snapshot] // nil until the first build or load
	demand        chan struct{}            // holds a token if there was a lookup since the keeper last looked
	builds, loads atomic.Uint64            // snapshots scanned for, and taken over; only tests read them

	stop    context.CancelFunc
	running sync.WaitGroup
}

// A snapshot is the result of one scan.
type snapshot struct {
	manifest
	prober
	placement Placement
	// lost is the outcome of the last probe. It may clear again, as when a replica catches up.
	lost atomic.Bool
}

// A prober reads the bits of a snapshot.
type prober interface {
	// lacks reports which of values the scan did not find; nil stands for none.
	lacks(ctx context.Context, values []consistency.Tag) ([]bool, error)
}

var errLost = errors.New("the filter's key in Redis is missing or damaged")

// Start returns a filter that builds itself in the background. The config must be
// valid and have its MaxAge set.
func Start(config Config, source Source) *Filter {
	source.Node.Track(source.Column)
	source.Logger = source.Logger.With("filter", source.Name)
	ctx, stop := context.WithCancel(context.Background())
	f := &Filter{config: config, source: source, demand: make(chan struct{}, 1), stop: stop}
	wait.Wake(f.demand)
	f.running.Go(func() { (&keeper{Filter: f}).run(ctx) })
	return f
}

// Absent reports, for each of values, whether no row had it when view was taken.
// It returns nil if that is known of none. It makes one round trip at most.
func (f *Filter) Absent(ctx context.Context, view consistency.View, values []consistency.Tag) []bool {
	wait.Wake(f.demand)
	current := f.current.Load()
	if len(values) == 0 || current == nil || !f.vouches(view, &current.manifest) {
		return nil
	}
	absent, err := current.lacks(ctx, values)
	if lost := errors.Is(err, errLost); (lost || err == nil) && lost != current.lost.Load() {
		current.lost.Store(lost)
	}
	if err != nil {
		return nil
	}
	found := false
	for i, lacked := range absent {
		absent[i] = lacked && view.Unwritten(current.Stamp, f.dependency(values[i:i+1]))
		found = found || absent[i]
	}
	if !found {
		return nil
	}
	return absent
}

// Ready reports whether the filter can answer for view. Like a lookup, it has the
// filter rebuilt if that is due.
func (f *Filter) Ready(view consistency.View) bool {
	wait.Wake(f.demand)
	return f.serves(view, f.current.Load())
}

// Close cancels a build that is under way and waits for it. It may be called again.
func (f *Filter) Close() {
	f.stop()
	f.running.Wait()
}

func (f *Filter) dependency(values []consistency.Tag) consistency.Dependency {
	return consistency.Dependency{Table: f.source.Table, Keys: consistency.Keys{Column: f.source.Column, Values: values}}
}

// vouches reports whether a build, together with view, covers every row.
func (f *Filter) vouches(view consistency.View, build *manifest) bool {
	return view.Now()-build.Began < f.config.MaxAge && view.Complete(build.Stamp, f.dependency(nil))
}

func (f *Filter) serves(view consistency.View, s *snapshot) bool {
	return s != nil && !s.lost.Load() && f.vouches(view, &s.manifest)
}
