package behaviour

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/clustertest"
	"github.com/redisbatch/redisbatch/internal/testing/bubble"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

func TestScatteredKeysTakeOneExchangePerNode(t *testing.T) {
	eachStill(t, func(t *testing.T, way rig.Way, cluster rig.Cluster) {
		var log exchangeLog
		f := newFixture(t, way, cluster, &redisbatch.Options{Hooks: log.hooks()})
		keys := keysOf("key:", 1000)

		f.store(keys...)
		assert.Len(t, log.take(), 3)
		f.requireHits(keys...)
		assert.Len(t, log.take(), 3)
		results, err := f.DeleteMany(t.Context(), keys)
		require.NoError(t, err)
		requireAll(t, redisbatch.OK, results)
		assert.Len(t, log.take(), 3)

		results, err = f.GetMany(t.Context(), keys)
		require.NoError(t, err)
		requireAll(t, redisbatch.NotFound, results)
		assert.Zero(t, total(cluster.ErrorCount, "CROSSSLOT"))
		assert.Zero(t, total(cluster.ErrorCount, "MOVED"))
	})
}

func TestResultsKeepTheCallersOrderWhenANodeIsSlow(t *testing.T) {
	rig.Virtual(t, func(t *testing.T, way rig.Way, cluster *clustertest.Cluster) {
		f := newFaultyFixture(t, way, cluster, nil)
		keys := slices.Concat(keysOf("key:", 500), keysOf("{a}", 50), keysOf("{b}", 50))
		f.store(keys...)
		rand.New(rand.NewPCG(rig.Seed(t), 0)).Shuffle(len(keys), func(i, j int) { keys[i], keys[j] = keys[j], keys[i] })
		f.net.SetLatency(f.addr(0), 50*time.Millisecond)
		f.requireHits(keys...)
	})
}

func TestRepeatedKeysEachGetAResult(t *testing.T) {
	each(t, func(t *testing.T, f *fixture) {
		f.store("a", "b")
		results, err := f.GetMany(t.Context(), []string{"a", "b", "a", "missing", "a"})
		require.NoError(t, err)
		assert.Equal(t, []redisbatch.Status{redisbatch.OK, redisbatch.OK, redisbatch.OK, redisbatch.NotFound, redisbatch.OK}, statuses(results))

		results, err = f.PutMany(t.Context(), []redisbatch.Item{{Key: "a", Value: []byte("1")}, {Key: "a", Value: []byte("2")}})
		require.NoError(t, err)
		requireAll(t, redisbatch.OK, results)
		assert.Equal(t, "2", f.rdb.Get(t.Context(), "a").Val())

		results, err = f.DeleteMany(t.Context(), []string{"a", "a"})
		require.NoError(t, err)
		assert.Equal(t, []redisbatch.Status{redisbatch.OK, redisbatch.NotFound}, statuses(results))
	})
}

func TestReadsOfAKeyThatIsNotWrittenTravelTogether(t *testing.T) {
	eachStill(t, func(t *testing.T, way rig.Way, cluster rig.Cluster) {
		var log exchangeLog
		f := newFixture(t, way, cluster, &redisbatch.Options{Hooks: log.hooks()})
		f.do(redisbatch.Get("{k}a"), redisbatch.Put("{k}b", nil, 0), redisbatch.Get("{k}a"), redisbatch.Get("{k}a"))
		assert.Len(t, log.take(), 1)
	})
}

func TestAMissDoesNotSpoilItsNeighbours(t *testing.T) {
	each(t, func(t *testing.T, f *fixture) {
		keys := rig.KeysOn(f.cluster, 1, 3, "key:")
		f.store(keys[1:]...)
		results, err := f.GetMany(t.Context(), keys)
		require.NoError(t, err)
		assert.Equal(t, redisbatch.Result{Status: redisbatch.NotFound}, results[0])
		requireValues(t, keys[1:], results[1:])
	})
}

func TestEmptyKeysAndValuesAreOrdinary(t *testing.T) {
	each(t, func(t *testing.T, f *fixture) {
		f.do(redisbatch.Put("", nil, 0), redisbatch.Put("{t}a", []byte{}, 0), redisbatch.Put("{t}b", nil, 0))
		for _, result := range withoutReplies(f.do(redisbatch.Get(""), redisbatch.Get("{t}a"), redisbatch.Get("{t}b"), redisbatch.GetWithTTL(""))) {
			assert.Equal(t, redisbatch.Result{Status: redisbatch.OK, Value: []byte{}}, result)
		}
		requireAll(t, redisbatch.OK, f.do(redisbatch.PutIfEqual("", nil, []byte("x"), 0), redisbatch.DeleteIfEqual("{t}a", nil)))
	})
}

