package cache

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"maps"
	"math"
	"runtime"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/internal/testing/realcluster"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

// eachMode is each with leases and without.
func eachMode(t *testing.T, test func(t *testing.T, w *world, mode func(*config))) {
	modes(t, each, test)
}

// everyMode is everywhere with leases and without.
func everyMode(t *testing.T, test func(t *testing.T, w *world, mode func(*config))) {
	modes(t, everywhere, test)
}

func modes(t *testing.T, run func(*testing.T, func(*testing.T, *world)), test func(*testing.T, *world, func(*config))) {
	for name, mode := range map[string]func(*config){"leases": func(*config) {}, "NoLeases": noLeases} {
		t.Run(name, func(t *testing.T) { run(t, func(t *testing.T, w *world) { test(t, w, mode) }) })
	}
}

func TestMissesAreLoadedTogetherAndStoredBeforeTheReturn(t *testing.T) {
	everyMode(t, func(t *testing.T, w *world, mode func(*config)) {
		c := w.cache(mode)
		w.write("absent", "")
		assert.Equal(t, valuesOf("a", "b"), w.get(c, "a", "b", "a", "absent"))
		assert.Equal(t, valueOf("a"), w.stored("a"))
		assert.Empty(t, w.stored("absent"))
		assert.Equal(t, valuesOf("a", "b", "c"), w.get(c, "a", "b", "c", "absent"))
		assert.Equal(t, [][]string{{"a", "b", "absent"}, {"c", "absent"}}, w.takeLoads())
		assert.Equal(t, Stats{Hits: 2, Misses: 6, Loads: 2, LoadedKeys: 5}, c.Stats())

		value, found, err := c.Get(t.Context(), "a")
		require.NoError(t, err)
		assert.True(t, found)
		assert.Equal(t, valueOf("a"), value)
		_, found, err = c.Get(t.Context(), "absent")
		require.NoError(t, err)
		assert.False(t, found)
		assert.Empty(t, w.get(c))
	})
}

func TestHitsCostOneExchangePerNode(t *testing.T) {
	each(t, func(t *testing.T, w *world) {
		keys, exchanges := keysOf(1000), 0
		require.NoError(t, w.cache().PutMany(t.Context(), valuesOf(keys...)))
		client := w.hooked(redisbatch.Hooks{Exchange: func(context.Context, redisbatch.ExchangeInfo) { exchanges++ }})
		assert.Equal(t, valuesOf(keys...), w.get(w.cacheOn(client), keys...))
		assert.Equal(t, 3, exchanges)
	})
}

func TestAbsenceIsCachedForNotFoundTTL(t *testing.T) {
	eachMode(t, func(t *testing.T, w *world, mode func(*config)) {
		c := w.cache(mode, func(cfg *config) { cfg.NotFoundTTL, cfg.Jitter = time.Minute, 10*time.Minute })
		w.write("absent", "")
		assert.Empty(t, w.get(c, "absent"))
		assert.Empty(t, w.get(c, "absent"))
		assert.Len(t, w.takeLoads(), 1)
		assert.InDelta(t, 40*time.Second, w.rdb.PTTL(t.Context(), "absent").Val(), float64(20*time.Second))
	})
}

func TestJitterOnlyShortensTTLs(t *testing.T) {
	each(t, func(t *testing.T, w *world) {
		c, keys := w.cache(func(cfg *config) { cfg.Jitter = 30 * time.Minute }), keysOf(200)
		w.get(c, keys[:100]...)
		require.NoError(t, c.PutMany(t.Context(), valuesOf(keys[100:]...)))
		for half := range slices.Chunk(keys, 100) {
			least, most := time.Duration(math.MaxInt64), time.Duration(0)
			for _, key := range half {
				ttl := w.rdb.PTTL(t.Context(), key).Val()
				least, most = min(least, ttl), max(most, ttl)
			}
			assert.True(t, slices.IsSorted([]time.Duration{29 * time.Minute, least, 40 * time.Minute, 50 * time.Minute, most, time.Hour}), "%v to %v", least, most)
		}
	})
}

