package behaviour

import (
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

// A route is a slice that marshals itself, and so must not be flattened.
type route []string

func (r route) MarshalBinary() ([]byte, error) {
	if len(r) == 0 {
		return nil, errors.New("secret")
	}
	return []byte(strings.Join(r, ">")), nil
}

func TestFurtherArgumentsAreSentAsGoRedisSendsThem(t *testing.T) {
	now := time.Date(2024, 2, 29, 1, 2, 3, 4000, time.FixedZone("", 5*3600+1800))
	eachWayInBubble(t, func(t *testing.T, way rig.Way) {
		sent := make(chan []string, 1)
		server := startScripted(t, func(args []string) string {
			if args[0] == "hset" {
				sent <- args
			}
			return ":1\r\n"
		})
		f := newSingleFixture(t, way, server.addr, nil)
		rdb := redis.NewClient(&redis.Options{Addr: server.addr, Dialer: rig.Dial})
		defer rdb.Close()
		same := func(ours any, theirs ...any) {
			require.NoError(t, rdb.HSet(t.Context(), "key", theirs...).Err())
			want := <-sent
			f.do(redisbatch.Command("HSET", "key", ours))
			assert.Equal(t, want, <-sent, "%T", ours)
			f.do(redisbatch.Command("HSET", "key", "before", ours, "after"))
			assert.Equal(t, slices.Concat(want[:2], []string{"before"}, want[2:], []string{"after"}), <-sent, "%T", ours)
		}
		for _, arg := range []any{
			now, now.UTC(), time.Time{}, route{"a", "b"}, netip.MustParseAddr("10.0.0.1"), net.ParseIP("10.0.0.1"),
			[]string{"a", "", "b c"}, []string(nil), []any{"a", 1, 2.5, true, []byte{0}, now, &now, route{"a"}},
			map[string]string{"field": "value"}, map[string]any{"at": now}, map[string]float32{"score": 0.1}, map[string][]byte{"": nil},
		} {
			same(arg, arg)
		}
		same([]int64{1, -2}, 1, -2) // go-redis takes these only one by one
		same([][]byte{{1}, nil}, []byte{1}, "")
		same([]time.Time{now, now}, now, now)
		same(json.RawMessage("{}"), "{}")
	})
}

func TestAScriptGetsEachStringOfAList(t *testing.T) {
	virtual(t, func(t *testing.T, f *fixture) {
		results := f.do(redisbatch.Script("return ARGV", "key", "a", []string{"b", "", "c"}, []string{}, 1))
		assert.Equal(t, `["a" "b" "" "c" "1"]`, show(results[0].Reply))
	})
}

func TestAMapGivesEachKeyWithItsValue(t *testing.T) {
	virtual(t, func(t *testing.T, f *fixture) {
		fields := map[string]string{}
		for _, key := range keysOf("field", 50) {
			fields[key] = string(valueOf(key))
		}
		f.do(redisbatch.Command("HSET", "hash", fields))
		assert.Equal(t, fields, f.rdb.HGetAll(t.Context(), "hash").Val())
	})
}

func TestARefusedArgumentNamesItsPlaceAndCause(t *testing.T) {
	virtual(t, func(t *testing.T, f *fixture) {
		for want, arg := range map[string]any{
			"time.Duration: pass its Seconds or Milliseconds": time.Second,
			"a time.Duration":      map[string]any{"secret": time.Second},
			"holds nil":            (*time.Time)(nil),
			"2 holds nil":          []any{"secret", nil},
			"MarshalBinary failed": route{},
			"a []string":           map[string][]string{"secret": {"secret"}},
		} {
			_, err := f.Do(t.Context(), []redisbatch.Op{redisbatch.Command("RPUSH", "key", []int{1, 2}, arg)})
			require.ErrorIs(t, err, redisbatch.ErrInvalid)
			assert.ErrorContains(t, err, "argument 2")
			assert.ErrorContains(t, err, want)
			assert.NotContains(t, err.Error(), "secret")
		}
	})
}

func TestPairsReadTheSameInBothProtocols(t *testing.T) {
	eachProtocol(t, func(t *testing.T, f *fixture) {
		f.do(redisbatch.Command("HSET", "hash", "f", "v"), redisbatch.Command("ZADD", "sorted", 1.5, "a", 2, "b"),
			redisbatch.Command("XADD", "stream", "1-1", "f", "v"), redisbatch.Command("XADD", "stream", "1-2", "g", "w"))
		for _, c := range []struct {
			op   redisbatch.Op
			want string
		}{
			{redisbatch.Command("HGETALL", "hash"), "f=v;"},
			{redisbatch.Command("HRANDFIELD", "hash", 5, "WITHVALUES"), "f=v;"},
			{redisbatch.Command("ZRANGE", "sorted", 0, -1, "WITHSCORES"), "a=1.5;b=2;"},
			{redisbatch.Command("ZRANGE", "sorted", 0, 0, "WITHSCORES"), "a=1.5;"},
			{redisbatch.Command("XRANGE", "stream", "-", "+"), "1-1=[f v];1-2=[g w];"},
			{redisbatch.Script("return {1, {2, 3}, 4}", "key"), "1=[2 3];4=<nil>;"},
			{redisbatch.Command("HGETALL", "missing"), ""},
			{redisbatch.Command("HGET", "hash", "f"), ""},
		} {
			reply, got := f.do(c.op)[0].Reply, ""
			for key, value := range reply.Pairs() {
				got += fmt.Sprintf("%v=%v;", key, value)
			}
			assert.Equal(t, c.want, got, c.op.Name())
			for range reply.Pairs() {
				break // which panics if the iterator goes on
			}
		}
	})
}

func TestAnErrorInsideAListIsNotData(t *testing.T) {
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		f := newFixture(t, way, rig.SharedReal(t), nil)
		results := f.do(redisbatch.Script("return {'a', {{err='OOM 41'}}}", "key"), redisbatch.Script("return {'OOM 41'}", "key"))
		list := results[0].Reply
		inner := list.List()[1].List()[0]
		assert.True(t, redis.IsOOMError(inner.Err()))
		assert.Equal(t, inner.Err(), list.Err())
		assert.NoError(t, list.List()[0].Err())
		assert.NoError(t, results[1].Reply.Err())
		assert.Nil(t, inner.Bytes())
		_, err := inner.Int()
		assert.ErrorIs(t, err, inner.Err())
		assert.Equal(t, "[a [<error: OOM 41>]]", list.String())

		results, _ = f.Do(t.Context(), []redisbatch.Op{redisbatch.Atomic(redisbatch.Put("key", nil, 0), redisbatch.Command("LLEN", "key"))})
		assert.ErrorContains(t, results[0].Reply.List()[1].Err(), "WRONGTYPE")
	})
}

