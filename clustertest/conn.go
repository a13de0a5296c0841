package clustertest

import (
	"bytes"
	"io"
	"net"
	"os"
	"sync"
	"syscall"
	"time"
)

// socketBuffer is how many bytes a connection holds in each direction.
const socketBuffer = 256 << 10

// A conn is one end of a connection on a Network. It waits only on a sync.Cond,
// because synctest's clock stands still while a goroutine waits for a mutex.
type conn struct {
	addr *net.TCPAddr
	peer *conn

	mu          *sync.Mutex  // shared with peer; guards the rest
	unread      bytes.Buffer // what peer has written
	read, write gate
	writing     bool // a Write is under way, and others wait for it
	writeClosed bool
	closed      bool
	reset       bool // peer has closed, and some of what was written is lost
}

func connect(from, to *net.TCPAddr) (client, server *conn) {
	mu := new(sync.Mutex)
	client, server = &conn{addr: from, mu: mu}, &conn{addr: to, mu: mu}
	client.peer, server.peer = server, client
	client.read.L, client.write.L, server.read.L, server.write.L = mu, mu, mu, mu
	return client, server
}

func (c *conn) Read(p []byte) (int, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for ; ; c.read.await() {
		switch {
		case c.closed:
			return 0, c.fail("read", net.ErrClosed)
		case len(p) == 0:
			return 0, nil
		case c.read.expired():
			return 0, c.fail("read", os.ErrDeadlineExceeded)
		case c.unread.Len() > 0:
			c.peer.write.Broadcast()
			return c.unread.Read(p)
		case c.peer.writeClosed:
			return 0, io.EOF
		case c.reset:
			return 0, c.fail("read", os.NewSyscallError("read", syscall.ECONNRESET))
		}
	}
}

func (c *conn) Write(p []byte) (n int, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for c.writing && c.writeError() == nil {
		c.write.await()
	}
	if err := c.writeError(); err != nil {
		return 0, err
	}
	if c.peer.closed { // as on a socket, the first write succeeds and draws a reset
		c.reset = true
		if len(p) <= socketBuffer {
			return len(p), nil
		}
		return socketBuffer, c.writeError()
	}
	c.writing = true
	for err == nil {
		piece := p[n:min(len(p), n+socketBuffer-c.peer.unread.Len())]
		c.peer.unread.Write(piece)
		c.peer.read.Broadcast()
		if n += len(piece); n == len(p) {
			break
		}
		c.write.await()
		if err = c.writeError(); err == nil && c.peer.closed {
			c.reset = true
			err = c.writeError()
		}
	}
	c.writing = false
	c.write.Broadcast()
	return n, err
}

func (c *conn) writeError() error {
	switch {
	case c.closed:
		return c.fail("write", net.ErrClosed)
	case c.write.expired():
		return c.fail("write", os.ErrDeadlineExceeded)
	case c.writeClosed, c.reset && c.peer.writeClosed:
		return c.fail("write", os.NewSyscallError("write", syscall.EPIPE))
	case c.reset:
		return c.fail("write", os.NewSyscallError("write", syscall.ECONNRESET))
	}
	return nil
}

// Close lets the peer read what was written. The peer then gets io.EOF, or a reset
// if c had bytes left to read.
func (c *conn) Close() error {
	return c.change("close", func() {
		if c.unread.Len() > 0 {
			c.peer.reset = true
		} else {
			c.writeClosed = true
		}
		c.closed, c.unread = true, bytes.Buffer{}
		c.read.stop()
		c.write.stop()
		c.peer.read.Broadcast()
		c.peer.write.Broadcast()
	})
}

// CloseWrite ends the stream to the peer, and leaves the one from it open.
func (c *conn) CloseWrite() error {
	return c.change("close", func() {
		c.writeClosed = true
		c.write.Broadcast()
		c.peer.read.Broadcast()
	})
}

func (c *conn) SetDeadline(t time.Time) error {
	return c.change("set", func() { c.read.setDeadline(t); c.write.setDeadline(t) })
}

func (c *conn) SetReadDeadline(t time.Time) error {
	return c.change("set", func() { c.read.setDeadline(t) })
}

func (c *conn) SetWriteDeadline(t time.Time) error {
	return c.change("set", func() { c.write.setDeadline(t) })
}

func (c *conn) LocalAddr() net.Addr  { return c.addr }
func (c *conn) RemoteAddr() net.Addr { return c.peer.addr }

// change runs f under the mutex, unless c is closed.
func (c *conn) change(op string, f func()) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return c.fail(op, net.ErrClosed)
	}
	f()
	return nil
}

func (c *conn) fail(op string, cause error) error {
	return &net.OpError{Op: op, Net: "tcp", Source: c.addr, Addr: c.peer.addr, Err: cause}
}

// A gate is where reads, or writes, wait. Its methods need its lock. Clients set a
// deadline for every command, so the timer is touched only by one who has to wait.
type gate struct {
	sync.Cond
	deadline time.Time // zero for none
	timer    *time.Timer
}

func (g *gate) setDeadline(t time.Time) {
	g.deadline = t
	g.Broadcast()
}

func (g *gate) expired() bool { return !g.deadline.IsZero() && time.Until(g.deadline) <= 0 }

// await returns after a broadcast or at the deadline, and sometimes earlier.
func (g *gate) await() {
	switch {
	case g.deadline.IsZero():
	case g.timer == nil:
		g.timer = time.AfterFunc(time.Until(g.deadline), g.wake)
	default:
		g.timer.Reset(time.Until(g.deadline))
	}
	g.Wait()
}

func (g *gate) wake() {
	g.L.Lock()
	defer g.L.Unlock()
	g.Broadcast()
}

func (g *gate) stop() {
	if g.timer != nil {
		g.timer.Stop()
	}
	g.Broadcast()
}
