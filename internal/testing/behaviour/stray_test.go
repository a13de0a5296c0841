package behaviour

import (
	"bufio"
	"crypto/tls"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/alicebob/miniredis/v2/proto"
	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/internal/testing/faultnet"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

// A sloppyProxy answers each GET with valueOf its key, and can send bytes that nobody asked for.
type sloppyProxy struct {
	surplus atomic.Pointer[string] // follows the next value, in the same packet but not the same TLS record

	mu    sync.Mutex
	conns []net.Conn
}

// startSloppyProxy returns a Client on real sockets, since a Client looks only into those.
func startSloppyProxy(t *testing.T, way rig.Way, secure bool) (*sloppyProxy, *fixture) {
	certified := httptest.NewTLSServer(nil)
	certified.Close()
	p := new(sloppyProxy)
	addr := listen(t, func(conn net.Conn) {
		var (
			corked atomic.Bool // the next write waits for the one after it
			held   []byte
		)
		conn = faultnet.Tap{Write: func(base net.Conn, p []byte) (int, error) {
			if held = append(held, p...); corked.Swap(false) {
				return len(p), nil
			}
			packet := held
			held = nil
			_, err := base.Write(packet)
			return len(p), err
		}}.On(conn)
		if secure {
			conn = tls.Server(conn, certified.TLS)
		}
		p.mu.Lock()
		p.conns = append(p.conns, conn)
		p.mu.Unlock()
		for r := bufio.NewReader(conn); ; {
			args, err := readCommand(r)
			if err != nil {
				return
			}
			replies := []string{routineReplies[args[0]]}
			if args[0] == "get" {
				replies[0] = proto.String(string(valueOf(args[1])))
				if surplus := p.surplus.Swap(nil); surplus != nil {
					replies = append(replies, *surplus)
				}
			} else if replies[0] == "" {
				replies[0] = "-ERR unknown command\r\n"
			}
			p.mu.Lock()
			corked.Store(len(replies) > 1)
			for _, reply := range replies {
				_, _ = io.WriteString(conn, reply)
			}
			p.mu.Unlock()
		}
	})
	dial := rig.Dial
	if secure {
		dialer := tls.Dialer{Config: certified.Client().Transport.(*http.Transport).TLSClientConfig}
		dial = dialer.DialContext
	}
	return p, newSingleFixture(t, way, addr, nil, func(o *redis.ClusterOptions) { o.Dialer = dial })
}

// leave sends bytes on every connection, and returns how many connections there have been.
func (p *sloppyProxy) leave(bytes string) int {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, conn := range p.conns {
		_, _ = io.WriteString(conn, bytes) // The Client has closed some.
	}
	time.Sleep(10 * time.Millisecond)
	return len(p.conns)
}

func requireOwnValues(f *fixture) {
	for _, key := range keysOf("key:", 5) {
		f.requireHits(key)
	}
}

func eachTransport(t *testing.T, test func(t *testing.T, way rig.Way, secure bool)) {
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		t.Run("plain", func(t *testing.T) { test(t, way, false) })
		if way == rig.Open { // go-redis does not look into an idle TLS connection.
			t.Run("TLS", func(t *testing.T) { test(t, way, true) })
		}
	})
}

var strays = []string{"$5\r\nstray\r\n", "_\r\n", "-ERR upstream timed out\r\n", "$5\r\nst", "$"}

func TestAStrayReplyOnAnIdleConnectionIsNoCallsAnswer(t *testing.T) {
	eachTransport(t, func(t *testing.T, way rig.Way, secure bool) {
		proxy, f := startSloppyProxy(t, way, secure)
		requireOwnValues(f)
		for _, stray := range strays {
			proxy.leave(stray)
			requireOwnValues(f)
		}
	})
}

func TestBytesAfterTheLastReplyAreNoCallsAnswer(t *testing.T) {
	eachTransport(t, func(t *testing.T, way rig.Way, secure bool) {
		proxy, f := startSloppyProxy(t, way, secure)
		for _, stray := range strays {
			requireOwnValues(f)
			proxy.surplus.Store(&stray)
			requireOwnValues(f)
		}
	})
}

func TestAPushOnAnIdleConnectionCostsNoConnection(t *testing.T) {
	for _, secure := range []bool{false, true} {
		proxy, f := startSloppyProxy(t, rig.Open, secure)
		requireOwnValues(f)
		for range 20 {
			proxy.leave(">2\r\n$10\r\ninvalidate\r\n_\r\n")
			results, err := f.Do(t.Context(), []redisbatch.Op{redisbatch.Get("a")})
			require.NoError(t, err)
			requireValues(t, []string{"a"}, results)
		}
		assert.Less(t, proxy.leave(""), 10) // A slow machine can make a few.
	}
}
