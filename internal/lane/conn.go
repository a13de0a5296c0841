package lane

import (
	"errors"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/redisbatch/redisbatch/internal/resp"
)

// bufferSize is the most that one system call moves. It also sets how often a long
// transfer shows progress.
const bufferSize = 64 << 10

// buffers are borrowed for as long as I/O goes on, so an idle connection holds none.
var buffers = sync.Pool{New: func() any { return new([bufferSize]byte) }}

// A conn is one of our own connections. Chunks are written to it one behind another,
// without waiting for replies. It has at most one writer and one reader, each a goroutine
// that lasts while there is work, or a lone caller. Its methods need Node.mu held, and
// release it during I/O.
type conn struct {
	Pipeline
	pool   *pool
	socket Conn

	reading bool
	retired bool      // it takes no more work, and is closed when it is idle
	usedAt  time.Time // when it was last written to
	heardAt time.Time // when it last answered, or was made
	reused  bool      // it has answered, or has been idle, so it may have died since it was made

	// Why it was aborted.
	outcome Outcome
	cause   error

	// These belong to the writer.
	buffer  *[bufferSize]byte
	pending []byte // what remains to be written: in buffer, or else of one large request
	written int64

	misdirected bool // belongs to the reader
}

func newConn(p *pool, socket Conn, now time.Time) *conn {
	c := &conn{pool: p, socket: socket, usedAt: now, heardAt: now}
	c.node, c.peer = p.node, socket.Peer()
	c.onErrorReply = func(reply []byte) { c.misdirected = c.misdirected || socket.Misdirected(reply) }
	return c
}

// fill takes the next write from the queue of l: small requests copied together, or one
// large request as it is. The connection then has a writer.
func (c *conn) fill(l *lane, now time.Time) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.buffer = buffers.Get().(*[bufferSize]byte)
	c.writing, c.usedAt, c.pending = true, now, c.buffer[:0]
	c.reused = c.mayHaveDied(l.queue.head, now)
	for k := l.next(now); k != nil; k = l.next(now) {
		large := len(c.pending)+len(k.Request) > bufferSize
		if large && len(c.pending) > 0 {
			return
		}
		e := c.add(k, l, now)
		e.released, e.lent, e.end, k.Sent = true, large, c.written+int64(len(c.pending)+len(k.Request)), k.Commands
		if large {
			c.pending = k.Request
			return
		}
		c.pending = append(c.pending, k.Request...)
		l = c.pool.turn(l, now)
	}
}

// mayHaveDied is false of a connection that has just been made while k waited. Replacing
// such a one for a fault would only bring another with the same.
func (c *conn) mayHaveDied(k *Chunk, now time.Time) bool {
	return c.reused || k.QueuedAt.After(c.heardAt) || now.Sub(c.heardAt) > tick
}

// ping asks whether the idle connection is alive.
func (c *conn) ping(now time.Time) {
	c.mu.Lock()
	c.addProbe(now).end = c.written + int64(len(pingRequest))
	c.mu.Unlock()
	c.writing, c.usedAt, c.pending = true, now, pingRequest
	c.start(c.finishWrite)
}

// start runs f on a goroutine, with Node.mu held.
func (c *conn) start(f func()) {
	go func() {
		c.node.mu.Lock()
		defer c.node.mu.Unlock()
		f()
	}()
}

// writeFor writes from l on the caller's goroutine, and leaves to another what remains at pause.
func (c *conn) writeFor(l *lane, now, pause time.Time) {
	c.fill(l, now)
	if !c.write(pause) {
		c.start(c.finishWrite)
	} else {
		c.node.kickAll(now)
	}
}

// finishWrite writes what is pending, and then reads if nobody does.
func (c *conn) finishWrite() {
	if len(c.pending) > bufferSize { // Replies count as they arrive, and a server may stop reading until they are taken.
		c.needReader()
	}
	c.write(time.Time{})
	c.node.kickAll(time.Now())
	if c.lacksReader() {
		c.reading = true
		c.readAll()
	}
}

func (c *conn) lacksReader() bool { return !c.reading && !c.idle() && c.flow != aborted }

func (c *conn) needReader() {
	if c.lacksReader() {
		c.reading = true
		c.start(c.readAll)
	}
}

// write writes what is pending, and reports whether it is done with that. It stops at
// pause, unless that is zero.
func (c *conn) write(pause time.Time) (done bool) {
	for len(c.pending) > 0 && c.flow != aborted {
		piece := c.pending[:min(len(c.pending), bufferSize)]
		n, err := c.transfer(Conn.Write, piece, pause)
		if errors.Is(err, ErrPanic) { // There is no telling how much it has written.
			n = len(piece)
		}
		if n > 0 && !c.idle() && c.written < c.entries[c.first].end && len(c.pending) > n {
			c.mu.Lock()
			c.moved = true // A socket takes the first bytes of any request, so only a long one shows progress.
			c.mu.Unlock()
		}
		c.pending, c.written = c.pending[n:], c.written+int64(n)
		if _, hungUp := errors.AsType[*net.OpError](err); hungUp && c.reading && !isTimeout(err) {
			c.pending, c.retired = nil, true // The reader fails too, once it has the replies that have arrived.
		} else if err != nil {
			c.fail(err)
		} else if len(c.pending) > 0 && !pause.IsZero() && !time.Now().Before(pause) {
			return false
		}
	}
	c.endWrite()
	return true
}

