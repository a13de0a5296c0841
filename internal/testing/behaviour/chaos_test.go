package behaviour

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/clustertest"
	"github.com/redisbatch/redisbatch/internal/testing/realcluster"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

var chaosOps = flag.Int64("chaos.ops", 0, "repeat each chaos test, each way, until it has run so many operations")

// liveTags is how many of the slots in use migrate.
const liveTags = 6

// chaosTag returns the nth tag in use after so many moves. Each is moved twice and then
// retires, so no node imports a slot again while a command that obeys an ASK of the earlier
// import may be on its way. That would make a second copy of its key, with any client.
func chaosTag(moves int64, n int) string { return fmt.Sprint("{", int(moves/2)+n, "}") }

// unscriptedSteps need no script on any server.
var unscriptedSteps = strings.Fields("Get Get Get Put Put PutIfAbsent PutIfPresent Delete Expire Exists GetAndExpire Command Atomic")

// chaos is one round of concurrent random batches on a new cluster.
type chaos struct {
	*fixture
	history *history
	seed    uint64

	// careless makes callers send Unknown writes again and report only the second
	// answer, as a client without the at-most-once rule would.
	careless bool

	issued, shed, moves atomic.Int64
	tally               [redisbatch.Failed + 1]atomic.Int64 // by Status
}

func newChaos(t *testing.T, way rig.Way, cluster rig.Cluster, seed uint64) *chaos {
	f := newFaultyFixture(t, way, cluster, &redisbatch.Options{RetryBackoff: 2 * time.Millisecond}, func(o *redis.ClusterOptions) {
		o.MaxRetries = 3 // to show that go-redis's own retries cannot repeat a write
	})
	return &chaos{fixture: f, history: newHistory(), seed: seed}
}

// farCluster starts a cluster whose nodes are 2 ms away, so that calls take time.
func farCluster(t *testing.T) *clustertest.Cluster {
	cluster := rig.Fake(t, 3)
	for node := range 3 {
		require.NoError(t, cluster.Delay(node, 2*time.Millisecond))
	}
	return cluster
}

// virtualChaos plays a round in virtual time.
func virtualChaos(t *testing.T, way rig.Way, seed uint64, play func(c *chaos)) {
	rig.Bubble(t, func(t *testing.T) { play(newChaos(t, way, farCluster(t), seed)) })
}

// realChaos plays a round on real servers.
func realChaos(t *testing.T, way rig.Way, seed uint64, play func(c *chaos)) {
	t.Run("real", func(t *testing.T) { play(newChaos(t, way, rig.SharedReal(t), seed)) })
}

// checkChaos plays rounds each way until -chaos.ops is reached, and checks the
// history of each. Rounds keep the memory of a long run small.
func checkChaos(t *testing.T, round func(*testing.T, rig.Way, uint64, func(*chaos)), play func(c *chaos)) {
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		var ops, ok, failed, unknown, shed, faults int64
		for seed := rig.Seed(t); !t.Failed() && ops <= *chaosOps; seed++ {
			var c *chaos
			func() {
				defer func() { c.judge(t) }() // a bubble that has failed ends this goroutine
				round(t, way, seed, func(started *chaos) { c = started; play(c) })
			}()
			if c == nil {
				t.Skip("the round did not start")
			}
			ops, shed, faults = ops+c.issued.Load(), shed+c.shed.Load(), faults+int64(len(c.history.faults))
			ok, failed, unknown = ok+c.count(redisbatch.OK), failed+c.count(redisbatch.Failed), unknown+c.count(redisbatch.Unknown)
		}
		t.Logf("%d ops under %d faults: %d OK, %d Failed (%d of them shed), %d Unknown", ops, faults, ok, failed, shed, unknown)
	})
}

// judge checks the history of a round that is over, and saves it if t has failed.
// c is nil if the round never started.
func (c *chaos) judge(t *testing.T) {
	if c == nil {
		return
	}
	wrong, tooHard := c.history.check()
	keys := slices.Concat(wrong, tooHard)
	if len(keys) > 0 {
		t.Errorf("these keys have a wrong history: %q; too hard to check: %q", wrong, tooHard)
		t.Log(c.history.describe(keys[0])) // the file may not outlive a CI job
	} else if t.Failed() {
		keys = slices.Sorted(maps.Keys(c.history.calls))
	} else {
		return
	}
	path, err := c.history.save(os.TempDir(), keys)
	assert.NoError(t, err)
	t.Logf("the history of the round with seed %d is saved in %s", c.seed, path)
}

func (c *chaos) count(status redisbatch.Status) int64 { return c.tally[status].Load() }

