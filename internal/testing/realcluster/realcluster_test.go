package realcluster_test

import (
	"errors"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch/internal/testing/keyslot"
	"github.com/redisbatch/redisbatch/internal/testing/realcluster"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

func TestMain(m *testing.M) { rig.Main(m) }

func TestReplicasServeAtOnceAndTakeOverAlsoWithTLS(t *testing.T) {
	t.Parallel()
	c := rig.Real(t, realcluster.Config{Replicas: 1, TLS: true})
	rdb := rig.Client(t, c.Addrs(), func(o *redis.ClusterOptions) { o.TLSConfig, o.ReadOnly = c.TLSConfig(), true })
	replica, err := rdb.SlaveForKey(t.Context(), "b")
	require.NoError(t, err)
	assert.Equal(t, c.Addrs()[c.ReplicaOf(0)], replica.Options().Addr)

	require.NoError(t, rdb.Set(t.Context(), "b", "v", 0).Err())
	require.NoError(t, c.MoveSlot(keyslot.Of("b"), 1))
	promoted := c.Admin(c.ReplicaOf(1))
	require.Eventually(t, func() bool { return promoted.DBSize(t.Context()).Val() == 1 }, 10*time.Second, time.Millisecond)

	require.NoError(t, c.Stop(1))
	require.NoError(t, c.AwaitFailover(c.ReplicaOf(1)))
	assert.Equal(t, c.ReplicaOf(1), c.NodeOf("b"))
	assert.Equal(t, "v", promoted.Get(t.Context(), "b").Val())
	assert.Equal(t, -1, c.CommandCount(1, "get"))
}

func TestSentinelPromotesTheReplica(t *testing.T) {
	t.Parallel()
	rig.RequireServer(t)
	group, err := realcluster.StartSentinel()
	require.NoError(t, err)
	defer group.Close()
	old := group.Primary()
	require.NoError(t, old.Stop())
	require.NoError(t, group.Failover())
	assert.Same(t, old, group.Replica())

	rdb := redis.NewFailoverClient(&redis.FailoverOptions{MasterName: realcluster.MasterName, SentinelAddrs: group.Addrs()})
	defer func() { _ = rdb.Close() }()
	require.NoError(t, rdb.Set(t.Context(), "k", "v", 0).Err())
	assert.Equal(t, "v", group.Primary().Admin().Get(t.Context(), "k").Val())
}

func TestAServerThatCannotStartSaysWhy(t *testing.T) {
	rig.RequireServer(t)
	_, err := realcluster.StartStandalone("--no-such-option", "yes")
	assert.ErrorContains(t, err, "no-such-option")
}

func TestMoveSlotsRebalancesThousandsOfSlotsWithTheirKeys(t *testing.T) {
	t.Parallel()
	const keys = 2000
	c := rig.SharedReal(t)
	pipe := rig.Client(t, c.Addrs()).Pipeline()
	var want [3]int64
	for i := range keys {
		pipe.Set(t.Context(), strconv.Itoa(i), i, 0)
	}
	_, err := pipe.Exec(t.Context())
	require.NoError(t, err)

	require.NoError(t, c.MoveSlots(4000, 7000, 2))
	for i := range keys {
		key := strconv.Itoa(i)
		if slot := keyslot.Of(key); slot >= 4000 && slot <= 7000 {
			require.Equal(t, 2, c.NodeOf(key))
		}
		want[c.NodeOf(key)]++
	}
	for node, n := range want {
		assert.Equal(t, n, c.Admin(node).DBSize(t.Context()).Val())
	}
}

func TestSlotsStayWhereTheyAreMovedWhileNodesFreezeBriefly(t *testing.T) {
	t.Parallel()
	for name, move := range map[string]func(*realcluster.Cluster, int, int) error{
		"key by key": (*realcluster.Cluster).MoveSlot,
		"atomically": (*realcluster.Cluster).MoveSlotAtomically,
	} {
		t.Run(name, func(t *testing.T) {
			c := rig.SharedReal(t)
			if name == "atomically" && !c.SupportsAtomicMigration() {
				assert.ErrorIs(t, move(c, 0, 1), errors.ErrUnsupported)
				return
			}
			var freezer sync.WaitGroup
			defer freezer.Wait()
			freezer.Go(func() {
				for turn := range 30 {
					assert.NoError(t, c.Freeze(turn%3))
					time.Sleep(20 * time.Millisecond)
					assert.NoError(t, c.Resume(turn%3))
				}
			})
			for turn, end := 1, time.Now().Add(600*time.Millisecond); turn <= 4 || time.Now().Before(end); turn++ {
				to := []int{0, 1, 0, 2, 1, 2}[turn%6]
				require.NoError(t, move(c, keyslot.Of("b"), to))
				count, err := c.Admin(to).Incr(t.Context(), "b").Result()
				require.NoError(t, err)
				require.EqualValues(t, turn, count)
			}
		})
	}
}

func TestResetUndoesWhatATestDid(t *testing.T) {
	t.Parallel()
	ctx := t.Context()
	c := rig.SharedReal(t)
	admin := c.Admin(0)
	require.NoError(t, admin.Set(ctx, "b", "v", 0).Err())
	require.NoError(t, c.MoveSlot(keyslot.Of("a"), 0))
	require.NoError(t, c.BeginMigration(keyslot.Of("b"), 1))
	require.NoError(t, admin.Do(ctx, "ACL", "SETUSER", "visitor", "on").Err())
	require.NoError(t, admin.ConfigSet(ctx, "maxmemory", "1").Err())
	require.NoError(t, c.Freeze(1))

	require.NoError(t, c.Reset())
	assert.Zero(t, c.CommandCount(0, "set"))
	assert.Equal(t, 2, c.NodeOf("a"))
	assert.ErrorIs(t, admin.Get(ctx, "b").Err(), redis.Nil)
	assert.NoError(t, admin.Set(ctx, "b", "v", 0).Err())
	assert.Equal(t, []string{"default"}, admin.ACLUsers(ctx).Val())
	assert.NoError(t, c.Admin(1).Ping(ctx).Err())
}
