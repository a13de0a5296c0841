package clustertest_test

import (
	"crypto/sha1"
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch/clustertest"
	"github.com/redisbatch/redisbatch/internal/testing/keyslot"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

func TestKeySlotsAreThoseOfRedis(t *testing.T) {
	slots := map[string]int{
		"": 0, "123456789": 12739, "foo{}{bar}": 8363, "{}abc": 5980, "{abc": 444, "}{abc": 15680,
		"}a{b}": 3300, "foo{{bar}}zap": 4015, "foo{bar}{zap}": 5061, "\U0001F480": 9284,
		"\x81{A\x81}": 16212, "a\x00b": 8383,
	}
	rig.Each(t, func(t *testing.T, c rig.Cluster) {
		w := dial(t, c, 0)
		for key, slot := range slots {
			w.expect("CLUSTER KEYSLOT "+key, fmt.Sprint(":", slot))
			assert.Equal(t, slot, keyslot.Of(key))
		}
	})
}

func TestEveryNodeAdvertisesTheOwners(t *testing.T) {
	rig.Each(t, func(t *testing.T, c rig.Cluster) {
		require.NoError(t, c.MoveSlot(slotB, 2))
		a := c.Addrs()
		want := []string{"0-3299 " + a[0], "3300-3300 " + a[2], "3301-5460 " + a[0], "5461-10922 " + a[1], "10923-16383 " + a[2]}
		for node := range a {
			rdb := rig.Client(t, a[node:node+1])
			ranges, err := rdb.ClusterSlots(t.Context()).Result()
			require.NoError(t, err)
			var got []string
			for _, r := range ranges {
				got = append(got, fmt.Sprintf("%d-%d %s", r.Start, r.End, r.Nodes[0].Addr))
			}
			assert.ElementsMatch(t, want, got)
			owner, err := rdb.MasterForKey(t.Context(), "b")
			require.NoError(t, err)
			assert.Equal(t, a[2], owner.Options().Addr)
			assert.Contains(t, dial(t, c, node).do("CLUSTER NODES"), " 0-3299 3301-5460\n")
		}
	})
}

func TestCommandsAreRoutedByTheirKeys(t *testing.T) {
	// J and K stand for keys.
	commands := []string{
		"GET K", "SET K v PX 100", "PSETEX K 100 v", "GETEX K", "PEXPIRE K 100", "PTTL K", "INCR K", "TYPE K",
		"HSET K f v", "LPUSH K v", "SADD K v", "ZADD K 1 v", "XADD K * f v", "PFADD K v", "XINFO STREAM K",
		"MEMORY USAGE K", "MGET J K", "MSET J v K v", "MSETNX J v K v", "DEL J K", "UNLINK J K", "EXISTS J K",
		"TOUCH J K", "RENAME J K", "COPY J K", "LMOVE J K LEFT LEFT", "SMOVE J K v", "SINTER J K",
		"SUNIONSTORE J K", "ZUNION 2 J K WITHSCORES", "ZINTERSTORE J 1 K WEIGHTS 2", "BITOP AND J K", "PFMERGE J K",
		"BLPOP J K 0.001", "XREAD COUNT 1 STREAMS J K 0 0", "EVAL return(1) 2 J K v", "EVALSHA 0 2 J K v", "WATCH J K",
	}
	rig.Each(t, func(t *testing.T, c rig.Cluster) {
		owner, other := dial(t, c, source), dial(t, c, target)
		for _, command := range commands {
			with := func(j, k string) string { return strings.NewReplacer(" J", " "+j, " K", " "+k).Replace(command) }
			other.expect(with("{b}1", "{b}2"), redirect(c, "MOVED", "b", source))
			assert.NotRegexp(t, "^-(MOVED|CROSSSLOT)", owner.do(with("{b}1", "{b}2")), command)
			if strings.Contains(command, " J") {
				keys := rig.KeysOn(c, source, 2, "k")
				owner.expect(with(keys[0], keys[1]), crossSlot)
			}
		}
		other.expect("PING", "+PONG")
		other.expect("READONLY", "+OK")
		other.expect("EVAL return(1) 0 b", ":1")
	})
}

func TestNodesShareNeitherKeysNorScripts(t *testing.T) {
	rig.Each(t, func(t *testing.T, c rig.Cluster) {
		owner, other := dial(t, c, source), dial(t, c, target)
		owner.expect("SET b v", "+OK")
		other.expect("DBSIZE", ":0")
		other.expect("FLUSHALL", "+OK")
		owner.expect("GET b", "v")
		assert.Regexp(t, "^-ERR (SELECT is not allowed|DB index is out of range)", owner.do("SELECT 1")) // Redis, Valkey
		assert.Contains(t, other.do("EVAL return(redis.call('get','b')) 0"), "non local key")

		evalSHA := fmt.Sprintf("EVALSHA %x 1 b", sha1.Sum([]byte("return(7)")))
		owner.expect("EVAL return(7) 1 b", ":7")
		owner.expect(evalSHA, ":7")
		require.NoError(t, c.MoveSlot(slotB, target))
		owner.expect(evalSHA, redirect(c, "MOVED", "b", target))
		assert.Regexp(t, "^-NOSCRIPT", other.do(evalSHA))
	})
}

func TestATransactionIsRoutedAsAWhole(t *testing.T) {
	rig.Each(t, func(t *testing.T, c rig.Cluster) {
		w := dial(t, c, source)
		begin := func() {
			w.expect("MULTI", "+OK")
			w.expect("SET b v", "+QUEUED")
		}
		begin()
		w.expect("SET a v", redirect(c, "MOVED", "a", 2))
		w.expect("EXEC", execAbort)

		begin()
		require.NoError(t, c.MoveSlot(slotB, target))
		w.expect("EXEC", redirect(c, "MOVED", "b", target))
		require.NoError(t, c.MoveSlot(slotB, source))

		begin()
		// Valkey refuses the second slot when it is queued, and Redis at EXEC.
		replies := []string{w.do("SET " + rig.KeysOn(c, source, 1, "k")[0] + " v"), w.do("EXEC")}
		assert.Contains(t, replies, crossSlot)
		w.expect("DBSIZE", ":0")

		begin()
		w.expect("GET b", "+QUEUED")
		w.expect("EXEC", "[+OK v]")
	})
}

func TestABlockedCommandWakesForDataATimeoutOrAMove(t *testing.T) {
	rig.Each(t, func(t *testing.T, c rig.Cluster) {
		blocked, writer := dial(t, c, source), dial(t, c, source)
		blocked.expect("BLPOP b 0.01", "nil")
		// Silence alone may only mean that the node has yet to read the command.
		block := func(command string) {
			c.ResetCounts()
			blocked.send(command)
			require.True(t, rig.Eventually(func() bool {
				if _, fake := c.(*clustertest.Cluster); fake {
					return c.CommandCount(source, strings.Fields(command)[0]) == 1
				}
				return strings.Contains(writer.do("INFO clients"), "\nblocked_clients:1\r")
			}))
			blocked.expectSilence()
		}

		block("BLPOP b 0")
		writer.expect("RPUSH b v", ":1")
		assert.Equal(t, "[b v]", blocked.reply())

		writer.expect("XADD {b}s 1-1 f old", "1-1")
		block("XREAD BLOCK 0 STREAMS {b}s $")
		writer.expect("XADD {b}s 2-1 f new", "2-1")
		assert.Contains(t, blocked.reply(), "{b}s [[2-1 [f new]]]")

		block("BLPOP b 0")
		require.NoError(t, c.MoveSlot(slotB, target))
		assert.Equal(t, redirect(c, "MOVED", "b", target), blocked.reply())
	})
}

func TestAMessageReachesSubscribersOnOtherNodes(t *testing.T) {
	rig.Each(t, func(t *testing.T, c rig.Cluster) {
		subscriber := dial(t, c, 0)
		subscriber.expect("SUBSCRIBE news", "[subscribe news :1]")
		dial(t, c, 1).do("PUBLISH news hello")
		assert.Equal(t, "[message news hello]", subscriber.reply())
	})
}
