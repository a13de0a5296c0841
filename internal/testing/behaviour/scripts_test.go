package behaviour

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/internal/testing/faultnet"
	"github.com/redisbatch/redisbatch/internal/testing/realcluster"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

// Redis 7.2 and 8.8 send the line breaks of a raised error as they are.
const (
	raiseArg = "error('bad: '..ARGV[1])"
	twoLines = "Ann\r\n+44 20"
)

// serverWordings are errors which prove that a command did not run, if a server says them.
var serverWordings = []string{
	"LOADING Redis is loading the dataset in memory", "LOADING index is loading", "NOSCRIPT No matching script. Please use EVAL.",
	"BUSY Redis is busy running a script. You can only call SCRIPT KILL or SHUTDOWN NOSAVE.", "NOAUTH Authentication required.",
	"NOPERM User app has no permissions to run the 'evalsha' command", "ERR unknown command 'evalsha', with args beginning with: ",
	"MOVED 1 127.0.0.1:1", "ASK 1 127.0.0.1:1", "TRYAGAIN Multiple keys request during rehashing of slot", "CLUSTERDOWN The cluster is down",
	"OOM command not allowed when used memory > 'maxmemory'.", "READONLY You can't write against a read only replica.",
	"EXECABORT Transaction discarded because of previous errors.", "ERR Error compiling script (new function): user_script:1: oops",
	"ERR Script attempted to access a non local key in a cluster node", "USERSCRIPT", "",
}

func TestAScriptsErrorOfTwoLinesMovesNoReply(t *testing.T) {
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		cluster := rig.SharedReal(t)
		keys := keysOf("{t}", 3000)
		var writes, reads []redisbatch.Op
		for _, key := range keys {
			writes = append(writes, redisbatch.Command("HSET", key, "f", valueOf(key)))
			reads = append(reads, redisbatch.Command("HGET", key, "f"))
		}
		newFixture(t, way, cluster, nil).do(writes...)
		script := redisbatch.Script(raiseArg, "{t}k", twoLines)
		for _, op := range []redisbatch.Op{script, redisbatch.Atomic(script, redisbatch.Put("{t}k", nil, 0))} {
			f := newFixture(t, way, cluster, nil)
			for range 3 { // The first run sends the source, and later ones the digest.
				results, _ := f.Do(t.Context(), append([]redisbatch.Op{op}, reads...))
				requireAll(t, redisbatch.Unknown, results[:1])
				assert.ErrorContains(t, results[0].Err, "user_script:1: bad: ***")
				requireValues(t, keys, results[1:])
			}
		}
	})
}

func TestAReplicaIsAsTrueAsItsPrimaryToScriptsAndToSeveralKeys(t *testing.T) {
	t.Parallel()
	cluster := rig.Real(t, realcluster.Config{Replicas: 1})
	awaitReplicas(t, cluster)
	for _, way := range rig.Ways() {
		tag := "{" + string(way) + "}"
		keys := keysOf(tag, 50)
		primary := cluster.NodeOf(tag)
		r := newReplicaReader(t, way, cluster, cluster.ReplicaOf(primary), keys)
		r.store(keys...)
		var reads []redisbatch.Op
		for _, key := range keys {
			reads = append(reads, redisbatch.Command("GET", key))
		}
		require.True(t, rig.Eventually(func() bool { return r.replicaServesAlone(reads...) }))
		for range 3 {
			results, _ := r.Do(t.Context(), append([]redisbatch.Op{redisbatch.EvalRO(raiseArg, keys[:1], twoLines)}, reads...))
			requireAll(t, redisbatch.Failed, results[:1])
			requireValues(t, keys, results[1:])
		}

		require.NoError(t, cluster.BeginMigration(redisbatch.Slot(tag), (primary+1)%3))
		require.NoError(t, cluster.MigrateKeys(keys[1]))
		require.True(t, rig.Eventually(func() bool { return !r.replicaServesAlone(reads[1]) }))
		for _, name := range []string{"MGET", "EXISTS"} {
			result := r.DoOne(t.Context(), redisbatch.Command(name, keys[0], keys[1]))
			assert.Equal(t, redisbatch.Failed, result.Status, "%s gave %v", name, result.Reply)
			assert.True(t, redisbatch.Retryable(result.Err), result.Err)
		}
	}
}

const endlessList = "local t = {} t[1] = t return t"

