package cache

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch"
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
		values, err := getMany(ctx, c, keys)
		done <- answer{values, err}
	}()
	return done
}

// eachPeer runs test with a second caller in the same process, and in another.
func eachPeer(t *testing.T, test func(t *testing.T, w *world, peerOf peerFunc)) {
	peers(t, eachStyle, test)
}

func peers(t *testing.T, run func(*testing.T, func(*testing.T, *world)), test func(*testing.T, *world, peerFunc)) {
	t.Run("same process", func(t *testing.T) {
		run(t, func(t *testing.T, w *world) {
			test(t, w, func(c *Cache[string, string]) *Cache[string, string] { return c })
		})
	})
	t.Run("another process", func(t *testing.T) {
		run(t, func(t *testing.T, w *world) {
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
		w.await(func() bool { return w.stored("c") == valueOf("c") }) // its own miss does not wait for the other's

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
	everywhere(t, func(t *testing.T, w *world) {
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
//	                                                           reads T, takes it over
//	must neither fill nor share                                gets v2
func TestALeaseThatLandsLateVouchesForNothing(t *testing.T) {
	eachStyle(t, func(t *testing.T, w *world) {
		var lost atomic.Bool
		// A cut by address could hit a slot table that is read in the background.
		client := w.client(tap(func(written []byte) bool {
			return bytes.Contains(bytes.ToLower(written), []byte("\r\nnx\r\n")) && lost.CompareAndSwap(false, true)
		}, func(conn net.Conn, n int, err error) (int, error) {
			if n == 0 {
				return 0, err
			}
			_ = conn.Close()
			return 0, io.EOF
		}))
		s := w.stall()
		c := w.cacheOn(client, loading(s.load))
		w.write("k", "v1")
		slow := start(t.Context(), c, "k")
		<-s.reached
		require.True(t, lost.Load())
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
		"broken":              func(context.Context, []string) (map[string]string, error) { return nil, errors.New("broken") },
		"panic":               func(context.Context, []string) (map[string]string, error) { panic("oh no") },
		"ended its goroutine": func(context.Context, []string) (map[string]string, error) { runtime.Goexit(); return nil, nil },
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
	eachStyle(t, func(t *testing.T, w *world) {
		c := w.cache(loading(w.stall().load), func(cfg *config) { cfg.LoadTimeout = 20 * time.Millisecond })
		_, err := getMany(t.Context(), c, []string{"k"})
		assert.ErrorIs(t, err, context.DeadlineExceeded)
		assert.Empty(t, w.stored("k"))
	})
}

func TestADeadHoldersLeaseLeavesTimeToLoad(t *testing.T) {
	eachStyle(t, func(t *testing.T, w *world) {
		lease := string(newLease())
		w.store("k", lease)
		ctx := within(t, 600*time.Millisecond)
		values, err := getMany(ctx, w.cache(), []string{"k"})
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
	eachStyle(t, func(t *testing.T, w *world) {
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
	eachStyle(t, func(t *testing.T, w *world) {
		const callers = 20
		var c *Cache[string, string]
		c = w.cache(loading(func(context.Context, []string) (map[string]string, error) {
			assert.Eventually(t, func() bool { return c.Stats().Waits == callers-1 }, patience, time.Millisecond)
			time.Sleep(3 * lastPause) // every waiter has seen this flight's lease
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
	eachStyle(t, func(t *testing.T, w *world) {
		resume := make(chan struct{})
		c := newCache(w, w.client(), Config[string, []byte]{
			Key: func(key string) string { return key }, TTL: time.Hour, Codec: Bytes{},
			Load: func(context.Context, []string) (map[string][]byte, error) {
				<-resume
				return map[string][]byte{"k": []byte("row")}, nil
			},
		})
		var callers sync.WaitGroup
		for caller := range uint64(4) {
			callers.Go(func() {
				values, err := getMany(t.Context(), c, []string{"k", "absent"})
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
	eachStyle(t, func(t *testing.T, w *world) {
		keys := keysOf(1000)
		var processes sync.WaitGroup
		begin := make(chan struct{})
		for p := range 8 {
			c := w.cacheOn(w.client(), loading(func(ctx context.Context, keys []string) (map[string]string, error) {
				time.Sleep(20 * time.Millisecond)
				return w.load(ctx, keys)
			}))
			batch := slices.Concat(keys[p*125:], keys[:p*125])[:[]int{1000, 600}[p%2]]
			processes.Go(func() {
				<-begin
				values, err := getMany(t.Context(), c, batch)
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

// The schedule, with Redis out of reach of the readers' process:
//
//	reader             writer             later reader
//	reads v1, no lease
//	                   writes v2
//	                   Invalidate
//	                                      must not share: gets v2
//	its load ends, and lingers
//	                                      must not take that either
func TestALoadWithoutALeaseServesNoCallThatBeganAfterIt(t *testing.T) {
	eachStyle(t, func(t *testing.T, w *world) {
		client, faults := w.faulty()
		s := w.stall()
		c := w.cacheOn(client, loading(s.load), func(cfg *config) { cfg.RedisTimeout = 50 * time.Millisecond })
		faults.DropPackets(w.addrOf("k"))
		w.write("k", "v1")
		slow := start(t.Context(), c, "k")
		<-s.reached
		w.write("k", "v2")
		require.NoError(t, w.cache().Invalidate(t.Context(), "k"))
		assert.Equal(t, "v2", w.get(c, "k")["k"])
		s.resume()
		require.NoError(t, (<-slow).err)
		w.write("k", "v3")
		require.NoError(t, w.cache().Invalidate(t.Context(), "k"))
		assert.Equal(t, "v3", w.get(c, "k")["k"])
	})
}

// A turnstile holds every Load after it has read the source.
type turnstile struct {
	w       *world
	arrived chan chan struct{}
}

func (w *world) turnstile() *turnstile { return &turnstile{w, make(chan chan struct{}, 1000)} }

func (s *turnstile) load(ctx context.Context, keys []string) (map[string]string, error) {
	rows, _ := s.w.load(ctx, keys)
	pass := make(chan struct{})
	s.arrived <- pass
	select {
	case <-pass:
		return rows, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	case <-s.w.t.Context().Done():
		return nil, errors.New("the test is over")
	}
}

// next waits for a Load, and returns the func that lets it end.
func (s *turnstile) next() (pass func()) {
	s.w.t.Helper()
	select {
	case gate := <-s.arrived:
		return func() { close(gate) }
	case <-time.After(patience):
		require.FailNow(s.w.t, "no Load began")
		return nil
	}
}

// The schedule:
//
//	first          second         third and fourth
//	loads v1
//	      write v2, Invalidate
//	               loads v2
//	                     write v3, Invalidate
//	                              may share neither, and may start no third
//	its load ends
//	                              share one load of v3
func TestAThirdLoadOfAKeyWaitsForOneOfTheTwo(t *testing.T) {
	eachStyle(t, func(t *testing.T, w *world) {
		s := w.turnstile()
		c := w.cache(loading(s.load))
		change := func(row string) {
			w.write("k", row)
			require.NoError(t, c.Invalidate(t.Context(), "k"))
		}
		change("v1")
		first, endFirst := start(t.Context(), c, "k"), s.next()
		change("v2")
		second, endSecond := start(t.Context(), c, "k"), s.next()
		change("v3")
		third, fourth := start(t.Context(), c, "k"), start(t.Context(), c, "k")
		w.await(func() bool { return c.Stats().Misses == 4 })
		time.Sleep(2 * lastPause)
		assert.EqualValues(t, 2, c.Stats().Loads)

		endFirst()
		assert.Equal(t, "v1", (<-first).values["k"])
		s.next()()
		assert.Equal(t, []string{"v3", "v3"}, []string{(<-third).values["k"], (<-fourth).values["k"]})
		endSecond()
		assert.Equal(t, "v2", (<-second).values["k"])
		assert.Equal(t, "v3", w.stored("k"))
		assert.EqualValues(t, 3, c.Stats().Loads)
	})
}

// The schedule, while another process always holds the lease:
//
//	waiter                       writer          later waiter
//	gives up waiting, reads v1
//	                             writes v2
//	                             Invalidate
//	                                             sees a lease, gives up waiting
//	                                             must not share: gets v2
func TestAnImpatientWaitersLoadServesNoCallThatBeganAfterIt(t *testing.T) {
	eachStyle(t, func(t *testing.T, w *world) {
		s := w.turnstile()
		c := w.cache(loading(s.load))
		w.write("k", "v1")
		w.store("k", string(newLease()))
		first, endFirst := start(within(t, 2*time.Second), c, "k"), s.next()
		w.write("k", "v2")
		require.NoError(t, c.Invalidate(t.Context(), "k"))
		w.store("k", string(newLease()))
		later := start(within(t, time.Second), c, "k")
		w.await(func() bool { return c.Stats().Waits == 2 })
		endFirst()
		<-first
		s.next()()
		assert.Equal(t, answer{values: map[string]string{"k": "v2"}}, <-later)
	})
}

// The schedule:
//
//	waiter                    writer            later waiter
//	its poll reads v1
//	                          Invalidate
//	                          another leases
//	                                            sees that lease
//	the poll's reply arrives
//	                                            must not take it: gets v2
func TestAPollServesNoCallThatBeganAfterItWasSent(t *testing.T) {
	eachStyle(t, func(t *testing.T, w *world) {
		var held atomic.Bool
		reached, resume := make(chan struct{}), make(chan struct{})
		c := w.cacheOn(w.hooked(redisbatch.Hooks{CallEnd: func(_ context.Context, info redisbatch.CallEndInfo) {
			if info.BytesReceived == len("v1") && held.CompareAndSwap(false, true) {
				close(reached)
				<-resume
			}
		}}))
		w.store("k", string(newLease()))
		first := start(t.Context(), c, "k")
		w.await(func() bool { return c.Stats().Waits == 1 })
		w.store("k", "v1")
		<-reached
		require.NoError(t, c.Invalidate(t.Context(), "k"))
		w.store("k", string(newLease()))
		later := start(t.Context(), c, "k")
		w.await(func() bool { return c.Stats().Waits == 2 })
		close(resume)
		assert.Equal(t, "v1", (<-first).values["k"])
		w.store("k", "v2")
		assert.Equal(t, "v2", (<-later).values["k"])
	})
}

// The schedule, for Refresh and for RefreshAfter:
//
//	reload                writer            reader
//	finds a, leases
//	reads b
//	                      writes a
//	                      Invalidate
//	                                        loads a, and stores the same bytes
//	its fill is rejected
func TestAReloadThatReadBCannotReplaceALaterA(t *testing.T) {
	eachReload(t, func(t *testing.T, w *world, mode func(*config), reload func(*Cache[string, string], string)) {
		s, plain := w.stall(), w.cache()
		c := w.cache(mode, loading(s.load))
		w.store("k", "a")
		w.write("k", "b")
		go reload(c, "k")
		<-s.reached
		w.write("k", "a")
		require.NoError(t, plain.Invalidate(t.Context(), "k"))
		assert.Equal(t, "a", w.get(plain, "k")["k"])
		s.resume()
		w.await(func() bool { return c.Stats().RejectedFills == 1 })
		assert.Equal(t, "a", w.stored("k"))
	})
}

// The schedule:
//
//	reload                writer
//	finds v1, leases
//	                      Invalidate
//	its load fails
//	must not put v1 back
func TestAFailedReloadCannotUndoAnInvalidate(t *testing.T) {
	eachReload(t, func(t *testing.T, w *world, mode func(*config), reload func(*Cache[string, string], string)) {
		s := w.stall(failing)
		c := w.cache(mode, loading(s.load))
		w.store("k", "v1")
		go reload(c, "k")
		<-s.reached
		require.NoError(t, c.Invalidate(t.Context(), "k"))
		s.resume()
		w.await(func() bool { return idle(c) })
		assert.Empty(t, w.stored("k"))
	})
}

// The schedule:
//
//	Refresh                      writer
//	reads the key: v1
//	                             writes v2, Invalidate
//	must not store a lease that carries v1
func TestAReloadsLeaseCannotBringBackWhatWasInvalidated(t *testing.T) {
	everywhere(t, func(t *testing.T, w *world) {
		var once sync.Once
		s, done := w.stall(), make(chan error)
		c := w.cacheOn(w.hooked(redisbatch.Hooks{CallEnd: func(ctx context.Context, _ redisbatch.CallEndInfo) {
			once.Do(func() { assert.NoError(t, w.rdb.Del(ctx, "k").Err()) })
		}}), loading(s.load))
		w.store("k", "v1")
		w.write("k", "v2")
		go func() { done <- c.Refresh(t.Context(), []string{"k"}) }()
		<-s.reached
		assert.Empty(t, w.get(w.cache(loading(nil)), "k"))
		s.resume()
		require.NoError(t, <-done)
		assert.Equal(t, "v2", w.stored("k"))
	})
}

// The schedule:
//
//	first Refresh       second Refresh
//	leases, reads v1
//	                    takes the lease over, reads v2, fills
//	its fill is rejected
func TestTheLaterOfTwoRefreshesWins(t *testing.T) {
	eachPeer(t, func(t *testing.T, w *world, peerOf peerFunc) {
		s, done := w.stall(), make(chan error)
		c := w.cache(loading(s.load))
		w.store("k", "v0")
		w.write("k", "v1")
		go func() { done <- c.Refresh(t.Context(), []string{"k"}) }()
		<-s.reached
		w.write("k", "v2")
		require.NoError(t, peerOf(c).Refresh(t.Context(), []string{"k"}))
		s.resume()
		require.NoError(t, <-done)
		assert.Equal(t, "v2", w.stored("k"))
	})
}
