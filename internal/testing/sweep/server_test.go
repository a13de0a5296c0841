package sweep

import (
	"bufio"
	"bytes"
	"fmt"
	"io"
	"net"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/clustertest"
)

const slots = 16384

// keysOn has largeKeys keys for each node, no two of them in one slot. So every
// client needs a command for each key.
var keysOn = func() (keys [nodes][]string) {
	taken := map[int]bool{}
	for i := 0; len(taken) < nodes*largeKeys; i++ {
		key := fmt.Sprintf("key:%05d", i)
		slot := redisbatch.Slot(key)
		if node := slot * nodes / slots; !taken[slot] && len(keys[node]) < largeKeys {
			taken[slot], keys[node] = true, append(keys[node], key)
		}
	}
	return keys
}()

// These keys of node 0 have a huge value, and one that takes the node long to find.
var hugeKey, costlyKey = "{" + keysOn[0][0] + "}huge", "{" + keysOn[0][0] + "}slow"

// A cluster answers just enough for GET and SET, at a small fraction of the cost
// of clustertest. It stores nothing: the value of a key is the key, padded.
type cluster struct {
	network clustertest.Network
	addrs   []string
	padding []byte // as long as a value
	huge    []byte // as long as that of hugeKey
	toil    func() // finds costlyKey

	topologyRequests atomic.Int64
}

func startCluster(t *testing.T, valueSize int) *cluster {
	c := &cluster{padding: make([]byte, valueSize)}
	for node := range nodes {
		listener, err := c.network.Listen("")
		require.NoError(t, err)
		t.Cleanup(func() { _ = listener.Close() })
		c.addrs = append(c.addrs, listener.Addr().String())
		go func() {
			for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
				go c.serve(conn, node)
			}
		}()
	}
	return c
}

func (c *cluster) serve(conn net.Conn, node int) {
	defer conn.Close()
	var (
		args [2][]byte
		out  []byte
	)
	// As Redis does, it sends what it has before it waits for more.
	in := bufio.NewReader(readerFunc(func(p []byte) (int, error) {
		if len(out) > 0 {
			if _, err := conn.Write(out); err != nil {
				return 0, err
			}
			out = out[:0]
		}
		return conn.Read(p)
	}))
	for readCommand(in, &args) == nil {
		out = c.answer(out, node, args[0], args[1])
	}
}

type readerFunc func([]byte) (int, error)

func (f readerFunc) Read(p []byte) (int, error) { return f(p) }

func (c *cluster) answer(out []byte, self int, name, first []byte) []byte {
	is := func(word []byte, want string) bool { return strings.EqualFold(string(word), want) }
	switch {
	case is(name, "get"):
		padding := c.padding
		switch string(first) {
		case hugeKey:
			padding = c.huge
		case costlyKey:
			c.toil()
		}
		out = append(strconv.AppendInt(append(out, '$'), int64(len(padding)), 10), "\r\n"...)
		return append(append(append(out, first...), padding[len(first):]...), "\r\n"...)
	case is(name, "set"), is(name, "client"):
		return append(out, "+OK\r\n"...)
	case is(name, "ping"):
		return append(out, "+PONG\r\n"...)
	case is(name, "hello"):
		return append(out, "%5\r\n+server\r\n+redis\r\n+version\r\n+7.2.0\r\n+proto\r\n:3\r\n+mode\r\n+cluster\r\n+role\r\n+master\r\n"...)
	case is(name, "cluster") && is(first, "myid"):
		return fmt.Appendf(out, "$40\r\n%040d\r\n", self+1)
	case is(name, "cluster") && is(first, "slots"):
		c.topologyRequests.Add(1)
		out = fmt.Appendf(out, "*%d\r\n", nodes)
		for node, addr := range c.addrs {
			host, port, _ := strings.Cut(addr, ":")
			start, end := (node*slots+nodes-1)/nodes, ((node+1)*slots+nodes-1)/nodes-1
			out = fmt.Appendf(out, "*3\r\n:%d\r\n:%d\r\n*3\r\n$%d\r\n%s\r\n:%s\r\n$40\r\n%040d\r\n", start, end, len(host), host, port, node+1)
		}
		return out
	}
	return append(out, "-ERR unknown command\r\n"...)
}

// readCommand reads one command, and keeps its first two words.
func readCommand(in *bufio.Reader, args *[2][]byte) error {
	_, words, err := readHeader(in)
	args[1] = args[1][:0]
	for i := 0; i < words && err == nil; i++ {
		var size int
		if _, size, err = readHeader(in); err != nil {
			break
		}
		if i < len(args) {
			args[i] = slices.Grow(args[i][:0], size)[:size]
			if _, err = io.ReadFull(in, args[i]); err != nil {
				break
			}
			size = 0
		}
		_, err = in.Discard(size + len("\r\n"))
	}
	return err
}

// readHeader reads a line of RESP, and returns its type and its number, if it has one.
func readHeader(in *bufio.Reader) (kind byte, number int, err error) {
	line, err := in.ReadSlice('\n')
	if err != nil {
		return 0, 0, err
	}
	if strings.IndexByte("*%$", line[0]) >= 0 {
		number, err = strconv.Atoi(string(bytes.TrimSpace(line[1:])))
	}
	return line[0], number, err
}
