package behaviour

import (
	"cmp"
	"context"
	"crypto/tls"
	"maps"
	"net"
	"slices"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/internal/testing/faultnet"
	"github.com/redisbatch/redisbatch/internal/testing/realcluster"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

func TestASilentNode(t *testing.T) {
	runEach(t, subtests{
		"lost packets": testServiceIsBackWithinASecondOfLostPackets,
		"long frozen":  testALongSilentNodeIsSkippedByHastyCallsAndAwaitedByPatientOnes,
		"failover":     testUnsentWorkFollowsAFailover,
	})
}

func TestDeadIdleConnectionsCostNoReadAndAtMostOneWrite(t *testing.T) {
	runEach(t, subtests{
		"reset":   behindABalancerThat((*faultnet.Dialer).ForgetAndReset),
		"dropped": behindABalancerThat((*faultnet.Dialer).ForgetSilently),
	})
}

// trickle is the time between the calls of a lightly loaded service.
const trickle = 20 * time.Millisecond

// readFor reads at a trickle for a while, and returns a func that waits for the calls.
func (f *fixture) readFor(d time.Duration, keys []string) (wait func() []timedCall) {
	return f.offer(int(d/trickle), trickle, deadline, readsOf(keys))
}

// requireServedWithinASecond expects one of the reads that start in the next
// second to succeed.
func (f *fixture) requireServedWithinASecond(keys []string) {
	f.t.Helper()
	start := time.Now()
	calls := f.readFor(time.Second, keys)()
	first := slices.IndexFunc(calls, func(c timedCall) bool { return c.err == nil })
	require.GreaterOrEqual(f.t, first, 0, "the last call got: %v", calls[len(calls)-1].err)
	requireValues(f.t, keys, calls[first].results)
	f.t.Logf("served after %v", calls[first].end.Sub(start))
}

func testServiceIsBackWithinASecondOfLostPackets(t *testing.T) {
	timeouts := map[string]time.Duration{"default timeouts": 0, "no ReadTimeout": -1}
	forEach(t, []string{"default timeouts", "no ReadTimeout"}, func(t *testing.T, name string) {
		underLoad(t, func(_ *testing.T, f *fixture) {
			keys := f.storeSmall(10)
			f.net.DropPackets(f.addr(0))
			f.readFor(time.Second, keys)
			f.net.Heal(f.addr(0))
			f.requireServedWithinASecond(keys)
		}, func(o *redis.ClusterOptions) { o.ReadTimeout = timeouts[name] })
	})
}

func testALongSilentNodeIsSkippedByHastyCallsAndAwaitedByPatientOnes(t *testing.T) {
	underLoad(t, func(t *testing.T, f *fixture) {
		sick, healthy := f.storeSmall(5), rig.KeysOn(f.cluster, 1, 1, "healthy:")
		f.do(redisbatch.Put(healthy[0], valueOf(healthy[0]), 0))
		require.NoError(t, f.cluster.Freeze(0))
		first := f.readFor(3*time.Second, sick)()[0]
		assertCause(t, context.DeadlineExceeded, first.results[0].Err)

		hasty := f.offer(10, 50*time.Millisecond, deadline, slices.Concat(readsOf(healthy), readsOf(sick), writesOf(sick, 1)))()
		slices.SortFunc(hasty, func(a, b timedCall) int { return cmp.Compare(a.took(), b.took()) })
		median := hasty[len(hasty)/2]
		assert.Less(t, median.took(), deadline/2)
		requireValues(t, healthy, median.results[:len(healthy)])
		requireAll(t, redisbatch.Failed, median.results[len(healthy):])
		assertCause(t, redisbatch.ErrSkipped, median.results[len(healthy)].Err)

		waitForPatient := f.offer(1, 0, time.Minute, readsOf(sick))
		time.Sleep(deadline)
		require.NoError(t, f.cluster.Resume(0))
		resumed := time.Now()
		f.requireServedWithinASecond(sick) // with the values that the skipped writes would have replaced
		patient := waitForPatient()[0]
		requireValues(t, sick, patient.results)
		assert.Less(t, patient.end.Sub(resumed), time.Second)
	})
}

func testUnsentWorkFollowsAFailover(t *testing.T) {
	underLoad(t, func(t *testing.T, f *fixture) {
		keys := f.storeSmall(2)
		read, written := keys[:1], keys[1:]
		require.NoError(t, f.cluster.Freeze(0))
		waitForReads := f.offer(25, trickle, time.Minute, readsOf(read))
		waitForWrite := f.offer(1, 0, time.Minute, writesOf(written, 1))
		time.Sleep(deadline)

		f.cluster.ResetCounts()
		for _, key := range keys {
			require.NoError(t, f.cluster.MoveSlot(redisbatch.Slot(key), 1))
		}
		moved := time.Now()
		for _, c := range slices.Concat(waitForWrite(), waitForReads()) {
			require.NoError(t, c.err)
			require.Less(t, c.end.Sub(moved), promptly)
		}
		require.NoError(t, f.cluster.Resume(0))
		awaitNoGoroutines(t)
		assert.Equal(t, 1, total(f.cluster.CommandCount, "set"))
	})
}

// lossesAllowed is how many calls dead idle connections may cost.
var lossesAllowed = map[string]int{"reads": 0, "writes": 1}

// checkDeadIdleConnections has kill end several idle connections to node 0, and
// then makes calls of one of the kinds in lossesAllowed.
func checkDeadIdleConnections(t *testing.T, f *fixture, kind string, budget time.Duration, kill func()) {
	keys := f.storeSmall(5)
	ops := readsOf(keys)
	if kind == "writes" {
		ops = writesOf(keys, 1)
	}
	many := rig.KeysOn(f.cluster, 0, 300, "many:")
	// Small calls get a connection of their own when a large one is in their way.
	f.net.SetLatency(f.addr(0), trickle)
	for round := 0; round < 10 && f.net.OpenConns(f.addr(0)) < 3; round++ {
		var waits []func() []timedCall
		for _, overlapping := range [][]redisbatch.Op{readsOf(many), writesOf(many, 1000), ops} {
			waits = append(waits, f.offer(2, trickle/5, time.Minute, overlapping))
		}
		for _, wait := range waits {
			require.Empty(t, failedCalls(wait()))
		}
	}
	f.net.Heal(f.addr(0))
	awaitNoGoroutines(t)
	require.Greater(t, f.net.OpenConns(f.addr(0)), lossesAllowed["writes"], "too few connections for this test")

	kill()
	var lost []error
	for range 6 {
		if err := f.timeCall(budget, ops).err; err != nil {
			lost = append(lost, err)
		}
	}
	assert.LessOrEqual(t, len(lost), lossesAllowed[kind], lost)
}

func behindABalancerThat(forgets func(d *faultnet.Dialer, addr string)) func(*testing.T) {
	return func(t *testing.T) {
		forEach(t, slices.Sorted(maps.Keys(lossesAllowed)), func(t *testing.T, kind string) {
			underLoad(t, func(t *testing.T, f *fixture) {
				checkDeadIdleConnections(t, f, kind, deadline, func() { forgets(f.net, f.addr(0)) })
			})
		})
	}
}

func TestIdleTLSConnectionsThatTheServerClosedCostNoReadAndAtMostOneWrite(t *testing.T) {
	cluster := rig.Real(t, realcluster.Config{TLS: true})
	config := cluster.TLSConfig().Clone()
	config.ServerName = "127.0.0.1"
	check := func(t *testing.T, way rig.Way, kind string) {
		faults := new(faultnet.Dialer)
		f := newFixture(t, way, cluster, nil, func(o *redis.ClusterOptions) {
			o.Dialer = func(ctx context.Context, network, addr string) (net.Conn, error) {
				conn, err := faults.Dial(ctx, network, addr)
				if err != nil {
					return nil, err
				}
				return tls.Client(conn, config), nil
			}
		})
		f.net = faults
		checkDeadIdleConnections(t, f, kind, time.Minute, func() {
			killed, err := cluster.Admin(0).ClientKillByFilter(t.Context(), "type", "normal").Result()
			require.NoError(t, err)
			require.GreaterOrEqual(t, int(killed), faults.OpenConns(f.addr(0)))
		})
	}
	for kind := range lossesAllowed {
		t.Run(kind, func(t *testing.T) { rig.EachWay(t, func(t *testing.T, way rig.Way) { check(t, way, kind) }) })
	}
}
