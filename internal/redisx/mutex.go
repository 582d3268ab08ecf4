package redisx

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/go-redsync/redsync/v4"
	syncredis "github.com/go-redsync/redsync/v4/redis"
	"github.com/redis/go-redis/v9"
)

// ErrTaken reports a lock that someone else holds.
var ErrTaken = errors.New("the lock is taken")

var errNotALock = errors.New("the lock's key holds something else")

// A Lock is a redsync mutex that extends itself until it is unlocked. A failover
// can grant it twice, so it may save work but must never guard correctness.
type Lock struct {
	conn lockConn

	mu     sync.Mutex
	mutex  *redsync.Mutex
	extend *time.Timer // nil once unlocked
}

// TryLock makes one attempt at the lock called name, which outlives its holder by
// lease. The commands in then run right after the attempt, in its round trip, and have
// their replies if the error is nil or ErrTaken. They must be in the slot of name.
func (b *Batcher) TryLock(name string, lease time.Duration, then ...redis.Cmder) (*Lock, error) {
	l := &Lock{conn: lockConn{batcher: b, companions: then}}
	l.mutex = redsync.New(lockPool{&l.conn}).NewMutex(name, redsync.WithExpiry(lease), redsync.WithSetNXOnExtend())
	if err := l.mutex.TryLock(); err != nil {
		if _, taken := errors.AsType[*redsync.ErrTaken](err); taken {
			return nil, ErrTaken
		}
		return nil, err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.extend = time.AfterFunc(lease/4, func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		if l.extend != nil {
			_, _ = l.mutex.Extend() // a lost lock only costs a duplicate of the work
			l.extend.Reset(lease / 4)
		}
	})
	return l, nil
}

// Unlock releases the lock within a moment, right after the commands in first.
// It never releases a lock that has passed to another holder.
func (l *Lock) Unlock(first ...redis.Cmder) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.extend == nil {
		return
	}
	l.extend.Stop()
	l.extend, l.conn.companions = nil, first
	_, _ = l.mutex.Unlock() // otherwise it expires
}

type lockPool struct{ conn *lockConn }

func (p lockPool) Get(context.Context) (syncredis.Conn, error) { return p.conn, nil }

// lockConn gives redsync the Batcher's deadlines and shared pipelines.
type lockConn struct {
	syncredis.Conn // nil: a Lock needs only the methods below
	batcher        *Batcher
	companions     []redis.Cmder // travel with the next command
	refused        bool
}

func (c *lockConn) SetNX(name, token string, expiry time.Duration) (bool, error) {
	set := redis.NewStringCmd(context.Background(), "set", name, token, "px", expiry.Milliseconds(), "nx", "get")
	commands := append([]redis.Cmder{set}, c.companions...)
	c.companions = nil
	if err := c.batcher.Do(context.Background(), name, commands...); err != nil {
		return false, err
	}
	// If go-redis lost a reply and sent the command again, the holder is ourselves.
	holder, err := set.Result()
	if errors.Is(err, redis.Nil) || err == nil && holder == token {
		return true, nil
	}
	if c.refused = true; err == nil && len(holder) != len(token) { // it might never go away
		return false, errNotALock
	}
	return false, err
}

// Eval releases or extends the lock. Nobody would act on a failure, so nobody waits for it.
func (c *lockConn) Eval(script *syncredis.Script, keysAndArgs ...any) (any, error) {
	if c.refused {
		return int64(0), nil // redsync releases after each failed try, which would cost a round trip
	}
	eval := redis.NewCmd(context.Background(), append([]any{"eval", script.Src, script.KeyCount}, keysAndArgs...)...)
	name, _ := keysAndArgs[0].(string)
	c.batcher.SendSoon(name, append(c.companions, eval)...)
	return int64(1), nil
}

func (c *lockConn) Close() error { return nil }
