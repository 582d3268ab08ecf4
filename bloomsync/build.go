package bloomsync

import (
	"context"
	"crypto/rand"
	"encoding/binary"
	"fmt"
	"time"

	"github.com/cacheplugin/cacheplugin/consistency"
)

const (
	progressEvery = 1 << 16 // keys
	logEvery      = 5 * time.Second
)

// A draft is a snapshot in the making. It always has the bits in memory, so that a
// Redis that refuses them does not waste the scan.
type draft struct {
	bits  *bitset
	store store
	keys  int
}

// build makes a snapshot that is stamped with view. If Redis did not take it,
// unstored says why, and the snapshot is kept in process.
func (f *Filter) build(ctx context.Context, shelf *shelf, view consistency.View) (built *snapshot, unstored, err error) {
	stamp, began := view.Stamp(), time.Now()
	ctx, cancel := context.WithTimeout(ctx, f.config.MaxAge)
	defer cancel()
	d, err := f.scanToFit(ctx, shelf)
	if err != nil {
		if ctx.Err() != nil {
			err = fmt.Errorf("the scan did not end within MaxAge (%v): %w", f.config.MaxAge, err)
		}
		return nil, nil, err
	}

	built = &snapshot{placement: f.config.Placement}
	var size int
	if built.prober, size, unstored = d.store.save(ctx, d.bits); unstored != nil {
		shelf.retire(d.store, 0)
		built.prober, size, built.placement = d.bits, len(d.bits.bytes), InProcess
	}
	built.manifest = manifest{
		layout: d.bits.layout,
		Stamp:  stamp,
		Began:  view.Now(),
		Took:   time.Since(began),
		Keys:   int64(d.keys),
		Bytes:  int64(size),
	}
	f.source.Logger.Debug("cacheplugin: a filter was built", "keys", d.keys, "bytes", size, "took", built.Took)
	return built, unstored, nil
}

// scanToFit scans a second time if the count was so far off that the filter would
// be too full, or take more than 3 bytes a key.
func (f *Filter) scanToFit(ctx context.Context, shelf *shelf) (*draft, error) {
	expected, err := f.source.Count(ctx)
	if err != nil {
		return nil, err
	}
	expected = max(expected, 0)
	d, err := f.scan(ctx, shelf, expected)
	if err != nil || max(d.keys-expected, expected-d.keys) <= expected/5+keysPerBlock/4 {
		return d, err
	}
	shelf.retire(d.store, 0)
	return f.scan(ctx, shelf, d.keys)
}

func (f *Filter) scan(ctx context.Context, shelf *shelf, expected int) (*draft, error) {
	var salt [8]byte
	_, _ = rand.Read(salt[:]) // never fails
	l := layout{Salt: binary.LittleEndian.Uint64(salt[:]), Blocks: uint64(expected/keysPerBlock + 1)}
	d := &draft{bits: newBitset(l), store: shelf.store(l)}
	report := f.reporter(expected)
	err := f.source.Scan(ctx, func(value consistency.Tag) {
		d.bits.add(value)
		d.store.add(ctx, value)
		if d.keys++; d.keys%progressEvery == 0 {
			report(d.keys, false)
		}
	})
	if err != nil {
		shelf.retire(d.store, 0)
		return nil, err
	}
	report(d.keys, true)
	return d, nil
}

// reporter returns a function that passes on the progress of a scan that starts now.
func (f *Filter) reporter(total int) func(keys int, done bool) {
	began, logAt := time.Now(), logEvery
	return func(keys int, done bool) {
		elapsed := time.Since(began)
		if elapsed >= logAt {
			logAt = elapsed + logEvery
			f.source.Logger.Info("cacheplugin: building a filter", "keys", keys, "total", total, "elapsed", elapsed)
		}
		if f.config.Progress != nil {
			f.config.Progress(Progress{f.source.Name, keys, total, elapsed, done})
		}
	}
}
