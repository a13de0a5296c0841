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
//
// A climb may be only a burst, in which a plain client would lose nothing. So the limit
// errs on the high side until several chunks have had to be shed.
type window struct {
	load    int           // the cost on the wire
	limit   int           // 0 for none
	waiting bool          // the queue has had to wait for room, and has not been empty since
	need    time.Duration // how much time a chunk must have left to be worth sending

	baseline baseline

	rate       rate // over a few round trips, without the time in which the node was idle
	recent     rate // over the last few chunks
	answeredAt time.Time
	service    time.Duration // of one chunk, at the rate that the limit is for

	shed   float64   // chunks, since the last pause in shedding; it fades with each that meets no queue
	shedAt time.Time // when one last was
}

// A sample describes a chunk that has been answered.
type sample struct {
	change
	took, budget time.Duration
	cost         int
	load         int  // the lane's, once the chunk had been sent
	waited       bool // it was sent while the queue was waiting for room
}

// sure is how many chunks must have been shed of late for an overload to count as lasting.
const sure = 7

// observe takes a sample. backlog is the cost that is in the lane's queue.
func (w *window) observe(s *sample, backlog int, now time.Time) {
	// The clock is read before the lock is taken, so now can run backwards. A negative gap
	// would give a negative limit, which admits nothing and so is never corrected.
	if now.Before(w.answeredAt) {
		now = w.answeredAt
	}
	b := &w.baseline
	gap := now.Sub(w.answeredAt)
	shed := w.shedLately(now)
	w.answeredAt = now
	w.recent = w.recent.fade(0.75).plus(s.cost, gap)
	if b.observe(s, w.limit > 0, now) { // The rate was the limit's, not the node's.
		w.rate = rate{}.plus(s.load+s.cost, s.took)
	}
	queueing := s.took - b.base

	if !s.waited && queueing <= b.target { // Or else a low limit could shed just enough to keep itself.
		w.shed -= w.shed / 16
	}
	// Lifting the limit sends all that is queued, so that must fit too.
	if queueing <= b.target && w.load+backlog < w.limit && shed == 0 {
		w.limit = 0
		b.climb = 0
	}
	// A chunk that was sent before the limit took hold says nothing of those that follow.
	if !s.stalled && (w.limit == 0 || (s.waited && s.load <= 2*(w.limit+s.cost))) {
		w.need = max(s.took, w.need-(w.need-s.took)/4)
	}
	switch {
	case w.limit == 0 && (s.jump || queueing == 0): // The node has not been at work all the time.
		w.rate = rate{}
		return
	case s.jump: // A stall or a longer route is no work of the node's.
		gap = min(gap, w.service)
	case w.limit > 0 && s.stalled && gap < w.service/32: // Replies that come at once were held up, while the node did work.
		gap = w.service
	case w.limit > 0: // If idle time counted in full, a low limit would lower the rate, and that the limit.
		gap = min(gap, queueing+w.service/2)
	}
	w.observeRate(s.cost, gap)
	// The lane's ceiling can keep latency from climbing. The overload then shows in what is shed.
	if w.rate.time > 0 && (w.limit > 0 || b.overloaded(s) || shed >= sure) {
		w.setLimit(s, shed >= sure)
	}
}

// observeRate forgets what is older than a few round trips and a few chunks.
func (w *window) observeRate(cost int, gap time.Duration) {
	const chunks = 24
	w.rate = w.rate.plus(cost, gap)
	w.rate = w.rate.fade(min(max(2*float64(w.baseline.base+w.baseline.target)/w.rate.time, chunks*float64(cost)/w.rate.cost), 1))
}

// setLimit sets the limit by the rate, after a sample of an overload that is lasting or not.
func (w *window) setLimit(s *sample, lasting bool) {
	b := &w.baseline
	if !lasting { // The node has at least answered all that was ahead of this chunk while it waited.
		w.rate.cost = max(w.rate.cost, w.rate.time*float64(s.load)/float64(s.took))
	}
	if w.limit == 0 {
		w.need = min(b.base+b.target, s.budget)
	}
	rate := w.rate.perNanosecond()
	if !lasting && s.took < b.goal(s) { // The climb may be a longer route, whose pause in the replies has lowered the rate.
		rate = max(rate, min(w.recent.perNanosecond(), rate*1.5))
	}
	w.service = time.Duration(float64(s.cost) / rate)

	// The last chunk goes over the limit, and must still meet the goal.
	goal := b.goal(s) - w.service*3/2 - min(s.jitter, w.service)
	if !lasting {
		goal += 2 * w.service
	}
	w.limit = int(min(rate*float64(max(goal, 0)), math.MaxInt32)) + 1
}

// shedLately returns how many chunks have been shed with no more than a few round trips between them.
func (w *window) shedLately(now time.Time) float64 {
	if now.Sub(w.shedAt) > 6*w.need {
		w.shed = 0
	}
	return w.shed
}

// admit reports whether another chunk may go on the wire. ceiling
// stands in for the limit while there is none.
func (w *window) admit(ceiling int, now time.Time) bool {
	if b := &w.baseline; w.limit > 0 && w.load == 0 && !w.waiting && now.Sub(w.answeredAt) > 4*(b.base+b.target) {
		w.limit = 0 // The lane has been idle, so the node's queue is gone.
	}
	room := w.load < cmp.Or(w.limit, ceiling)
	w.waiting = w.waiting || !room
	return room
}

// sheds reports whether c, the head of the queue, must be shed, and counts it as shed if so.
// That is when it has waited for room until it is unlikely to finish in time. The margin
// grows as more is shed, so a brief overload sheds no more than it must. The last chunk
// is kept while it has any chance, since the node would otherwise have nothing to do.
func (w *window) sheds(c *Chunk, now time.Time) bool {
	if !w.waiting {
		return false
	}
	left := c.timeLeft(now)
	margin := min(time.Duration(w.shedLately(now))*w.service/5, max(c.budget()-w.need, 0)/2, minTarget)
	if left >= w.need+margin || (c.next == nil && left >= w.baseline.base) {
		return false
	}
	w.shed++
	w.shedAt = now
	return true
}
