package cache

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

// crowd has n callers read keys at once, and checks their answers.
func (w *world) crowd(c *Cache[string, string], n int, deadline time.Duration, keys ...string) {
	together(n, func(int) {
		assert.Equal(w.t, answer{values: valuesOf(keys...)}, <-start(within(w.t, deadline), c, keys...))
	})
}

func TestCallersOfASlowLoadMakeAtMostTwo(t *testing.T) {
	eachMode(t, func(t *testing.T, w *world, mode func(*config)) {
		var loads gauge
		c := w.cache(mode, loading(loads.around(w.slow(1200*time.Millisecond))))
		deadline := 2 * time.Second
		if c.cfg.NoLeases { // a latecomer cannot tell that a load is safe to share, and waits for the next
			deadline = patience
		}
		w.crowd(c, 200, deadline, "k")
		assert.LessOrEqual(t, loads.peak(), 2)
		if !c.cfg.NoLeases {
			assert.LessOrEqual(t, len(w.takeLoads()), 2)
		}
	})
}

func TestCallersOfAKeyOnASickNodeShareLoads(t *testing.T) {
	for name, sicken := range map[string]func(*world) error{
		"frozen": func(w *world) error { return w.cluster.Freeze(w.cluster.NodeOf("k")) },
		"killed": func(w *world) error { return w.cluster.Stop(w.cluster.NodeOf("k")) },
		"full": func(w *world) error {
			w.setFull("k", true)
			w.t.Cleanup(func() { w.setFull("k", false) })
			return nil
		},
	} {
		t.Run(name, func(t *testing.T) {
			each(t, func(t *testing.T, w *world) {
				var loads gauge
				c := w.cache(loading(loads.around(w.slow(50 * time.Millisecond))))
				w.get(c, "warm")
				require.NoError(t, sicken(w))
				w.crowd(c, 100, 1500*time.Millisecond, "k")
				assert.LessOrEqual(t, len(w.takeLoads())-1, 6)
				assert.LessOrEqual(t, loads.peak(), 2)
			})
		})
	}
}

func TestWaitersShareTheirPolling(t *testing.T) {
	each(t, func(t *testing.T, w *world) {
		const callers = 500
		var reads atomic.Int64
		keys, s := keysOf(20), w.stall()
		holder := start(t.Context(), w.cache(loading(s.load)), keys...)
		<-s.reached
		c := w.cacheOn(w.hooked(redisbatch.Hooks{CallEnd: func(_ context.Context, info redisbatch.CallEndInfo) { reads.Add(int64(info.Items)) }}))
		begin := time.Now()
		go func() {
			defer s.resume()
			assert.Eventually(t, func() bool { return c.Stats().Waits == callers*20 }, time.Minute, 10*time.Millisecond)
			time.Sleep(time.Second)
		}()
		w.crowd(c, callers, time.Minute, keys...)
		require.NoError(t, (<-holder).err)
		assert.Zero(t, c.Stats().Loads)
		polls := int(reads.Load())/len(keys) - callers
		t.Logf("%d polls in %v", polls, time.Since(begin))
		assert.Less(t, polls, callers)
	})
}

func TestNobodyWaitsForALeaseWhoseFillWasRefused(t *testing.T) {
	peers(t, everywhere, func(t *testing.T, w *world, peerOf peerFunc) {
		var filled atomic.Bool
		c := w.cache(func(cfg *config) { cfg.LoadTimeout = time.Hour }, loading(func(ctx context.Context, keys []string) (map[string]string, error) {
			if !filled.Swap(true) {
				w.setFull("k", true)
			}
			return w.load(ctx, keys)
		}))
		w.get(c, "k")
		require.NotEmpty(t, w.absorbedErrors())
		time.Sleep(100 * time.Millisecond)
		w.setFull("k", false)
		assert.Equal(t, valuesOf("k"), w.get(peerOf(c), "k"))
		assert.Equal(t, valueOf("k"), w.stored("k"), "a caller that had outwaited the lease would not store")
	})
}

func TestAProcessTakesOverItsOwnStrayLease(t *testing.T) {
	everywhere(t, func(t *testing.T, w *world) {
		c := w.cache()
		w.store("k", string(leaseEntry(c.table.newToken())))
		assert.Equal(t, valuesOf("k"), w.get(c, "k"))
		assert.Equal(t, valueOf("k"), w.stored("k"))
	})
}

func TestALoadCanReadFromItsOwnCache(t *testing.T) {
	for name, limits := range map[string][2]int{"no limits": {}, "one key and one load at a time": {1, 1}, "one load at a time": {0, 1}} {
		t.Run(name, func(t *testing.T) {
			each(t, func(t *testing.T, w *world) {
				parents := map[string]string{"leaf": "branch", "branch": "root", "loop": "loop"}
				var c *Cache[string, string]
				c = w.cache(func(cfg *config) { cfg.MaxLoadBatch, cfg.MaxConcurrentLoads = limits[0], limits[1] },
					loading(func(ctx context.Context, keys []string) (map[string]string, error) {
						for _, key := range keys {
							if parent, ok := parents[key]; ok {
								if _, _, err := c.Get(ctx, parent); err != nil {
									return nil, err
								}
							}
						}
						return w.load(ctx, keys)
					}))
				keys := []string{"leaf", "branch", "root"}
				assert.Equal(t, valuesOf(keys...), w.get(c, keys...))
				w.await(func() bool { return idle(c) })
				assert.Equal(t, valuesOf(keys...), w.get(w.cache(loading(nil)), keys...))

				_, _, err := c.Get(within(t, time.Minute), "loop")
				assert.ErrorIs(t, err, errNesting)
			})
		})
	}
}

