package behaviour

import (
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/clustertest"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

// A replicated is three primaries, each with a replica.
type replicated struct {
	*fixture
	fake *clustertest.Cluster
	keys []string // stored, on all the shards
	log  exchangeLog
}

// The replica of node n is node n+replicaOffset.
const replicaOffset = 3

func withReplicas(t *testing.T, test func(t *testing.T, r *replicated)) {
	withReplicasAt(t, 500*time.Microsecond, test)
}

func withReplicasAt(t *testing.T, roundTrip time.Duration, test func(t *testing.T, r *replicated)) {
	rig.Virtual(t, func(t *testing.T, way rig.Way, cluster *clustertest.Cluster) {
		r := &replicated{fake: cluster, keys: keysOf("key", 30)}
		for primary := range 3 {
			_, err := cluster.AddReplica(primary)
			require.NoError(t, err)
		}
		r.fixture = newFaultyFixture(t, way, cluster, &redisbatch.Options{ReadFromReplicas: true, Hooks: r.log.hooks()}, readOnly)
		for _, addr := range cluster.Addrs() {
			r.net.SetLatency(addr, roundTrip)
		}
		r.store(r.keys...)
		test(t, r)
	})
}

// warmUp shows the Client how fast the nodes are, and earns it credit for extra reads.
func (r *replicated) warmUp() {
	for range 100 {
		r.requireHits(r.keys...)
	}
	r.log.take()
}

// readEvery starts n reads of keys at a steady rate, and returns their times in
// ascending order, and how many failed.
func (r *replicated) readEvery(interval time.Duration, n int, timeout time.Duration, client *redisbatch.Client) (times []time.Duration, failures int) {
	var calls sync.WaitGroup
	times, errs := make([]time.Duration, n), make([]error, n)
	for i := range n {
		calls.Go(func() {
			start := time.Now()
			var results []redisbatch.Result
			results, errs[i] = client.GetMany(within(r.t, timeout), r.keys)
			times[i] = time.Since(start)
			for j, result := range results {
				if result.Err == nil && string(result.Value) != string(valueOf(r.keys[j])) {
					r.t.Errorf("%s has %q", r.keys[j], result.Value)
				}
			}
		})
		time.Sleep(interval)
	}
	calls.Wait()
	slices.Sort(times)
	return times, len(slices.DeleteFunc(errs, func(err error) bool { return err == nil }))
}

// stalling has a node stand still for so long in each period, until stop is called.
func (r *replicated) stalling(node int, stall, period time.Duration) (stop func()) {
	stopped := make(chan struct{})
	var stalls sync.WaitGroup
	stalls.Go(func() {
		for {
			r.net.Stall(r.addr(node), stall)
			select {
			case <-time.After(period):
			case <-stopped:
				return
			}
		}
	})
	return func() { close(stopped); stalls.Wait() }
}

// extraShare returns how many more items than those of so many calls were sent, as a share of those.
func (r *replicated) extraShare(calls int) float64 {
	sent := 0
	for _, exchange := range r.log.take() {
		sent += exchange.Items
	}
	return float64(sent)/float64(calls*len(r.keys)) - 1
}

func TestHedgingCutsTheTailOfAStallingNode(t *testing.T) {
	withReplicas(t, func(t *testing.T, r *replicated) {
		const calls = 300
		p99 := func(client *redisbatch.Client, node int) time.Duration {
			defer r.stalling(node, 40*time.Millisecond, 300*time.Millisecond)()
			times, failures := r.readEvery(3*time.Millisecond, calls, deadline, client)
			require.Zero(t, failures)
			return times[calls*99/100]
		}
		plain := r.way.On(t, r.fake, nil, rig.Via(r.net.Dial))
		_, err := plain.GetMany(t.Context(), r.keys)
		require.NoError(t, err)
		unhedged := p99(plain.Client, 0)

		r.warmUp()
		hedged, extra := p99(r.Client, replicaOffset), r.extraShare(calls)
		t.Logf("p99 %v, unhedged %v, %.1f%% more reads", hedged, unhedged, 100*extra)
		assert.LessOrEqual(t, hedged, unhedged/3)
		assert.Less(t, extra, 0.1)
	})
}

func TestNoReadIsHedgedOnPunctualNodesHoweverFar(t *testing.T) {
	withReplicasAt(t, 150*time.Millisecond, func(t *testing.T, r *replicated) {
		r.warmUp()
		_, failures := r.readEvery(200*time.Millisecond, 20, 250*time.Millisecond, r.Client)
		assert.Zero(t, failures)
		assert.Zero(t, r.extraShare(20))
	})
}

func TestHedgesKeepToTheirBudget(t *testing.T) {
	withReplicas(t, func(t *testing.T, r *replicated) {
		const calls = 400
		r.requireHits(r.keys...)
		r.log.take()
		for shard := range 3 { // half of all reads are late
			defer r.stalling(replicaOffset+shard, 20*time.Millisecond, 40*time.Millisecond)()
		}
		_, failures := r.readEvery(time.Millisecond, calls, time.Second, r.Client)
		assert.Zero(t, failures)
		extra := r.extraShare(calls)
		assert.True(t, extra > 0.05 && extra < 0.1, extra)
	})
}

func TestNoReadIsHedgedDuringOverload(t *testing.T) {
	withReplicas(t, func(t *testing.T, r *replicated) {
		r.keys = rig.KeysOn(r.fake, 0, 10, "key")
		r.store(r.keys...)
		r.warmUp()
		r.net.SetServiceTime(r.addr(replicaOffset), 200*time.Microsecond) // under half of what is asked
		start := time.Now()
		r.readEvery(time.Millisecond, 600, time.Minute, r.Client)

		// The primary is idle, so it would win every hedge. An overload takes a moment to show.
		asked, hedged := 0, []time.Duration(nil)
		for _, exchange := range r.log.take() {
			if at := exchange.Start.Sub(start); exchange.Replica && at >= deadline {
				if asked++; exchange.Err != nil && strings.Contains(exchange.Err.Error(), "another was asked") {
					hedged = append(hedged, at)
				}
			}
		}
		assert.Equal(t, 400, asked)
		assert.Empty(t, hedged)
	})
}

func TestAHedgedMissStillNeedsThePrimarysWord(t *testing.T) {
	rig.Virtual(t, func(t *testing.T, way rig.Way, cluster *clustertest.Cluster) {
		_, err := cluster.AddReplica(0)
		require.NoError(t, err)
		zoneOf := func(addr string) string { return map[string]string{cluster.Addrs()[0]: "here"}[addr] }
		f := newFaultyFixture(t, way, cluster, &redisbatch.Options{ReadFromReplicas: true, Zone: "here", ZoneOf: zoneOf}, readOnly)
		f.net.SetLatency(f.addr(0), 500*time.Microsecond)
		keys := rig.KeysOn(cluster, 0, 2, "key")
		f.store(keys[0])
		for range 100 {
			f.requireHits(keys[0])
		}
		timed := func(key string) (redisbatch.Status, time.Duration) {
			f.net.Stall(f.addr(0), 40*time.Millisecond)
			defer time.Sleep(time.Second)
			start := time.Now()
			return f.do(redisbatch.Get(key))[0].Status, time.Since(start)
		}
		status, took := timed(keys[0])
		assert.True(t, status == redisbatch.OK && took < 10*time.Millisecond, "a hit: %v after %v", status, took)
		status, took = timed(keys[1])
		assert.True(t, status == redisbatch.NotFound && took >= 40*time.Millisecond, "a miss: %v after %v", status, took)
	})
}

func TestAFailingReplicaCostsNoReadEvenWithoutCredit(t *testing.T) {
	for name, timeout := range map[string]time.Duration{"hurried": 30 * time.Millisecond, "patient": time.Hour} {
		t.Run(name, func(t *testing.T) {
			withReplicas(t, func(t *testing.T, r *replicated) {
				r.requireHits(r.keys...)
				require.NoError(t, r.fake.Freeze(replicaOffset))
				times, failures := r.readEvery(time.Millisecond, 200, timeout, r.Client)
				assert.Zero(t, failures)
				assert.Less(t, slices.Max(times), 500*time.Millisecond)
				require.NoError(t, r.fake.Resume(replicaOffset))
			})
		})
	}
}

func TestAHedgeThatFailsLeavesTheReadToTheLateNode(t *testing.T) {
	withReplicas(t, func(t *testing.T, r *replicated) {
		r.warmUp()
		require.NoError(t, r.fake.Stop(0))
		r.net.Stall(r.addr(replicaOffset), 30*time.Millisecond)
		start := time.Now()
		r.requireHits(r.keys...)
		assert.Less(t, time.Since(start), 35*time.Millisecond)
		assert.True(t, slices.ContainsFunc(r.log.take(), func(e redisbatch.ExchangeInfo) bool { return e.Addr == r.addr(0) && e.Err != nil }))
	})
}
