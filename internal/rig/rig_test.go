package rig_test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/redisbatch/redisbatch/clustertest"
	"github.com/redisbatch/redisbatch/internal/realcluster"
	"github.com/redisbatch/redisbatch/internal/rig"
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