// The schedule:
//
//	first [leaf1 root2]      second [leaf2 root1]
//	leases both              leases both
//	its Load gets root1      its Load gets root2
func TestTwoLoadsThatNeedEachOthersKeysDoNotStall(t *testing.T) {
	each(t, func(t *testing.T, w *world) {
		var c *Cache[string, string]
		c = w.cache(loading(func(ctx context.Context, keys []string) (map[string]string, error) {
			if n, ok := strings.CutPrefix(keys[0], "leaf"); ok {
				assert.Eventually(t, func() bool { return c.Stats().Loads >= 2 }, patience, time.Millisecond)
				if _, _, err := c.Get(ctx, "root"+n); err != nil {
					return nil, err
				}
			}
			return w.load(ctx, keys)
		}))
		together(2, func(i int) { w.crowd(c, 1, patience, fmt.Sprint("leaf", i), fmt.Sprint("root", 1-i)) })
	})
}

func TestLoadsKeepToMaxLoadBatchAndMaxConcurrentLoads(t *testing.T) {
	eachMode(t, func(t *testing.T, w *world, mode func(*config)) {
		var loads gauge
		keys := keysOf(95)
		c := w.cache(mode, loading(loads.around(w.slow(30*time.Millisecond))), func(cfg *config) { cfg.MaxLoadBatch, cfg.MaxConcurrentLoads = 10, 3 })
		want := slices.Collect(slices.Chunk(keys, 10))
		assert.Equal(t, valuesOf(keys...), w.get(c, keys...))
		assert.ElementsMatch(t, want, w.takeLoads())
		require.NoError(t, c.Refresh(t.Context(), keys))
		assert.ElementsMatch(t, want, w.takeLoads())
		assert.InDelta(t, 2.5, loads.peak(), 0.5)
	})
}

func TestALoadThatIsStillQueuedEndsWithItsCallers(t *testing.T) {
	each(t, func(t *testing.T, w *world) {
		s := w.stall()
		c := w.cache(loading(s.load), func(cfg *config) { cfg.MaxConcurrentLoads = 1 })
		first := start(t.Context(), c, "a")
		<-s.reached
		assert.ErrorIs(t, (<-start(within(t, 100*time.Millisecond), c, "b")).err, context.DeadlineExceeded)
		assert.Empty(t, w.stored("b"))
		s.resume()
		require.NoError(t, (<-first).err)
		assert.Equal(t, valuesOf("c"), w.get(c, "c"))
		assert.Equal(t, [][]string{{"a"}, {"c"}}, w.takeLoads())
	})
}

func TestAtMostAHundredLoadsOutliveTheirCallers(t *testing.T) {
	each(t, func(t *testing.T, w *world) {
		var loads gauge
		c := w.cache(loading(loads.around(w.turnstile().load)))
		for wave := range 3 {
			ctx, leave := context.WithCancel(t.Context())
			go func() {
				defer leave()
				assert.Eventually(t, func() bool { return c.Stats().Loads == uint64(80*(wave+1)) }, time.Minute, time.Millisecond)
			}()
			together(80, func(i int) {
				_, _, err := c.Get(ctx, fmt.Sprint(wave, ":", i))
				assert.ErrorIs(t, err, context.Canceled)
			})
			w.await(func() bool { return loads.current() == min(80*(wave+1), 100) })
		}
	})
}

// storeLarge stores a value of size bytes under each of keys.
func (w *world) storeLarge(keys []string, size int) {
	values, value := map[string]string{}, strings.Repeat("x", size)
	for _, key := range keys {
		values[key] = value
	}
	require.NoError(w.t, w.cache().PutMany(w.t.Context(), values))
}

func TestALargeBatchOnASlowLinkIsNotTakenForASlowNode(t *testing.T) {
	each(t, func(t *testing.T, w *world) {
		// Each node's share takes 2.4 s, which is longer than the silence that ends a step.
		keys, bandwidth, deadline := keysOf(3000), 2<<20/5, 20*time.Second
		if *full {
			keys, bandwidth = keysOf(45_000), 2<<20
		}
		w.storeLarge(keys, 1000)
		client, faults := w.faulty()
		for _, addr := range w.cluster.Addrs() {
			faults.SetBandwidth(addr, bandwidth)
		}
		c := w.cacheOn(client)
		got, err := c.GetMany(within(t, deadline), keys)
		require.NoError(t, errors.Join(append(w.absorbedErrors(), err)...))
		assert.Len(t, got, len(keys))
		assert.Zero(t, c.Stats().Loads)

		// Nor does a silent node send the others' keys to the source.
		require.NoError(t, w.cluster.Freeze(0))
		got, err = c.GetMany(within(t, deadline), keys)
		require.NoError(t, err)
		assert.Len(t, got, len(keys))
		assert.Empty(t, slices.DeleteFunc(slices.Concat(w.takeLoads()...), func(key string) bool { return w.cluster.NodeOf(key) == 0 }))
	})
}

