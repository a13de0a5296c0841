package direct

import (
	"context"
	"io"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"

	"github.com/redisbatch/redisbatch/internal/lane"
	"github.com/redisbatch/redisbatch/internal/resp"
	"github.com/redisbatch/redisbatch/internal/testing/bubble"
	"github.com/redisbatch/redisbatch/internal/testing/faultnet"
)

func TestTimeoutsMeanWhatTheyDoToGoRedis(t *testing.T) {
	for given, want := range map[time.Duration]time.Duration{0: 5 * time.Second, -1: 0, -2: -2, time.Second: time.Second} {
		opts := &redis.ClusterOptions{ReadTimeout: given}
		original := newDialer(opts)
		cluster := redis.NewClusterClient(opts)
		for _, d := range []*Dialer{original, newDialer(cluster.Options())} {
			assert.Equal(t, [2]time.Duration{want, want}, [2]time.Duration{d.readTimeout, d.writeTimeout})
		}
		assert.NoError(t, cluster.Close())
	}
}

func TestOptionsWithTheirOwnNewClientAndShardPickerGetTheDefaultTimeouts(t *testing.T) {
	cluster := redis.NewClusterClient(&redis.ClusterOptions{})
	defer cluster.Close()
	d := newDialer(&redis.ClusterOptions{NewClient: redis.NewClient, ShardPicker: cluster.Options().ShardPicker})
	assert.Equal(t, [2]time.Duration{defaultTimeout, defaultTimeout}, [2]time.Duration{d.readTimeout, d.writeTimeout})
}

var setCommand = resp.AppendCommand(nil, "set", "key", "value")

// sendThree sends three writes on a new connection to server, in virtual time.
func sendThree(t *testing.T, server func(net.Conn)) (c *lane.Chunk, took time.Duration) {
	return send(t, 3, func(near net.Conn) net.Conn { return near }, server)
}

// send is sendThree for any number of writes, on a connection that wrap may change.
func send(t *testing.T, writes int, wrap func(net.Conn) net.Conn, server func(net.Conn)) (c *lane.Chunk, took time.Duration) {
	bubble.Test(t, func(*testing.T) {
		near, far := net.Pipe()
		dialer := newDialer(&redis.ClusterOptions{})
		dial := func(context.Context, *lane.Progress) (lane.Conn, error) {
			return newConn(Session{Socket: wrap(near)}, "node:1", dialer), nil
		}
		go func() {
			server(far)
			_ = far.Close()
		}()
		cfg := &lane.Config{ReadTimeout: dialer.ReadTimeout(), WriteTimeout: dialer.WriteTimeout(), MaxConns: 1}
		node, start := lane.NewNode(lane.Transport{Dial: dial}, cfg, func() {}), time.Now()
		c = &lane.Chunk{Request: []byte(strings.Repeat(string(setCommand), writes)), Commands: writes, Writes: true}
		node.Exchange(context.Background(), c)
		took = time.Since(start)
		node.Close(io.EOF)
		time.Sleep(time.Minute)
	})
	return c, took
}

func take(conn net.Conn, n int) { _, _ = io.ReadFull(conn, make([]byte, n)) }

func TestOnlyCommandsThatWereWrittenWholeCountAsSent(t *testing.T) {
	for cut := range 3 * len(setCommand) {
		c, _ := sendThree(t, func(conn net.Conn) { take(conn, cut) })
		assert.Equal(t, lane.Broken, c.Outcome)
		assert.Equal(t, cut/len(setCommand), c.Sent, "cut at %d", cut)
	}
}

func TestTheReadTimeoutIsOnSilenceAndNotOnTheWholeReply(t *testing.T) {
	trickle := func(replies int) func(net.Conn) {
		return func(conn net.Conn) {
			take(conn, 3*len(setCommand))
			for range replies {
				time.Sleep(4 * time.Second)
				_, _ = conn.Write([]byte("+OK\r\n"))
			}
			take(conn, 1)
		}
	}
	c, took := sendThree(t, trickle(3))
	assert.Equal(t, lane.Answered, c.Outcome)
	assert.Equal(t, 12*time.Second, took)

	c, took = sendThree(t, trickle(1))
	assert.Equal(t, lane.Down, c.Outcome)
	assert.Equal(t, 1, c.Answered)
	assert.InDelta(t, 9500*time.Millisecond, took, float64(500*time.Millisecond))
}

func TestTheWriteTimeoutIsOnSilenceAndNotOnAWholePiece(t *testing.T) {
	c, took := sendThree(t, func(conn net.Conn) {
		for range 3 {
			time.Sleep(4 * time.Second)
			take(conn, len(setCommand))
		}
		_, _ = conn.Write([]byte("+OK\r\n+OK\r\n+OK\r\n"))
	})
	assert.Equal(t, lane.Answered, c.Outcome)
	assert.Equal(t, 12*time.Second, took)
}

func TestAFailedWriteKeepsTheRepliesThatAreOnTheirWay(t *testing.T) {
	const writes = 10_000 // more than one call of Write takes
	c, _ := send(t, writes, faultnet.BrokenPipe(1).On, func(conn net.Conn) {
		time.Sleep(time.Millisecond)
		_, _ = io.WriteString(conn, "+OK\r\n+OK\r\n")
	})
	assert.Equal(t, lane.Broken, c.Outcome)
	assert.Equal(t, 2, c.Answered)
	assert.Less(t, c.Sent, writes)
}
