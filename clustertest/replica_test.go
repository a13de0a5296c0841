package clustertest_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch/clustertest"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

func TestAReplicaServesReadsOfItsPrimaryAfterREADONLY(t *testing.T) {
	c := clustertest.Run(t, 3)
	replica, err := c.AddReplica(source)
	require.NoError(t, err)
	dial(t, c, source).expect("SET b v", "+OK")

	w := dial(t, c, replica)
	w.expect("GET b", redirect(c, "MOVED", "b", source))
	w.expect("READONLY", "+OK")
	w.expect("GET b", "v")
	w.expect("SET b other", redirect(c, "MOVED", "b", source))
	w.expect("GET a", redirect(c, "MOVED", "a", 2))
	assert.Regexp(t, "^-READONLY", w.do("FLUSHALL"))
	assert.Contains(t, w.do("CLUSTER NODES"), "myself,slave "+dial(t, c, source).do("CLUSTER MYID"))
	assert.ErrorContains(t, c.MoveSlot(slotB, replica), "is a replica")

	rdb := rig.Client(t, c.Addrs())
	assert.Equal(t, c.Addrs()[replica], rdb.ClusterSlots(t.Context()).Val()[source].Nodes[1].Addr)
	shards := rdb.ClusterShards(t.Context()).Val()
	require.Len(t, shards, 3)
	assert.Equal(t, "replica", shards[source].Nodes[1].Role)
}