func TestValueAndReplyMirrorEachOther(t *testing.T) {
	virtual(t, func(t *testing.T, f *fixture) {
		f.do(redisbatch.Put("key", []byte("41"), 0), redisbatch.Put("empty", nil, 0))
		many, err := f.GetMany(t.Context(), []string{"key", "key"})
		require.NoError(t, err)
		results := f.do(redisbatch.Get("key"), redisbatch.GetWithTTL("key"), redisbatch.GetAndExpire("key", time.Hour), redisbatch.Command("GET", "key"),
			redisbatch.Increment("a", 41, 0), redisbatch.Increment("b", 41, time.Hour), redisbatch.Command("INCRBY", "c", 41), redisbatch.Script("return 41", "d"))
		for i, result := range slices.Concat(results, many, f.do(redisbatch.Atomic(redisbatch.Get("key")))[0].Parts()) {
			n, err := result.Reply.Int()
			require.NoError(t, err, i)
			assert.EqualValues(t, 41, n, i)
			assert.Equal(t, "41", string(result.Value), i)
		}
		assert.Equal(t, "{[52 49] 0s <nil> OK 41}", fmt.Sprint(many[0]))

		results = f.do(redisbatch.Get("empty"), redisbatch.Get("missing"), redisbatch.Command("SET", "e", 1), redisbatch.Command("HGETALL", "missing"))
		for i, want := range [][]byte{{}, nil, []byte("OK"), nil} {
			assert.Equal(t, want, results[i].Value, i)
			assert.Equal(t, want, results[i].Reply.Bytes(), i)
		}
	})
}

func TestAStatusIsLoggedByName(t *testing.T) {
	text, err := json.Marshal(map[redisbatch.Status]redisbatch.Status{redisbatch.NotFound: redisbatch.Unknown})
	require.NoError(t, err)
	assert.JSONEq(t, `{"NotFound": "Unknown"}`, string(text))
}

func TestAKeptValueHoldsLittleElseAlive(t *testing.T) {
	t.Parallel()
	rig.InOwnProcess(t, testKeptValues)
}

// The server is real because the in-process cluster's heap would count.
func testKeptValues(t *testing.T) {
	const calls, batch = 100, 200
	f := newSingleFixture(t, rig.Open, startStandalone(t).Addr(), nil)
	heapAtRest := func() int { // A reader keeps its buffer for a moment after its last call has returned.
		require.True(t, rig.Eventually(func() bool { return rig.Goroutines() == 0 }))
		return rig.LiveHeap()
	}
	for _, size := range []int{1, 64, 128, 512} {
		var puts, gets []redisbatch.Op
		for i, key := range keysOf("{t}", batch) { // every other value is of another size
			puts = append(puts, redisbatch.Put(key, make([]byte, max(size, 500*(1-i%2))), 0))
			gets = append(gets, redisbatch.Get(key))
		}
		f.do(puts...)
		kept := make([][]byte, calls)
		for i := range kept {
			kept[i] = f.do(gets...)[1].Value
		}
		with := heapAtRest()
		clear(kept)
		assert.LessOrEqual(t, (with-rig.LiveHeap())/calls, max(16*size, 1024)+256, "for %d bytes, and some noise", size)
		runtime.KeepAlive(kept)
	}

	var rows []redisbatch.Op
	for i, key := range keysOf("{t}row", batch) {
		f.do(redisbatch.Command("HSET", key, "field", make([]byte, 1+2000*min(i, 1))))
		rows = append(rows, redisbatch.Command("HVALS", key))
	}
	kept := make([]redisbatch.Reply, calls)
	for i := range kept {
		kept[i] = f.do(rows...)[0].Reply
	}
	with := heapAtRest()
	clear(kept)
	assert.LessOrEqual(t, (with-rig.LiveHeap())/calls, 1024+256, "for a list of one byte, beside larger ones")
	runtime.KeepAlive(kept)
}
