package redisbatch

import (
	"bytes"
	"context"
	"errors"
	"math"
	"math/rand/v2"
	"net"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch/internal/rig"
)

func TestScatteredKeysTakeOneExchangePerNode(t *testing.T) {
	rig.Each(t, func(t *testing.T, cluster rig.Cluster) {
		var log exchangeLog
		f := newFixture(t, cluster, &Options{Hooks: log.hooks()})
		keys := keysOf("key:", 1000)

		f.store(keys...)
		assert.Len(t, log.take(), 3)
		f.requireHits(keys...)
		assert.Len(t, log.take(), 3)
		results, err := f.DeleteMany(t.Context(), keys)
		require.NoError(t, err)
		requireAll(t, OK, results)
		assert.Len(t, log.take(), 3)

		results, err = f.GetMany(t.Context(), keys)
		require.NoError(t, err)
		requireAll(t, NotFound, results)
		assert.Zero(t, total(cluster.ErrorCount, "CROSSSLOT"))
		assert.Zero(t, total(cluster.ErrorCount, "MOVED"))
	})
}

func TestResultsKeepTheCallersOrderWhenANodeIsSlow(t *testing.T) {
	rig.Each(t, func(t *testing.T, cluster rig.Cluster) {
		f := newFaultyFixture(t, cluster, nil)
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
		assert.Equal(t, []Status{OK, OK, OK, NotFound, OK}, statuses(results))

		results, err = f.PutMany(t.Context(), []Item{{Key: "a", Value: []byte("1")}, {Key: "a", Value: []byte("2")}})
		require.NoError(t, err)
		requireAll(t, OK, results)
		assert.Equal(t, "2", f.rdb.Get(t.Context(), "a").Val())

		results, err = f.DeleteMany(t.Context(), []string{"a", "a"})
		require.NoError(t, err)
		assert.Equal(t, []Status{OK, NotFound}, statuses(results))
	})
}

func TestReadsOfAKeyThatIsNotWrittenTravelTogether(t *testing.T) {
	rig.Each(t, func(t *testing.T, cluster rig.Cluster) {
		var log exchangeLog
		f := newFixture(t, cluster, &Options{Hooks: log.hooks()})
		f.do(Get("{k}a"), Put("{k}b", nil, 0), Get("{k}a"), Get("{k}a"))
		assert.Len(t, log.take(), 1)
	})
}

func TestAMissDoesNotSpoilItsNeighbours(t *testing.T) {
	each(t, func(t *testing.T, f *fixture) {
		keys := rig.KeysOn(f.cluster, 1, 3, "key:")
		f.store(keys[1:]...)
		results, err := f.GetMany(t.Context(), keys)
		require.NoError(t, err)
		assert.Equal(t, Result{Status: NotFound}, results[0])
		requireValues(t, keys[1:], results[1:])
	})
}

func TestEmptyKeysAndValuesAreOrdinary(t *testing.T) {
	each(t, func(t *testing.T, f *fixture) {
		f.do(Put("", nil, 0), Put("{t}a", []byte{}, 0), Put("{t}b", nil, 0))
		for _, result := range f.do(Get(""), Get("{t}a"), Get("{t}b"), GetWithTTL("")) {
			assert.Equal(t, Result{Status: OK, Value: []byte{}}, result)
		}
		requireAll(t, OK, f.do(PutIfEqual("", nil, []byte("x"), 0), DeleteIfEqual("{t}a", nil)))
	})
}

func TestValuesAreBytesAndTheCallersOwn(t *testing.T) {
	each(t, func(t *testing.T, f *fixture) {
		var puts, gets []Op
		for i, size := range []int{0, 1, 2, 64, 510, 511, 512, 513, 4096, 200_000} {
			key := "{t}\r\n\x00'" + string(rune('a'+i))
			puts, gets = append(puts, Put(key, bytes.Repeat([]byte("\r\n$-1\xff"), size)[:size], 0)), append(gets, Get(key), GetWithTTL(key))
		}
		f.do(puts...)
		results := f.do(gets...)
		for i, result := range results {
			require.Equal(t, puts[i/2].value, result.Value)
			whole := result.Value[:cap(result.Value)]
			copy(whole, bytes.Repeat([]byte("!"), len(whole)))
		}
	})
}

