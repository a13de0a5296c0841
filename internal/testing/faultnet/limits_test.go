package faultnet_test

import (
	"context"
	"io"
	"net"
	"os"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch/clustertest"
	"github.com/redisbatch/redisbatch/internal/testing/bubble"
	"github.com/redisbatch/redisbatch/internal/testing/faultnet"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

const brief = 20 * time.Millisecond

// A wire is a listener, so that a test holds both ends of its connections.
type wire struct {
	faultnet.Dialer
	addr     string
	listener net.Listener
}

// onWire runs test in virtual time.
func onWire(t *testing.T, test func(t *testing.T, w *wire)) {
	bubble.Test(t, func(t *testing.T) {
		network := new(clustertest.Network)
		listener, err := network.Listen("")
		require.NoError(t, err)
		test(t, &wire{Dialer: faultnet.Dialer{Base: network.Dial}, addr: listener.Addr().String(), listener: listener})
	})
}

// onBothWires runs test in virtual time and on real sockets.
func onBothWires(t *testing.T, test func(t *testing.T, w *wire)) {
	t.Run("memory", func(t *testing.T) { onWire(t, test) })
	t.Run("sockets", func(t *testing.T) {
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		require.NoError(t, err)
		defer listener.Close()
		test(t, &wire{addr: listener.Addr().String(), listener: listener})
	})
}

// onNode runs test in virtual time, with a server behind d.
func onNode(t *testing.T, test func(t *testing.T, d *faultnet.Dialer, cluster *clustertest.Cluster, addr string)) {
	rig.Bubble(t, func(t *testing.T) {
		cluster := new(clustertest.Network).Run(t, 1)
		test(t, &faultnet.Dialer{Base: cluster.Dial}, cluster, cluster.Addrs()[0])
	})
}

func (w *wire) connect(t *testing.T) (client, server net.Conn) {
	t.Helper()
	client = dial(t, &w.Dialer, w.addr)
	server, err := w.listener.Accept()
	require.NoError(t, err)
	t.Cleanup(func() { _ = server.Close() })
	return client, server
}

// pattern returns n bytes in which a lost or repeated stretch would show.
func pattern(n int) []byte {
	data := make([]byte, n)
	for i := range data {
		data[i] = byte(i % 251)
	}
	return data
}

func TestConnectionsShareTheBandwidthInEachDirection(t *testing.T) {
	const rate, large, small = 1 << 20, 512 << 10, 16 << 10
	for _, direction := range []string{"up", "down"} {
		onWire(t, func(t *testing.T, w *wire) {
			w.SetBandwidth(w.addr, rate)
			var transfers sync.WaitGroup
			finished := make(chan int, 3)
			start := time.Now()
			for _, size := range []int{large, large, small} {
				from, to := w.connect(t)
				if direction == "down" {
					from, to = to, from
				}
				transfers.Go(func() { _, _ = from.Write(pattern(size)) })
				transfers.Go(func() {
					got := make([]byte, size)
					_, err := io.ReadFull(to, got)
					assert.NoError(t, err)
					assert.Equal(t, pattern(size), got)
					finished <- size
				})
			}
			transfers.Wait()
			assert.Equal(t, small, <-finished, "the last to start does not wait for the others")
			assert.InEpsilon(t, (2*large+small)*time.Second/rate, time.Since(start), 0.001, direction)
		})
	}
}

func TestABacklogArrivesAfterClose(t *testing.T) {
	onBothWires(t, func(t *testing.T, w *wire) {
		client, server := w.connect(t)
		w.SetBandwidth(w.addr, 10_000)
		data := pattern(200_000)
		require.NoError(t, client.SetWriteDeadline(time.Now().Add(15*time.Second)))
		_, err := client.Write(data)
		require.NoError(t, err, "the write does not wait for the link, which needs 20 s")

		readErr := make(chan error)
		go func() {
			_, err := client.Read(make([]byte, 1))
			readErr <- err
		}()
		require.NoError(t, client.Close())
		assert.ErrorIs(t, <-readErr, net.ErrClosed)
		assert.Zero(t, w.OpenConns(w.addr))

		_, err = io.WriteString(server, "a reply that nobody reads")
		require.NoError(t, err)
		w.Heal(w.addr)
		got, err := io.ReadAll(server)
		require.NoError(t, err)
		assert.Equal(t, data, got)
	})
}

func TestATransferResumesAfterItsDeadlines(t *testing.T) {
	onBothWires(t, func(t *testing.T, w *wire) {
		data := pattern(1 << 20)
		resume := func(t *testing.T, conn net.Conn, p []byte, move func([]byte) (int, error)) {
			timeouts := 0
			for len(p) > 0 {
				require.NoError(t, conn.SetDeadline(time.Now().Add(200*time.Microsecond)))
				n, err := move(p)
				if p = p[n:]; err != nil {
					require.ErrorIs(t, err, os.ErrDeadlineExceeded)
					timeouts++
				}
			}
			assert.Positive(t, timeouts)
		}
		client, server := w.connect(t)
		w.SetBandwidth(w.addr, 4<<20)
		got := make([]byte, len(data))
		var echo sync.WaitGroup
		echo.Go(func() {
			received := make([]byte, len(data))
			_, _ = io.ReadFull(server, received)
			_, _ = server.Write(received)
		})
		resume(t, client, data, client.Write)
		resume(t, client, got, client.Read)
		echo.Wait()
		assert.Equal(t, data, got)
	})
}

func TestANewDeadlineEndsABlockedReadAndWrite(t *testing.T) {
	onBothWires(t, func(t *testing.T, w *wire) {
		client, _ := w.connect(t)
		w.DropPackets(w.addr)
		errs := make(chan error)
		for _, move := range []func([]byte) (int, error){client.Read, client.Write} {
			go func() {
				_, err := move(make([]byte, 1<<20))
				errs <- err
			}()
		}
		time.Sleep(brief)
		require.NoError(t, client.SetDeadline(time.Now()))
		assert.ErrorIs(t, <-errs, os.ErrDeadlineExceeded)
		assert.ErrorIs(t, <-errs, os.ErrDeadlineExceeded)
	})
}

func TestASlowNodeTakesItsTimeForEachCommand(t *testing.T) {
	onNode(t, func(t *testing.T, d *faultnet.Dialer, cluster *clustertest.Cluster, addr string) {
		const commands, each = 40, 5 * time.Millisecond
		rdb := rig.Client(t, cluster.Addrs(), rig.Via(d.Dial))
		d.SetServiceTime(addr, each)

		// If what looks like commands in this value were counted, it would take minutes.
		value := strings.Repeat(ping, 1000)
		start := time.Now()
		var callers sync.WaitGroup
		for range 2 {
			callers.Go(func() {
				pipe := rdb.Pipeline()
				for range commands / 2 {
					pipe.Set(t.Context(), "k", value, 0)
				}
				_, err := pipe.Exec(t.Context())
				assert.NoError(t, err)
			})
		}
		callers.Wait()
		assert.GreaterOrEqual(t, time.Since(start), commands*each)
		assert.Less(t, time.Since(start), 2*commands*each)
	})
}

func TestAfterLostPacketsOnlyNewConnectionsWork(t *testing.T) {
	onNode(t, func(t *testing.T, d *faultnet.Dialer, cluster *clustertest.Cluster, addr string) {
		old := dial(t, d, addr)
		d.DropPackets(addr)

		ctx, cancel := context.WithTimeout(t.Context(), 5*brief)
		defer cancel()
		dialErr := make(chan error)
		go func() {
			_, err := d.Dial(ctx, "tcp", addr)
			dialErr <- err
		}()
		require.Eventually(t, func() bool { return d.Dials(addr) == 2 }, 5*time.Second, time.Millisecond)
		d.Heal(addr)
		assert.ErrorIs(t, <-dialErr, context.DeadlineExceeded)

		require.NoError(t, old.SetDeadline(time.Now().Add(brief)))
		assert.ErrorIs(t, roundTrip(old), os.ErrDeadlineExceeded)
		assert.NoError(t, roundTrip(dial(t, d, addr)))
		assert.Equal(t, 1, cluster.CommandCount(0, "ping"))
		assert.Equal(t, 3, d.Dials(addr))
		assert.Equal(t, 2, d.OpenConns(addr))
	})
}

func TestAForgottenConnectionFailsWhenItIsUsed(t *testing.T) {
	onNode(t, func(t *testing.T, d *faultnet.Dialer, cluster *clustertest.Cluster, addr string) {
		conn := dial(t, d, addr)
		readErr := make(chan error, 1)
		go func() {
			_, err := conn.Read(make([]byte, 1))
			readErr <- err
		}()
		time.Sleep(brief)
		d.ForgetAndReset(addr)
		time.Sleep(brief)
		require.Empty(t, readErr, "nothing shows before the write")
		_, err := io.WriteString(conn, ping)
		require.NoError(t, err)
		assert.ErrorIs(t, <-readErr, syscall.ECONNRESET)
		assert.ErrorIs(t, roundTrip(conn), syscall.EPIPE)

		conn = dial(t, d, addr)
		d.ForgetSilently(addr)
		require.NoError(t, conn.SetDeadline(time.Now().Add(brief)))
		assert.ErrorIs(t, roundTrip(conn), os.ErrDeadlineExceeded)

		assert.NoError(t, roundTrip(dial(t, d, addr)))
		assert.Equal(t, 1, cluster.CommandCount(0, "ping"))
	})
}