func TestRowsReturnedWithAnErrorAreNeitherServedNorCached(t *testing.T) {
	eachMode(t, func(t *testing.T, w *world, mode func(*config)) {
		c := w.cache(mode, func(cfg *config) { cfg.NotFoundTTL = time.Hour }, loading(func(context.Context, []string) (map[string]string, error) {
			return map[string]string{"a": "cut sh", "unasked": "x"}, errBroken
		}))
		keys := []string{"a", "secret"}
		values, err := c.GetMany(t.Context(), keys)
		assert.Empty(t, values)
		assert.ElementsMatch(t, keys, failedKeys(err))
		assert.ErrorIs(t, err, errBroken)
		assert.NotContains(t, err.Error(), "secret")
		assert.Empty(t, w.stored("a")+w.stored("secret")+w.stored("unasked"))

		w.store("a", "old")
		assert.ErrorIs(t, c.Refresh(t.Context(), keys), errBroken)
		assert.Equal(t, "old", w.stored("a"))

		value, found, err := c.GetOrLoad(t.Context(), "b", func(context.Context) (string, bool, error) { return "cut sh", true, errBroken })
		assert.ErrorIs(t, err, errBroken)
		assert.False(t, found)
		assert.Empty(t, value+w.stored("b"))
	})
}

func failedKeys(err error) []string {
	errs, _ := errors.AsType[KeyErrors[string]](err)
	return slices.Collect(maps.Keys(errs))
}

// picky is String, except that it refuses what has "bad" in it and panics at "panic".
type picky struct{}

var errPicky = errors.New("refused by the codec")

func (picky) Marshal(v string) ([]byte, error) {
	if strings.Contains(v, "panic") {
		panic(v)
	}
	_, err := picky{}.Unmarshal([]byte(v))
	return []byte(v), err
}

func (picky) Unmarshal(data []byte) (string, error) {
	if strings.Contains(string(data), "bad") {
		return "", errPicky
	}
	return string(data), nil
}

func pickyCodec(cfg *config) { cfg.Codec = picky{} }

func TestWhatDoesNotDecodeIsLoadedAgainAndReplaced(t *testing.T) {
	everyMode(t, func(t *testing.T, w *world, mode func(*config)) {
		c := w.cache(mode, pickyCodec)
		require.NoError(t, c.PutMany(t.Context(), valuesOf("a", "c")))
		w.store("b", "bad")
		w.store("future", reservedPrefix+"Z")
		w.store("short", leasePrefix+"123")

		keys := []string{"a", "b", "c", "future", "short"}
		assert.Equal(t, valuesOf(keys...), w.get(c, keys...))
		assert.Equal(t, valuesOf(keys...), w.get(c, keys...))
		assert.Equal(t, [][]string{{"b", "future", "short"}}, w.takeLoads())
		require.Len(t, w.absorbedErrors(), 1)
		assert.ErrorIs(t, w.absorbedErrors()[0], errPicky)
	})
}

func TestWhatDoesNotEncodeIsReturnedAndNotStored(t *testing.T) {
	everyMode(t, func(t *testing.T, w *world, mode func(*config)) {
		c := w.cache(mode, pickyCodec)
		assert.Equal(t, valuesOf("bad", "panic", "a"), w.get(c, "bad", "panic", "a"))
		assert.Equal(t, []string{"", "", valueOf("a")}, []string{w.stored("bad"), w.stored("panic"), w.stored("a")})
		assert.Len(t, w.absorbedErrors(), 2)

		for _, err := range []error{c.PutMany(t.Context(), valuesOf("bad", "b")), c.Refresh(t.Context(), []string{"bad", "c"})} {
			assert.ErrorIs(t, err, errPicky)
			assert.Len(t, err, 1)
		}
		assert.Equal(t, []string{valueOf("b"), valueOf("c")}, []string{w.stored("b"), w.stored("c")})
	})
}

