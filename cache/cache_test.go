package cache

import (
	"context"
	"errors"
	"maps"
	"math"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/internal/rig"
)

// eachMode runs test with leases and without.
func eachMode(t *testing.T, test func(t *testing.T, w *world, mode func(*config))) {
	for name, mode := range map[string]func(*config){"leases": func(*config) {}, "NoLeases": noLeases} {
		t.Run(name, func(t *testing.T) { each(t, func(t *testing.T, w *world) { test(t, w, mode) }) })
	}
}

func TestMissesAreLoadedTogetherAndStoredBeforeTheReturn(t *testing.T) {
	eachMode(t, func(t *testing.T, w *world, mode func(*config)) {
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
		client, err := redisbatch.New(w.rdb, &redisbatch.Options{Hooks: redisbatch.Hooks{
			Exchange: func(context.Context, redisbatch.ExchangeInfo) { exchanges++ },
		}})
		require.NoError(t, err)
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

func TestRowsReturnedWithAnErrorAreCachedAndTheRestAreErrors(t *testing.T) {
	eachMode(t, func(t *testing.T, w *world, mode func(*config)) {
		broken := errors.New("a shard of the source is down")
		c := w.cache(mode, func(cfg *config) { cfg.NotFoundTTL = time.Hour }, loading(func(context.Context, []string) (map[string]string, error) {
			return valuesOf("a", "unasked"), broken
		}))
		values, err := c.GetMany(t.Context(), []string{"a", "secret"})
		assert.Equal(t, valuesOf("a"), values)
		var errs KeyErrors[string]
		require.ErrorAs(t, err, &errs)
		assert.Equal(t, []string{"secret"}, slices.Collect(maps.Keys(errs)))
		assert.ErrorIs(t, err, broken)
		assert.NotContains(t, err.Error(), "secret")
		assert.Equal(t, []string{valueOf("a"), "", ""}, []string{w.stored("a"), w.stored("secret"), w.stored("unasked")})
	})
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
	eachMode(t, func(t *testing.T, w *world, mode func(*config)) {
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
	eachMode(t, func(t *testing.T, w *world, mode func(*config)) {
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
	eachMode(t, func(t *testing.T, w *world, mode func(*config)) {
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
	eachMode(t, func(t *testing.T, w *world, mode func(*config)) {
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
	} {
		cfg := config{Key: strings.ToLower, TTL: time.Hour}
		spoil(&cfg)
		_, err := New(new(redisbatch.Client), cfg)
		assert.ErrorContains(t, err, "Config."+field+" ")
	}
	_, err := New(nil, config{Key: strings.ToLower, TTL: time.Hour})
	assert.ErrorContains(t, err, "Client is nil")
}
