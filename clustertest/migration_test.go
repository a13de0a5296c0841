package clustertest_test

import (
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

// holdMigration leaves {b}stay1 and {b}stay2 on the source, and {b}gone1 and
// {b}gone2 on node to. It returns connections to the two.
func holdMigration(t *testing.T, c rig.Cluster, to int) (src, dst *wire) {
	t.Helper()
	src, dst = dial(t, c, source), dial(t, c, to)
	src.expect("MSET {b}stay1 s1 {b}stay2 s2 {b}gone1 g1 {b}gone2 g2", "+OK")
	require.NoError(t, c.BeginMigration(slotB, to))
	require.NoError(t, c.MigrateKeys("{b}gone1", "{b}gone2", "{b}none1"))
	return src, dst
}

func TestAMigratingSlotAnswersByWhereTheKeysAre(t *testing.T) {
	rig.Each(t, func(t *testing.T, c rig.Cluster) {
		src, dst := holdMigration(t, c, target)
		ask, moved := redirect(c, "ASK", "b", target), redirect(c, "MOVED", "b", source)
		split := tryAgain
		if strings.Contains(src.do("INFO server"), "redis_version:6.") {
			split = ask
		}
		for _, row := range []struct{ command, atSource, atTarget string }{
			{"MGET {b}stay1 {b}stay2", "[s1 s2]", tryAgain},
			{"MGET {b}gone1 {b}gone2", ask, "[g1 g2]"},
			{"MGET {b}stay1 {b}gone1", split, tryAgain},
			{"MGET {b}stay1 {b}none1", split, tryAgain},
			{"MGET {b}gone1 {b}none1", ask, tryAgain},
			{"MSET {b}none1 v {b}none2 v", ask, tryAgain},
			{"MGET {b}none1 {b}none1", ask, "[nil nil]"},
			{"GET {b}stay1", "s1", "nil"},
			{"GET {b}gone1", ask, "g1"},
			{"GET {b}none1", ask, "nil"},
		} {
			src.expect(row.command, row.atSource)
			dst.expect(row.command, moved)
			dst.expect("ASKING", "+OK")
			dst.expect(row.command, row.atTarget)
		}
		assert.Equal(t, source, c.NodeOf("b"))

		require.NoError(t, c.MoveSlot(slotB, target))
		assert.Equal(t, target, c.NodeOf("b"))
		src.expect("GET {b}stay1", redirect(c, "MOVED", "b", target))
		dst.expect("MGET {b}stay1 {b}gone1 {b}none1", "[s1 g1 nil]")
	})
}

func TestAskingForAKeyStillOnTheSourceMakesASecondCopy(t *testing.T) {
	rig.Each(t, func(t *testing.T, c rig.Cluster) {
		src, dst := holdMigration(t, c, target)
		dst.expect("ASKING", "+OK")
		dst.expect("SET {b}stay1 copy", "+OK")
		src.expect("GET {b}stay1", "s1")
		require.NoError(t, c.MoveSlot(slotB, target))
		dst.expect("GET {b}stay1", "s1")
	})
}

func TestAskingCoversOneCommandOrOneTransaction(t *testing.T) {
	rig.Each(t, func(t *testing.T, c rig.Cluster) {
		_, dst := holdMigration(t, c, target)
		moved := redirect(c, "MOVED", "b", source)
		for _, step := range [][2]string{
			{"ASKING", "+OK"}, {"GET {b}gone1", "g1"}, {"GET {b}gone1", moved},
			{"ASKING", "+OK"}, {"PING", "+PONG"}, {"GET {b}gone1", moved},
			{"ASKING", "+OK"}, {"MULTI", "+OK"}, {"GET {b}gone1", "+QUEUED"}, {"PTTL {b}gone1", "+QUEUED"},
			{"EXEC", "[g1 :-1]"}, {"GET {b}gone1", moved},
			{"ASKING", "+OK"}, {"GET a", redirect(c, "MOVED", "a", 2)},
		} {
			dst.expect(step[0], step[1])
		}
	})
}

func TestASlotMigratesToAPrimaryThatOwnsNone(t *testing.T) {
	t.Parallel()
	rig.Each(t, func(t *testing.T, c rig.Cluster) {
		added, err := c.AddPrimary()
		require.NoError(t, err)
		require.Equal(t, 3, added)
		src, dst := holdMigration(t, c, added)
		src.expect("GET {b}gone1", redirect(c, "ASK", "b", added))
		assert.Equal(t, "g1", rig.Client(t, c.Addrs()[:3]).Get(t.Context(), "{b}gone1").Val())

		require.NoError(t, c.MoveSlot(slotB, added))
		dst.expect("DBSIZE", ":4")
		require.NoError(t, c.MoveSlot(slotB, source))
		require.NoError(t, c.MoveSlot(slotB, added), "it is still a primary after losing its only slot")
	})
}

func TestMoveSlotCarriesEveryTypeWithItsTTL(t *testing.T) {
	rig.Each(t, func(t *testing.T, c rig.Cluster) {
		src, dst := dial(t, c, source), dial(t, c, 2)
		rows := [][3]string{
			{"SET {b}string v EX 1000", "GET {b}string", "v"},
			{"HSET {b}hash f v", "HGET {b}hash f", "v"},
			{"RPUSH {b}list x y", "LRANGE {b}list 0 -1", "[x y]"},
			{"SADD {b}set x", "SMEMBERS {b}set", "[x]"},
			{"ZADD {b}zset 2 x 1 y", "ZRANGE {b}zset 0 -1", "[y x]"},
			{"XADD {b}stream 1-1 f v", "XLEN {b}stream", ":1"},
			{"PFADD {b}hll x y", "PFCOUNT {b}hll", ":2"},
		}
		for _, row := range rows {
			src.do(row[0])
		}
		// An open migration to a third node must not strand the keys that it has taken.
		require.NoError(t, c.BeginMigration(slotB, target))
		require.NoError(t, c.MigrateKeys("{b}hash"))
		require.NoError(t, c.MoveSlot(slotB, 2))
		for _, row := range rows {
			dst.expect(row[1], row[2])
		}
		assert.Regexp(t, `^:(1000|9\d\d)$`, dst.do("TTL {b}string"))
		src.expect("DBSIZE", ":0")
	})
}

func TestNoWriteIsLostWhileASlotMovesBackAndForth(t *testing.T) {
	rig.Each(t, func(t *testing.T, c rig.Cluster) {
		rdb := rig.Client(t, c.Addrs(), func(o *redis.ClusterOptions) { o.MaxRedirects = 100 })
		var done atomic.Bool
		var writers sync.WaitGroup
		for w := range 4 {
			writers.Go(func() {
				for want := int64(1); !done.Load() || want < 10; want++ {
					got, err := rdb.Incr(t.Context(), "{b}"+strconv.Itoa(w)).Result()
					if !assert.NoError(t, err) || !assert.Equal(t, want, got) {
						return
					}
				}
			})
		}
		for move := 1; move <= 30; move++ {
			assert.NoError(t, c.MoveSlot(slotB, move%3))
			assert.Equal(t, move%3, c.NodeOf("b"))
			assert.EqualValues(t, move, rdb.Incr(t.Context(), "{b}moves").Val())
		}
		done.Store(true)
		writers.Wait()
	})
}

func TestBadArgumentsAreErrors(t *testing.T) {
	rig.Each(t, func(t *testing.T, c rig.Cluster) {
		for _, fault := range []func(int) error{c.Stop, c.Restart, c.Freeze, c.Resume} {
			assert.ErrorContains(t, fault(3), "no node 3")
			assert.ErrorContains(t, fault(-1), "no node -1")
		}
		for _, move := range []func(int, int) error{c.MoveSlot, c.BeginMigration} {
			assert.ErrorContains(t, move(16384, 0), "slot 16384")
			assert.ErrorContains(t, move(-1, 0), "slot -1")
			assert.ErrorContains(t, move(0, 3), "no node 3")
		}
		assert.ErrorContains(t, c.Restart(0), "running")
		assert.ErrorContains(t, c.MigrateKeys("b"), "not migrating")
		assert.ErrorContains(t, c.BeginMigration(slotB, source), "already owns")
		require.NoError(t, c.BeginMigration(slotB, target))
		assert.ErrorContains(t, c.BeginMigration(slotB, 2), "already migrating")
		assert.Panics(t, func() { c.CommandCount(3, "get") })
	})
}