func TestAKeyOfAnotherTypeIsLoadedAtOnceAndLeftAlone(t *testing.T) {
	everyMode(t, func(t *testing.T, w *world, mode func(*config)) {
		require.NoError(t, w.rdb.RPush(t.Context(), "list", "x").Err())
		c := w.cache(mode)
		assert.Equal(t, valuesOf("list", "a"), w.get(c, "list", "a"))
		assert.Equal(t, [][]string{{"list", "a"}}, w.takeLoads())
		assert.Zero(t, c.Stats().Waits)
		assert.Equal(t, "list", w.rdb.Type(t.Context(), "list").Val())
	})
}

func TestASickNodesKeysComeFromTheLoaderInTime(t *testing.T) {
	for name, sicken := range map[string]func(rig.Cluster, int) error{"frozen": rig.Cluster.Freeze, "killed": rig.Cluster.Stop} {
		t.Run(name, func(t *testing.T) {
			each(t, func(t *testing.T, w *world) {
				c, plain := w.cache(), w.cache(loading(nil))
				sick, healthy := rig.KeysOn(w.cluster, 0, 10, "key:"), rig.KeysOn(w.cluster, 1, 11, "key:")
				keys := slices.Concat(sick, healthy)
				w.get(c, keys[:20]...)
				w.get(plain, keys...)
				w.takeLoads()
				require.NoError(t, sicken(w.cluster, 0))

				ctx := within(t, 600*time.Millisecond)
				values, err := c.GetMany(ctx, keys)
				require.NoError(t, errors.Join(err, ctx.Err()))
				assert.Equal(t, valuesOf(keys...), values)
				assert.Equal(t, [][]string{append(sick, healthy[10])}, w.takeLoads())
				assert.Len(t, w.absorbedErrors(), 1)
				assert.EqualValues(t, 10, c.Stats().RedisErrors)

				// With nothing to stand in for Redis, its errors are errors, and never misses.
				values, err = plain.GetMany(within(t, 400*time.Millisecond), keys)
				assert.Equal(t, valuesOf(healthy...), values)
				for _, err := range []error{
					err, c.Invalidate(within(t, 400*time.Millisecond), keys...),
					c.PutMany(within(t, 400*time.Millisecond), valuesOf(keys...)),
				} {
					var errs KeyErrors[string]
					require.ErrorAs(t, err, &errs)
					assert.ElementsMatch(t, sick, slices.Collect(maps.Keys(errs)))
					assert.True(t, redisbatch.Retryable(errs[sick[0]]))
				}
			})
		})
	}
}

func TestANodeThatFreezesDuringALoadDoesNotCostTheRows(t *testing.T) {
	each(t, func(t *testing.T, w *world) {
		c := w.cache(loading(func(ctx context.Context, keys []string) (map[string]string, error) {
			assert.NoError(t, w.cluster.Freeze(w.cluster.NodeOf("a")))
			return w.load(ctx, keys)
		}))
		ctx := within(t, 600*time.Millisecond)
		values, err := c.GetMany(ctx, []string{"a"})
		require.NoError(t, errors.Join(err, ctx.Err()))
		assert.Equal(t, valuesOf("a"), values)
	})
}

func TestWithoutALoaderItGetsAndPuts(t *testing.T) {
	each(t, func(t *testing.T, w *world) {
		c := w.cache(loading(nil))
		require.NoError(t, c.PutMany(t.Context(), valuesOf("a", "b")))
		require.NoError(t, c.Invalidate(t.Context(), "b", "never stored"))
		w.store("leased", string(newLease()))
		assert.Equal(t, valuesOf("a"), w.get(c, "a", "b", "leased"))
		assert.ErrorContains(t, c.Refresh(t.Context(), []string{"a"}), "Config.Load")
	})
}

