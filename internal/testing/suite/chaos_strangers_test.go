package suite

import (
	"errors"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/clustertest"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

// strangersChaos is virtualChaos with two retired seeds that answer sooner than the
// cluster: a node of another cluster, and a forgotten node that still claims a third
// of the slots. No op may reach either.
func strangersChaos(t *testing.T, way rig.Way, seed uint64, play func(c *chaos)) {
	if way == rig.New {
		t.Skip("go-redis dials New's connections, and does not check whom they reach")
	}
	rig.Bubble(t, func(t *testing.T) {
		ours, other, forgotten := farCluster(t), rig.Fake(t, 3), startPoser(t, "forgotten")
		listings := listingsOf(t, ours)
		forgotten.tells(primariesOnly(forgotten.listing, listings[1], listings[2])...)
		spare, err := other.AddPrimary()
		require.NoError(t, err)
		c := newChaos(t, way, ours, seed, other.Addrs()[spare], forgotten.addr)
		c.other = other
		play(c)
		assert.Zero(t, forgotten.takeServed(), "ops reached the forgotten node")
		for node := range other.Addrs() {
			assert.Zero(t, other.ErrorCount(node, "MOVED"), "an op reached a stranger")
			for name := range strings.FieldsSeq("get mget getex getrange exists set mset del unlink pexpire incrby eval evalsha eval_ro evalsha_ro multi") {
				assert.Zero(t, other.CommandCount(node, name), "%s reached a stranger", name)
			}
		}
	})
}

// lendAddress gives a node's address to the node of the other cluster that owns the
// same slots. Ours is down for a while, serves at a new address, and then moves back.
func (c *chaos) lendAddress(random *rand.Rand) {
	pause(random, 300*time.Millisecond)
	ours, node := c.cluster.(*clustertest.Cluster), random.IntN(3)
	addr := c.addr(node)
	c.history.note("the address of node %d goes to the other cluster", node)
	assert.NoError(c.t, errors.Join(ours.Stop(node), c.other.Stop(node), c.other.RestartAt(node, addr)))
	pause(random, 100*time.Millisecond)
	assert.NoError(c.t, ours.RestartAt(node, ""))
	pause(random, 500*time.Millisecond)
	c.history.note("node %d has its address back", node)
	assert.NoError(c.t, errors.Join(c.other.Stop(node), c.other.RestartAt(node, ""), ours.Stop(node), ours.RestartAt(node, addr)))
}

func TestChaosKeepsEveryOpFromStrangers(t *testing.T) {
	checkChaos(t, strangersChaos, func(c *chaos) {
		c.store("warm")
		c.cutConnections()
		c.run(50*time.Millisecond, c.hasAnswersToSpare(), c.moveSlot, c.dropPackets, func(random *rand.Rand) {
			c.lendAddress(random)
			c.freezeNode(random)
		})
		assert.Greater(c.t, c.count(redisbatch.OK), c.issued.Load()/5, "the faults must leave enough answers to check")
	})
}
