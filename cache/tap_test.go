package cache

import (
	"net"
	"sync/atomic"

	"github.com/redis/go-redis/v9"

	"github.com/redisbatch/redisbatch/internal/testing/faultnet"
)

// tap puts a fault on those of a client's connections that write something for
// which picks is true. From then on, afterRead decides what their reads return.
func tap(picks func(written []byte) bool, afterRead func(conn net.Conn, n int, err error) (int, error)) func(*redis.ClusterOptions) {
	return func(o *redis.ClusterOptions) {
		o.Dialer = faultnet.Tapped(o.Dialer, func(string) faultnet.Tap {
			var picked atomic.Bool
			return faultnet.Tap{
				Write: func(conn net.Conn, p []byte) (int, error) {
					if picks(p) {
						picked.Store(true)
					}
					return conn.Write(p)
				},
				Read: func(conn net.Conn, p []byte) (int, error) {
					n, err := conn.Read(p)
					if picked.Load() {
						return afterRead(conn, n, err)
					}
					return n, err
				},
			}
		})
	}
}