func (c *conn) endWrite() {
	if c.buffer != nil {
		buffers.Put(c.buffer)
	}
	c.writing, c.buffer, c.pending = false, nil, nil
	c.mu.Lock()
	for i := len(c.entries) - 1; i >= c.first; i-- {
		e := &c.entries[i]
		e.lent = false
		if e.end <= c.written {
			break
		}
		if k := e.chunk; k != nil { // The write has failed, and a server runs only whole commands.
			k.Sent = max(resp.CountCommands(k.Request[:max(int64(len(k.Request))-(e.end-c.written), 0)]), k.Answered)
		}
	}
	c.mu.Unlock()
	if c.flow == aborted {
		c.end(c.outcome, c.cause)
	}
}

// transfer calls the socket's Read or Write. A user's net.Conn may panic in it, or end the goroutine.
func (c *conn) transfer(method func(Conn, []byte, time.Time) (int, error), p []byte, pause time.Time) (n int, err error) {
	returned := false
	c.node.mu.Unlock()
	defer func() {
		c.node.mu.Lock()
		if !returned {
			err = panicError(recover())
			c.fail(err)
			c.end(Panicked, err)
		}
	}()
	n, err = method(c.socket, p, pause)
	returned = true
	return n, err
}

// readFor reads once for the entry at position, on the caller's goroutine, and reports whether
// the caller should come back for more. It leaves the rest to a goroutine at pause, at a large
// reply, which a goroutine for each node copies faster, and if others wait too. It takes Node.mu.
func (c *conn) readFor(position int, pause time.Time) (again bool) {
	c.node.mu.Lock()
	defer c.node.mu.Unlock()
	if c.dropped+c.first > position || !c.lacksReader() {
		return false
	}
	c.reading = true
	n := c.read(pause)
	c.reading = false
	if again = c.lacksReader() && c.dropped+len(c.entries) == position+1 && n > 0 && n < bufferSize; !again {
		c.needReader()
	}
	return again
}

// readAll takes replies until none is awaited. c.reading must have been set for it.
func (c *conn) readAll() {
	for !c.idle() && c.flow != aborted {
		c.read(time.Time{})
	}
	c.reading = false
}

// read takes the bytes that come next, and returns how many they were. It waits until
// pause at most, unless that is zero.
func (c *conn) read(pause time.Time) int {
	buffer := buffers.Get().(*[bufferSize]byte)
	defer buffers.Put(buffer)
	n, err := c.transfer(c.receive, buffer[:], pause)
	now := time.Now()
	if c.misdirected { // The other connections lead to the same server.
		c.misdirected = false
		c.pool.retire()
	}
	if n > 0 {
		c.pool.dials.cancelProbes()
	}
	c.collectAll(now)
	if err != nil {
		c.fail(err)
	}
	c.node.kickAll(now)
	return n
}

// receive reads and decodes. It runs without Node.mu.
func (c *conn) receive(socket Conn, buffer []byte, pause time.Time) (int, error) {
	n, err := socket.Read(buffer, pause)
	if n > 0 {
		if _, malformed := c.decode(buffer[:n]); malformed != nil {
			return n, malformed
		}
	}
	return n, err
}

// collectAll gives back the chunks that have their replies, and drops their entries.
func (c *conn) collectAll(now time.Time) {
	before := c.first
	if c.collect(len(c.entries), now); c.first == before {
		return
	}
	c.reused, c.heardAt = true, now
	if c.first >= len(c.entries)/2 {
		c.mu.Lock()
		c.entries = slices.Delete(c.entries, 0, c.first)
		c.dropped, c.head, c.first = c.dropped+c.first, c.head-c.first, 0
		c.mu.Unlock()
	}
	if c.idle() && c.flow != aborted {
		c.flow = flowing
		if c.retired {
			c.abort(Gone, nil)
		}
		c.pool.trim()
	}
}

// fail aborts the connection after an error in its I/O.
func (c *conn) fail(err error) {
	switch {
	case c.flow == aborted:
	case errors.Is(err, ErrPanic):
		c.abort(Panicked, err)
	case isTimeout(err):
		c.abort(Silent, err)
	case errors.Is(err, resp.ErrProtocol) || !c.reused:
		c.abort(Broken, err)
	default:
		c.abort(Stale, err)
		now := time.Now()
		c.pool.probe(now, false, now) // What killed this connection has probably killed the others.
	}
}

// abort closes the connection and gives its chunks back. If a write is under way, the
// writer does that, since only it knows what was sent.
func (c *conn) abort(outcome Outcome, err error) {
	if c.flow == aborted {
		return
	}
	c.outcome, c.cause = outcome, err
	c.setAside(aborted)
	c.pool.remove(c)
	if !c.writing {
		c.end(outcome, err)
	}
}
