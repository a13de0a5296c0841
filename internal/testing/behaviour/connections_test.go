package behaviour

import (
	"context"
	"fmt"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/cache"
	"github.com/redisbatch/redisbatch/internal/testing/faultnet"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

// In these tests, one caller's trouble must fail no other caller's calls.

// meanwhile runs work again and again, with a pause between, until stop is called.
func meanwhile(pause time.Duration, work func()) (stop func()) {
	var (
		stopped atomic.Bool
		worker  sync.WaitGroup
	)
	worker.Go(func() {
		for ; !stopped.Load(); time.Sleep(pause) {
			work()
		}
	})
	return func() {
		stopped.Store(true)
		worker.Wait()
	}
}

// pausableOps are ops that wait while a server pauses writes.
var pausableOps = map[string]func(keys []string) []redisbatch.Op{
	"a put":       func(keys []string) []redisbatch.Op { return writesOf(keys, 10) },
	"a large put": func(keys []string) []redisbatch.Op { return writesOf(keys, 100<<10) },
	"GetWithTTL":  func(keys []string) []redisbatch.Op { return []redisbatch.Op{redisbatch.GetWithTTL(keys[0])} },
}

// checkReadsDuringAPause makes 500 calls a second, of which one in twenty is paused.
func checkReadsDuringAPause(t *testing.T, f *fixture, paused []redisbatch.Op, length, budget time.Duration, pause func()) {
	keys := f.storeSmall(1)
	assertNoneFails(t, f.offerAt(500, length/4, patiently, readsOf(keys)))
	pause()
	var others sync.WaitGroup
	defer others.Wait()
	defer meanwhile(40*time.Millisecond, func() {
		others.Go(func() { assert.Error(t, f.timeCall(100*time.Millisecond, paused).err, "it is paused") })
	})()
	assertNoneFails(t, f.offerAt(475, length, budget, readsOf(keys)))
}

func TestAPauseOfWritesFailsNoRead(t *testing.T) {
	for name, opsOf := range pausableOps {
		for _, distance := range []time.Duration{0, 2 * time.Millisecond, 30 * time.Millisecond} {
			t.Run(fmt.Sprint(name, "/", distance), func(t *testing.T) {
				underLoad(t, func(t *testing.T, f *fixture) {
					if f.way == rig.New && distance > 10*time.Millisecond {
						t.Skip("go-redis gives a paused write any connection, and a read then waits for a dial")
					}
					f.setDistance(distance)
					ops := opsOf(rig.KeysOn(f.cluster, 0, 1, "paused:"))
					checkReadsDuringAPause(t, f, ops, 2*time.Second, 100*time.Millisecond, func() { f.net.PauseWrites(f.addr(0)) })
					if f.way == rig.Open {
						assert.LessOrEqual(t, f.net.Dials(f.addr(0)), 8)
					}
				})
			})
		}
	}
}

// The write cannot wait for a dial, so it takes the only connection, and the reads get the next.
func TestAFarClientWhoseFirstWriteIsPausedLosesReadsOnlyDuringOneDial(t *testing.T) {
	const distance = 30 * time.Millisecond
	onOpen(t, func(t *testing.T, f *fixture) {
		keys := rig.KeysOn(f.cluster, 0, 1, "key:")
		f.setDistance(distance)
		f.settle(readsOf(keys))
		f.net.PauseWrites(f.addr(0))
		defer meanwhile(0, func() { f.timeCall(2*distance, writesOf(keys, 1)) })()
		calls := f.offerAt(1000, time.Second, 2*distance, readsOf(keys))
		assertNoneFails(t, calls[4*distance/time.Millisecond:])
	})
}

func TestARealPauseOfWritesFailsNoRead(t *testing.T) {
	timeouts := unlessFullScale(t)
	for name, opsOf := range pausableOps {
		t.Run(name, func(t *testing.T) {
			rig.EachWay(t, func(t *testing.T, way rig.Way) {
				cluster := rig.SharedReal(t)
				f := newFixture(t, way, cluster, nil, timeouts, addUser(t, cluster, "~* "+documentedACL))
				admin := cluster.Admin(0)
				defer func() { assert.NoError(t, admin.ClientUnpause(t.Context()).Err()) }()
				ops, length := opsOf(rig.KeysOn(cluster, 0, 1, "paused:")), atScale(2*time.Second, time.Second/5)
				checkReadsDuringAPause(t, f, ops, length, atScale(100*time.Millisecond, patiently), func() {
					require.NoError(t, admin.Do(t.Context(), "client", "pause", time.Hour.Milliseconds(), "write").Err())
				})
			})
		})
	}
}

// checkALossyProxy has a proxy accept connections to node 0 but drop their bytes for a while.
// They stay dead. It returns how long after that the first read succeeds.
func checkALossyProxy(t *testing.T, way rig.Way, cluster rig.Cluster, outage time.Duration, tweaks ...tweak) time.Duration {
	var dropping atomic.Bool
	faults, addr := &faultnet.Dialer{Base: cluster.Dial}, cluster.Addrs()[0]
	f := newFixture(t, way, cluster, nil, append(tweaks, rig.Via(func(ctx context.Context, network, to string) (net.Conn, error) {
		conn, err := faults.Dial(ctx, network, to)
		if to == addr && dropping.Load() {
			faults.ForgetSilently(addr)
		}
		return conn, err
	}))...)
	keys := f.storeSmall(1)
	f.readFor(5*trickle, keys)()
	dropping.Store(true)
	faults.ForgetSilently(addr)
	f.readFor(outage, keys)
	dropping.Store(false)
	healed := time.Now()
	for f.timeCall(deadline/4, readsOf(keys)).err != nil {
		require.Less(t, time.Since(healed), patiently)
		time.Sleep(trickle)
	}
	return time.Since(healed)
}

func TestServiceIsBackWithinASecondOfAProxyThatDroppedBytes(t *testing.T) {
	for _, outage := range []time.Duration{300 * time.Millisecond, time.Second, 3 * time.Second, 12 * time.Second} {
		t.Run(outage.String(), func(t *testing.T) {
			eachWayInBubble(t, func(t *testing.T, way rig.Way) {
				assert.Less(t, checkALossyProxy(t, way, rig.Fake(t, 3), outage), time.Second)
			})
		})
	}
}

// No timeout ends the dead handshakes here, so only another dial can bring the node back.
func TestARealServerIsBackAfterAProxyDroppedItsBytes(t *testing.T) {
	timeouts := unlessFullScale(t)
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		assert.Less(t, checkALossyProxy(t, way, rig.SharedReal(t), time.Second, timeouts), atScale(time.Second, patiently))
	})
}

