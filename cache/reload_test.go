package cache

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var errBroken = errors.New("the source is down")

func failing(context.Context, []string) (map[string]string, error) { return nil, errBroken }

func refreshAfter(d time.Duration) func(*config) { return func(cfg *config) { cfg.RefreshAfter = d } }

// idle reports whether c has no load under way or lingering.
func idle[K comparable, V any](c *Cache[K, V]) bool {
	c.table.mu.Lock()
	defer c.table.mu.Unlock()
	q := &c.table.queue
	return len(c.table.records)+c.table.orphans+q.running+q.reloading+q.keys+q.waiting.Len() == 0
}

// eachReload runs test with each way to set a reload off. With RefreshAfter, a
// value from world.store is due, as it has no TTL to tell its age by.
func eachReload(t *testing.T, test func(t *testing.T, w *world, mode func(*config), reload func(c *Cache[string, string], key string))) {
	t.Run("Refresh", func(t *testing.T) {
		each(t, func(t *testing.T, w *world) {
			test(t, w, func(*config) {}, func(c *Cache[string, string], key string) { _ = c.Refresh(t.Context(), []string{key}) })
		})
	})
	t.Run("RefreshAfter", func(t *testing.T) {
		eachStyle(t, func(t *testing.T, w *world) {
			test(t, w, refreshAfter(time.Minute), func(c *Cache[string, string], key string) { _, _ = getMany(t.Context(), c, []string{key}) })
		})
	})
}

func TestReadersHitDuringAReloadAndAfterOneThatFailed(t *testing.T) {
	eachReload(t, func(t *testing.T, w *world, mode func(*config), reload func(*Cache[string, string], string)) {
		s, other := w.stall(failing), w.cache()
		c := w.cache(mode, loading(s.load))
		require.NoError(t, w.rdb.Set(t.Context(), "k", "old", 30*time.Minute).Err())
		go reload(c, "k")
		<-s.reached
		check := func() {
			for _, reader := range []*Cache[string, string]{c, other} {
				assert.Equal(t, "old", w.get(reader, "k")["k"])
				assert.Zero(t, reader.Stats().Misses)
			}
			assert.InDelta(t, 30*time.Minute, w.rdb.PTTL(t.Context(), "k").Val(), float64(patience))
		}
		check()
		s.resume()
		w.await(func() bool { return idle(c) })
		check()
	})
}

func TestAFailedRefreshLeavesTheBytesAsTheyWere(t *testing.T) {
	everyMode(t, func(t *testing.T, w *world, mode func(*config)) {
		w.store("k", "old")
		err := w.cache(mode, loading(failing)).Refresh(t.Context(), []string{"k", "cold"})
		assert.ErrorIs(t, err, errBroken)
		assert.Len(t, err, 2)
		assert.Equal(t, []string{"old", ""}, []string{w.stored("k"), w.stored("cold")})
		assert.EqualValues(t, -1, w.rdb.PTTL(t.Context(), "k").Val())
	})
}

func TestRefreshLeavesAnotherTypeAlone(t *testing.T) {
	everyMode(t, func(t *testing.T, w *world, mode func(*config)) {
		require.NoError(t, w.rdb.HSet(t.Context(), "hash", "field", "x").Err())
		require.NoError(t, w.cache(mode).Refresh(t.Context(), []string{"hash", "a"}))
		assert.Equal(t, "x", w.rdb.HGet(t.Context(), "hash", "field").Val())
		assert.Equal(t, valueOf("a"), w.stored("a"))
	})
}

func TestAValueThatExpiresDuringAReloadIsNotServedAndTheReloadStillFills(t *testing.T) {
	eachReload(t, func(t *testing.T, w *world, mode func(*config), reload func(*Cache[string, string], string)) {
		s, other := w.stall(), w.cache()
		c := w.cache(mode, loading(s.load))
		w.get(c)
		require.NoError(t, w.rdb.Set(t.Context(), "k", "old", time.Second).Err())
		go reload(c, "k")
		<-s.reached
		time.Sleep(1100 * time.Millisecond)
		near, far := start(t.Context(), c, "k"), start(t.Context(), other, "k")
		w.await(func() bool { return c.Stats().Waits == 1 && other.Stats().Waits == 1 })
		s.resume()
		assert.Equal(t, []answer{{values: valuesOf("k")}, {values: valuesOf("k")}}, []answer{<-near, <-far})
		assert.Len(t, w.takeLoads(), 1)
	})
}

func TestFourProcessesNeverMissAHotKeyAndReloadItOncePerPeriod(t *testing.T) {
	each(t, func(t *testing.T, w *world) {
		const period, deadline, loadTime, periods = 100 * time.Millisecond, 2 * time.Second, 2100 * time.Millisecond, 3
		var loading4 gauge
		var caches []*Cache[string, string]
		for range 4 {
			caches = append(caches, w.cache(refreshAfter(period), loading(loading4.around(w.slow(loadTime)))))
			require.NoError(t, caches[len(caches)-1].PutMany(t.Context(), map[string]string{"k": "first"}))
		}
		begin := time.Now()
		together(len(caches), func(i int) {
			for time.Since(begin) < periods*(period+loadTime) {
				_, found, err := caches[i].Get(within(t, deadline), "k")
				assert.NoError(t, err)
				assert.True(t, found)
				time.Sleep(5 * time.Millisecond)
			}
			assert.Zero(t, caches[i].Stats().Misses)
		})
		assert.Empty(t, w.absorbedErrors())
		assert.InDelta(t, periods, len(w.takeLoads()), 1)
		assert.Equal(t, 1, loading4.peak())
		assert.Equal(t, valuesOf("k"), w.get(caches[0], "k"))
		w.await(func() bool { return loading4.current() == 0 })
	})
}

