package cache

import (
	"bytes"
	"context"
	"errors"
	"net"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"

	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

// A balancer is one address that leads to the server it was last pointed at.
// Connections stay where they were made.
type balancer struct{ target atomic.Value }

func (b *balancer) in(dial func(ctx context.Context, network, addr string) (net.Conn, error)) func(*redis.ClusterOptions) {
	return rig.Via(func(ctx context.Context, network, _ string) (net.Conn, error) {
		return dial(ctx, network, b.target.Load().(string))
	})
}

// A standalone is a connection to a cluster of one node that makes it pass for a single
// server, and for a replica once demoted is set.
type standalone struct {
	net.Conn
	demoted *atomic.Bool
}

func (c standalone) Write(p []byte) (int, error) {
	return c.Conn.Write(bytes.ReplaceAll(p, []byte("cluster"), []byte("unknown")))
}

func (c standalone) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	if c.demoted.Load() { // a simple string is shorter than the bulk string that it replaces
		n = copy(p, bytes.ReplaceAll(p[:n], []byte("$6\r\nmaster"), []byte("+replica")))
	}
	return n, err
}

func TestLocalLeavesADemotedPrimaryBehindABalancerWithinASecond(t *testing.T) {
	for name, lag := range map[string]time.Duration{"the balancer follows at once": 0, "the balancer follows late": 5 * time.Second} {
		t.Run(name, func(t *testing.T) {
			rig.Bubble(t, func(t *testing.T) {
				old, promoted := newWorld(t, rig.Open, rig.Fake(t, 1)), newWorld(t, rig.Open, rig.Fake(t, 1))
				var b balancer
				var demoted atomic.Bool
				b.target.Store(old.addrOf("k"))
				c := old.cacheOn(old.client(b.in(func(ctx context.Context, network, addr string) (net.Conn, error) {
					conn, err := old.cluster.Dial(ctx, network, addr)
					if addr == old.addrOf("k") {
						return standalone{conn, &demoted}, err
					}
					return standalone{conn, new(atomic.Bool)}, err
				})), withLocal, loading(nil))
				old.store("k", "old")
				old.keep(c, "k")

				demoted.Store(true)
				promoted.store("k", "new")
				if time.Sleep(lag); lag > 0 {
					hits := c.Stats().LocalHits
					old.get(c, "k")
					old.get(c, "k")
					assert.Equal(t, hits, c.Stats().LocalHits)
				}
				b.target.Store(promoted.addrOf("k"))
				old.sees(c, "k", "new")
				assert.Equal(t, "new", old.keep(c, "k")["k"])
				assert.ErrorContains(t, errors.Join(old.absorbedErrors()...), "replica")
			})
		})
	}
}
