package sweep

import (
	"fmt"
	"math"
	"slices"
	"strings"
	"time"
)

const (
	// A node may be skipped once it has been silent for longSilence, and until
	// recovery after it is back.
	longSilence, recovery = 500 * time.Millisecond, time.Second
)

// A comparison is a scenario with the outcomes of both clients.
type comparison struct {
	scenario
	calls           []call
	ours, reference outcome
}

// A tally sums up scenarios.
type tally struct {
	// A cold client's first login takes more round trips than the reference's. The limits are for the others.
	warm, cold losses

	overloads   int
	goodput     float64 // the sum over the overloads
	wrongValues int
}

// losses counts the scenarios in which we failed over 1% and over 5% more of the calls.
type losses struct{ scenarios, slight, clear int }

func (t *tally) add(c comparison) {
	l := &t.warm
	if c.cold {
		l = &t.cold
	}
	l.scenarios++
	if c.worseBy() > 0.01 {
		l.slight++
	}
	if c.worseBy() > 0.05 {
		l.clear++
	}
	if c.goodputIsAttainable() {
		t.overloads++
		t.goodput += min(c.goodput(c.ours), 1)
	}
	if slices.ContainsFunc(c.ours.results, func(r result) bool { return r.cause == wrongValue }) {
		t.wrongValues++
	}
}

// faults returns the limits that t is past. A sample is allowed what chance may add.
func (t tally) faults(sample bool) (faults []string) {
	past := func(count int, share float64) bool {
		limit := share * float64(t.warm.scenarios)
		if sample {
			limit += 3 * math.Sqrt(limit)
		}
		return float64(count) > limit
	}
	if past(t.warm.slight, 0.015) {
		faults = append(faults, "over 1% worse too often")
	}
	if past(t.warm.clear, 0.005) {
		faults = append(faults, "over 5% worse too often")
	}
	leastGoodput := 0.94
	if sample {
		leastGoodput = 0.85
	}
	if t.goodput < leastGoodput*float64(t.overloads) {
		faults = append(faults, "low goodput")
	}
	if t.wrongValues > 0 {
		faults = append(faults, string(wrongValue))
	}
	return faults
}

func (t tally) String() string {
	return fmt.Sprintf("warm: %v\ncold: %v\nmean goodput in %d steady overloads: %.1f%%",
		t.warm, t.cold, t.overloads, 100*t.goodput/float64(max(t.overloads, 1)))
}

func (l losses) String() string {
	return fmt.Sprintf("of %d scenarios, %d are over 1%% worse than the plain client, and %d over 5%%", l.scenarios, l.slight, l.clear)
}

// worseBy returns the share of the calls that we failed beyond the reference's.
func (c comparison) worseBy() float64 { return float64(c.excess()) / float64(len(c.calls)) }

// excess returns how many more calls we failed. The calls that we rightly skipped
// count for neither client.
func (c comparison) excess() (excess int) {
	for i, ours := range c.ours.results {
		if ours.cause == skipped && c.maySkipAt(ours.end) {
			continue
		}
		if ours.cause != "" {
			excess++
		}
		if c.reference.results[i].cause != "" {
			excess--
		}
	}
	return excess
}

func (s scenario) maySkipAt(at time.Duration) bool {
	return s.stall >= longSilence && slices.ContainsFunc(s.stalls(), func(start time.Duration) bool {
		return start+longSilence <= at && at <= start+s.stall+recovery
	})
}

// goodput returns the share of node 0's capacity that ended in success in the
// second half of the scenario. The first is left out because, until replies show
// an overload, a client must send everything.
func (c comparison) goodput(o outcome) float64 {
	succeeded, offered := 0, 0
	for i, r := range o.results {
		if r.cause == "" && c.length/2 < r.end && r.end <= c.length {
			succeeded++
		}
		if c.calls[i].at > c.length/2 {
			offered++
		}
	}
	return float64(succeeded) / min(float64(c.length/2)/float64(c.service(c.keys)), float64(offered))
}

// goodputIsAttainable reports whether s is a steady overload in which a client
// can keep the node busy with calls that finish. The deadline must leave room for
// a short queue with a call from each client, and for the round trip by which a
// client's knowledge lags. The excess of the first moments must drain in time.
func (s scenario) goodputIsAttainable() bool {
	steady := s.load >= 1.2 && s.stall == 0 && s.changeAt == 0 && !s.cold && !s.large &&
		s.mishap == "" && s.huge == 0 && s.costly == 0
	room := s.deadline - s.farthest()
	return steady && room >= time.Duration(8+2*s.clients)*s.service(s.keys) && room >= s.farthest()/2 &&
		s.length/2 >= scale(s.farthest()+s.deadline/2, s.load)
}

func (c comparison) String() string {
	return fmt.Sprintf("%v\n  ours:  %s\n  plain: %s", c.scenario, c.describe(c.ours), c.describe(c.reference))
}

func (c comparison) describe(o outcome) string {
	failed, causes := 0, map[cause]int{}
	for _, r := range o.results {
		if r.cause != "" {
			failed++
			causes[r.cause]++
		}
	}
	text := fmt.Sprintf("%d of %d failed %s; dials %v; %d topology requests",
		failed, len(o.results), strings.TrimPrefix(fmt.Sprint(causes), "map"), o.dials, o.topologyRequests)
	if c.load >= 1.2 {
		text += fmt.Sprintf("; goodput %.0f%%", 100*c.goodput(o))
	}
	return text
}

// timeline returns a table of the calls that began in each twentieth of the scenario.
func (c comparison) timeline() string {
	const rows = 20
	var table [rows]struct {
		calls, reference int
		ours             map[cause]int
	}
	for i, call := range c.calls {
		row := &table[call.at*rows/c.length]
		row.calls++
		if c.reference.results[i].cause != "" {
			row.reference++
		}
		if why := c.ours.results[i].cause; why != "" {
			if row.ours == nil {
				row.ours = map[cause]int{}
			}
			row.ours[why]++
		}
	}
	text := "    from  calls  plain failed  we failed"
	for i, row := range table {
		from := (c.length * time.Duration(i) / rows).Round(time.Millisecond)
		text += fmt.Sprintf("\n%8v  %5d  %12d  %s", from, row.calls, row.reference, strings.TrimPrefix(fmt.Sprint(row.ours), "map"))
	}
	return text
}
