package behaviour

import (
	"fmt"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/clustertest"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

const (
	moveOneScript = `redis.call('DECR', KEYS[1]) return redis.call('INCR', KEYS[2])`
	joinScript    = `return table.concat(redis.call('MGET', unpack(KEYS)), ARGV[1])`
)

// moversOf returns the two ways to take one from a counter and add it to another.
func moversOf(from, to string) []redisbatch.Op {
	return []redisbatch.Op{
		redisbatch.Eval(moveOneScript, []string{from, to}),
		redisbatch.Atomic(redisbatch.Increment(from, -1, 0), redisbatch.Increment(to, 1, 0)),
	}
}

func skipWithoutEvalRO(t *testing.T, f *fixture) {
	if err := f.rdb.EvalRO(t.Context(), "return 1", []string{"k"}).Err(); redis.HasErrorPrefix(err, "unknown command") {
		results, _ := f.Do(t.Context(), []redisbatch.Op{redisbatch.EvalRO("return 1", []string{"k"})})
		requireAll(t, redisbatch.Failed, results)
		require.ErrorContains(t, results[0].Err, "unknown command")
		t.Skip("the server has no EVAL_RO")
	}
}

func TestAnOpOnSeveralKeysIsOrderedWithTheOpsOnEach(t *testing.T) {
	eachCluster(t, func(t *testing.T, way rig.Way, cluster rig.Cluster) {
		for _, perPipeline := range []int{1, 3, 1024} {
			f := newFixture(t, way, cluster, &redisbatch.Options{MaxKeysPerPipeline: perPipeline})
			for n := range 2 {
				results := f.do(
					redisbatch.Put("{t}b", []byte("20"), 0), redisbatch.Put("{t}c", []byte("30"), 0), redisbatch.Put("{t}a", []byte("10"), 0),
					redisbatch.Get("{t}b"), moversOf("{t}a", "{t}b")[n], redisbatch.Get("{t}b"),
					moversOf("{t}c", "{t}b")[1-n], redisbatch.Put("{t}c", []byte("40"), 0),
					redisbatch.Eval(joinScript, []string{"{t}a", "{t}b", "{t}c", "{t}a"}, " "),
				)
				assert.Equal(t, "20", string(results[3].Value))
				assert.Equal(t, "21", string(results[5].Value))
				assert.Equal(t, "9 22 40 9", string(results[8].Value))
			}
		}
	})
}

func TestAWriteAfterAScriptInAnAtomicGoesToItsOwnKey(t *testing.T) {
	each(t, func(t *testing.T, f *fixture) {
		f.do(redisbatch.Atomic(moversOf("{t}a", "{t}b")[0], redisbatch.Put("{t}c", []byte("3"), 0)))
		assert.Equal(t, []any{"-1", "1", "3"}, f.rdb.MGet(t.Context(), "{t}a", "{t}b", "{t}c").Val())
	})
}

func TestEvalRefusesKeysThatCannotRunTogether(t *testing.T) {
	virtual(t, func(t *testing.T, f *fixture) {
		for cause, op := range map[string]redisbatch.Op{
			"an Eval has no keys":            redisbatch.Eval("return 1", nil),
			"an Eval are in several slots":   redisbatch.EvalRO("return 1", []string{"{t}a", "{t}b", "c"}),
			"an Atomic are in several slots": redisbatch.Atomic(redisbatch.Get("a"), redisbatch.Eval("return 1", []string{"{t}a", "{t}b"})),
		} {
			results, _ := f.Do(t.Context(), []redisbatch.Op{op, moversOf("{t}a", "{t}b")[0]})
			assert.Equal(t, []redisbatch.Status{redisbatch.Failed, redisbatch.OK}, statuses(results))
			assert.ErrorIs(t, results[0].Err, redisbatch.ErrInvalid)
			assert.ErrorContains(t, results[0].Err, cause)
		}
		op := redisbatch.EvalRO("return 1", []string{"{t}a", "{t}b"})
		assert.Equal(t, "EvalRO {t}a", op.Name()+" "+op.Key())
	})
}

func TestEvalROIsARead(t *testing.T) {
	eachStill(t, func(t *testing.T, way rig.Way, cluster rig.Cluster) {
		f := newFaultyFixture(t, way, cluster, nil)
		skipWithoutEvalRO(t, f)
		keys := []string{"{t}a", "{t}b"}
		f.store(keys...)
		f.net.CutAfterRead(f.addr(cluster.NodeOf("t")), midReply)
		assert.Equal(t, "value of {t}a+value of {t}b", string(f.do(redisbatch.EvalRO(joinScript, keys, "+"))[0].Value))
		assert.Equal(t, 1, f.net.Cuts(f.addr(cluster.NodeOf("t"))))

		results, _ := f.Do(t.Context(), []redisbatch.Op{redisbatch.EvalRO(`return redis.call('DEL', KEYS[1])`, keys)})
		requireAll(t, redisbatch.Failed, results)
		f.requireHits(keys...)
	})
}

func TestAnOpOnSeveralKeysIsNeverSplitByAMigration(t *testing.T) {
	t.Parallel()
	each(t, func(t *testing.T, f *fixture) {
		const from, to = "{t}from", "{t}to"
		slot, target := redisbatch.Slot(from), (f.cluster.NodeOf(from)+1)%3
		f.do(redisbatch.Increment(from, 100, 0), redisbatch.Increment(to, 0, 0))
		requireCounters := func(want string) {
			results := f.do(redisbatch.Get(from), redisbatch.Get(to))
			require.Equal(t, want, fmt.Sprintf("%s %s", results[0].Value, results[1].Value))
		}

		require.NoError(t, f.cluster.BeginMigration(slot, target))
		f.do(moversOf(from, to)...)
		requireCounters("98 2")

		require.NoError(t, f.cluster.MigrateKeys(from))
		for _, mover := range moversOf(from, to) {
			results, _ := f.Do(t.Context(), []redisbatch.Op{
				redisbatch.Increment(from, 10, 0), mover, redisbatch.Increment(to, 10, 0), redisbatch.Get(from), mover, redisbatch.Get(to),
			})
			require.Equal(t, "[OK Failed OK OK Failed OK]", fmt.Sprintf("%v", statuses(results)), "ops on one key do not notice")
			assert.True(t, redisbatch.Retryable(results[1].Err), results[1].Err)
			assert.True(t, redisbatch.Retryable(results[4].Err), results[4].Err)
			assert.Equal(t, results[0].Reply.Bytes(), results[3].Value)
			assert.Equal(t, results[2].Reply.Bytes(), results[5].Value)
		}
		requireCounters("118 22")

		require.NoError(t, f.cluster.MigrateKeys(to))
		f.do(moversOf(from, to)...)
		require.NoError(t, f.cluster.MoveSlot(slot, target))
		f.do(moversOf(from, to)...)
		requireCounters("114 26")
	})
}

func TestAnUnknownEvalStopsTheUnsentOpsOnEachOfItsKeysOnly(t *testing.T) {
	rig.Virtual(t, func(t *testing.T, way rig.Way, cluster *clustertest.Cluster) {
		f := newFixture(t, way, cluster, &redisbatch.Options{MaxKeysPerPipeline: 1})
		require.NoError(t, cluster.LoseReplies(cluster.NodeOf("t"), 1))
		results, _ := f.Do(t.Context(), []redisbatch.Op{
			redisbatch.Eval(`redis.call('SET', KEYS[2], 1)`, []string{"{t}a", "{t}b"}),
			redisbatch.Get("{t}a"), redisbatch.Get("{t}a"), redisbatch.Get("{t}a"), // These fill the pipeline.
			redisbatch.Get("{t}a"), moversOf("{t}c", "{t}b")[0], redisbatch.Increment("{t}c", 1, 0),
		})
		assert.Equal(t, "[Unknown Failed Failed Failed Failed Failed OK]", fmt.Sprintf("%v", statuses(results)))
	})
}

func TestOpsOnSeveralKeysCountOnceThroughLiveMigrations(t *testing.T) {
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		servers := rig.SharedReal(t)
		f := newFixture(t, way, servers, &redisbatch.Options{MaxAttempts: 1})
		var (
			callers sync.WaitGroup
			over    atomic.Bool
			calls   atomic.Int64
		)
		for caller := range 2 {
			from, to := fmt.Sprint("{t}from", caller), fmt.Sprint("{t}to", caller)
			f.do(redisbatch.Increment(from, 0, 0), redisbatch.Increment(to, 0, 0))
			callers.Go(func() {
				for moved := 0; !over.Load() && !t.Failed(); calls.Add(1) {
					results, _ := f.Do(t.Context(), append(moversOf(from, to), redisbatch.Get(from), redisbatch.Get(to)))
					for _, result := range results[:2] {
						if result.Status == redisbatch.OK {
							moved++
						} else {
							assert.True(t, result.Status == redisbatch.Failed && redisbatch.Retryable(result.Err), "%v: %v", result.Status, result.Err)
						}
					}
					assert.Equal(t, strconv.Itoa(-moved), string(results[2].Value), results[2].Err)
					assert.Equal(t, strconv.Itoa(moved), string(results[3].Value), results[3].Err)
				}
			})
		}
		defer callers.Wait()
		defer over.Store(true)
		afterSomeCalls := func(err error) {
			require.NoError(t, err)
			enough := calls.Load() + 10
			require.True(t, rig.Eventually(func() bool { return calls.Load() >= enough || t.Failed() }))
		}
		slot := redisbatch.Slot("t")
		for round := range 3 {
			target := (servers.NodeOf("t") + 1) % 3
			if round == 1 && servers.SupportsAtomicMigration() {
				afterSomeCalls(servers.MoveSlotAtomically(slot, target))
				continue
			}
			afterSomeCalls(servers.BeginMigration(slot, target))
			afterSomeCalls(servers.MigrateKeys("{t}from0", "{t}to1"))
			afterSomeCalls(servers.MoveSlot(slot, target))
		}
	})
}