func TestEveryOpOnEveryKindOfKey(t *testing.T) {
	old, other, value := []byte("old"), []byte("other"), []byte("new")
	cases := []struct {
		name                string
		op                  Op
		missing, text, list Status
	}{
		{"Get", Get(""), NotFound, OK, NotFound},
		{"GetWithTTL", GetWithTTL(""), NotFound, OK, NotFound},
		{"Put", Put("", value, 0), OK, OK, OK},
		{"PutIfAbsent", PutIfAbsent("", value, 0), OK, Conflict, Conflict},
		{"PutIfPresent", PutIfPresent("", value, 0), NotFound, OK, OK},
		{"Delete", Delete(""), NotFound, OK, OK},
		{"Expire", Expire("", time.Hour), NotFound, OK, OK},
		{"PutIfEqual", PutIfEqual("", old, value, 0), NotFound, OK, Conflict},
		{"PutIfEqual, different", PutIfEqual("", other, value, 0), NotFound, Conflict, Conflict},
		{"DeleteIfEqual", DeleteIfEqual("", old), NotFound, OK, Conflict},
		{"DeleteIfEqual, different", DeleteIfEqual("", other), NotFound, Conflict, Conflict},
	}
	each(t, func(t *testing.T, f *fixture) {
		for _, c := range cases {
			for _, prefix := range []string{c.name, "{" + c.name + "}"} { // apart, then in one slot
				ops := []Op{c.op, c.op, c.op}
				ops[0].key, ops[1].key, ops[2].key = prefix+"missing", prefix+"text", prefix+"list"
				require.NoError(t, f.rdb.Set(t.Context(), ops[1].key, old, 0).Err())
				require.NoError(t, f.rdb.RPush(t.Context(), ops[2].key, old).Err())
				assert.Equal(t, []Status{c.missing, c.text, c.list}, statuses(f.do(ops...)), prefix)
			}
		}
	})
}

func TestNothingIsSentForNothingOrAnEndedContext(t *testing.T) {
	var dials atomic.Int32
	rdb := redis.NewClusterClient(&redis.ClusterOptions{
		Addrs: []string{"127.0.0.1:1"},
		Dialer: func(context.Context, string, string) (net.Conn, error) {
			dials.Add(1)
			return nil, errors.New("dialled")
		},
	})
	t.Cleanup(func() { _ = rdb.Close() })
	client, err := New(rdb, nil)
	require.NoError(t, err)

	for _, keys := range [][]string{nil, {}} {
		results, err := client.GetMany(t.Context(), keys)
		require.NoError(t, err)
		assert.Empty(t, results)
	}
	_, err = client.Do(t.Context(), []Op{{}})
	require.ErrorIs(t, err, ErrInvalid)

	reason := errors.New("the user left")
	ended, cancel := context.WithCancelCause(t.Context())
	cancel(reason)
	results, err := client.PutMany(ended, itemsOf(keysOf("key:", 5), 0))
	require.ErrorIs(t, err, context.Canceled)
	require.ErrorIs(t, err, reason)
	requireAll(t, Failed, results)

	(&fixture{Client: client, t: t}).awaitIdle()
	assert.Zero(t, dials.Load())
}

