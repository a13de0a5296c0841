package behaviour

import (
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

// A sentinelChaos is a deployment that fails over again and again, each time to a new server.
// The third of its Sentinels is often cut off, and a fourth seed belongs to a stranger.
type sentinelChaos struct {
	*sentinelScene
	random   *rand.Rand
	servers  []*roleServer // by epoch, from 1
	stranger *roleServer
	seeds    []string
}

func startSentinelChaos(t *testing.T, seed uint64) *sentinelChaos {
	c := &sentinelChaos{sentinelScene: startSentinelScene(t, 3), random: rand.New(rand.NewPCG(seed, 0)), stranger: startRoleServer(t, "stranger", false)}
	c.servers = []*roleServer{nil, c.old, c.next}
	c.seeds = append(c.addrs(), startScriptedSentinel(t, sentinelView{primary: c.stranger.addr, epoch: 1000}).addr)
	for _, addr := range c.addrs() { // The stranger is the nearest.
		c.SetLatency(addr, time.Duration(1+c.random.IntN(20))*time.Millisecond)
	}
	return c
}

// view returns the truth in an epoch: its primary, with the next as its replica.
func (c *sentinelChaos) view(epoch int) sentinelView {
	for len(c.servers) <= epoch+1 {
		c.servers = append(c.servers, startRoleServer(c.t, "later", true))
	}
	view := viewOf(c.servers[epoch], c.servers[epoch+1], epoch)
	if epoch > 1 {
		view.replicas = append(view.replicas, c.servers[epoch-1].addr)
	}
	return view
}

// failOver moves on from epoch. In a split brain, the old primary and the third Sentinel never hear of it.
func (c *sentinelChaos) failOver(epoch int, splitBrain bool) {
	leader := c.random.IntN(2)
	choosing := c.view(epoch)
	choosing.chosen = c.servers[epoch+1].addr
	c.sentinels[leader].believes(choosing)
	pause(c.random, 3*time.Second)
	c.servers[epoch+1].setReplica(false)
	pause(c.random, time.Second)
	c.sentinels[leader].believes(c.view(epoch + 1))
	if c.random.IntN(2) == 0 { // before the others have heard
		c.ForgetAndReset(c.seeds[leader])
	}
	pause(c.random, 2*time.Second)
	c.sentinels[1-leader].believes(c.view(epoch + 1))
	if !splitBrain {
		c.sentinels[2].believes(c.view(epoch + 1))
		c.servers[epoch].setReplica(true)
	}
}

// hideSentinels leaves only the stranger and the third Sentinel answering, or the stranger alone.
func (c *sentinelChaos) hideSentinels() {
	hidden := c.seeds[:2+c.random.IntN(2)]
	for _, addr := range hidden {
		if c.random.IntN(2) == 0 {
			c.ForgetAndReset(addr)
		}
		c.DropPackets(addr)
	}
	pause(c.random, 20*time.Second)
	for _, addr := range hidden {
		c.Heal(addr)
	}
}

func TestChaosOfSentinelsNeverTouchesAStrangerOrReturnsToADeposedPrimary(t *testing.T) {
	first := rig.Seed(t)
	for seed := first; seed < first+uint64(sized(6, 2)) && !t.Failed(); seed++ {
		rig.Bubble(t, func(t *testing.T) {
			c := startSentinelChaos(t, seed)
			const failovers = 6
			c.view(failovers + 1)
			epochOf := map[string]int{}
			for epoch := 1; epoch < len(c.servers); epoch++ {
				c.servers[epoch].name = c.servers[epoch].addr
				epochOf[c.servers[epoch].addr] = epoch
			}
			var (
				callers sync.WaitGroup
				over    atomic.Bool
				reached [2]atomic.Int64 // by each Client, the newest epoch whose primary has answered it
			)
			defer callers.Wait()
			defer over.Store(true)
			for i := range reached {
				var log exchangeLog
				f := c.openWith(&redisbatch.Options{Hooks: log.hooks()}, c.seeds...)
				whoAnswers(f) // while our Sentinels are in the majority
				callers.Go(func() {
					for ; !over.Load() && !t.Failed(); time.Sleep(time.Duration(50+200*i) * time.Millisecond) {
						tryPut(f)
						_, _ = f.GetMany(within(t, deadline), []string{"key"})
						for _, exchange := range log.take() {
							epoch := int64(epochOf[exchange.Addr])
							assert.GreaterOrEqual(t, epoch, reached[i].Swap(epoch), "seed %d: a Client went back", seed)
						}
					}
				})
			}
			for epoch := 1; epoch <= failovers; epoch++ {
				c.failOver(epoch, c.random.IntN(3) > 0)
				if c.random.IntN(2) == 0 {
					c.hideSentinels()
				}
				time.Sleep(8 * time.Second) // A dial that was lost has timed out.
				for i := range reached {
					require.EqualValues(t, epoch+1, reached[i].Load(), "seed %d: a Client did not follow", seed)
				}
				_, writes := c.servers[epoch+1].takeCounts()
				require.Positive(t, writes)
			}
			reads, writes := c.stranger.takeCounts()
			assert.Zero(t, reads+writes, "seed %d", seed)
		})
	}
}
