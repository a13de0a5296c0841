package sweep

import (
	"flag"
	"fmt"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

var (
	scenarios = flag.Uint64("scenarios", 20, "how many scenarios to run")
	first     = flag.Uint64("first", 1, "the seed of the first scenario")
	only      = flag.Uint64("seed", 0, "run only this scenario, and show its failures over time")
	report    = flag.Bool("report", false, "list the scenarios that fail, and pass")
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

func TestNeverWorseThanAPlainClient(t *testing.T) {
	from, count := *first, *scenarios
	if testing.Short() {
		count = min(count, 5)
	}
	if *only != 0 {
		from, count = *only, 1
	}
	var failing []uint64
	overloads := 0
	for seed := from; seed < from+count; seed++ {
		c := compare(t, draw(seed), newOpened)
		if c.goodputIsAttainable() {
			overloads++
		}
		faults := c.faults()
		if len(faults) > 0 {
			failing = append(failing, seed)
			fmt.Printf("%s: %v\n", strings.Join(faults, ", "), c)
		} else if *only != 0 {
			fmt.Println(c)
		}
		if *only != 0 {
			fmt.Println(c.timeline())
		}
	}
	summary := fmt.Sprintf("%d of %d scenarios failed (goodput was judged in %d): %v", len(failing), count, overloads, failing)
	if len(failing) > 0 && !*report {
		t.Fatal(summary)
	}
	t.Log(summary)
}

func TestScenariosThatOnceFailed(t *testing.T) {
	if testing.Short() {
		t.Skip("slow")
	}
	for seed, weather := range map[uint64]string{
		8:    "jitter is not a queue",
		36:   "short stalls again and again on a far node",
		42:   "a limit that sheds only now and then is lifted",
		74:   "a large call waits for the small ones that a stall has delayed",
		86:   "a far node at four times its capacity",
		90:   "many clients send nothing that a stall's backlog would make late",
		130:  "hasty reads are not held while a route grows longer",
		209:  "many clients probe a node through a long stall",
		214:  "a stall during a slight overload",
		221:  "a stall of under a second costs few handshakes",
		258:  "a stall of under a second costs cold clients no second handshake",
		302:  "a longer route soon after a short stall",
		317:  "a longer route shows in two jumps",
		349:  "a longer route while a stall's backlog is answered",
		399:  "a longer route, with reads and writes mixed",
		426:  "jumps in jitter do not take the base below the distance",
		545:  "a longer route at half of capacity",
		560:  "cold clients ask for no layout that a handshake has told",
		589:  "the limit leaves room for jitter",
		789:  "a stall says nothing of the rate, also under a limit",
		794:  "a latency that stays over the goal under a limit is the route's",
		862:  "a far node's first connection is not spent on calls that are too late",
		985:  "jitter hides the jumps of a longer route",
		1000: "calls that wait for the first layout are sent oldest first",
		1186: "a cold client's reads and writes keep the order of the calls",
		1219: "a cold client's backlog is partly too late",
		1394: "writes are not held through a stall on a route that has grown longer",
		1425: "an overloaded node is not buried as a long stall ends",
		1453: "a longer route between stalls, with few chunks on the wire",
		1487: "quick replies after a large call were not held up",
		1563: "cold clients with a slow handshake",
		1635: "a burst near capacity is no lasting overload",
		1672: "a large call does not overtake the calls that a stall has held",
		1689: "a cold client sends its most urgent calls first",
		1715: "a far node is not dialled in a stall of under a second",
		1772: "the need for time does not outlast a change of deadlines",
		1926: "jitter and a burst near capacity",
		1935: "no new call overtakes those that a stall's backlog keeps waiting",
		1959: "a longer route on a cold client",
		2068: "a steep climb is not a series of jumps",
		2920: "the first bytes after a stall end the probes' handshakes",
		3370: "a limit that leaves the node idle does not lower itself",
		3466: "a short queue hides a part of a longer route's second jump",
		3624: "jitter is not the second jump of a longer route",
		3724: "a longer route between stalls, under a limit",
		5861: "idle time does not lower the rate under a limit",
	} {
		if c := compare(t, draw(seed), newOpened); len(c.faults()) > 0 {
			t.Errorf("%s: %s: %v", weather, strings.Join(c.faults(), ", "), c)
		}
	}
}

// A burst sets a limit, and then the route grows to about the latency that the limit aims at.
// Neither a queue nor a delay that is clearly over the goal then shows.
func TestSheddingEndsAfterTheRouteHasGrownUnderALimit(t *testing.T) {
	for distance := 90 * time.Millisecond; distance <= 120*time.Millisecond; distance += 10 * time.Millisecond {
		s := draw(4320)
		s.laterDistance, s.length = distance, 4*time.Second
		c := compare(t, s, newOpened)
		late := slices.IndexFunc(c.calls, func(c call) bool { return c.at > s.length/2 })
		c.calls, c.ours.results, c.reference.results = c.calls[late:], c.ours.results[late:], c.reference.results[late:]
		assert.Empty(t, c.faults(), "in the second half of %v", c)
	}
}
