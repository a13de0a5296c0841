package behaviour

import (
	"fmt"
	"math"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/internal/testing/realcluster"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

// Only real servers have the cheaper variants, so most of these tests run on those.

// everyOpACL is the user of docs/servers.md.
const everyOpACL = documentedACL + " +getex +incrby"

const appendScript = "return redis.call('set', KEYS[1], (redis.call('get', KEYS[1]) or '')..ARGV[1])"

// scriptedOps makes each op that has several variants.
var scriptedOps = []func(key string) redisbatch.Op{
	redisbatch.GetWithTTL,
	func(key string) redisbatch.Op { return redisbatch.PutIfEqual(key, []byte("7"), []byte("new"), 0) },
	func(key string) redisbatch.Op { return redisbatch.PutIfEqual(key, nil, nil, 2*time.Hour) },
	func(key string) redisbatch.Op { return redisbatch.PutIfEqual(key, []byte("07"), nil, 0) },
	func(key string) redisbatch.Op { return redisbatch.DeleteIfEqual(key, []byte("7")) },
	func(key string) redisbatch.Op { return redisbatch.DeleteIfEqual(key, nil) },
	func(key string) redisbatch.Op { return redisbatch.Increment(key, 1, 2*time.Hour) },
	func(key string) redisbatch.Op { return redisbatch.Increment(key, 0, 2*time.Hour) },
	func(key string) redisbatch.Op { return redisbatch.Increment(key, math.MinInt64, 2*time.Hour) },
	func(key string) redisbatch.Op {
		return redisbatch.Script("return {redis.call('exists', KEYS[1]), ARGV} -- end", key, "a")
	},
}

// answersOf runs each of scriptedOps on keys in every state, which start with prefix.
// It describes each result, and the key afterwards. between runs once the keys are set.
func answersOf(f *fixture, prefix string, between func(keys []string)) (answers []string) {
	ctx, setUp, look := f.t.Context(), f.rdb.Pipeline(), f.rdb.Pipeline()
	var ops []redisbatch.Op
	var keys []string
	for _, op := range scriptedOps {
		for _, state := range [][]any{
			{"del"}, {"set", 7}, {"set", 7, "ex", 3600}, {"set", ""}, {"set", "text"}, {"set", math.MaxInt64}, {"set", -1}, {"rpush", 7},
		} {
			key := fmt.Sprint(prefix, len(ops))
			ops, keys = append(ops, op(key)), append(keys, key)
			setUp.Del(ctx, key)
			setUp.Do(ctx, slices.Insert(state, 1, any(key))...)
		}
	}
	_, err := setUp.Exec(ctx)
	require.NoError(f.t, err)
	if between != nil {
		between(keys)
	}
	results, _ := f.Do(ctx, ops)
	for _, key := range keys {
		look.Get(ctx, key)
		look.PTTL(ctx, key)
	}
	after, _ := look.Exec(ctx) // some keys are missing, and some are lists
	for i, r := range results {
		value, ttl := after[2*i].(*redis.StringCmd), after[2*i+1].(*redis.DurationCmd).Val()
		answers = append(answers, fmt.Sprintf("op %d on state %d: %v %q %v %v, retryable %v; then %q %v %v", i/8, i%8,
			r.Status, r.Value, r.Reply, r.TTL.Round(time.Hour), redisbatch.Retryable(r.Err), value.Val(), value.Err(), ttl.Round(time.Hour)))
	}
	return answers
}

// evalAnswers returns answersOf for the documented user, who has only EVAL.
func evalAnswers(t *testing.T, way rig.Way, cluster *realcluster.Cluster) []string {
	// Handshakes and health checks can come at any time, and their refusals would be counted below.
	f := newFixture(t, way, cluster, nil, addUser(t, cluster, "~* "+everyOpACL+" +client +cluster +command +ping"))
	want := answersOf(f, "key:", nil)
	require.Contains(t, want, `op 1 on state 2: OK "" <nil> 0s, retryable false; then "new" <nil> 0s`)
	require.Contains(t, want, `op 6 on state 5: Failed "" <nil> 0s, retryable false; then "9223372036854775807" <nil> 0s`)
	require.Equal(t, want, answersOf(f, "key:", nil))
	cluster.ResetCounts()
	require.Equal(t, want, answersOf(f, "key:", nil))
	require.Zero(t, total(cluster.ErrorCount, "NOPERM"), "what is forbidden is not asked for again")
	return want
}

// has reports whether a node has a command.
func has(t *testing.T, node *redis.Client, command string) bool {
	return node.Do(t.Context(), "command", "info", command).Val().([]any)[0] != nil
}

func TestEveryVariantGivesTheSameAnswers(t *testing.T) {
	t.Parallel()
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		cluster := rig.SharedReal(t)
		want := evalAnswers(t, way, cluster)
		for protocol, rules := range map[int]string{2: "+@all", 3: everyOpACL + " +evalsha"} {
			f := newFixture(t, way, cluster, nil, addUser(t, cluster, "-@all "+rules), func(o *redis.ClusterOptions) { o.Protocol = protocol })
			for range 3 {
				cluster.ResetCounts()
				require.Equal(t, want, answersOf(f, "key:", nil))
			}
			assert.Zero(t, total(cluster.CommandCount, "eval"), "a warm Client sends no source")
			for _, native := range []string{"increx", "delex", "delifeq", "multi"} {
				assert.Equal(t, rules == "+@all" && has(t, cluster.Admin(0), native), total(cluster.CommandCount, native) > 0, native)
			}
		}

		f := newFixture(t, way, cluster, nil)
		for range 2 {
			require.Equal(t, want, answersOf(f, "key:", nil))
		}
		cluster.ResetCounts()
		require.Equal(t, want, answersOf(f, "{t}", nil))
		if has(t, cluster.Admin(0), "increx") {
			assert.Equal(t, 8, total(cluster.CommandCount, "evalsha"), "only the Script needs Lua")
		}
		for _, moved := range []int{1, 2, 1000} { // every key, every other key, and only the first
			to := (cluster.NodeOf("t") + 1) % 3
			require.Equal(t, want, answersOf(f, "{t}", func(keys []string) {
				require.NoError(t, cluster.BeginMigration(redisbatch.Slot("t"), to))
				for part := range slices.Chunk(keys, moved) {
					require.NoError(t, cluster.MigrateKeys(part[0]))
				}
			}))
			require.NoError(t, cluster.MoveSlot(redisbatch.Slot("t"), to))
		}
	})
}