func TestLargeValuesOnOneNarrowLinkAreNotLoaded(t *testing.T) {
	each(t, func(t *testing.T, w *world) {
		keys := rig.KeysOn(w.cluster, 0, 5000, "key:")
		if testing.Short() {
			keys = keys[:1000]
		}
		w.storeLarge(keys, 8<<10)
		client, faults := w.faulty()
		faults.SetBandwidth(w.cluster.Addrs()[0], 1<<20)
		c := w.cacheOn(client)
		got, err := c.GetMany(t.Context(), keys)
		require.NoError(t, errors.Join(append(w.absorbedErrors(), err)...))
		assert.Equal(t, len(keys), len(got))
		assert.Zero(t, c.Stats().LoadedKeys)
	})
}

func TestBriefStallsBehindAWarmCacheCauseNoLoad(t *testing.T) {
	each(t, func(t *testing.T, w *world) {
		client, faults := w.faulty()
		c, keys := w.cacheOn(client), keysOf(30)
		for _, addr := range w.cluster.Addrs() {
			faults.SetLatency(addr, time.Millisecond)
		}
		require.NoError(t, c.PutMany(t.Context(), valuesOf(keys...)))
		var calls sync.WaitGroup
		for i := range 2000 { // 500 a second
			if i%500 == 100 {
				faults.Stall(w.cluster.Addrs()[0], 150*time.Millisecond)
			}
			calls.Go(func() { w.crowd(c, 1, 250*time.Millisecond, keys[i%len(keys)]) })
			time.Sleep(2 * time.Millisecond)
		}
		calls.Wait()
		require.NoError(t, errors.Join(w.absorbedErrors()...))
		assert.Zero(t, c.Stats().Loads)
	})
}

// testColdBatch reads n cold keys twice, with no deadline.
func testColdBatch(t *testing.T, w *world, client *redisbatch.Client, n, maxLoadBatch int) {
	ids := make([]int, n)
	for id := range ids {
		ids[id] = id
	}
	c, err := New(client, Config[int, int]{
		Key: strconv.Itoa, TTL: time.Hour, MaxLoadBatch: maxLoadBatch, OnError: w.absorb,
		Load: func(_ context.Context, ids []int) (map[int]int, error) {
			rows := map[int]int{}
			for _, id := range ids {
				rows[id] = id
			}
			return rows, nil
		},
	})
	require.NoError(t, err)
	defer c.Close()
	for range 2 {
		values, err := c.GetMany(t.Context(), ids)
		require.NoError(t, err)
		assert.Equal(t, n, len(values))
	}
	assert.NoError(t, errors.Join(w.absorbedErrors()...))
	assert.Equal(t, Stats{Hits: uint64(n), Misses: uint64(n), Loads: uint64(n / cmp.Or(maxLoadBatch, n)), LoadedKeys: uint64(n)}, c.Stats())
}

// The nodes are so slow that leasing and filling take 6 s, as they do for hundreds of
// thousands of keys on real ones.
func TestALargeColdBatchIsAllStored(t *testing.T) {
	for _, maxLoadBatch := range []int{0, 10} {
		t.Run(fmt.Sprint("MaxLoadBatch ", maxLoadBatch), func(t *testing.T) {
			each(t, func(t *testing.T, w *world) {
				client, faults := w.faulty()
				for _, addr := range w.cluster.Addrs() {
					faults.SetServiceTime(addr, 7500*time.Microsecond)
				}
				testColdBatch(t, w, client, 1200, maxLoadBatch)
			})
		})
	}
}

func TestSixHundredThousandColdKeysAreAllStored(t *testing.T) {
	if !*full {
		t.Skip("it needs -cache.full")
	}
	for _, maxLoadBatch := range []int{0, 100} {
		rig.EachWay(t, func(t *testing.T, way rig.Way) {
			w := newWorld(t, way, rig.SharedReal(t))
			testColdBatch(t, w, way.On(t, w.cluster, nil).Client, 600_000, maxLoadBatch)
		})
	}
}

func TestLeasesAllowForAllTheKeysThatACallLoadsAtOnce(t *testing.T) {
	each(t, func(t *testing.T, w *world) {
		keys := keysOf(1024)
		ttls := make(chan time.Duration, 2)
		c := w.cache(func(cfg *config) { cfg.MaxLoadBatch = 512 }, loading(func(ctx context.Context, keys []string) (map[string]string, error) {
			ttls <- w.rdb.PTTL(ctx, keys[0]).Val()
			return nil, nil
		}))
		w.get(c, keys...)
		assert.Equal(t, 11250*time.Millisecond, <-ttls)
	})
}
