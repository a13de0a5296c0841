package behaviour

import (
	"bytes"
	"context"
	"errors"
	"runtime"
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/clustertest"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

func requireNodeError(t *testing.T, addr string, results []redisbatch.Result) {
	t.Helper()
	for _, result := range results {
		require.Contains(t, []redisbatch.Status{redisbatch.Failed, redisbatch.Unknown}, result.Status)
		var nodeErr *redisbatch.NodeError
		require.ErrorAs(t, result.Err, &nodeErr)
		require.Equal(t, addr, nodeErr.Addr)
		require.True(t, redisbatch.Retryable(result.Err), result.Err)
	}
}

func TestASickNodeFailsOnlyItsOwnItemsAndTheContextRules(t *testing.T) {
	for name, sicken := range map[string]func(rig.Cluster, int) error{"frozen": rig.Cluster.Freeze, "killed": rig.Cluster.Stop} {
		t.Run(name, func(t *testing.T) {
			rig.Virtual(t, func(t *testing.T, way rig.Way, cluster *clustertest.Cluster) {
				f := newFixture(t, way, cluster, nil)
				sick := rig.KeysOn(f.cluster, 0, 100, "secret:")
				healthy := slices.Concat(rig.KeysOn(f.cluster, 1, 100, "secret:"), rig.KeysOn(f.cluster, 2, 100, "secret:"))
				keys := slices.Concat(sick, healthy)
				f.store(keys...)
				require.NoError(t, sicken(f.cluster, 0))
				start := time.Now()
				requireEndedBy := func(err, end error) {
					if name == "killed" && !errors.Is(err, end) {
						end = syscall.ECONNREFUSED // its attempts can run out first
					}
					require.ErrorIs(t, err, end)
				}

				results, err := f.GetMany(within(t, deadline), keys)
				requireEndedBy(err, context.DeadlineExceeded)
				assert.ErrorContains(t, err, f.addr(0))
				assert.NotContains(t, err.Error(), "secret")
				requireAll(t, redisbatch.Failed, results[:100])
				requireNodeError(t, f.addr(0), results[:100])
				requireValues(t, healthy, results[100:])

				ctx, cancel := context.WithCancel(t.Context())
				defer time.AfterFunc(deadline, cancel).Stop()
				results, err = f.PutMany(ctx, itemsOf(keys, 0))
				requireEndedBy(err, context.Canceled)
				requireNodeError(t, f.addr(0), results[:100])
				requireAll(t, redisbatch.OK, results[100:])
				assert.LessOrEqual(t, time.Since(start), 2*deadline)
			})
		})
	}
}

// The call ends when the healthy nodes have answered, however long they take.
func TestARealNodeThatIsFrozenAndThenKilledFailsOnlyItsOwnItems(t *testing.T) {
	t.Parallel()
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		t.Parallel()
		cluster := rig.SharedReal(t)
		sick := rig.KeysOn(cluster, 0, 100, "key:")
		healthy := slices.Concat(rig.KeysOn(cluster, 1, 100, "key:"), rig.KeysOn(cluster, 2, 100, "key:"))
		keys := slices.Concat(sick, healthy)
		var (
			served int
			leave  context.CancelFunc
		)
		f := newFixture(t, way, cluster, &redisbatch.Options{Hooks: redisbatch.Hooks{Exchange: func(_ context.Context, info redisbatch.ExchangeInfo) {
			if served += info.Statuses.OK; leave != nil && served == len(healthy) {
				leave()
			}
		}}}, noDialRetries)
		f.store(keys...)

		require.NoError(t, cluster.Freeze(0))
		ctx, cancel := context.WithCancel(within(t, patiently))
		defer cancel()
		served, leave = 0, cancel
		results, err := f.GetMany(ctx, keys)
		require.ErrorIs(t, err, context.Canceled)
		requireAll(t, redisbatch.Failed, results[:100])
		requireNodeError(t, f.addr(0), results[:100])
		requireValues(t, healthy, results[100:])

		require.NoError(t, cluster.Stop(0))
		results, err = f.PutMany(within(t, patiently), itemsOf(keys, 0))
		require.ErrorIs(t, err, syscall.ECONNREFUSED)
		requireNodeError(t, f.addr(0), results[:100])
		requireAll(t, redisbatch.OK, results[100:])

		require.NoError(t, cluster.Restart(0))
		assert.True(t, rig.Eventually(func() bool {
			_, err := f.PutMany(t.Context(), itemsOf(keys, 0))
			return err == nil
		}), "the node is used again")
	})
}

