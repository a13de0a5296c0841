package cache

import (
	"context"
	"errors"
	"regexp"
	"runtime"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

// timed returns how long f takes.
func timed(f func()) time.Duration {
	begin := time.Now()
	f()
	return time.Since(begin)
}

// ownGoroutines returns how many goroutines are in this package's library code or in
// package track, once all have come to rest.
func ownGoroutines() (n int) {
	synctest.Wait()
	stacks := make([]byte, 1<<20)
	for stack := range strings.SplitSeq(string(stacks[:runtime.Stack(stacks, true)]), "\n\n") {
		if libraryGoroutine.MatchString(stack) {
			n++
		}
	}
	return n
}

var libraryGoroutine = regexp.MustCompile(`created by .*\n.*/(cache|callback|track)/[a-z]+\.go:|/internal/track\.`)

func TestAfterCloseDuringALoadAnotherProcessDoesNotWait(t *testing.T) {
	for _, caller := range []string{"waits", "has left"} {
		for _, load := range []string{"heeds", "ignores"} {
			t.Run("the caller "+caller+", and Load "+load+" its context", func(t *testing.T) {
				eachStyle(t, func(t *testing.T, w *world) {
					client, stuck := w.client(), w.turnstile().load
					if load == "ignores" {
						stuck = w.stall().load
					}
					c := w.cacheOn(client, loading(stuck))
					ctx, leave := context.WithCancel(t.Context())
					defer leave()
					first := start(ctx, c, "a", "b", "c")
					w.await(func() bool { return c.Stats().Loads == 1 })
					second := start(ctx, c, "a")
					if synctest.Wait(); caller == "has left" {
						leave()
					}
					assert.Less(t, timed(func() {
						require.NoError(t, errors.Join(c.Close(), client.Close()))
						assert.Empty(t, w.stored("a")+w.stored("b")+w.stored("c"))
						assert.Equal(t, valuesOf("a", "b", "c"), w.get(w.cache(), "a", "b", "c"))
						assert.Error(t, (<-first).err)
						assert.Error(t, (<-second).err)
					}), time.Second)
					assert.Equal(t, map[string]int{"ignores": 1}[load], ownGoroutines())
				})
			})
		}
	}
}

// With so many queued, the first loads end while Close is still cancelling the others.
func TestCloseEndsReloadsAndKeepsTheOldValues(t *testing.T) {
	eachReload(t, func(t *testing.T, w *world, mode func(*config), reload func(*Cache[string, string], string)) {
		c, keys := w.cache(mode, loading(w.turnstile().load), func(cfg *config) { cfg.MaxConcurrentLoads = 4 }), keysOf(2000)
		for _, key := range keys {
			w.store(key, "old")
			go reload(c, key)
		}
		time.Sleep(time.Second)
		loads := c.Stats().Loads
		require.Positive(t, loads)
		require.NoError(t, c.Close())
		assert.Zero(t, ownGoroutines())
		for _, key := range keys {
			assert.Equal(t, "old", w.stored(key))
			reload(c, key)
		}
		time.Sleep(time.Second)
		assert.Equal(t, loads, c.Stats().Loads)
		assert.Empty(t, w.absorbedErrors())
	})
}

func TestCloseEndsPollsAndTracking(t *testing.T) {
	eachLocal(t, func(t *testing.T, w *world) {
		c := w.cache(withLocal)
		w.keep(c, "hot")
		w.store("k", string(newLease()))
		waiter := start(t.Context(), c, "k")
		time.Sleep(time.Second)
		require.Positive(t, ownGoroutines())
		assert.Zero(t, timed(func() { require.NoError(t, c.Close()) }))
		assert.Zero(t, ownGoroutines())
		assert.ErrorIs(t, (<-waiter).err, errClosed)
	})
}

func TestCloseIsBoundedWhenANodeIsSilent(t *testing.T) {
	eachStyle(t, func(t *testing.T, w *world) {
		c, keys := w.cache(loading(w.turnstile().load)), []string{rig.KeysOn(w.cluster, 0, 1, "k")[0], rig.KeysOn(w.cluster, 1, 1, "k")[0]}
		start(t.Context(), c, keys...)
		w.await(func() bool { return c.Stats().Loads == 1 })
		require.NoError(t, w.cluster.Freeze(0))
		assert.LessOrEqual(t, timed(func() { require.NoError(t, c.Close()) }), closeTimeout)
		assert.Zero(t, ownGoroutines())
		assert.Empty(t, w.stored(keys[1]))
		assert.NotEmpty(t, w.absorbedErrors())
	})
}

func TestCloseMayBeCalledFromTheCachesOwnGoroutines(t *testing.T) {
	eachStyle(t, func(t *testing.T, w *world) {
		var c *Cache[string, string]
		c = w.cache(func(cfg *config) { cfg.OnLoad = func(context.Context, LoadInfo) { assert.NoError(t, c.Close()) } })
		<-start(t.Context(), c, "k")
		time.Sleep(closeTimeout + time.Second)
		assert.Zero(t, ownGoroutines())
	})
}

func TestAClosedCacheStillAnswersAndTakesNoLease(t *testing.T) {
	eachStyle(t, func(t *testing.T, w *world) {
		c := w.cache(loading(func(ctx context.Context, keys []string) (map[string]string, error) {
			assert.Empty(t, w.stored("cold"))
			return w.load(ctx, keys)
		}))
		require.NoError(t, c.Close())
		require.NoError(t, c.PutMany(t.Context(), valuesOf("warm")))
		assert.Equal(t, valuesOf("warm", "cold"), w.get(c, "warm", "cold"))
		assert.Equal(t, [][]string{{"cold"}}, w.takeLoads())
		assert.ErrorIs(t, c.Refresh(t.Context(), []string{"cold"}), errClosed)
		assert.Zero(t, ownGoroutines())
	})
}
