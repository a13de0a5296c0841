package sweep

import (
	"fmt"
	"math"
	"math/rand/v2"
	"strings"
	"time"
)

const (
	nodes = 3

	// The cost of a scenario is bounded by its calls and by their commands.
	minCalls, maxCalls, maxCommands = 400, 1200, 5000

	// largeKeys is how many keys a large call has on node 0, and largeEvery is how
	// many calls there are to each large one.
	largeKeys, largeEvery = 150, 100

	// One read in hugeEvery has a huge reply, and one in costlyEvery is costly, where there are any.
	hugeEvery, costlyEvery = 100, 20

	// overhead is about how many bytes a command or its reply has besides the value.
	overhead = 40
)

// A scenario is a cluster's weather and the traffic that it gets. Only node 0 has
// a limited capacity.
type scenario struct {
	seed uint64

	distance, jitter time.Duration // of a round trip
	laterDistance    time.Duration // from changeAt on
	changeAt         time.Duration // 0 if the distance stays

	stall, firstStall time.Duration // 0 for no stall
	stallEvery        time.Duration // 0 for one stall
	stallAll          bool          // every node stalls, not only node 0

	mishap           mishap
	mishapAt, paused time.Duration

	handshake time.Duration // of the server's time
	full      bool          // node 0 takes no connection after the warm-up

	clients  int
	cold     bool
	seedNode int // the one address that the clients are given

	length   time.Duration
	rate     float64 // calls a second, from all the clients together
	load     float64 // the rate as a share of node 0's capacity
	narrow   bool    // the link limits that capacity, not the server
	deadline time.Duration

	writes float64 // the share of the calls that write
	keys   int     // of a call, on each node that it uses
	fanOut bool    // a call uses every node, not only node 0
	size   int     // of a value
	large  bool    // some calls are large

	huge     int           // the bytes of some reads' replies, or 0
	hugeTime time.Duration // that the link takes over one
	costly   int           // how many times as long some reads take the node, or 0
}

// A mishap befalls node 0 once.
type mishap string

const (
	broken       mishap = "connections are reset"
	dead         mishap = "connections die silently"
	pausedWrites mishap = "writes are paused"
)

// dice draws the parts of a scenario.
type dice struct{ *rand.Rand }

func (d dice) chance(p float64) bool { return d.Float64() < p }

// spread draws from low to high, evenly on a logarithmic scale.
func (d dice) spread(low, high float64) float64 { return low * math.Pow(high/low, d.Float64()) }

func (d dice) millis(low, high float64) time.Duration { return seconds(d.spread(low, high) / 1000) }

func (d dice) distance() time.Duration {
	switch d.IntN(4) {
	case 0:
		return 0
	case 1:
		return d.millis(0.2, 10)
	}
	return seconds(0.010 + 0.140*d.Float64())
}

func pick[T any](d dice, from ...T) T { return from[d.IntN(len(from))] }

func seconds(s float64) time.Duration {
	return time.Duration(s * float64(time.Second)).Round(time.Microsecond)
}

func scale(d time.Duration, by float64) time.Duration { return seconds(d.Seconds() * by) }

// draw returns the scenario of a seed. A change here gives every seed a new meaning.
func draw(seed uint64) scenario {
	d := dice{rand.New(rand.NewPCG(seed, 0))}
	s := scenario{seed: seed, distance: d.distance(), seedNode: d.IntN(nodes)}
	s.load = pick(d, d.spread(0.05, 0.5), d.spread(0.05, 0.5), d.spread(0.5, 1.2), d.spread(1.2, 5))
	s.clients = pick(d, 1, 1, 1, 2+d.IntN(3), 5+d.IntN(20))
	s.writes = pick(d, 0, 0, 0.3, 1)
	s.keys, s.fanOut = pick(d, 1, 1, 2, 4, 10), d.chance(0.3)
	s.size = pick(d, 20, 100, 1000, 8000/s.keys)
	s.narrow = s.size >= 1000 && s.size*s.keys <= 8000 && d.chance(0.5)
	s.handshake = pick(d, 0, d.millis(0.5, 3))
	if d.chance(0.5) {
		s.jitter = scale(s.distance, d.spread(0.02, 0.3))
	}

	// Half of the overloads have no other trouble, so that their goodput can be judged.
	calm := s.load >= 1.2 && d.chance(0.5)
	s.laterDistance = s.distance
	if !calm {
		s.cold = d.chance(0.25)
		s.full = !s.cold && d.chance(0.1)
		s.large = s.size <= 1000 && d.chance(0.15)
		if d.chance(0.2) {
			s.laterDistance = d.distance()
		}
		if d.chance(0.45) {
			s.stall, s.stallAll = pick(d, d.millis(5, 200), d.millis(100, 2000)), d.chance(0.2)
		}
		if !s.full && d.chance(0.3) {
			s.mishap = pick(d, broken, dead, pausedWrites)
		}
		switch mixed := !s.narrow && s.writes < 1; {
		case mixed && d.chance(0.15):
			s.huge, s.hugeTime = int(d.spread(200<<10, 1<<20)), d.millis(5, 100)
		case mixed && d.chance(0.15):
			s.costly = int(d.spread(10, 100))
		}
	}
	s.drawTimes(d, calm)
	return s
}

