package faultnet

import (
	"bytes"
	"io"
	"net"
	"os"
	"sync"
	"syscall"
	"time"
)

const (
	// drainLimit bounds how long a hang-up waits for the server to hang up too.
	drainLimit = time.Second

	// sendBuffer is how many written bytes may wait for a slow link or node.
	sendBuffer = 256 << 10

	// catchUp is how late a reader may come back for the rest of a transfer
	// without losing bandwidth. It stands in for the socket's receive buffer.
	catchUp = 20 * time.Millisecond
)

// A state says whether a connection still reaches its server.
type state int

const (
	live      state = iota
	cut             // ended by a fuse
	dead            // nothing passes, and nothing says so
	forgotten       // dead, and the next write is answered with a reset
	reset
)

// A conn is a connection that is subject to its link's faults.
//
// Until the link is first limited, it writes straight to the socket. From then
// on it writes to a backlog, which a goroutine passes on at the link's pace.
type conn struct {
	net.Conn // the base connection, without a ReadFrom or WriteTo that would bypass the faults
	link     *link

	writeMu  turn           // keeps concurrent writes whole
	commands commandScanner // belongs to the goroutine that forwards the backlog

	readMu    turn   // guards the next three fields; taken before mu
	held      []byte // read from the socket, and not to be delivered before heldUntil
	heldUntil time.Time
	streaming bool // the last read from the socket probably left more behind

	mu            sync.Mutex
	changed       chan struct{} // closed when a field below changes; nil if nobody waits
	state         state
	closed        bool
	buffered      bool // writes go to the backlog
	forwarding    bool
	backlog       []byte
	writeErr      error // why the backlog could not be passed on
	replyDue      time.Time
	readDeadline  time.Time
	writeDeadline time.Time
}

func (c *conn) Write(p []byte) (int, error) {
	c.writeMu.Lock()
	defer c.writeMu.Unlock()
	c.mu.Lock()
	err := c.writeFailure()
	if !c.buffered && (c.state != live || c.link.limitsWrites()) {
		c.buffered = true
		_ = c.Conn.SetWriteDeadline(time.Time{})
	}
	buffered, admitted := c.buffered, len(p)
	if err == nil && c.state == live {
		admitted = c.link.writes.admit(len(p))
	}
	c.replyDue = time.Now().Add(time.Duration(c.link.latency.Load()))
	c.mu.Unlock()
	if err != nil {
		return 0, c.failure("write", err)
	}

	write := c.Conn.Write
	if buffered {
		write = c.enqueue
	}
	n, err := write(p[:admitted])
	if admitted < len(p) {
		c.cut()
		return n, c.failure("write", syscall.EPIPE)
	}
	return n, err
}

// writeFailure returns why no more can be written, or nil. It needs mu.
func (c *conn) writeFailure() error {
	switch {
	case c.closed:
		return net.ErrClosed
	case c.state == cut || c.state == reset:
		return syscall.EPIPE
	case passed(c.writeDeadline):
		return os.ErrDeadlineExceeded
	}
	return c.writeErr
}

// enqueue adds p to the backlog, and waits whenever that is full.
func (c *conn) enqueue(p []byte) (n int, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for n < len(p) {
		if err := c.writeFailure(); err != nil {
			return n, c.failure("write", err)
		}
		room := min(sendBuffer-len(c.backlog), len(p)-n)
		if room == 0 {
			c.wait(c.writeDeadline)
			continue
		}
		c.backlog = append(c.backlog, p[n:n+room]...)
		n += room
		switch {
		case c.state == forgotten:
			c.state = reset
			c.closeRead()
			c.broadcast()
		case c.state == live && !c.forwarding:
			c.forwarding = true
			go c.forward(time.Now())
		}
	}
	return n, nil
}

// forward passes the backlog, which has waited since the given time, to the
// server. It ends the connection if that was closed or cut meanwhile.
func (c *conn) forward(since time.Time) {
	c.mu.Lock()
	for len(c.backlog) > 0 && c.reachesServer() && c.writeErr == nil {
		backlog := c.backlog
		c.mu.Unlock()
		n, due := c.link.carry(backlog, since, &c.commands)
		time.Sleep(time.Until(due))

		c.mu.Lock()
		if !c.reachesServer() {
			break
		}
		c.mu.Unlock()
		_, err := c.Conn.Write(backlog[:n])

		c.mu.Lock()
		c.backlog, c.writeErr = c.backlog[n:], err
		c.broadcast()
	}
	c.forwarding = false
	closed, wasCut := c.closed, c.state == cut
	c.mu.Unlock()

	switch {
	case closed:
		c.readMu.Lock() // a Read that Close interrupted must see its deadline first
		defer c.readMu.Unlock()
		c.hangUp()
		_ = c.Conn.Close()
	case wasCut:
		c.closeWrite()
	}
}

// reachesServer reports whether bytes already written still arrive. It needs mu.
func (c *conn) reachesServer() bool { return c.state == live || c.state == cut }

func (c *conn) Read(p []byte) (int, error) {
	c.readMu.Lock()
	defer c.readMu.Unlock()
	for {
		if err := c.awaitReadable(); err != nil {
			return 0, err
		}
		if len(c.held) > 0 || len(p) == 0 {
			n := copy(p, c.held)
			c.held = c.held[n:]
			return n, nil
		}
		if n, err := c.receive(p); n > 0 || err != nil {
			return n, err
		}
	}
}

