package faultnet

import (
	"io"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
)

// drainLimit bounds how long a cut waits for a server that does not hang up.
const drainLimit = time.Second

// A conn is a connection that is subject to its link's faults.
type conn struct {
	net.Conn // tcp, without the ReadFrom and WriteTo that would bypass the faults
	tcp      *net.TCPConn
	link     *link

	isCut     atomic.Bool
	closeOnce sync.Once
	closed    chan struct{}

	mu           sync.Mutex
	replyDue     time.Time
	readDeadline time.Time
}

func (c *conn) Write(p []byte) (int, error) {
	if c.isCut.Load() {
		return 0, c.failure("write", syscall.EPIPE)
	}
	admitted := c.link.writes.admit(len(p))
	n, err := c.tcp.Write(p[:admitted])
	if admitted < len(p) {
		c.cut()
		return n, c.failure("write", syscall.EPIPE)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.replyDue = time.Now().Add(time.Duration(c.link.latency.Load()))
	return n, err
}

func (c *conn) Read(p []byte) (int, error) {
	if c.isCut.Load() {
		return 0, io.EOF
	}
	if err := c.awaitReplyDue(); err != nil {
		return 0, c.failure("read", err)
	}
	n, err := c.tcp.Read(p)
	admitted := c.link.reads.admit(n)
	if admitted < n {
		c.cut()
		if admitted == 0 {
			return 0, io.EOF
		}
	}
	return admitted, err
}

func (c *conn) awaitReplyDue() error {
	c.mu.Lock()
	until, deadline := c.replyDue, c.readDeadline
	c.mu.Unlock()
	if !until.After(time.Now()) {
		return nil
	}
	var err error
	if !deadline.IsZero() && deadline.Before(until) {
		until, err = deadline, os.ErrDeadlineExceeded
	}
	select {
	case <-time.After(time.Until(until)):
		return err
	case <-c.closed:
		return net.ErrClosed
	}
}

// cut ends the connection, and waits for the server to hang up too. Just
// closing a socket with unread replies would send a reset, which can destroy
// bytes that the server has not read yet. The wait also means that a healthy
// server has run all it was sent by the time the client sees the error.
func (c *conn) cut() {
	if c.isCut.Swap(true) {
		return
	}
	c.link.cuts.Add(1)
	_ = c.tcp.CloseWrite()
	_ = c.tcp.SetReadDeadline(time.Now().Add(drainLimit))
	_, _ = io.Copy(io.Discard, c.tcp)
}

func (c *conn) failure(op string, err error) error {
	return &net.OpError{Op: op, Net: "tcp", Source: c.LocalAddr(), Addr: c.RemoteAddr(), Err: err}
}

func (c *conn) Close() error {
	c.closeOnce.Do(func() { close(c.closed) })
	return c.tcp.Close()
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
	c.readDeadline = t
	return c.tcp.SetReadDeadline(t)
}

// SyscallConn lets go-redis check the health of an idle connection, as it does
// for a plain one.
func (c *conn) SyscallConn() (syscall.RawConn, error) { return c.tcp.SyscallConn() }