// drawTimes draws the length, the rate and the deadline, which depend on one another.
func (s *scenario) drawTimes(d dice, calm bool) {
	usual := d.millis(20, 2000)
	s.length = max(d.millis(1000, 3000), 2*s.stall+time.Second/2, 12*s.farthest())
	if calm {
		usual = d.millis(50, 500)
		s.length = max(s.length, 2*(scale(s.farthest()+usual/2, s.load)+usual))
	}
	commands := s.keys
	if s.fanOut {
		commands *= nodes
	}
	most := max(min(maxCalls, maxCommands/commands), minCalls)
	s.rate = d.spread(minCalls, float64(most)) / s.length.Seconds()
	if s.load > 1 { // the more calls, the closer the service time comes to a real one
		s.rate = float64(most) / s.length.Seconds()
	}

	trip := s.farthest() + s.service(s.keys)
	s.deadline = max(usual, scale(trip, 1.3))
	if d.chance(0.4) {
		s.deadline = scale(trip, d.spread(1.3, 4))
	}
	if s.laterDistance != s.distance {
		s.changeAt = scale(s.length, 0.2+0.4*d.Float64())
	}
	if s.mishap != "" {
		s.mishapAt, s.paused = scale(s.length, 0.6*d.Float64()), d.millis(50, 1000)
	}
	if s.stall > 0 {
		s.firstStall = scale(s.length-s.stall, 0.6*d.Float64())
		if d.chance(0.5) {
			s.stallEvery = max(scale(s.stall, d.spread(2, 10)), 100*time.Millisecond)
		}
	}
}

// farthest returns the longest round trip to an idle node.
func (s scenario) farthest() time.Duration { return max(s.distance, s.laterDistance) + s.jitter }

// service returns how long node 0 or its link takes over so many keys.
func (s scenario) service(keys int) time.Duration {
	mean := float64(s.keys)
	if s.large {
		mean += float64(largeKeys-s.keys) / largeEvery
	}
	mean += (1 - s.writes) * float64(s.costly*s.keys) / costlyEvery
	return time.Duration(float64(keys) / mean * s.load / s.rate * float64(time.Second))
}

// bandwidth returns the bytes a second of a narrow link. Reads and writes load
// opposite directions, and the busier one sets the capacity.
func (s scenario) bandwidth() int {
	return int(max(s.writes, 1-s.writes) * float64(s.size+overhead) / s.service(1).Seconds())
}

// stalls returns when each stall begins.
func (s scenario) stalls() (starts []time.Duration) {
	for at := s.firstStall; s.stall > 0 && at < s.length; at += s.stallEvery {
		if starts = append(starts, at); s.stallEvery == 0 {
			break
		}
	}
	return starts
}

// A call is one entry of a scenario's schedule.
type call struct {
	at, deadline time.Duration
	client       int
	write        bool
	keys         [nodes]int
	special      string // a key that takes the place of those on node 0, or ""
}

// schedule returns the calls, which arrive at random whatever became of the earlier ones.
func (s scenario) schedule() (calls []call) {
	d := dice{rand.New(rand.NewPCG(s.seed, 1))}
	for at := time.Duration(0); at < s.length; at += seconds(d.ExpFloat64() / s.rate) {
		c := call{at: at, deadline: s.deadline, client: d.IntN(s.clients), write: d.chance(s.writes)}
		c.keys[0] = s.keys
		if s.fanOut {
			c.keys[1], c.keys[2] = s.keys, s.keys
		}
		if s.large && d.IntN(largeEvery) == 0 {
			c.keys[0] = largeKeys
			c.deadline += 2 * s.service(largeKeys)
		}
		switch {
		case c.write:
		case s.huge > 0 && d.IntN(hugeEvery) == 0:
			c.special = hugeKey
			c.deadline += 4 * s.hugeTime
		case s.costly > 0 && d.IntN(costlyEvery) == 0:
			c.special = costlyKey
			c.deadline += 10 * s.service(s.costly*s.keys)
		}
		calls = append(calls, c)
	}
	return calls
}

func (c call) keysOn(node int) []string {
	if node == 0 && c.special != "" {
		return []string{c.special}
	}
	return keysOn[node][:c.keys[node]]
}

func (s scenario) String() string {
	var b strings.Builder
	say := func(when bool, format string, args ...any) {
		if when {
			fmt.Fprintf(&b, format, args...)
		}
	}
	say(true, "seed %d: %v away", s.seed, s.distance)
	say(s.jitter > 0, " (jitter %v)", s.jitter)
	say(s.changeAt > 0, ", %v from %v on", s.laterDistance, s.changeAt)
	say(true, "; %.0f calls/s for %v with %v; load %.2f (%v a call)", s.rate, s.length, s.deadline, s.load, s.service(s.keys).Round(time.Microsecond))
	say(s.narrow, " of a narrow link")
	say(s.stall > 0, "; stall of %v at %v", s.stall, s.firstStall)
	say(s.stallEvery > 0, " and every %v", s.stallEvery)
	say(s.stallAll, " on all nodes")
	say(s.mishap != "", "; %s at %v", s.mishap, s.mishapAt)
	say(s.mishap == pausedWrites, " for %v", s.paused)
	say(true, "; %d clients", s.clients)
	say(s.cold, ", cold, from node %d", s.seedNode)
	say(s.handshake > 0, "; handshake %v", s.handshake)
	say(s.full, "; at maxclients")
	say(true, "; %.0f%% writes, %d keys of %d bytes", 100*s.writes, s.keys, s.size)
	say(s.fanOut, " on every node")
	say(s.large, ", some calls of %d keys", largeKeys)
	say(s.huge > 0, ", some replies of %d bytes that take %v", s.huge, s.hugeTime)
	say(s.costly > 0, ", some reads %d times as costly", s.costly)
	return b.String()
}
