package sweep

import (
	"bufio"
	"context"
	"errors"
	"strconv"
	"sync"
	"sync/atomic"
)

// A plain is the reference client. It has one connection to each node, writes each
// command at once, and waits. Its first call has it ask the seed for the slots, and a node
// is dialled when a call needs it. It logs in with one round trip, as rueidis does. When a
// connection breaks, it dials again and repeats the reads. No scenario is long enough for it
// to give up a silent one.
type plain struct {
	ctx    context.Context // ends when it is closed
	cancel context.CancelFunc
	world  *world

	discovered gate

	mu    sync.Mutex
	conns [nodes]*plainConn
}

func newPlain(w *world) client {
	p := &plain{world: w}
	p.ctx, p.cancel = context.WithCancel(context.Background())
	return p
}

// conn returns the connection to a node, which it dials if there is none or it is old.
func (p *plain) conn(node int, old *plainConn) *plainConn {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.conns[node] == old || p.conns[node] == nil {
		c := &plainConn{wake: make(chan struct{}, 1)}
		handshake := [][]string{{"hello", "3"}, {"client", "setinfo", "LIB-NAME", "plain"}, {"client", "setinfo", "LIB-VER", "1"}}
		ready := c.ready.open
		if node == p.world.seedNode && old == nil {
			handshake = append(handshake, []string{"cluster", "slots"})
			ready = func() { c.ready.open(); p.discovered.open() }
		}
		go c.run(p.ctx, p.world, p.world.cluster.addrs[node], handshake, ready)
		p.conns[node] = c
	}
	return p.conns[node]
}

func (p *plain) close() { p.cancel() }

func (p *plain) do(ctx context.Context, c call) error {
	p.conn(p.world.seedNode, nil)
	var (
		used     [nodes]atomic.Pointer[plainConn]
		answered [nodes]chan error
	)
	send := func(node int, old *plainConn) {
		var request []byte
		keys, reply := c.keysOn(node), make(chan error, 1)
		for _, key := range keys {
			if c.write {
				request = appendCommand(request, p.world.cluster.padding, "set", key)
			} else {
				request = appendCommand(request, nil, "get", key)
			}
		}
		answered[node] = reply
		p.discovered.pass(ctx, func() {
			conn := p.conn(node, old)
			used[node].Store(conn)
			conn.ready.pass(ctx, func() { conn.send(request, len(keys), reply) })
		})
	}
	for node, keys := range c.keys {
		if keys > 0 {
			send(node, nil)
		}
	}
	for node := range nodes {
		for answered[node] != nil {
			select {
			case err := <-answered[node]:
				if answered[node] = nil; errors.Is(err, errUnsent) || (errors.Is(err, errBroken) && !c.write) {
					send(node, used[node].Load())
				} else if err != nil {
					return err
				}
			case <-ctx.Done():
				return ctx.Err()
			}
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

// A plainConn is a connection with an unbounded buffer for writes.
type plainConn struct {
	ready gate // opens after the handshake
	wake  chan struct{}

	mu      sync.Mutex
	unsent  []byte
	waiters []waiter
	broken  bool
}

type waiter struct {
	replies  int
	answered chan<- error
}

func (c *plainConn) send(request []byte, replies int, answered chan<- error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.broken {
		answered <- errUnsent
		return
	}
	c.unsent, c.waiters = append(c.unsent, request...), append(c.waiters, waiter{replies, answered})
	select {
	case c.wake <- struct{}{}:
	default:
	}
}

// run connects, and then writes until ctx ends.
func (c *plainConn) run(ctx context.Context, w *world, addr string, handshake [][]string, ready func()) {
	conn, err := w.net.Dial(ctx, "tcp", addr)
	if err != nil {
		return
	}
	context.AfterFunc(ctx, func() { _ = conn.Close() })
	go c.read(bufio.NewReader(conn))
	go func() {
		answered := make(chan error, 1)
		var request []byte
		for _, command := range handshake {
			request = appendCommand(request, nil, command...)
		}
		c.send(request, len(handshake), answered)
		if await(ctx, answered) == nil {
			ready()
		}
	}()
	var out []byte
	for err == nil && await(ctx, c.wake) == nil {
		c.mu.Lock()
		out, c.unsent = c.unsent, out[:0]
		c.mu.Unlock()
		_, err = conn.Write(out)
	}
}

var (
	errRefused = errors.New("an error reply")
	errBroken  = errors.New("the connection broke")
	errUnsent  = errors.New("the connection had broken")
)

func (c *plainConn) read(in *bufio.Reader) {
	defer func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.broken = true
		for _, w := range c.waiters {
			w.answered <- errBroken
		}
	}()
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
			return errBroken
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
