package behaviour

import (
	"sync"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch/clustertest"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

func TestReadsAreServedWhileWritesAreBlocked(t *testing.T) {
	fewConns := func(o *redis.ClusterOptions) { o.PoolSize, o.MaxActiveConns = 10, 10 }
	t.Run("fake", func(t *testing.T) {
		rig.Virtual(t, func(t *testing.T, way rig.Way, cluster *clustertest.Cluster) {
			f := newFaultyFixture(t, way, cluster, nil, fewConns)
			checkReadsBesideBlockedWrites(t, f, trickle, promptly, func() func() { return f.net.PauseWrites(f.addr(0)) })
		})
	})
	t.Run("real", func(t *testing.T) {
		rig.EachWay(t, func(t *testing.T, way rig.Way) {
			cluster := rig.SharedReal(t)
			checkReadsBesideBlockedWrites(t, newFixture(t, way, cluster, nil, fewConns, rig.Unhurried), trickle/5, 30*time.Second, func() func() {
				admin := cluster.Admin(0)
				require.NoError(t, admin.Do(t.Context(), "client", "pause", time.Hour.Milliseconds(), "write").Err())
				return func() { assert.NoError(t, admin.ClientUnpause(t.Context()).Err()) }
			})
		})
	})
}

// With only writes under way, the node looks as if it had stalled.
func TestALargeReadDoesNotWaitForBlockedWrites(t *testing.T) {
	onOpen(t, func(t *testing.T, f *fixture) {
		f.setDistance(time.Millisecond)
		reads := readsOf(rig.KeysOn(f.cluster, 0, 200, "many:"))
		f.do(reads...)
		open := f.net.PauseWrites(f.addr(0))
		writes := f.offer(5, trickle, time.Minute, writesOf(rig.KeysOn(f.cluster, 0, 1, "written:"), 10))
		assertNoneFails(t, f.offer(1, 0, deadline, reads)())
		open()
		assertNoneFails(t, writes())
	})
}

func checkReadsBesideBlockedWrites(t *testing.T, f *fixture, gap, budget time.Duration, pause func() (unpause func())) {
	const writes = 60 // more than there are connections
	keys, written := f.storeSmall(10), rig.KeysOn(f.cluster, 0, 1, "written:")
	f.cluster.ResetCounts()
	unpause := sync.OnceFunc(pause())
	defer unpause()

	waitForWrites := f.offer(writes, gap, 2*time.Minute, writesOf(written, 10))
	for _, c := range f.offer(writes, gap*5/4, budget, readsOf(keys))() {
		requireValues(t, keys, c.results)
	}
	require.Zero(t, f.cluster.CommandCount(0, "set"), "the writes are still blocked")
	unpause()
	assert.Empty(t, failedCalls(waitForWrites()))
	assert.Equal(t, writes, f.cluster.CommandCount(0, "set"))
}