func TestTheKeysOfASlotShareOneTransaction(t *testing.T) {
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		rig.Still(t, rig.SharedReal(t), func(t *testing.T, cluster rig.Cluster) {
			f := newFixture(t, way, cluster, nil)
			keys := keysOf("{t}", 20)
			var puts, gets []redisbatch.Op
			for i, key := range keys {
				puts, gets = append(puts, redisbatch.Put(key, valueOf(key), time.Duration(i)*time.Hour)), append(gets, redisbatch.GetWithTTL(key))
			}
			f.do(puts...)
			f.do(gets...)
			f.cluster.ResetCounts()
			results := f.do(gets...)
			requireValues(t, keys, results)
			for i, result := range results {
				assert.EqualValues(t, i, result.TTL.Round(time.Hour).Hours())
			}
			assert.Equal(t, 1, total(f.cluster.CommandCount, "exec"))
		})
	})
}

func TestAVariantThatIsTakenAwayFailsNoOp(t *testing.T) {
	t.Parallel()
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		cluster := rig.SharedReal(t)
		want := evalAnswers(t, way, cluster)
		for _, rules := range []string{"-@all " + everyOpACL, "-multi", "-exec"} {
			for _, prefix := range []string{"key:", "{t}"} {
				f := newFixture(t, way, cluster, nil, addUser(t, cluster, "+@all"))
				answersOf(f, prefix, nil)
				answersOf(f, prefix, nil)
				addUser(t, cluster, rules)
				require.Equal(t, want, answersOf(f, prefix, nil), rules)
				requireInOrder(f, prefix)
			}
		}
	})
}

