package rig

import (
	"context"
	"crypto/tls"
	"net"
	"sync"
	"syscall"
	"time"

	"github.com/redis/go-redis/v9"
)

// Connections records what a Dialer has dialled. It does not wrap connections,
// so the client treats them as it would in production.
type Connections struct {
	mu    sync.Mutex
	conns []net.Conn
}

// WatchConnections makes o's Dialer record its connections. It leaves options
// that rely on go-redis's own TLS dialer alone, and then records nothing.
func WatchConnections(o *redis.ClusterOptions) *Connections {
	c, dial := new(Connections), o.Dialer
	if dial == nil {
		if o.TLSConfig != nil {
			return c
		}
		dial = Dial
	}
	o.Dialer = func(ctx context.Context, network, addr string) (net.Conn, error) {
		conn, err := dial(ctx, network, addr)
		if err == nil {
			c.mu.Lock()
			defer c.mu.Unlock()
			c.conns = append(c.conns, conn)
		}
		return conn, err
	}
	return c
}

// Dialled returns how many connections were ever made.
func (c *Connections) Dialled() int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return len(c.conns)
}

// Open returns how many connections the client has not closed.
func (c *Connections) Open() (n int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, conn := range c.conns {
		if isOpen(conn) {
			n++
		}
	}
	return n
}

// isOpen leaves a socket undisturbed. Any other connection loses its write deadline.
func isOpen(conn net.Conn) bool {
	if secure, ok := conn.(*tls.Conn); ok {
		conn = secure.NetConn()
	}
	socket, ok := conn.(syscall.Conn)
	if !ok {
		return conn.SetWriteDeadline(time.Time{}) == nil
	}
	raw, err := socket.SyscallConn()
	return err == nil && raw.Control(func(uintptr) {}) == nil
}
