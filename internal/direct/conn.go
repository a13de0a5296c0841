package direct

import (
	"crypto/tls"
	"errors"
	"net"
	"os"
	"sync"
	"syscall"
	"time"

	"github.com/redisbatch/redisbatch/internal/callback"
	"github.com/redisbatch/redisbatch/internal/topology"
)

const (
	// A write that times out breaks a TLS connection, so a caller writes to one
	// only what is sure to fit an empty socket buffer.
	maxPausedTLS = 8 << 10

	// goodbye is how long TLS may take to announce that a connection closes.
	goodbye = 10 * time.Millisecond

	// minLifetime lets a new connection carry something, however low the limits on its age.
	minLifetime = 10 * time.Millisecond
)

// A conn is a socket that has been taken over from go-redis. It implements [lane.Conn].
type conn struct {
	socket net.Conn
	plain  net.Conn        // beneath TLS; nil if there is no TLS
	raw    syscall.RawConn // nil unless there is a real socket at the bottom
	addr   string          // that was dialled
	peer   string
	dialer *Dialer

	generation        uint64
	madeAt, expiresAt time.Time

	closeOnce                   sync.Once
	readDeadline, writeDeadline time.Time // as last set on the socket
}

// WriteTimeout returns how long a node may take no bytes, or 0 for ever.
func (d *Dialer) WriteTimeout() time.Duration { return max(d.writeTimeout, 0) }

func newConn(s Session, addr string, dialer *Dialer) *conn {
	socket := s.Socket
	now := time.Now()
	c := &conn{
		socket: socket, addr: addr, dialer: dialer,
		generation: s.Generation, madeAt: now, expiresAt: dialer.expiry(now),
	}
	if addr := socket.RemoteAddr(); addr != nil {
		c.peer = addr.String()
	}
	if secure, ok := socket.(*tls.Conn); ok {
		socket = secure.NetConn()
		c.plain = socket
	}
	if system, ok := socket.(syscall.Conn); ok {
		c.raw, _ = system.SyscallConn() // Without it the connection is only slower.
	}
	return c
}

// Read leaves no whole record in the buffer of TLS if p has room, since Readable would not see it there.
func (c *conn) Read(p []byte, pause time.Time) (int, error) {
	n, err := c.read(p, pause)
	for more := n; c.plain != nil && c.CanPause(0) && more > 0 && n < len(p) && err == nil; n += more {
		more, err = c.read(p[n:], c.madeAt)
	}
	return n, err
}

func (c *conn) read(p []byte, pause time.Time) (int, error) {
	if !pause.Equal(c.readDeadline) {
		c.readDeadline = pause
		_ = c.socket.SetReadDeadline(pause) // If it fails, so does the read.
	}
	n, err := c.socket.Read(p)
	return n, unlessPaused(err, pause)
}

func (c *conn) Write(p []byte, pause time.Time) (int, error) {
	if timeout := c.dialer.WriteTimeout(); c.plain != nil {
		pause = time.Time{}
	} else if c.raw == nil && timeout > 0 {
		// It may hide TLS, so it gets a deadline only when it is about to be given up. What it
		// has taken by then shows progress.
		pause = time.Now().Add(timeout - timeout/16)
	}
	if !pause.Equal(c.writeDeadline) {
		c.writeDeadline = pause
		_ = c.socket.SetWriteDeadline(pause) // If it fails, so does the write.
	}
	n, err := c.socket.Write(p)
	return n, unlessPaused(err, pause)
}

// unlessPaused returns err, unless it only says that pause has come.
func unlessPaused(err error, pause time.Time) error {
	if err != nil && !pause.IsZero() && errors.Is(err, os.ErrDeadlineExceeded) && !time.Now().Before(pause) {
		return nil
	}
	return err
}

// CanPause is true only of real sockets, which are known to go on after a deadline.
func (c *conn) CanPause(bytes int) bool {
	return c.raw != nil && c.dialer.readTimeout >= 0 && c.dialer.writeTimeout >= 0 && (c.plain == nil || bytes <= maxPausedTLS)
}

// Close returns once the socket is closed, also if another goroutine is closing it.
func (c *conn) Close(reset bool) (err error) {
	c.closeOnce.Do(func() {
		bottom := c.socket
		if c.plain != nil {
			bottom = c.plain
			defer time.AfterFunc(goodbye, func() { _ = callback.Protect(bottom.Close) }).Stop()
		}
		if tcp, ok := bottom.(interface{ SetLinger(int) error }); ok && reset {
			_ = tcp.SetLinger(0) // If it fails, the socket is closed as usual.
		}
		err = c.socket.Close()
	})
	return err
}

func (c *conn) Peer() string { return c.peer }

func (c *conn) Expired(usedAt, now time.Time) bool {
	d := c.dialer
	old := (d.maxIdleTime > 0 && now.Sub(usedAt) > d.maxIdleTime) || (!c.expiresAt.IsZero() && now.After(c.expiresAt))
	return (old && now.Sub(c.madeAt) > minLifetime) || c.generation != d.Generation()
}

func (c *conn) Readable() bool { return c.raw != nil && readable(c.raw) }

func (c *conn) Misdirected(reply []byte) bool { return topology.Misdirected(string(reply), c.addr) }