func TestTheFirstCallKeepsItsDeadlineWhenEveryNodeIsFrozen(t *testing.T) {
	virtual(t, func(t *testing.T, f *fixture) {
		for node := range 3 {
			require.NoError(t, f.cluster.Freeze(node))
		}
		start := time.Now()
		results, err := f.PutMany(within(t, deadline), itemsOf(keysOf("key:", 10), 0))
		assert.Equal(t, deadline, time.Since(start))
		require.ErrorIs(t, err, context.DeadlineExceeded)
		requireAll(t, redisbatch.Failed, results)
	})
}

func noDialRetries(o *redis.ClusterOptions) { o.DialerRetries = 1 }

func TestADeadNodeIsReportedAndUsedAgainOnceItIsBack(t *testing.T) {
	rig.Virtual(t, func(t *testing.T, way rig.Way, cluster *clustertest.Cluster) {
		var log exchangeLog
		f := newFixture(t, way, cluster, &redisbatch.Options{MaxKeysPerPipeline: 10, Hooks: log.hooks()}, noDialRetries)
		keys := rig.KeysOn(cluster, 0, 1000, "key:")
		f.store(keys...)
		require.NoError(t, cluster.Stop(0))
		log.take()

		results, err := f.PutMany(t.Context(), itemsOf(keys, 0))
		require.ErrorContains(t, err, "connection refused")
		requireAll(t, redisbatch.Failed, results)
		requireNodeError(t, f.addr(0), results)
		assert.LessOrEqual(t, len(log.take()), 16, "the backlog does not find out a chunk at a time")

		require.NoError(t, cluster.Restart(0))
		require.Eventually(t, func() bool {
			_, err := f.PutMany(t.Context(), itemsOf(keys, 0))
			return err == nil
		}, 10*time.Second, 50*time.Millisecond)
	})
}

func TestAWriteWhoseReplyIsLostIsUnknownAndRanOnce(t *testing.T) {
	eachStill(t, func(t *testing.T, way rig.Way, cluster rig.Cluster) {
		f := newFaultyFixture(t, way, cluster, &redisbatch.Options{MaxAttempts: 5}, func(o *redis.ClusterOptions) { o.MaxRetries = 3 })
		f.store("{t}warm")
		cluster.ResetCounts()
		f.net.CutAfterRead(f.addr(cluster.NodeOf("t")), 0)

		results, err := f.Do(t.Context(), []redisbatch.Op{
			redisbatch.PutIfAbsent("{t}lock", []byte("mine"), 0), redisbatch.Get("{t}warm"), redisbatch.Command("APPEND", "{t}lock", "!"), redisbatch.Get("{t}lock"),
		})
		var batchErr *redisbatch.BatchError
		require.ErrorAs(t, err, &batchErr)
		assert.Equal(t, [2]int{1, 2}, [2]int{batchErr.Failed, batchErr.Unknown})
		assert.Equal(t, []redisbatch.Status{redisbatch.Unknown, redisbatch.OK, redisbatch.Unknown, redisbatch.Failed}, statuses(results), "only the read of another key is retried")
		assert.ErrorContains(t, results[3].Err, "an earlier write to the key")
		assert.Equal(t, 1, total(cluster.CommandCount, "set"))
		assert.Contains(t, []string{"mine", "mine!"}, f.rdb.Get(t.Context(), "{t}lock").Val())
	})
}

