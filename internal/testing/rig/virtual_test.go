package rig_test

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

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
