package cache

import (
	"bytes"
	"context"
	"errors"
	"net"
	"os/exec"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"
	"weak"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/clustertest"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

// staleBound is the longest that promise 10 lets a replaced value be served.
const staleBound = time.Second

// eachLocal is each for Local, which needs Open.
func eachLocal(t *testing.T, test func(t *testing.T, w *world)) {
	rig.Bubble(t, func(t *testing.T) { test(t, newWorld(t, rig.Open, new(clustertest.Network).Run(t, 3))) })
}

// everyLocal is everywhere for Local.
func everyLocal(t *testing.T, test func(t *testing.T, w *world)) {
	t.Run("virtual", func(t *testing.T) { eachLocal(t, test) })
	t.Run("real", func(t *testing.T) { test(t, newWorld(t, rig.Open, rig.SharedReal(t))) })
}

func withLocal(cfg *config) { cfg.Local = &LocalConfig{MaxBytes: 1 << 20} }

// keep returns once a read of keys has come wholly from memory, and what it read.
func (w *world) keep(c *Cache[string, string], keys ...string) (values map[string]string) {
	w.t.Helper()
	for deadline := time.Now().Add(3 * w.patience()); ; time.Sleep(time.Millisecond) {
		before := c.Stats().LocalHits
		values, _ = c.GetMany(within(w.t, w.patience()), keys)
		if c.Stats().LocalHits-before == uint64(len(keys)) {
			return values
		}
		require.True(w.t, time.Now().Before(deadline), "the keys are never kept: %v", w.absorbedErrors())
	}
}

// sees checks that c comes to read want for key, and never reads anything else
// from memory in a call that begins more than staleBound from now.
func (w *world) sees(c *Cache[string, string], key, want string) {
	w.t.Helper()
	for changed := time.Now(); ; time.Sleep(time.Millisecond) {
		late := time.Since(changed) > staleBound
		value, _, _ := c.Get(within(w.t, 200*time.Millisecond), key)
		if value == want {
			return
		}
		require.False(w.t, late && value != "", "it still reads %q", value)
		require.Less(w.t, time.Since(changed), 3*w.patience())
	}
}

func TestLocalHitsDoNotReachRedis(t *testing.T) {
	eachLocal(t, func(t *testing.T, w *world) {
		var calls atomic.Int64
		tags, err := redisbatch.SpreadTags("hot:%d", 4)
		require.NoError(t, err)
		client := w.hooked(redisbatch.Hooks{CallEnd: func(context.Context, redisbatch.CallEndInfo) { calls.Add(1) }})
		c := w.cacheOn(client, func(cfg *config) {
			cfg.Local, cfg.NotFoundTTL = &LocalConfig{MaxBytes: 1 << 20, Prefix: "{hot:"}, time.Hour
			cfg.Key = func(key string) string {
				if key == "cold" {
					return key
				}
				return tags.Key(key)
			}
		})
		w.write("absent", "")
		keys := append(keysOf(50), "absent", "key:0")
		w.keep(c, keys...)
		before := calls.Load()
		assert.Equal(t, valuesOf(keys[:50]...), w.keep(c, keys...))
		assert.Equal(t, before, calls.Load())

		hits := c.Stats().LocalHits
		for range 3 {
			assert.Equal(t, valuesOf("cold"), w.get(c, "cold"))
		}
		assert.Equal(t, hits, c.Stats().LocalHits, "it lacks the prefix")

		require.NoError(t, errors.Join(c.Close(), c.Close()))
		for range 2 {
			assert.Equal(t, valuesOf(keys[:50]...), w.get(c, keys...))
		}
		assert.Equal(t, hits, c.Stats().LocalHits, "it is closed")
		assert.Empty(t, w.absorbedErrors())
	})
}

func TestAPrefixThatMatchesNoNameIsReportedOnce(t *testing.T) {
	eachLocal(t, func(t *testing.T, w *world) {
		c := w.cache(withLocal, func(cfg *config) { cfg.Local.Prefix = "user:" })
		w.get(c)
		together(10, func(i int) { w.get(c, "{user:1}"+strconv.Itoa(i)) })
		require.Len(t, w.absorbedErrors(), 1)
		assert.ErrorContains(t, w.absorbedErrors()[0], "Local.Prefix")
	})
}

func TestEachCallerGetsItsOwnLocalValue(t *testing.T) {
	eachLocal(t, func(t *testing.T, w *world) {
		c := newCache(w, w.client(), Config[string, []byte]{Key: strings.Clone, TTL: time.Hour, Codec: Bytes{}, Local: &LocalConfig{MaxBytes: 1 << 20}})
		rows := map[string][]byte{"a": []byte("one"), "b": []byte("two"), "empty": {}}
		require.NoError(t, c.PutMany(t.Context(), rows))
		w.store("leased", string(newLease()))
		w.await(func() bool {
			values, err := c.GetMany(t.Context(), []string{"empty", "a", "b", "leased"})
			_ = append(values["a"], "overrun"...)
			assert.NoError(t, err)
			assert.Equal(t, rows, values)
			clear(values["a"])
			return c.Stats().LocalHits > 10
		})
		_, kept := c.local.entries.GetIfPresent("leased")
		assert.False(t, kept)
	})
}

func TestAKeptLocalValueHoldsLittleElseAlive(t *testing.T) {
	eachLocal(t, func(t *testing.T, w *world) {
		c := newCache(w, w.client(), Config[string, []byte]{Key: strings.Clone, TTL: time.Hour, Codec: Bytes{}, Local: &LocalConfig{MaxBytes: 1 << 20}})
		keys, rows := keysOf(300), map[string][]byte{}
		for _, key := range keys {
			rows[key] = make([]byte, 64)
		}
		require.NoError(t, c.PutMany(t.Context(), rows))
		var kept []byte
		var all []weak.Pointer[byte]
		w.await(func() bool {
			before := c.Stats().LocalHits
			values, err := c.GetMany(t.Context(), keys)
			require.NoError(t, err)
			kept, all = values[keys[0]], nil
			for _, value := range values {
				all = append(all, weak.Make(&value[0]))
			}
			return c.Stats().LocalHits-before == uint64(len(keys))
		})
		runtime.GC()
		alive := slices.DeleteFunc(all, func(p weak.Pointer[byte]) bool { return p.Value() == nil })
		assert.LessOrEqual(t, len(alive)*len(kept), 1024)
		runtime.KeepAlive(kept)
	})
}

// counting is a codec that expands a stored count into that many bytes.
type counting struct{ decodes *atomic.Int64 }

type page struct {
	number [1]int
	text   string
}

func (counting) Marshal(p page) ([]byte, error) {
	return strconv.AppendInt(nil, int64(len(p.text)), 10), nil
}

func (c counting) Unmarshal(data []byte) (page, error) {
	c.decodes.Add(1)
	n, err := strconv.Atoi(string(data))
	return page{[1]int{n}, strings.Repeat("x", n)}, err
}

func TestAPlainValueIsKeptDecodedAndWeighedAsSuch(t *testing.T) {
	eachLocal(t, func(t *testing.T, w *world) {
		codec := counting{new(atomic.Int64)}
		c := newCache(w, w.client(), Config[string, page]{Key: strings.Clone, TTL: time.Hour, Codec: codec, Local: &LocalConfig{MaxBytes: 1 << 20}})
		w.store("k", "5000")
		w.store("junk", "no number")
		get := func() bool {
			before := c.Stats().LocalHits
			values, err := c.GetMany(t.Context(), []string{"k", "junk", "k"})
			assert.NoError(t, err)
			assert.Equal(t, map[string]page{"k": {[1]int{5000}, strings.Repeat("x", 5000)}}, values)
			return c.Stats().LocalHits == before+2
		}
		w.await(get)
		assert.Greater(t, c.local.get("k", time.Now()).weight, uint32(5000))
		assert.Nil(t, c.local.get("junk", time.Now()))

		before := codec.decodes.Load()
		_, _, err := c.Get(t.Context(), "k")
		require.NoError(t, err)
		assert.Equal(t, before, codec.decodes.Load())
	})
}

func TestLocalSeesItsOwnWritesBeforeTheirNotices(t *testing.T) {
	eachLocal(t, func(t *testing.T, w *world) {
		// A tracking connection is told apart by what it sends, and hears everything late.
		c := w.cacheOn(w.client(lateNotices(100*time.Millisecond)), withLocal)
		w.keep(c, "k")
		require.NoError(t, c.PutMany(t.Context(), map[string]string{"k": "put"}))
		assert.Equal(t, "put", w.get(c, "k")["k"])
		w.keep(c, "k")
		w.write("k", "invalidated")
		require.NoError(t, c.Invalidate(t.Context(), "k"))
		assert.Equal(t, "invalidated", w.get(c, "k")["k"])
		time.Sleep(300 * time.Millisecond)
		w.keep(c, "k")
		w.write("k", "refreshed")
		require.NoError(t, c.Refresh(t.Context(), []string{"k"}))
		assert.Equal(t, "refreshed", w.get(c, "k")["k"])
	})
}

func TestALocalEntryGoesWhenItsKeyChanges(t *testing.T) {
	everyLocal(t, func(t *testing.T, w *world) {
		client, faults := w.faulty()
		c, slot := w.cacheOn(client, withLocal, loading(nil)), redisbatch.Slot("k")
		next := func() int { return (w.cluster.NodeOf("k") + 1) % 3 }
		for _, tc := range []struct {
			name   string
			change func() error
			want   string
		}{
			{"set", func() error { return w.rdb.Set(t.Context(), "k", "new", 0).Err() }, "new"},
			{"deleted", func() error { return w.rdb.Del(t.Context(), "k").Err() }, ""},
			{"expired", func() error {
				defer w.cluster.FastForward(20 * time.Millisecond)
				return w.rdb.PExpire(t.Context(), "k", 10*time.Millisecond).Err()
			}, ""},
			{"flushed", func() error {
				return w.rdb.ForEachMaster(t.Context(), func(ctx context.Context, node *redis.Client) error { return node.FlushAll(ctx).Err() })
			}, ""},
			{"moved, then set", func() error {
				err := w.cluster.MoveSlot(slot, next())
				assert.Equal(t, "old", w.keep(c, "k")["k"])
				return errors.Join(err, w.rdb.Set(t.Context(), "k", "new", 0).Err())
			}, "new"},
			{"set while the connection is reset", func() error {
				faults.ForgetAndReset(w.addrOf("k"))
				return w.rdb.Set(t.Context(), "k", "new", 0).Err()
			}, "new"},
			{"set while the connection is silently dead", func() error {
				faults.ForgetSilently(w.addrOf("k"))
				return w.rdb.Set(t.Context(), "k", "new", 0).Err()
			}, "new"},
		} {
			if w.real && strings.Contains(tc.name, "connection") { // only the network differs, and they take seconds
				continue
			}
			t.Log(tc.name)
			w.store("k", "old")
			w.sees(c, "k", "old")
			w.await(func() bool { return w.keep(c, "k")["k"] == "old" })
			require.NoError(t, tc.change())
			w.sees(c, "k", tc.want)
			if tc.want == "" {
				assert.Empty(t, w.get(c, "k"))
			}
		}
	})
}

func TestALocalEntryIsNotServedOnceItsNodeHasBeenSilentForASecond(t *testing.T) {
	eachLocal(t, func(t *testing.T, w *world) {
		sick, well := rig.KeysOn(w.cluster, 0, 1, "k")[0], rig.KeysOn(w.cluster, 1, 1, "k")[0]
		c := w.cache(withLocal)
		w.keep(c, sick, well)
		require.NoError(t, w.cluster.Freeze(0))
		w.write(sick, "from the source")
		time.Sleep(staleBound)
		assert.Equal(t, "from the source", (<-start(within(t, 400*time.Millisecond), c, sick)).values[sick])
		w.keep(c, well)
		require.NoError(t, w.cluster.Resume(0))
		w.keep(c, sick)
	})
}

func TestLocalFollowsASlotToAPrimaryThatOwnsNothingYet(t *testing.T) {
	eachLocal(t, func(t *testing.T, w *world) {
		c := w.cache(withLocal)
		w.keep(c, "k")
		added, err := w.cluster.AddPrimary()
		require.NoError(t, err)
		require.NoError(t, w.cluster.BeginMigration(redisbatch.Slot("k"), added))
		require.NoError(t, w.cluster.MigrateKeys("k"))
		for _, value := range []string{"while importing", "after the handover"} {
			time.Sleep(staleBound / 2)
			w.keep(c, "k")
			require.NoError(t, w.cache().PutMany(t.Context(), map[string]string{"k": value}))
			w.sees(c, "k", value)
			require.NoError(t, w.cluster.MoveSlot(redisbatch.Slot("k"), added))
		}
	})
}

// The schedule:
//
//	reader                  writer
//	Redis answers v1
//	                        sets v2
//	                        the notice arrives
//	the reply arrives, and must not be kept
func TestANoticeThatOvertakesAReplyKeepsItOut(t *testing.T) {
	eachLocal(t, func(t *testing.T, w *world) {
		var hold atomic.Bool
		reached, resume := make(chan struct{}), make(chan struct{})
		c := w.cacheOn(w.hooked(redisbatch.Hooks{CallEnd: func(context.Context, redisbatch.CallEndInfo) {
			if hold.CompareAndSwap(true, false) {
				close(reached)
				<-resume
			}
		}}), withLocal)
		// Notices from one node come in order, so the witness shows when they have arrived.
		const key, witness = "{k}", "{k}witness"
		announce := func(value string) {
			w.keep(c, witness)
			w.store(key, value)
			w.store(witness, value)
			w.sees(c, witness, value)
		}
		announce("v1")
		hold.Store(true)
		slow := start(t.Context(), c, key)
		<-reached
		announce("v2")
		close(resume)
		assert.Equal(t, "v1", (<-slow).values[key])
		assert.Equal(t, "v2", w.get(c, key)[key])
	})
}

func TestALocalEntryEndsWithItsTTLOrMaxAge(t *testing.T) {
	eachLocal(t, func(t *testing.T, w *world) {
		// The in-process cluster expires nothing by itself, so no notice comes.
		const life = 300 * time.Millisecond
		byTTL, byAge := w.cache(withLocal, func(cfg *config) { cfg.TTL = life }), w.cache(withLocal, func(cfg *config) { cfg.Local.MaxAge = life })
		for key, c := range map[string]*Cache[string, string]{"k": byTTL, "other": byAge} {
			w.keep(c, key)
			time.Sleep(life)
			before := c.Stats().LocalHits
			w.get(c, key)
			assert.Equal(t, before, c.Stats().LocalHits, key)
		}
	})
}

func TestLocalHitsStillSetOffRefreshAfter(t *testing.T) {
	eachLocal(t, func(t *testing.T, w *world) {
		c := w.cache(withLocal, refreshAfter(300*time.Millisecond))
		w.keep(c, "k")
		w.write("k", "v2")
		w.await(func() bool { return w.keep(c, "k")["k"] == "v2" })
		assert.EqualValues(t, 1, c.Stats().Misses)
	})
}

func TestLocalNeedsAClientFromOpen(t *testing.T) {
	client, err := redisbatch.New(rig.Client(t, []string{"127.0.0.1:1"}), nil) // it is never dialled
	require.NoError(t, err)
	_, err = New(client, config{Key: strings.Clone, TTL: time.Hour, Local: &LocalConfig{MaxBytes: 1}})
	assert.ErrorContains(t, err, "Config.Local")
	assert.ErrorContains(t, err, "Open")
}

func TestWhereTrackingIsRefusedReadsGoToRedis(t *testing.T) {
	w := newWorld(t, rig.Open, rig.SharedReal(t))
	for rules, refused := range map[string]string{releasedACL: "CLIENT TRACKING", releasedACL + " +client|tracking": "CLUSTER NODES"} {
		c := w.cacheOn(w.client(w.user(rules)), withLocal)
		w.await(func() bool { return strings.Count(errorText(w.absorbedErrors()), refused+": NOPERM") == 3 })
		for range 3 {
			assert.Equal(t, valuesOf("app:a"), w.get(c, "app:a"))
		}
		assert.Zero(t, c.Stats().LocalHits)
	}
	w.keep(w.cacheOn(w.client(w.user(releasedACL+" +client|tracking +cluster|nodes")), withLocal), "app:a")
	assert.Len(t, w.absorbedErrors(), 6, "each is told once")
}

func errorText(errs []error) string {
	if len(errs) == 0 {
		return ""
	}
	return errors.Join(errs...).Error()
}

func TestLocalKeepsTheHeapWithinTwiceMaxBytes(t *testing.T) {
	t.Parallel()
	rig.InOwnProcess(t, testLocalHeap)
}

func testLocalHeap(t *testing.T) {
	const maxBytes = 1 << 20
	w := newWorld(t, rig.Open, rig.SharedReal(t))
	for _, size := range []int{200, 4097} {
		value := strings.Repeat("x", size)
		pass := func(c *Cache[string, string], write bool) {
			const batches = 50 // whose keys are made one batch at a time, to keep them out of the figures
			for b := range batches {
				keys, items := keysOf(10*maxBytes/size/batches+1), []redisbatch.Item(nil)
				for i := range keys {
					keys[i] += ":" + strconv.Itoa(b)
					items = append(items, redisbatch.Item{Key: keys[i], Value: []byte(value)})
				}
				if write {
					_, err := c.store.client.PutMany(t.Context(), items)
					require.NoError(t, err)
				}
				require.Len(t, w.get(c, keys...), len(keys))
			}
		}
		client := w.client()
		pass(w.cacheOn(client), true)
		without := rig.LiveHeap()

		c := w.cacheOn(client, func(cfg *config) { cfg.Local = &LocalConfig{MaxBytes: maxBytes} })
		w.keep(c, keysOf(20)...)
		pass(c, false)
		grown := rig.LiveHeap() - without
		t.Logf("values of %d bytes: the heap has grown by %.2f times MaxBytes", size, float64(grown)/maxBytes)
		assert.Less(t, grown, 2*maxBytes)
		assert.Greater(t, grown, maxBytes/2)
		assert.Empty(t, c.local.marks)
		require.NoError(t, c.Close())
	}
}

func TestTheRootPackageDoesNotImportOtter(t *testing.T) {
	for pkg, want := range map[string]bool{"..": false, ".": true} {
		deps, err := exec.Command("go", "list", "-deps", pkg).Output()
		require.NoError(t, err)
		assert.Equal(t, want, strings.Contains(string(deps), "/otter/"), pkg)
	}
}

// lateNotices delays each read on the connections that have asked for tracking.
func lateNotices(d time.Duration) func(*redis.ClusterOptions) {
	return tap(func(written []byte) bool { return bytes.Contains(written, []byte("tracking")) },
		func(_ net.Conn, n int, err error) (int, error) {
			time.Sleep(d)
			return n, err
		})
}
