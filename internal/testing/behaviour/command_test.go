package behaviour

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

// show spells a Reply so that nil, the empty string and lists stand apart.
func show(r redisbatch.Reply) string {
	if text := r.Bytes(); text != nil {
		return strconv.Quote(string(text))
	}
	list := r.List()
	if list == nil {
		return "nil"
	}
	shown := make([]string, len(list))
	for i, element := range list {
		shown[i] = show(element)
	}
	return "[" + strings.Join(shown, " ") + "]"
}

// eachProtocol is each, in RESP2 and in RESP3. Each gets a cluster of its own.
func eachProtocol(t *testing.T, test func(t *testing.T, f *fixture)) {
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		for _, protocol := range []int{2, 3} {
			rig.Each(t, func(t *testing.T, cluster rig.Cluster) {
				t.Run(fmt.Sprint("RESP", protocol), func(t *testing.T) {
					test(t, newFixture(t, way, cluster, nil, func(o *redis.ClusterOptions) { o.Protocol = protocol }))
				})
			})
		}
	})
}

func TestRepliesReadTheSameInBothProtocols(t *testing.T) {
	eachProtocol(t, func(t *testing.T, f *fixture) {
		f.do(redisbatch.Command("HSET", "hash", "field", ""), redisbatch.Command("SADD", "set", "member"), redisbatch.Command("ZADD", "sorted", 1.5, "member"))
		for _, c := range []struct {
			op     redisbatch.Op
			status redisbatch.Status
			want   string
		}{
			{redisbatch.Command("SET", "text", "-12"), redisbatch.OK, `"OK"`},
			{redisbatch.Command("get", "text"), redisbatch.OK, `"-12"`},
			{redisbatch.Command("StrLen", "text"), redisbatch.OK, `"3"`},
			{redisbatch.Command("GET", "missing"), redisbatch.NotFound, `nil`},
			{redisbatch.Command("HGET", "hash", "field"), redisbatch.OK, `""`},
			{redisbatch.Command("HGETALL", "hash"), redisbatch.OK, `["field" ""]`},
			{redisbatch.Command("HGETALL", "missing"), redisbatch.OK, `[]`},
			{redisbatch.Command("HMGET", "hash", "other", "field"), redisbatch.OK, `[nil ""]`},
			{redisbatch.Command("SMEMBERS", "set"), redisbatch.OK, `["member"]`},
			{redisbatch.Command("ZSCORE", "sorted", "member"), redisbatch.OK, `"1.5"`},
			{redisbatch.Script("return {1, {KEYS[1], {}}, ARGV[1]}", "key", "arg"), redisbatch.OK, `["1" ["key" []] "arg"]`},
			{redisbatch.Script("return nil", "key"), redisbatch.NotFound, `nil`},
			{redisbatch.Increment("count", -3, 0), redisbatch.OK, `"-3"`},
		} {
			result := f.do(c.op)[0]
			assert.Equal(t, c.status, result.Status, c.op.Name())
			assert.Equal(t, c.want, show(result.Reply), c.op.Name())
		}
	})
}

func TestAReplyGivesNumbersOrSaysWhyNot(t *testing.T) {
	each(t, func(t *testing.T, f *fixture) {
		f.do(redisbatch.Put("int", []byte("-9223372036854775808"), 0), redisbatch.Put("float", []byte("2.5"), 0), redisbatch.Put("text", []byte("secret"), 0))
		results := f.do(redisbatch.Command("GET", "int"), redisbatch.Command("GET", "float"), redisbatch.Command("GET", "text"), redisbatch.Command("GET", "missing"), redisbatch.Command("HGETALL", "missing"))
		n, err := results[0].Reply.Int()
		require.NoError(t, err)
		assert.EqualValues(t, math.MinInt64, n)
		x, err := results[1].Reply.Float()
		require.NoError(t, err)
		assert.Equal(t, 2.5, x)
		_, err = results[1].Reply.Int()
		assert.Error(t, err)
		for _, result := range results[2:] {
			_, intErr := result.Reply.Int()
			_, floatErr := result.Reply.Float()
			require.Error(t, intErr)
			require.Error(t, floatErr)
			assert.NotContains(t, intErr.Error()+floatErr.Error(), "secret")
		}
	})
}

