package engine

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/cacheplugin/cacheplugin/bloomsync"
	"github.com/cacheplugin/cacheplugin/consistency"
	"github.com/cacheplugin/cacheplugin/internal/postgres"
	"github.com/cacheplugin/cacheplugin/internal/postgres/plan"
)

// A filter is a Bloom filter on one column. It outlives the catalogs that agree on that column.
type filter struct {
	*bloomsync.Filter
	table *plan.Table
	key   *plan.Column

	maxAge time.Duration
}

// suits reports whether a read takes an answer that may be as old as the filter.
func (f *filter) suits(o *Options) bool {
	return o.NotBefore == 0 && o.ExpireAt.IsZero() && (o.TTL == 0 || o.TTL >= f.maxAge)
}

func (f *filter) covers(table *plan.Table, key *plan.Column) bool {
	return f.table.SQL == table.SQL && f.key.Tag == key.Tag
}

func (e *Engine) filterFor(table *plan.Table, config *bloomsync.Config, old *catalog) (*filter, error) {
	key, err := filterKey(table, config.Column)
	if err != nil {
		return nil, fmt.Errorf("table %s cannot have a Bloom filter: %w", table.Name, err)
	}
	if f := old.filter(table, key); f != nil {
		return f, nil
	}
	return &filter{table: table, key: key, maxAge: config.MaxAge, Filter: bloomsync.Start(*config, bloomsync.Source{
		Name:    table.SQL + "." + key.SQL,
		Node:    e.node,
		Redis:   e.config.Redis,
		Batcher: e.batcher,
		Logger:  e.config.Logger,
		Table:   table.Tag,
		Column:  key.Tag,
		Count:   func(ctx context.Context) (int, error) { return postgres.CountKeys(ctx, e.control, table, key) },
		Scan: func(ctx context.Context, yield func(consistency.Tag)) error {
			return postgres.ScanKeys(ctx, e.control, table, key, yield)
		},
	})}, nil
}

func filterKey(table *plan.Table, name string) (*plan.Column, error) {
	switch {
	case table.View:
		return nil, fmt.Errorf("it is a view")
	case table.RowSecurity:
		return nil, fmt.Errorf("row security may hide rows from the scan")
	case table.Bypass != "":
		return nil, fmt.Errorf("it is a %s", table.Bypass)
	}
	bare := strings.Trim(strings.TrimSpace(name), `"`)
	at := slices.IndexFunc(table.Keys, func(key plan.Column) bool { return name == "" && key.Primary || key.Unique && key.Name == bare })
	if at < 0 {
		at = slices.IndexFunc(table.Keys, func(key plan.Column) bool { return key.Unique && strings.EqualFold(key.Name, bare) })
	}
	switch {
	case at >= 0:
		return &table.Keys[at], nil
	case name == "":
		return nil, fmt.Errorf("it has no usable key: the primary key must be one integer, uuid or text column, or Column must name a unique one")
	}
	return nil, fmt.Errorf("it has no usable key: %q is not a unique integer, uuid or text column", name)
}

func (c *catalog) filter(table *plan.Table, key *plan.Column) *filter {
	if c != nil {
		if at := slices.IndexFunc(c.filters, func(f *filter) bool { return f.covers(table, key) }); at >= 0 {
			return c.filters[at]
		}
	}
	return nil
}

// closeFilters closes those that kept does not have.
func (c *catalog) closeFilters(kept *catalog) {
	if c == nil {
		return
	}
	for _, f := range c.filters {
		if kept == nil || !slices.Contains(kept.filters, f) {
			f.Close()
		}
	}
}
