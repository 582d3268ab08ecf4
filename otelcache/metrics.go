package otelcache

import (
	"context"
	"errors"
	"slices"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"

	"github.com/cacheplugin/cacheplugin"
	"github.com/cacheplugin/cacheplugin/internal/store"
)

// register makes instruments that take one snapshot per collection, so a read pays nothing.
func register(meter metric.Meter, snapshot func() cacheplugin.Stats, common []attribute.KeyValue) (metric.Registration, error) {
	var instruments []metric.Observable
	var errs []error
	keep := func(instrument metric.Int64Observable, err error) metric.Int64Observable {
		instruments, errs = append(instruments, instrument), append(errs, err)
		return instrument
	}
	counter := func(name, unit, description string) metric.Int64Observable {
		return keep(meter.Int64ObservableCounter("cacheplugin."+name, metric.WithUnit(unit), metric.WithDescription(description)))
	}
	gauge := func(name, unit, description string) metric.Int64Observable {
		return keep(meter.Int64ObservableGauge("cacheplugin."+name, metric.WithUnit(unit), metric.WithDescription(description)))
	}
	var (
		reads         = counter("reads", "{read}", "Reads, by how they were answered.")
		tableReads    = counter("table.reads", "{read}", "The same by table. A read of several tables counts for each.")
		refreshes     = counter("refreshes", "{refresh}", "Background refreshes begun.")
		verified      = counter("verified", "{read}", "Hits that were compared with the database.")
		differences   = counter("differences", "{read}", "Hits that differed from the database.")
		invalidations = counter("invalidations", "{commit}", "Commits that invalidated entries.")
		outsideWrites = counter("outside_writes", "{invalidation}", "Invalidations for writes made without the plugin.")
		leaseWaits    = counter("lease_waits", "{commit}", "Commits that waited for the read leases of other processes.")
		failures      = counter("errors", "{call}", "Failed calls to Redis, and to PostgreSQL for the plugin's own needs.")
		memory        = gauge("memory", "By", "Memory that entries take.")
		serving       = gauge("serving", "", "1 while the cache serves, and 0 while every read goes to the database.")
	)
	if err := errors.Join(errs...); err != nil {
		return nil, err
	}

	return meter.RegisterCallback(func(_ context.Context, observer metric.Observer) error {
		observe := func(instrument metric.Int64Observable, value uint64, attributes ...attribute.KeyValue) {
			observer.ObserveInt64(instrument, int64(value), metric.WithAttributes(slices.Concat(common, attributes)...))
		}
		stats := snapshot()
		eachOutcome(stats.Counts, func(count uint64, outcome []attribute.KeyValue) { observe(reads, count, outcome...) })
		for table, counts := range stats.Tables {
			eachOutcome(counts, func(count uint64, outcome []attribute.KeyValue) {
				if count > 0 { // or every table would cost a series for each outcome
					observe(tableReads, count, append(slices.Clip(outcome), tableKey.String(table))...)
				}
			})
		}
		observe(refreshes, stats.Refreshes)
		observe(verified, stats.Verified)
		observe(differences, stats.Differences)
		observe(invalidations, stats.Invalidations)
		observe(outsideWrites, stats.OutsideWrites)
		observe(leaseWaits, stats.LeaseWaits)
		observe(failures, stats.Errors)
		observe(memory, uint64(max(stats.Bytes, 0)))
		if stats.Serving {
			observe(serving, 1)
		} else {
			observe(serving, 0)
		}
		return nil
	}, instruments...)
}

func eachOutcome(counts cacheplugin.Counts, yield func(uint64, []attribute.KeyValue)) {
	yield(counts.MemoryHits, hits[store.Memory])
	yield(counts.RedisHits, hits[store.Redis])
	yield(counts.MergedHits, hits[store.Merged])
	yield(counts.Rejections, hits[store.Filter])
	yield(counts.StaleHits, staleHit)
	yield(counts.Misses, miss)
	for reason, count := range counts.Bypasses {
		yield(count, bypass(reason))
	}
}
