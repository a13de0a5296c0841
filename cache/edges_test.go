package cache

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/clustertest"
	"github.com/redisbatch/redisbatch/internal/callback"
	"github.com/redisbatch/redisbatch/internal/testing/realcluster"
)

func keepAbsences(cfg *config) { cfg.NotFoundTTL = time.Hour }

func TestACallCanBringItsOwnLoader(t *testing.T) {
	everywhere(t, func(t *testing.T, w *world) {
		c := w.cache(loading(nil), keepAbsences)
		for _, exists := range []bool{true, false} {
			key, loads := fmt.Sprint(exists), 0
			for range 2 {
				value, found, err := c.GetOrLoad(t.Context(), key, func(context.Context) (string, bool, error) {
					loads++
					return "row", exists, nil
				})
				require.NoError(t, err)
				assert.Equal(t, exists, found)
				assert.Equal(t, map[bool]string{true: "row"}[exists], value)
			}
			assert.Equal(t, 1, loads)
		}
		values, err := c.GetManyOrLoad(t.Context(), []string{"true", "a", "false", "b"}, w.load)
		require.NoError(t, err)
		assert.Equal(t, map[string]string{"true": "row", "a": valueOf("a"), "b": valueOf("b")}, values)
		assert.Equal(t, [][]string{{"a", "b"}}, w.takeLoads())
		assert.Zero(t, c.Stats().LoadErrors)

		_, _, err = c.GetOrLoad(t.Context(), "k", func(context.Context) (string, bool, error) { return "", false, RowErrors[string]{"other": errBroken} })
		assert.ErrorIs(t, err, errBroken, "any error of a loader of one key is that key's")
		_, _, err = c.GetOrLoad(t.Context(), "k", nil)
		assert.ErrorIs(t, err, errNoLoader)
		_, err = c.GetManyOrLoad(t.Context(), []string{"k"}, nil)
		assert.ErrorIs(t, err, errNoLoader)
		assert.Empty(t, w.stored("k"))
		assert.Empty(t, w.absorbedErrors())
	})
}

func TestRefreshAfterNeedsNoLoadIfCallsBringTheirOwn(t *testing.T) {
	each(t, func(t *testing.T, w *world) {
		c := w.cache(loading(nil), refreshAfter(time.Minute))
		w.store("k", "old")
		w.get(c, "k")
		assert.True(t, idle(c))
		values, err := c.GetManyOrLoad(t.Context(), []string{"k"}, w.load)
		assert.Equal(t, answer{values: map[string]string{"k": "old"}}, answer{values, err})
		w.await(func() bool { return w.get(c, "k")["k"] == valueOf("k") })
	})
}

func TestPutTakesATTLOfItsOwn(t *testing.T) {
	each(t, func(t *testing.T, w *world) {
		c := w.cache(func(cfg *config) {
			cfg.TTLOf = func(key, _ string) time.Duration { return map[string]time.Duration{"of": time.Minute}[key] }
		})
		for _, tc := range []struct {
			key       string
			ttl, want time.Duration
		}{{"k", 0, time.Hour}, {"k", 2 * time.Hour, 2 * time.Hour}, {"of", 0, time.Minute}, {"of", time.Second, time.Second}} {
			require.NoError(t, c.Put(t.Context(), tc.key, "put", tc.ttl))
			assert.Equal(t, tc.want, w.rdb.PTTL(t.Context(), tc.key).Val())
			assert.Equal(t, "put", w.get(c, tc.key)[tc.key])
		}
		for _, ttl := range []time.Duration{-time.Second, 3600} {
			assert.ErrorContains(t, c.Put(t.Context(), "bad", "put", ttl), "ttl is "+ttl.String())
		}
		assert.Empty(t, w.stored("bad"))
	})
}