func TestRefreshReplacesWhatIsCached(t *testing.T) {
	everyMode(t, func(t *testing.T, w *world, mode func(*config)) {
		c := w.cache(mode)
		w.get(c, "changed", "removed")
		w.write("changed", "v2")
		w.write("removed", "")
		w.takeLoads()
		require.NoError(t, c.Refresh(t.Context(), []string{"changed", "removed", "new", "new"}))
		require.NoError(t, c.Refresh(t.Context(), nil))
		assert.Equal(t, [][]string{{"changed", "removed", "new"}}, w.takeLoads())
		assert.Equal(t, []string{"v2", "", valueOf("new")}, []string{w.stored("changed"), w.stored("removed"), w.stored("new")})
	})
}

func TestAnEndedContextLoadsNothing(t *testing.T) {
	each(t, func(t *testing.T, w *world) {
		c := w.cache()
		ctx, cancel := context.WithCancel(t.Context())
		cancel()
		_, err := c.GetMany(ctx, []string{"a"})
		assert.ErrorIs(t, err, context.Canceled)
		assert.ErrorIs(t, c.Refresh(ctx, []string{"a"}), context.Canceled)
		assert.Empty(t, w.takeLoads())
		assert.Empty(t, w.absorbedErrors())
	})
}

func TestNewNamesTheBadField(t *testing.T) {
	for field, spoil := range map[string]func(*config){
		"Key":          func(cfg *config) { cfg.Key = nil },
		"TTL":          func(cfg *config) { cfg.TTL = 0 },
		"Jitter":       func(cfg *config) { cfg.Jitter = cfg.TTL },
		"NotFoundTTL":  func(cfg *config) { cfg.NotFoundTTL = -1 },
		"LoadTimeout":  func(cfg *config) { cfg.LoadTimeout = math.MaxInt64 },
		"RedisTimeout": func(cfg *config) { cfg.RedisTimeout = -1 },

		"RefreshAfter is":    func(cfg *config) { cfg.RefreshAfter = -1 },
		"RefreshAfter must":  func(cfg *config) { cfg.RefreshAfter, cfg.Load = cfg.TTL, failing },
		"MaxLoadBatch":       func(cfg *config) { cfg.MaxLoadBatch = -1 },
		"MaxConcurrentLoads": func(cfg *config) { cfg.MaxConcurrentLoads = -1 },
		"Local.MaxBytes":     func(cfg *config) { cfg.Local = &LocalConfig{} },
		"Local.MaxAge":       func(cfg *config) { cfg.Local = &LocalConfig{MaxBytes: 1, MaxAge: -1} },
	} {
		cfg := config{Key: strings.ToLower, TTL: time.Hour}
		spoil(&cfg)
		_, err := New(new(redisbatch.Client), cfg)
		assert.ErrorContains(t, err, "Config."+field+" ")
	}
	for field, duration := range map[string]func(*config) *time.Duration{
		"TTL":          func(cfg *config) *time.Duration { return &cfg.TTL },
		"Jitter":       func(cfg *config) *time.Duration { return &cfg.Jitter },
		"NotFoundTTL":  func(cfg *config) *time.Duration { return &cfg.NotFoundTTL },
		"RefreshAfter": func(cfg *config) *time.Duration { return &cfg.RefreshAfter },
		"LoadTimeout":  func(cfg *config) *time.Duration { return &cfg.LoadTimeout },
		"RedisTimeout": func(cfg *config) *time.Duration { return &cfg.RedisTimeout },
		"Local.MaxAge": func(cfg *config) *time.Duration { cfg.Local = &LocalConfig{MaxBytes: 1}; return &cfg.Local.MaxAge },
	} {
		for _, unitless := range []time.Duration{1, 3600, time.Millisecond - 1} {
			cfg := config{Key: strings.ToLower, TTL: time.Hour}
			*duration(&cfg) = unitless
			_, err := New(new(redisbatch.Client), cfg)
			assert.ErrorContains(t, err, "Config."+field+" is "+unitless.String())
		}
	}
	_, err := New(nil, config{Key: strings.ToLower, TTL: time.Hour})
	assert.ErrorContains(t, err, "Client is nil")
}

