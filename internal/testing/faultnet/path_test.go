package faultnet_test

import (
	"io"
	"net"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const trip = 100 * time.Millisecond

// delays sends n bytes one way, one every gap, and returns how long each took.
func delays(t *testing.T, from, to net.Conn, n int, gap time.Duration) []time.Duration {
	t.Helper()
	start, data := time.Now(), pattern(n)
	go func() {
		for i := range data {
			time.Sleep(time.Until(start.Add(time.Duration(i) * gap)))
			_, _ = from.Write(data[i : i+1])
		}
	}()
	took, got := make([]time.Duration, n), make([]byte, n)
	for i := range took {
		_, err := io.ReadFull(to, got[i:i+1])
		require.NoError(t, err)
		took[i] = time.Since(start) - time.Duration(i)*gap
	}
	require.Equal(t, data, got)
	return took
}

func TestEachByteTakesHalfARoundTripHoweverManyAreUnderWay(t *testing.T) {
	onWire(t, func(t *testing.T, w *wire) {
		w.SetLatency(w.addr, trip)
		start := time.Now()
		client, server := w.connect(t)
		assert.Equal(t, trip, time.Since(start), "the dial")
		want := slices.Repeat([]time.Duration{trip / 2}, 300)
		assert.Equal(t, want, delays(t, client, server, 300, time.Millisecond))
		assert.Equal(t, want, delays(t, server, client, 300, time.Millisecond))
	})
}

func TestASendDelayHoldsUpOnlyWhatIsSent(t *testing.T) {
	onWire(t, func(t *testing.T, w *wire) {
		client, server := w.connect(t)
		w.SetSendDelay(w.addr, trip)
		assert.Equal(t, []time.Duration{trip, trip}, delays(t, client, server, 2, time.Millisecond))
		assert.Equal(t, []time.Duration{0, 0}, delays(t, server, client, 2, time.Millisecond))
	})
}

func TestNoByteIsEarlyOnEitherKindOfConnection(t *testing.T) {
	onBothWires(t, func(t *testing.T, w *wire) {
		client, server := w.connect(t)
		w.SetLatency(w.addr, brief)
		assert.GreaterOrEqual(t, slices.Min(delays(t, client, server, 20, time.Millisecond)), brief/2)
		assert.GreaterOrEqual(t, slices.Min(delays(t, server, client, 20, time.Millisecond)), brief/2)
	})
}

func TestAReaderThatComesLateFindsTheReplyAndThenTheEnd(t *testing.T) {
	onWire(t, func(t *testing.T, w *wire) {
		client, server := w.connect(t)
		w.SetLatency(w.addr, trip)
		_, err := io.WriteString(server, pong)
		require.NoError(t, err)
		require.NoError(t, server.Close())
		time.Sleep(trip / 2)
		start := time.Now()
		got, err := io.ReadAll(client)
		require.NoError(t, err)
		assert.Equal(t, pong, string(got))
		assert.Zero(t, time.Since(start))
	})
}

func TestLatencyReachesAReadThatWaitsAndRespectsItsDeadline(t *testing.T) {
	onWire(t, func(t *testing.T, w *wire) {
		client, server := w.connect(t)
		start := time.Now()
		time.AfterFunc(trip, func() {
			w.SetLatency(w.addr, 4*trip)
			_, _ = io.WriteString(server, pong)
		})
		require.NoError(t, client.SetReadDeadline(start.Add(2*trip)))
		_, err := client.Read(make([]byte, 1))
		require.ErrorIs(t, err, os.ErrDeadlineExceeded)
		assert.Equal(t, 2*trip, time.Since(start))

		require.NoError(t, client.SetReadDeadline(time.Time{}))
		_, err = client.Read(make([]byte, 1))
		require.NoError(t, err)
		assert.Equal(t, 3*trip, time.Since(start))
	})
}

func TestJitterVariesTheDelayAndKeepsTheOrder(t *testing.T) {
	onWire(t, func(t *testing.T, w *wire) {
		client, server := w.connect(t)
		w.SetLatency(w.addr, trip)
		w.SetJitter(w.addr, trip)
		took := delays(t, client, server, 200, trip)
		assert.InDelta(t, trip/2, slices.Min(took), float64(trip/20))
		assert.InDelta(t, trip, slices.Max(took), float64(trip/20))
		assert.Less(t, slices.Max(delays(t, server, client, 200, time.Millisecond)), trip)
	})
}

func TestJitterDoesNotDependOnTheOtherPackets(t *testing.T) {
	onWire(t, func(t *testing.T, w *wire) {
		client, server := w.connect(t)
		w.SetJitter(w.addr, trip)
		all := delays(t, client, server, 20, trip)
		w.SetJitter(w.addr, trip)
		for i, took := range delays(t, client, server, 10, 2*trip) {
			assert.Equal(t, all[2*i], took)
		}
	})
}

func TestALostPacketIsSentAgain(t *testing.T) {
	onWire(t, func(t *testing.T, w *wire) {
		client, server := w.connect(t)
		w.SetLatency(w.addr, trip)
		w.SetLoss(w.addr, 0.1)
		counts := map[time.Duration]int{}
		for _, took := range delays(t, server, client, 1000, time.Second) {
			counts[took]++
		}
		assert.Len(t, counts, 2)
		assert.InDelta(t, 100, counts[trip/2+trip+200*time.Millisecond], 30)
	})
}

func TestDistanceCostsNoBandwidth(t *testing.T) {
	const rate, size = 16 << 20, 4 << 20
	onWire(t, func(t *testing.T, w *wire) {
		client, server := w.connect(t)
		w.SetLatency(w.addr, trip)
		w.SetBandwidth(w.addr, rate)
		for _, ends := range [][2]net.Conn{{client, server}, {server, client}} {
			start := time.Now()
			go func() { _, _ = ends[0].Write(make([]byte, size)) }()
			_, err := io.CopyN(io.Discard, ends[1], size)
			require.NoError(t, err)
			assert.InEpsilon(t, trip/2+size*time.Second/rate, time.Since(start), 0.001)
		}
	})
}