func TestValuesAreBytesAndTheCallersOwn(t *testing.T) {
	each(t, func(t *testing.T, f *fixture) {
		var puts, gets []redisbatch.Op
		var values [][]byte
		for i, size := range []int{0, 1, 2, 64, 510, 511, 512, 513, 4096, 200_000} {
			key := "{t}\r\n\x00'" + string(rune('a'+i))
			values = append(values, bytes.Repeat([]byte("\r\n$-1\xff"), size)[:size])
			puts, gets = append(puts, redisbatch.Put(key, values[i], 0)), append(gets, redisbatch.Get(key), redisbatch.GetWithTTL(key))
		}
		f.do(puts...)
		results := f.do(gets...)
		for i, result := range results {
			require.Equal(t, values[i/2], result.Value)
			whole := result.Value[:cap(result.Value)]
			copy(whole, bytes.Repeat([]byte("!"), len(whole)))
		}
	})
}

func TestEveryOpOnEveryKindOfKey(t *testing.T) {
	old, other, value := []byte("old"), []byte("other"), []byte("new")
	cases := []struct {
		name                string
		op                  func(key string) redisbatch.Op
		missing, text, list redisbatch.Status
	}{
		{"Get", redisbatch.Get, redisbatch.NotFound, redisbatch.OK, redisbatch.NotFound},
		{"GetWithTTL", redisbatch.GetWithTTL, redisbatch.NotFound, redisbatch.OK, redisbatch.NotFound},
		{"Put", func(key string) redisbatch.Op { return redisbatch.Put(key, value, 0) }, redisbatch.OK, redisbatch.OK, redisbatch.OK},
		{"PutIfAbsent", func(key string) redisbatch.Op { return redisbatch.PutIfAbsent(key, value, 0) }, redisbatch.OK, redisbatch.Conflict, redisbatch.Conflict},
		{"PutIfPresent", func(key string) redisbatch.Op { return redisbatch.PutIfPresent(key, value, 0) }, redisbatch.NotFound, redisbatch.OK, redisbatch.OK},
		{"Delete", redisbatch.Delete, redisbatch.NotFound, redisbatch.OK, redisbatch.OK},
		{"Expire", func(key string) redisbatch.Op { return redisbatch.Expire(key, time.Hour) }, redisbatch.NotFound, redisbatch.OK, redisbatch.OK},
		{"PutIfEqual", func(key string) redisbatch.Op { return redisbatch.PutIfEqual(key, old, value, 0) }, redisbatch.NotFound, redisbatch.OK, redisbatch.Conflict},
		{"PutIfEqual, different", func(key string) redisbatch.Op { return redisbatch.PutIfEqual(key, other, value, 0) }, redisbatch.NotFound, redisbatch.Conflict, redisbatch.Conflict},
		{"DeleteIfEqual", func(key string) redisbatch.Op { return redisbatch.DeleteIfEqual(key, old) }, redisbatch.NotFound, redisbatch.OK, redisbatch.Conflict},
		{"DeleteIfEqual, different", func(key string) redisbatch.Op { return redisbatch.DeleteIfEqual(key, other) }, redisbatch.NotFound, redisbatch.Conflict, redisbatch.Conflict},
	}
	each(t, func(t *testing.T, f *fixture) {
		for _, c := range cases {
			for _, prefix := range []string{c.name, "{" + c.name + "}"} { // apart, then in one slot
				ops := []redisbatch.Op{c.op(prefix + "missing"), c.op(prefix + "text"), c.op(prefix + "list")}
				require.NoError(t, f.rdb.Set(t.Context(), prefix+"text", old, 0).Err())
				require.NoError(t, f.rdb.RPush(t.Context(), prefix+"list", old).Err())
				assert.Equal(t, []redisbatch.Status{c.missing, c.text, c.list}, statuses(f.do(ops...)), prefix)
			}
		}
	})
}

func TestNothingIsSentForNothingOrAnEndedContext(t *testing.T) {
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		var conns *rig.Connections
		client := newFixture(t, way, clustertest.Run(t, 1), nil, watched(&conns))

		for _, keys := range [][]string{nil, {}} {
			results, err := client.GetMany(t.Context(), keys)
			require.NoError(t, err)
			assert.Empty(t, results)
		}
		_, err := client.Do(t.Context(), []redisbatch.Op{{}})
		require.ErrorIs(t, err, redisbatch.ErrInvalid)

		reason := errors.New("the user left")
		ended, cancel := context.WithCancelCause(t.Context())
		cancel(reason)
		results, err := client.PutMany(ended, itemsOf(keysOf("key:", 5), 0))
		require.ErrorIs(t, err, context.Canceled)
		require.ErrorIs(t, err, reason)
		requireAll(t, redisbatch.Failed, results)

		client.awaitIdle()
		assert.Zero(t, conns.Dialled())
	})
}

