package redisbatch

import (
	"context"
	"runtime"
	"sync/atomic"
	"testing"
	"time"
	"weak"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch/clustertest"
	"github.com/redisbatch/redisbatch/internal/rig"
)

func TestAFailoverIsFoundWhileACallWithoutADeadlineHangs(t *testing.T) {
	cluster := clustertest.Run(t, 3)
	f := newFixture(t, cluster, nil)
	f.store("a")
	frozen := cluster.NodeOf("a")
	require.NoError(t, cluster.Freeze(frozen))
	hung := make(chan error)
	go func() {
		_, err := f.GetMany(t.Context(), []string{"a"})
		hung <- err
	}()

	require.NoError(t, cluster.MoveSlot(Slot("a"), (frozen+1)%3))
	require.Eventually(t, func() bool { return f.topology.owner(uint16(Slot("a"))).addr != f.addr(frozen) }, promptly, time.Millisecond)
	f.requireHits("a")
	require.NoError(t, cluster.Resume(frozen))
	assert.NoError(t, <-hung)
}

func TestACustomLayoutIsFollowedAsSoonAsGoRedisHasIt(t *testing.T) {
	servers := []*clustertest.Cluster{clustertest.Run(t, 1), clustertest.Run(t, 1)} // neither ever redirects
	var current atomic.Int32
	f := newFixture(t, servers[0], nil, func(o *redis.ClusterOptions) {
		o.ClusterSlots = func(context.Context) ([]redis.ClusterSlot, error) {
			return []redis.ClusterSlot{{End: NumSlots - 1, Nodes: []redis.ClusterNode{{Addr: servers[current.Load()].Addrs()[0]}}}}, nil
		}
	})
	f.store("a")

	current.Store(1)
	require.NoError(t, f.rdb.ForEachMaster(t.Context(), func(context.Context, *redis.Client) error { return nil })) // it reloads
	requireAll(t, NotFound, f.do(Get("a")))
}

func TestTheGoRedisClientDoesNotKeepAClientAlive(t *testing.T) {
	rdb := rig.Client(t, clustertest.Run(t, 3).Addrs())
	client, err := New(rdb, nil)
	require.NoError(t, err)
	_, err = client.GetMany(t.Context(), keysOf("key:", 10))
	require.NoError(t, err)
	dropped := weak.Make(client.topology)
	require.Eventually(t, func() bool {
		runtime.GC()
		return dropped.Value() == nil
	}, 5*time.Second, 50*time.Millisecond)
}
