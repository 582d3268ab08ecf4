package engine

import (
	"context"

	"github.com/cacheplugin/cacheplugin/internal/postgres/plan"
)

// An Explanation says what the cache does with one statement.
type Explanation struct {
	SQL    string
	Cached bool
	Write  bool
	Reason string // why it is not cached
	Detail string // the cause by name, and what would make it cacheable
	// Tags are what a cached read depends on, or what a write invalidates.
	Tags []string
}

var advice = map[plan.Reason]string{
	Skipped:       "it has Skip, or its context is WithoutCache",
	InTransaction: "a transaction must see its own snapshot; read outside it",
	OtherPool:     "it runs on a pinned connection, or on another database than the one that is cached",
	NeedsScope:    "its result may depend on the role or search path; have Config.Scope name the tenant",
	OddArgument:   "an argument is of a type that cannot be part of a key; pass plain values or a driver.Valuer",
	Closed:        "the cache has been closed",

	plan.UnstableValue: `an argument such as "now" or "today" may stand for the current time; pass a time.Time`,
}

// Explain says what would become of q. placed is why its connection keeps it from the cache, if it does.
func (e *Engine) Explain(ctx context.Context, q *Query, placed plan.Reason) Explanation {
	_, c, _ := e.current(ctx)
	q.Statement = e.Review(ctx, e.planUnder(c, q.SQL))
	x := Explanation{SQL: q.SQL, Write: q.Write != plan.None, Reason: string(q.Bypass), Detail: q.Detail}
	if q.Bypass == "" {
		reason := placed
		if reason == "" {
			reason = e.admit(ctx, q)
		}
		if values, ok := reduceAll(q.Args); reason == "" && !ok {
			reason = OddArgument
		} else if _, ok := q.Dependencies(values); reason == "" && !ok {
			reason = plan.UnstableValue
		}
		x.Cached, x.Reason, x.Detail = reason == "", string(reason), advice[reason]
	}
	if x.Cached || x.Write {
		x.Tags = q.Describe()
	}
	return x
}