func TestAnInvalidItemFailsAlone(t *testing.T) {
	each(t, func(t *testing.T, f *fixture) {
		invalid := []redisbatch.Op{
			redisbatch.Put("a", nil, -1), redisbatch.Put("a", nil, -5*time.Second), redisbatch.PutIfAbsent("a", nil, -1), redisbatch.Expire("b", 0), redisbatch.Expire("b", -1), {},
		}
		results, err := f.Do(t.Context(), slices.Concat([]redisbatch.Op{redisbatch.Put("b", nil, 0)}, invalid, []redisbatch.Op{redisbatch.Get("a"), redisbatch.Get("b")}))

		var batchErr *redisbatch.BatchError
		require.ErrorAs(t, err, &batchErr)
		require.ErrorIs(t, err, redisbatch.ErrInvalid)
		assert.Equal(t, [3]int{len(invalid) + 3, len(invalid), 0}, [3]int{batchErr.Total, batchErr.Failed, batchErr.Unknown})
		assert.Len(t, batchErr.Unwrap(), 1)
		for _, result := range results[1 : 1+len(invalid)] {
			assert.Equal(t, redisbatch.Failed, result.Status)
			assert.ErrorIs(t, result.Err, redisbatch.ErrInvalid)
		}
		assert.Equal(t, []redisbatch.Status{redisbatch.NotFound, redisbatch.OK}, statuses(results[1+len(invalid):]))
	})
}

func TestAnItemAboveTheServersLimitFailsAlone(t *testing.T) {
	t.Parallel()
	if bubble.UnderRaceDetector() {
		t.Skip("the race detector takes half a minute over so much memory")
	}
	huge := make([]byte, 512<<20+1)
	text := unsafe.String(&huge[0], len(huge))
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		results, _ := newFixture(t, way, clustertest.Run(t, 3), nil).Do(t.Context(), []redisbatch.Op{
			redisbatch.Put("b", nil, 0), redisbatch.Put("a", huge, 0), redisbatch.PutIfEqual("a", huge, nil, 0), redisbatch.Get(text),
			redisbatch.Command("SET", "a", huge), redisbatch.Script(text, "a"), redisbatch.Atomic(redisbatch.Put("a", huge, 0)),
		})
		requireAll(t, redisbatch.OK, results[:1])
		requireAll(t, redisbatch.Failed, results[1:])
		for _, result := range results[1:] {
			assert.ErrorIs(t, result.Err, redisbatch.ErrInvalid)
		}
	})
}

func TestTTLsRoundUpToMilliseconds(t *testing.T) {
	eachWayInBubble(t, func(t *testing.T, way rig.Way) {
		sent := make(chan string, 1)
		f := newSingleFixture(t, way, startScripted(t, func(args []string) string {
			sent <- args[len(args)-1]
			return "+OK\r\n"
		}).addr, nil)
		for ttl, want := range map[time.Duration]string{
			1: "1", 500 * time.Microsecond: "1", time.Millisecond: "1", time.Millisecond + 1: "2",
			1500 * time.Millisecond: "1500", math.MaxInt64: "9223372036855",
		} {
			f.do(redisbatch.Put("key", nil, ttl))
			assert.Equal(t, want, <-sent)
		}
	})
}

func TestEveryPutWritesItsTTLWithItsValue(t *testing.T) {
	each(t, func(t *testing.T, f *fixture) {
		const long = time.Hour + 999*time.Millisecond // whole seconds would cut it to an hour
		const ages = 200 * 365 * 24 * time.Hour
		f.do(redisbatch.Put("brief", nil, 500*time.Microsecond), redisbatch.Put("forever", nil, long), redisbatch.Put("forever", nil, 0),
			redisbatch.Put("present", nil, 0), redisbatch.Put("equal", nil, 0), redisbatch.Put("expire", nil, 0), redisbatch.Put("ages", nil, ages))
		start := time.Now()
		f.do(redisbatch.Put("put", nil, long), redisbatch.PutIfAbsent("absent", nil, long), redisbatch.PutIfPresent("present", nil, long),
			redisbatch.PutIfEqual("equal", nil, nil, long), redisbatch.Expire("expire", long))
		for _, result := range f.do(redisbatch.GetWithTTL("put"), redisbatch.GetWithTTL("absent"), redisbatch.GetWithTTL("present"), redisbatch.GetWithTTL("equal"), redisbatch.GetWithTTL("expire")) {
			assert.InDelta(t, long, result.TTL, float64(time.Since(start)+2*time.Millisecond))
		}
		assert.Zero(t, f.do(redisbatch.GetWithTTL("forever"))[0].TTL)
		assert.InDelta(t, ages, f.do(redisbatch.GetWithTTL("ages"))[0].TTL, float64(time.Minute))
		assert.Equal(t, 1, total(f.cluster.CommandCount, "pexpire"), "a value and its TTL share a command")

		f.cluster.FastForward(5 * time.Millisecond)
		requireAll(t, redisbatch.NotFound, f.do(redisbatch.Get("brief")))
	})
}