// run makes calls with timeout while the faults strike again and again. It ends
// when enough ops are issued, each fault has struck a few times, and done agrees.
func (c *chaos) run(timeout time.Duration, done func() bool, faults ...func(random *rand.Rand)) {
	var (
		callers, troublemakers sync.WaitGroup
		unfinished             atomic.Int32
		over                   atomic.Bool
	)
	for n, fault := range faults {
		unfinished.Add(1)
		troublemakers.Go(func() {
			random := rand.New(rand.NewPCG(c.seed, uint64(100+n)))
			for strikes := 1; !over.Load(); strikes++ {
				if fault(random); strikes == sized(6, 2) {
					unfinished.Add(-1)
				}
			}
		})
	}
	for caller := range 6 {
		callers.Go(func() {
			random := rand.New(rand.NewPCG(c.seed, uint64(caller)))
			seen := map[string][]byte{}
			for !c.t.Failed() && (c.issued.Load() < int64(sized(20_000, 8000)) || unfinished.Load() > 0 || done != nil && !done()) {
				c.call(caller, random, timeout, seen)
				pause(random, 2*time.Millisecond) // a call that fails at once takes no virtual time
			}
		})
	}
	callers.Wait()
	over.Store(true)
	troublemakers.Wait()
}

// hasAnswersToSpare returns a done for run, with which an unlucky round goes on a while.
func (c *chaos) hasAnswersToSpare() func() bool {
	patience := within(c.t, patiently)
	return func() bool { return c.count(redisbatch.OK) > c.issued.Load()/4 || patience.Err() != nil }
}

func pause(random *rand.Rand, longest time.Duration) {
	time.Sleep(time.Duration(random.Int64N(int64(longest))))
}

// drawBatch returns up to 40 steps. Every other batch has few keys and repeats them.
// seen holds values to compare with, so that conditions sometimes hold. Keys retire
// after a while, which keeps each history short.
func (c *chaos) drawBatch(random *rand.Rand, seen map[string][]byte) []step {
	steps := make([]step, 1+random.IntN(40))
	last := c.issued.Add(int64(len(steps)))
	keys := make([]string, cmp.Or(random.IntN(2)*(1+len(steps)/6), 2*len(steps)))
	names := allSteps
	if _, fake := c.cluster.(*clustertest.Cluster); fake && random.IntN(10) > 0 {
		names = unscriptedSteps // miniredis takes as long over a script as over fifty commands
	}
	for i := range steps {
		key := &keys[random.IntN(len(keys))]
		if *key == "" {
			if n := random.IntN(liveTags + 2); n < liveTags {
				*key = chaosTag(c.moves.Load(), n)
			}
			*key += fmt.Sprint(last/3000, ":", random.IntN(8))
		}
		steps[i] = randomStep(random, names, *key, seen[*key], fmt.Append(nil, last-int64(i)))
	}
	return steps
}

func (c *chaos) call(caller int, random *rand.Rand, timeout time.Duration, seen map[string][]byte) {
	steps := c.drawBatch(random, seen)
	ctx, cancel := context.WithTimeout(c.t.Context(), timeout)
	defer cancel()
	called := c.history.now()
	results, _ := c.Do(ctx, opsOf(steps))
	for i := range results {
		if c.careless && results[i].Status == redisbatch.Unknown {
			again, _ := c.Do(ctx, opsOf(steps[i:i+1]))
			if again[0].Status != redisbatch.Failed {
				results[i] = again[0]
			}
		}
	}
	c.history.add(caller, called, steps, results)

	for i, result := range results {
		c.tally[result.Status].Add(1)
		if errors.Is(result.Err, redisbatch.ErrShed) {
			c.shed.Add(1)
		}
		if s := steps[i]; result.Status == redisbatch.OK {
			if seen[s.key] = result.Value; result.Value == nil {
				seen[s.key] = s.value
			}
		}
	}
}

func (c *chaos) moveSlot(random *rand.Rand) {
	n := c.moves.Add(1)
	tag := chaosTag(n, int(n%2)*liveTags/2)
	to := (c.cluster.NodeOf(tag) + 1 + random.IntN(2)) % 3
	c.history.note("%s begins to move to node %d", tag, to)
	if servers, ok := c.cluster.(*realcluster.Cluster); ok && n%3 == 0 && servers.SupportsAtomicMigration() {
		assert.NoError(c.t, servers.MoveSlotAtomically(redisbatch.Slot(tag), to))
		return
	}
	assert.NoError(c.t, c.cluster.BeginMigration(redisbatch.Slot(tag), to))
	pause(random, 10*time.Millisecond)
	assert.NoError(c.t, c.cluster.MigrateKeys(keysOf(fmt.Sprint(tag, c.issued.Load()/3000, ":"), 4)...))
	pause(random, 10*time.Millisecond)
	assert.NoError(c.t, c.cluster.MoveSlot(redisbatch.Slot(tag), to))
}

