package lane

import (
	"cmp"
	"time"
)

// A queue at the node of under minTarget is noise. One of ample keeps the node busy whatever the
// noise, and a longer one only makes the limit slower to act.
const minTarget, ample = 3 * tick, 10 * tick

// A baseline splits a lane's latency into the part that less load would not cure, such as
// distance, and a climb above it, which is a queue at the node.
type baseline struct {
	base   time.Duration // what a chunk took before the climb
	target time.Duration // how much queueing the callers can afford on top of that

	// climb adds up the rises and falls of latency, up to the target. That takes three rises
	// at least, since a stall shows as one and a longer route as two.
	climb     time.Duration
	climbedAt time.Time

	plateau plateau
}

// observe takes a sample of a lane that is limited or not. It reports whether that shows
// that the limit has lowered the load for nothing.
func (b *baseline) observe(s *sample, limited bool, now time.Time) (futile bool) {
	step := b.target * 3 / 8
	b.climb = min(max(b.climb+min(max(s.rise, -step), step), 0), b.target)
	if b.climb > step {
		b.climbedAt = now
	}
	switch {
	case b.base == 0:
		b.base = s.took
	case !limited: // The base follows a latency that has jumped or is level.
		if s.took < s.budget && (s.jump || now.Sub(b.climbedAt) > 2*s.took) {
			b.base = s.took
		}
	case s.took <= b.base+b.target/2 || s.took > s.budget/8*7:
		b.plateau = plateau{overAt: now}
	case b.plateau.observe(s, b.goal(s), now):
		b.base = b.plateau.height
		b.plateau = plateau{overAt: now}
		futile = true
	}
	b.base = min(b.base, s.took)

	target := max(minTarget, b.base/8, min(s.budget/5, ample))
	if slack := s.budget - b.base; slack > 0 {
		target = min(target, slack/4*3)
	}
	b.target = min(cmp.Or(b.target, target), target+target/2)
	b.target += (target - b.target) / 8
	return futile
}

// overloaded reports whether s shows a growing queue.
func (b *baseline) overloaded(s *sample) bool {
	return s.took > b.base+b.target && b.climb > b.target-b.target/32
}

// goal returns how long a chunk like s should take under a limit. Much of the callers' time
// costs them nothing, and allows for a base that is too low.
func (b *baseline) goal(s *sample) time.Duration {
	return max(b.base+b.target, min(s.budget/8*5, ample))
}
