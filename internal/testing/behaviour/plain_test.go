package behaviour

import (
	"context"
	"errors"
	"fmt"
	"math"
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

// These are situations in which a client that writes each command to one
// connection and waits loses nothing, so neither may we. Package sweep searches
// between them, and plain_real_test.go repeats them on real servers.

// spreadKeys stores n keys on each of three nodes.
func (f *fixture) spreadKeys(n int) (keys []string) {
	for node := range 3 {
		keys = append(keys, rig.KeysOn(f.cluster, node, n, "spread:")...)
	}
	_, err := f.rdb.Pipelined(f.t.Context(), func(pipe redis.Pipeliner) error {
		for _, key := range keys {
			pipe.Set(f.t.Context(), key, valueOf(key), 0)
		}
		return nil
	})
	require.NoError(f.t, err)
	return keys
}

func (f *fixture) setDistance(roundTrip time.Duration) {
	for _, addr := range f.cluster.Addrs() {
		f.net.SetLatency(addr, roundTrip)
	}
}

// offerAt makes so many calls a second for a while, and waits for them.
func (f *fixture) offerAt(rate int, length, budget time.Duration, ops []redisbatch.Op) []timedCall {
	return f.offer(int(float64(rate)*length.Seconds()), time.Second/time.Duration(rate), budget, ops)()
}

// warmUp lets a Client connect. Open needs one call. go-redis needs a connection
// for each pipeline in flight, so New gets a while of the traffic to come.
func (f *fixture) warmUp(rate int, length time.Duration, ops []redisbatch.Op) {
	f.t.Helper()
	f.do(ops...)
	if f.way == rig.New {
		assertNoneFails(f.t, f.offerAt(rate, length, time.Minute, ops))
	}
}

// settle runs ops, and waits for the connections that they lead a Client to dial.
func (f *fixture) settle(ops []redisbatch.Op) {
	f.t.Helper()
	f.do(ops...)
	time.Sleep(time.Second / 2)
	f.do(ops...)
}

func assertNoneFails(t *testing.T, calls []timedCall) {
	t.Helper()
	require.NotEmpty(t, calls)
	if failed := failedCalls(calls); len(failed) > 0 {
		shed := 0
		for _, c := range failed {
			if errors.Is(c.err, redisbatch.ErrShed) {
				shed++
			}
		}
		t.Errorf("%d of %d calls failed, %d of them shed; the first began at %v and got: %v",
			len(failed), len(calls), shed, failed[0].start.Sub(calls[0].start), failed[0].err)
	}
}

// eachVerb runs test in virtual time for reads and for writes of keys on every node.
func eachVerb(t *testing.T, test func(t *testing.T, f *fixture, ops []redisbatch.Op)) {
	t.Run("reads", func(t *testing.T) {
		underLoad(t, func(t *testing.T, f *fixture) { test(t, f, readsOf(f.spreadKeys(1))) })
	})
	t.Run("writes", func(t *testing.T) {
		underLoad(t, func(t *testing.T, f *fixture) { test(t, f, writesOf(f.spreadKeys(1), 10)) })
	})
}

// stallEachSecond stalls node 0 in the middle of each of the next n seconds.
func (f *fixture) stallEachSecond(n int, length time.Duration) {
	for i := range time.Duration(n) {
		time.AfterFunc(i*time.Second+time.Second/2, func() { f.net.Stall(f.addr(0), length) })
	}
}

func TestStallsShorterThanTheDeadlineCostNoCall(t *testing.T) {
	eachVerb(t, func(t *testing.T, f *fixture, ops []redisbatch.Op) {
		f.setDistance(200 * time.Microsecond)
		f.warmUp(500, time.Second/10, ops)
		f.stallEachSecond(4, 150*time.Millisecond)
		assertNoneFails(t, f.offerAt(500, 4*time.Second, 250*time.Millisecond, ops))
	})
}

func TestStallsSendAWarmCacheToNoSource(t *testing.T) {
	underLoad(t, func(t *testing.T, f *fixture) {
		var loads atomic.Int64
		c, err := cache.New(f.Client, cache.Config[string, string]{
			Key: func(key string) string { return key }, TTL: time.Hour,
			Load: func(_ context.Context, keys []string) (map[string]string, error) {
				loads.Add(1)
				rows := map[string]string{}
				for _, key := range keys {
					rows[key] = key
				}
				return rows, nil
			},
		})
		require.NoError(t, err)
		defer c.Close()
		keys := rig.KeysOn(f.cluster, 0, 100, "cached:")
		f.setDistance(200 * time.Microsecond)
		_, err = c.GetMany(t.Context(), keys)
		require.NoError(t, err)
		time.Sleep(time.Second)
		require.EqualValues(t, 1, loads.Swap(0))

		// The cache gives a silent node half of the time that a call has.
		f.stallEachSecond(4, 150*time.Millisecond)
		var calls sync.WaitGroup
		for i := range 2000 {
			calls.Go(func() {
				ctx, cancel := context.WithTimeout(t.Context(), 500*time.Millisecond)
				defer cancel()
				value, _, err := c.Get(ctx, keys[i%len(keys)])
				assert.NoError(t, err)
				assert.Equal(t, keys[i%len(keys)], value)
			})
			time.Sleep(2 * time.Millisecond)
		}
		calls.Wait()
		assert.Zero(t, loads.Load())
	})
}

func TestAFarIdleClusterCostsNoCall(t *testing.T) {
	eachVerb(t, func(t *testing.T, f *fixture, ops []redisbatch.Op) {
		f.setDistance(150 * time.Millisecond)
		f.warmUp(200, 3*time.Second, ops)
		assertNoneFails(t, f.offerAt(200, 3*time.Second, 250*time.Millisecond, ops))
	})
}

func TestAColdClientOfAFarClusterFailsNoCallOnceItHasConnected(t *testing.T) {
	const distance, rate = 80 * time.Millisecond, 300
	// A connection takes four round trips and the slots take one, and then come
	// the other nodes' connections. go-redis goes on to fill its pools.
	connecting := map[rig.Way]time.Duration{rig.Open: 9 * distance, rig.New: 14 * distance}
	eachVerb(t, func(t *testing.T, f *fixture, ops []redisbatch.Op) {
		f.setDistance(distance)
		calls := f.offerAt(rate, 2*time.Second, 3*distance, ops)
		assertNoneFails(t, calls[int(rate*connecting[f.way].Seconds()):])
	})
}

// callers has n callers each make so many calls, one after another.
func (f *fixture) callers(n, each int, budget time.Duration, ops func(caller int) []redisbatch.Op) []timedCall {
	calls := make([]timedCall, n*each)
	var all sync.WaitGroup
	for caller := range n {
		all.Go(func() {
			for i := range each {
				calls[i*n+caller] = f.timeCall(budget, ops(caller))
			}
		})
	}
	all.Wait()
	return calls
}

// checkAFullNode has fill put node 0 over its maxclients, behind a Client that
// has made one read. Then come kinds of work that would like more connections.
func checkAFullNode(t *testing.T, f *fixture, budget time.Duration, fill func()) {
	keys, many := f.storeSmall(10), rig.KeysOn(f.cluster, 0, 200, "many:")
	f.requireHits(keys...)
	fill()
	assertNoneFails(t, f.callers(32, 20, budget, func(int) []redisbatch.Op { return readsOf(keys) }))
	kinds := [][]redisbatch.Op{readsOf(keys), writesOf(many[:2], 10), readsOf(many), writesOf(many, 500)}
	assertNoneFails(t, f.callers(8, 5, budget, func(caller int) []redisbatch.Op { return kinds[caller%len(kinds)] }))
	f.requireHits(keys...)
}

// onOpen runs test in virtual time on Open alone. It is for what go-redis's pools
// decide with New.
func onOpen(t *testing.T, test func(t *testing.T, f *fixture), tweaks ...tweak) {
	rig.Bubble(t, func(t *testing.T) { test(t, newFaultyFixture(t, rig.Open, rig.Fake(t, 3), nil, tweaks...)) })
}

func TestANodeAtMaxclientsIsServedOnTheConnectionsThatWork(t *testing.T) {
	at := func(distance time.Duration) func(*testing.T, *fixture) {
		return func(t *testing.T, f *fixture) {
			f.setDistance(distance)
			checkAFullNode(t, f, deadline, func() { f.net.SetMaxClients(f.addr(0), max(f.net.OpenConns(f.addr(0))-2, 0)) })
		}
	}
	t.Run("near", func(t *testing.T) { underLoad(t, at(time.Millisecond)) })
	// With New, a call would wait a round trip for each pipeline ahead of it on the one connection.
	t.Run("far", func(t *testing.T) { onOpen(t, at(60*time.Millisecond)) })
}

// A fleet is the Clients of many processes.
type fleet []*fixture

// newFleet returns n Clients that have each run ops.
func newFleet(t *testing.T, n int, ops []redisbatch.Op, connect func() rig.Batch) (all fleet) {
	for range n {
		f := &fixture{Batch: connect(), t: t}
		f.do(ops...)
		all = append(all, f)
	}
	return all
}

// offer has each Client make seven calls a second for a while, out of step with the others.
func (all fleet) offer(length, budget time.Duration, ops []redisbatch.Op) []timedCall {
	const rate = 7
	calls := make([]timedCall, int(float64(rate*len(all))*length.Seconds()))
	var running sync.WaitGroup
	start := time.Now()
	for i := range calls {
		time.Sleep(time.Until(start.Add(length * time.Duration(i) / time.Duration(len(calls)))))
		running.Go(func() { calls[i] = all[i%len(all)].timeCall(budget, ops) })
	}
	running.Wait()
	return calls
}

func dialsTo(net *faultnet.Dialer, addrs []string) (dials []int) {
	for _, addr := range addrs {
		dials = append(dials, net.Dials(addr))
	}
	return dials
}

// go-redis dials for each pipeline that it has no connection for, so this holds
// only for Open. A smaller fleet gets servers that are slower in proportion.
func TestOneStallStartsNoStormInAFleet(t *testing.T) {
	clients := atScale(200, 40)
	onOpen(t, func(t *testing.T, f *fixture) {
		ops, addrs := readsOf(f.spreadKeys(1)), f.cluster.Addrs()
		f.setDistance(time.Millisecond)
		for _, addr := range addrs { // a third busy, and with the handshake of TLS
			f.net.SetServiceTime(addr, 50*time.Millisecond/time.Duration(clients))
			f.net.SetHandshakeCost(addr, 400*time.Millisecond/time.Duration(clients))
		}
		all := newFleet(t, clients, ops, func() rig.Batch { return rig.Open.On(t, f.cluster, nil, rig.Via(f.net.Dial)) })
		time.Sleep(time.Second)
		before := dialsTo(f.net, addrs)
		f.cluster.ResetCounts()

		f.stallEachSecond(1, 400*time.Millisecond)
		assertNoneFails(t, all.offer(3*time.Second, time.Second, ops))
		after := dialsTo(f.net, addrs)
		assert.LessOrEqual(t, after[0]-before[0], clients, "dials to the node that stalled")
		assert.Equal(t, before[1:], after[1:], "dials to the healthy nodes")
		assert.LessOrEqual(t, total(f.cluster.CommandCount, "cluster"), clients, "topology requests")
	})
}

func TestAPauseCostsNoConnection(t *testing.T) {
	eachVerb(t, func(t *testing.T, f *fixture, ops []redisbatch.Op) {
		closed := func() int { return f.net.Dials(f.addr(0)) - f.net.OpenConns(f.addr(0)) }
		f.setDistance(2 * time.Millisecond)
		assertNoneFails(t, f.offerAt(2000, time.Second/10, time.Second, ops))
		closedBefore, dialsBefore := closed(), f.net.Dials(f.addr(0))

		f.stallEachSecond(1, 80*time.Millisecond)
		assertNoneFails(t, f.offerAt(25, time.Second, time.Second, ops)) // so few that most connections are idle
		assert.Equal(t, closedBefore, closed(), "connections closed")
		if f.way == rig.Open {
			assert.LessOrEqual(t, f.net.Dials(f.addr(0))-dialsBefore, 1, "dials")
		}
	})
}

func TestTheLongestDurationMeansNever(t *testing.T) {
	const never = math.MaxInt64
	for name, option := range map[string]tweak{
		"ReadTimeout":     func(o *redis.ClusterOptions) { o.ReadTimeout = never },
		"WriteTimeout":    func(o *redis.ClusterOptions) { o.WriteTimeout = never },
		"DialTimeout":     func(o *redis.ClusterOptions) { o.DialTimeout = never },
		"ConnMaxIdleTime": func(o *redis.ClusterOptions) { o.ConnMaxIdleTime = never },
		"ConnMaxLifetime": func(o *redis.ClusterOptions) { o.ConnMaxLifetime = never },
	} {
		t.Run(name, func(t *testing.T) {
			underLoad(t, func(t *testing.T, f *fixture) {
				keys := f.spreadKeys(1)
				f.setDistance(20 * time.Millisecond)
				for _, ops := range [][]redisbatch.Op{readsOf(keys), writesOf(keys, 10), writesOf(keys[:1], 3<<20)} {
					assertNoneFails(t, f.offerAt(10, time.Second/5, promptly, ops))
				}
				f.net.Stall(f.addr(0), time.Second)
				assert.NoError(t, f.timeCall(promptly, readsOf(keys[:1])).err)
				if f.way == rig.Open { // go-redis's own ConnMaxLifetime overflows
					assert.Equal(t, f.net.Dials(f.addr(1)), f.net.OpenConns(f.addr(1)), "no connection expired")
				}
			}, option)
		})
	}
}

func TestAnOverloadedNodeSpendsItsCapacityOnCallsThatSucceed(t *testing.T) {
	const capacity, length, size = 200, 2 * time.Second, 1000
	narrow := func(f *fixture) { f.net.SetBandwidth(f.addr(0), capacity*(size+40)) }
	slow := func(f *fixture) { f.net.SetServiceTime(f.addr(0), time.Second/capacity) }
	for _, c := range []struct {
		name  string
		limit func(*fixture)
		write bool
	}{{"link/reads", narrow, false}, {"link/writes", narrow, true}, {"node/reads", slow, false}, {"node/writes", slow, true}} {
		for _, load := range []float64{1.2, 2, 5} {
			t.Run(fmt.Sprint(c.name, "/", load), func(t *testing.T) {
				underLoad(t, func(t *testing.T, f *fixture) {
					keys := f.storeLarge(1, size)
					ops := readsOf(keys)
					if c.write {
						ops = writesOf(keys, size)
					}
					f.setDistance(time.Millisecond)
					f.warmUp(5*capacity, time.Second/20, ops)
					c.limit(f)
					calls := f.offerAt(int(load*capacity), length, deadline, ops)
					succeeded := 0
					for _, c := range calls {
						if c.err == nil && c.end.Sub(calls[0].start) <= length {
							succeeded++
						}
					}
					assert.GreaterOrEqual(t, float64(succeeded), 0.9*capacity*length.Seconds())
				})
			})
		}
	}
}

func TestHealthyTrafficTakesAtMostSixConnectionsToANode(t *testing.T) {
	for _, distance := range []time.Duration{0, time.Millisecond, 100 * time.Millisecond} {
		t.Run(distance.String(), func(t *testing.T) {
			onOpen(t, func(t *testing.T, f *fixture) {
				small, many, large := f.spreadKeys(2), f.spreadKeys(200), f.storeLarge(2, 256<<10)
				f.setDistance(distance)
				f.net.SetBandwidth(f.addr(0), 100<<20)
				kinds := [][]redisbatch.Op{
					readsOf(small), writesOf(small, 10), readsOf(many), writesOf(many, 10), readsOf(large), writesOf(large, 256<<10),
					append(readsOf(small[:3]), writesOf(small[3:], 10)...),
				}
				check := func(after string, calls []timedCall) {
					assertNoneFails(t, calls)
					for _, addr := range f.cluster.Addrs() {
						require.LessOrEqual(t, f.net.Dials(addr), 6, "after "+after)
					}
				}
				for _, ops := range kinds {
					check("one kind", f.offer(8, distance/8+time.Microsecond, time.Minute, ops)())
				}
				check("every kind at once", f.callers(4*len(kinds), 2, time.Minute, func(caller int) []redisbatch.Op { return kinds[caller%len(kinds)] }))
				check("a steady stream", f.offerAt(2000, time.Second/5, time.Minute, kinds[0]))
			})
		})
	}
}