func TestArgumentsAreSpelledAsGoRedisSpellsThemAndStayData(t *testing.T) {
	args := []any{
		"", "two words", "\r\n*1\r\n$4\r\nPING\r\n", "') return 1 --", []byte{0, 255}, []byte(nil), true, false,
		-1, int8(-8), int16(16), int32(32), int64(math.MinInt64), uint(1), uint8(8), uint16(16), uint32(32), uint64(math.MaxUint64),
		0.1, float32(0.1), 1e21, -1e-7, math.Inf(1),
	}
	each(t, func(t *testing.T, f *fixture) {
		require.NoError(t, f.rdb.RPush(t.Context(), "theirs", args...).Err())
		results := f.do(redisbatch.Command("RPUSH", "ours", args...), redisbatch.Command("LRANGE", "ours", 0, -1), redisbatch.Script("return ARGV", "key", args...),
			redisbatch.Command("LRANGE", "theirs", 0, -1))
		require.Len(t, results[3].Reply.List(), len(args))
		assert.Equal(t, show(results[3].Reply), show(results[1].Reply))
		assert.Equal(t, show(results[3].Reply), show(results[2].Reply))
	})
}

func TestACommandsNameMayHoldASubcommand(t *testing.T) {
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		f := newFixture(t, way, rig.SharedReal(t), nil)
		f.store("a", "b", "c")
		results := f.do(redisbatch.Command("MEMORY USAGE", "a", "SAMPLES", 0), redisbatch.Command("object encoding", "b"), redisbatch.Command("MEMORY USAGE", "missing"))
		assert.Equal(t, []redisbatch.Status{redisbatch.OK, redisbatch.OK, redisbatch.NotFound}, statuses(results))
		assert.Equal(t, `"embstr"`, show(results[1].Reply))
		assert.Zero(t, total(f.cluster.ErrorCount, "MOVED"))
	})
}

func TestHMGETGivesTheSameRowsMidMigration(t *testing.T) {
	t.Parallel()
	eachProtocol(t, func(t *testing.T, f *fixture) {
		keys := slices.Concat(keysOf("row:", 500), keysOf("{t}", 100))
		var writes, reads []redisbatch.Op
		for _, key := range keys {
			writes = append(writes, redisbatch.Command("HSET", key, "name", key, "empty", ""))
			reads = append(reads, redisbatch.Command("HMGET", key, "name", "missing", "empty"))
		}
		requireAll(t, redisbatch.OK, f.do(writes...))
		require.NoError(t, f.cluster.BeginMigration(redisbatch.Slot("t"), (f.cluster.NodeOf("t")+1)%3))
		require.NoError(t, f.cluster.MigrateKeys(keys[550:]...))

		for i, result := range f.do(reads...) {
			require.Equal(t, fmt.Sprintf(`[%q nil ""]`, keys[i]), show(result.Reply))
		}
		assert.GreaterOrEqual(t, total(f.cluster.ErrorCount, "ASK"), 50)
	})
}

