package cache

import (
	"context"
	"errors"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/internal/faultnet"
	"github.com/redisbatch/redisbatch/internal/rig"
)

// A stall holds the first Load after it has read the source.
type stall struct {
	taken   atomic.Bool
	reached chan struct{}
	resume  func()
	load    loadFunc
}

// stall returns a stall whose first Load ends with then, if that is given.
func (w *world) stall(then ...loadFunc) *stall {
	resumed := make(chan struct{})
	s := &stall{reached: make(chan struct{}), resume: sync.OnceFunc(func() { close(resumed) })}
	w.t.Cleanup(s.resume)
	s.load = func(ctx context.Context, keys []string) (map[string]string, error) {
		rows, _ := w.load(ctx, keys)
		if s.taken.CompareAndSwap(false, true) {
			close(s.reached)
			<-resumed
			if len(then) > 0 {
				return then[0](ctx, keys)
			}
		}
		return rows, ctx.Err()
	}
	return s
}

type answer struct {
	values map[string]string
	err    error
}

func start(ctx context.Context, c *Cache[string, string], keys ...string) <-chan answer {
	done := make(chan answer, 1)
	go func() {
		values, err := c.GetMany(ctx, keys)
		done <- answer{values, err}
	}()
	return done
}

// eachPeer runs test with a second caller in the same process, and in another.
func eachPeer(t *testing.T, test func(t *testing.T, w *world, peerOf peerFunc)) {
	t.Run("same process", func(t *testing.T) {
		each(t, func(t *testing.T, w *world) {
			test(t, w, func(c *Cache[string, string]) *Cache[string, string] { return c })
		})
	})
	t.Run("another process", func(t *testing.T) {
		each(t, func(t *testing.T, w *world) {
			test(t, w, func(*Cache[string, string]) *Cache[string, string] { return w.cache() })
		})
	})
}

type peerFunc = func(*Cache[string, string]) *Cache[string, string]

// The schedule:
//
//	first [a b]           second [b c]
//	leases a b, loads
//	                      leases c, loads it, waits for b
//	is cancelled
//	its load ends
//	                      gets b
func TestACancelledCallersLoadStillServesOthers(t *testing.T) {
	eachPeer(t, func(t *testing.T, w *world, peerOf peerFunc) {
		s := w.stall()
		c := w.cache(loading(s.load))
		peer := peerOf(c)
		ctx, cancel := context.WithCancel(t.Context())
		first := start(ctx, c, "a", "b")
		<-s.reached
		second := start(t.Context(), peer, "b", "c")
		w.await(func() bool { return peer.Stats().Waits == 1 })
		assert.Equal(t, valueOf("c"), w.stored("c"), "its own miss does not wait for the other's")

		cancel()
		assert.ErrorIs(t, (<-first).err, context.Canceled)
		s.resume()
		assert.Equal(t, answer{values: valuesOf("b", "c")}, <-second)
		assert.Equal(t, [][]string{{"a", "b"}, {"c"}}, w.takeLoads())
	})
}

// The schedule:
//
//	reader                 writer             later reader
//	leases, reads v1
//	                       writes v2
//	                       Invalidate
//	                                          must not join: leases, gets v2
//	its fill is rejected
//	                                          gets v2
func TestALoadFromBeforeAnInvalidateReachesNobodyAfterIt(t *testing.T) {
	for name, readerFirst := range map[string]bool{"read before the load ends": true, "read only after": false} {
		t.Run(name, func(t *testing.T) {
			eachPeer(t, func(t *testing.T, w *world, peerOf peerFunc) {
				s := w.stall()
				c := w.cache(loading(s.load))
				peer, v2 := peerOf(c), map[string]string{"k": "v2"}
				w.write("k", "v1")
				slow := start(t.Context(), c, "k")
				<-s.reached
				w.write("k", "v2")
				require.NoError(t, peer.Invalidate(t.Context(), "k"))
				if readerFirst {
					assert.Equal(t, v2, w.get(peer, "k"))
					assert.Zero(t, peer.Stats().Waits)
				}
				s.resume()
				require.NoError(t, (<-slow).err)
				assert.Equal(t, v2, w.get(peer, "k"))
				assert.EqualValues(t, 1, c.Stats().RejectedFills)
			})
		})
	}
}