func TestLargeReadsThatSucceedAloneSucceedTogether(t *testing.T) {
	if testing.Short() {
		t.Skip("moves a gigabyte")
	}
	const callers, each = 16, 20 << 20
	for _, values := range []int{500, 1} {
		t.Run(fmt.Sprint(values, " values"), func(t *testing.T) {
			rig.EachWay(t, func(t *testing.T, way rig.Way) {
				cluster := rig.SharedReal(t)
				f := newFixture(t, way, cluster, nil, rig.Unhurried)
				large, small := f.storeLarge(values, each/values), f.storeSmall(1)
				require.NoError(t, cluster.Admin(0).ConfigSet(t.Context(), "client-output-buffer-limit", "normal 32mb 0 0").Err())
				for caller := range 8 {
					ops := [][]redisbatch.Op{writesOf(rig.KeysOn(cluster, 0, 1, "written:"), 10), readsOf(small)}[caller%2]
					defer meanwhile(5*time.Millisecond, func() { assert.NoError(t, f.timeCall(patiently, ops).err) })()
				}
				var readers sync.WaitGroup
				for range callers {
					readers.Go(func() {
						c := f.timeCall(patiently, readsOf(large))
						assert.NoError(t, c.err)
						assert.False(t, slices.ContainsFunc(c.results, func(r redisbatch.Result) bool { return len(r.Value) != each/values }))
					})
				}
				readers.Wait()
			})
		})
	}
}