func TestAnInvalidItemFailsAlone(t *testing.T) {
	huge := make([]byte, maxArgument+1)
	each(t, func(t *testing.T, f *fixture) {
		invalid := []Op{
			Put("a", nil, -1), Put("a", nil, -5*time.Second), PutIfAbsent("a", nil, -1), Expire("b", 0), Expire("b", -1), {},
			Put("a", huge, 0), PutIfEqual("a", huge, nil, 0), Get(view(huge)),
		}
		results, err := f.Do(t.Context(), slices.Concat([]Op{Put("b", nil, 0)}, invalid, []Op{Get("a"), Get("b")}))

		var batchErr *BatchError
		require.ErrorAs(t, err, &batchErr)
		require.ErrorIs(t, err, ErrInvalid)
		assert.Equal(t, [3]int{len(invalid) + 3, len(invalid), 0}, [3]int{batchErr.Total, batchErr.Failed, batchErr.Unknown})
		assert.Len(t, batchErr.Unwrap(), 1)
		for _, result := range results[1 : 1+len(invalid)] {
			assert.Equal(t, Failed, result.Status)
			assert.ErrorIs(t, result.Err, ErrInvalid)
		}
		assert.Equal(t, []Status{NotFound, OK}, statuses(results[1+len(invalid):]))
	})
}

func TestTTLsRoundUpToMilliseconds(t *testing.T) {
	for ttl, want := range map[time.Duration]string{
		1: "1", 500 * time.Microsecond: "1", time.Millisecond: "1", time.Millisecond + 1: "2",
		1500 * time.Millisecond: "1500", math.MaxInt64: "9223372036855",
	} {
		assert.Equal(t, want, new(chunk).milliseconds(ttl))
	}
	each(t, func(t *testing.T, f *fixture) {
		const long = time.Hour + 999*time.Millisecond // whole seconds would cut it to an hour
		const ages = 200 * 365 * 24 * time.Hour
		f.do(Put("brief", nil, 500*time.Microsecond), Put("forever", nil, long), Put("forever", nil, 0),
			Put("present", nil, 0), Put("equal", nil, 0), Put("expire", nil, 0), Put("ages", nil, ages))
		start := time.Now()
		f.do(Put("put", nil, long), PutIfAbsent("absent", nil, long), PutIfPresent("present", nil, long),
			PutIfEqual("equal", nil, nil, long), Expire("expire", long))
		for _, result := range f.do(GetWithTTL("put"), GetWithTTL("absent"), GetWithTTL("present"), GetWithTTL("equal"), GetWithTTL("expire")) {
			assert.InDelta(t, long, result.TTL, float64(time.Since(start)+2*time.Millisecond))
		}
		assert.Zero(t, f.do(GetWithTTL("forever"))[0].TTL)
		assert.InDelta(t, ages, f.do(GetWithTTL("ages"))[0].TTL, float64(time.Minute))
		assert.Equal(t, 1, total(f.cluster.CommandCount, "pexpire"), "a value and its TTL share a command")

		f.cluster.FastForward(5 * time.Millisecond)
		requireAll(t, NotFound, f.do(Get("brief")))
	})
}

func TestASlotWithSeveralKeysTakesOneCommand(t *testing.T) {
	each(t, func(t *testing.T, f *fixture) {
		keys := append(keysOf("{t}", 100), "lone")
		f.store(keys...)
		f.requireHits(keys...)
		for _, name := range []string{"mset", "set", "mget", "get"} {
			assert.Equal(t, 1, total(f.cluster.CommandCount, name), name)
		}
	})
}

func TestPipelinesKeepToTheirLimits(t *testing.T) {
	rig.Each(t, func(t *testing.T, cluster rig.Cluster) {
		var log exchangeLog
		f := newFixture(t, cluster, &Options{MaxKeysPerPipeline: 4, MaxBytesPerPipeline: 1000, Hooks: log.hooks()})
		var ops []Op
		for i, size := range []int{1, 1, 1, 1, 1, 600, 600, 5000, 1} {
			ops = append(ops, Put("{t}"+string(rune('a'+i)), make([]byte, size), 0))
		}
		requireAll(t, OK, f.do(ops...))
		var sizes []int
		for _, exchange := range log.take() {
			sizes = append(sizes, exchange.Items)
		}
		assert.ElementsMatch(t, []int{4, 2, 1, 1, 1}, sizes)
	})
}

