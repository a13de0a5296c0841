package lane

import (
	"cmp"
	"time"
)

// A baseline splits a lane's latency into the part that less load would not cure, such as
// distance, and a climb above it, which is a queue at the node.
type baseline struct {
	base   time.Duration // what a chunk took before the climb
	target time.Duration // how much queueing the callers can afford on top of that

	jumped time.Duration // how much of the base has come in jumps during the last round trip

	// climb adds up the rises and falls of latency. Each counts only up to a cap, so
	// one step is no climb, however high it is.
	climb     time.Duration
	climbedAt time.Time

	// These find out whether the route has grown longer while the lane has a limit.
	beforeJump time.Duration // the latency before a jump; 0 once a later chunk has been answered
	late       sample        // the heaviest of the latest chunks, if they were all over the target
	lateAt     time.Time
	quickest   sample // of the latest chunks, if they were all over the target
	quickestAt time.Time
	matched    bool // one under another load has taken as long as the quickest
}

// observe takes a sample of a lane that is limited or not. If that shows that the limit
// has lowered the load for nothing, it returns the load from before.
func (b *baseline) observe(s sample, limited bool, now time.Time) (earlierLoad int) {
	step := b.target / 4
	b.climb = min(max(b.climb+min(max(s.rise, -step), step)-s.spacing/64, 0), b.target)
	if b.climb > step {
		b.climbedAt = now
	}
	switch {
	case b.base == 0:
		b.base = s.took
	case !limited:
		b.beforeJump = 0
		b.follow(s, now)
	case b.futile(s, now):
		b.base, earlierLoad = s.took, b.late.load
	case b.level(s, now):
		b.base, earlierLoad = b.quickest.took, s.load+s.cost
	case s.jump && s.rise > b.target:
		b.beforeJump = cmp.Or(b.beforeJump, s.took-s.rise)
	case b.beforeJump != 0 && !s.stalled:
		if longer := s.took - b.beforeJump; longer > b.target && s.took < s.budget { // It was no stall.
			b.base += longer
		}
		b.beforeJump = 0
	}
	if fall := b.base - s.took; fall > 0 {
		b.base, b.jumped = s.took, max(b.jumped-fall, 0)
	}

	target := max(noticeable, b.base/2)
	if slack := s.budget - b.base; slack > 0 {
		target = min(target, slack/4)
	}
	b.target = cmp.Or(b.target, target)
	b.target += (target - b.target) / 8
	return earlierLoad
}

// follow raises the base of a lane with no limit to a latency that has jumped or is level.
func (b *baseline) follow(s sample, now time.Time) {
	if !s.stalled {
		b.jumped = 0
	}
	switch affordable := s.took < s.budget-b.target/2; {
	case s.jump && affordable && b.climb <= b.target*3/4:
		b.base, b.jumped = s.took, b.jumped+s.took-b.base
	case s.rise > b.jumped/4 && s.rise < b.jumped: // It goes on rising, so the jumps were the start of a climb.
		b.base, b.jumped = max(b.base-b.jumped, 1), 0
	case affordable && now.Sub(b.climbedAt) > 4*s.took:
		b.base = max(b.base, s.took)
	}
}

// overloaded reports whether s, which should have taken goal at most, shows a growing
// queue. Replies that come in bunches hide a climb, so one that is far over counts too.
func (b *baseline) overloaded(s sample, goal time.Duration) bool {
	return s.took > goal && b.climb > b.target*3/5 || s.took > goal+b.target && s.rise > 0 && !s.stalled
}

// futile reports whether the load has fallen by a quarter, or to one chunk, and the
// latency has stayed over the target. The delay is then the route's, not a queue's.
func (b *baseline) futile(s sample, now time.Time) bool {
	switch first := &b.late; {
	case s.took <= b.base+b.target || s.took >= s.budget-b.target:
		first.took = 0
	case first.took == 0, s.stalled, s.load > first.load, s.took < first.took-first.took/8:
		b.late, b.lateAt = s, now
	case s.load == s.cost:
		return now.Sub(b.lateAt) > longSilence
	default:
		return s.waited && first.load > 4*s.cost && 4*s.load <= 3*first.load && now.Sub(b.lateAt) > 2*s.took
	}
	return false
}

// level reports whether the latency has stayed over the target for a round trip, and has been the
// same under different loads. A queue would not do that. Unlike futile, it works where the load
// is too few chunks to fall by a quarter.
func (b *baseline) level(s sample, now time.Time) bool {
	tolerance, since := s.took/50, now.Sub(b.quickestAt)
	switch first := &b.quickest; {
	case s.took <= b.base+b.target:
		first.took = 0
	case first.took == 0, s.took < first.took-tolerance, since > 6*s.took:
		b.quickest, b.quickestAt, b.matched = s, now, false
	default:
		matched := b.matched || s.took <= first.took+tolerance && s.took < s.budget && s.load != first.load
		b.matched = matched && since <= s.took
		return matched && since > s.took
	}
	return false
}
