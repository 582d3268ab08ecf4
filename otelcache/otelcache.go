// Package otelcache reports the cache to OpenTelemetry. Install it after the cache:
//
//	err := db.Use(otelcache.New(otelcache.Config{}))
//
// It exports the cache's Stats as metrics, and marks the span of each read with how
// that was answered. It starts no spans: gorm.io/plugin/opentelemetry does, and may
// be installed before or after. Only programs that import this package link OpenTelemetry.
package otelcache

import (
	"context"
	"errors"
	"fmt"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/trace"
	"gorm.io/gorm"

	"github.com/cacheplugin/cacheplugin"
	"github.com/cacheplugin/cacheplugin/callbacks"
	"github.com/cacheplugin/cacheplugin/internal/engine"
	"github.com/cacheplugin/cacheplugin/internal/store"
)

// Config sets up the plugin. The zero value works.
type Config struct {
	// MeterProvider is the global one by default.
	MeterProvider metric.MeterProvider
	// Attributes are added to every metric, to tell the caches of one process apart.
	Attributes []attribute.KeyValue
}

const scope = "github.com/cacheplugin/cacheplugin/otelcache"

// Spans and metrics describe a read in the same terms.
const (
	outcomeKey = attribute.Key("cacheplugin.outcome")
	tierKey    = attribute.Key("cacheplugin.tier")
	reasonKey  = attribute.Key("cacheplugin.reason")
	tableKey   = attribute.Key("db.collection.name")
)

var (
	hits = [...][]attribute.KeyValue{
		store.Memory: hitOn("memory"), store.Redis: hitOn("redis"), store.Merged: hitOn("merged"), store.Filter: hitOn("filter"),
	}
	staleHit = hitOn("stale")
	miss     = []attribute.KeyValue{outcomeKey.String("miss")}
)

func hitOn(tier string) []attribute.KeyValue {
	return []attribute.KeyValue{outcomeKey.String("hit"), tierKey.String(tier)}
}

func bypass(reason string) []attribute.KeyValue {
	return []attribute.KeyValue{outcomeKey.String("bypass"), reasonKey.String(reason)}
}

type plugin struct{ config Config }

// New returns a plugin for db.Use. It reports until the cache is closed, and
// does nothing if that is disabled.
func New(config Config) gorm.Plugin { return plugin{config} }

func (plugin) Name() string { return "cacheplugin:otel" }

func (p plugin) Initialize(db *gorm.DB) error {
	cache := cacheplugin.From(db)
	if cache == nil {
		return errors.New("otelcache: install the cache first, with db.Use(cacheplugin.New(...))")
	}
	e := callbacks.EngineOf(db)
	// dbresolver initializes each plugin again for each of its databases.
	if _, again := db.Plugins[p.Name()]; again || e == nil {
		return nil
	}
	provider := p.config.MeterProvider
	if provider == nil {
		provider = otel.GetMeterProvider()
	}
	registration, err := register(provider.Meter(scope), cache.Stats, p.config.Attributes)
	if err != nil {
		return fmt.Errorf("otelcache: %w", err)
	}
	e.Observe(markSpan)
	e.Go(func(ctx context.Context) {
		<-ctx.Done()
		if err := registration.Unregister(); err != nil {
			otel.Handle(err)
		}
	})
	return nil
}

func markSpan(ctx context.Context, outcome engine.Outcome) {
	switch span := trace.SpanFromContext(ctx); {
	case !span.IsRecording():
	case outcome.Bypass != "":
		span.SetAttributes(bypass(string(outcome.Bypass))...)
	case outcome.Stale:
		span.SetAttributes(staleHit...)
	case outcome.Origin == store.Database:
		span.SetAttributes(miss...)
	default:
		span.SetAttributes(hits[outcome.Origin]...)
	}
}