func TestAKeyThatTheSourceRespellsIsNotCachedAsAbsent(t *testing.T) {
	lowering := loading(func(_ context.Context, keys []string) (map[string]string, error) {
		rows, errs := map[string]string{}, RowErrors[string]{}
		for _, key := range keys {
			if key = strings.ToLower(key); key == "broken" {
				errs[key] = errBroken
			} else if key != "absent" {
				rows[key] = valueOf(key)
			}
		}
		return rows, errs
	})
	eachMode(t, func(t *testing.T, w *world, mode func(*config)) {
		c := w.cache(mode, lowering, keepAbsences)
		for i, key := range []string{"Quince", "Broken"} {
			assert.Equal(t, valuesOf("pear"), w.get(c, key, "pear", "absent"))
			assert.Equal(t, slices.Repeat([]error{errUnasked}, i+1), w.absorbedErrors())
			assert.Equal(t, valueOf("pear"), w.stored(key)+w.stored("quince")+w.stored("absent")+w.stored("pear"))
		}
		assert.NotContains(t, errUnasked.Error(), "uince")

		// With a Key that allows for it, the row is matched by its name.
		c = w.cache(mode, lowering, keepAbsences, func(cfg *config) { cfg.Key = strings.ToLower })
		values, err := c.GetMany(t.Context(), []string{"Quince", "Broken", "Absent"})
		assert.Equal(t, map[string]string{"Quince": valueOf("quince")}, values)
		assert.Equal(t, []string{"Broken"}, failedKeys(err))
		assert.Equal(t, []string{valueOf("quince"), "", absenceMarker}, []string{w.stored("quince"), w.stored("broken"), w.stored("absent")})
		assert.Len(t, w.absorbedErrors(), 2)
	})
}

type pair = [2]int

// pairCache returns a Cache whose Key runs the two numbers together.
func pairCache(w *world, local *LocalConfig) *Cache[pair, string] {
	return newCache(w, w.client(), Config[pair, string]{
		Key: func(p pair) string { return fmt.Sprintf("%d%d", p[0], p[1]) }, TTL: time.Hour, Codec: String{}, Local: local,
		Load: func(_ context.Context, keys []pair) (map[pair]string, error) {
			time.Sleep(10 * time.Millisecond)
			rows := map[pair]string{}
			for _, key := range keys {
				rows[key] = fmt.Sprint(key)
			}
			return rows, nil
		},
	})
}

func TestKeysThatMeetUnderOneNameAreErrors(t *testing.T) {
	a, b, other := pair{1, 23}, pair{12, 3}, pair{4, 5}
	want := KeyErrors[pair]{a: errSameName, b: errSameName}
	eachLocal(t, func(t *testing.T, w *world) {
		c, keys := pairCache(w, &LocalConfig{MaxBytes: 1 << 20}), []pair{a, other, b, a, b}
		assert.Equal(t, want, c.PutMany(t.Context(), map[pair]string{a: "a", b: "b", other: "other"}))
		assert.Equal(t, want, c.Refresh(t.Context(), keys))
		assert.Empty(t, w.stored("123"))
		for range 4 { // as a miss, from Redis and from memory
			values, err := c.GetMany(t.Context(), keys)
			assert.Equal(t, want, err)
			assert.Equal(t, map[pair]string{other: "[4 5]"}, values)
			_, _, err = c.Get(t.Context(), a)
			require.NoError(t, err)
			time.Sleep(10 * time.Millisecond)
		}
		require.Positive(t, c.Stats().LocalHits)
		require.NoError(t, c.Invalidate(t.Context(), keys...))
		assert.Empty(t, w.stored("123"))
	})
	eachStyle(t, func(t *testing.T, w *world) {
		c := pairCache(w, nil)
		together(2, func(i int) {
			time.Sleep(time.Duration(i) * time.Millisecond)
			values, err := getMany(t.Context(), c, []pair{a, b}[i:i+1])
			assert.Equal(t, []map[pair]string{{a: "[1 23]"}, {}}[i], values)
			assert.Equal(t, []error{nil, KeyErrors[pair]{b: errSameName}}[i], err)
		})
	})
}

