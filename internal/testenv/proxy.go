package testenv

import (
	"bytes"
	"context"
	"net"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// A Proxy forwards TCP connections on loopback, and injects the faults of a
// network. Its methods are safe for concurrent use.
type Proxy struct {
	// Addr is the host:port for clients.
	Addr string

	target  string
	workers sync.WaitGroup

	mu       sync.Mutex
	links    map[*link]struct{}
	refusing bool
	healed   chan struct{} // not nil while hanging
	delay    time.Duration
	drop     *droppedReply
}

type droppedReply struct {
	request []byte // in lower case
	done    chan struct{}
}

// NewProxy forwards to target, a loopback host:port, until the test ends.
func NewProxy(t testing.TB, target string) *Proxy {
	t.Helper()
	require.NoError(t, checkAddr(target))
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	p := &Proxy{Addr: listener.Addr().String(), target: target, links: map[*link]struct{}{}}
	p.workers.Go(func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			p.workers.Go(func() { p.serve(client.(*net.TCPConn)) })
		}
	})
	t.Cleanup(func() {
		require.NoError(t, listener.Close())
		p.Refuse()
		p.workers.Wait()
	})
	return p
}

// Refuse cuts the open connections and resets each new one, until Heal.
func (p *Proxy) Refuse() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.refusing = true
	for l := range p.links {
		l.cut()
	}
}

// Hang keeps connections open but delivers nothing. As after a partition, Heal
// delivers what was sent meanwhile, even if the sender has given up.
func (p *Proxy) Hang() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.healed == nil {
		p.healed = make(chan struct{})
	}
}

// Delay adds d in each direction, so 2d to a round trip. It does not limit
// throughput: many messages can be on their way at once.
func (p *Proxy) Delay(d time.Duration) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.delay = d
}

// DropReply lets the next request that contains the given text, in any case,
// reach the server, and cuts the connection when the server starts to answer.
// The channel is closed at that moment. "COMMIT\x00" matches only a commit.
func (p *Proxy) DropReply(request string) <-chan struct{} {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.drop = &droppedReply{request: bytes.ToLower([]byte(request)), done: make(chan struct{})}
	return p.drop.done
}

// Heal ends every fault.
func (p *Proxy) Heal() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.healed != nil {
		close(p.healed)
	}
	p.refusing, p.healed, p.delay, p.drop = false, nil, 0, nil
}

// A link is one client's connection and its counterpart to the server.
type link struct {
	ctx context.Context
	cut context.CancelFunc

	// Guarded by Proxy.mu.
	tail []byte // the end of the requests so far, since a match may span reads
	drop *droppedReply
}

func (p *Proxy) serve(client *net.TCPConn) {
	defer client.Close()
	l := new(link)
	l.ctx, l.cut = context.WithCancel(context.Background())
	defer l.cut()
	defer p.track(l)()
	server, err := new(net.Dialer).DialContext(l.ctx, "tcp", p.target)
	if err != nil {
		_ = client.SetLinger(0) // closing then sends a reset
		return
	}
	var directions sync.WaitGroup
	directions.Go(func() { p.forward(l, client, server.(*net.TCPConn), p.sawRequestLocked) })
	directions.Go(func() {
		p.forward(l, server.(*net.TCPConn), client, p.sawReplyLocked)
		l.cut()
	})
	<-l.ctx.Done()
	client.Close()
	server.Close()
	directions.Wait()
}

func (p *Proxy) track(l *link) (untrack func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.refusing {
		l.cut()
	}
	p.links[l] = struct{}{}
	return func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		delete(p.links, l)
	}
}

type packet struct {
	data []byte // empty at the end of the stream
	due  time.Time
}

// forward copies one direction. Reading runs ahead of writing, so that delays
// overlap instead of adding up.
func (p *Proxy) forward(l *link, from, to *net.TCPConn, inspectLocked func(*link, []byte)) {
	packets := make(chan packet, 4096)
	p.workers.Go(func() {
		defer close(packets)
		buffer := make([]byte, 32<<10)
		for {
			n, err := from.Read(buffer)
			p.mu.Lock()
			inspectLocked(l, buffer[:n])
			due := time.Now().Add(p.delay)
			p.mu.Unlock()
			packets <- packet{bytes.Clone(buffer[:n]), due}
			if err != nil {
				return
			}
		}
	})
	for packet := range packets {
		if !p.awaitDelivery(l.ctx, packet.due) || len(packet.data) == 0 {
			continue
		}
		// A failed write shows as the end of the other direction.
		_, _ = to.Write(packet.data)
	}
	_ = to.CloseWrite()
}

// awaitDelivery reports whether the link is still up once a packet may pass.
func (p *Proxy) awaitDelivery(ctx context.Context, due time.Time) bool {
	p.mu.Lock()
	// Go's timers would take a whole millisecond. The system call holds up other links.
	precise := p.delay < time.Millisecond
	p.mu.Unlock()
	if wait := time.Until(due); wait > 0 && wait < time.Millisecond && precise {
		timeout := unix.NsecToTimeval(int64(wait))
		_, _ = unix.Select(0, nil, nil, nil, &timeout)
	} else if wait > 0 {
		select {
		case <-time.After(wait):
		case <-ctx.Done():
		}
	}
	p.mu.Lock()
	healed := p.healed
	p.mu.Unlock()
	if healed != nil {
		select {
		case <-healed:
		case <-ctx.Done():
		}
	}
	return ctx.Err() == nil
}

func (p *Proxy) sawRequestLocked(l *link, data []byte) {
	if p.drop == nil {
		l.tail = nil
		return
	}
	seen := append(l.tail, bytes.ToLower(data)...)
	l.tail = seen[max(0, len(seen)-len(p.drop.request)+1):]
	if bytes.Contains(seen, p.drop.request) {
		l.drop, p.drop = p.drop, nil
	}
}

func (p *Proxy) sawReplyLocked(l *link, _ []byte) {
	if l.drop != nil {
		l.cut()
		close(l.drop.done)
		l.drop = nil
	}
}
