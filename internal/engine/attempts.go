package engine

import (
	"context"
	"strconv"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/cacheplugin/cacheplugin/consistency"
	"github.com/cacheplugin/cacheplugin/internal/postgres"
	"github.com/cacheplugin/cacheplugin/internal/redisx"
	"github.com/cacheplugin/cacheplugin/internal/wait"
)

const (
	// noteEvery is how often a table that is written without pause is noted.
	noteEvery = time.Second
	// lately is how long a note explains a table's counters. It has a second to spare.
	lately = noteEvery + postgres.ReportLag + time.Second
	// keepNotes bounds the length of a transaction whose writes can be explained.
	keepNotes = 24 * time.Hour
	// housekeepingLimit bounds a call to Redis that no read or write waits for.
	housekeepingLimit = time.Second
)

// Notes that are not about one table.
const (
	anyTable consistency.Tag = iota
	anyDDL
)

// attempts tells the fleet which tables this process has lately tried to write,
// so that the watcher does not take that for outside writes. The log cannot: a
// write that rolls back moves the counters but has no fence, and the watcher's own
// invalidations have fences but move nothing. A lost note costs one invalidation.
// The same set carries the notes of [wanted].
type attempts struct {
	added chan struct{}

	mu     sync.Mutex
	recent map[consistency.Tag]attempt
}

type attempt struct {
	at   time.Time
	sent bool
}

// WillWrite notes a statement that is about to be sent, whatever becomes of it.
func (e *Engine) WillWrite(st *Statement) { e.attempts.note(&st.mayWrite) }

func (a *attempts) note(changes *consistency.Changes) {
	now := time.Now()
	a.mu.Lock()
	defer a.mu.Unlock()
	switch {
	case changes.Schema():
		a.noteLocked(anyDDL, now)
	case changes.Everything():
		a.noteLocked(anyTable, now)
	}
	for table := range changes.Tables {
		a.noteLocked(table, now)
	}
}

func (a *attempts) noteTag(tag consistency.Tag) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.noteLocked(tag, time.Now())
}

func (a *attempts) noteLocked(tag consistency.Tag, now time.Time) {
	if now.Sub(a.recent[tag].at) >= noteEvery {
		a.recent[tag] = attempt{at: now}
		wait.Wake(a.added)
	}
}

// take returns the notes to send, as the arguments of ZADD.
func (a *attempts) take(now consistency.Time, again bool) (pairs []any) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for tag, noted := range a.recent {
		switch age := time.Since(noted.at); {
		case age > lately:
			delete(a.recent, tag)
		case again || !noted.sent:
			a.recent[tag] = attempt{noted.at, true}
			pairs = append(pairs, (now - age).Milliseconds(), uint64(tag))
		}
	}
	return pairs
}

var noteScript = redis.NewScript(`#!lua flags=allow-oom
if type(redis.pcall('ZREMRANGEBYSCORE', KEYS[1], '-inf', ARGV[1])) == 'table' then redis.call('DEL', KEYS[1]) end
for i = 2, #ARGV, 2 do redis.call('ZADD', KEYS[1], 'GT', ARGV[i], ARGV[i + 1]) end
return 0`)

// sendAttempts sends each note at once, and all of them again after a failure.
func (e *Engine) sendAttempts(ctx context.Context) {
	var retry <-chan time.Time
	for {
		added := e.attempts.added
		if retry != nil {
			added = nil
		}
		select {
		case <-ctx.Done():
			return
		case <-added:
		case <-retry:
		}
		now := e.node.Now()
		pairs := e.attempts.take(now, retry != nil)
		if retry = nil; len(pairs) == 0 {
			continue
		}
		if _, err := e.runScript(ctx, noteScript, "attempts", append([]any{(now - keepNotes).Milliseconds()}, pairs...)...); err != nil {
			retry = time.After(noteEvery)
		}
	}
}

var attemptsScript = redis.NewScript(`#!lua flags=allow-oom
if redis.call('TYPE', KEYS[1]).ok ~= 'zset' then return {} end
return redis.call('ZRANGE', KEYS[1], ARGV[1], '+inf', 'BYSCORE', 'WITHSCORES')`)

// attemptsSince returns when the fleet last tried to write each table, back to since.
func (e *Engine) attemptsSince(ctx context.Context, since consistency.Time) (map[consistency.Tag]consistency.Time, error) {
	reply, err := e.runScript(ctx, attemptsScript, "attempts", since.Milliseconds())
	if err != nil {
		return nil, err
	}
	pairs, err := reply.StringSlice()
	noted := map[consistency.Tag]consistency.Time{}
	for i := 0; i+1 < len(pairs); i += 2 {
		tag, badTag := strconv.ParseUint(pairs[i], 10, 64)
		if at, badTime := strconv.ParseFloat(pairs[i+1], 64); badTag == nil && badTime == nil {
			noted[consistency.Tag(tag)] = time.Duration(at) * time.Millisecond
		}
	}
	return noted, err
}

// runScript runs a script on one of this database's keys. Unlike a plain read, it
// always reaches a master.
func (e *Engine) runScript(ctx context.Context, script *redis.Script, key string, args ...any) (*redis.Cmd, error) {
	return redisx.Within(ctx, housekeepingLimit, func(ctx context.Context) (*redis.Cmd, error) {
		reply := script.Run(ctx, e.config.Redis, []string{e.node.KeyPrefix() + key}, args...)
		return reply, reply.Err()
	})
}