func TestTheCallerWhoLoadsGetsWhatAHitWouldGive(t *testing.T) {
	type row struct {
		Any     any
		Raw     json.RawMessage
		At      time.Time
		Nil     []int  `json:",omitempty"`
		Skipped string `json:"-"`
	}
	each(t, func(t *testing.T, w *world) {
		loaded := row{5, json.RawMessage(`{ "a" : 1 }`), time.Date(2024, 3, 30, 12, 0, 0, 0, time.FixedZone("CET", 3600)), []int{}, "x"}
		for key, codec := range map[string]Codec[row]{"default": nil, "explicit": JSON[row]{}} {
			c := withDefaults(w, loaded, codec)
			var got [3]row
			together(3, func(i int) { // the one who loads, one who shares the load, and a hit
				time.Sleep(time.Duration(i) * 60 * time.Millisecond)
				got[i], _, _ = c.Get(t.Context(), key)
			})
			assert.Equal(t, Stats{Hits: 1, Misses: 2, Loads: 1, LoadedKeys: 1, Waits: 1}, c.Stats())
			assert.Equal(t, [3]row{got[2], got[2], got[2]}, got)
			assert.Equal(t, any(5.0), got[0].Any)
		}
	})
}

func TestTwoReleasesDoNotTakeTurnsToReloadAfterAFieldIsAdded(t *testing.T) {
	type before struct{ Name string }
	type after struct {
		Name   string
		Banned bool
	}
	each(t, func(t *testing.T, w *world) {
		assert.EqualValues(t, 1, readTwice(w, "k", before{"Ann"}, nil))
		assert.EqualValues(t, 1, readTwice(w, "k", after{"Ann", true}, nil))
		assert.EqualValues(t, 2, readTwice(w, "k", before{"Ann"}, nil))
		assert.EqualValues(t, 2, readTwice(w, "k", after{"Ann", true}, nil))

		w.store("k", `{"Name":"Ann"}`)
		assert.EqualValues(t, 2, readTwice(w, "k", after{"Ann", false}, JSON[after]{}), "an explicit Codec serves it")
	})
}

// An entity's JSON leaves a field out, and its Equal does not notice.
type entity struct {
	ID     int
	Secret string
}

func (e entity) MarshalJSON() ([]byte, error) { return json.Marshal(struct{ ID int }{e.ID}) }
func (e entity) Equal(other entity) bool      { return e.ID == other.ID }

func TestAValueWhoseMarshalJSONDropsAFieldIsNotCached(t *testing.T) {
	each(t, func(t *testing.T, w *world) {
		assert.Zero(t, readTwice(w, "k", entity{1, "secret"}, nil))
		assert.Empty(t, w.stored("k"))
		assert.NotEmpty(t, w.absorbedErrors())
	})
}

// A protoUser has the shape of a generated protobuf message.
type protoUser struct {
	state         struct{ info *int } //nolint:unused // only reflection looks at it
	sizeCache     int32               //nolint:unused // likewise
	unknownFields []byte              //nolint:unused // likewise
	Name          string              `protobuf:"bytes,1,opt,name=name,proto3" json:"name,omitempty"`
}

func (*protoUser) ProtoMessage()     {}
func (*protoUser) ProtoReflect() any { return nil }

func TestAProtobufMessageIsRefusedWithTheAdviceToSetACodec(t *testing.T) {
	_, err := New(new(redisbatch.Client), Config[string, *protoUser]{Key: strings.Clone, TTL: time.Hour})
	assert.ErrorContains(t, err, "protobuf")
	assert.ErrorContains(t, err, "Codec")
	assert.NotContains(t, err.Error(), `json:"-"`)
}

// refuseWrites makes key's node answer NOREPLICAS, or stop doing so. The in-process
// cluster refuses reads too.
func (w *world) refuseWrites(key string, refuse bool) {
	node := w.cluster.NodeOf(key)
	switch cluster := w.cluster.(type) {
	case *realcluster.Cluster:
		replicas := map[bool]string{true: "1", false: "0"}[refuse]
		assert.NoError(w.t, cluster.Admin(node).ConfigSet(context.Background(), "min-replicas-to-write", replicas).Err())
	case *clustertest.Cluster:
		assert.NoError(w.t, cluster.Refuse(node, map[bool]int{true: math.MaxInt}[refuse], "NOREPLICAS Not enough good replicas to write."))
	}
}