func (c *chaos) freezeNode(random *rand.Rand) {
	pause(random, 300*time.Millisecond)
	node := random.IntN(3)
	c.history.note("node %d freezes", node)
	assert.NoError(c.t, c.cluster.Freeze(node))
	pause(random, 100*time.Millisecond)
	assert.NoError(c.t, c.cluster.Resume(node))
}

// overloadNode narrows a node's link to far less than the callers offer.
func (c *chaos) overloadNode(random *rand.Rand) {
	pause(random, 500*time.Millisecond)
	node := random.IntN(3)
	addr := c.addr(node)
	c.history.note("the link to node %d narrows", node)
	c.net.SetBandwidth(addr, 20_000+random.IntN(100_000))
	pause(random, 200*time.Millisecond)
	c.net.SetBandwidth(addr, 0)
}

// dropPackets leaves the connections that a node has dead for good. With New each then
// takes a place in go-redis's pools for 5 s, so this waits while answers are scarce.
func (c *chaos) dropPackets(random *rand.Rand) {
	pause(random, time.Second)
	for waited := 0; c.count(redisbatch.OK) < c.issued.Load()/4 && waited < 100; waited++ {
		time.Sleep(100 * time.Millisecond)
	}
	node := random.IntN(3)
	addr := c.addr(node)
	c.history.note("node %d loses all packets", node)
	c.net.DropPackets(addr)
	pause(random, 50*time.Millisecond)
	c.net.Heal(addr)
	c.net.CutRandomly(addr, random.Uint64(), bytesBetweenCuts)
}

const bytesBetweenCuts = 30_000

func (c *chaos) cutConnections() {
	for node := range 3 {
		c.net.CutRandomly(c.addr(node), c.seed+uint64(node), bytesBetweenCuts)
	}
}

func TestChaosKeepsEveryKeyLinearizable(t *testing.T) {
	checkChaos(t, virtualChaos, func(c *chaos) {
		c.cutConnections()
		c.run(50*time.Millisecond, c.hasAnswersToSpare(), c.moveSlot, c.freezeNode, c.overloadNode, c.dropPackets)
		assert.Positive(c.t, c.count(redisbatch.Unknown), "the faults must bite")
		assert.Greater(c.t, c.count(redisbatch.OK), c.issued.Load()/5, "and leave enough answers to check")
	})
}

// How many calls meet their deadline depends on the machine, so a round goes on
// until the faults have bitten and there are enough answers to check.
func TestChaosOnRealServersKeepsEveryKeyLinearizable(t *testing.T) {
	t.Parallel()
	checkChaos(t, realChaos, func(c *chaos) {
		c.cutConnections()
		patience := within(c.t, 2*patiently)
		enough := func() bool { return c.count(redisbatch.Unknown) > 0 && c.count(redisbatch.OK) > 4000 }
		c.run(50*time.Millisecond, func() bool { return enough() || patience.Err() != nil }, c.moveSlot, c.freezeNode)
		assert.True(c.t, enough())
	})
}

func reshardOnly(c *chaos) {
	c.run(patiently, nil, c.moveSlot)
	assert.Zero(c.t, c.count(redisbatch.Failed)+c.count(redisbatch.Unknown))
}

func TestChaosOfReshardingAloneFailsNoItem(t *testing.T) { checkChaos(t, virtualChaos, reshardOnly) }

func TestChaosOfReshardingRealServersFailsNoItem(t *testing.T) {
	t.Parallel()
	checkChaos(t, realChaos, reshardOnly)
}

func TestChaosCatchesWritesThatAreSentTwiceAndSavesTheEvidence(t *testing.T) {
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		var c *chaos
		virtualChaos(t, way, rig.Seed(t), func(started *chaos) {
			c = started
			c.careless = true
			c.cutConnections()
			c.run(patiently, nil)
		})
		wrong, _ := c.history.check()
		require.NotEmpty(t, wrong)

		path, err := c.history.save(t.TempDir(), wrong)
		require.NoError(t, err)
		saved, err := os.ReadFile(path)
		require.NoError(t, err)
		first := c.history.calls[wrong[0]][0]
		assert.Contains(t, string(saved), "key "+wrong[0]+":\ncaller ")
		assert.Contains(t, string(saved), describe(first.steps[0], first.results[0]))
	})
}
