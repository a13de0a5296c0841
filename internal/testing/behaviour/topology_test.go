package behaviour

import (
	"context"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

func TestAFailoverIsFoundWhileACallWithoutADeadlineHangs(t *testing.T) {
	eachWayInBubble(t, func(t *testing.T, way rig.Way) {
		cluster := rig.Fake(t, 3)
		f := newFixture(t, way, cluster, nil)
		f.store("a")
		frozen := cluster.NodeOf("a")
		require.NoError(t, cluster.Freeze(frozen))
		hung := make(chan error)
		go func() {
			_, err := f.GetMany(t.Context(), []string{"a"})
			hung <- err
		}()

		require.NoError(t, cluster.MoveSlot(redisbatch.Slot("a"), (frozen+1)%3))
		cluster.ResetCounts()
		require.Eventually(t, func() bool { return total(cluster.CommandCount, "cluster") > 0 }, promptly, time.Millisecond)
		time.Sleep(deadline) // for the answer to reach the table
		results, err := f.GetMany(within(t, deadline), []string{"a"})
		require.NoError(t, err)
		requireValues(t, []string{"a"}, results)
		require.NoError(t, cluster.Resume(frozen))
		assert.NoError(t, <-hung)
	})
}

// allSlotsOn is a ClusterSlots option that gives every slot to one node.
func allSlotsOn(addr func() string) func(context.Context) ([]redis.ClusterSlot, error) {
	return func(context.Context) ([]redis.ClusterSlot, error) {
		return []redis.ClusterSlot{{End: redisbatch.NumSlots - 1, Nodes: []redis.ClusterNode{{Addr: addr()}}}}, nil
	}
}
