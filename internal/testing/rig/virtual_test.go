package rig_test

import (
	"context"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/clustertest"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

func TestVirtualTimeIsExact(t *testing.T) {
	rig.Virtual(t, func(t *testing.T, way rig.Way, c *clustertest.Cluster) {
		client, node := way.On(t, c, nil), c.NodeOf("key")
		items := []redisbatch.Item{{Key: "key", Value: []byte("value")}}
		_, err := client.PutMany(t.Context(), items)
		require.NoError(t, err)

		synctest.Wait()
		require.NoError(t, c.Stop(node))
		require.NoError(t, c.Restart(node))
		_, err = client.PutMany(t.Context(), items)
		require.NoError(t, err, "as on a socket, the client sees that its idle connection is dead")

		require.NoError(t, c.Freeze(node))
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		start := time.Now()
		_, err = client.GetMany(ctx, []string{"key"})
		require.ErrorIs(t, err, context.DeadlineExceeded)
		require.Equal(t, time.Second, time.Since(start))
	})
}

func TestGoRedisCanWaitForAConnectionInOneBubbleAfterAnother(t *testing.T) {
	for range 3 {
		rig.Bubble(t, func(t *testing.T) {
			c := new(clustertest.Network).Run(t, 1)
			require.NoError(t, c.Delay(0, time.Millisecond))
			rdb := redis.NewClient(&redis.Options{Addr: c.Addrs()[0], Dialer: c.Dial, PoolSize: 1})
			defer rdb.Close()
			var callers sync.WaitGroup
			for range 8 {
				callers.Go(func() { assert.NoError(t, rdb.Ping(t.Context()).Err()) })
			}
			callers.Wait()
			require.NotZero(t, rdb.PoolStats().WaitCount)
		})
	}
}

func TestAStillClockDoesNotMoveWhileAServerTakesItsTime(t *testing.T) {
	rig.EachStill(t, func(t *testing.T, c rig.Cluster) {
		rdb, start := rig.Client(t, c.Addrs()), time.Now()
		require.ErrorIs(t, rdb.Do(t.Context(), "blpop", "key", 0.02).Err(), redis.Nil)
		require.NoError(t, c.MoveSlot(redisbatch.Slot("key"), (c.NodeOf("key")+1)%3))
		assert.Zero(t, time.Since(start))
	})
}
