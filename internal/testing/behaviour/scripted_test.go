package behaviour

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/alicebob/miniredis/v2"
	"github.com/alicebob/miniredis/v2/proto"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

// hangUp at the end of a scripted reply closes the connection after the rest.
const hangUp = "<hang up>"

// A scripted server says what no healthy server would. It poses as a standalone
// server that speaks only RESP2.
type scripted struct {
	addr      string
	pipelines atomic.Int32                  // bursts of commands, not counting handshakes and probes
	thawed    atomic.Pointer[chan struct{}] // nothing is answered until it is closed
}

// startScripted starts a server whose raw reply to each command, other than
// handshakes and probes, comes from answer. args[0] is in lower case.
func startScripted(t *testing.T, answer func(args []string) string) *scripted {
	t.Helper()
	s := new(scripted)
	s.addr = listen(t, func(conn net.Conn) {
		for r := bufio.NewReader(conn); ; {
			args, err := readCommand(r)
			if err != nil {
				return
			}
			s.awaitThaw()
			reply, routine := routineReplies[args[0]]
			if args[0] == "ping" && len(args) == 2 {
				reply = proto.String(args[1])
			}
			if !routine {
				if r.Buffered() == 0 {
					s.pipelines.Add(1)
				}
				reply = answer(args)
			}
			reply, last := strings.CutSuffix(reply, hangUp)
			if _, err := io.WriteString(conn, reply); err != nil || last {
				return
			}
		}
	})
	return s
}

// freeze stops every reply, also to handshakes and probes, until resume is called.
func (s *scripted) freeze() (resume func()) {
	thawed := make(chan struct{})
	s.thawed.Store(&thawed)
	return func() { close(thawed) }
}

func (s *scripted) awaitThaw() {
	if thawed := s.thawed.Load(); thawed != nil {
		<-*thawed
	}
}

var routineReplies = map[string]string{
	"hello":    "-ERR unknown command 'hello'\r\n",
	"command":  "-ERR unknown command 'command'\r\n",
	"cluster":  "-ERR This instance has cluster support disabled\r\n",
	"client":   "+OK\r\n",
	"readonly": "+OK\r\n",
	"asking":   "+OK\r\n",
	"ping":     "+PONG\r\n",
}

func always(reply string) func([]string) string { return func([]string) string { return reply } }

// misses answers a GET or an MGET of keys that do not exist.
func misses(args []string) string {
	if args[0] == "get" {
		return "$-1\r\n"
	}
	return fmt.Sprintf("*%d\r\n%s", len(args)-1, strings.Repeat("$-1\r\n", len(args)-1))
}

func readCommand(r *bufio.Reader) ([]string, error) {
	raw, err := proto.Read(r)
	if err != nil {
		return nil, err
	}
	args, err := proto.ReadStrings(raw)
	if err != nil {
		return nil, err
	}
	args[0] = strings.ToLower(args[0])
	return args, nil
}

// listen serves each connection to a new address from [rig.Listen] until t ends.
func listen(t *testing.T, serve func(net.Conn)) (addr string) {
	t.Helper()
	listener, err := rig.Listen()
	require.NoError(t, err)
	var running sync.WaitGroup
	running.Go(func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			running.Go(func() {
				defer conn.Close()
				defer context.AfterFunc(t.Context(), func() { _ = conn.Close() })()
				serve(conn)
			})
		}
	})
	t.Cleanup(func() {
		_ = listener.Close()
		running.Wait()
	})
	return listener.Addr().String()
}

// dialOnly is a Dialer that leads the given addresses to the test's own servers,
// and refuses every other.
func dialOnly(servers map[string]string) func(ctx context.Context, network, addr string) (net.Conn, error) {
	return func(ctx context.Context, network, addr string) (net.Conn, error) {
		server, ok := servers[addr]
		if !ok {
			return nil, &net.OpError{Op: "dial", Net: network, Err: fmt.Errorf("%s: %w", addr, syscall.ECONNREFUSED)}
		}
		return rig.Dial(ctx, network, server)
	}
}

// A plainServer is a miniredis that also works in virtual time.
type plainServer struct {
	*miniredis.Miniredis
	addr string
}

func startMiniredis(t *testing.T) plainServer {
	t.Helper()
	server := miniredis.NewMiniRedis()
	conn, err := server.Dial() // starts it without a listener
	require.NoError(t, err)
	require.NoError(t, conn.Close())
	t.Cleanup(server.Close)
	return plainServer{server, listen(t, func(conn net.Conn) {
		server.Server().ServeConn(conn)
		<-t.Context().Done()
	})}
}
