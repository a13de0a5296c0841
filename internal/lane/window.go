package lane

import (
	"cmp"
	"math"
	"time"
)

// A window bounds the cost that a lane has on the wire, where nothing can be
// withdrawn. What does not fit waits in the queue, where it can be shed unsent.
//
// It has no limit until latency climbs above its base, which shows that a queue is
// building up at the node. By Little's law, the limit is then the rate at which the
// node answers, times the time that a chunk should take. That time is longer than the
// base, so the node is never left idle. The limit needs no true measure of cost: if
// replies are larger or commands slower than expected, the rate falls to match.
type window struct {
	load    int  // the cost on the wire
	limit   int  // 0 for none
	waiting bool // the queue has had to wait for room, and has not been empty since

	base     time.Duration // what a chunk takes when no queue delays it
	jumped   time.Duration // how much of that has come in jumps, and may be a stall's backlog
	jumpedAt time.Time
	target   time.Duration // how much queueing the callers can afford
	need     time.Duration // how much time a chunk must have left to be worth sending

	// The node has lately answered so much cost in so much time.
	delivered, busy float64
	answeredAt      time.Time
}

// A sample describes a chunk that has been answered.
type sample struct {
	took, budget time.Duration
	jump, jitter time.Duration // as the lane's latency has them
	cost         int
	waited       bool // it was sent while the queue was waiting for room
	alone        bool // the lane had nothing else on the wire
}

func (w *window) observe(s sample, now time.Time) {
	base := w.observeBase(s, now)
	target := max(noticeable, base/2)
	if slack := s.budget - base; slack > 0 {
		target = min(target, slack/4)
	}
	w.target = cmp.Or(w.target, target)
	w.target += (target - w.target) / 8
	calm := base + min(s.jitter, 2*w.target) // the most that a chunk takes with no queue
	goal := calm + w.target

	gap := now.Sub(w.answeredAt)
	w.answeredAt = now
	if !s.waited && s.took <= calm+w.target/2 && w.load < 2*w.limit {
		w.limit = 0
	}
	if w.limit == 0 && (s.jump > 0 || s.took <= calm) { // The node has not been at work all the time.
		w.delivered, w.busy = 0, 0
		return
	}
	w.observeRate(s.cost, min(gap, 2*goal), goal)
	if w.busy == 0 || w.limit == 0 && s.took <= goal {
		return
	}

	rate := w.delivered / w.busy
	w.limit = int(min(rate*float64(goal), math.MaxInt32)) + 1
	need := goal + time.Duration(float64(s.cost)/rate)
	if s.waited { // Other clients may keep the node's queue longer than the goal.
		need = max(need, s.took)
	}
	w.need = min(max(need+w.target/8, w.need-w.target/32), goal+2*w.target)
}

// observeRate forgets what is older than a few round trips and a few chunks.
func (w *window) observeRate(cost int, gap, goal time.Duration) {
	const chunks = 16
	w.delivered, w.busy = w.delivered+float64(cost), w.busy+float64(gap)
	if keep := max(2*float64(goal)/w.busy, chunks*float64(cost)/w.delivered); keep < 1 {
		w.delivered, w.busy = w.delivered*keep, w.busy*keep
	}
}

// observeBase lets the base fall with any faster chunk, and rise with a delay that less
// load would not cure. It returns the base to go by, which leaves out jumps that no
// caller could wait for.
func (w *window) observeBase(s sample, now time.Time) time.Duration {
	switch {
	case w.base == 0, s.alone && s.jump == 0 && s.took < s.budget:
		if s.took > w.base+2*w.target {
			w.limit = 0
		}
		w.base, w.jumped = s.took, 0
	case w.limit == 0 && s.jump > 0 && (w.jumped <= s.jitter || now.Sub(w.jumpedAt) > 4*s.took):
		w.base, w.jumped, w.jumpedAt = w.base+s.jump, s.jump, now
	}
	if fall := w.base - s.took; fall > 0 {
		w.base, w.jumped = s.took, max(w.jumped-fall, 0)
	}
	if w.base >= s.budget {
		return w.base - w.jumped
	}
	return w.base
}

// admit reports whether another chunk may go on the wire, if there is one.
func (w *window) admit(queued bool, now time.Time) bool {
	if w.limit > 0 && w.load == 0 && !w.waiting && now.Sub(w.answeredAt) > 2*(w.base+w.target) {
		w.limit = 0 // the lane has been idle, so the node's queue is gone
	}
	room := w.limit == 0 || w.load < w.limit
	w.waiting = queued && w.limit > 0 && (w.waiting || !room)
	return queued && room
}

// hopeless reports whether c, the head of the queue, has waited for room until it is
// unlikely to finish in time. The last chunk is kept while it has any chance, since
// the node would otherwise have nothing to do.
func (w *window) hopeless(c *Chunk, now time.Time) bool {
	left := c.timeLeft(now)
	return w.waiting && left < w.need && (c.next != nil || left < w.base)
}
