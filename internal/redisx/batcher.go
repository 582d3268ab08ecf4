package redisx

import (
	"context"
	"errors"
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
)

// A Batcher sends the commands of concurrent callers in shared pipelines. Once
// a pipeline fails or times out it refuses calls at no cost, until a probe in
// the background is answered.
type Batcher struct {
	client  redis.UniversalClient
	timeout time.Duration
	failed  func(error)

	mu        sync.Mutex
	next      *batch
	senders   int    // those that are stuck past the timeout do not count
	failedKey string // not empty while Redis is failing: a key of the pipeline that failed
	probeAt   time.Time
}

// A batch is one pipeline. Its fields are covered by Batcher.mu until done is closed.
type batch struct {
	commands       []redis.Cmder
	key            string
	sent, finished bool
	expiry         *time.Timer
	done           chan struct{}
	err            error
}

// NewBatcher returns a Batcher that reports each failed pipeline to failed.
func NewBatcher(client redis.UniversalClient, timeout time.Duration, failed func(error)) *Batcher {
	return &Batcher{client: client, timeout: timeout, failed: failed}
}

// Do sends commands and waits for their replies; key is that of the first. Those
// of one slot run in order. After an error they may still be written to, and
// must not be read.
func (b *Batcher) Do(ctx context.Context, key string, commands ...redis.Cmder) error {
	joined := b.join(key, commands)
	if joined == nil {
		return ErrUnavailable
	}
	select {
	case <-joined.done:
		return joined.err
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Send is Do without the wait.
func (b *Batcher) Send(key string, commands ...redis.Cmder) { b.join(key, commands) }

func (b *Batcher) join(key string, commands []redis.Cmder) *batch {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.failedKey != "" {
		if time.Now().After(b.probeAt) {
			b.probeAt = time.Now().Add(b.timeout + probeEvery)
			go b.probe(b.failedKey)
		}
		return nil
	}
	if b.next == nil {
		next := &batch{key: key, done: make(chan struct{})}
		next.expiry = time.AfterFunc(b.timeout, func() { b.finish(next, ErrTimeout) })
		b.next = next
	}
	if len(b.next.commands) >= maxBatch {
		return nil
	}
	b.next.commands = append(b.next.commands, commands...)
	if b.senders < maxSenders && len(b.next.commands) == len(commands) {
		b.senders++
		go b.run()
	}
	return b.next
}

func (b *Batcher) run() {
	for taken := b.take(); taken != nil; taken = b.take() {
		pipeline := b.client.Pipeline()
		ctx, cancel := context.WithTimeout(context.Background(), b.timeout)
		_ = pipeline.BatchProcess(ctx, taken.commands...) // only queues
		_, _ = pipeline.Exec(ctx)                         // each command has its own error
		cancel()
		if !b.finish(taken, taken.unanswered()) {
			return
		}
	}
}

func (b *Batcher) take() *batch {
	b.mu.Lock()
	defer b.mu.Unlock()
	taken := b.next
	if taken == nil {
		b.senders--
		return nil
	}
	b.next, taken.sent = nil, true
	return taken
}

// unanswered finds a command that Redis did not answer. An error reply, such as
// "out of memory", is an answer, and concerns only that command's caller.
func (b *batch) unanswered() error {
	for _, command := range b.commands {
		if err := command.Err(); err != nil {
			if _, answered := errors.AsType[redis.Error](err); !answered {
				return err
			}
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
	close(ended.done)
	if err != nil {
		b.failed(err)
	}
	return true
}

func (b *Batcher) probe(key string) {
	_, err := Within(context.Background(), b.timeout, func(ctx context.Context) (int64, error) {
		return b.client.Exists(ctx, key).Result()
	})
	if err == nil {
		b.mu.Lock()
		b.failedKey = ""
		b.mu.Unlock()
	}
}