func TestRepeatedKeysCostNothing(t *testing.T) {
	each(t, func(t *testing.T, w *world) {
		var items atomic.Int64
		c := w.cacheOn(w.hooked(redisbatch.Hooks{CallEnd: func(_ context.Context, info redisbatch.CallEndInfo) { items.Add(int64(info.Items)) }}))
		keys := slices.Repeat([]string{"a", "a", "b"}, 1000)
		given := slices.Clone(keys)
		require.NoError(t, c.PutMany(t.Context(), valuesOf("a", "b")))
		assert.Equal(t, valuesOf("a", "b"), w.get(c, keys...))
		require.NoError(t, c.Invalidate(t.Context(), keys...))
		assert.EqualValues(t, 6, items.Load())
		assert.Equal(t, given, keys)
	})
}

func TestTTLOfGivesEachValueItsOwnTTL(t *testing.T) {
	eachMode(t, func(t *testing.T, w *world, mode func(*config)) {
		ttls := map[string]time.Duration{"short": 10 * time.Minute, "long": 10 * time.Hour, "negative": -time.Second}
		c := w.cache(mode, func(cfg *config) {
			cfg.Jitter = 20 * time.Minute
			cfg.TTLOf = func(key, value string) time.Duration {
				assert.Equal(t, valueOf(key), value)
				return ttls[key]
			}
		})
		keys := []string{"short", "long", "default", "negative"}
		check := func() {
			for key, bounds := range map[string][2]int{"short": {4, 10}, "long": {579, 600}, "default": {39, 60}} {
				minutes := w.rdb.PTTL(t.Context(), key).Val().Minutes()
				assert.True(t, float64(bounds[0]) < minutes && minutes <= float64(bounds[1]), "%s: %v minutes", key, minutes)
			}
			assert.Empty(t, w.stored("negative"))
			require.NoError(t, c.Invalidate(t.Context(), keys...))
		}
		assert.Equal(t, valuesOf(keys...), w.get(c, keys...))
		assert.ErrorContains(t, errors.Join(w.absorbedErrors()...), "TTLOf")
		check()
		assert.ErrorContains(t, c.PutMany(t.Context(), valuesOf(keys...)), "TTLOf")
		check()
	})
}

func TestRowErrorsFailOnlyTheirKeys(t *testing.T) {
	each(t, func(t *testing.T, w *world) {
		rowErrs := RowErrors[string]{"bad": errBroken, "a": nil}
		for name, tc := range map[string]struct {
			err    error
			failed []string
		}{
			"plain":     {rowErrs, []string{"bad"}},
			"wrapped":   {fmt.Errorf("query: %w", rowErrs), []string{"bad"}},
			"empty":     {RowErrors[string](nil), nil},
			"joined":    {errors.Join(rowErrs, errBroken), []string{"a", "bad", "absent"}},
			"KeyErrors": {KeyErrors[string](rowErrs), []string{"a", "bad", "absent"}},
		} {
			c := w.cache(func(cfg *config) { cfg.NotFoundTTL = time.Hour }, loading(func(context.Context, []string) (map[string]string, error) {
				return valuesOf("a"), tc.err
			}))
			keys := []string{"a", "bad", "absent"}
			require.NoError(t, c.Invalidate(t.Context(), keys...))
			values, err := c.GetMany(t.Context(), keys)
			assert.Equal(t, map[bool]string{false: valueOf("a")}[slices.Contains(tc.failed, "a")], values["a"], name)
			assert.Equal(t, values["a"], w.stored("a"), name)
			errs, _ := errors.AsType[KeyErrors[string]](err)
			assert.ElementsMatch(t, tc.failed, slices.Collect(maps.Keys(errs)), name)
			for _, key := range keys[1:] {
				if slices.Contains(tc.failed, key) {
					assert.ErrorIs(t, errs[key], errBroken, name)
					assert.Empty(t, w.stored(key), name)
				} else {
					assert.Equal(t, absenceMarker, w.stored(key), name)
				}
			}
		}
	})
}