func TestAFullNodeAnswersAlikeInEveryVariant(t *testing.T) {
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		cluster := rig.SharedReal(t)
		f := newFixture(t, way, cluster, nil)
		f.store("{t}a", "{t}b", "{t}c")
		ops := []redisbatch.Op{redisbatch.GetWithTTL("{t}a"), redisbatch.PutIfEqual("{t}b", nil, nil, 0), redisbatch.DeleteIfEqual("{t}c", nil)}
		f.do(ops...)
		require.NoError(t, cluster.Admin(cluster.NodeOf("t")).ConfigSet(t.Context(), "maxmemory", "1").Err())
		ops[2] = redisbatch.DeleteIfEqual("{t}c", valueOf("{t}c"))
		assert.Equal(t, []redisbatch.Status{redisbatch.OK, redisbatch.Conflict, redisbatch.OK}, statuses(f.do(ops...)))
	})
}

// requireInOrder runs scripts with reads and writes behind them, on keys that start with prefix.
func requireInOrder(f *fixture, prefix string) {
	f.t.Helper()
	var ops []redisbatch.Op
	want := map[int]string{}
	add := func(key, value string, before ...redisbatch.Op) {
		ops = append(append(append(ops, redisbatch.Delete(key)), before...), redisbatch.Get(key))
		want[len(ops)-1] = value
	}
	for i, key := range keysOf(prefix+"ordered", 40) {
		script := func(text string) redisbatch.Op { return redisbatch.Script(appendScript, key, text) }
		count := redisbatch.Increment(key, 1, time.Hour)
		switch i % 4 {
		case 0:
			add(key, "a", script("a"))
		case 1:
			add(key, "abc", script("a"), script("b"), script("c"))
		case 2:
			add(key, "6", count, redisbatch.GetWithTTL(key), redisbatch.PutIfEqual(key, []byte("1"), []byte("4"), 0), count, count)
		case 3:
			add(key, "b", script("a"), redisbatch.DeleteIfEqual(key, []byte("a")), redisbatch.PutIfAbsent(key, []byte("b"), 0))
		}
	}
	results := f.do(ops...)
	for i, value := range want {
		require.Equal(f.t, value, string(results[i].Value), ops[i].Key())
	}
}

// scriptThenGet runs a Script and then a Get on each key, and expects the script's mark last.
func scriptThenGet(f *fixture, mark string, keys ...string) {
	f.t.Helper()
	var ops []redisbatch.Op
	for _, key := range keys {
		ops = append(ops, redisbatch.Script(appendScript, key, mark), redisbatch.Get(key))
	}
	results := f.do(ops...)
	requireAll(f.t, redisbatch.OK, results)
	for i := 1; i < len(results); i += 2 {
		value := string(results[i].Value)
		require.Equal(f.t, len(value)-len(mark), strings.Index(value, mark), "it ran once, and before the Get: %s", value)
	}
}