func TestEveryNewOpOnEveryKindOfKeyWhereverItIs(t *testing.T) {
	t.Parallel()
	cases := []struct {
		op                          func(key string) redisbatch.Op
		missing, number, text, list redisbatch.Status
	}{
		{redisbatch.Exists, redisbatch.NotFound, redisbatch.OK, redisbatch.OK, redisbatch.OK},
		{func(key string) redisbatch.Op { return redisbatch.GetAndExpire(key, time.Hour) }, redisbatch.NotFound, redisbatch.OK, redisbatch.OK, redisbatch.NotFound},
		{func(key string) redisbatch.Op { return redisbatch.Increment(key, 1, 0) }, redisbatch.OK, redisbatch.OK, redisbatch.Failed, redisbatch.Failed},
		{func(key string) redisbatch.Op { return redisbatch.Increment(key, 1, time.Hour) }, redisbatch.OK, redisbatch.OK, redisbatch.Failed, redisbatch.Failed},
		{func(key string) redisbatch.Op { return redisbatch.Command("GET", key) }, redisbatch.NotFound, redisbatch.OK, redisbatch.OK, redisbatch.Failed},
		{func(key string) redisbatch.Op { return redisbatch.Command("RPUSH", key, "x") }, redisbatch.OK, redisbatch.Failed, redisbatch.Failed, redisbatch.OK},
		{func(key string) redisbatch.Op { return redisbatch.Script("return redis.call('get', KEYS[1])", key) }, redisbatch.NotFound, redisbatch.OK, redisbatch.OK, redisbatch.Unknown},
		{func(key string) redisbatch.Op {
			return redisbatch.Atomic(redisbatch.Get(key), redisbatch.Expire(key, time.Hour))
		}, redisbatch.OK, redisbatch.OK, redisbatch.OK, redisbatch.OK},
	}
	eachProtocol(t, func(t *testing.T, f *fixture) {
		require.NoError(t, f.cluster.BeginMigration(redisbatch.Slot("t"), (f.cluster.NodeOf("t")+1)%3))
		for n, c := range cases {
			for _, place := range []string{"apart", "{s}together", "{t}stayed", "{t}moved"} {
				keys := keysOf(fmt.Sprint(place, n, ":"), 4)
				if strings.HasPrefix(place, "{t}") {
					require.NoError(t, f.cluster.MoveSlot(redisbatch.Slot("t"), (f.cluster.NodeOf("t")+1)%3))
				}
				f.do(redisbatch.Put(keys[1], []byte("7"), 0), redisbatch.Put(keys[2], []byte("text"), 0), redisbatch.Command("RPUSH", keys[3], "x"))
				if strings.HasPrefix(place, "{t}") {
					require.NoError(t, f.cluster.BeginMigration(redisbatch.Slot("t"), (f.cluster.NodeOf("t")+1)%3))
				}
				if place == "{t}moved" {
					require.NoError(t, f.cluster.MigrateKeys(keys...))
				}
				results, err := f.Do(t.Context(), []redisbatch.Op{c.op(keys[0]), c.op(keys[1]), c.op(keys[2]), c.op(keys[3])})
				assert.Equal(t, []redisbatch.Status{c.missing, c.number, c.text, c.list}, statuses(results), "case %d, %s: %v", n, place, err)
				assert.False(t, redisbatch.Retryable(err), err)
			}
		}
	})
}

func TestIncrementSetsATTLOnlyWhereThereIsNone(t *testing.T) {
	each(t, func(t *testing.T, f *fixture) {
		f.do(redisbatch.Put("lasting", []byte("1"), 0), redisbatch.Put("expiring", []byte("1"), time.Minute))
		f.do(redisbatch.Increment("new", 5, time.Hour), redisbatch.Increment("lasting", 5, time.Hour), redisbatch.Increment("expiring", 5, time.Hour), redisbatch.Increment("plain", 5, 0))
		for key, want := range map[string]time.Duration{"new": time.Hour, "lasting": time.Hour, "expiring": time.Minute, "plain": 0} {
			assert.InDelta(t, want, f.do(redisbatch.GetWithTTL(key))[0].TTL, float64(30*time.Second), key)
		}
	})
}