// The schedule:
//
//	Refresh               writer
//	leases, reads v1
//	                      writes v2, Invalidate
//	its fill is rejected
func TestRefreshCannotUndoAnInvalidate(t *testing.T) {
	each(t, func(t *testing.T, w *world) {
		s := w.stall()
		c, done := w.cache(loading(s.load)), make(chan error)
		w.write("k", "v1")
		w.store("k", "v0")
		go func() { done <- c.Refresh(t.Context(), []string{"k"}) }()
		<-s.reached
		w.write("k", "v2")
		require.NoError(t, c.Invalidate(t.Context(), "k"))
		s.resume()
		require.NoError(t, <-done)
		assert.Equal(t, "v2", w.get(c, "k")["k"])
	})
}

// The schedule:
//
//	reader                      network          writer        later reader
//	sends lease T, no reply
//	reads v1
//	                                             writes v2
//	                                             Invalidate
//	                            T lands
//	                                                           reads T, waits
//	must neither fill nor share                                gets v2
func TestALeaseThatLandsLateVouchesForNothing(t *testing.T) {
	each(t, func(t *testing.T, w *world) {
		var faults faultnet.Dialer
		var armed atomic.Bool
		rdb := rig.Client(t, w.cluster.Addrs(), func(o *redis.ClusterOptions) { o.Dialer = faults.Dial })
		client, err := redisbatch.New(rdb, &redisbatch.Options{Hooks: redisbatch.Hooks{
			CallStart: func(ctx context.Context, info redisbatch.CallStartInfo) context.Context {
				if info.Method == "Do" && armed.CompareAndSwap(true, false) {
					faults.CutAfterRead(w.cluster.Addrs()[w.cluster.NodeOf("k")], 0)
				}
				return ctx
			},
		}})
		require.NoError(t, err)
		s := w.stall()
		c := w.cacheOn(client, loading(s.load))
		// The first load of the topology must not be what gets cut.
		_, err = client.MineTags(t.Context(), "%d", 1)
		require.NoError(t, err)
		w.write("k", "v1")
		armed.Store(true)
		slow := start(t.Context(), c, "k")
		<-s.reached
		lease := w.stored("k")
		require.NotEmpty(t, lease)

		w.write("k", "v2")
		require.NoError(t, c.Invalidate(t.Context(), "k"))
		w.store("k", lease)
		later := start(t.Context(), c, "k")
		w.await(func() bool { return c.Stats().Waits == 1 })
		s.resume()
		require.NoError(t, (<-slow).err)
		assert.Equal(t, answer{values: map[string]string{"k": "v2"}}, <-later)
	})
}

// The schedule:
//
//	holder                 waiter
//	leases, loads
//	                       waits
//	its load goes wrong
//	releases the lease
//	                       leases, loads
func TestALoadThatGoesWrongStrandsNoWaiter(t *testing.T) {
	for want, load := range map[string]loadFunc{
		"broken": func(context.Context, []string) (map[string]string, error) { return nil, errors.New("broken") },
		"panic":  func(context.Context, []string) (map[string]string, error) { panic("oh no") },
		"exited": func(context.Context, []string) (map[string]string, error) { runtime.Goexit(); return nil, nil },
	} {
		t.Run(want, func(t *testing.T) {
			eachPeer(t, func(t *testing.T, w *world, peerOf peerFunc) {
				s := w.stall(load)
				c := w.cache(loading(s.load), func(cfg *config) { cfg.LoadTimeout = time.Hour })
				peer := peerOf(c)
				holder := start(t.Context(), c, "k")
				<-s.reached
				waiter := start(t.Context(), peer, "k")
				w.await(func() bool { return peer.Stats().Waits == 1 })
				s.resume()
				assert.ErrorContains(t, (<-holder).err, want)
				assert.Equal(t, answer{values: valuesOf("k")}, <-waiter)
				assert.Equal(t, valueOf("k"), w.stored("k"))
				assert.EqualValues(t, 1, c.Stats().LoadErrors)
			})
		})
	}
}

func TestALoadThatIgnoresItsContextStillTimesOut(t *testing.T) {
	each(t, func(t *testing.T, w *world) {
		c := w.cache(loading(w.stall().load), func(cfg *config) { cfg.LoadTimeout = 20 * time.Millisecond })
		_, err := c.GetMany(t.Context(), []string{"k"})
		assert.ErrorIs(t, err, context.DeadlineExceeded)
		assert.Empty(t, w.stored("k"))
	})
}