func TestAScriptAndThenAGetStayInOrderWhenTheNodeLacksTheScript(t *testing.T) {
	t.Parallel()
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		cluster := rig.SharedReal(t)
		f := newFixture(t, way, cluster, nil)
		keys := slices.Concat(keysOf("key:", 20), keysOf("{t}", 4))
		flush := func() {
			for node := range 3 {
				assert.NoError(t, cluster.Admin(node).ScriptFlush(t.Context()).Err())
			}
		}
		scriptThenGet(f, "a", keys...)
		scriptThenGet(f, "b", keys...)
		flush()
		cluster.ResetCounts()
		scriptThenGet(f, "c", keys...)
		assert.Equal(t, len(keys), total(cluster.ErrorCount, "NOSCRIPT"))

		to := (cluster.NodeOf("t") + 1) % 3
		require.NoError(t, cluster.BeginMigration(redisbatch.Slot("t"), to))
		require.NoError(t, cluster.MigrateKeys("{t}0", "{t}1"))
		flush()
		scriptThenGet(f, "d", keys[20:]...)
		require.NoError(t, cluster.MoveSlot(redisbatch.Slot("t"), to))
		flush()
		scriptThenGet(f, "e", keys[20:]...)

		var flusher sync.WaitGroup
		defer flusher.Wait()
		flusher.Go(func() {
			for range 50 {
				flush()
			}
		})
		for range 20 {
			flush()
			requireInOrder(f, "key:")
		}
	})
}

func TestAScriptAndThenAGetStayInOrderAfterAFailover(t *testing.T) {
	t.Parallel()
	cluster := rig.Real(t, realcluster.Config{Replicas: 1})
	var fixtures []*fixture
	keys := rig.KeysOn(cluster, 0, 10, "key:")
	for _, way := range rig.Ways() {
		fixtures = append(fixtures, newFixture(t, way, cluster, &redisbatch.Options{MaxAttempts: 10}))
	}
	run := func(mark string) {
		for n, f := range fixtures {
			scriptThenGet(f, fmt.Sprintf("<%s%d>", mark, n), keys...)
		}
	}
	run("a")
	run("b")
	replica := cluster.ReplicaOf(0)
	require.NoError(t, cluster.Admin(replica).ClusterFailover(t.Context()).Err())
	require.NoError(t, cluster.AwaitPromotion(replica))
	require.NoError(t, cluster.Admin(replica).ScriptFlush(t.Context()).Err()) // Redis 6.2 replicates scripts
	run("c")
	run("d")
	run("e")
	assert.Positive(t, cluster.CommandCount(replica, "evalsha"))
}

func TestAScriptThatReturnsARefusalIsNotRunAgain(t *testing.T) {
	const source = "redis.call('incr', KEYS[1]) return {err=ARGV[1]}"
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		f := newFixture(t, way, rig.SharedReal(t), nil)
		for n, text := range []string{"", "", "NOSCRIPT No matching script. Please use EVAL.", "NOSCRIPT No matching script.", "NOSCRIPT No matching script.\x00", "ERR unknown command", "ERR syntax error"} {
			_, err := f.Do(t.Context(), []redisbatch.Op{redisbatch.Script(source, "key", text)})
			require.Error(t, err)
			require.Equal(t, fmt.Sprint(n+1), f.rdb.Get(t.Context(), "key").Val(), text)
		}
		assert.Equal(t, 6, total(f.cluster.CommandCount, "evalsha")-1, "all but the first, and the probe")
	})
}

func TestAScriptMayUseItsOwnVarargs(t *testing.T) {
	const source = "return select('#', ...)"
	f := newFixture(t, rig.Open, rig.SharedReal(t), nil)
	want, refusal := f.rdb.Eval(t.Context(), source, []string{"key"}).Int()
	if refusal != nil {
		t.Skip("this server's scripts have none")
	}
	for range 3 {
		assert.Equal(t, fmt.Sprint(want), f.do(redisbatch.Script(source, "key"))[0].Reply.String())
	}
}

func TestAShebangAndEvalROWorkByDigest(t *testing.T) {
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		cluster := rig.SharedReal(t)
		if !has(t, cluster.Admin(0), "eval_ro") {
			t.Skip("they came with Redis 7.0")
		}
		f := newFixture(t, way, cluster, nil)
		for range 3 {
			cluster.ResetCounts()
			results, _ := f.Do(t.Context(), []redisbatch.Op{
				redisbatch.Script("#!lua flags=no-writes\nerror('here')", "a"), redisbatch.EvalRO("return KEYS", []string{"{t}1", "{t}2"}),
			})
			assert.ErrorContains(t, results[0].Err, "user_script:2: here")
			assert.Equal(t, "[{t}1 {t}2]", results[1].Reply.String())
		}
		assert.Equal(t, []int{1, 1}, []int{total(cluster.CommandCount, "evalsha"), total(cluster.CommandCount, "evalsha_ro")})
	})
}