func TestOnLoadDescribesEachLoad(t *testing.T) {
	each(t, func(t *testing.T, w *world) {
		infos := make(chan LoadInfo, 10)
		c := w.cache(refreshAfter(time.Minute), func(cfg *config) { cfg.OnLoad = func(_ context.Context, info LoadInfo) { infos <- info } },
			loading(func(ctx context.Context, keys []string) (map[string]string, error) {
				if keys[0] == "bad" {
					return failing(ctx, keys)
				}
				return w.slow(5*time.Millisecond)(ctx, keys)
			}))
		expect := func(keys int, reason LoadReason) {
			info := <-infos
			assert.GreaterOrEqual(t, info.Duration, 5*time.Millisecond)
			assert.Equal(t, LoadInfo{Keys: keys, Reason: reason, Duration: info.Duration}, info)
		}
		w.get(c, "a", "b")
		expect(2, LoadMiss)
		require.NoError(t, c.Refresh(t.Context(), []string{"a"}))
		expect(1, LoadRefresh)
		require.NoError(t, w.rdb.RPush(t.Context(), "list", "x").Err())
		w.get(c, "list")
		expect(1, LoadUnleased)
		w.store("old", "v0")
		w.get(c, "old")
		expect(1, LoadRefreshAfter)
		_, err := c.GetMany(t.Context(), []string{"bad"})
		assert.ErrorIs(t, err, errBroken)
		assert.ErrorIs(t, (<-infos).Err, errBroken)
	})
}

func TestInvalidateIsSentEvenIfItsContextHasEnded(t *testing.T) {
	each(t, func(t *testing.T, w *world) {
		c := w.cache()
		cancelled, cancel := context.WithCancel(t.Context())
		cancel()
		for _, ctx := range []context.Context{cancelled, within(t, -time.Second)} {
			w.store("k", "v1")
			require.NoError(t, c.Invalidate(ctx, "k"))
			assert.Empty(t, w.stored("k"))
		}

		require.NoError(t, w.cluster.Freeze(w.cluster.NodeOf("k")))
		c = w.cache(func(cfg *config) { cfg.RedisTimeout = 50 * time.Millisecond })
		assert.ErrorIs(t, c.Invalidate(cancelled, "k"), context.DeadlineExceeded)
	})
}

func TestUserCodeThatPanicsOrExitsOnTheCachesGoroutinesStrandsNobody(t *testing.T) {
	for text, crash := range map[string]func(){"oh no": func() { panic("oh no") }, "ended its goroutine": runtime.Goexit} {
		t.Run(text, func(t *testing.T) { each(t, func(t *testing.T, w *world) { testCrashes(t, w, text, crash) }) })
	}
}

// crashing is String, except that it crashes at encoding what has "crash" in it.
type crashing struct {
	String
	crash func()
}

func (c crashing) Marshal(v string) ([]byte, error) {
	if strings.Contains(v, "crash") {
		c.crash()
	}
	return []byte(v), nil
}

