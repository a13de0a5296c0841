package cache

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// A merger is a Cache with MergeLoads whose only turn is taken, so that the misses of
// the next calls go in one load.
type merger struct {
	*Cache[string, string]
	*turnstile
	t       *testing.T
	release func() // lets the turn go
}

func (w *world) merger(tweaks ...func(*config)) *merger {
	s := w.turnstile()
	c := w.cache(slices.Concat([]func(*config){loading(s.load), func(cfg *config) {
		cfg.MergeLoads = true
		cfg.MaxConcurrentLoads = 1
	}}, tweaks)...)
	start(w.t.Context(), c, "blocker")
	m := &merger{Cache: c, turnstile: s, t: w.t, release: s.next()}
	w.takeLoads()
	return m
}

// ask starts a call, and returns once it waits.
func (m *merger) ask(ctx context.Context, keys ...string) <-chan answer {
	done := start(ctx, m.Cache, keys...)
	synctest.Wait()
	return done
}

func TestMissesThatWaitForATurnShareTheNextLoad(t *testing.T) {
	each(t, func(t *testing.T, w *world) {
		m := w.merger(func(cfg *config) { cfg.MaxLoadBatch = 4 })
		w.write("absent", "")
		calls := [][]string{{"a"}, {"b", "absent"}, {"a"}, {"c", "d"}, {"e"}}
		var answers []<-chan answer
		for _, keys := range calls {
			answers = append(answers, m.ask(t.Context(), keys...))
		}
		m.release()
		m.next()()
		m.next()()
		for i, keys := range calls {
			keys = slices.DeleteFunc(keys, func(key string) bool { return key == "absent" })
			assert.Equal(t, answer{values: valuesOf(keys...)}, <-answers[i])
			assert.Equal(t, valueOf(keys[0]), w.stored(keys[0]))
		}
		assert.Equal(t, [][]string{{"a", "b", "absent", "c"}, {"d", "e"}}, w.takeLoads())
	})
}

func TestMergeLoadsHasNoTimerAndEightTurns(t *testing.T) {
	each(t, func(t *testing.T, w *world) {
		const query = 10 * time.Millisecond
		var loads gauge
		c := w.cache(loading(loads.around(w.slow(query))), func(cfg *config) { cfg.MergeLoads = true })
		w.get(c, keysOf(20)...)
		assert.Equal(t, query, timed(func() { w.get(c, "lone") }))
		w.takeLoads()
		assert.Equal(t, 2*query, timed(func() { together(100, func(i int) { w.crowd(c, 1, patience, fmt.Sprint(i)) }) }))
		assert.Equal(t, 8, loads.peak())
		assert.Len(t, w.takeLoads(), 9)
	})
}

func TestOnlyACallsOwnLoaderSeesItsValuesWithMergeLoads(t *testing.T) {
	type tenant struct{}
	each(t, func(t *testing.T, w *world) {
		c := w.cache(refreshAfter(time.Minute), func(cfg *config) { cfg.MergeLoads = true }, loading(func(ctx context.Context, keys []string) (map[string]string, error) {
			assert.Nil(t, ctx.Value(tenant{}))
			return w.load(ctx, keys)
		}))
		ctx := context.WithValue(t.Context(), tenant{}, "acme")
		w.store("due", "old")
		require.NoError(t, (<-start(ctx, c, "cold", "due")).err)
		require.NoError(t, c.Refresh(ctx, []string{"cold"}))
		w.await(func() bool { return c.Stats().Loads == 3 && idle(c) })

		value, _, err := c.GetOrLoad(ctx, "own", func(ctx context.Context) (string, bool, error) { return ctx.Value(tenant{}).(string), true, nil })
		require.NoError(t, err)
		assert.Equal(t, "acme", value)
	})
}

func TestACallsOwnLoaderWaitsForATurnAndIsNotMerged(t *testing.T) {
	each(t, func(t *testing.T, w *world) {
		m := w.merger()
		before := m.ask(t.Context(), "a")
		var own sync.WaitGroup
		for _, key := range []string{"own 1", "own 2"} {
			own.Go(func() {
				values, err := m.GetManyOrLoad(t.Context(), []string{key}, w.load)
				assert.Equal(t, answer{values: valuesOf(key)}, answer{values, err})
			})
			synctest.Wait()
		}
		after := m.ask(t.Context(), "b")
		assert.Empty(t, w.takeLoads())
		m.release()
		m.next()()
		own.Wait()
		require.NoError(t, errors.Join((<-before).err, (<-after).err))
		assert.Equal(t, [][]string{{"a", "b"}, {"own 1"}, {"own 2"}}, w.takeLoads())
	})
}