// failInvalidate changes key from "old" to "new" in the source, and fails to invalidate
// it. Its node goes on refusing writes.
func (w *world) failInvalidate(c *Cache[string, string], key string) {
	w.store(key, "old")
	w.write(key, "new")
	w.refuseWrites(key, true)
	w.t.Cleanup(func() { w.refuseWrites(key, false) })
	require.ErrorContains(w.t, c.Invalidate(w.t.Context(), key), "NOREPLICAS")
}

func TestAnInvalidateThatRedisRefusesIsNotForgotten(t *testing.T) {
	everywhere(t, func(t *testing.T, w *world) {
		c, other := w.cache(), w.cache()
		w.failInvalidate(c, "k")
		assert.Equal(t, "new", w.get(c, "k")["k"])
		w.refuseWrites("k", false)
		assert.Equal(t, "new", w.get(c, "k")["k"])
		w.await(func() bool { return w.get(other, "k")["k"] == "new" })
		w.await(func() bool { return w.get(c, "k")["k"] == "new" && c.Stats().Hits > 0 })
	})
}

func TestARefusedInvalidateIsMadeUpForSoonAfterWritesWorkAgain(t *testing.T) {
	each(t, func(t *testing.T, w *world) {
		c := w.cache(loading(nil))
		w.failInvalidate(c, "k")
		time.Sleep(time.Minute)
		w.refuseWrites("k", false)
		assert.Empty(t, w.get(c, "k"))
		time.Sleep(lastRetry)
		assert.Empty(t, w.stored("k"))
		assert.Zero(t, ownGoroutines())
	})
}

func TestARefusedInvalidateHidesTheCopyInMemory(t *testing.T) {
	everyLocal(t, func(t *testing.T, w *world) {
		c := w.cache(withLocal)
		w.store("k", "old")
		w.keep(c, "k")
		w.failInvalidate(c, "k")
		for range 3 {
			assert.Equal(t, "new", w.get(c, "k")["k"])
		}
		w.refuseWrites("k", false)
		assert.Equal(t, "new", w.keep(c, "k")["k"])
	})
}

func TestAPutMakesUpForARefusedInvalidate(t *testing.T) {
	each(t, func(t *testing.T, w *world) {
		c := w.cache()
		w.failInvalidate(c, "k")
		w.refuseWrites("k", false)
		require.NoError(t, c.Put(t.Context(), "k", "put", 0))
		assert.Equal(t, "put", w.get(c, "k")["k"])
		time.Sleep(time.Second)
		assert.Equal(t, "put", w.stored("k"))
	})
}

// The schedule:
//
//	Put                     writer
//	stores "old"
//	                        writes "new", and its Invalidate is refused
//	gets its reply, and must not make up for that
func TestAnEarlierPutDoesNotMakeUpForARefusedInvalidate(t *testing.T) {
	each(t, func(t *testing.T, w *world) {
		var c *Cache[string, string]
		var once atomic.Bool
		c = w.cacheOn(w.hooked(redisbatch.Hooks{CallEnd: func(context.Context, redisbatch.CallEndInfo) {
			if !once.Swap(true) {
				w.failInvalidate(c, "k")
				w.refuseWrites("k", false)
			}
		}}))
		require.NoError(t, c.Put(t.Context(), "k", "old", 0))
		assert.Equal(t, "new", w.get(c, "k")["k"])
	})
}

func TestCloseMakesUpForARefusedInvalidateOrSaysSo(t *testing.T) {
	each(t, func(t *testing.T, w *world) {
		c := w.cache()
		w.failInvalidate(c, "k")
		time.AfterFunc(time.Second, func() { w.refuseWrites("k", false) })
		require.NoError(t, c.Close())
		assert.Empty(t, w.stored("k"))
		assert.Empty(t, w.absorbedErrors())

		c = w.cache()
		w.failInvalidate(c, "k")
		assert.LessOrEqual(t, timed(func() { require.NoError(t, c.Close()) }), closeTimeout)
		assert.ErrorContains(t, errors.Join(w.absorbedErrors()...), "could not remove 1 ")
		assert.Zero(t, ownGoroutines())
	})
}

