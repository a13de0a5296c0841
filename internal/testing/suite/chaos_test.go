package suite

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"math"
	"math/rand/v2"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/anishathalye/porcupine"
	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/internal/testing/realcluster"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

var chaosOps = flag.Int("chaos.ops", 0, "operations in each chaos test; 0 is 20,000, or 8,000 with -short")

// chaosTags name the slots that migrate.
var chaosTags = []string{"{a}", "{b}", "{c}", "{d}", "{e}", "{f}"}

// chaos is concurrent random batches on real servers, and their history.
type chaos struct {
	*fixture
	servers *realcluster.Cluster
	seed    uint64
	start   time.Time

	// careless makes callers send Unknown writes again and report only the second
	// answer, as a client without the at-most-once rule would.
	careless bool

	issued                      atomic.Int64
	moves, atomicMoves, freezes atomic.Int64
	overloads, outages, shed    atomic.Int64

	mu      sync.Mutex
	tally   map[redisbatch.Status]int
	history map[string][]porcupine.Operation // by key
}

func newChaos(t *testing.T, way rig.Way) *chaos {
	servers := rig.SharedReal(t)
	return &chaos{
		// go-redis's own retries are on, to show that they cannot repeat a write.
		fixture: newFaultyFixture(t, way, servers, &redisbatch.Options{RetryBackoff: 2 * time.Millisecond}, func(o *redis.ClusterOptions) { o.MaxRetries = 3 }),
		servers: servers, seed: rig.Seed(t), start: time.Now(),
		tally: map[redisbatch.Status]int{}, history: map[string][]porcupine.Operation{},
	}
}

// run makes calls with timeout until enough ops are issued and each fault has
// struck a few times, while the faults strike again and again.
func (c *chaos) run(timeout time.Duration, faults ...func(random *rand.Rand)) {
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
	enough := int64(cmp.Or(*chaosOps, sized(20_000, 8000)))
	for caller := range 6 {
		callers.Go(func() {
			random := rand.New(rand.NewPCG(c.seed, uint64(caller)))
			seen := map[string][]byte{}
			for !c.t.Failed() && (c.issued.Load() < enough || unfinished.Load() > 0) {
				c.call(caller, random, timeout, seen)
			}
		})
	}
	callers.Wait()
	over.Store(true)
	troublemakers.Wait()

	cuts := c.net.Cuts(c.addr(0)) + c.net.Cuts(c.addr(1)) + c.net.Cuts(c.addr(2))
	c.t.Logf("%d ops: %v; %d slot moves, %d of them atomic; %d cuts; %d freezes; %d overloads; %d losses of all packets; %d ops shed",
		c.issued.Load(), c.tally, c.moves.Load(), c.atomicMoves.Load(), cuts, c.freezes.Load(), c.overloads.Load(), c.outages.Load(), c.shed.Load())
}

// call makes one batch. seen holds values to compare with, so that conditions
// sometimes hold. Keys retire after a while, which keeps each history short.
func (c *chaos) call(caller int, random *rand.Rand, timeout time.Duration, seen map[string][]byte) {
	steps := make([]step, 1+random.IntN(40))
	last := c.issued.Add(int64(len(steps)))
	for i := range steps {
		tag := ""
		if n := random.IntN(len(chaosTags) + 2); n < len(chaosTags) {
			tag = chaosTags[n]
		}
		key := fmt.Sprint(tag, last/3000, ":", random.IntN(8))
		steps[i] = randomStep(random, allSteps, key, seen[key], fmt.Append(nil, last-int64(i)))
	}
	ctx, cancel := context.WithTimeout(c.t.Context(), timeout)
	defer cancel()
	called := time.Since(c.start)
	results, _ := c.Do(ctx, opsOf(steps))
	for i := range results {
		if c.careless && results[i].Status == redisbatch.Unknown {
			again, _ := c.Do(ctx, opsOf(steps[i:i+1]))
			if again[0].Status != redisbatch.Failed {
				results[i] = again[0]
			}
		}
	}
	returned := time.Since(c.start)

	c.mu.Lock()
	defer c.mu.Unlock()
	for i, result := range results {
		s := steps[i]
		c.tally[result.Status]++
		record := porcupine.Operation{ClientId: caller, Input: s, Output: result, Call: int64(called), Return: int64(returned)}
		switch result.Status {
		case redisbatch.Failed:
			if errors.Is(result.Err, redisbatch.ErrShed) {
				c.shed.Add(1)
			}
			continue // it has not happened, and the other ops must agree
		case redisbatch.Unknown:
			record.Return = math.MaxInt64 // it happens at any time, which includes after everything else
		case redisbatch.OK:
			if seen[s.key] = result.Value; result.Value == nil {
				seen[s.key] = s.value
			}
		}
		c.history[s.key] = append(c.history[s.key], record)
	}
}