func TestADeadHoldersLeaseLeavesTimeToLoad(t *testing.T) {
	each(t, func(t *testing.T, w *world) {
		lease := string(newLease())
		w.store("k", lease)
		ctx := within(t, 600*time.Millisecond)
		values, err := w.cache().GetMany(ctx, []string{"k"})
		require.NoError(t, errors.Join(err, ctx.Err()))
		assert.Equal(t, valuesOf("k"), values)
		assert.Equal(t, lease, w.stored("k"), "without a lease there is no fill")
	})
}

// The schedule:
//
//	holder            waiter
//	leases, loads
//	                  waits for half of its time, then starts a load of its own
//	its load ends
//	                  takes that, as its own would not end in time
func TestAnImpatientWaiterStillTakesTheHoldersValue(t *testing.T) {
	each(t, func(t *testing.T, w *world) {
		for _, key := range []string{"same process", "another process"} {
			s := w.stall()
			slow := loading(func(ctx context.Context, keys []string) (map[string]string, error) {
				if !s.taken.Load() {
					return s.load(ctx, keys)
				}
				s.resume()
				<-ctx.Done()
				return nil, ctx.Err()
			})
			c := w.cache(slow)
			holder := start(t.Context(), c, key)
			<-s.reached
			if key == "another process" {
				c = w.cache(slow)
			}
			assert.Equal(t, answer{values: valuesOf(key)}, <-start(within(t, time.Second), c, key))
			assert.NoError(t, (<-holder).err)
		}
	})
}

func TestCallersOfABrokenSourceDoNotQueueUpToFail(t *testing.T) {
	each(t, func(t *testing.T, w *world) {
		const callers = 20
		var c *Cache[string, string]
		c = w.cache(loading(func(context.Context, []string) (map[string]string, error) {
			assert.Eventually(t, func() bool { return c.Stats().Waits == callers-1 }, patience, time.Millisecond)
			time.Sleep(3 * lastPoll) // every waiter has seen this flight's lease
			return nil, errors.New("broken")
		}))
		var answers []<-chan answer
		for range callers {
			answers = append(answers, start(t.Context(), c, "k"))
		}
		for _, done := range answers {
			assert.ErrorContains(t, (<-done).err, "broken")
		}
		assert.Less(t, c.Stats().Loads, uint64(callers/4))
	})
}

func TestCallersThatShareALoadGetTheirOwnValuesAndItsAbsences(t *testing.T) {
	each(t, func(t *testing.T, w *world) {
		resume := make(chan struct{})
		c, err := New(w.client(), Config[string, []byte]{
			Key: func(key string) string { return key }, TTL: time.Hour, Codec: Bytes{},
			Load: func(context.Context, []string) (map[string][]byte, error) {
				<-resume
				return map[string][]byte{"k": []byte("row")}, nil
			},
		})
		require.NoError(t, err)
		var callers sync.WaitGroup
		for caller := range uint64(4) {
			callers.Go(func() {
				values, err := c.GetMany(t.Context(), []string{"k", "absent"})
				assert.NoError(t, err)
				assert.Equal(t, map[string][]byte{"k": []byte("row")}, values)
				clear(values["k"])
			})
			w.await(func() bool { return c.Stats().Loads == 1 && c.Stats().Waits == 2*caller })
		}
		close(resume)
		callers.Wait()
		assert.EqualValues(t, 1, c.Stats().Loads)
		assert.Equal(t, "row", w.stored("k"))
	})
}

func TestEightProcessesLoadEachColdKeyOnce(t *testing.T) {
	each(t, func(t *testing.T, w *world) {
		keys := keysOf(1000)
		var processes sync.WaitGroup
		begin := make(chan struct{})
		for p := range 8 {
			c := w.cacheOn(w.client(rig.Unhurried), unhurried, loading(func(ctx context.Context, keys []string) (map[string]string, error) {
				time.Sleep(20 * time.Millisecond)
				return w.load(ctx, keys)
			}))
			batch := slices.Concat(keys[p*125:], keys[:p*125])[:[]int{1000, 600}[p%2]]
			processes.Go(func() {
				<-begin
				values, err := c.GetMany(t.Context(), batch)
				assert.NoError(t, err)
				assert.Equal(t, valuesOf(batch...), values)
			})
		}
		close(begin)
		processes.Wait()
		require.Empty(t, w.absorbedErrors())
		assert.ElementsMatch(t, keys, slices.Concat(w.takeLoads()...))
	})
}
