package clustertest_test

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

func track(t *testing.T, c rig.Cluster, node int, options string) *wire {
	w := dial(t, c, node)
	w.do("HELLO 3")
	w.expect("CLIENT TRACKING ON BCAST"+options, "+OK")
	return w
}

// reported returns the keys reported since the last call, with "nil" for a flush.
func (w *wire) reported() string {
	w.t.Helper()
	var keys []string
	for range 2 { // A real server reports at the end of its event loop's turn.
		for reply := w.do("PING"); reply != "+PONG"; reply = w.reply() {
			list, ok := strings.CutPrefix(reply, "[invalidate ")
			require.True(w.t, ok, reply)
			keys = append(keys, strings.Fields(strings.Trim(list, "[]"))...)
		}
	}
	slices.Sort(keys)
	return strings.Join(keys, " ")
}

func TestTrackingReportsWritesThatChangeAKey(t *testing.T) {
	rig.Each(t, func(t *testing.T, c rig.Cluster) {
		tracker, elsewhere, w := track(t, c, source, ""), track(t, c, 2, ""), dial(t, c, source)
		for _, step := range [][2]string{
			{"SET b 1", "b"}, {"GET b", ""}, {"SET b 2 NX", ""}, {"SET {b}new 2 GET", "{b}new"}, {"SET {b}none 2 XX", ""},
			{"DECR b", "b"}, {"HSET b f v", ""}, {"PEXPIRE b 100000", "b"}, {"PEXPIRE {b}none 1", ""}, {"GETEX b", ""},
			{"GETEX b EX 100", "b"}, {"DEL {b}none", ""}, {"UNLINK b {b}none", "b"}, {"MSET b 1 {b}2 2", "b {b}2"},
			{"COPY b {b}copy", "{b}copy"}, {"RENAME b {b}2", "b {b}2"}, {"RPUSH {b}l e", "{b}l"}, {"BLPOP {b}none {b}l 1", "{b}l"},
			{"HSET {b}h f v", "{b}h"}, {"HSET {b}h f w", "{b}h"}, {"HDEL {b}h x", ""}, {"HDEL {b}h f", "{b}h"},
			{"EVAL redis.call('set',KEYS[1],'v');redis.call('get',KEYS[2]) 2 b {b}2", "b"},
			{"EVAL redis.call('set',KEYS[1],'v','NX') 1 b", ""},
			{"MULTI", ""}, {"SET b 1", ""}, {"SET b 2", ""}, {"EVAL redis.call('del',KEYS[1]) 1 {b}2", ""}, {"EXEC", "b {b}2"},
			{"MULTI", ""}, {"SET b 1", ""}, {"DISCARD", ""}, {"FLUSHALL", "nil"}, {"FLUSHDB", "nil"},
		} {
			w.do(step[0])
			assert.Equal(t, step[1], tracker.reported(), step[0])
		}
		assert.Empty(t, elsewhere.reported())
	})
}

func TestTrackingKeepsToItsPrefixesUntilTurnedOff(t *testing.T) {
	rig.Each(t, func(t *testing.T, c rig.Cluster) {
		tracker, w := track(t, c, source, " PREFIX {b}x PREFIX {b}y"), dial(t, c, source)
		w.expect("MSET {b}x1 v {b}y1 v {b}z1 v", "+OK")
		assert.Equal(t, "{b}x1 {b}y1", tracker.reported())
		assert.Contains(t, tracker.do("CLIENT TRACKING ON BCAST PREFIX {b}xx"), "overlaps")
		assert.Contains(t, w.do("CLIENT TRACKING ON PREFIX p"), "-ERR")
		tracker.expect("CLIENT TRACKING OFF", "+OK")
		w.expect("SET {b}x1 v", "+OK")
		assert.Empty(t, tracker.reported())
	})
}

func TestTrackingReportsExpiryAndMigration(t *testing.T) {
	rig.Each(t, func(t *testing.T, c rig.Cluster) {
		w := dial(t, c, source)
		w.expect("MSET {b}first v {b}second v", "+OK")
		from, to := track(t, c, source, ""), track(t, c, target, "")
		w.expect("SET {b}brief v PX 20", "+OK")
		assert.Equal(t, "[invalidate [{b}brief]]", from.reply())
		c.FastForward(30 * time.Millisecond)
		assert.Equal(t, "[invalidate [{b}brief]]", from.reply())

		require.NoError(t, c.BeginMigration(slotB, target))
		require.NoError(t, c.MigrateKeys("{b}first"))
		assert.Equal(t, []string{"{b}first", "{b}first"}, []string{from.reported(), to.reported()})
		require.NoError(t, c.MoveSlot(slotB, target))
		assert.Equal(t, []string{"{b}second", "{b}second"}, []string{from.reported(), to.reported()})
	})
}