func (c *chaos) moveSlot(random *rand.Rand) {
	n := int(c.moves.Add(1))
	tag := chaosTags[n%len(chaosTags)]
	to := (c.servers.NodeOf(tag) + 1 + random.IntN(2)) % 3
	if n%3 == 0 && c.servers.SupportsAtomicMigration() {
		c.atomicMoves.Add(1)
		assert.NoError(c.t, c.servers.MoveSlotAtomically(redisbatch.Slot(tag), to))
		return
	}
	assert.NoError(c.t, c.servers.BeginMigration(redisbatch.Slot(tag), to))
	time.Sleep(time.Duration(random.IntN(20)) * time.Millisecond)
	assert.NoError(c.t, c.servers.MoveSlot(redisbatch.Slot(tag), to))
}

func (c *chaos) freezeNode(random *rand.Rand) {
	time.Sleep(time.Duration(random.IntN(300)) * time.Millisecond)
	node := random.IntN(3)
	c.freezes.Add(1)
	assert.NoError(c.t, c.servers.Freeze(node))
	time.Sleep(time.Duration(random.IntN(100)) * time.Millisecond)
	assert.NoError(c.t, c.servers.Resume(node))
}

// overloadNode narrows a node's link to far less than the callers offer.
func (c *chaos) overloadNode(random *rand.Rand) {
	time.Sleep(time.Duration(random.IntN(500)) * time.Millisecond)
	addr := c.addr(random.IntN(3))
	c.overloads.Add(1)
	c.net.SetBandwidth(addr, 20_000+random.IntN(100_000))
	time.Sleep(time.Duration(random.IntN(200)) * time.Millisecond)
	c.net.SetBandwidth(addr, 0)
}

// dropPackets leaves the connections that a node has dead for good.
func (c *chaos) dropPackets(random *rand.Rand) {
	time.Sleep(time.Duration(random.IntN(1000)) * time.Millisecond)
	addr := c.addr(random.IntN(3))
	c.outages.Add(1)
	c.net.DropPackets(addr)
	time.Sleep(time.Duration(random.IntN(50)) * time.Millisecond)
	c.net.Heal(addr)
	c.net.CutRandomly(addr, random.Uint64(), bytesBetweenCuts)
}

const bytesBetweenCuts = 30_000

func (c *chaos) cutConnections() {
	for node := range 3 {
		c.net.CutRandomly(c.addr(node), c.seed+uint64(node), bytesBetweenCuts)
	}
}

var cellModel = porcupine.Model{
	Init: func() any { return cell{} },
	Step: func(state, input, output any) (bool, any) {
		before, s, result := state.(cell), input.(step), output.(redisbatch.Result)
		after, _ := before.apply(s)
		return result.Status == redisbatch.Unknown || before.explains(s, result), after
	},
}

// violations returns the keys whose history is not linearizable.
func (c *chaos) violations() (keys []string) {
	for key, history := range c.history {
		switch porcupine.CheckOperationsTimeout(cellModel, history, time.Minute) {
		case porcupine.Illegal:
			keys = append(keys, key)
			if len(keys) == 1 && !c.careless {
				c.logHistory(key)
			}
		case porcupine.Unknown:
			c.t.Errorf("the history of %s is too hard to check", key)
		}
	}
	c.t.Logf("%d of %d keys have a history that is not linearizable", len(keys), len(c.history))
	return keys
}

func (c *chaos) logHistory(key string) {
	var text strings.Builder
	for _, record := range c.history[key] {
		fmt.Fprintf(&text, "\n%v to %v, caller %d: %s", time.Duration(record.Call), time.Duration(record.Return), record.ClientId,
			describe(record.Input.(step), record.Output.(redisbatch.Result)))
	}
	c.t.Logf("the history of %s:%s", key, text.String())
}

func describe(s step, result redisbatch.Result) string {
	text := fmt.Sprintf("%s(old %s, value %s, TTL %v) = %v %q %s TTL %v", s.name, s.old, s.value, s.ttl, result.Status, result.Value, show(result.Reply), result.TTL)
	for i, part := range result.Parts() {
		text += "\n\t" + describe(s.parts[i], part)
	}
	return text
}

func TestChaosKeepsEveryKeyLinearizable(t *testing.T) {
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		c := newChaos(t, way)
		c.cutConnections()
		c.run(50*time.Millisecond, c.moveSlot, c.freezeNode, c.overloadNode, c.dropPackets)
		require.Positive(t, c.tally[redisbatch.Unknown], "the faults must bite")
		require.Greater(t, c.tally[redisbatch.OK], int(c.issued.Load()/5), "and leave enough answers to check")
		assert.Empty(t, c.violations())
	})
}

func TestChaosOfReshardingAloneFailsNoItem(t *testing.T) {
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		c := newChaos(t, way)
		c.run(time.Minute, c.moveSlot)
		assert.Zero(t, c.tally[redisbatch.Failed]+c.tally[redisbatch.Unknown])
		assert.Empty(t, c.violations())
	})
}

func TestChaosCatchesWritesThatAreSentTwice(t *testing.T) {
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		c := newChaos(t, way)
		c.careless = true
		c.cutConnections()
		c.run(time.Minute)
		assert.NotEmpty(t, c.violations())
	})
}
