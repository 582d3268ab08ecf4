package redisx

import (
	"context"
	"errors"
	"runtime"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"
)

// ErrUnavailable reports a call that was not sent, because Redis is known to be
// failing or too much is waiting already.
var ErrUnavailable = errors.New("redis is unavailable")

const (
	// maxSenders pipelines are under way at once. Callers that find them all
	// busy share the next one, so batches grow with the load.
	maxSenders = 2
	maxBatch   = 1 << 15
	probeEvery = 100 * time.Millisecond
	// rideWait is how long commands that are in no hurry wait for a pipeline to share.
	rideWait = time.Millisecond
	// maxDeafness is the longest that a caller is kept from seeing the end of its context.
	maxDeafness = 100 * time.Millisecond
)

// A Batcher sends the commands of concurrent callers in shared pipelines. Once
// a pipeline fails or times out it refuses calls at no cost, until a probe in
// the background is answered.
type Batcher struct {
	client Client
	failed func(error)

	mu        sync.Mutex
	next      *batch
	senders   int    // those that are stuck past the timeout do not count
	crowded   bool   // the last pipeline that anyone waited for had several callers
	failedKey string // not empty while Redis is failing: a key of the pipeline that failed
	probeAt   time.Time
	riders    []redis.Cmder
	ridersKey string
	ride      *time.Timer // running while rideDue
	rideDue   bool
}

// A batch is one pipeline. Its fields are covered by Batcher.mu until done is closed.
type batch struct {
	commands       []redis.Cmder
	key            string
	callers        int // who wait for it
	sent, finished bool
	expiry         *time.Timer
	ctx            context.Context
	cancel         context.CancelFunc
	done           chan struct{}
	err            error
}

// NewBatcher returns a Batcher that reports each failed pipeline to failed.
func NewBatcher(client redis.UniversalClient, timeout time.Duration, failed func(error)) *Batcher {
	return &Batcher{client: Limit(client, timeout), failed: failed}
}

// Do sends commands and waits for their replies; key is that of the first. Those
// of one slot run in order. After an error they may still be written to, and
// must not be read. A caller that has Redis to itself sends them itself, and so
// may see the end of ctx as late as the timeout.
func (b *Batcher) Do(ctx context.Context, key string, commands ...redis.Cmder) error {
	b.mu.Lock()
	alone := b.senders == 0 && !b.crowded && b.client.direct && b.client.limit <= maxDeafness
	joined := b.joinLocked(key, commands, !alone)
	if joined != nil {
		joined.callers++
	}
	if alone = alone && joined != nil; alone {
		b.senders++
		b.takeLocked()
	}
	b.mu.Unlock()
	if joined == nil {
		return ErrUnavailable
	}
	if alone && b.send(joined) {
		b.mu.Lock()
		b.senders--
		b.startLocked()
		b.mu.Unlock()
	}
	select {
	case <-joined.done:
		return joined.err
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Send is Do without the wait.
func (b *Batcher) Send(key string, commands ...redis.Cmder) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.joinLocked(key, commands, true)
}

// SendSoon is Send with the next pipeline, or by itself if none comes within a moment.
func (b *Batcher) SendSoon(key string, commands ...redis.Cmder) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.riders, b.ridersKey = append(b.riders, commands...), key
	switch {
	case b.rideDue:
	case b.ride == nil:
		b.ride = time.AfterFunc(rideWait, b.sendRiders)
	default:
		b.ride.Reset(rideWait)
	}
	b.rideDue = true
}

func (b *Batcher) sendRiders() {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.rideDue = false; len(b.riders) > 0 {
		b.joinLocked(b.ridersKey, nil, true)
	}
}

func (b *Batcher) joinLocked(key string, commands []redis.Cmder, start bool) *batch {
	riders := b.riders
	b.riders = nil
	if b.failedKey != "" {
		if time.Now().After(b.probeAt) {
			b.probeAt = time.Now().Add(b.client.limit + probeEvery)
			go b.probe(b.failedKey)
		}
		return nil
	}
	next := b.next
	if next == nil {
		next = &batch{key: key, done: make(chan struct{})}
		next.ctx, next.cancel = context.WithCancel(context.Background())
		next.expiry = time.AfterFunc(b.client.limit, func() { b.finish(next, ErrTimeout) })
		if b.next = next; start {
			b.startLocked()
		}
	}
	if len(next.commands) >= maxBatch {
		return nil
	}
	next.commands = append(append(next.commands, riders...), commands...)
	return next
}

func (b *Batcher) startLocked() {
	if b.next != nil && b.senders < maxSenders {
		b.senders++
		go b.run()
	}
}

func (b *Batcher) run() {
	for {
		runtime.Gosched() // callers that are ready to run join the batch first
		b.mu.Lock()
		taken := b.takeLocked()
		if taken == nil {
			b.senders--
		}
		b.mu.Unlock()
		if taken == nil || !b.send(taken) {
			return
		}
	}
}

func (b *Batcher) takeLocked() *batch {
	taken := b.next
	if taken != nil {
		b.next, taken.sent = nil, true
		b.crowded = taken.callers > 1 || b.crowded && taken.callers == 0
	}
	return taken
}

// send reports whether its caller still counts as a sender.
func (b *Batcher) send(taken *batch) bool {
	pipeline := b.client.Pipeline()
	_ = pipeline.BatchProcess(taken.ctx, taken.commands...) // only queues
	_, _ = pipeline.Exec(taken.ctx)                         // each command has its own error
	return b.finish(taken, taken.unanswered())
}

// unanswered finds a command that Redis did not answer. An error reply, such as
// "out of memory", is an answer, and concerns only that command's caller.
func (b *batch) unanswered() error {
	for _, command := range b.commands {
		if err := command.Err(); err != nil && !Answered(err) {
			return err
		}
	}
	return nil
}

// finish ends a batch unless its timeout, or its sender, has done so already.
func (b *Batcher) finish(ended *batch, err error) (first bool) {
	b.mu.Lock()
	if ended.finished {
		b.mu.Unlock()
		return false
	}
	ended.finished, ended.err = true, err
	ended.expiry.Stop()
	if errors.Is(err, ErrTimeout) && ended.sent {
		b.senders--
	}
	if b.next == ended {
		b.next = nil
	}
	if err != nil {
		b.failedKey = ended.key
	}
	b.mu.Unlock()
	ended.cancel()
	close(ended.done)
	if err != nil {
		b.failed(err)
	}
	return true
}

func (b *Batcher) probe(key string) {
	_, err := Call(context.Background(), b.client, func(ctx context.Context, client redis.UniversalClient) (int64, error) {
		return client.Exists(ctx, key).Result()
	})
	if err == nil {
		b.mu.Lock()
		b.failedKey = ""
		b.mu.Unlock()
	}
}