func TestCallersThatLeaveAMergedLoadFailNobody(t *testing.T) {
	each(t, func(t *testing.T, w *world) {
		m := w.merger()
		early, leaveEarly := context.WithCancel(t.Context())
		late, leaveLate := context.WithCancel(t.Context())
		opener, leaver, stayer := m.ask(early, "a"), m.ask(late, "b"), m.ask(t.Context(), "c")
		leaveEarly()
		assert.ErrorIs(t, (<-opener).err, context.Canceled)
		m.release()
		pass := m.next()
		leaveLate()
		assert.ErrorIs(t, (<-leaver).err, context.Canceled)
		pass()
		assert.Equal(t, answer{values: valuesOf("c")}, <-stayer)
		assert.Equal(t, [][]string{{"b", "c"}}, w.takeLoads())
		assert.Equal(t, []string{"", valueOf("b")}, []string{w.stored("a"), w.stored("b")})
	})
}

func TestAMergedLoadThatAllHaveLeftTakesNoMoreKeys(t *testing.T) {
	each(t, func(t *testing.T, w *world) {
		m := w.merger()
		assert.ErrorIs(t, (<-m.ask(within(t, time.Second), "a")).err, context.DeadlineExceeded)
		later := m.ask(t.Context(), "b")
		m.release()
		m.next()()
		assert.Equal(t, answer{values: valuesOf("b")}, <-later)
		assert.Equal(t, [][]string{{"b"}}, w.takeLoads())
	})
}

func TestAHastyCallerDoesNotCostAMergedLoadItsLeases(t *testing.T) {
	each(t, func(t *testing.T, w *world) {
		client, faults := w.faulty()
		s := w.stall()
		c := w.cacheOn(client, loading(s.load), func(cfg *config) { cfg.MergeLoads, cfg.MaxConcurrentLoads = true, 1 })
		start(t.Context(), c, "{k}blocker")
		<-s.reached
		faults.SetLatency(w.addrOf("k"), 5*time.Millisecond)
		start(within(t, time.Second), c, "{k}hasty")
		patient := start(t.Context(), c, "k")
		time.Sleep(time.Second - time.Millisecond)
		s.resume()
		require.NoError(t, (<-patient).err)
		assert.Equal(t, valueOf("k"), w.stored("k"))
	})
}

func TestAnInvalidateDuringAMergedLoadRejectsOnlyItsKey(t *testing.T) {
	each(t, func(t *testing.T, w *world) {
		m := w.merger()
		w.write("k", "v1")
		first, other := m.ask(t.Context(), "k"), m.ask(t.Context(), "other")
		m.release()
		pass := m.next()
		w.write("k", "v2")
		require.NoError(t, w.cache().Invalidate(t.Context(), "k"))
		later := m.ask(t.Context(), "k")
		pass()
		require.NoError(t, errors.Join((<-first).err, (<-other).err))
		assert.Equal(t, valueOf("other"), w.stored("other"))
		m.next()()
		assert.Equal(t, answer{values: map[string]string{"k": "v2"}}, <-later)
		assert.Equal(t, "v2", w.stored("k"))
		assert.EqualValues(t, 1, m.Stats().RejectedFills)
	})
}

func TestAMergedLoadLeavesOutWhatAnotherProcessHasLoaded(t *testing.T) {
	each(t, func(t *testing.T, w *world) {
		m := w.merger()
		a, b := m.ask(t.Context(), "a"), m.ask(t.Context(), "b")
		w.get(w.cache(), "a")
		m.release()
		pass := m.next()
		assert.Equal(t, answer{values: valuesOf("a")}, <-a)
		far := start(t.Context(), w.cache(), "b")
		time.Sleep(100 * time.Millisecond)
		pass()
		assert.Equal(t, []answer{{values: valuesOf("b")}, {values: valuesOf("b")}}, []answer{<-b, <-far})
		assert.Equal(t, [][]string{{"a"}, {"b"}}, w.takeLoads())
	})
}

func TestCloseEndsMergedLoadsThatRunAndThatWait(t *testing.T) {
	each(t, func(t *testing.T, w *world) {
		m := w.merger()
		calls := []<-chan answer{m.ask(t.Context(), "a"), m.ask(t.Context(), "b")}
		m.release()
		m.next()
		calls = append(calls, m.ask(t.Context(), "c"), m.ask(t.Context(), "d"))
		assert.Zero(t, timed(func() { require.NoError(t, m.Close()) }))
		for _, done := range calls {
			assert.ErrorIs(t, (<-done).err, errClosed)
		}
		assert.Empty(t, w.stored("a")+w.stored("b")+w.stored("c")+w.stored("d"))
		assert.Zero(t, ownGoroutines())
		assert.Equal(t, [][]string{{"a", "b"}}, w.takeLoads())
	})
}