// Lua's numbers are floats, which hold only 53 bits.
func TestIncrementIsExactToTheLastBit(t *testing.T) {
	each(t, func(t *testing.T, f *fixture) {
		for _, ttl := range []time.Duration{0, time.Hour} {
			key := fmt.Sprint(ttl)
			n, err := f.do(redisbatch.Increment(key, math.MaxInt64-2, ttl))[0].Reply.Int()
			require.NoError(t, err)
			assert.EqualValues(t, math.MaxInt64-2, n)
			results, _ := f.Do(t.Context(), []redisbatch.Op{redisbatch.Increment(key, 3, ttl), redisbatch.Get(key)})
			assert.Equal(t, []redisbatch.Status{redisbatch.Failed, redisbatch.OK}, statuses(results), "an overflow changes nothing")
		}
	})
}

// The servers are real because miniredis's GETEX gives a list the TTL too.
func TestGetAndExpireSlidesOnlyAStringsTTL(t *testing.T) {
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		f := newFixture(t, way, rig.SharedReal(t), nil)
		f.do(redisbatch.Put("session", valueOf("session"), time.Minute), redisbatch.Command("RPUSH", "list", "x"))
		results := f.do(redisbatch.GetAndExpire("session", time.Hour), redisbatch.GetAndExpire("list", time.Hour))
		requireValues(t, []string{"session"}, results[:1])
		assert.Greater(t, f.rdb.PTTL(t.Context(), "session").Val(), 59*time.Minute)
		assert.EqualValues(t, -1, f.rdb.PTTL(t.Context(), "list").Val())
	})
}

const incrementScript = "return redis.call('incr', KEYS[1])"

func TestACounterWhoseReplyIsCutIsUnknownAndCountsOnce(t *testing.T) {
	eachStill(t, func(t *testing.T, way rig.Way, cluster rig.Cluster) {
		f := newFaultyFixture(t, way, cluster, &redisbatch.Options{MaxAttempts: 5}, func(o *redis.ClusterOptions) { o.MaxRetries = 3 })
		addr := f.addr(cluster.NodeOf("t"))
		for _, op := range []redisbatch.Op{
			redisbatch.Increment("{t}a", 1, 0), redisbatch.Increment("{t}b", 1, time.Hour), redisbatch.Command("INCR", "{t}c"), redisbatch.Script(incrementScript, "{t}d"),
			redisbatch.Atomic(redisbatch.Command("INCR", "{t}e"), redisbatch.Expire("{t}e", time.Hour)),
		} {
			f.do(redisbatch.Atomic(redisbatch.Put("{t}warm", nil, 0)))
			f.store("{t}warm")
			f.net.CutAfterRead(addr, 0)
			results, err := f.Do(t.Context(), []redisbatch.Op{op})
			requireAll(t, redisbatch.Unknown, results)
			assert.False(t, redisbatch.Retryable(err), err)
			assert.Empty(t, results[0].Parts())
			assert.Equal(t, "1", f.rdb.Get(t.Context(), op.Key()).Val(), op.Name())
		}
	})
}

func TestAReadOnlyCommandWhoseReplyIsCutIsSentAgain(t *testing.T) {
	eachStill(t, func(t *testing.T, way rig.Way, cluster rig.Cluster) {
		f := newFaultyFixture(t, way, cluster, &redisbatch.Options{RetryBackoff: time.Millisecond})
		addr := f.addr(cluster.NodeOf("t"))
		for n, op := range []redisbatch.Op{redisbatch.Command("STRLEN", "t"), redisbatch.Exists("t"), redisbatch.Command("TOUCH", "t")} {
			f.store("t")
			f.net.CutAfterRead(addr, 1)
			requireAll(t, redisbatch.OK, f.do(op))
			assert.Equal(t, n+1, f.net.Cuts(addr))
		}
	})
}

