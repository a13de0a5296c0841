package faultnet_test

import (
	"io"
	"net"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch/clustertest"
	"github.com/redisbatch/redisbatch/internal/testing/faultnet"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

func timeRoundTrip(t *testing.T, conn net.Conn) time.Duration {
	t.Helper()
	start := time.Now()
	require.NoError(t, roundTrip(conn))
	return time.Since(start)
}

func TestAStalledServerAcceptsConnectionsAndAnswersAfterwards(t *testing.T) {
	onNode(t, func(t *testing.T, d *faultnet.Dialer, _ *clustertest.Cluster, addr string) {
		old := dial(t, d, addr)
		d.Stall(addr, time.Second)
		assert.Equal(t, time.Second, timeRoundTrip(t, old))
		assert.Zero(t, timeRoundTrip(t, old))

		d.Stall(addr, time.Second)
		assert.Equal(t, time.Second, timeRoundTrip(t, dial(t, d, addr)))

		d.Stall(addr, time.Hour)
		time.AfterFunc(time.Second, func() { d.Heal(addr) })
		assert.Equal(t, time.Second, timeRoundTrip(t, old))
	})
}

func TestAPauseOfWritesStopsOnlyTheConnectionsThatWrite(t *testing.T) {
	onNode(t, func(t *testing.T, d *faultnet.Dialer, cluster *clustertest.Cluster, addr string) {
		reader, writer := dial(t, d, addr), dial(t, d, addr)
		time.AfterFunc(time.Second, d.PauseWrites(addr))
		start := time.Now()
		_, err := io.WriteString(writer, ping+set)
		require.NoError(t, err)
		_, err = io.ReadFull(writer, make([]byte, len("+PONG\r\n")))
		require.NoError(t, err)
		assert.Zero(t, timeRoundTrip(t, reader))
		assert.Zero(t, cluster.CommandCount(0, "set"))

		_, err = io.ReadFull(writer, make([]byte, len("+OK\r\n")))
		require.NoError(t, err)
		assert.Equal(t, time.Second, time.Since(start))
	})
}

func TestAHandshakeHoldsUpOtherConnectionsOnce(t *testing.T) {
	onNode(t, func(t *testing.T, d *faultnet.Dialer, _ *clustertest.Cluster, addr string) {
		old := dial(t, d, addr)
		d.SetHandshakeCost(addr, brief)
		for range 3 {
			conn := dial(t, d, addr)
			_, err := io.WriteString(conn, ping)
			require.NoError(t, err)
			require.NoError(t, conn.Close()) // too late to spare the server
		}
		time.Sleep(brief)
		assert.Equal(t, 2*brief, timeRoundTrip(t, old))

		conn := dial(t, d, addr)
		assert.Equal(t, brief, timeRoundTrip(t, conn))
		assert.Zero(t, timeRoundTrip(t, conn))
	})
}

// requireRefused expects what Redis does with a connection beyond maxclients.
func requireRefused(t *testing.T, conn net.Conn) {
	t.Helper()
	_, err := io.WriteString(conn, ping)
	require.NoError(t, err)
	reply, _ := io.ReadAll(conn) // a real server's hang-up may be a reset
	assert.Regexp(t, `^-ERR max number of clients .*reached\r\n$`, string(reply))
	assert.Error(t, roundTrip(conn))
}

func TestAFullServerRefusesOnlyNewConnections(t *testing.T) {
	for _, latency := range []time.Duration{0, trip} {
		onNode(t, func(t *testing.T, d *faultnet.Dialer, _ *clustertest.Cluster, addr string) {
			if latency > 0 {
				d.SetLatency(addr, latency)
			}
			first, second := dial(t, d, addr), dial(t, d, addr)
			d.SetMaxClients(addr, 1)
			requireRefused(t, dial(t, d, addr))
			require.NoError(t, roundTrip(first))
			require.NoError(t, roundTrip(second))

			require.NoError(t, first.Close())
			requireRefused(t, dial(t, d, addr))
			require.NoError(t, second.Close())
			assert.NoError(t, roundTrip(dial(t, d, addr)))
		})
	}
}

func TestARealServerRefusesInTheSameWay(t *testing.T) {
	cluster := rig.SharedReal(t)
	admin := cluster.Admin(0).Conn()
	defer admin.Close()
	limit, err := admin.ConfigGet(t.Context(), "maxclients").Result()
	require.NoError(t, err)
	require.NoError(t, admin.ConfigSet(t.Context(), "maxclients", "1").Err())
	defer func() { assert.NoError(t, admin.ConfigSet(t.Context(), "maxclients", limit["maxclients"]).Err()) }()
	requireRefused(t, dial(t, new(faultnet.Dialer), cluster.Addrs()[0]))
}

func TestAnIdleConnectionCanBePeekedAtWhileItIsShaped(t *testing.T) {
	onBothWires(t, func(t *testing.T, w *wire) {
		w.SetLatency(w.addr, brief)
		client, _ := w.connect(t)
		time.Sleep(brief)
		system, ok := client.(syscall.Conn)
		require.True(t, ok)
		raw, err := system.SyscallConn()
		require.NoError(t, err)
		assert.NoError(t, raw.Read(func(uintptr) bool { return true }))
	})
}

const set = "*3\r\n$3\r\nSET\r\n$1\r\nk\r\n$1\r\nv\r\n"

// timeSets returns how long n SETs take, which it writes one by one.
func timeSets(t *testing.T, conn net.Conn, n int) time.Duration {
	start := time.Now()
	for range n {
		_, err := io.WriteString(conn, set)
		require.NoError(t, err)
	}
	_, err := io.ReadFull(conn, make([]byte, n*len("+OK\r\n")))
	require.NoError(t, err)
	return time.Since(start)
}

func TestPausedWritesTakeTheirTimeAfterThePause(t *testing.T) {
	onNode(t, func(t *testing.T, d *faultnet.Dialer, _ *clustertest.Cluster, addr string) {
		conn := dial(t, d, addr)
		d.SetServiceTime(addr, 10*time.Millisecond)
		time.AfterFunc(time.Second, d.PauseWrites(addr))
		assert.Equal(t, time.Second+100*time.Millisecond, timeSets(t, conn, 10))
	})
}

func TestBytesCrossTheLinkDuringAStallWhateverOtherConnectionsSend(t *testing.T) {
	onNode(t, func(t *testing.T, d *faultnet.Dialer, _ *clustertest.Cluster, addr string) {
		conn, other := dial(t, d, addr), dial(t, d, addr)
		d.SetBandwidth(addr, 20*len(set))
		d.Stall(addr, time.Second)
		time.AfterFunc(950*time.Millisecond, func() { _, _ = io.WriteString(other, ping) })
		assert.Less(t, timeSets(t, conn, 10), 1200*time.Millisecond)
	})
}
