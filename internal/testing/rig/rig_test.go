package rig_test

import (
	"errors"
	"testing"
	"testing/synctest"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch/clustertest"
	"github.com/redisbatch/redisbatch/internal/testing/realcluster"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

func TestMain(m *testing.M) { rig.Main(m) }

func TestASharedClusterIsHandedOnEmpty(t *testing.T) {
	rig.RequireServer(t)
	var lent []*realcluster.Cluster
	for range 2 {
		t.Run("borrower", func(t *testing.T) {
			c := rig.SharedReal(t)
			lent = append(lent, c)
			assert.EqualValues(t, 1, c.Admin(0).Incr(t.Context(), "b").Val())
		})
	}
	assert.Same(t, lent[0], lent[1])
}

func TestKeysOnFindsANodesKeysOrSaysThatItCannot(t *testing.T) {
	c := clustertest.Run(t, 3)
	assert.Equal(t, []string{"1", "2", "5"}, rig.KeysOn(c, 1, 3, ""))
	assert.Panics(t, func() { rig.KeysOn(c, 1, 1, "{b}") })
}

func TestTheEnvironmentChoosesSeedAndProtocol(t *testing.T) {
	t.Setenv("REDISBATCH_SEED", "42")
	t.Setenv("REDISBATCH_PROTOCOL", "2")
	assert.EqualValues(t, 42, rig.Seed(t))
	assert.Equal(t, 2, rig.Client(t, clustertest.Run(t, 1).Addrs()).Options().Protocol)
	t.Setenv("REDISBATCH_PROTOCOL", "4")
	assert.Panics(t, func() { rig.Protocol() })
}

func TestTheEnvironmentChoosesTheWay(t *testing.T) {
	t.Setenv("REDISBATCH_WAY", "New")
	assert.Equal(t, []rig.Way{rig.New}, rig.Ways())
	t.Setenv("REDISBATCH_WAY", "Other")
	assert.Panics(t, func() { rig.Ways() })
}

func TestOpenConnectionsAreCounted(t *testing.T) {
	var conns *rig.Connections
	rdb := rig.Client(t, clustertest.Run(t, 1).Addrs(), func(o *redis.ClusterOptions) { conns = rig.WatchConnections(o) })
	require.NoError(t, rdb.Ping(t.Context()).Err())
	assert.Positive(t, conns.Open())
	require.NoError(t, rdb.Close())
	assert.Zero(t, conns.Open())
	assert.Positive(t, conns.Dialled())
}

// The Client is cold, so the call itself starts the goroutines that wait for the frozen
// node. On a warm one a timer may start them, and they then descend from nobody.
func TestTheLibrarysGoroutinesAreCounted(t *testing.T) {
	idle := func() bool { return rig.Goroutines() == 0 }
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		rig.Bubble(t, func(t *testing.T) {
			cluster, own := rig.Fake(t, 1), rig.OwnGoroutines(t)
			client := way.On(t, cluster, nil)
			require.True(t, rig.Eventually(idle))

			require.NoError(t, cluster.Freeze(0))
			done := make(chan error)
			go func() {
				_, err := client.DeleteMany(t.Context(), []string{"a"})
				done <- err
			}()
			synctest.Wait()
			assert.Positive(t, rig.Goroutines())
			assert.Positive(t, own())
			assert.Zero(t, rig.OwnGoroutines(anotherTest{t})())

			require.NoError(t, errors.Join(cluster.Resume(0), <-done))
			require.True(t, rig.Eventually(idle))
		})
	})
}

type anotherTest struct{ testing.TB }

func (anotherTest) Name() string { return "another test" }