func TestALargeReplyToAWriteFailsNoOtherWrite(t *testing.T) {
	const size = 1 << 20 // which takes 400 ms
	check := func(t *testing.T, f *fixture, headStart time.Duration, ops []redisbatch.Op) {
		getex := []redisbatch.Op{redisbatch.Command("GETEX", f.storeLarge(1, size)[0], "EX", 1000)}
		f.storeSmall(1)
		f.setDistance(2 * time.Millisecond)
		f.net.SetBandwidth(f.addr(0), size*5/2)
		defer meanwhile(0, func() { assert.NoError(t, f.timeCall(time.Minute, getex).err) })()
		time.Sleep(headStart)
		assertNoneFails(t, f.offerAt(1000, time.Second, deadline, ops))
	}
	t.Run("puts", func(t *testing.T) {
		underLoad(t, func(t *testing.T, f *fixture) { check(t, f, 0, writesOf(rig.KeysOn(f.cluster, 0, 1, "put:"), 10)) })
	})
	// These share a lane with GETEX until its first reply has shown its size.
	t.Run("commands", func(t *testing.T) {
		underLoad(t, func(t *testing.T, f *fixture) {
			check(t, f, 10*time.Millisecond, []redisbatch.Op{redisbatch.Command("INCR", rig.KeysOn(f.cluster, 0, 1, "counter:")[0])})
		})
	})
}

func TestAValueThatTheServerHangsUpOnLeavesNoOtherWriteUnknown(t *testing.T) {
	timeouts := unlessFullScale(t)
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		cluster := rig.SharedReal(t)
		f := newFaultyFixture(t, way, cluster, nil, timeouts)
		keys := rig.KeysOn(cluster, 0, 3, "key:")
		require.NoError(t, cluster.Admin(0).ConfigSet(t.Context(), "proto-max-bulk-len", "1mb").Err())
		f.net.SetLatency(f.addr(0), 10*time.Millisecond)
		for _, ops := range [][]redisbatch.Op{{redisbatch.Increment(keys[0], 1, 0)}, writesOf(keys[1:2], 100<<10)} {
			for range 2 {
				defer meanwhile(time.Millisecond, func() { assert.NoError(t, f.timeCall(patiently, ops).err) })()
			}
		}
		for range 4 {
			require.Error(t, f.timeCall(patiently, writesOf(keys[2:], 2<<20)).err)
		}
	})
}

// With New, each pipeline takes another of go-redis's dead connections.
func TestConnectionsDroppedWhileIdleCostNoReadAndOnePipelineOfWritesAtAnyRate(t *testing.T) {
	for _, budget := range []time.Duration{50 * time.Millisecond, 500 * time.Millisecond} {
		for _, distance := range []time.Duration{0, time.Millisecond} {
			t.Run(fmt.Sprint(budget, "/", distance), func(t *testing.T) {
				onOpen(t, func(t *testing.T, f *fixture) {
					reads, writes := readsOf(f.storeSmall(1)), writesOf(rig.KeysOn(f.cluster, 0, 1, "written:"), 10)
					f.setDistance(distance)
					mix := func() (failedReads, failedWrites int) {
						var writer sync.WaitGroup
						writer.Go(func() { failedWrites = len(failedCalls(f.offerAt(500, time.Second, budget, writes))) })
						failedReads = len(failedCalls(f.offerAt(500, time.Second, budget, reads)))
						writer.Wait()
						return failedReads, failedWrites
					}
					mix()
					time.Sleep(6 * time.Minute)
					f.net.ForgetSilently(f.addr(0))
					failedReads, failedWrites := mix()
					assert.Zero(t, failedReads)
					assert.Equal(t, 1, failedWrites)
				})
			})
		}
	}
}

