package cache

import (
	"context"
	"net"
	"sync/atomic"

	"github.com/redis/go-redis/v9"
)

// tap puts a fault on those of a client's connections that write something for
// which picks is true. From then on, afterRead decides what their reads return.
func tap(picks func(written []byte) bool, afterRead func(conn net.Conn, n int, err error) (int, error)) func(*redis.ClusterOptions) {
	return func(o *redis.ClusterOptions) {
		dial := o.Dialer
		o.Dialer = func(ctx context.Context, network, addr string) (net.Conn, error) {
			conn, err := dial(ctx, network, addr)
			if err != nil {
				return nil, err
			}
			return &tappedConn{Conn: conn, picks: picks, afterRead: afterRead}, nil
		}
	}
}

type tappedConn struct {
	net.Conn
	picks     func(written []byte) bool
	afterRead func(conn net.Conn, n int, err error) (int, error)
	picked    atomic.Bool
}

func (c *tappedConn) Write(p []byte) (int, error) {
	if c.picks(p) {
		c.picked.Store(true)
	}
	return c.Conn.Write(p)
}

func (c *tappedConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	if c.picked.Load() {
		return c.afterRead(c.Conn, n, err)
	}
	return n, err
}
