package lane

import (
	"errors"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/redisbatch/redisbatch/internal/callback"
	"github.com/redisbatch/redisbatch/internal/resp"
)

const (
	// bufferSize is the most that one system call moves through a buffer.
	bufferSize = 64 << 10

	// justNow is too short for looking at an idle socket to pay: bytes that have come
	// within it are no likelier than bytes that cross the next request on its way.
	justNow = 50 * time.Microsecond
)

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

	lane     *lane // that it belongs to, or nil
	reserved kind  // that lane's, if it is a small one and a caller has used the connection

	reading   bool
	retired   bool      // it takes no more work, and is closed when it is idle
	usedAt    time.Time // when it was last written to
	heardAt   time.Time // when it last answered, or was made
	checkedAt time.Time // when it was last known to have nothing to read; zero during readUnasked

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
	c := &conn{pool: p, socket: socket, usedAt: now, heardAt: now, checkedAt: now}
	c.node = p.node
	c.peer = socket.Peer()
	c.fresh = true
	c.onErrorReply = func(reply []byte) { c.misdirected = c.misdirected || socket.Misdirected(reply) }
	return c
}

// join gives the connection to the lane of k, and returns it.
func (c *conn) join(k *Chunk) *conn {
	c.lane = k.lane
	if c.reserved != 0 || !k.Background {
		c.reserved = k.lane.kind &^ bulk
	}
	return c
}

// expired reports whether the connection is too old for more work, or has a part of a
// reply that no command asked for.
func (c *conn) expired(now time.Time) bool {
	return c.socket.Expired(c.usedAt, now) || (c.idle() && !c.reading && !c.BetweenReplies())
}

// available reports whether k can be written now. If not, whatever is in the way kicks
// the lanes when it is over.
func (c *conn) available(k *Chunk, now time.Time) bool {
	switch {
	case c.writing:
		return false
	case c.idle():
		return (!k.Writes && now.Sub(c.checkedAt) < justNow) || c.check(now)
	}
	// A connection that may be dead loses no more writes than it already has.
	return !k.Writes || !c.watch.doubtful || k.timeLeft(now) < 4*c.node.usualLatency(k.lane.kind)+tick
}

// check reports whether the idle connection has nothing to read, and otherwise starts to read it.
func (c *conn) check(now time.Time) bool {
	switch {
	case c.reading:
		return !c.checkedAt.IsZero()
	case c.socket.Readable():
		c.checkedAt = time.Time{}
		c.reading = true
		c.start(c.readUnasked)
		return false
	}
	c.checkedAt = now
	return true
}

// readUnasked reads what has come while no reply was awaited. Anything but a push ends
// the connection.
func (c *conn) readUnasked() {
	c.read(time.Now().Add(time.Millisecond))
	c.checkedAt = time.Now()
	c.reading = false
	c.node.kickAll(c.checkedAt)
}

// fill takes the next write from the queue of l: small requests copied together, or one
// large request as it is. The connection then has a writer.
func (c *conn) fill(l *lane, now time.Time) {
	c.mu.Lock()
	defer c.mu.Unlock()
	k := l.queue.head
	// A connection that was made while k waited cannot have died unnoticed. Replacing it
	// for a fault would only bring another with the same.
	c.fresh = c.fresh && !k.QueuedAt.After(c.heardAt) && now.Sub(c.heardAt) <= tick
	c.buffer = buffers.Get().(*[bufferSize]byte)
	c.beginWrite(c.buffer[:0], now)
	for {
		e := c.add(k, now)
		e.released = true
		e.end = c.written + int64(len(c.pending)+len(k.Request))
		k.Sent = k.Commands
		if len(k.Request) > bufferSize {
			e.lent = true
			c.pending = k.Request
			return
		}
		c.pending = append(c.pending, k.Request...)
		if k = l.next(now); k == nil || k.Request == nil || len(c.pending)+len(k.Request) > bufferSize || !c.hasRoom(k) {
			return
		}
	}
}

func (c *conn) beginWrite(pending []byte, now time.Time) {
	c.writing = true
	c.pending = pending
	c.usedAt = now
	if now.Sub(c.heardAt) >= longSilence && c.idle() { // A balancer may have dropped it meanwhile.
		c.watch.doubtful = true
	}
}

// ping asks whether the connection is alive.
func (c *conn) ping(now time.Time) {
	c.beginWrite(pingRequest, now)
	c.watch.doubtful = c.watch.doubtful || c.idle()
	c.mu.Lock()
	c.addProbe(now).end = c.written + int64(len(pingRequest))
	c.mu.Unlock()
	c.start(c.finishWrite)
}