func TestRowErrorsOfAMergedLoadFailOnlyTheirCallers(t *testing.T) {
	each(t, func(t *testing.T, w *world) {
		s := w.stall()
		c := w.cache(func(cfg *config) { cfg.MergeLoads, cfg.MaxConcurrentLoads = true, 1 }, loading(func(ctx context.Context, keys []string) (map[string]string, error) {
			rows, err := s.load(ctx, keys)
			if slices.Contains(keys, "bad") {
				err = RowErrors[string]{"bad": errBroken}
			}
			return rows, err
		}))
		start(t.Context(), c, "blocker")
		<-s.reached
		good, bad := start(t.Context(), c, "good"), start(t.Context(), c, "bad")
		synctest.Wait()
		s.resume()
		assert.Equal(t, answer{values: valuesOf("good")}, <-good)
		assert.ErrorIs(t, (<-bad).err, errBroken)
		assert.EqualValues(t, 2, c.Stats().Loads)
	})
}

func TestReloadsOfManyCallsAreMerged(t *testing.T) {
	each(t, func(t *testing.T, w *world) {
		c, keys := w.cache(refreshAfter(time.Minute), loading(w.slow(time.Second)), func(cfg *config) { cfg.MergeLoads = true }), keysOf(50)
		for _, key := range keys {
			w.store(key, "old")
			assert.Equal(t, "old", w.get(c, key)[key])
		}
		w.await(func() bool { return idle(c) })
		assert.Equal(t, valuesOf(keys...), w.get(c, keys...))
		assert.Len(t, w.takeLoads(), 5, "four have a turn at once, and one takes the rest")
	})
}

// openLoop starts n calls at even intervals, and returns how long each took, or 0 if it failed.
func openLoop(n int, interval time.Duration, call func(i int) bool) []time.Duration {
	took := make([]time.Duration, n)
	var calls sync.WaitGroup
	for i := range took {
		calls.Go(func() {
			if begin := time.Now(); call(i) {
				took[i] = max(time.Since(begin), 1)
			}
		})
		time.Sleep(interval)
	}
	calls.Wait()
	return took
}

func share(took []time.Duration) float64 {
	return float64(len(slices.DeleteFunc(slices.Clone(took), func(d time.Duration) bool { return d == 0 }))) / float64(len(took))
}

// database returns a Load that runs ten queries at once, each in the time query.
func (w *world) database(query time.Duration) loadFunc {
	pool, load := make(chan struct{}, 10), w.slow(query)
	return func(ctx context.Context, keys []string) (map[string]string, error) {
		pool <- struct{}{}
		defer func() { <-pool }()
		return load(ctx, keys)
	}
}

// coldCalls asks c for n cold keys, one to a call, each with 250 ms.
func (w *world) coldCalls(c *Cache[string, string], n int, interval time.Duration) []time.Duration {
	return openLoop(n, interval, func(i int) bool {
		key := fmt.Sprint("cold:", i)
		value, _, err := c.Get(within(w.t, 250*time.Millisecond), key)
		return err == nil && value == valueOf(key)
	})
}

func TestAColdStartAtTwiceWhatTheSourceCanTake(t *testing.T) {
	for _, tc := range []struct {
		merge bool
		query time.Duration
	}{{false, 10 * time.Millisecond}, {false, 150 * time.Millisecond}, {true, 10 * time.Millisecond}} {
		t.Run(fmt.Sprintf("%+v", tc), func(t *testing.T) {
			eachLocal(t, func(t *testing.T, w *world) {
				c := w.cache(loading(w.database(tc.query)), func(cfg *config) { cfg.MergeLoads, cfg.MaxConcurrentLoads = tc.merge, 10 })
				interval := tc.query / 20
				took := w.coldCalls(c, int(1500*time.Millisecond/interval), interval)
				if tc.merge {
					assert.EqualValues(t, 1, share(took))
					assert.LessOrEqual(t, slices.Max(took), 40*time.Millisecond)
					return
				}
				assert.InDelta(t, 0.5, share(took), 0.1)
				assert.Greater(t, share(took[len(took)*2/3:]), 0.45, "after the first second")
			})
		})
	}
}

func TestABacklogThatCanBeServedInTimeIsServedInOrder(t *testing.T) {
	eachLocal(t, func(t *testing.T, w *world) {
		c := w.cache(loading(w.database(10*time.Millisecond)), func(cfg *config) { cfg.MaxConcurrentLoads = 10 })
		var burst sync.WaitGroup
		burst.Go(func() { together(150, func(i int) { w.crowd(c, 1, 250*time.Millisecond, fmt.Sprint("burst:", i)) }) })
		assert.EqualValues(t, 1, share(w.coldCalls(c, 400, 1100*time.Microsecond)))
		burst.Wait()
	})
}

