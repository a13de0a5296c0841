package clustertest_test

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch/internal/testing/keyslot"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

func TestMain(m *testing.M) { rig.Main(m) }

// Keys tagged {b} start on node 0 of three, and those tagged {a} on node 2.
const (
	slotB  = 3300
	source = 0
	target = 1

	crossSlot = "-CROSSSLOT Keys in request don't hash to the same slot"
	tryAgain  = "-TRYAGAIN Multiple keys request during rehashing of slot"
	execAbort = "-EXECABORT Transaction discarded because of previous errors."
)

func redirect(c rig.Cluster, kind, key string, node int) string {
	return fmt.Sprintf("-%s %d %s", kind, keyslot.Of(key), c.Addrs()[node])
}

// A wire is a bare connection to one node, which follows no redirect.
type wire struct {
	t    *testing.T
	conn net.Conn
	r    *bufio.Reader
}

func dial(t *testing.T, c rig.Cluster, node int) *wire {
	t.Helper()
	conn, err := c.Dial(t.Context(), "tcp", c.Addrs()[node])
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	require.NoError(t, conn.SetDeadline(time.Now().Add(30*time.Second)))
	w := &wire{t: t, conn: conn, r: bufio.NewReader(conn)}
	w.do("HELLO " + strconv.Itoa(rig.Protocol()))
	return w
}

// send writes commands, whose arguments are separated by spaces, in one piece.
func (w *wire) send(commands ...string) {
	w.t.Helper()
	var request []byte
	for _, command := range commands {
		args := strings.Split(command, " ")
		request = fmt.Appendf(request, "*%d\r\n", len(args))
		for _, arg := range args {
			request = fmt.Appendf(request, "$%d\r\n%s\r\n", len(arg), arg)
		}
	}
	_, err := w.conn.Write(request)
	require.NoError(w.t, err)
}

// reply reads one reply, in a form that is the same for both protocols:
// +status, -error, :integer, a bare string, nil, or [a list].
func (w *wire) reply() string {
	w.t.Helper()
	line, err := w.r.ReadString('\n')
	require.NoError(w.t, err)
	line = strings.TrimSuffix(line, "\r\n")
	n, _ := strconv.Atoi(line[1:])
	switch line[0] {
	case '_':
		return "nil"
	case '$', '=':
		if n < 0 {
			return "nil"
		}
		text := make([]byte, n+2)
		_, err := io.ReadFull(w.r, text)
		require.NoError(w.t, err)
		return string(text[:n])
	case '%':
		n *= 2
	case '*', '~', '>':
	default:
		return line
	}
	if n < 0 {
		return "nil"
	}
	items := make([]string, n)
	for i := range items {
		items[i] = w.reply()
	}
	return fmt.Sprint(items)
}

func (w *wire) do(command string) string {
	w.t.Helper()
	w.send(command)
	return w.reply()
}

func (w *wire) expect(command, want string) {
	w.t.Helper()
	require.Equal(w.t, want, w.do(command), command)
}

// expectSilence checks that nothing arrives for a while.
func (w *wire) expectSilence() {
	w.t.Helper()
	require.NoError(w.t, w.conn.SetReadDeadline(time.Now().Add(50*time.Millisecond)))
	_, err := w.r.Peek(1)
	require.ErrorContains(w.t, err, "timeout")
	require.NoError(w.t, w.conn.SetReadDeadline(time.Now().Add(30*time.Second)))
}
