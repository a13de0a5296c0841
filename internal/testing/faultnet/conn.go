package faultnet

import (
	"io"
	"net"
	"os"
	"sync"
	"syscall"
	"time"
)

// drainLimit bounds how long a hang-up waits for the server to hang up too.
const drainLimit = time.Second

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
// It reads and writes the base connection itself until it is shaped, which the
// first fault that involves time does for good. From then on its bytes pass
// through an uplink and a downlink, and it keeps its own deadlines.
type conn struct {
	net.Conn  // the base, without a ReadFrom or WriteTo that would bypass the faults
	link      *link
	refused   bool          // the server had no room for it
	handshake time.Duration // what its first bytes cost the server

	writing, reading turn // held for a whole Write or Read
	readingBase      turn // held by a Read until the conn is shaped, then by the downlink

	writable, readable alarm // wake the Write and the Read that wait

	mu            sync.Mutex // also guards up and down
	state         state
	closed        bool
	up            *uplink   // nil until the first write after the conn is shaped
	down          *downlink // nil until the conn is shaped
	readDeadline  time.Time
	writeDeadline time.Time
}

func newConn(base net.Conn, l *link) *conn {
	return &conn{
		Conn: base, link: l, writing: make(turn, 1), reading: make(turn, 1), readingBase: make(turn, 1),
		writable: newAlarm(), readable: newAlarm(),
	}
}

// shape needs mu.
func (c *conn) shape() {
	if c.down == nil && !c.closed && c.state != cut {
		c.down = &downlink{conn: c, room: newAlarm()}
		_ = c.Conn.SetReadDeadline(time.Now()) // takes the base from a Read that waits
		go c.down.run()
	}
}

func (c *conn) Write(p []byte) (n int, err error) {
	c.writing.take()
	defer c.writing.give()
	c.mu.Lock()
	if err := c.writeFailure(); err != nil {
		c.mu.Unlock()
		return 0, c.failure("write", err)
	}
	admitted := len(p)
	if c.state == live {
		admitted = c.link.writes.admit(len(p))
	}
	if c.down == nil {
		c.mu.Unlock()
		n, err = c.Conn.Write(p[:admitted])
	} else {
		n, err = c.enqueue(p[:admitted])
		c.mu.Unlock()
	}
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
	case c.up != nil:
		return c.up.err
	}
	return nil
}

// enqueue gives p to the uplink, and waits whenever that is full. It needs mu.
func (c *conn) enqueue(p []byte) (n int, err error) {
	if c.up == nil {
		c.up = newUplink(c)
		_ = c.Conn.SetWriteDeadline(time.Time{})
	}
	for n < len(p) {
		if err := c.writeFailure(); err != nil {
			return n, c.failure("write", err)
		}
		room := min(c.link.window()-c.up.bytes(), len(p)-n)
		if room <= 0 {
			c.writable.wait(&c.mu, c.writeDeadline)
			continue
		}
		c.up.crossing.send(p[n : n+room])
		n += room
		if c.state == forgotten {
			c.setState(reset)
			if half, ok := c.Conn.(interface{ CloseRead() error }); ok {
				_ = half.CloseRead() // shows in a peek at the socket
			}
		}
	}
	return n, nil
}

func (c *conn) Read(p []byte) (int, error) {
	c.reading.take()
	defer c.reading.give()
	n, err := c.receive(p)
	if admitted := c.link.reads.admit(n); admitted < n {
		c.cut()
		if n = admitted; n == 0 {
			err = io.EOF
		}
	}
	return n, err
}

func (c *conn) receive(p []byte) (int, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for {
		switch {
		case c.closed:
			return 0, c.failure("read", net.ErrClosed)
		case passed(c.readDeadline):
			return 0, c.failure("read", os.ErrDeadlineExceeded)
		case c.state == reset:
			return 0, c.failure("read", syscall.ECONNRESET)
		case c.state == cut:
			return 0, io.EOF
		case c.state != live:
			c.readable.wait(&c.mu, c.readDeadline)
		case len(p) == 0:
			return 0, nil
		case c.down == nil:
			c.readingBase.take()
			c.mu.Unlock()
			n, err := c.Conn.Read(p)
			c.readingBase.give()
			c.mu.Lock()
			if c.state == live && (n > 0 || c.down == nil) {
				return n, err
			}
		default:
			n, next, err := c.down.deliver(p)
			if n > 0 || err != nil {
				return n, err
			}
			c.readable.wait(&c.mu, earliest(c.readDeadline, next))
		}
	}
}

// reachesServer reports whether bytes already written still arrive. It needs mu.
func (c *conn) reachesServer() bool { return c.state == live || c.state == cut }

// wantsReplies reports whether the server's bytes can still be read. It needs mu.
func (c *conn) wantsReplies() bool { return c.state == live && !c.closed }

// setState needs mu.
func (c *conn) setState(to state) {
	c.state = to
	c.wakeAll()
}

// wakeAll needs mu.
func (c *conn) wakeAll() {
	c.writable.ring()
	c.readable.ring()
	if c.down != nil {
		c.down.room.ring()
	}
}

// cut ends the connection. Unless it is shaped, a healthy server has run all it
// was sent by the time the client sees the error.
func (c *conn) cut() {
	c.mu.Lock()
	if c.state != live {
		c.mu.Unlock()
		return
	}
	c.setState(cut)
	c.link.cuts.Add(1)
	shaped := c.down != nil
	if !c.sending() {
		c.hangUp()
	}
	c.mu.Unlock()
	if !shaped {
		_, _ = io.Copy(io.Discard, c.Conn)
	}
}

// sending reports whether the uplink has bytes to pass on. It needs mu.
func (c *conn) sending() bool { return c.up != nil && (c.up.busy || c.up.crossing.queue.bytes > 0) }

// hangUp stops sending, and gives the server time to hang up too. Just closing a
// socket with unread replies would send a reset, which can destroy bytes that
// the server has not read yet. It needs mu.
func (c *conn) hangUp() {
	half, ok := c.Conn.(interface{ CloseWrite() error })
	if !ok || c.closed && c.down.ended {
		_ = c.Conn.Close()
		return
	}
	_ = half.CloseWrite()
	_ = c.Conn.SetReadDeadline(time.Now().Add(drainLimit))
}

// sever makes a live connection dead or forgotten. It needs mu.
func (c *conn) sever(to state) {
	if c.state == live {
		c.shape()
		c.setState(to)
	}
}

// Close returns at once. What has been written still goes to the server.
func (c *conn) Close() error {
	c.link.remove(c)
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return c.failure("close", net.ErrClosed)
	}
	c.closed = true
	c.wakeAll()
	if !c.sending() {
		_ = c.Conn.Close() // a fault may have closed it
	} else if c.link.paused.Load() {
		c.up.hurry()
	}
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
	c.readable.ring()
	if c.down == nil && c.state == live {
		return c.Conn.SetReadDeadline(t)
	}
	return nil
}

func (c *conn) SetWriteDeadline(t time.Time) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return c.failure("set", net.ErrClosed)
	}
	c.writeDeadline = t
	c.writable.ring()
	if c.up == nil && c.state == live {
		return c.Conn.SetWriteDeadline(t)
	}
	return nil
}

func (c *conn) failure(op string, err error) error {
	return &net.OpError{Op: op, Net: "tcp", Source: c.LocalAddr(), Addr: c.RemoteAddr(), Err: err}
}
