package behaviour

import (
	"flag"
	"slices"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/internal/testing/realcluster"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

var fullScale = flag.Bool("full-scale", false, "compare with a plain client at a service's sizes and deadlines, which needs an idle machine")

// atScale returns full with -full-scale, and otherwise what any machine can meet.
func atScale[T any](full, safe T) T {
	if *fullScale {
		return full
	}
	return safe
}

// unlessFullScale lets a test that mostly waits run beside others, and with
// timeouts that a slow machine does not reach.
func unlessFullScale(t *testing.T) tweak {
	if *fullScale {
		return func(*redis.ClusterOptions) {}
	}
	t.Parallel()
	return rig.Unhurried
}

// freezeEachSecond suspends node 0 early in each of the next n seconds. It returns
// a func that waits for the last to end.
func freezeEachSecond(t *testing.T, cluster rig.Cluster, n int, length time.Duration) (wait func()) {
	var freezer sync.WaitGroup
	start := time.Now()
	freezer.Go(func() {
		for i := range time.Duration(n) {
			time.Sleep(time.Until(start.Add(i*time.Second + time.Second/5)))
			assert.NoError(t, cluster.Freeze(0))
			time.Sleep(length)
			assert.NoError(t, cluster.Resume(0))
		}
	})
	return freezer.Wait
}

func TestRealServersThatStallCostNoCall(t *testing.T) {
	timeouts := unlessFullScale(t)
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		f := newFixture(t, way, rig.SharedReal(t), nil, timeouts)
		keys := f.spreadKeys(1)
		f.warmUp(500, time.Second/10, readsOf(keys))
		defer freezeEachSecond(t, f.cluster, atScale(4, 1), 150*time.Millisecond)()
		calls := f.offerAt(500, atScale(4*time.Second, time.Second/2), atScale(250*time.Millisecond, patiently), readsOf(keys))
		assertNoneFails(t, calls)
		for _, c := range calls {
			requireValues(t, keys, c.results)
		}
	})
}

func TestRealServersFarAwayCostNoCall(t *testing.T) {
	timeouts := unlessFullScale(t)
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		f := newFaultyFixture(t, way, rig.SharedReal(t), nil, timeouts)
		ops, length := readsOf(f.spreadKeys(1)), atScale(3*time.Second, time.Second/4)
		f.setDistance(atScale(150*time.Millisecond, 30*time.Millisecond))
		f.warmUp(200, length, ops)
		assertNoneFails(t, f.offerAt(200, length, atScale(250*time.Millisecond, patiently), ops))
		if way == rig.Open {
			assert.LessOrEqual(t, f.net.OpenConns(f.addr(0)), 6)
		}
	})
}

func TestRealServersAtMaxclientsAreServedOnTheConnectionsThatWork(t *testing.T) {
	timeouts := unlessFullScale(t)
	cluster := rig.SharedReal(t)
	checkAFullNode(t, newFixture(t, rig.Open, cluster, nil, timeouts), atScale(deadline, patiently), func() {
		admin := cluster.Admin(0).Conn() // one that stays, to undo the limit with
		info, err := admin.InfoMap(t.Context(), "clients").Result()
		require.NoError(t, err)
		clients, err := strconv.Atoi(info["Clients"]["connected_clients"])
		require.NoError(t, err)
		require.NoError(t, admin.ConfigSet(t.Context(), "maxclients", strconv.Itoa(max(clients-2, 1))).Err())
		t.Cleanup(func() { _ = admin.Close() })
		probe := redis.NewClient(&redis.Options{Addr: cluster.Addrs()[0], MaxRetries: -1})
		defer probe.Close()
		require.Error(t, probe.Ping(t.Context()).Err(), "the node is full")
	})
}

func TestRealServersOnTLSStartNoStormInAFleet(t *testing.T) {
	if testing.Short() {
		t.Skip("starts a cluster")
	}
	timeouts, clients := unlessFullScale(t), atScale(200, 5)
	cluster := rig.Real(t, realcluster.Config{TLS: true})
	var keys []string
	for node := range 3 {
		keys = append(keys, rig.KeysOn(cluster, node, 1, "spread:")...)
	}
	ops := readsOf(keys)
	all := newFleet(t, clients, ops, func() rig.Batch {
		return rig.Open.Cluster(t, cluster.Addrs(), nil, timeouts, func(o *redis.ClusterOptions) { o.TLSConfig = cluster.TLSConfig() })
	})
	dials := func(node int) int {
		info, err := cluster.Admin(node).InfoMap(t.Context(), "stats").Result()
		require.NoError(t, err)
		n, err := strconv.Atoi(info["Stats"]["total_connections_received"])
		require.NoError(t, err)
		return n
	}
	assertNoneFails(t, all.offer(atScale(time.Second, time.Second/5), patiently, ops))
	cluster.ResetCounts()

	thawed := freezeEachSecond(t, cluster, 1, 400*time.Millisecond)
	calls := all.offer(atScale(3*time.Second, time.Second), atScale(time.Second, patiently), ops)
	thawed()
	assertNoneFails(t, calls)
	stalled, healthy, requests := dials(0), dials(1)+dials(2), total(cluster.CommandCount, "cluster")
	t.Logf("%d calls; %d dials to the node that stalled and %d to the others; %d topology requests", len(calls), stalled, healthy, requests)
	if *fullScale { // on a busy machine any node may seem to stall, and for longer
		assert.LessOrEqual(t, stalled, clients)
		assert.Zero(t, healthy)
		assert.LessOrEqual(t, requests, clients)
	}
}

// A frozen server's host takes the connection, and the handshake of TLS then hangs inside the Dialer.
func TestRealServersOnTLSAreDialledSeldomInALongStall(t *testing.T) {
	t.Parallel()
	cluster := rig.Real(t, realcluster.Config{TLS: true})
	f := newFixture(t, rig.Open, cluster, nil, rig.Unhurried, func(o *redis.ClusterOptions) {
		o.TLSConfig, o.DialTimeout = cluster.TLSConfig(), patiently
	})
	ops := readsOf(rig.KeysOn(cluster, 0, 1, "key"))
	dials := func() int {
		stats := f.Stats()
		return stats[slices.IndexFunc(stats, func(n redisbatch.NodeStats) bool { return n.Addr == f.addr(0) })].Dials
	}
	f.do(ops...)
	before, start := dials(), time.Now()
	require.NoError(t, cluster.Freeze(0))
	wait := f.offer(20, 100*time.Millisecond, patiently, ops)
	assert.LessOrEqual(t, dials()-before, 1+int(time.Since(start)/(700*time.Millisecond)))
	require.NoError(t, cluster.Resume(0))
	assertNoneFails(t, wait())
}

// The servers are real so that the values that they store are not on our heap.
func TestLargePutsLeaveNoMemoryBehind(t *testing.T) {
	const size = 10 << 20
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		f := newFixture(t, way, rig.SharedReal(t), nil, rig.Unhurried)
		keys := f.spreadKeys(1)
		f.requireHits(keys...)
		before := rig.LiveHeap()
		value := make([]byte, size)
		assertNoneFails(t, f.callers(atScale(24, 6), 1, patiently, func(caller int) []redisbatch.Op {
			return []redisbatch.Op{redisbatch.Put(keys[caller%len(keys)], value, 0)}
		}))
		awaitNoGoroutines(t)
		assert.Less(t, rig.LiveHeap()-before, size/2)
	})
}
