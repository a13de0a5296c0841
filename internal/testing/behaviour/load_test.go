package behaviour

import (
	"bytes"
	"context"
	"errors"
	"maps"
	"os"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/clustertest"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

// The tests of load run in virtual time, where the simulated link or node is the
// only bottleneck. The benchmark has the same scenarios on real servers. Node 0 is
// always the one in trouble.

func TestOverload(t *testing.T) {
	runEach(t, subtests{
		"narrow link":  testAnOverloadedLinkCarriesWritesThatFinishAndTheRestAreShed,
		"early pause":  testAPauseAtTheStartOfAnOverloadDoesNotHideIt,
		"late replies": testRepliesThatComeLateAndTogetherDoNotRaiseTheLimit,
		"slow node":    testASlowNodeWorksForCallersWhoAreStillThere,
	})
}

func TestSmallCallsBesideLargeOnes(t *testing.T) {
	runEach(t, subtests{
		"many large reads": testTinyReadsGetThroughBesideLargeOnes,
		"one large value":  testOneLargeValueDelaysNoOtherCaller,
		"abandoned reads":  testAbandonedLargeReadsDoNotHoldUpTheNextCall,
	})
}

func TestProgressIsNotFailure(t *testing.T) {
	runEach(t, subtests{
		"read":  testAReadThatMakesProgressOutlastsTheReadTimeout,
		"write": testAWriteThatMakesProgressOutlastsTheWriteTimeout,
	})
}

func TestCallersWhoLeave(t *testing.T) {
	runEach(t, subtests{
		"timeouts":      testAbandonedPipelinesCauseNoStormOfDials,
		"cancellations": testCallersWhoCancelEarlyCauseNoTopologyRequestsAndFewDials,
	})
}

type subtests = map[string]func(*testing.T)

func runEach(t *testing.T, tests subtests) {
	for _, name := range slices.Sorted(maps.Keys(tests)) {
		t.Run(name, tests[name])
	}
}

func forEach(t *testing.T, names []string, test func(t *testing.T, name string)) {
	for _, name := range names {
		t.Run(name, func(t *testing.T) { test(t, name) })
	}
}

// underLoad runs test each way in virtual time, on the in-process cluster behind faults.
func underLoad(t *testing.T, test func(t *testing.T, f *fixture), tweaks ...tweak) {
	rig.Virtual(t, func(t *testing.T, way rig.Way, cluster *clustertest.Cluster) {
		f := newFaultyFixture(t, way, cluster, nil, slices.Clone(tweaks)...)
		t.Cleanup(func() { f.net.Heal(f.addr(0)) }) // so that backlogs drain
		test(t, f)
	})
}

// A timedCall is a call that has returned.
type timedCall struct {
	results    []redisbatch.Result
	err        error
	start, end time.Time
}

func (c timedCall) took() time.Duration { return c.end.Sub(c.start) }

func (f *fixture) timeCall(budget time.Duration, ops []redisbatch.Op) timedCall {
	c := timedCall{start: time.Now()}
	ctx, cancel := context.WithTimeout(f.t.Context(), budget)
	defer cancel()
	c.results, c.err = f.Do(ctx, ops)
	c.end = time.Now()
	return c
}

// offer starts n calls at a fixed interval, however the earlier ones fare. It
// returns a func that waits for them all.
func (f *fixture) offer(n int, interval, budget time.Duration, ops []redisbatch.Op) (wait func() []timedCall) {
	calls := make([]timedCall, n)
	var all sync.WaitGroup
	f.t.Cleanup(all.Wait)
	start := time.Now()
	for i := range calls {
		time.Sleep(time.Until(start.Add(time.Duration(i) * interval)))
		all.Go(func() { calls[i] = f.timeCall(budget, ops) })
	}
	return func() []timedCall {
		all.Wait()
		return calls
	}
}

func failedCalls(calls []timedCall) []timedCall {
	return slices.DeleteFunc(slices.Clone(calls), func(c timedCall) bool { return c.err == nil })
}

func readsOf(keys []string) []redisbatch.Op {
	ops := make([]redisbatch.Op, len(keys))
	for i, key := range keys {
		ops[i] = redisbatch.Get(key)
	}
	return ops
}

func writesOf(keys []string, size int) []redisbatch.Op {
	ops, value := make([]redisbatch.Op, len(keys)), bytes.Repeat([]byte("v"), size)
	for i, key := range keys {
		ops[i] = redisbatch.Put(key, value, 0)
	}
	return ops
}

// storeSmall puts n keys on node 0, each with valueOf(key).
func (f *fixture) storeSmall(n int) []string {
	keys := rig.KeysOn(f.cluster, 0, n, "small:")
	_, err := f.PutMany(f.t.Context(), itemsOf(keys, 0))
	require.NoError(f.t, err)
	return keys
}

// storeLarge stores n values on node 0 through another client, so that the one
// under test has no hint of their size.
func (f *fixture) storeLarge(n, size int) []string {
	keys := rig.KeysOn(f.cluster, 0, n, "large:")
	for _, key := range keys {
		require.NoError(f.t, f.rdb.Set(f.t.Context(), key, make([]byte, size), 0).Err())
	}
	return keys
}

func requireLarge(t *testing.T, size int, c timedCall) {
	t.Helper()
	require.NoError(t, c.err)
	for _, result := range c.results {
		require.True(t, bytes.Equal(make([]byte, size), result.Value))
	}
}

// assertCause checks that err is retryable, and that of shed load, a skipped node
// and a timeout it is only the one wanted.
func assertCause(t *testing.T, want, err error) {
	t.Helper()
	for _, cause := range []error{redisbatch.ErrShed, redisbatch.ErrSkipped, context.DeadlineExceeded, os.ErrDeadlineExceeded} {
		assert.Equal(t, errors.Is(want, cause), errors.Is(err, cause), "is %q %q?", err, cause)
	}
	assert.True(t, redisbatch.Retryable(err), err)
}

func testAnOverloadedLinkCarriesWritesThatFinishAndTheRestAreShed(t *testing.T) {
	const capacity, keysPerCall, seconds = 25, 10, 4
	underLoad(t, func(t *testing.T, f *fixture) {
		ops := writesOf(f.storeSmall(keysPerCall), 1000)
		f.cluster.ResetCounts()
		f.net.SetBandwidth(f.addr(0), capacity*keysPerCall*1040)
		calls := f.offer(4*capacity*seconds, time.Second/(4*capacity), 1500*time.Millisecond, ops)()

		counts := map[redisbatch.Status]int{}
		var shed []redisbatch.Result
		for _, c := range calls {
			for _, result := range c.results {
				counts[result.Status]++
				if errors.Is(result.Err, redisbatch.ErrShed) {
					shed = append(shed, result)
				}
			}
		}
		t.Logf("%v, of which %d were shed", counts, len(shed))
		assert.GreaterOrEqual(t, len(calls)-len(failedCalls(calls)), capacity*seconds*8/10)
		assert.Less(t, counts[redisbatch.Unknown], len(calls)*keysPerCall/20)
		requireAll(t, redisbatch.Failed, shed)
		assertCause(t, redisbatch.ErrShed, shed[0].Err)

		f.net.Heal(f.addr(0))
		awaitNoGoroutines(t)
		assert.LessOrEqual(t, f.cluster.CommandCount(0, "set"), counts[redisbatch.OK]+counts[redisbatch.Unknown], "no Failed write ran")
	})
}

// A near node's burst is bounded, so its latency rises slowly. A pause can then pass for
// a longer route, which leaves no climb to show the overload.
func testAPauseAtTheStartOfAnOverloadDoesNotHideIt(t *testing.T) {
	const capacity, keysPerCall = 500, 10
	for _, pauseAt := range []time.Duration{100 * time.Millisecond, 140 * time.Millisecond, 180 * time.Millisecond} {
		underLoad(t, func(t *testing.T, f *fixture) {
			f.net.SetLatency(f.addr(0), 100*time.Microsecond)
			ops := writesOf(f.storeSmall(keysPerCall), 1000)
			f.net.SetBandwidth(f.addr(0), capacity*keysPerCall*1040)
			time.AfterFunc(pauseAt, func() { f.net.Stall(f.addr(0), 5*time.Millisecond) })
			assert.GreaterOrEqual(t, f.goodput(5*capacity, 200*time.Millisecond, ops), capacity*9/10, "with a pause at %v", pauseAt)
		})
	}
}

// That is how replies look after the process has been paused, as for garbage collection.
func testRepliesThatComeLateAndTogetherDoNotRaiseTheLimit(t *testing.T) {
	const capacity, keysPerCall, near = 500, 10, 100 * time.Microsecond
	underLoad(t, func(t *testing.T, f *fixture) {
		f.net.SetLatency(f.addr(0), near)
		ops := readsOf(f.storeSmall(keysPerCall))
		f.net.SetServiceTime(f.addr(0), time.Second/(capacity*keysPerCall))
		for at := 100 * time.Millisecond; at < time.Second; at += 100 * time.Millisecond {
			time.AfterFunc(at, func() { f.net.SetLatency(f.addr(0), 40*time.Millisecond) })
			time.AfterFunc(at+time.Millisecond, func() { f.net.SetLatency(f.addr(0), near) })
		}
		// The first burst, before any limit, costs a sixth of this second.
		assert.GreaterOrEqual(t, f.goodput(5*capacity, 100*time.Millisecond, ops), capacity*7/10)
	})
}

// goodput offers n calls in a second, and returns how many succeed within it.
func (f *fixture) goodput(n int, budget time.Duration, ops []redisbatch.Op) (succeeded int) {
	end := time.Now().Add(time.Second)
	for _, c := range f.offer(n, time.Second/time.Duration(n), budget, ops)() {
		if c.err == nil && c.end.Before(end) {
			succeeded++
		}
	}
	return succeeded
}

func testASlowNodeWorksForCallersWhoAreStillThere(t *testing.T) {
	const capacity, keysPerCall, seconds = 20, 4, 4
	underLoad(t, func(t *testing.T, f *fixture) {
		keys := f.storeSmall(keysPerCall)
		f.cluster.ResetCounts()
		f.net.SetServiceTime(f.addr(0), time.Second/(capacity*keysPerCall))
		calls := f.offer(6*capacity*seconds, time.Second/(6*capacity), time.Second, readsOf(keys))()

		succeeded, ran := len(calls)-len(failedCalls(calls)), f.cluster.CommandCount(0, "get")/keysPerCall
		t.Logf("%d calls succeeded, and the node ran %d", succeeded, ran)
		assert.Greater(t, succeeded, ran/2)
		assert.Greater(t, succeeded, capacity*seconds/2)
	})
}

func testTinyReadsGetThroughBesideLargeOnes(t *testing.T) {
	const size = 160 << 10
	underLoad(t, func(t *testing.T, f *fixture) {
		tiny, large := f.storeSmall(1), f.storeLarge(2, size)
		f.net.SetBandwidth(f.addr(0), 1<<20)
		waitForLarge := f.offer(12, 10*time.Millisecond, time.Minute, readsOf(large))
		calls := f.offer(50, 30*time.Millisecond, time.Second, readsOf(tiny))()
		assert.LessOrEqual(t, len(failedCalls(calls)), len(calls)/10)
		for _, c := range waitForLarge() {
			requireLarge(t, size, c)
		}
	})
}

func testOneLargeValueDelaysNoOtherCaller(t *testing.T) {
	const size = 512 << 10
	underLoad(t, func(t *testing.T, f *fixture) {
		small, large := f.storeSmall(2), f.storeLarge(1, size)
		f.net.SetBandwidth(f.addr(0), 256<<10)
		f.net.SetLatency(f.addr(0), 50*time.Millisecond) // so that calls queue up and share pipelines
		ctx, stop := context.WithCancel(t.Context())
		var callers sync.WaitGroup
		defer callers.Wait()
		defer stop()
		for range 16 {
			callers.Go(func() {
				for ctx.Err() == nil {
					c := f.timeCall(time.Minute, readsOf(small))
					if !assert.NoError(t, c.err) || !assert.Less(t, c.took(), time.Second) {
						return
					}
				}
			})
			time.Sleep(time.Millisecond)
		}
		time.Sleep(100 * time.Millisecond)
		requireLarge(t, size, f.timeCall(time.Minute, readsOf(large)))
	})
}

// timeoutsOfASecond lets a transfer of three seconds outlast them, as one of
// fifteen does the defaults.
func timeoutsOfASecond(o *redis.ClusterOptions) {
	o.ReadTimeout, o.WriteTimeout = time.Second, time.Second
}

func testAReadThatMakesProgressOutlastsTheReadTimeout(t *testing.T) {
	const size = 32 << 10
	underLoad(t, func(t *testing.T, f *fixture) {
		f.storeSmall(1)
		keys := f.storeLarge(180, size)
		f.net.SetBandwidth(f.addr(0), 2<<20)
		requireLarge(t, size, f.timeCall(time.Minute, readsOf(keys)))
		// go-redis has one timeout for a whole pipeline, so New must ask for the rest again.
		if f.way != rig.New {
			assert.Equal(t, len(keys), f.cluster.CommandCount(0, "get"), "nothing was read twice")
		}
	}, timeoutsOfASecond)
}

func testAWriteThatMakesProgressOutlastsTheWriteTimeout(t *testing.T) {
	underLoad(t, func(t *testing.T, f *fixture) {
		keys := f.storeSmall(1)
		f.net.SetBandwidth(f.addr(0), 2400<<10)
		requireAll(t, redisbatch.OK, f.timeCall(time.Minute, writesOf(keys, 6<<20)).results)
	}, timeoutsOfASecond)
}

func testAbandonedLargeReadsDoNotHoldUpTheNextCall(t *testing.T) {
	underLoad(t, func(t *testing.T, f *fixture) {
		small, large := f.storeSmall(1), f.storeLarge(1, 160<<10)
		f.net.SetBandwidth(f.addr(0), 160<<10)
		require.Len(t, failedCalls(f.offer(12, 10*time.Millisecond, deadline, readsOf(large))()), 12)
		requireValues(t, small, f.timeCall(promptly, readsOf(small)).results)
	})
}

func testAbandonedPipelinesCauseNoStormOfDials(t *testing.T) {
	forEach(t, []string{"slow", "frozen"}, func(t *testing.T, trouble string) {
		underLoad(t, func(t *testing.T, f *fixture) {
			keys := f.storeSmall(2)
			before := f.net.Dials(f.addr(0))
			if trouble == "slow" {
				f.net.SetLatency(f.addr(0), 400*time.Millisecond)
			} else {
				require.NoError(t, f.cluster.Freeze(0))
			}
			calls := f.offer(500, 4*time.Millisecond, 20*time.Millisecond, readsOf(keys))()
			require.Len(t, failedCalls(calls), len(calls))
			dials := f.net.Dials(f.addr(0)) - before
			t.Logf("%d dials", dials)
			assert.LessOrEqual(t, dials, len(calls)/10)
		})
	})
}

func testCallersWhoCancelEarlyCauseNoTopologyRequestsAndFewDials(t *testing.T) {
	underLoad(t, func(t *testing.T, f *fixture) {
		const calls = 200
		f.net.SetLatency(f.addr(0), 40*time.Millisecond)
		keys := f.storeSmall(2)
		f.requireHits(keys...)
		awaitNoGoroutines(t)
		f.cluster.ResetCounts()
		for range calls {
			ctx, cancel := context.WithCancel(t.Context())
			time.AfterFunc(5*time.Millisecond, cancel)
			_, err := f.GetMany(ctx, keys)
			require.ErrorIs(t, err, context.Canceled)
		}
		awaitNoGoroutines(t)
		assert.Positive(t, f.cluster.CommandCount(0, "get"))
		assert.Zero(t, total(f.cluster.CommandCount, "cluster"))
		assert.LessOrEqual(t, f.net.Dials(f.addr(0)), calls/10)
	})
}

func TestCallsThatShareAPipelineKeepTheirTimeouts(t *testing.T) {
	const callers = 200
	crowd := func(f *fixture, trouble func()) []timedCall {
		ops := writesOf(f.storeSmall(1), 1)
		f.net.SetLatency(f.addr(0), 5*time.Millisecond)
		f.do(ops...)
		trouble()
		return f.offer(callers, 0, time.Minute, ops)()
	}
	t.Run("slow", func(t *testing.T) {
		underLoad(t, func(t *testing.T, f *fixture) {
			assertNoneFails(t, crowd(f, func() { f.net.SetServiceTime(f.addr(0), 3*time.Second/callers) }))
		}, timeoutsOfASecond)
	})
	// The first call gets through in time, so New has no warning, and the others share one pipeline.
	t.Run("suddenly slow", func(t *testing.T) {
		underLoad(t, func(t *testing.T, f *fixture) {
			assertNoneFails(t, crowd(f, func() {
				time.AfterFunc(4*time.Millisecond, func() { f.net.SetServiceTime(f.addr(0), 3*time.Second/callers) })
			}))
		}, timeoutsOfASecond)
	})
	t.Run("frozen", func(t *testing.T) {
		underLoad(t, func(t *testing.T, f *fixture) {
			for _, c := range crowd(f, func() { require.NoError(t, f.cluster.Freeze(0)) }) {
				require.Error(t, c.err)
				require.Less(t, c.took(), 5*time.Second)
			}
		}, timeoutsOfASecond)
	})
}