// A balancer resets a connection that it has forgotten only when that is written to, and one
// that awaits a large reply is not.
func TestAResetOfOneConnectionFindsOutTheOthersThatAreBusy(t *testing.T) {
	onOpen(t, func(t *testing.T, f *fixture) {
		const distance = 100 * time.Millisecond
		keys := f.storeSmall(200)
		f.setDistance(distance)
		for range 5 {
			require.NoError(t, f.timeCall(patiently, readsOf(keys[:1])).err)
			require.NoError(t, f.timeCall(patiently, readsOf(keys)).err)
		}
		waitForLarge := f.offer(1, 0, patiently, readsOf(keys))
		time.Sleep(distance / 10)
		f.net.ForgetAndReset(f.addr(0))
		require.NoError(t, f.timeCall(patiently, readsOf(keys[:1])).err)
		large := waitForLarge()[0]
		require.NoError(t, large.err)
		assert.Less(t, large.took(), 6*distance, "two dials and the read")
	})
}

func TestACallWithNoDeadlineWaitsForAFrozenNodeForTwoReadTimeouts(t *testing.T) {
	for _, frozenFor := range []time.Duration{0, 300 * time.Millisecond, 2 * time.Second, 7 * time.Second} {
		t.Run(frozenFor.String(), func(t *testing.T) {
			underLoad(t, func(t *testing.T, f *fixture) {
				keys := f.storeSmall(1)
				require.NoError(t, f.cluster.Freeze(0))
				f.readFor(frozenFor, keys)
				var calls sync.WaitGroup
				for _, ops := range [][]redisbatch.Op{readsOf(keys), writesOf(keys, 1)} {
					calls.Go(func() {
						start := time.Now()
						_, err := f.Do(t.Context(), ops)
						assert.Error(t, err)
						assert.Less(t, time.Since(start), 10*time.Second+time.Second/4)
					})
				}
				calls.Wait()
			})
		})
	}
}

func TestACacheLoadsAtOnceBesideASingleServerThatHasLongBeenFrozen(t *testing.T) {
	eachWayInBubble(t, func(t *testing.T, way rig.Way) {
		server := startScripted(t, forwardTo(t, startMiniredis(t).addr))
		f := newSingleFixture(t, way, server.addr, nil)
		c, err := cache.New(f.Client, cache.Config[string, string]{
			Key: func(key string) string { return key }, TTL: time.Hour,
			Load: func(_ context.Context, keys []string) (map[string]string, error) {
				return map[string]string{keys[0]: keys[0]}, nil
			},
		})
		require.NoError(t, err)
		defer c.Close()
		get := func(key string) time.Duration {
			start := time.Now()
			value, _, err := c.Get(t.Context(), key)
			require.NoError(t, err)
			require.Equal(t, key, value)
			return time.Since(start)
		}
		get("warm")
		defer server.freeze()()
		assert.GreaterOrEqual(t, get("first"), 2*time.Second)
		for i := range 20 {
			time.Sleep(time.Second)
			assert.Less(t, get(fmt.Sprint(i)), deadline, "after %d s", 3+i)
		}
	})
}

func TestTheOnlyConnectionThatIsAllowedIsReplacedOnceItIsDead(t *testing.T) {
	onOpen(t, func(t *testing.T, f *fixture) {
		keys := f.storeSmall(1)
		f.net.ForgetSilently(f.addr(0))
		require.Error(t, f.timeCall(deadline, readsOf(keys)).err)
		time.Sleep(time.Second)
		assert.NoError(t, f.timeCall(deadline, readsOf(keys)).err)
	}, func(o *redis.ClusterOptions) { o.MaxActiveConns = 1 })
}