func TestAScriptThatWritesAndThenRaisesIsUnknown(t *testing.T) {
	each(t, func(t *testing.T, f *fixture) {
		// A script can raise what elsewhere proves that a command did not run.
		for n, ending := range []string{
			"error('oops')", "redis.call('lpush', KEYS[1], 'x')", "return redis.error_reply('OOM command not allowed')",
			"return redis.error_reply('TRYAGAIN later')", "return redis.error_reply('LOADING')", "return redis.error_reply('NOPERM no')",
		} {
			key := fmt.Sprint("key:", n)
			results, _ := f.Do(t.Context(), []redisbatch.Op{redisbatch.Script("redis.call('incr', KEYS[1]) "+ending, key)})
			assert.Equal(t, redisbatch.Unknown, results[0].Status, ending)
			assert.Equal(t, "1", f.rdb.Get(t.Context(), key).Val(), ending)
		}
	})
}

func TestAnAtomicReportsEachPart(t *testing.T) {
	eachProtocol(t, func(t *testing.T, f *fixture) {
		result := f.do(redisbatch.Atomic(redisbatch.Get("k"), redisbatch.Put("k", []byte("1"), 0), redisbatch.PutIfAbsent("k", nil, 0), redisbatch.Increment("k", 2, time.Hour), redisbatch.GetWithTTL("k")))[0]
		require.Equal(t, redisbatch.OK, result.Status)
		parts := result.Parts()
		require.Equal(t, []redisbatch.Status{redisbatch.NotFound, redisbatch.OK, redisbatch.Conflict, redisbatch.OK, redisbatch.OK}, statuses(parts))
		assert.Equal(t, `"3"`, show(parts[3].Reply))
		assert.Equal(t, "3", string(parts[4].Value))
		assert.Positive(t, parts[4].TTL)
		assert.Empty(t, f.do(redisbatch.Command("HMGET", "h", "a", "b"))[0].Parts(), "a list is not an Atomic")

		results, err := f.Do(t.Context(), []redisbatch.Op{redisbatch.Atomic(redisbatch.Command("INCR", "k"), redisbatch.Command("LPUSH", "k", "x"), redisbatch.Command("INCR", "k"))})
		assert.ErrorContains(t, err, "WRONGTYPE")
		requireAll(t, redisbatch.Unknown, results)
		assert.Equal(t, []redisbatch.Status{redisbatch.OK, redisbatch.Failed, redisbatch.OK}, statuses(results[0].Parts()))
		assert.Equal(t, "5", f.rdb.Get(t.Context(), "k").Val())

		results, err = f.Do(t.Context(), []redisbatch.Op{redisbatch.Atomic(redisbatch.Command("INCR", "k"), redisbatch.Command("INCR", "k", "one too many")), redisbatch.Get("k")})
		assert.ErrorContains(t, err, "wrong number of arguments")
		assert.Equal(t, []redisbatch.Status{redisbatch.Failed, redisbatch.OK}, statuses(results), "the server discards the whole transaction")
		assert.Equal(t, "5", string(results[1].Value))
	})
}

// A server does not let a script touch a key that is missing from a migrating
// slot, and inside a transaction it cannot redirect.
func TestAnAtomicThatDeletesItsKeyMidMigrationReportsALaterScriptTruly(t *testing.T) {
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		f := newFixture(t, way, rig.SharedReal(t), nil)
		f.store("t")
		require.NoError(t, f.cluster.BeginMigration(redisbatch.Slot("t"), (f.cluster.NodeOf("t")+1)%3))
		results, _ := f.Do(t.Context(), []redisbatch.Op{redisbatch.Atomic(redisbatch.Delete("t"), redisbatch.GetWithTTL("t"))})
		want := map[redisbatch.Status][]redisbatch.Status{redisbatch.OK: {redisbatch.OK, redisbatch.NotFound}, redisbatch.Unknown: {redisbatch.OK, redisbatch.Failed}}
		require.Contains(t, want, results[0].Status)
		assert.Equal(t, want[results[0].Status], statuses(results[0].Parts()))
		requireAll(t, redisbatch.NotFound, f.do(redisbatch.Get("t")))
	})
}