func TestOnlySoManyRefusedInvalidatesAreRemembered(t *testing.T) {
	eachLocal(t, func(t *testing.T, w *world) {
		client := w.client()
		c := w.cacheOn(client)
		require.NoError(t, client.Close())
		errs, _ := errors.AsType[KeyErrors[string]](c.Invalidate(t.Context(), keysOf(maxBacklog+5)...))
		assert.Len(t, slices.DeleteFunc(errs.Unwrap(), func(err error) bool { return !errors.Is(err, errForgotten) }), 5)
		time.Sleep(time.Second)
		assert.Zero(t, ownGoroutines(), "a closed Client is not tried again")
	})
}

// The schedule:
//
//	first Refresh       second Refresh
//	leases, reads "new"
//	                    takes the lease over
//	its fill is rejected, before or after the second has ended
//	                    fails and puts "old" back, or stores "new"
func TestARefreshThatReturnsNilLeavesNoOlderValue(t *testing.T) {
	for _, second := range []string{"fails first", "fails soon after", "hangs", "succeeds soon after"} {
		t.Run("the second "+second, func(t *testing.T) {
			each(t, func(t *testing.T, w *world) {
				s1, s2 := w.stall(), w.stall(failing)
				if second == "succeeds soon after" {
					s2 = w.stall()
				}
				w.store("k", "old")
				w.write("k", "new")
				refresh := func(s *stall) chan error {
					c, done := w.cache(loading(s.load)), make(chan error, 1)
					go func() { done <- c.Refresh(t.Context(), []string{"k"}) }()
					<-s.reached
					return done
				}
				first, later := refresh(s1), refresh(s2)
				switch second {
				case "fails first":
					s2.resume()
					synctest.Wait()
				case "fails soon after", "succeeds soon after":
					time.AfterFunc(20*time.Millisecond, s2.resume)
				}
				s1.resume()
				assert.Less(t, timed(func() { require.NoError(t, <-first) }), time.Second)
				assert.Equal(t, "new", w.stored("k"))
				s2.resume()
				if err := <-later; second == "succeeds soon after" {
					require.NoError(t, err)
					assert.Len(t, w.takeLoads(), 2)
				}
				assert.Equal(t, "new", w.stored("k"))
			})
		})
	}
}

func TestARefreshThatIsOvertakenTwiceSaysSo(t *testing.T) {
	each(t, func(t *testing.T, w *world) {
		broken := w.cache(loading(failing))
		c := w.cache(loading(func(ctx context.Context, keys []string) (map[string]string, error) {
			assert.ErrorIs(t, broken.Refresh(ctx, []string{"k"}), errBroken)
			return w.load(ctx, keys)
		}))
		w.store("k", "old")
		assert.Equal(t, KeyErrors[string]{"k": errOvertaken}, c.Refresh(t.Context(), []string{"k", "other"}))
		assert.Equal(t, [][]string{{"k", "other"}, {"k"}}, w.takeLoads())
	})
}

// meeting is String, except that it calls meet before it decodes.
type meeting struct {
	String
	meet func(value string)
}

func (m meeting) Unmarshal(data []byte) (string, error) {
	m.meet(string(data))
	return string(data), nil
}