func TestAMixedClusterGivesTheSameAnswersOnEveryNode(t *testing.T) {
	oldServer, newServer := os.Getenv("REDISBATCH_OLD_SERVER"), os.Getenv("REDISBATCH_NEW_SERVER")
	if oldServer == "" || newServer == "" {
		t.Skip("REDISBATCH_OLD_SERVER and REDISBATCH_NEW_SERVER must name Redis 7.2 and 8.8")
	}
	t.Setenv("REDISBATCH_SERVER", oldServer)
	cluster := rig.Real(t, realcluster.Config{})
	want := evalAnswers(t, rig.Open, cluster)
	t.Setenv("REDISBATCH_SERVER", newServer)
	upgraded, err := cluster.AddPrimary()
	require.NoError(t, err)
	require.NoError(t, cluster.MoveSlot(redisbatch.Slot("new"), upgraded))

	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		f := newFixture(t, way, cluster, nil)
		for range 3 {
			cluster.ResetCounts()
			for _, prefix := range []string{"{new}", "key:"} {
				require.Equal(t, want, answersOf(f, prefix, nil))
			}
		}
		assert.Positive(t, cluster.CommandCount(upgraded, "increx"))
		assert.Zero(t, total(cluster.CommandCount, "eval"))

		tag := "{" + string(way) + "}"
		require.Equal(t, want, answersOf(f, tag, func(keys []string) {
			require.NoError(t, cluster.BeginMigration(redisbatch.Slot(tag), upgraded))
			require.NoError(t, cluster.MigrateKeys(keys[:len(keys)/2]...))
		}))
		require.NoError(t, cluster.MoveSlot(redisbatch.Slot(tag), upgraded))
		requireInOrder(f, tag)
		requireInOrder(f, "key:")
	})
}

// On Redis 6.2 a key can expire in the middle of a script.
func TestIncrementWithAOneMillisecondTTL(t *testing.T) {
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		f := newFixture(t, way, rig.SharedReal(t), nil)
		keys := keysOf("key:", 200)
		var ops []redisbatch.Op
		for _, key := range keys {
			ops = append(ops, redisbatch.Increment(key, 1, time.Millisecond))
		}
		for range 40 {
			requireAll(t, redisbatch.OK, f.do(ops...))
		}
		require.Eventually(t, func() bool {
			results, err := f.GetMany(t.Context(), keys)
			return err == nil && !slices.Contains(statuses(results), redisbatch.OK)
		}, patiently, time.Millisecond, "every key expires")
	})
}

func TestAScriptsOddReplyCostsItsNeighboursNothing(t *testing.T) {
	eachWayInBubble(t, func(t *testing.T, way rig.Way) {
		server := startScripted(t, func(args []string) string {
			if slices.Contains(args, "odd") {
				return "+ODD\r\n"
			}
			return ":1\r\n"
		})
		f := newSingleFixture(t, way, server.addr, &redisbatch.Options{MaxAttempts: 1})
		for odd, want := range map[string]redisbatch.Status{"Increment": redisbatch.Unknown, "GetWithTTL": redisbatch.Failed} {
			ops := []redisbatch.Op{redisbatch.Increment("odd", 1, time.Hour), redisbatch.Increment("a", 1, time.Hour), redisbatch.Delete("b")}
			if odd == "GetWithTTL" {
				ops[0] = redisbatch.GetWithTTL("odd")
			}
			results, err := f.Do(t.Context(), ops)
			assert.Equal(t, []redisbatch.Status{want, redisbatch.OK, redisbatch.OK}, statuses(results))
			assert.ErrorContains(t, err, "does not fit")
		}
	})
}