func testCrashes(t *testing.T, w *world, text string, crash func()) {
	var crashes atomic.Int64
	explode := func() {
		crashes.Add(1)
		crash()
	}
	c := w.cache(pickyCodec, func(cfg *config) {
		cfg.OnError = func(context.Context, error) { explode() }
		cfg.OnLoad = func(context.Context, LoadInfo) { explode() }
		cfg.TTLOf = func(string, string) time.Duration { explode(); return 0 }
	})
	for round := range 3 {
		assert.Equal(t, valuesOf("bad", "a"), w.get(c, "bad", "a"))
		assert.EqualValues(t, 5*(round+1), crashes.Load(), "OnLoad, TTLOf, and OnError for those and the codec")
		assert.Empty(t, w.stored("a"))
	}

	c = w.cache(func(cfg *config) { cfg.Codec = crashing{crash: crash} })
	assert.Equal(t, valuesOf("c", "crash", "d"), w.get(c, "c", "crash", "d"))
	assert.Equal(t, []string{valueOf("c"), "", valueOf("d")}, []string{w.stored("c"), w.stored("crash"), w.stored("d")})
	require.Len(t, w.absorbedErrors(), 1)
	assert.ErrorContains(t, w.absorbedErrors()[0], text)

	// TTLOf also runs to find the age of a value that has no stamp.
	c = w.cache(refreshAfter(time.Minute), func(cfg *config) {
		cfg.TTLOf = func(_, value string) time.Duration {
			if value == "old" {
				crash()
			}
			return 0
		}
	})
	require.NoError(t, w.rdb.Set(t.Context(), "aged", "old", time.Hour).Err())
	w.await(func() bool { return w.get(c, "aged")["aged"] == valueOf("aged") })

	var calls atomic.Int64
	before := len(w.absorbedErrors())
	c = w.cacheOn(w.hooked(redisbatch.Hooks{CallEnd: func(context.Context, redisbatch.CallEndInfo) {
		if n := calls.Add(1); n == 2 || n == 3 { // the lease and its release
			crash()
		}
	}}))
	assert.Equal(t, valuesOf("b"), w.get(c, "b"))
	assert.ErrorContains(t, errors.Join(w.absorbedErrors()[before:]...), text)
	time.Sleep(4 * firstRetry) // The lease had no reply, so it is given up in the background.
	assert.Empty(t, w.stored("b"))
}

func TestAColdClientOnASilentClusterLeavesTimeForTheSource(t *testing.T) {
	each(t, func(t *testing.T, w *world) {
		require.NoError(t, errors.Join(w.cluster.Freeze(0), w.cluster.Freeze(1), w.cluster.Freeze(2)))
		keys := keysOf(2 * smallStepKeys)
		read := func(ctx context.Context) time.Duration {
			return timed(func() { assert.Equal(t, answer{values: valuesOf(keys...)}, <-start(ctx, w.cache(), keys...)) })
		}
		assert.Equal(t, maxSilence, read(t.Context()))
		assert.Equal(t, time.Second/2, read(within(t, time.Second)))
	})
}

const releasedACL = "on >password ~app:* +get +mget +set +mset +unlink +pexpire +eval +pttl +exists +asking +cluster|slots"

// user adds a user to the real servers, and returns the tweak that logs in as it.
func (w *world) user(rules string) func(*redis.ClusterOptions) {
	name := rand.Text()
	args := []any{"ACL", "SETUSER", name}
	for rule := range strings.FieldsSeq(rules) {
		args = append(args, rule)
	}
	for node := range w.cluster.Addrs() {
		admin := w.cluster.(*realcluster.Cluster).Admin(node)
		require.NoError(w.t, admin.Do(w.t.Context(), args...).Err())
		w.t.Cleanup(func() { assert.NoError(w.t, admin.ACLDelUser(context.Background(), name).Err()) })
	}
	return func(o *redis.ClusterOptions) { o.Username, o.Password = name, "password" }
}

func TestTheReleasedACLLineIsEnough(t *testing.T) {
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		w := newWorld(t, way, rig.SharedReal(t))
		c := w.cacheOn(w.client(w.user(releasedACL)), refreshAfter(time.Minute))
		keys := []string{"app:a", "app:b"}
		require.NoError(t, c.Invalidate(t.Context(), keys...))
		assert.Equal(t, valuesOf(keys...), w.get(c, keys...))
		require.NoError(t, c.PutMany(t.Context(), valuesOf(keys...)))
		require.NoError(t, c.Refresh(t.Context(), keys))
		w.store("app:a", "v0")
		w.await(func() bool { return w.get(c, "app:a")["app:a"] == valueOf("app:a") })
		assert.Empty(t, w.absorbedErrors())
	})
}