func TestNoAtomicRunsForAUserWhoMayNotRunMULTI(t *testing.T) {
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		cluster := rig.SharedReal(t)
		f := newFixture(t, way, cluster, nil, addUser(t, cluster, "~* +@all -multi"))
		var ops []redisbatch.Op
		for _, key := range []string{"{t}n", "{t}n", "a", "b", "c"} {
			ops = append(ops, redisbatch.Atomic(redisbatch.Command("INCR", key), redisbatch.Expire(key, time.Hour)))
		}
		for range 2 {
			results, err := f.Do(t.Context(), append(ops, redisbatch.Get("{t}n"), redisbatch.Put("{t}next", nil, 0)))
			assert.ErrorContains(t, err, "NOPERM")
			requireAll(t, redisbatch.Failed, results[:5])
			requireAll(t, redisbatch.Failed, results[0].Parts())
			assert.Equal(t, []redisbatch.Status{redisbatch.NotFound, redisbatch.OK}, statuses(results[5:]))
		}
		assert.Zero(t, total(cluster.CommandCount, "incr"))

		addUser(t, cluster, "+multi")
		results := f.do(append(ops, redisbatch.Get("{t}n"))...)
		assert.Equal(t, "2", string(results[5].Value))

		// Nothing can stop the one that is sent just after MULTI has been taken away.
		addUser(t, cluster, "-multi")
		for _, want := range []redisbatch.Status{redisbatch.Unknown, redisbatch.Failed} {
			assert.Equal(t, want, f.DoOne(t.Context(), ops[0]).Status)
			assert.Equal(t, "3", f.rdb.Get(t.Context(), "{t}n").Val())
		}
	})
}

func TestAnAtomicWhoseEXECIsForbiddenSpoilsNoOtherItem(t *testing.T) {
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		cluster := rig.SharedReal(t)
		f := newFixture(t, way, cluster, nil, addUser(t, cluster, "~* +@all -exec"))
		results, _ := f.Do(t.Context(), []redisbatch.Op{redisbatch.Atomic(redisbatch.Command("INCR", "{t}n")), redisbatch.Put("{t}next", valueOf("{t}next"), 0)})
		assert.Equal(t, []redisbatch.Status{redisbatch.Failed, redisbatch.OK}, statuses(results))
		requireAll(t, redisbatch.NotFound, f.do(redisbatch.Get("{t}n")))
		f.requireHits("{t}next")
	})
}

func TestABadNewOpFailsAloneWithAReason(t *testing.T) {
	bad := map[string]redisbatch.Op{
		"a struct":             redisbatch.Command("SET", "secret", struct{ name string }{"secret"}),
		"a nil argument":       redisbatch.Command("SET", "secret", nil),
		"a slice of slices":    redisbatch.Command("RPUSH", "secret", [][]string{{"secret"}}),
		"a map in a Script":    redisbatch.Script("return 1", "secret", map[int]string{1: "secret"}),
		"TS.READ that blocks":  redisbatch.Command("TS.READ", "secret", "+", []string{"Block", "0"}),
		"no name":              redisbatch.Command("", "secret"),
		"a blank name":         redisbatch.Command(" ", "secret"),
		"an empty Atomic":      redisbatch.Atomic(),
		"a nested Atomic":      redisbatch.Atomic(redisbatch.Atomic(redisbatch.Get("secret"))),
		"two slots":            redisbatch.Atomic(redisbatch.Put("{t}secret", nil, 0), redisbatch.Put("{u}other", nil, 0)),
		"a zero part":          redisbatch.Atomic(redisbatch.Put("", nil, 0), redisbatch.Op{}),
		"an invalid part":      redisbatch.Atomic(redisbatch.Put("secret", nil, 0), redisbatch.Expire("secret", 0)),
		"a blocking part":      redisbatch.Atomic(redisbatch.Put("secret", nil, 0), redisbatch.Command("BLPOP", "secret", 0)),
		"GetAndExpire, no TTL": redisbatch.GetAndExpire("secret", 0),
		"a negative TTL":       redisbatch.Increment("secret", 1, -1),
	}
	for _, name := range []string{"BLPOP", "blpop", " BLPOP ", "SUBSCRIBE", "SELECT", "WATCH", "CLIENT", "client reply", "MULTI", "EXEC", "MONITOR", "QUIT",
		"HOTKEYS", "TRIMSLOTS", "COMMANDLOG", "MEMORY PURGE", "LOLWUT", "OBJECT", "XGROUP", "POST", "Host:", "BLMOVEM"} {
		bad[name] = redisbatch.Command(name, "secret", 0)
	}
	virtual(t, func(t *testing.T, f *fixture) {
		for name, op := range bad {
			results, _ := f.Do(within(t, promptly), []redisbatch.Op{redisbatch.Put("{secret}a", nil, 0), op, redisbatch.Get("{secret}a"), redisbatch.Exists("secret")})
			require.Equal(t, []redisbatch.Status{redisbatch.OK, redisbatch.Failed, redisbatch.OK, redisbatch.NotFound}, statuses(results), name)
			require.ErrorIs(t, results[1].Err, redisbatch.ErrInvalid, name)
			assert.Greater(t, len(results[1].Err.Error()), len(redisbatch.ErrInvalid.Error()), name)
			assert.NotContains(t, results[1].Err.Error(), "secret", name)
		}
	})
}

