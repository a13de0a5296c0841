package behaviour

import (
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/clustertest"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

// strangers are the servers around a cluster that a Client must never use.
type strangers struct {
	other     *clustertest.Cluster
	forgotten []*poser
	board     *switchboard
}

// chaosAmongStrangers is virtualChaos with two more seeds: one that is retired and
// belongs to another cluster, and a forgotten node that still claims slots. Both are
// nearer than the cluster.
func chaosAmongStrangers(s *strangers) func(*testing.T, rig.Way, uint64, func(*chaos)) {
	return func(t *testing.T, way rig.Way, seed uint64, play func(*chaos)) {
		if way == rig.New {
			t.Skip("go-redis makes New's connections, and does not let them be checked")
		}
		rig.Bubble(t, func(t *testing.T) {
			cluster := rig.Fake(t, 3)
			ours := listingsOf(t, cluster)
			*s = strangers{rig.Fake(t, 3), []*poser{startPoser(t, "forgotten"), startPoser(t, "forgotten too")}, newSwitchboard()}
			for _, p := range s.forgotten { // they agree with each other
				p.tells(primariesOnly(s.forgotten[0].listing, s.forgotten[1].listing, ours[2])...)
			}
			for node := range 3 {
				require.NoError(t, cluster.Delay(node, 30*time.Millisecond))
			}
			seeds := append(cluster.Addrs(), s.other.Addrs()[0], s.forgotten[0].addr)
			f := s.board.client(t, way, seeds, &redisbatch.Options{RetryBackoff: 2 * time.Millisecond})
			f.cluster = cluster
			c := &chaos{fixture: f, history: newHistory(), seed: seed}
			play(c)
			assert.Zero(t, dataCommands(s.other), "commands reached the other cluster")
			assert.Zero(t, s.forgotten[0].takeServed()+s.forgotten[1].takeServed(), "commands reached a forgotten node")
		})
	}
}

// handOver stops a node and gives its address to a stranger for good. The node comes
// back elsewhere, as a pod does.
func (s *strangers) handOver(c *chaos, random *rand.Rand) {
	pause(random, 500*time.Millisecond)
	cluster, node := c.cluster.(*clustertest.Cluster), random.IntN(3)
	heirs := slices.Concat(s.other.Addrs(), []string{s.forgotten[0].addr, s.forgotten[1].addr})
	heir := heirs[random.IntN(len(heirs))]
	c.history.note("node %d dies, and %s leads to %s", node, c.addr(node), heir)
	s.board.point(c.addr(node), heir)
	assert.NoError(c.t, cluster.Stop(node))
	pause(random, 300*time.Millisecond)
	assert.NoError(c.t, cluster.RestartAt(node, ""))
	time.Sleep(600 * time.Millisecond) // a Client that loses every address that it knows is lost itself
}

// stallAll leaves only the strangers answering.
func stallAll(c *chaos, random *rand.Rand) {
	pause(random, time.Second)
	c.history.note("every node stalls")
	for node := range 3 {
		_ = c.cluster.Freeze(node) // it may be stopped
	}
	pause(random, 300*time.Millisecond)
	for node := range 3 {
		_ = c.cluster.Resume(node)
	}
}

func TestChaosNeverTouchesAnotherClusterOrAForgottenNode(t *testing.T) {
	var s strangers
	checkChaos(t, chaosAmongStrangers(&s), func(c *chaos) {
		first := keysOf("first", 30)
		c.store(first...) // the seeds are still in the majority
		c.cutConnections()
		c.run(200*time.Millisecond, nil, c.moveSlot,
			func(random *rand.Rand) { s.handOver(c, random) }, func(random *rand.Rand) { stallAll(c, random) })
		assert.Positive(c.t, c.count(redisbatch.Failed), "the faults must bite")
		for _, addr := range c.cluster.Addrs() {
			c.net.Heal(addr)
		}
		c.requireHitsWithin(2*time.Second, first)
		c.store(keysOf("last", 30)...)
	})
}
