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
	if !s.waited && s.took <= goal-b.target/2 && w.load+backlog < w.limit {
		w.limit, w.waiting, b.climb = 0, false, 0
	}
	if need := s.took + b.target/4; !s.stalled && (s.waited || w.limit == 0) {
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
	service := time.Duration(float64(s.cost) / rate)
	if w.limit == 0 {
		w.need = goal + service
	}
	// The chunk that goes over the limit already allows for so much of the jitter.
	w.limit = int(min(rate*float64(goal-min(jitter, service)), math.MaxInt32)) + 1
}

// observeRate forgets what is older than a few round trips and a few chunks.
func (w *window) observeRate(cost int, gap, goal time.Duration) {
	const chunks = 16
	w.delivered, w.busy = w.delivered+float64(cost), w.busy+float64(gap)
	if keep := max(2*float64(goal)/w.busy, chunks*float64(cost)/w.delivered); keep < 1 {
		w.delivered, w.busy = w.delivered*keep, w.busy*keep
	}
}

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

// hopeless reports whether c, the head of the queue, has waited for room until it is
// unlikely to finish in time. The last chunk is kept while it has any chance, since
// the node would otherwise have nothing to do.
func (w *window) hopeless(c *Chunk, now time.Time) bool {
	left := c.timeLeft(now)
	return w.waiting && left < w.need && (c.next != nil || left < w.baseline.base)
}
