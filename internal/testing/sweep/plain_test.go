package sweep

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"sync"
)

// handshake is what go-redis sends on a new connection by default, a round trip for
// each entry. One more asks for notifications, and the seed also for the slots. So the
// reference connects when we do, and a stall cannot favour whichever is still connecting.
var (
	handshake = [][][]string{
		{{"hello", "3"}},
		{{"client", "setinfo", "LIB-NAME", "go-redis"}, {"client", "setinfo", "LIB-VER", "9"}},
	}
	notifications = [][]string{{"client", "maint_notifications", "on"}}
	slotsRequest  = [][]string{notifications[0], {"cluster", "slots"}}
)

// A plain is the reference client. It has one connection to each node, writes
// each command at once, and waits. It starts as any cluster client must: its
// first call has it ask the seed for the slots, and a node is dialled when a call
// needs it. The commands that wait for a connection keep their order.
type plain struct {
	ctx    context.Context // ends when it is closed
	cancel context.CancelFunc
	value  []byte

	seed       *plainConn
	discovered gate
	conns      [nodes]*plainConn
}

func newPlain(w *world) client {
	p := &plain{value: w.cluster.padding}
	p.ctx, p.cancel = context.WithCancel(context.Background())
	for node, addr := range w.cluster.addrs {
		c, last := &plainConn{wake: make(chan struct{}, 1)}, notifications
		ready := c.ready.open
		if node == w.seedNode {
			last, ready = slotsRequest, func() { c.ready.open(); p.discovered.open() }
		}
		c.connect = sync.OnceFunc(func() { go c.run(p.ctx, w, addr, last, ready) })
		p.conns[node] = c
	}
	p.seed = p.conns[w.seedNode]
	return p
}

func (p *plain) close() { p.cancel() }

func (p *plain) do(ctx context.Context, c call) error {
	p.seed.connect()
	answered, used := make(chan error, nodes), 0
	for node, keys := range c.keys {
		if keys == 0 {
			continue
		}
		used++
		var request []byte
		for _, key := range keysOn[node][:keys] {
			if c.write {
				request = appendCommand(request, p.value, "set", key)
			} else {
				request = appendCommand(request, nil, "get", key)
			}
		}
		conn := p.conns[node]
		p.discovered.pass(ctx, func() {
			conn.connect()
			conn.ready.pass(ctx, func() { conn.send(request, keys, answered) })
		})
	}
	for range used {
		select {
		case err := <-answered:
			if err != nil {
				return err
			}
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}

func await[T any](ctx context.Context, event <-chan T) error {
	select {
	case <-event:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// A gate keeps the order of what waits for it. Goroutines that wait on a channel would
// go on in an order of the scheduler's choosing.
type gate struct {
	mu      sync.Mutex
	isOpen  bool
	waiting []func()
}

// pass runs f as soon as g is open, unless ctx has ended by then.
func (g *gate) pass(ctx context.Context, f func()) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.isOpen {
		f()
		return
	}
	g.waiting = append(g.waiting, func() {
		if ctx.Err() == nil {
			f()
		}
	})
}

func (g *gate) open() {
	g.mu.Lock()
	defer g.mu.Unlock()
	for _, f := range g.waiting {
		f()
	}
	g.isOpen, g.waiting = true, nil
}

// A plainConn is a connection with an unbounded buffer for writes. No scenario
// breaks one, so it is never dialled again.
type plainConn struct {
	connect func()
	ready   gate // opens after the handshake
	wake    chan struct{}

	mu      sync.Mutex
	unsent  []byte
	waiters []waiter
}

type waiter struct {
	replies  int
	answered chan<- error
}

func (c *plainConn) send(request []byte, replies int, answered chan<- error) {
	c.mu.Lock()
	c.unsent, c.waiters = append(c.unsent, request...), append(c.waiters, waiter{replies, answered})
	c.mu.Unlock()
	select {
	case c.wake <- struct{}{}:
	default:
	}
}

// run connects, and then writes until ctx ends.
func (c *plainConn) run(ctx context.Context, w *world, addr string, last [][]string, ready func()) {
	conn, err := w.net.Dial(ctx, "tcp", addr)
	if err != nil {
		return
	}
	context.AfterFunc(ctx, func() { _ = conn.Close() })
	go c.read(bufio.NewReader(conn))
	go func() {
		answered := make(chan error, 1)
		for _, commands := range append(slices.Clip(handshake), last) {
			var request []byte
			for _, command := range commands {
				request = appendCommand(request, nil, command...)
			}
			c.send(request, len(commands), answered)
			if await(ctx, answered) != nil {
				return
			}
		}
		ready()
	}()
	var out []byte
	for err == nil && await(ctx, c.wake) == nil {
		c.mu.Lock()
		out, c.unsent = c.unsent, out[:0]
		c.mu.Unlock()
		_, err = conn.Write(out)
	}
}

var errRefused = errors.New("an error reply")

func (c *plainConn) read(in *bufio.Reader) {
	for {
		if _, err := in.Peek(1); err != nil {
			return
		}
		c.mu.Lock()
		next := c.waiters[0]
		c.waiters = c.waiters[1:]
		c.mu.Unlock()
		next.answered <- skipReplies(in, next.replies)
	}
}

func skipReplies(in *bufio.Reader, n int) (failure error) {
	for ; n > 0; n-- {
		kind, number, err := readHeader(in)
		switch kind {
		case '*':
			n += number
		case '%':
			n += 2 * number
		case '$':
			_, err = in.Discard(number + len("\r\n"))
		case '-':
			failure = errRefused
		}
		if err != nil {
			return fmt.Errorf("reading a reply: %w", err)
		}
	}
	return failure
}

// appendCommand appends words, and then value unless it is nil.
func appendCommand(out, value []byte, words ...string) []byte {
	header := func(kind byte, n int) {
		out = append(strconv.AppendInt(append(out, kind), int64(n), 10), "\r\n"...)
	}
	header('*', len(words)+min(len(value), 1))
	for _, word := range words {
		header('$', len(word))
		out = append(append(out, word...), "\r\n"...)
	}
	if value != nil {
		header('$', len(value))
		out = append(append(out, value...), "\r\n"...)
	}
	return out
}
