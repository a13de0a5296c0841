package sweep

import (
	"flag"
	"fmt"
	"runtime"
	"runtime/debug"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

var (
	scenarios = flag.Uint64("scenarios", 40, "how many scenarios to run")
	first     = flag.Uint64("first", 1, "the seed of the first scenario")
	only      = flag.Uint64("seed", 0, "run only this scenario, and show its failures over time")
)

func TestMain(m *testing.M) {
	// In virtual time few goroutines can run at once, so a second thread mostly spins.
	runtime.GOMAXPROCS(1)
	debug.SetGCPercent(800)
	rig.Main(m)
}

func compare(t *testing.T, s scenario, ours func(*world) client) comparison {
	return comparison{scenario: s, calls: s.schedule(), ours: run(t, s, s.seed, ours), reference: run(t, s, s.seed, newPlain)}
}

func TestBesideAPlainClient(t *testing.T) {
	from, count := *first, *scenarios
	if testing.Short() {
		count = min(count, 5)
	}
	if *only != 0 {
		c := compare(t, draw(*only), newOpened)
		fmt.Printf("%v\n%s\n", c, c.timeline())
		return
	}
	var sum tally
	for seed := from; seed < from+count; seed++ {
		c := compare(t, draw(seed), newOpened)
		if sum.add(c); c.worseBy() > 0.01 {
			t.Logf("worse by %.1f%%: %v", 100*c.worseBy(), c)
		}
	}
	t.Logf("\n%v", sum)
	assert.Empty(t, sum.faults(count < 2000))
}

// A burst sets a limit, and then the route grows to about the latency that the limit aims at.
// Neither a queue nor a delay that is clearly over the goal then shows.
func TestSheddingEndsAfterTheRouteHasGrownUnderALimit(t *testing.T) {
	for distance := 90 * time.Millisecond; distance <= 120*time.Millisecond; distance += 10 * time.Millisecond {
		s := scenario{
			seed: 4320, distance: 5 * time.Millisecond, jitter: 682 * time.Microsecond, laterDistance: distance, changeAt: 459 * time.Millisecond,
			clients: 1, length: 4 * time.Second, rate: 292, load: 0.92, deadline: 164 * time.Millisecond, keys: 1, size: 1000,
		}
		c := compare(t, s, newOpened)
		late := slices.IndexFunc(c.calls, func(c call) bool { return c.at > s.length/2 })
		c.calls, c.ours.results, c.reference.results = c.calls[late:], c.ours.results[late:], c.reference.results[late:]
		assert.LessOrEqual(t, c.worseBy(), 0.01, "in the second half of %v", c)
	}
}

// The node keeps up on average, but a costly read has the cheap ones behind it queue.
func TestCheapCallsAmongCostlyOnesFareAsWithAPlainClient(t *testing.T) {
	for seed, costly := range []int{10, 30, 100} {
		for load, tolerance := range map[float64]float64{0.3: 0.01, 0.6: 0.01, 0.8: 0.02} { // Near capacity, a burst can be shed.
			s := fairWeather
			s.seed, s.costly, s.load, s.distance, s.laterDistance = uint64(seed), costly, load, time.Millisecond, time.Millisecond
			s.rate, s.deadline = 500, 50*time.Millisecond
			c := compare(t, s, newOpened)
			assert.LessOrEqual(t, c.worseBy(), tolerance, c.String())
		}
	}
}

// Only a write shows that a balancer has forgotten a connection, and in an overload or a stall
// a Client holds its work back.
func TestAResetIsNoticedWhileWorkIsHeldBack(t *testing.T) {
	overload := fairWeather
	overload.load, overload.rate, overload.deadline = 1.5, 600, 500*time.Millisecond
	stall := fairWeather
	stall.distance, stall.laterDistance, stall.deadline = time.Millisecond, time.Millisecond, 50*time.Millisecond
	stall.firstStall, stall.stall = 900*time.Millisecond, 300*time.Millisecond
	for _, s := range []scenario{overload, stall} {
		s.mishap, s.mishapAt, s.writes = broken, time.Second, 1
		c := compare(t, s, newOpened)
		assert.LessOrEqual(t, c.worseBy(), 0.05, c.String())
	}
}

// A stall leaves the node far behind. Calls that went around a large reply in that backlog
// would take the node's time from those that have waited longest, or make it serve them twice.
func TestALargeReplyInABacklogDoesNotProlongIt(t *testing.T) {
	for seed := range uint64(5) {
		s := fairWeather
		s.seed, s.length, s.load, s.deadline = seed, 4*time.Second, 0.6, time.Second
		s.firstStall, s.stall, s.huge, s.hugeTime = 200*time.Millisecond, 900*time.Millisecond, 300<<10, 30*time.Millisecond
		c := compare(t, s, newOpened)
		assert.LessOrEqual(t, c.worseBy(), 0.01, c.String())
	}
}

// Each Client probes a node that stalls for this long, and the node must then answer them all.
func TestTheProbesOfManyClientsCostAStalledNodeLittle(t *testing.T) {
	s := fairWeather
	s.clients, s.length, s.load, s.rate, s.deadline = 20, 3*time.Second, 0.3, 400, 100*time.Millisecond
	s.firstStall, s.stall = 500*time.Millisecond, 900*time.Millisecond
	c := compare(t, s, newOpened)
	assert.LessOrEqual(t, c.worseBy(), 0.03, c.String())
}

// A large call borrows the writes' idle connection, and the writes can have it back afterwards.
func TestLargeReadsCostAClientThatHasStoppedWritingNoDial(t *testing.T) {
	s := fairWeather
	s.large, s.rate = true, 500
	c := compare(t, s, newOpened)
	require.True(t, slices.ContainsFunc(c.calls, func(c call) bool { return c.keys[0] == largeKeys }))
	assert.Zero(t, c.ours.dials[0])
}
