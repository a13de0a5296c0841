package clustertest_test

import (
	"net"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

// This is not parallel. A server that another test starts holds a copy of every socket
// between its fork and its exec, which would keep the stopped node's listener open.
func TestAStoppedNodeRefusesConnectionsUntilRestarted(t *testing.T) {
	checkStopAndRestart(t, rig.Fake(t, 3))
}

func TestAStoppedRealNodeRefusesConnectionsUntilRestarted(t *testing.T) {
	t.Parallel()
	checkStopAndRestart(t, rig.SharedReal(t))
}

func checkStopAndRestart(t *testing.T, c rig.Cluster) {
	before, w := c.Addrs(), dial(t, c, source)
	require.NoError(t, c.Stop(source))
	_, err := w.r.ReadByte()
	require.Error(t, err)
	_, err = net.Dial("tcp", before[source])
	require.ErrorContains(t, err, "refused")
	assert.ErrorContains(t, c.Freeze(source), "stopped")
	dial(t, c, 2).expect("SET a v", "+OK")

	require.NoError(t, c.Restart(source))
	assert.Equal(t, before, c.Addrs())
	dial(t, c, source).expect("SET b v", "+OK")
}

func TestAFrozenNodeRunsWhatItReceivedOnResume(t *testing.T) {
	rig.Each(t, func(t *testing.T, c rig.Cluster) {
		patient, gone := dial(t, c, source), dial(t, c, source)
		require.NoError(t, c.Freeze(source))
		patient.send("INCR b")
		gone.send("SET {b}late v")
		require.NoError(t, gone.conn.Close())
		fresh, err := net.Dial("tcp", c.Addrs()[source])
		require.NoError(t, err)
		require.NoError(t, fresh.Close())
		patient.expectSilence()
		dial(t, c, 2).expect("SET a v", "+OK")

		require.NoError(t, c.Resume(source))
		assert.Equal(t, ":1", patient.reply())
		require.Eventually(t, func() bool { return c.CommandCount(source, "set") == 1 }, 10*time.Second, time.Millisecond)
		patient.expect("GET {b}late", "v")
	})
}

func TestFastForwardExpiresKeys(t *testing.T) {
	rig.Each(t, func(t *testing.T, c rig.Cluster) {
		w := dial(t, c, source)
		w.expect("SET {b}short v PX 20", "+OK")
		w.expect("SET {b}long v EX 1000", "+OK")
		c.FastForward(30 * time.Millisecond)
		w.expect("MGET {b}short {b}long", "[nil v]")
	})
}

func TestCountsTellWhatRanAndWhatWasRefused(t *testing.T) {
	rig.Each(t, func(t *testing.T, c rig.Cluster) {
		w := dial(t, c, source)
		for _, command := range []string{
			"get b", "GET a", "MGET a b", "RPUSH {b}list v", "GET {b}list",
			"MULTI", "SET b v", "EXEC", "MULTI", "SET b v", "DISCARD", "EVAL redis.call('pttl',KEYS[1]) 1 b",
		} {
			w.do(command)
		}
		for name, want := range map[string]int{"get": 2, "GET": 2, "mget": 0, "set": 1, "multi": 2, "exec": 1, "eval": 1, "pttl": 1} {
			assert.Equal(t, want, c.CommandCount(source, name), name)
			assert.Zero(t, c.CommandCount(2, name), name)
		}
		for code, want := range map[string]int{"MOVED": 1, "CROSSSLOT": 1, "WRONGTYPE": 1, "ASK": 0} {
			assert.Equal(t, want, c.ErrorCount(source, code), code)
		}
		c.ResetCounts()
		assert.Zero(t, c.CommandCount(source, "get"))
		assert.Zero(t, c.ErrorCount(source, "MOVED"))
	})
}

func TestAPipelineOfManyMegabytesEachWayDoesNotStall(t *testing.T) {
	rig.Each(t, func(t *testing.T, c rig.Cluster) {
		const pairs = 24
		value := strings.Repeat("v", 1<<20)
		w := dial(t, c, source)
		w.send(slices.Repeat([]string{"SET b " + value, "GET b"}, pairs)...)
		for range pairs {
			require.Equal(t, "+OK", w.reply())
			require.True(t, w.reply() == value)
		}
	})
}