func TestMaxParallelismBoundsTheNodesInUse(t *testing.T) {
	rig.Each(t, func(t *testing.T, cluster rig.Cluster) {
		for limit, want := range map[int]int32{1: 1, 2: 2, 0: 3} {
			f := newFixture(t, cluster, &Options{MaxParallelism: limit})
			var active, most atomic.Int32
			f.hookNodes(func(ctx context.Context, cmds []redis.Cmder, next redis.ProcessPipelineHook) error {
				defer active.Add(-1)
				if now := active.Add(1); now > want {
					t.Errorf("%d nodes at once with MaxParallelism %d", now, limit)
				} else if now == want {
					most.Store(now)
				}
				assert.Eventually(t, func() bool { return most.Load() == want }, promptly, 5*time.Millisecond)
				return next(ctx, cmds)
			})
			f.store(keysOf("key:", 100)...)
		}
	})
}

func TestHugeBatchesComplete(t *testing.T) {
	if testing.Short() {
		t.Skip("slow")
	}
	rig.Each(t, func(t *testing.T, cluster rig.Cluster) {
		f := newFixture(t, cluster, nil, rig.Unhurried)
		for _, keys := range [][]string{keysOf("k", 1_000_000), keysOf("{one}", 200_000)} {
			f.store(keys...)
			f.requireHits(keys...)
		}

		keys, items := keysOf("large:", 500), make([]Item, 500)
		filler := make([]byte, 1<<20+len(items))
		_, _ = rand.NewChaCha8([32]byte{}).Read(filler)
		for i := range items {
			items[i] = Item{Key: keys[i], Value: filler[i : i+1<<20]}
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

func TestAPlainClientOnAClusterNodeIsToldWhatToUse(t *testing.T) {
	each(t, func(t *testing.T, f *fixture) {
		rdb := redis.NewClient(&redis.Options{Addr: f.addr(0), Protocol: rig.Protocol()})
		t.Cleanup(func() { _ = rdb.Close() })
		client, err := New(rdb, nil)
		require.NoError(t, err)
		for _, keys := range [][]string{keysOf("key:", 100), rig.KeysOn(f.cluster, 1, 1, "key:")} {
			results, err := client.GetMany(t.Context(), keys)
			require.ErrorContains(t, err, "use a redis.ClusterClient")
			assert.False(t, Retryable(err))
			requireAll(t, Failed, results)
		}
	})
}

func TestNewSaysWhatIsWrong(t *testing.T) {
	plain, cluster := redis.NewClient(&redis.Options{}), redis.NewClusterClient(&redis.ClusterOptions{})
	ring := redis.NewRing(&redis.RingOptions{})
	t.Cleanup(func() { _ = errors.Join(plain.Close(), cluster.Close(), ring.Close()) })
	type wrapped struct{ *redis.Client }
	for _, c := range []struct {
		rdb  redis.UniversalClient
		opts Options
		want string
	}{
		{nil, Options{}, "is nil"},
		{(*redis.Client)(nil), Options{}, "is nil"},
		{(*redis.ClusterClient)(nil), Options{}, "is nil"},
		{ring, Options{}, "Ring"},
		{wrapped{plain}, Options{}, "pass a *redis.ClusterClient"},
		{plain, Options{MaxAttempts: -1}, "MaxAttempts"},
		{plain, Options{MaxAttempts: 101}, "MaxAttempts"},
		{plain, Options{RetryBackoff: -1}, "RetryBackoff"},
		{plain, Options{MaxParallelism: -1}, "MaxParallelism"},
		{plain, Options{MaxKeysPerPipeline: -1}, "MaxKeysPerPipeline"},
		{plain, Options{MaxBytesPerPipeline: -1}, "MaxBytesPerPipeline"},
		{plain, Options{ReadFromReplicas: true}, "ReadOnly"},
		{cluster, Options{ReadFromReplicas: true}, "ReadOnly"},
	} {
		_, err := New(c.rdb, &c.opts)
		assert.ErrorContains(t, err, c.want)
	}
}

func TestStatusString(t *testing.T) {
	for status, want := range map[Status]string{
		Unknown: "Unknown", OK: "OK", NotFound: "NotFound", Conflict: "Conflict", Failed: "Failed", 9: "Status(9)",
	} {
		assert.Equal(t, want, status.String())
	}
}