func TestDueKeysAreReloadedInBatches(t *testing.T) {
	eachMode(t, func(t *testing.T, w *world, mode func(*config)) {
		c, keys := w.cache(mode, refreshAfter(time.Minute), func(cfg *config) { cfg.MaxLoadBatch, cfg.NotFoundTTL = 10, time.Hour }), keysOf(100)
		long := stamp{stored: milli(time.Now().Add(-2 * time.Minute))}
		for _, key := range keys[1:] {
			w.store(key, string(withStamp([]byte("old"), long)))
		}
		w.store(keys[0], string(withStamp([]byte(absenceMarker), long)))
		require.NoError(t, c.PutMany(t.Context(), valuesOf("young")))
		assert.Len(t, w.get(c, append(keys, "young")...), 100)
		w.await(func() bool { return c.Stats().LoadedKeys == 100 && idle(c) })
		assert.Equal(t, valuesOf(keys...), w.get(c, keys...))
		loads := w.takeLoads()
		assert.Len(t, loads, 10)
		assert.ElementsMatch(t, keys, slices.Concat(loads...))
	})
}

func TestReloadsBackOffAcrossProcessesWhileTheSourceFails(t *testing.T) {
	each(t, func(t *testing.T, w *world) {
		var broken atomic.Bool
		broken.Store(true)
		tries := make(chan time.Time, 1000)
		load := loading(func(ctx context.Context, keys []string) (map[string]string, error) {
			if broken.Load() {
				tries <- time.Now()
				return failing(ctx, keys)
			}
			return w.load(ctx, keys)
		})
		caches := []*Cache[string, string]{w.cache(refreshAfter(time.Millisecond), load), w.cache(refreshAfter(time.Millisecond), load)}
		require.NoError(t, caches[0].PutMany(t.Context(), map[string]string{"k": "old"}))
		w.await(func() bool {
			for _, c := range caches {
				assert.Equal(t, "old", w.get(c, "k")["k"])
			}
			return len(tries) >= 4
		})
		broken.Store(false)
		last := <-tries
		for _, least := range []time.Duration{99, 199, 399} {
			next := <-tries
			assert.Greater(t, next.Sub(last), least*time.Millisecond)
			last = next
		}
		w.await(func() bool { return w.get(caches[0], "k")["k"] == valueOf("k") })
		assert.ErrorIs(t, w.absorbedErrors()[0], errBroken)
	})
}

func TestAValueWithNoStampIsAgedByItsTTL(t *testing.T) {
	each(t, func(t *testing.T, w *world) {
		c := w.cache(refreshAfter(10 * time.Minute))
		require.NoError(t, w.rdb.Set(t.Context(), "young", "v0", 55*time.Minute).Err())
		require.NoError(t, w.rdb.Set(t.Context(), "old", "v0", 45*time.Minute).Err())
		w.get(c, "young", "old")
		w.await(func() bool { return strings.HasSuffix(w.stored("old"), valueOf("old")) && idle(c) })

		// PTTL is counted inside a script or a transaction too.
		ageReads := func(c *Cache[string, string]) int {
			w.cluster.ResetCounts()
			for range 5 {
				w.get(c, "young")
				time.Sleep(10 * time.Millisecond)
			}
			return w.cluster.CommandCount(w.cluster.NodeOf("young"), "pttl")
		}
		assert.Zero(t, ageReads(c), "its age is remembered")
		assert.Positive(t, ageReads(w.cacheOn(c.store.client, refreshAfter(10*time.Minute))), "another cache has to ask")
		assert.Equal(t, "v0", w.stored("young"))
		assert.Equal(t, [][]string{{"old"}}, w.takeLoads())
	})
}

func TestEachCallsDueKeysAreReloadedUnderItsOwnContext(t *testing.T) {
	type tenant struct{}
	each(t, func(t *testing.T, w *world) {
		c := w.cache(refreshAfter(time.Minute), func(cfg *config) { cfg.NotFoundTTL = time.Hour },
			loading(func(ctx context.Context, keys []string) (map[string]string, error) {
				time.Sleep(10 * time.Millisecond)
				return valuesOf(slices.DeleteFunc(keys, func(key string) bool { return key != ctx.Value(tenant{}) })...), nil
			}))
		keys := keysOf(3 * maxReloads) // so that most wait in the queue together
		for _, key := range keys {
			w.store(key, "old")
		}
		together(len(keys), func(i int) {
			got := <-start(context.WithValue(t.Context(), tenant{}, keys[i]), c, keys[i])
			assert.Equal(t, answer{values: map[string]string{keys[i]: "old"}}, got)
		})
		time.Sleep(time.Second)
		assert.Equal(t, valuesOf(keys...), w.get(w.cache(loading(nil)), keys...))
	})
}