func TestStatusesAreTrueWhenALargeWriteIsCut(t *testing.T) {
	eachStill(t, func(t *testing.T, way rig.Way, cluster rig.Cluster) {
		f := newFaultyFixture(t, way, cluster, &redisbatch.Options{MaxAttempts: 1})
		for prefix, cut := range map[string]func(){
			"request:": func() { f.net.CutAfterWrite(f.addr(0), 300_000) },
			"reply:":   func() { f.net.CutAfterRead(f.addr(0), 1002) },
		} {
			keys := rig.KeysOn(cluster, 0, 900, prefix)
			items := itemsOf(keys, time.Hour)
			for i := range items {
				items[i].Value = bytes.Repeat(items[i].Value, 50)
			}
			f.store(rig.KeysOn(cluster, 0, 200, "warm:")...)
			cut()
			results, err := f.PutMany(t.Context(), items)
			require.Error(t, err)
			// Every write that arrived whole may have been answered by the time of a cut in the request.
			want := map[string][]redisbatch.Status{"request:": {redisbatch.Failed}, "reply:": {redisbatch.OK, redisbatch.Unknown}}
			assert.Subset(t, slices.Compact(statuses(results)), want[prefix], err)
			assert.NotEqual(t, redisbatch.Failed, results[0].Status, "it was sent before the cut")

			stored, err := f.GetMany(t.Context(), keys)
			require.NoError(t, err)
			for i, result := range results {
				if result.Status == redisbatch.OK || stored[i].Status == redisbatch.OK {
					require.NotEqual(t, redisbatch.Failed, result.Status)
					require.Equal(t, items[i].Value, stored[i].Value)
				}
			}
		}
	})
}

func TestAReadCutAtAnyByteIsRetried(t *testing.T) {
	rig.Virtual(t, func(t *testing.T, way rig.Way, cluster *clustertest.Cluster) {
		f := newFaultyFixture(t, way, cluster, &redisbatch.Options{RetryBackoff: time.Microsecond})
		addr := f.addr(cluster.NodeOf("t"))
		f.store("{t}a", "{t}b")
		for offset := range 70 {
			f.net.CutAfterRead(addr, offset)
			results := f.do(redisbatch.Get("{t}a"), redisbatch.Get("{t}missing"), redisbatch.Get("{t}b"), redisbatch.GetWithTTL("{t}a"))
			requireValues(t, []string{"{t}a", "{t}b", "{t}a"}, []redisbatch.Result{results[0], results[2], results[3]})
			requireAll(t, redisbatch.NotFound, results[1:2])
			require.Equal(t, offset+1, f.net.Cuts(addr))
			f.awaitIdle()
		}
	})
}

func TestADeadlineDuringBackoffKeepsTheAnswers(t *testing.T) {
	rig.Virtual(t, func(t *testing.T, way rig.Way, cluster *clustertest.Cluster) {
		f := newFaultyFixture(t, way, cluster, &redisbatch.Options{RetryBackoff: time.Minute})
		keys := slices.Concat(rig.KeysOn(cluster, 0, 5, "key:"), rig.KeysOn(cluster, 1, 5, "key:"))
		f.store(keys...)
		f.net.CutAfterRead(f.addr(0), midReply)

		results, err := f.GetMany(within(t, deadline), keys)
		require.ErrorIs(t, err, context.DeadlineExceeded)
		assert.ErrorContains(t, err, "while waiting to try again after")
		requireNodeError(t, f.addr(0), results[:5])
		requireValues(t, keys[5:], results[5:])
	})
}