func TestAPatientCallIsServedDuringAnOverload(t *testing.T) {
	eachLocal(t, func(t *testing.T, w *world) {
		c := w.cache(loading(w.database(50*time.Millisecond)), func(cfg *config) { cfg.MaxConcurrentLoads = 10 })
		var patient sync.WaitGroup
		patient.Go(func() {
			time.Sleep(600 * time.Millisecond)
			assert.Less(t, timed(func() { w.get(c, "patient") }), 400*time.Millisecond)
		})
		w.coldCalls(c, 800, 2500*time.Microsecond)
		patient.Wait()
	})
}

func TestProcessesDoNotWaitInTurnForLoadsThatStoreNothing(t *testing.T) {
	const processes, query = 32, 20 * time.Millisecond
	for _, tc := range []struct {
		key   string
		rate  int // of all processes, in a second
		calls int
	}{{"absent", 200, 400}, {"absent", 200 * processes, 2000}, {"bad", 200, 200}, {"broken", 200, 200}} {
		t.Run(fmt.Sprintf("%+v", tc), func(t *testing.T) {
			eachLocal(t, func(t *testing.T, w *world) {
				w.write("absent", "")
				client := w.client()
				var caches []*Cache[string, string]
				for range processes {
					caches = append(caches, w.cacheOn(client, pickyCodec, loading(func(ctx context.Context, keys []string) (map[string]string, error) {
						rows, err := w.slow(query)(ctx, keys)
						if keys[0] == "broken" {
							err = errBroken
						}
						return rows, err
					})))
				}
				took := openLoop(tc.calls, time.Second/time.Duration(tc.rate), func(i int) bool {
					_, found, err := caches[i%processes].Get(t.Context(), tc.key)
					return found == (tc.key == "bad") && (err != nil) == (tc.key == "broken")
				})
				assert.EqualValues(t, 1, share(took))
				t.Log("the slowest call took", slices.Max(took))
				assert.Less(t, slices.Max(took), 100*time.Millisecond)
			})
		})
	}
}

func TestOneFailedLoadDoesNotSendEveryProcessToTheSource(t *testing.T) {
	each(t, func(t *testing.T, w *world) {
		s := w.stall(failing)
		holder := start(t.Context(), w.cache(loading(s.load)), "k")
		<-s.reached
		time.AfterFunc(100*time.Millisecond, s.resume)
		client := w.client()
		together(8, func(int) { w.crowd(w.cacheOn(client, loading(w.slow(200*time.Millisecond))), 1, patience, "k") })
		assert.ErrorIs(t, (<-holder).err, errBroken)
		assert.Len(t, w.takeLoads(), 2)
	})
}

func TestAMergedLoadCanReadFromItsOwnCache(t *testing.T) {
	each(t, func(t *testing.T, w *world) {
		var c *Cache[string, string]
		c = w.cache(func(cfg *config) { cfg.MergeLoads, cfg.MaxConcurrentLoads = true, 1 }, loading(func(ctx context.Context, keys []string) (map[string]string, error) {
			if slices.ContainsFunc(keys, func(key string) bool { return strings.HasPrefix(key, "leaf") }) {
				time.Sleep(time.Millisecond)
				if _, _, err := c.Get(ctx, "root"); err != nil {
					return nil, err
				}
			}
			return w.load(ctx, keys)
		}))
		assert.Less(t, timed(func() {
			together(20, func(i int) { w.crowd(c, 1, patience, fmt.Sprint("leaf", i), "root") })
		}), 100*time.Millisecond)
	})
}

func TestCallersDoNotWaitInTurnForARowThatCannotBeShared(t *testing.T) {
	eachStyle(t, func(t *testing.T, w *world) {
		const query = 20 * time.Millisecond
		c := newCache(w, w.client(), Config[string, []string]{
			Key: strings.Clone, TTL: time.Hour, MaxConcurrentLoads: 100,
			Load: func(context.Context, []string) (map[string][]string, error) {
				time.Sleep(query)
				return map[string][]string{"k": {"caf\xe9"}}, nil
			},
		})
		took := openLoop(100, 5*time.Millisecond, func(int) bool {
			values, err := getMany(t.Context(), c, []string{"k"})
			defer clear(values["k"])
			return err == nil && slices.Equal(values["k"], []string{"caf\xe9"})
		})
		assert.EqualValues(t, 1, share(took))
		assert.LessOrEqual(t, slices.Max(took), 3*query)
	})
}
