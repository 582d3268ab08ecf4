package plan

import (
	"database/sql/driver"
	"slices"
	"strings"

	"github.com/cacheplugin/cacheplugin/consistency"
)

// An Observer collects the keys that one run of Plan.Returning reports.
type Observer struct {
	plan    *Plan
	keys    []consistency.Keys // parallel to rewrite.keys; the zero Keys once a column is given up
	values  int
	written bool
}

// Observe starts to observe one run of the rewritten text.
func (p *Plan) Observe() *Observer {
	o := &Observer{plan: p}
	if p.rewrite != nil {
		o.keys = make([]consistency.Keys, len(p.rewrite.keys))
		for i, key := range p.rewrite.keys {
			o.keys[i].Column = key.Tag
		}
	}
	return o
}

// Row takes the Plan.Extra last values of a row. It keeps no reference to them.
func (o *Observer) Row(extra []driver.Value) {
	o.written = true
	if o.keys == nil {
		return
	}
	r := o.plan.rewrite
	if len(extra) != o.plan.Extra {
		o.keys = nil
		return
	}
	current := fields(extra[0])
	if len(current) != len(r.keys) {
		o.keys = nil
		return
	}
	for i, field := range current {
		o.add(i, field)
	}
	if len(extra) > 1 {
		o.addOld(fields(extra[1]), current)
	}
	if o.values > 2*consistency.MaxKeys {
		o.shrink()
	}
}

func fields(value driver.Value) []string {
	switch value := value.(type) {
	case string:
		return strings.Split(value, separator)
	case []byte:
		return strings.Split(string(value), separator)
	}
	return nil
}

func (o *Observer) addOld(old, current []string) {
	r := o.plan.rewrite
	if inserted := len(old) == 1 && old[0] == ""; inserted {
		return
	}
	for field, i := range r.old {
		switch {
		case !r.changing[i]:
		case len(old) != len(r.old):
			o.keys[i] = consistency.Keys{}
		case old[field] != current[i]:
			o.add(i, old[field])
		}
	}
}

func (o *Observer) add(i int, field string) {
	key, keys := o.plan.rewrite.keys[i], &o.keys[i]
	text, ok := key.Canonical(field)
	switch {
	case keys.Column == 0:
	case ok:
		tag := key.Tag.Sub(text)
		if n := len(keys.Values); n == 0 || keys.Values[n-1] != tag {
			keys.Values = append(keys.Values, tag)
			o.values++
		}
	case field != "": // '' is NULL, which equals nothing
		*keys = consistency.Keys{}
	}
}

// shrink drops repeated values, and then the columns that have the most. So a
// bulk write within one tenant keeps the tenant's column.
func (o *Observer) shrink() {
	o.values = 0
	for i := range o.keys {
		slices.Sort(o.keys[i].Values)
		o.keys[i].Values = slices.Compact(o.keys[i].Values)
		o.values += len(o.keys[i].Values)
	}
	for o.values > consistency.MaxKeys {
		widest := &o.keys[0]
		for i := range o.keys {
			if len(o.keys[i].Values) > len(widest.Values) {
				widest = &o.keys[i]
			}
		}
		o.values -= len(widest.Values)
		*widest = consistency.Keys{}
	}
}

// Done adds what the statement wrote, once all its rows have been seen.
func (o *Observer) Done(into *consistency.Changes) {
	r := o.plan.rewrite
	if r == nil {
		o.plan.Unobserved(into)
		return
	}
	r.always.addTo(into)
	if !o.written {
		return
	}
	if o.keys != nil && o.values > consistency.MaxKeys {
		o.shrink()
	}
	into.Add(r.table.Tag, slices.DeleteFunc(o.keys, func(keys consistency.Keys) bool { return keys.Column == 0 })...)
	r.perRow.addTo(into)
}