func TestASlotWithSeveralKeysTakesOneCommand(t *testing.T) {
	eachStill(t, func(t *testing.T, way rig.Way, cluster rig.Cluster) {
		f := newFixture(t, way, cluster, nil)
		keys := append(keysOf("{t}", 100), "lone")
		f.store(keys...)
		f.requireHits(keys...)
		for _, name := range []string{"mset", "set", "mget", "get"} {
			assert.Equal(t, 1, total(f.cluster.CommandCount, name), name)
		}
	})
}

func TestPipelinesKeepToTheirLimits(t *testing.T) {
	eachStill(t, func(t *testing.T, way rig.Way, cluster rig.Cluster) {
		var log exchangeLog
		f := newFixture(t, way, cluster, &redisbatch.Options{MaxKeysPerPipeline: 4, MaxBytesPerPipeline: 1000, Hooks: log.hooks()})
		var ops []redisbatch.Op
		for i, size := range []int{1, 1, 1, 1, 1, 600, 600, 5000, 1} {
			ops = append(ops, redisbatch.Put("{t}"+string(rune('a'+i)), make([]byte, size), 0))
		}
		requireAll(t, redisbatch.OK, f.do(ops...))
		var sizes []int
		for _, exchange := range log.take() {
			sizes = append(sizes, exchange.Items)
		}
		assert.ElementsMatch(t, []int{4, 2, 1, 1, 1}, sizes)
	})
}

func TestMaxParallelismBoundsTheNodesInUse(t *testing.T) {
	eachWayInBubble(t, func(t *testing.T, way rig.Way) {
		for limit, want := range map[int]int{1: 1, 2: 2, 0: 3} {
			cluster := rig.Fake(t, 3)
			f := newFixture(t, way, cluster, &redisbatch.Options{MaxParallelism: limit})
			keys := []string{"a", "b", "c"} // one on each node
			f.store(keys...)
			require.NoError(t, errors.Join(cluster.Freeze(0), cluster.Freeze(1), cluster.Freeze(2)))

			_, err := f.PutMany(within(t, deadline), itemsOf(keys, 0))
			var batchErr *redisbatch.BatchError
			require.ErrorAs(t, err, &batchErr)
			assert.Equal(t, [2]int{want, 3 - want}, [2]int{batchErr.Unknown, batchErr.Failed}, "MaxParallelism %d", limit)
			require.NoError(t, errors.Join(cluster.Resume(0), cluster.Resume(1), cluster.Resume(2)))
		}
	})
}

var hugeBatches = flag.Bool("huge", false, "send real servers a million keys and 500 MiB in one call, not a tenth of that")

func TestHugeBatchesComplete(t *testing.T) {
	t.Parallel()
	if testing.Short() {
		t.Skip("slow")
	}
	eachCluster(t, func(t *testing.T, way rig.Way, cluster rig.Cluster) {
		f := newFixture(t, way, cluster, nil, rig.Unhurried)
		scale := 5
		if _, fake := cluster.(*clustertest.Cluster); fake { // it runs one command at a time
			scale = 1
		} else if *hugeBatches {
			scale = 50
		}
		for _, keys := range [][]string{keysOf("k", 20_000*scale), keysOf("{one}", 4_000*scale)} {
			f.store(keys...)
			f.requireHits(keys...)
		}

		keys, items := keysOf("large:", 10*scale), make([]redisbatch.Item, 10*scale)
		filler := make([]byte, 1<<20+len(items))
		_, _ = rand.NewChaCha8([32]byte{}).Read(filler)
		for i := range items {
			items[i] = redisbatch.Item{Key: keys[i], Value: filler[i : i+1<<20]}
		}
		_, err := f.PutMany(t.Context(), items)
		require.NoError(t, err)
		results, err := f.GetMany(t.Context(), keys)
		require.NoError(t, err)
		for i := range items {
			require.True(t, bytes.Equal(items[i].Value, results[i].Value), "value %d", i)
		}
	})
}