func TestALargeBatchIsDecodedOnSeveralCores(t *testing.T) {
	eachLocal(t, func(t *testing.T, w *world) {
		defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(4))
		keys := keysOf(1001)
		require.NoError(t, w.cache().PutMany(t.Context(), valuesOf(keys...)))
		for n, cores := range map[int]int{20: 1, len(keys): 4} {
			var decodes gauge
			c := w.cache(func(cfg *config) {
				cfg.Codec = meeting{meet: func(string) {
					decodes.add(1)
					time.Sleep(time.Microsecond)
					decodes.add(-1)
				}}
			})
			assert.Equal(t, valuesOf(keys[:n]...), w.get(c, keys[:n]...))
			assert.Equal(t, cores, decodes.peak())
			assert.Equal(t, Stats{Hits: uint64(n)}, c.Stats())
		}

		for _, key := range []string{keys[0], keys[500], keys[1000]} {
			for _, crash := range []func(){func() { panic("oh no") }, runtime.Goexit} {
				c := w.cache(func(cfg *config) {
					cfg.Codec = meeting{meet: func(value string) {
						if time.Sleep(time.Microsecond); value == valueOf(key) {
							crash()
						}
					}}
				})
				assert.ErrorIs(t, callback.Isolate(func() error {
					_, err := c.GetMany(t.Context(), keys)
					return err
				}), callback.ErrPanic, "it reaches the caller")
			}
		}
	})
}

type nested struct {
	Tags  []string
	Attrs map[string][]int
	Next  *nested
	Any   any
	At    time.Time
}

func TestLocalGivesEachCallerADeepCopy(t *testing.T) {
	fresh := func() *nested {
		return &nested{[]string{"a"}, map[string][]int{"k": {1}}, &nested{Tags: []string{"b"}}, []any{"c"}, time.Unix(1e9, 0).UTC()}
	}
	for name, codec := range map[string]Codec[*nested]{"default": nil, "explicit": JSON[*nested]{}} {
		t.Run(name, func(t *testing.T) {
			eachLocal(t, func(t *testing.T, w *world) {
				c := newCache(w, w.client(), Config[int, *nested]{Key: strconv.Itoa, TTL: time.Hour, Codec: codec, Local: &LocalConfig{MaxBytes: 1 << 20}})
				ids, rows := make([]int, 300), map[int]*nested{}
				for id := range ids {
					ids[id], rows[id] = id, fresh()
				}
				require.NoError(t, c.PutMany(t.Context(), rows))
				w.await(func() bool {
					values, err := c.GetMany(t.Context(), ids)
					assert.NoError(t, err)
					assert.Equal(t, rows, values)
					one, _, _ := c.Get(t.Context(), 0)
					assert.Equal(t, fresh(), one)
					for _, v := range []*nested{one, values[0], values[299]} {
						v.Tags[0], v.Attrs["k"][0], v.Next.Tags[0], v.Any.([]any)[0], v.At = "x", 9, "x", "x", time.Time{}
					}
					return c.Stats().LocalHits > 1000
				})
				assert.True(t, c.local.get("0", time.Now()).decoded)
			})
		})
	}
}

func TestARowThatIsKeptDecodedIsWeighedAsSuch(t *testing.T) {
	eachLocal(t, func(t *testing.T, w *world) {
		c := newCache(w, w.client(), Config[int, []int64]{Key: strconv.Itoa, TTL: time.Hour, Local: &LocalConfig{MaxBytes: 1 << 20}})
		require.NoError(t, c.Put(t.Context(), 1, make([]int64, 1000), 0)) // Its JSON takes 2,001 bytes.
		w.await(func() bool {
			_, _, err := c.Get(t.Context(), 1)
			return err == nil && c.Stats().LocalHits > 0
		})
		assert.Greater(t, c.local.get("1", time.Now()).weight, uint32(8000))
	})
}

func TestLocalDoesNotServeAValueThatHasExpiredInsideALease(t *testing.T) {
	eachLocal(t, func(t *testing.T, w *world) {
		s, c := w.stall(), w.cache(withLocal, loading(nil))
		reloading := w.cache(loading(s.load))
		require.NoError(t, w.rdb.Set(t.Context(), "k", "old", time.Second).Err())
		go func() { _ = reloading.Refresh(t.Context(), []string{"k"}) }()
		<-s.reached
		assert.Equal(t, "old", w.keep(c, "k")["k"])
		time.Sleep(time.Second)
		assert.Empty(t, w.get(c, "k"))
	})
}