// needsPing reports whether the connection has gone quiet while its lane holds work back. A
// balancer that has forgotten a connection resets it only when it is written to. The pings
// grow rarer as the silence goes on, since each costs a stalled node time.
func (c *conn) needsPing(now time.Time) bool {
	l := c.lane
	holds := l != nil && (l.queue.head != nil || l.deferred.head != nil)
	return holds && c.flow == flowing && !c.idle() && !c.writing &&
		c.watch.quiet > noticeable+4*l.window.service && now.Sub(c.usedAt) >= c.watch.quiet/2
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
	if c.write(pause) {
		c.node.kickAll(now)
	} else {
		c.start(c.finishWrite)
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

func (c *conn) lacksReader() bool { return !c.reading && c.owes() }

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
		// A long write returns now and then to show its progress: by the clock, or else by size.
		piece := c.pending
		until := pause
		if !c.socket.CanPause(len(piece)) {
			piece = piece[:min(len(piece), bufferSize)]
		} else if len(piece) > bufferSize/8 && pause.IsZero() {
			until = time.Now().Add(tick)
		}
		n, err := c.transfer(Conn.Write, piece, until)
		if errors.Is(err, callback.ErrPanic) { // There is no telling how much it has written.
			n = len(piece)
		}
		// The kernel buffers short writes even if the peer is dead, so only a long one shows progress.
		if n > 0 && n < len(c.pending) && !c.idle() && c.written < c.entries[c.first].end {
			c.moved.Store(true)
		}
		c.pending = c.pending[n:]
		c.written += int64(n)
		if _, hungUp := errors.AsType[*net.OpError](err); hungUp && c.reading && !isTimeout(err) {
			c.pending = nil
			c.retired = true // The reader fails too, once it has the replies that have arrived.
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
	lent := c.lending()
	if c.buffer != nil {
		buffers.Put(c.buffer)
	}
	c.writing = false
	c.buffer = nil
	c.pending = nil
	c.mu.Lock()
	for i := len(c.entries) - 1; i >= c.first; i-- {
		e := &c.entries[i]
		e.lent = false
		if e.end <= c.written {
			break
		}
		if k := e.chunk; k != nil { // The write has failed, and a server runs only whole commands.
			written := max(len(k.Request)-int(e.end-c.written), 0)
			k.Sent = max(resp.CountCommands(k.Request[:written]), k.Answered)
		}
	}
	c.mu.Unlock()
	if c.flow == aborted {
		c.end(c.outcome, c.cause)
	} else if lent {
		c.collectAll(time.Now())
	}
}

// transfer calls the socket's Read or Write. A user's net.Conn may panic in it, or end the goroutine.
func (c *conn) transfer(method func(Conn, []byte, time.Time) (int, error), p []byte, pause time.Time) (n int, err error) {
	c.node.mu.Unlock()
	callback.Run(func() error {
		n, err = method(c.socket, p, pause)
		return nil
	}, func(crash error) {
		c.node.mu.Lock()
		if crash != nil {
			err = crash
			c.abort(Broken, err)
			c.end(Broken, err)
		}
	})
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
	c.mu.Lock()
	again = n > 0 && c.lacksReader() && c.dropped+len(c.entries) == position+1 && c.received(c.first) < bufferSize
	c.mu.Unlock()
	if !again {
		c.needReader()
	}
	return again
}

// readAll takes replies until none is awaited. c.reading must have been set for it.
func (c *conn) readAll() {
	for c.owes() && !c.Complete() {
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
	} else if c.owes() && c.noticeHog(now) {
		c.lane = nil
		c.reserved = 0
	}
	c.node.kickAll(now)
	return n
}

// receive reads and decodes. It runs without Node.mu. A large value is read straight into place.
func (c *conn) receive(socket Conn, buffer []byte, pause time.Time) (int, error) {
	if room := c.decoder.Room(); len(room) >= bufferSize/2 { // Only the reader changes the decoder.
		buffer = room
	}
	n, err := socket.Read(buffer, pause)
	if n > 0 {
		if _, malformed := c.decode(buffer[:n]); malformed != nil {
			return n, malformed
		}
	}
	return n, err
}

// lending reports whether the writer has the last chunk's own request.
func (c *conn) lending() bool { return !c.idle() && c.entries[len(c.entries)-1].lent }

// collectAll gives back the chunks that have their replies, and drops their entries. A reply can
// come before the write has returned. Its chunk waits for that, so that its request can be reused.
func (c *conn) collectAll(now time.Time) {
	before := c.first
	end := len(c.entries)
	if c.lending() {
		end--
	}
	c.collect(end, now)
	if c.first == before {
		return
	}
	c.fresh = false
	c.heardAt = now
	c.checkedAt = now
	if c.first >= len(c.entries)/2 {
		c.mu.Lock()
		c.entries = slices.Delete(c.entries, 0, c.first)
		c.dropped += c.first
		c.head -= c.first
		c.first = 0
		c.mu.Unlock()
	}
	if c.idle() && c.flow != aborted {
		c.flow = flowing
		if c.retired {
			c.retire()
		}
		c.pool.trim()
	}
}

// fail aborts the connection after an error in its I/O.
func (c *conn) fail(err error) {
	switch {
	case c.flow == aborted:
	case isTimeout(err):
		c.abort(Down, err)
	case errors.Is(err, resp.ErrProtocol):
		c.abort(Broken, err)
	default:
		c.abort(Recalled, err)
		if !c.fresh {
			c.pool.suspectOthers(c, time.Now())
		}
	}
}

// retire keeps the connection from taking more work, and closes it once it is idle.
func (c *conn) retire() {
	c.retired = true
	if c.idle() {
		c.abort(Withdrawn, nil)
	}
}

// abort closes the connection and gives its chunks back. If a write is under way, the
// writer does that, since only it knows what was sent.
func (c *conn) abort(outcome Outcome, err error) {
	if c.flow == aborted {
		return
	}
	c.outcome = outcome
	c.cause = err
	c.setAside(aborted)
	c.pool.remove(c)
	if !c.writing {
		c.end(outcome, err)
	}
}
