package behaviour

import (
	"context"
	"slices"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

func TestANodeThatBecomesDistantIsNotTakenForAnOverloadedOne(t *testing.T) {
	eachVerb(t, func(t *testing.T, f *fixture, ops []redisbatch.Op) {
		f.setDistance(time.Millisecond)
		assertNoneFails(t, f.offerAt(300, time.Second, time.Second, ops))
		f.setDistance(100 * time.Millisecond)
		budget := 135 * time.Millisecond
		if f.way == rig.New { // go-redis must first dial a connection for each pipeline in flight.
			f.offerAt(300, 3*time.Second, time.Second, ops)
			budget = 250 * time.Millisecond
		}
		assertNoneFails(t, f.offerAt(300, 2*time.Second, budget, ops))
	})
}

func TestAWriteThatCanWaitIsNotSentIntoSilence(t *testing.T) {
	underLoad(t, func(t *testing.T, f *fixture) {
		keys := f.storeSmall(1)
		require.NoError(t, f.cluster.Freeze(0))
		calls := f.offerAt(100, 800*time.Millisecond, deadline, writesOf(keys, 1))
		for _, c := range calls[30:] { // By then the silence is longer than any distance that they could cross.
			requireAll(t, redisbatch.Failed, c.results)
		}
	})
}

func TestServiceIsBackWithinASecondOfPacketsLostInAHandshake(t *testing.T) {
	const distance = 10 * time.Millisecond
	onOpen(t, func(t *testing.T, f *fixture) {
		keys := rig.KeysOn(f.cluster, 0, 1, "")
		require.NoError(t, f.rdb.Set(t.Context(), keys[0], valueOf(keys[0]), 0).Err())
		f.setDistance(distance)
		time.AfterFunc(distance*3/2, func() { f.net.DropPackets(f.addr(0)) })
		require.Len(t, failedCalls(f.readFor(10*trickle, keys)()), 10)
		f.net.Heal(f.addr(0))
		f.requireServedWithinASecond(keys)
	})
}

// The node gets through a key in 2 µs, so a pipeline of the stream takes it 2 ms.
func TestSmallReadsKeepTheirLatencyBesideAStream(t *testing.T) {
	underLoad(t, func(t *testing.T, f *fixture) {
		small, many := f.storeSmall(1), rig.KeysOn(f.cluster, 0, 6000, "many:")
		f.net.SetLatency(f.addr(0), 200*time.Microsecond)
		f.net.SetServiceTime(f.addr(0), 2*time.Microsecond)
		assertNoneFails(t, f.offerAt(1000, 20*time.Millisecond, deadline, readsOf(small)))

		ctx, stop := context.WithCancel(t.Context())
		streamed := make(chan struct{})
		go func() {
			defer close(streamed)
			for ctx.Err() == nil {
				_, _ = f.GetMany(ctx, many)
			}
		}()
		calls := f.offerAt(1000, 40*time.Millisecond, deadline, readsOf(small))
		stop()
		<-streamed
		assertNoneFails(t, calls)
		for _, c := range calls[10:] { // The first ones share the stream's connection.
			assert.Less(t, c.took(), time.Millisecond)
		}
	})
}

func TestALinkThatLargeRepliesOverloadCarriesThoseThatFinish(t *testing.T) {
	const capacity, length, size = 50, 4 * time.Second, 160 << 10
	underLoad(t, func(t *testing.T, f *fixture) {
		keys := f.storeLarge(1, size)
		f.storeSmall(1)
		f.net.SetBandwidth(f.addr(0), capacity*size)
		calls := f.offerAt(2*capacity, length, 500*time.Millisecond, readsOf(keys))
		assert.GreaterOrEqual(t, float64(len(calls)-len(failedCalls(calls))), 0.9*capacity*length.Seconds())
	})
}

func TestAReplicaThatWasLongUnreachableGetsReadsAgain(t *testing.T) {
	withReplicas(t, func(t *testing.T, r *replicated) {
		r.keys = rig.KeysOn(r.fake, 0, 10, "key")
		r.store(r.keys...)
		r.warmUp()
		replica := r.addr(replicaOffset)
		r.net.DropPackets(replica)
		r.readEvery(10*time.Millisecond, 50, time.Second, r.Client)
		time.Sleep(time.Minute) // The last dials time out when no call needs the node any more.
		r.net.Heal(replica)
		r.readEvery(100*time.Millisecond, 100, time.Second, r.Client)
		assert.True(t, slices.ContainsFunc(r.log.take(), func(e redisbatch.ExchangeInfo) bool {
			return e.Addr == replica && e.Statuses.OK > 0 && time.Since(e.Start) < 5*time.Second
		}))
	})
}

func TestATinyLimitOnAConnectionsAgeStillLetsCallsThrough(t *testing.T) {
	rig.Bubble(t, func(t *testing.T) {
		f := newFaultyFixture(t, rig.Open, rig.Fake(t, 1), nil, func(o *redis.ClusterOptions) { o.ConnMaxLifetime = 30 })
		f.net.SetLatency(f.addr(0), time.Millisecond)
		assertNoneFails(t, f.offerAt(50, time.Second, deadline, writesOf([]string{"a"}, 1)))
	})
}

// The socket's buffer holds only a fraction of the deadline, so the writer blocks long before latency tells.
func TestAnOverloadBehindAFullSocketBufferIsShed(t *testing.T) {
	const capacity, length, size = 500, 2 * time.Second, 40_000
	underLoad(t, func(t *testing.T, f *fixture) {
		ops := writesOf(f.storeSmall(1), size)
		f.setDistance(20 * time.Millisecond)
		f.warmUp(capacity/2, time.Second, ops)
		f.net.SetBandwidth(f.addr(0), capacity*(size+40))
		calls := f.offerAt(2*capacity, length, deadline, ops)
		assert.GreaterOrEqual(t, float64(len(calls)-len(failedCalls(calls))), 0.9*capacity*length.Seconds())
	})
}

func TestABurstOfSmallCallsDoesNotBuryASlowNode(t *testing.T) {
	underLoad(t, func(t *testing.T, f *fixture) {
		keys := f.storeSmall(10)
		f.setDistance(100 * time.Microsecond)
		f.requireHits(keys...)
		f.net.SetServiceTime(f.addr(0), 200*time.Microsecond)
		f.offer(3000, 0, 100*time.Millisecond, readsOf(keys))() // They would keep it busy for 6 s.
		time.Sleep(time.Second / 2)
		assertNoneFails(t, f.offerAt(100, time.Second/2, 100*time.Millisecond, readsOf(keys)))
	})
}

func TestASlowNodeWithThousandsOfReadersSpendsItsCapacityOnCallsThatSucceed(t *testing.T) {
	const capacity, length = 500, 2 * time.Second
	onOpen(t, func(t *testing.T, f *fixture) {
		keys := f.storeSmall(10)
		f.setDistance(100 * time.Microsecond)
		f.requireHits(keys...)
		f.net.SetServiceTime(f.addr(0), time.Second/(capacity*10))
		calls := f.offerAt(20*capacity, length, 100*time.Millisecond, readsOf(keys))
		assert.GreaterOrEqual(t, float64(len(calls)-len(failedCalls(calls))), 0.9*capacity*length.Seconds())
	})
}

// A proxy may have accepted a dial and lost its bytes, so a stalled node is dialled every 0.7 s.
func TestALongStallCostsTheNodeFewHandshakesAndFinishesNone(t *testing.T) {
	onOpen(t, func(t *testing.T, f *fixture) {
		ops := readsOf(f.storeSmall(1))
		f.setDistance(time.Millisecond)
		f.settle(ops)
		dials, conns := f.net.Dials(f.addr(0)), f.net.OpenConns(f.addr(0))
		f.net.Stall(f.addr(0), 3*time.Second)
		assertNoneFails(t, f.offerAt(20, 4*time.Second, time.Minute, ops))
		assert.Equal(t, 4, f.net.Dials(f.addr(0))-dials)
		assert.Equal(t, conns, f.net.OpenConns(f.addr(0)))
	})
}
