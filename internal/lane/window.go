package lane

import (
	"cmp"
	"math"
	"time"
)

// A window bounds the cost that a lane has on the wire, where nothing can be
// withdrawn. What does not fit waits in the queue, where it can be shed unsent.
//
// It has no limit until latency climbs above its [baseline], which shows that a queue is
// building up at the node. By Little's law, the limit is then the rate at which the node
// answers, times the time that a chunk should take. That time is longer than with no
// queue, so the node is never left idle. The limit needs no true measure of cost: if
// replies are larger or commands slower than expected, the rate falls to match.
type window struct {
	load    int           // the cost on the wire
	limit   int           // 0 for none
	waiting bool          // the queue has had to wait for room, and has not been empty since
	need    time.Duration // how much time a chunk must have left to be worth sending

	baseline baseline

	// The node has lately answered so much cost in so much time.
	delivered, busy float64
	answeredAt      time.Time
	service         time.Duration // of one chunk, at that rate

	shedAt time.Time     // when a chunk was last shed
	margin time.Duration // on top of need; it grows as more is shed, so a brief overload sheds no more than it must
}

// A sample describes a chunk that has been answered.
type sample struct {
	change
	took, budget time.Duration
	cost         int
	load         int  // the lane's, once the chunk had been sent
	waited       bool // it was sent while the queue was waiting for room
}

// observe takes a sample. backlog is the cost that is in the lane's queue.
func (w *window) observe(s sample, backlog int, now time.Time) {
	// The clock is read before the lock is taken, so now can run backwards. A negative gap
	// would give a negative limit, which admits nothing and so is never corrected.
	if now.Before(w.answeredAt) {
		now = w.answeredAt
	}
	b, gap := &w.baseline, now.Sub(w.answeredAt)
	w.answeredAt = now
	if load := b.observe(s, w.limit > 0, now); load > 0 { // The limit was cut for nothing, so the earlier rate holds.
		w.delivered, w.busy = float64(load), float64(s.took)
	}
	jitter := min(s.jitter, 2*b.target)
	goal := b.base + jitter + b.target

	// Lifting the limit sends all that is queued, so that must fit too.
	if !s.waited && s.took <= goal-b.target/2 && w.load+backlog < w.limit && !w.shedding(now) {
		w.limit, w.waiting, b.climb = 0, false, 0
	}
	// A chunk that was sent before the limit took hold says nothing of those that follow.
	if need := s.took + b.target/4; !s.stalled && (w.limit == 0 || s.waited && s.load <= 2*(w.limit+s.cost)) {
		w.need = max(need, w.need-(w.need-need)/32)
	}
	if w.limit == 0 && (s.jump || s.took <= b.base+jitter) { // The node has not been at work all the time.
		w.delivered, w.busy = 0, 0
		return
	}
	if b.beforeJump != 0 { // A stall says nothing of the rate.
		return
	}
	w.observeRate(s.cost, min(gap, 2*goal), goal)
	if w.busy == 0 || w.limit == 0 && !b.overloaded(s, goal) {
		return
	}

	rate := w.delivered / w.busy
	w.service = time.Duration(float64(s.cost) / rate)
	if w.limit == 0 {
		w.need = goal + w.service
	}
	// Half of the callers' time costs them nothing, and allows for a base that is too low.
	goal = max(goal, min(s.budget, longSilence)/2)
	// The chunk that goes over the limit already allows for so much of the jitter.
	w.limit = int(min(rate*float64(goal-min(jitter, w.service)), math.MaxInt32)) + 1
}

// observeRate forgets what is older than a few round trips and a few chunks.
func (w *window) observeRate(cost int, gap, goal time.Duration) {
	const chunks = 16
	w.delivered, w.busy = w.delivered+float64(cost), w.busy+float64(gap)
	if keep := max(2*float64(goal)/w.busy, chunks*float64(cost)/w.delivered); keep < 1 {
		w.delivered, w.busy = w.delivered*keep, w.busy*keep
	}
}

// shedding reports whether a chunk has been shed within the last few round trips.
func (w *window) shedding(now time.Time) bool { return now.Sub(w.shedAt) < 2*w.need }

// admit reports whether another chunk may go on the wire, if one is queued. ceiling
// stands in for the limit while there is none.
func (w *window) admit(queued bool, ceiling int, now time.Time) bool {
	if b := &w.baseline; w.limit > 0 && w.load == 0 && !w.waiting && now.Sub(w.answeredAt) > 2*(b.base+b.target) {
		w.limit = 0 // The lane has been idle, so the node's queue is gone.
	}
	room := w.load < cmp.Or(w.limit, ceiling)
	w.waiting = queued && (w.waiting || !room)
	return queued && room
}

// sheds reports whether c, the head of the queue, must be shed, and counts it as shed if so.
// That is when it has waited for room until it is unlikely to finish in time. The last
// chunk is kept while it has any chance, since the node would otherwise have nothing to do.
func (w *window) sheds(c *Chunk, now time.Time) bool {
	if !w.waiting {
		return false
	}
	if !w.shedding(now) {
		w.margin = 0
	}
	left, spare := c.timeLeft(now), max(c.budget()-w.need, 0)
	if left >= w.need+min(w.margin, spare/4*3) || c.next == nil && left >= w.baseline.base {
		return false
	}
	// Shedding starts only while replies flow. If they have stopped, the node has stalled or the
	// route has grown longer, and neither is a queue.
	if w.limit > 0 && !w.shedding(now) && now.Sub(w.answeredAt) > max(tick, 4*w.service) {
		w.limit, w.waiting = 0, false
		return false
	}
	w.shedAt, w.margin = now, w.margin+w.service/8
	return true
}