// scriptEndings are ways for a script to end. ARGV[1] is any text, and ARGV[2] a number.
var scriptEndings = []struct {
	lua string
	ok  bool
}{
	{"error(ARGV[1])", false}, {"error(ARGV[1], 0)", false}, {"error({err=ARGV[1]})", false}, {"assert(false, ARGV[1])", false},
	{"error({ARGV[1]})", false}, {"error()", false}, {"error(tonumber(ARGV[2]))", false}, {"error(string.rep(ARGV[1]..'\\r\\n', 20000))", false},
	{"error(setmetatable({}, {__tostring=function() error(ARGV[1]) end, __index=function() error(ARGV[1]) end}))", false},
	{"return {err=ARGV[1]}", false}, {"return redis.error_reply('NO '..ARGV[1])", false}, {"return redis.pcall('nosuch'..ARGV[1])", false},
	{"return redis.call('expire', KEYS[1], 'x'..ARGV[1])", false}, {"local function f() return 1 + f() end return f()", false},
	{"return {ok=string.rep('x', 1100000)}", false},
	{"local t = {ARGV[1]} for i = 1, 128 + ARGV[2] do t = {t} end return t", false},
	{endlessList, false},
	{"local t = {ARGV[1]} for i = 1, ARGV[2] % 127 do t = {t, {err=ARGV[1]}} end return t", true},
	{"return {ok=ARGV[1]}", true}, {"return {{ok=ARGV[1]}, {err=ARGV[1]}, {{err=ARGV[1]}}}", true}, {"return string.rep(ARGV[1], ARGV[2] * 20)", true},
	{"return {map={[ARGV[1]]={err=ARGV[1]}}}", true}, {"return {{double=0/0}, {set={[ARGV[1]]=true}}}", true}, {"return ARGV[1], {err=ARGV[1]}", true},
}

func anyText(random *rand.Rand) string {
	pieces := []string{"\r\n", "\n", "\r", "\x00", "\xff", "+OK\r\n", "$1\r\nx\r\n", ":1\r\n", "*2\r\n", "-", "%s%n", "'", " ", "tangerine"}
	var text string
	if random.IntN(2) == 0 {
		text = serverWordings[random.IntN(len(serverWordings))]
	}
	for range random.IntN(2) * random.IntN(8) {
		text += pieces[random.IntN(len(pieces))]
	}
	return text
}

func TestNoScriptAffectsANeighbourOrRunsTwice(t *testing.T) {
	t.Parallel()
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		random := rand.New(rand.NewPCG(rig.Seed(t), 0))
		cluster := rig.SharedReal(t)
		f := newFaultyFixture(t, way, cluster, &redisbatch.Options{MaxAttempts: 3, RetryBackoff: time.Millisecond}, rig.Unhurried)
		f.net.SetLatency(f.addr(cluster.NodeOf("t")), time.Millisecond)
		var callers sync.WaitGroup
		var over atomic.Bool
		stored := keysOf("{t}", 48)
		f.store(stored...)
		for keys := range slices.Chunk(stored, 3) {
			callers.Go(func() {
				for count := 1; !over.Load() && !t.Failed(); count++ {
					key := keys[count%len(keys)]
					read := f.DoOne(t.Context(), redisbatch.Get(key))
					assert.Equal(t, string(valueOf(key)), string(read.Value), read.Err)
					counted := f.DoOne(t.Context(), redisbatch.Command("INCR", keys[0]+"n"))
					assert.Equal(t, strconv.Itoa(count), string(counted.Value), counted.Err)
				}
			})
		}
		defer callers.Wait()
		defer over.Store(true)

		for n := range sized(600, 150) {
			ending := scriptEndings[random.IntN(len(scriptEndings))]
			if way == rig.New && ending.lua == endlessList { // go-redis hangs up at a depth of 1,000.
				continue
			}
			key := fmt.Sprint("{t}runs", n)
			text := anyText(random)
			op := redisbatch.Script("redis.call('incr', KEYS[1]) "+ending.lua, key, text, random.IntN(300))
			if random.IntN(4) == 0 {
				op = redisbatch.Atomic(op, redisbatch.Expire(key, time.Hour))
			}
			results, _ := f.Do(t.Context(), []redisbatch.Op{op, redisbatch.Get(key)})
			story := fmt.Sprintf("%s of %s with %q: %v", op.Name(), ending.lua, text, results[0].Err)
			require.Equal(t, map[bool]redisbatch.Status{true: redisbatch.OK, false: redisbatch.Unknown}[ending.ok], results[0].Status, story)
			require.Equal(t, "1", string(results[1].Value), story)
			require.False(t, redisbatch.Retryable(results[0].Err), story)
			require.NotContains(t, fmt.Sprint(results[0].Err, results[0].Reply.Err()), "tangerine", story)
		}
	})
}

func TestAScriptThatSpeaksLikeAServerHasRunOnce(t *testing.T) {
	each(t, func(t *testing.T, f *fixture) {
		for n, text := range serverWordings {
			key := fmt.Sprint("key:", n)
			results, _ := f.Do(t.Context(), []redisbatch.Op{redisbatch.Script("redis.call('incr', KEYS[1]) return {err=ARGV[1]}", key, text), redisbatch.Get(key)})
			assert.Equal(t, redisbatch.Unknown, results[0].Status, text)
			assert.Equal(t, "1", string(results[1].Value), text)
		}
		skipWithoutEvalRO(t, f)
		result := f.DoOne(t.Context(), redisbatch.EvalRO("return {err='LOADING index is loading'}", []string{"k"}))
		assert.ErrorContains(t, result.Err, "LOADING index is loading")
		assert.False(t, redisbatch.Retryable(result.Err))
	})
}

