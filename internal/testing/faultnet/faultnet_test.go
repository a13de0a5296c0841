package faultnet_test

import (
	"io"
	"net"
	"testing"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch/clustertest"
	"github.com/redisbatch/redisbatch/internal/testing/faultnet"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

func TestMain(m *testing.M) { rig.Main(m) }

const (
	incr = "*2\r\n$4\r\nINCR\r\n$1\r\nb\r\n" // key b is on node 0
	ping = "*1\r\n$4\r\nPING\r\n"
	pong = "+PONG\r\n"
)

func dial(t *testing.T, d *faultnet.Dialer, addr string) net.Conn {
	t.Helper()
	conn, err := d.Dial(t.Context(), "tcp", addr)
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

func roundTrip(conn net.Conn) error {
	if _, err := io.WriteString(conn, ping); err != nil {
		return err
	}
	_, err := io.ReadFull(conn, make([]byte, len(pong)))
	return err
}

func TestTheBytesBeforeAWriteCutReachTheServer(t *testing.T) {
	rig.Each(t, func(t *testing.T, c rig.Cluster) {
		var d faultnet.Dialer
		addr := c.Addrs()[0]
		conn := dial(t, &d, addr)
		d.CutAfterWrite(addr, 3*len(incr)-1)
		require.NoError(t, roundTrip(dial(t, &d, c.Addrs()[1])), "another address is not affected")

		_, err := io.WriteString(conn, incr)
		require.NoError(t, err)
		n, err := io.WriteString(conn, incr+incr+incr)
		require.Error(t, err)
		assert.Equal(t, 2*len(incr)-1, n)
		assert.Equal(t, 2, c.CommandCount(0, "incr"))

		assert.Error(t, roundTrip(conn))
		assert.NoError(t, roundTrip(dial(t, &d, addr)), "the cut fires once")
		assert.Equal(t, 1, d.Cuts(addr))
	})
}

func TestAReadCutDeliversExactlyTheBytesBeforeIt(t *testing.T) {
	var d faultnet.Dialer
	addr := clustertest.Run(t, 1).Addrs()[0]
	conn := dial(t, &d, addr)
	d.CutAfterRead(addr, len(pong)+2)
	_, err := io.WriteString(conn, ping+ping+ping)
	require.NoError(t, err)
	got, err := io.ReadAll(conn)
	require.NoError(t, err)
	assert.Equal(t, pong+"+P", string(got))
}

func TestGoRedisLosesTheReplyOfACommandThatRan(t *testing.T) {
	rig.Each(t, func(t *testing.T, c rig.Cluster) {
		var d faultnet.Dialer
		rdb := rig.Client(t, c.Addrs(), func(o *redis.ClusterOptions) { o.Dialer = d.Dial })
		node, err := rdb.MasterForKey(t.Context(), "b")
		require.NoError(t, err)
		require.NoError(t, node.Ping(t.Context()).Err())

		d.CutAfterRead(c.Addrs()[0], 0)
		assert.ErrorIs(t, node.Incr(t.Context(), "b").Err(), io.EOF)
		assert.Equal(t, "1", node.Get(t.Context(), "b").Val())
	})
}

func TestRandomCutsRepeatForOneSeed(t *testing.T) {
	addr := clustertest.Run(t, 1).Addrs()[0]
	failures := func(seed uint64) (trips []int) {
		var d faultnet.Dialer
		d.CutRandomly(addr, seed, 200)
		conn := dial(t, &d, addr)
		for trip := range 200 {
			if roundTrip(conn) != nil {
				trips, conn = append(trips, trip), dial(t, &d, addr)
			}
		}
		assert.Len(t, trips, d.Cuts(addr))
		return trips
	}
	first := failures(1)
	assert.InDelta(t, 200*len(ping+pong)/200, len(first), 12)
	assert.Equal(t, first, failures(1))
	assert.NotEqual(t, first, failures(2))
}

func TestDialRefusesAnythingButALoopbackIPAddress(t *testing.T) {
	var d faultnet.Dialer
	_, port, err := net.SplitHostPort(clustertest.Run(t, 1).Addrs()[0])
	require.NoError(t, err)
	// Both would lead to the test's own server if they were dialled.
	for _, host := range []string{"0.0.0.0", "localhost"} {
		_, err := d.Dial(t.Context(), "tcp", net.JoinHostPort(host, port))
		assert.ErrorContains(t, err, "not a loopback IP address")
	}
}
