package lane

import "time"

// A plateau is a latency that a limited lane keeps coming back to, and never gets much
// below. If a limit does not lower it, it is the route's delay and no queue.
type plateau struct {
	height time.Duration // 0 for none
	seenAt time.Time     // when a chunk last took about that long
	load   int           // the most that such a chunk was sent with
	overAt time.Time     // since when every chunk has been clearly over its goal
}

// observe takes a sample, and reports whether the limit has now been tried in vain. That is when
// the latency has been clearly over the goal for more than a round trip, or the load has clearly
// fallen. Only the latter shows it near the goal, where a true queue is level too.
func (p *plateau) observe(s *sample, goal time.Duration, now time.Time) bool {
	tolerance := p.height / 32
	if s.took <= goal+goal/8 || p.overAt.IsZero() {
		p.overAt = now
	}
	switch {
	case p.height == 0:
		*p = plateau{height: s.took, seenAt: now, load: s.load, overAt: p.overAt}
	case s.took < p.height-tolerance, now.Sub(p.seenAt) > 4*s.took:
		*p = plateau{height: s.took, seenAt: now, load: s.load, overAt: now}
	case s.took < p.height+tolerance:
		p.seenAt = now
		p.load = max(p.load, s.load)
		return now.Sub(p.overAt) > s.took*3/2 || (s.waited && p.load-s.load >= max(p.load/7, 4*s.cost))
	}
	return false
}
