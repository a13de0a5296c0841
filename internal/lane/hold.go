package lane

import "time"

// A hold has the chunks that are better off unsent while a node is in trouble. They can
// then still go to another connection or node, or fail as never sent. Node.mu guards it.
type hold struct {
	node  *Node
	queue queue // of all the lanes, so that they leave in the order in which they came

	overdue [4]time.Time // by lane: since when its replies are missing; zero if they are not
}

// push queues c in its lane l, unless it must be held.
func (h *hold) push(c *Chunk, l *lane, now time.Time) {
	if h.keeps(c, l, now) {
		h.queue.push(c)
	} else {
		l.queue.push(c)
	}
}

func (h *hold) keeps(c *Chunk, l *lane, now time.Time) bool {
	since := h.overdue[l.kind.index()]
	return !since.IsZero() && c.canWait(now, now.Sub(since), max(l.latency.usual, l.latency.last))
}

// release queues the chunks that need not or cannot wait any longer.
func (h *hold) release(now time.Time) {
	n := h.node
	h.queue.take(func(c *Chunk) bool { return !h.keeps(c, n.laneOf(c), now) }, func(c *Chunk) { n.laneOf(c).queue.push(c) })
}

// answered notes that chunks of the given kinds have all their replies.
func (h *hold) answered(kinds kind, now time.Time) {
	changed := false
	for i := range h.overdue {
		if kinds&(1<<i) != 0 && !h.overdue[i].IsZero() {
			h.overdue[i], changed = time.Time{}, true
		}
	}
	if changed {
		h.release(now)
	}
}
