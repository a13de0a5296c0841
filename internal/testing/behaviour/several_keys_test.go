package behaviour

import (
	"fmt"
	"math"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/clustertest"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

func TestACommandOnSeveralKeysKeepsItsPlaceAmongTheirOps(t *testing.T) {
	put := func(key, value string) redisbatch.Op { return redisbatch.Put(key, []byte(value), 0) }
	check := func(t *testing.T, f *fixture, live string) {
		for _, first := range []string{"{t}a", live} {
			f.do(put("{t}staged", "staged"))
			f.do(put(first, "first"), redisbatch.Command("RENAME", "{t}staged", live), put(live, "last"))
			assert.Equal(t, "last", string(f.do(redisbatch.Get(live))[0].Value))

			f.do(put("{t}staged", "staged"))
			results := f.do(redisbatch.Get(first), redisbatch.Command("RENAME", "{t}staged", []byte(live)), redisbatch.Get(live), put(live, "last"))
			assert.Equal(t, "staged", string(results[2].Value))
		}
	}
	eachCluster(t, func(t *testing.T, way rig.Way, cluster rig.Cluster) {
		for _, perPipeline := range []int{1, 1024} {
			check(t, newFixture(t, way, cluster, &redisbatch.Options{MaxKeysPerPipeline: perPipeline}), "{t}live")
		}
		// The server refuses keys of several slots, and their other ops do not notice.
		f := newFixture(t, way, cluster, nil)
		results, _ := f.Do(t.Context(), []redisbatch.Op{put("b", "1"), redisbatch.Command("MSET", "a", 1, "b", 1), put("b", "2")})
		assert.Equal(t, []redisbatch.Status{redisbatch.OK, redisbatch.Failed, redisbatch.OK}, statuses(results))
		assert.Zero(t, total(cluster.ErrorCount, "MOVED"))
	})
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		check(t, newSingleFixture(t, way, startStandalone(t).Addr(), nil), "live")
	})
}

func TestMergingMovesNoOpPastAModulesCommand(t *testing.T) {
	eachWayInBubble(t, func(t *testing.T, way rig.Way) {
		sent := make(chan string, 10)
		f := newSingleFixture(t, way, startScripted(t, func(args []string) string {
			sent <- strings.Join(args, " ")
			return "+OK\r\n"
		}).addr, nil)
		put := func(key string) redisbatch.Op { return redisbatch.Put(key, []byte("v"), 0) }
		f.do(put("a"), put("b"), redisbatch.Command("THING.MOVE", "c", "d"), put("d"), put("e"))
		assert.Equal(t, []string{"mset a v b v", "thing.move c d", "mset d v e v"}, []string{<-sent, <-sent, <-sent})
	})
}

func TestAnAtomicWithAScriptRunsWholeOrNotAtAllInAHalfMovedSlot(t *testing.T) {
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		f := newFixture(t, way, rig.SharedReal(t), &redisbatch.Options{RetryBackoff: time.Millisecond})
		f.do(redisbatch.Put("{t}k", []byte("old"), 0), redisbatch.Command("RPUSH", "{t}x", 1), redisbatch.Command("RPUSH", "{t}y", 2))
		require.NoError(t, f.cluster.BeginMigration(redisbatch.Slot("t"), (f.cluster.NodeOf("t")+1)%3))
		require.NoError(t, f.cluster.MigrateKeys("{t}y"))
		result := f.DoOne(t.Context(), redisbatch.Atomic(redisbatch.PutIfEqual("{t}k", []byte("old"), []byte("new"), 0), redisbatch.Command("RPOPLPUSH", "{t}x", "{t}y")))
		assert.Equal(t, redisbatch.Failed, result.Status)
		assert.True(t, redisbatch.Retryable(result.Err), result.Err)
		results := f.do(redisbatch.Get("{t}k"), redisbatch.Command("LLEN", "{t}x"))
		assert.Equal(t, "old 1", string(results[0].Value)+" "+string(results[1].Value))
	})
}

func TestAWriteAfterAScriptInAnAtomicIsExact(t *testing.T) {
	const large = 1<<53 + 1
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		f := newFixture(t, way, rig.SharedReal(t), nil)
		parts := f.do(redisbatch.Atomic(
			redisbatch.Script("return 1", "{t}s"), redisbatch.Command("BITFIELD", "{t}b", "INCRBY", "i64", 0, large), redisbatch.Increment("{t}n", large, 0),
			redisbatch.GetWithTTL("{t}s"), redisbatch.Command("RPUSH", "{t}list", keysOf("", 10_000)),
		))[0].Parts()
		require.Len(t, parts, 5)
		assert.Equal(t, "[9007199254740993] 9007199254740993 10000", parts[1].Reply.String()+" "+parts[2].Reply.String()+" "+parts[4].Reply.String())
	})
}

func TestASingleServerTakesAnEvalOrAnAtomicOnAnyKeys(t *testing.T) {
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		f := newSingleFixture(t, way, startStandalone(t).Addr(), nil)
		results := f.do(append(moversOf("a", "b"), redisbatch.Increment("b", 10, 0), redisbatch.Get("a"))...)
		assert.Equal(t, "12 -2", string(results[2].Value)+" "+string(results[3].Value))
	})
}

func TestAnOpWaitsWhileNodesDisagreeAboutItsSlot(t *testing.T) {
	rig.Virtual(t, func(t *testing.T, way rig.Way, cluster *clustertest.Cluster) {
		f := newFixture(t, way, cluster, nil)
		f.store("k")
		owner := cluster.NodeOf("k")
		require.NoError(t, cluster.Refuse(owner, math.MaxInt, "MOVED 7629 "+f.addr((owner+1)%3)))
		time.AfterFunc(100*time.Millisecond, func() { assert.NoError(t, cluster.Refuse(owner, 0, "ERR")) })
		f.requireHits("k")
	})
}

func TestDoOneIsDoForOneOp(t *testing.T) {
	each(t, func(t *testing.T, f *fixture) {
		for _, op := range []redisbatch.Op{
			redisbatch.Get("k"), redisbatch.Put("k", []byte("v"), 0), redisbatch.GetWithTTL("k"), redisbatch.Command("LLEN", "k"), {},
			redisbatch.Command("SET", "k", "nan"), redisbatch.PutIfAbsent("k", nil, 0),
		} {
			got := f.DoOne(t.Context(), op)
			want, _ := f.Do(t.Context(), []redisbatch.Op{op})
			assert.Equal(t, fmt.Sprint(want[0]), fmt.Sprint(got), op.Name())
		}
	})
}

func TestFloatReadsEverySpellingOfNaN(t *testing.T) {
	eachWayInBubble(t, func(t *testing.T, way rig.Way) {
		for _, reply := range []string{",-nan\r\n", ",nan\r\n", "$4\r\n-nan\r\n"} {
			f := newSingleFixture(t, way, startScripted(t, always(reply)).addr, nil)
			x, err := f.DoOne(t.Context(), redisbatch.Command("ZSCORE", "k", "m")).Reply.Float()
			require.NoError(t, err)
			assert.True(t, math.IsNaN(x))
		}
	})
}