func TestAScriptThatNeverStartsIsFailed(t *testing.T) {
	each(t, func(t *testing.T, f *fixture) {
		for _, source := range []string{"return 1 +", "return [[a\r\nb]] [[c\r\n+OK]]"} {
			results, _ := f.Do(t.Context(), []redisbatch.Op{redisbatch.Script(source, "{t}k"), redisbatch.Exists("{t}other")})
			assert.Equal(t, []redisbatch.Status{redisbatch.Failed, redisbatch.NotFound}, statuses(results), results[0].Err)
		}
	})
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		for code, command := range map[string][]any{
			"OOM": {"config", "set", "maxmemory", 1}, "NOREPLICAS": {"config", "set", "min-replicas-to-write", 1}, "READONLY": nil,
		} {
			server := startStandalone(t)
			if !has(t, server.Admin(), "eval_ro") {
				t.Skip("shebangs came with Redis 7.0")
			}
			if command == nil {
				host, port, _ := strings.Cut(startStandalone(t).Addr(), ":")
				command = []any{"replicaof", host, port}
			}
			require.NoError(t, server.Admin().Do(t.Context(), command...).Err())
			f := newSingleFixture(t, way, server.Addr(), &redisbatch.Options{RetryBackoff: time.Millisecond})
			for range 3 {
				result := f.DoOne(t.Context(), redisbatch.Script("#!lua\nreturn redis.call('incr', KEYS[1])", "k"))
				assert.Equal(t, redisbatch.Failed, result.Status, code)
				assert.True(t, redisbatch.Retryable(result.Err), result.Err)
			}
		}
	})
}

func TestAScriptsOwnWordsStayAsWritten(t *testing.T) {
	each(t, func(t *testing.T, f *fixture) {
		for text, op := range map[string]redisbatch.Op{
			"RATELIMITED try later":  redisbatch.Script("return {err='RATELIMITED try later'}", "ratelimit:42"),
			"ERR insufficient stock": redisbatch.Script("return redis.error_reply('ERR insufficient stock')", "k", "stock"),
		} {
			err := f.DoOne(t.Context(), op).Err
			var reply redis.Error
			require.ErrorAs(t, err, &reply)
			assert.EqualError(t, reply, text)
			assert.True(t, redis.HasErrorPrefix(err, strings.TrimPrefix(text, "ERR ")))
		}
	})
}

// Allocations stand for the work, since they do not depend on the machine.
func TestRefusalsCostAboutAsMuchAsSuccesses(t *testing.T) {
	cluster := rig.SharedReal(t)
	f := newFixture(t, rig.Open, cluster, &redisbatch.Options{MaxAttempts: 1})
	items := itemsOf(keysOf("key:", 10_000), time.Hour)
	for node := range 3 {
		require.NoError(t, cluster.Admin(node).ConfigSet(t.Context(), "maxmemory", "1").Err())
	}
	assert.Less(t, testing.AllocsPerRun(3, func() {
		results, _ := f.PutMany(t.Context(), items)
		requireAll(t, redisbatch.Failed, results)
	}), 1.5*float64(len(items)))

	atomicOf := func(n int) float64 {
		parts := make([]redisbatch.Op, n)
		for i := range parts {
			parts[i] = redisbatch.Script("return {err='NO '..ARGV[1]}", "k", i)
		}
		op := redisbatch.Atomic(parts...)
		return testing.AllocsPerRun(1, func() { requireAll(t, redisbatch.Unknown, f.DoOne(t.Context(), op).Parts()) })
	}
	for node := range 3 {
		require.NoError(t, cluster.Admin(node).ConfigSet(t.Context(), "maxmemory", "0").Err())
	}
	assert.Less(t, atomicOf(10_000), 12*atomicOf(1000))
}

func TestScriptsOnOneKeySendTheirSourceOnceInAPipeline(t *testing.T) {
	source := strings.Repeat("-- A long comment.\n", 100) + incrementScript
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		cluster := rig.SharedReal(t)
		var sent atomic.Int64
		f := newFixture(t, way, cluster, nil, rig.Via(faultnet.Meter(&sent).Around(cluster.Dial)))
		f.do(redisbatch.Script(source, "{t}warm"))
		ops := slices.Repeat([]redisbatch.Op{redisbatch.Script(source, "{t}n"), redisbatch.Eval(source+" ", []string{"{t}n", "{t}m"})}, 150)
		sent.Store(0)
		requireCounts(t, f.do(ops...))
		assert.Less(t, int(sent.Load()), 3*len(source)+len(ops)*120)
	})
}
