package consistency

import (
	"context"
	"crypto/rand"
	"encoding/binary"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/cacheplugin/cacheplugin/internal/redisx"
)

// Config is what a [Node] needs. Every field is required.
type Config struct {
	Redis       redis.UniversalClient
	Arbiter     Arbiter
	DeleteDelay time.Duration // from a lift to the second delete; negative for none
	Timeout     time.Duration // the longest that a read waits for Redis
	Logger      *slog.Logger
}

// A Node is one process's part in the protocol, for one database.
type Node struct {
	follower    *follower
	keeper      *keeper
	logger      *slog.Logger
	deleteDelay string // as log.lua reads it
	fences      atomic.Uint64

	lifetime context.Context
	stop     context.CancelFunc
	running  sync.WaitGroup

	invalidations, leaseWaits, errors atomic.Uint64
}

// Start joins the protocol. It needs the database to answer, but not Redis.
func Start(ctx context.Context, config Config) (*Node, error) {
	delay := config.DeleteDelay.Milliseconds()
	if config.DeleteDelay < 0 {
		delay = -1
	}
	n := &Node{logger: config.Logger, deleteDelay: fmt.Sprintf("%010d", delay)}
	holder := make([]byte, fenceIDSize/2)
	_, _ = rand.Read(holder) // never fails
	n.follower = &follower{
		client:   redisx.Limit(config.Redis, fencePatience),
		holder:   string(holder),
		timeout:  config.Timeout,
		database: func() string { return n.keeper.lease.Load().Database },
		failed:   n.failed,
		wake:     make(chan struct{}, 1),
	}
	n.follower.trusted.Store(new(trust))
	n.follower.contact.Store(new(contact))
	n.follower.liftTimer = time.AfterFunc(time.Hour, n.follower.flushLifts)
	n.follower.liftTimer.Stop()
	n.lifetime, n.stop = context.WithCancel(context.Background())
	n.keeper = &keeper{
		lifetime: n.lifetime,
		arbiter:  config.Arbiter,
		follower: n.follower,
		timeout:  config.Timeout,
		logger:   config.Logger,
		failed:   n.failed,
		wake:     make(chan struct{}, 1),
		renewing: make(chan struct{}, 1),
		guards:   map[*Guard]struct{}{},
	}
	if _, err := n.keeper.renew(ctx, "", nil); err != nil {
		n.stop()
		return nil, err
	}
	n.running.Go(func() { n.follower.run(n.lifetime) })
	n.running.Go(func() { n.keeper.run(n.lifetime) })
	n.keeper.use(now())
	return n, nil
}

// Close sends the lifts that are waiting, as far as ctx and Redis allow, and stops
// the node. Guards that have not ended are no longer renewed.
func (n *Node) Close(ctx context.Context) {
	if n.lifetime.Err() == nil && !n.follower.slow.Load() {
		_ = sleepUntil(ctx, now()+lingerDelay) // lifts that are not sent expire
		await(ctx, n.follower.join(nil).done, now()+n.follower.timeout)
	}
	n.stop()
	n.running.Wait()
}

// Prepare has the epoch lease renewed ahead of a commit that is likely to come, and
// waits for that as a read would. Call it before a transaction takes its connection,
// which the renewal may need too.
func (n *Node) Prepare(ctx context.Context) { n.keeper.leaseFor(ctx, now()) }

// Invalidate reports changes that are committed already. When it returns, no
// process serves an older entry.
func (n *Node) Invalidate(ctx context.Context, changes *Changes) error {
	g, err := n.Protect(ctx, changes, AnySchema)
	if err == nil {
		g.drop()
	}
	return err
}

// Now reads the clock that all processes share.
func (n *Node) Now() Time { return n.keeper.lease.Load().clock(now()) }

// KeyPrefix starts the name of every key that belongs to this database.
func (n *Node) KeyPrefix() string { return n.keeper.lease.Load().keyPrefix }

// Status is a snapshot of a node.
type Status struct {
	Closed        string // why the node does not serve; empty if it does
	Invalidations uint64
	LeaseWaits    uint64 // commits that waited for the read leases of others
	Errors        uint64
}

// Status returns the node's state and counters.
func (n *Node) Status() Status {
	n.keeper.mu.Lock()
	defer n.keeper.mu.Unlock()
	return Status{n.keeper.reasonLocked(), n.invalidations.Load(), n.leaseWaits.Load(), n.errors.Load()}
}

func (n *Node) failed(err error) {
	n.errors.Add(1)
	n.logger.Debug("cacheplugin: a call failed", "error", err)
}

func (n *Node) newFence(value string) *fence {
	id := binary.BigEndian.AppendUint64([]byte(n.follower.holder), n.fences.Add(1))
	return &fence{id: string(id), value: value}
}

func (n *Node) renewBy(ctx context.Context, deadline time.Duration, closing string, enough func(*lease) bool) (*lease, error) {
	ctx, cancel := context.WithTimeout(ctx, min(deadline-now(), rowPatience))
	defer cancel()
	held, err := n.keeper.renew(ctx, closing, enough)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", errNoRow, err)
	}
	return held, nil
}
