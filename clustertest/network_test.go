//go:build linux

package clustertest_test

import (
	"bytes"
	"context"
	"io"
	"net"
	"os"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch/clustertest"
	"github.com/redisbatch/redisbatch/internal/testing/bubble"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

// onBothNetworks holds the in-memory network to what Linux's sockets do.
func onBothNetworks(t *testing.T, test func(t *testing.T, listener net.Listener, client, server net.Conn)) {
	connected := func(t *testing.T) {
		listener, err := rig.Listen()
		require.NoError(t, err)
		defer listener.Close()
		client, err := rig.Dial(t.Context(), "tcp", listener.Addr().String())
		require.NoError(t, err)
		defer client.Close()
		server, err := listener.Accept()
		require.NoError(t, err)
		defer server.Close()
		test(t, listener, client, server)
	}
	t.Run("sockets", connected)
	t.Run("memory", func(t *testing.T) { rig.Bubble(t, connected) })
}

func write(conn net.Conn, text string) error {
	_, err := io.WriteString(conn, text)
	return err
}

func readOne(conn net.Conn) error {
	_, err := conn.Read(make([]byte, 1))
	return err
}

// peek is how clients check an idle connection.
func peek(t *testing.T, conn net.Conn) (n int, err error) {
	raw, rawErr := conn.(syscall.Conn).SyscallConn()
	require.NoError(t, rawErr)
	require.NoError(t, raw.Control(func(fd uintptr) { n, _, err = syscall.Recvfrom(int(fd), make([]byte, 1), syscall.MSG_PEEK) }))
	return n, err
}

func TestEachDirectionEndsByItself(t *testing.T) {
	onBothNetworks(t, func(t *testing.T, _ net.Listener, client, server net.Conn) {
		assert.Equal(t, client.LocalAddr().String(), server.RemoteAddr().String())
		require.NoError(t, write(client, "question"))
		require.NoError(t, client.(interface{ CloseWrite() error }).CloseWrite())
		assert.ErrorIs(t, write(client, "more"), syscall.EPIPE)
		question, err := io.ReadAll(server)
		require.NoError(t, err)
		require.NoError(t, write(server, "an answer to the "+string(question)))
		require.NoError(t, server.Close())
		answer, err := io.ReadAll(client)
		require.NoError(t, err)
		assert.Equal(t, "an answer to the question", string(answer))
	})
}

func TestTheFirstWriteToAClosedPeerSucceeds(t *testing.T) {
	onBothNetworks(t, func(t *testing.T, listener net.Listener, client, server net.Conn) {
		require.NoError(t, server.Close())
		assert.Equal(t, io.EOF, readOne(client))
		require.NoError(t, write(client, "lost"))
		var err error
		require.True(t, rig.Eventually(func() bool { err = write(client, "lost"); return err != nil }))
		assert.ErrorIs(t, err, syscall.EPIPE)

		require.NoError(t, listener.Close())
		_, err = rig.Dial(t.Context(), "tcp", listener.Addr().String())
		assert.ErrorIs(t, err, syscall.ECONNREFUSED)
		assert.EqualError(t, err, "dial tcp "+listener.Addr().String()+": connect: connection refused")
	})
}

func TestClosingWithUnreadBytesResets(t *testing.T) {
	onBothNetworks(t, func(t *testing.T, _ net.Listener, client, server net.Conn) {
		require.NoError(t, write(client, "ab"))
		require.NoError(t, readOne(server))
		require.NoError(t, server.Close())
		assert.ErrorIs(t, readOne(client), syscall.ECONNRESET)
	})
}

func TestDeadlinesAndCloseEndAWait(t *testing.T) {
	onBothNetworks(t, func(t *testing.T, _ net.Listener, client, server net.Conn) {
		require.NoError(t, client.SetDeadline(time.Now().Add(10*time.Millisecond)))
		var timeout net.Error
		require.ErrorAs(t, readOne(client), &timeout)
		assert.True(t, timeout.Timeout())
		assert.ErrorIs(t, write(client, "late"), os.ErrDeadlineExceeded)

		require.NoError(t, client.SetDeadline(time.Time{}))
		time.AfterFunc(10*time.Millisecond, func() { _ = client.SetReadDeadline(time.Now()) })
		assert.ErrorIs(t, readOne(client), os.ErrDeadlineExceeded)

		time.AfterFunc(10*time.Millisecond, func() { _ = server.Close() })
		assert.ErrorIs(t, readOne(server), net.ErrClosed)
		assert.ErrorIs(t, server.SetDeadline(time.Time{}), net.ErrClosed)
	})
}

func TestLargeWritesWaitForTheReaderAndDoNotMingle(t *testing.T) {
	onBothNetworks(t, func(t *testing.T, _ net.Listener, client, server net.Conn) {
		const size = 8 << 20
		var writers sync.WaitGroup
		for _, letter := range []string{"a", "b"} {
			writers.Go(func() {
				_, err := client.Write(bytes.Repeat([]byte(letter), size))
				assert.NoError(t, err)
			})
		}
		received := make([]byte, size)
		for range 2 {
			_, err := io.ReadFull(server, received)
			require.NoError(t, err)
			assert.Equal(t, size, bytes.Count(received, received[:1]))
		}
		writers.Wait()
	})
}

func TestAPeekTellsIdleFromReadableFromEnded(t *testing.T) {
	onBothNetworks(t, func(t *testing.T, _ net.Listener, client, server net.Conn) {
		_, err := peek(t, client)
		assert.ErrorIs(t, err, syscall.EAGAIN)
		require.NoError(t, write(server, "x"))
		assert.True(t, rig.Eventually(func() bool { n, _ := peek(t, client); return n == 1 }))
		require.NoError(t, readOne(client))
		require.NoError(t, server.Close())
		assert.True(t, rig.Eventually(func() bool { n, err := peek(t, client); return n == 0 && err == nil }))
	})
}

func TestAFrozenNodeInMemoryTakesOnlyABufferOfBytes(t *testing.T) {
	rig.Bubble(t, func(t *testing.T) {
		c := rig.Fake(t, 1)
		w := dial(t, c, 0)
		require.NoError(t, c.Freeze(0))
		start := time.Now()
		require.NoError(t, w.conn.SetWriteDeadline(start.Add(time.Hour)))
		n, err := w.conn.Write(make([]byte, 1<<20))
		assert.ErrorIs(t, err, os.ErrDeadlineExceeded)
		assert.InDelta(t, 256<<10, n, 64<<10)
		assert.Equal(t, time.Hour, time.Since(start))
	})
}

func TestClustersOnOneNetworkCanTradeAddresses(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		var network clustertest.Network
		ours, theirs := network.Run(t, 1), network.Run(t, 1)
		addr, theirID := ours.Addrs()[0], dial(t, theirs, 0).do("CLUSTER MYID")
		assert.NotEqual(t, theirID, dial(t, ours, 0).do("CLUSTER MYID"))

		require.NoError(t, theirs.Stop(0))
		assert.ErrorIs(t, theirs.RestartAt(0, addr), syscall.EADDRINUSE)
		assert.ErrorContains(t, theirs.RestartAt(0, "node.invalid:1"), "not a loopback IP address")
		require.NoError(t, ours.Stop(0))
		require.NoError(t, theirs.RestartAt(0, addr))
		dial(t, ours, 0).expect("CLUSTER MYID", theirID)

		require.NoError(t, ours.RestartAt(0, ""))
		assert.NotEqual(t, addr, ours.Addrs()[0])
		assert.Contains(t, dial(t, ours, 0).do("CLUSTER NODES"), ours.Addrs()[0])

		_, err := network.Dial(t.Context(), "tcp", "node.invalid:1")
		assert.ErrorContains(t, err, "has no names")
		ended, cancel := context.WithCancel(t.Context())
		cancel()
		_, err = network.Dial(ended, "tcp", addr)
		assert.ErrorIs(t, err, context.Canceled)
	})
}
