package lane

import (
	"math"
	"math/rand/v2"
	"testing"
	"time"
)

// A goroutine reads the clock before it takes the node's lock, so two connections'
// answers can be observed in the wrong order.
func TestAnswersObservedOutOfOrderDoNotShutTheWindow(t *testing.T) {
	for seed := range uint64(100) {
		random, now := rand.New(rand.NewPCG(seed, 0)), time.Now()
		upTo := func(d time.Duration) time.Duration { return 1 + time.Duration(random.Int64N(int64(d))) }
		var w window
		var l latency
		took := time.Millisecond
		for range 200 {
			rise := upTo(20 * time.Millisecond) // a queue is building up
			now, took = now.Add(rise+upTo(time.Millisecond)), took+rise
			s := sample{change: l.observe(now.Add(-took), took, false), took: took, budget: forever, cost: 1000, load: 10_000, waited: w.limit > 0}
			var waitForLock time.Duration
			if random.IntN(20) == 0 {
				waitForLock = upTo(time.Second)
			}
			w.observe(&s, 0, now.Add(-waitForLock))
			if !w.admit(math.MaxInt, now) {
				t.Fatalf("seed %d: an empty window admits nothing, as its limit is %d", seed, w.limit)
			}
		}
	}
}