// awaitReadable waits until the held bytes are due or the socket may be read.
func (c *conn) awaitReadable() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	for {
		switch {
		case c.closed:
			return c.failure("read", net.ErrClosed)
		case passed(c.readDeadline):
			return c.failure("read", os.ErrDeadlineExceeded)
		case c.state == reset:
			return c.failure("read", syscall.ECONNRESET)
		case !c.reachesServer():
			c.wait(c.readDeadline)
		case len(c.held) > 0 && !passed(c.heldUntil):
			c.wait(c.readDeadline, c.heldUntil)
		case len(c.held) == 0 && c.state == cut:
			return io.EOF
		default:
			return nil
		}
	}
}

// receive reads from the socket. It returns neither bytes nor an error if what
// it got is held back or lost.
func (c *conn) receive(p []byte) (int, error) {
	p = p[:min(len(p), c.link.down.turn(packetSize))]
	n, err := c.Conn.Read(p)
	c.mu.Lock()
	lost, due := c.closed || !c.reachesServer(), c.replyDue
	c.mu.Unlock()
	if lost {
		return 0, nil
	}
	if n == 0 {
		return 0, err
	}
	if admitted := c.link.reads.admit(n); admitted < n {
		c.cut()
		n = admitted
	}

	since := time.Now()
	if c.streaming {
		since = since.Add(-catchUp)
	}
	c.streaming = n == len(p)
	if due = latest(due, c.link.down.reserve(n, since)); passed(due) {
		return n, nil
	}
	c.held, c.heldUntil = bytes.Clone(p[:n]), due
	return 0, nil
}

// cut ends the connection. Unless there is a backlog, a healthy server has run
// all it was sent by the time the client sees the error.
func (c *conn) cut() {
	c.mu.Lock()
	wasLive, forwarding := c.state == live, c.forwarding
	if wasLive {
		c.state = cut
		c.link.cuts.Add(1)
		c.broadcast()
	}
	c.mu.Unlock()
	if wasLive && !forwarding {
		c.hangUp()
	}
}

// hangUp stops sending, and waits for the server to hang up too. Just closing a
// socket with unread replies would send a reset, which can destroy bytes that
// the server has not read yet.
func (c *conn) hangUp() {
	c.closeWrite()
	_ = c.Conn.SetReadDeadline(time.Now().Add(drainLimit))
	_, _ = io.Copy(io.Discard, c.Conn)
}

// sever makes a live connection dead or forgotten.
func (c *conn) sever(to state) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.state == live {
		c.state = to
		c.broadcast()
	}
}

// Close returns at once. A backlog still goes to the server.
func (c *conn) Close() error {
	c.link.remove(c)
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return c.failure("close", net.ErrClosed)
	}
	c.closed = true
	c.broadcast()
	if c.forwarding {
		_ = c.Conn.SetReadDeadline(time.Now())
		return nil
	}
	_ = c.Conn.Close()
	return nil
}

func (c *conn) SetDeadline(t time.Time) error {
	if err := c.SetReadDeadline(t); err != nil {
		return err
	}
	return c.SetWriteDeadline(t)
}

func (c *conn) SetReadDeadline(t time.Time) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return c.failure("set", net.ErrClosed)
	}
	c.readDeadline = t
	c.broadcast()
	_ = c.Conn.SetReadDeadline(t) // a fault may have closed it
	return nil
}

func (c *conn) SetWriteDeadline(t time.Time) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return c.failure("set", net.ErrClosed)
	}
	c.writeDeadline = t
	c.broadcast()
	if !c.buffered {
		_ = c.Conn.SetWriteDeadline(t) // a fault may have closed it
	}
	return nil
}

// closeRead wakes a reader, and shows in a peek at a socket.
func (c *conn) closeRead() {
	if half, ok := c.Conn.(interface{ CloseRead() error }); ok {
		_ = half.CloseRead()
	} else {
		_ = c.Conn.Close()
	}
}

func (c *conn) closeWrite() {
	if half, ok := c.Conn.(interface{ CloseWrite() error }); ok {
		_ = half.CloseWrite()
	} else {
		_ = c.Conn.Close()
	}
}

// A turn is a lock that can be held across a wait. Waiting for a sync.Mutex
// would stop the clock of a synctest bubble.
type turn chan struct{}

func (t turn) Lock()   { t <- struct{}{} }
func (t turn) Unlock() { <-t }

// A socket is a conn whose base connection is a real one.
type socket struct{ *conn }

// SyscallConn lets a client check the health of an idle connection, as it does
// for a plain one. Bytes that are moved through it escape the faults.
func (s socket) SyscallConn() (syscall.RawConn, error) { return s.Conn.(syscall.Conn).SyscallConn() }

// wait releases mu until something changes, or one of the times that are not
// zero has come.
func (c *conn) wait(times ...time.Time) {
	var first time.Time
	for _, t := range times {
		if !t.IsZero() && (first.IsZero() || t.Before(first)) {
			first = t
		}
	}
	var timeout <-chan time.Time
	if !first.IsZero() {
		timeout = time.After(time.Until(first))
	}
	if c.changed == nil {
		c.changed = make(chan struct{})
	}
	changed := c.changed
	c.mu.Unlock()
	defer c.mu.Lock()
	select {
	case <-changed:
	case <-timeout:
	}
}

// broadcast ends every wait. It needs mu.
func (c *conn) broadcast() {
	if c.changed != nil {
		close(c.changed)
		c.changed = nil
	}
}

func (c *conn) failure(op string, err error) error {
	return &net.OpError{Op: op, Net: "tcp", Source: c.LocalAddr(), Addr: c.RemoteAddr(), Err: err}
}

// passed reports whether t is set and has come.
func passed(t time.Time) bool { return !t.IsZero() && !t.After(time.Now()) }

func latest(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}
