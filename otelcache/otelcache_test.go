package otelcache_test

import (
	"context"
	"fmt"
	"log/slog"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	"go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"gorm.io/driver/postgres"
	"gorm.io/gorm"
	"gorm.io/gorm/logger"
	"gorm.io/plugin/opentelemetry/tracing"

	"github.com/cacheplugin/cacheplugin"
	"github.com/cacheplugin/cacheplugin/internal/testenv"
	"github.com/cacheplugin/cacheplugin/otelcache"
)

func TestMain(m *testing.M) { testenv.Main(m) }

type User struct {
	ID   int64
	Name string
}

func open(t *testing.T) (*gorm.DB, *testenv.Counter) {
	pool, counter := testenv.Open(t, testenv.Database(t))
	db, err := gorm.Open(postgres.New(postgres.Config{Conn: pool}), &gorm.Config{Logger: logger.Discard})
	require.NoError(t, err)
	require.NoError(t, db.Exec(`CREATE TABLE users (id bigint PRIMARY KEY, name text); INSERT INTO users VALUES (1, 'ann')`).Error)
	return db, counter
}

// collect returns each data point by its name and attributes.
func collect(t *testing.T, reader metric.Reader) map[string]int64 {
	var collected metricdata.ResourceMetrics
	require.NoError(t, reader.Collect(t.Context(), &collected))
	values := map[string]int64{}
	for _, scope := range collected.ScopeMetrics {
		for _, m := range scope.Metrics {
			sum, _ := m.Data.(metricdata.Sum[int64])
			gauge, _ := m.Data.(metricdata.Gauge[int64])
			for _, point := range append(sum.DataPoints, gauge.DataPoints...) {
				name := m.Name + " " + point.Attributes.Encoded(attribute.DefaultEncoder())
				values[strings.ReplaceAll(name, "cacheplugin.", "")] = point.Value
			}
		}
	}
	return values
}

func TestSpansAndMetrics(t *testing.T) {
	for _, tracingAt := range []int{0, 1, 2} {
		t.Run(fmt.Sprintf("tracing is plugin %d", tracingAt), func(t *testing.T) {
			t.Parallel()
			db, counter := open(t)
			client := redis.NewClient(&redis.Options{Addr: testenv.RedisAddr(t)})
			defer client.Close()
			cache := cacheplugin.New(cacheplugin.Config{
				Redis: client, RedisTimeout: 5 * time.Second, WatchEvery: -1, Logger: slog.New(slog.DiscardHandler),
				Tables: []cacheplugin.Table{{Model: &User{}, ValidKey: cacheplugin.KeyRange(1, 9)}},
			})
			defer cache.Close(context.Background())
			spans, reader := tracetest.NewSpanRecorder(), metric.NewManualReader()
			ours := otelcache.New(otelcache.Config{
				MeterProvider: metric.NewMeterProvider(metric.WithReader(reader)),
				Attributes:    []attribute.KeyValue{attribute.String("app", "shop")},
			})
			theirs := tracing.NewPlugin(tracing.WithTracerProvider(trace.NewTracerProvider(trace.WithSpanProcessor(spans))), tracing.WithoutMetrics())
			for _, plugin := range slices.Insert([]gorm.Plugin{cache, ours}, tracingAt, theirs) {
				require.NoError(t, db.Use(plugin))
			}
			require.NoError(t, cache.Ready(t.Context()))

			expect := func(outcome string, statements int, read func()) {
				t.Helper()
				spans.Reset()
				counter.Reset()
				read()
				require.Len(t, spans.Ended(), 1)
				var marks []string
				for _, a := range spans.Ended()[0].Attributes() {
					if name, ok := strings.CutPrefix(string(a.Key), "cacheplugin."); ok {
						marks = append(marks, name+"="+a.Value.AsString())
					}
				}
				assert.Equal(t, outcome, strings.Join(marks, " "))
				assert.Equal(t, statements, counter.Count())
			}
			first := func(db *gorm.DB) func() {
				return func() {
					var user User
					require.NoError(t, db.First(&user, 1).Error)
					assert.Equal(t, User{1, "ann"}, user)
				}
			}
			scan := func() { require.NoError(t, db.Raw(`SELECT name FROM users`).Scan(new(string)).Error) }
			expect("outcome=miss", 1, first(db))
			expect("outcome=hit tier=memory", 0, first(db))
			expect("outcome=miss", 1, scan)
			expect("outcome=hit tier=memory", 0, scan)
			expect("outcome=bypass reason=skipped", 1, first(db.Clauses(cacheplugin.Skip())))
			expect("outcome=hit tier=filter", 0, func() { require.ErrorIs(t, db.First(&User{}, 77).Error, gorm.ErrRecordNotFound) })
			expect("", 1, func() { require.NoError(t, db.Create(&User{2, "bob"}).Error) })

			values := collect(t, reader)
			for name, want := range map[string]int64{
				"reads app=shop,outcome=hit,tier=memory":                     2,
				"reads app=shop,outcome=hit,tier=filter":                     1,
				"reads app=shop,outcome=bypass,reason=skipped":               1,
				"table.reads app=shop,outcome=miss,db.collection.name=users": 2,
				"invalidations app=shop":                                     1,
				"serving app=shop":                                           1,
			} {
				assert.Equal(t, want, values[name], "%s in %v", name, values)
			}
			require.NoError(t, cache.Close(t.Context()))
			assert.Empty(t, collect(t, reader))
		})
	}
}

func TestNeedsTheCacheFirst(t *testing.T) {
	db, _ := open(t)
	require.ErrorContains(t, db.Use(otelcache.New(otelcache.Config{})), "install the cache first")
	require.NoError(t, db.Use(cacheplugin.New(cacheplugin.Config{Disabled: true})))
	require.NoError(t, db.Use(otelcache.New(otelcache.Config{})))
}

func TestNobodyElseLinksOpenTelemetry(t *testing.T) {
	for pkg, want := range map[string]bool{".": true, "..": false, "../repository": false, "../changefeed": false, "../cmd/cachectl": false} {
		linked, err := exec.Command("go", "list", "-deps", pkg).Output()
		require.NoError(t, err)
		assert.Equal(t, want, strings.Contains(string(linked), "go.opentelemetry.io"), pkg)
	}
}