func TestTheCallerMayOverwriteItsSlicesAfterATimeout(t *testing.T) {
	virtual(t, func(t *testing.T, f *fixture) {
		keys := rig.KeysOn(f.cluster, 0, 64, "key:")
		items := make([]redisbatch.Item, len(keys))
		for i := range items {
			items[i] = redisbatch.Item{Key: keys[i], Value: bytes.Repeat([]byte("a"), 256<<10)}
		}
		_, err := f.PutMany(t.Context(), items) // opens the connections
		require.NoError(t, err)
		_, err = f.DeleteMany(t.Context(), keys)
		require.NoError(t, err)
		require.NoError(t, f.cluster.Freeze(0))

		results, err := f.PutMany(within(t, deadline), items)
		require.Error(t, err)
		require.Contains(t, statuses(results), redisbatch.Unknown)
		require.Contains(t, statuses(results), redisbatch.Failed)
		returned := slices.Clone(results)
		for i := range items {
			clear(items[i].Value)
			items[i].Key = "overwritten"
		}
		require.NoError(t, f.cluster.Resume(0))
		awaitNoGoroutines(t)

		assert.Equal(t, returned, results)
		stored, err := f.GetMany(t.Context(), keys)
		require.NoError(t, err)
		require.Contains(t, statuses(stored), redisbatch.OK)
		for i := range stored {
			if stored[i].Status == redisbatch.OK {
				require.Equal(t, redisbatch.Unknown, results[i].Status)
				require.Equal(t, 256<<10, bytes.Count(stored[i].Value, []byte("a")))
			}
		}
	})
}

func TestAWriteStillWaitingForAConnectionIsFailedAndNeverSent(t *testing.T) {
	rig.Virtual(t, func(t *testing.T, way rig.Way, cluster *clustertest.Cluster) {
		f := newFixture(t, way, cluster, nil, func(o *redis.ClusterOptions) { o.Addrs = o.Addrs[1:2] })
		f.store(rig.KeysOn(f.cluster, 1, 1, "warm:")...)
		require.NoError(t, f.cluster.Freeze(0)) // no pipeline has connected to it, so the handshake hangs
		keys := rig.KeysOn(f.cluster, 0, 10, "key:")

		results, err := f.PutMany(within(t, deadline), itemsOf(keys, 0))
		require.Error(t, err)
		requireAll(t, redisbatch.Failed, results)

		require.NoError(t, f.cluster.Resume(0))
		awaitNoGoroutines(t)
		results, err = f.GetMany(t.Context(), keys)
		require.NoError(t, err)
		requireAll(t, redisbatch.NotFound, results)
	})
}

func TestAFrozenNodeHoldsFewGoroutinesAndThenNone(t *testing.T) {
	virtual(t, func(t *testing.T, f *fixture) {
		keys := keysOf("key:", 600)
		f.store(keys...)
		awaitNoGoroutines(t)
		f.cluster.ResetCounts()
		before := runtime.NumGoroutine()
		require.NoError(t, f.cluster.Freeze(0))

		var callers sync.WaitGroup
		for caller := range 100 {
			callers.Go(func() {
				for range sized(20, 5) {
					ctx, cancel := context.WithTimeout(t.Context(), 30*time.Millisecond)
					_, err := f.GetMany(ctx, keys[:[]int{30, 600}[caller%2]])
					cancel()
					if !errors.Is(err, context.DeadlineExceeded) && !errors.Is(err, redisbatch.ErrShed) && !errors.Is(err, redisbatch.ErrSkipped) {
						t.Errorf("got %v, want a timeout or no attempt", err)
					}
				}
			})
		}
		callers.Wait()
		t.Logf("%d timeouts left %d goroutines, %d of them the library's", 100*sized(20, 5), runtime.NumGoroutine()-before, rig.Goroutines())
		assert.Less(t, rig.Goroutines(), 100)

		require.NoError(t, f.cluster.Resume(0))
		awaitNoGoroutines(t)
		assert.Less(t, f.cluster.CommandCount(0, "get"), 20_000, "of 50,000 abandoned reads or more, those that were queued are dropped")
		f.requireHits(keys...)
	})
}

func TestAClosedClientFailsForGood(t *testing.T) {
	each(t, func(t *testing.T, f *fixture) {
		keys := keysOf("key:", 10)
		f.store(keys...)
		require.NoError(t, f.Shut())
		results, err := f.PutMany(t.Context(), itemsOf(keys, 0))
		require.ErrorIs(t, err, redis.ErrClosed)
		assert.False(t, redisbatch.Retryable(err))
		requireAll(t, redisbatch.Failed, results)
	})
}