// A commandInfo is an entry of a server's COMMAND reply.
type commandInfo struct {
	name     string   // with its subcommand, if it is one
	traits   []string // flags and ACL categories
	keyFirst bool
}

func (c commandInfo) is(traits ...string) bool {
	return slices.ContainsFunc(traits, func(trait string) bool { return slices.Contains(c.traits, trait) })
}

func commandInfos(entries []any) (infos []commandInfo) {
	for _, entry := range entries {
		fields := entry.([]any)
		words := strings.Split(strings.ToUpper(fields[0].(string)), "|")
		info := commandInfo{name: strings.Join(words, " "), keyFirst: fields[3] == int64(len(words))}
		for _, trait := range slices.Concat(fields[2].([]any), fields[6].([]any)) {
			info.traits = append(info.traits, trait.(string))
		}
		infos = append(infos, info)
		if len(fields) > 9 {
			infos = append(infos, commandInfos(fields[9].([]any))...)
		}
	}
	return infos
}

// A proxy's error shows how a command is classed: it leaves a read Failed and a
// write Unknown. The real server is only asked about its commands.
func TestCommandsAreClassedAsTheServerClassesThem(t *testing.T) {
	entries, err := startStandalone(t).Admin().Do(t.Context(), "command").Slice()
	require.NoError(t, err)
	infos := commandInfos(entries)
	require.Greater(t, len(infos), 200)
	ops := make([]redisbatch.Op, len(infos))
	for i, info := range infos {
		ops[i] = redisbatch.Command(info.name, fmt.Sprint(i))
	}

	eachWayInBubble(t, func(t *testing.T, way rig.Way) {
		f := newSingleFixture(t, way, startScripted(t, always("-upstream failure\r\n")).addr, &redisbatch.Options{MaxAttempts: 1})
		results, _ := f.Do(t.Context(), ops)
		for i, info := range infos {
			refused := errors.Is(results[i].Err, redisbatch.ErrInvalid)
			read := !refused && results[i].Status == redisbatch.Failed
			switch {
			case info.is("@blocking", "@transaction") || strings.HasSuffix(info.name, "SUBSCRIBE"):
				assert.True(t, refused, "%s blocks or changes the connection", info.name)
			case info.keyFirst && !info.is("@connection", "blocking"), info.name == "PUBLISH":
				assert.False(t, refused, "%s is an ordinary command", info.name)
				assert.Equal(t, info.is("readonly"), read, "whether %s is a read", info.name)
			default:
				assert.True(t, refused, "%s does not take its key first", info.name)
			}
		}
	})
}
