package lane

import (
	"slices"
	"time"
)

// A hold has the chunks that are better off unsent while a node is in trouble, or is catching up
// after it. They can then still go to another connection or node, or fail as never sent.
// Node.mu guards it.
type hold struct {
	node  *Node
	queue queue // of all the lanes, so that they leave in the order in which they came

	overdue [4]time.Time // by lane: since when its replies are missing; zero if they are not

	roundTrip time.Duration // of a handshake, until a chunk has been answered

	backlog backlog
	full    bool // the backlog keeps some chunks waiting, which a new one must not overtake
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
	switch since := h.overdue[l.kind.index()]; {
	case !since.IsZero() && c.canWait(now, now.Sub(since), max(l.latency.usual, l.latency.last)):
		return true
	case h.roundTrip > 0 && c.timeLeft(now) < min(h.roundTrip, c.timeLeft(c.Began))/8:
		return true // It has used up its time on the handshake. A reply may yet show that the route is shorter by now.
	case !h.backlog.exists():
		return false
	case l.kind&bulk != 0:
		// It would take half of the node's time from small calls that have little left. But
		// a node can block writes alone, so a read does not wait for those.
		return h.owes(smallReads) || c.Writes && h.owes(smallWrites)
	case h.backlog.answers < timed:
		return !h.node.Suspect() && h.busy() && c.canWait(now, 0, l.latency.usual)
	}
	// While the node has work for longer than any round trip, a chunk loses nothing by waiting here
	// and not there. And one that would be answered too late would only delay those behind it.
	wait, lanes := h.backlog.lasts(&h.node.lanes), &h.node.lanes
	h.full = h.full || wait > max(longestRoute, 2*lanes[0].latency.least, 2*lanes[1].latency.least)
	return h.full || wait > c.timeLeft(now)
}

// busy reports whether small chunks are on the wire.
func (h *hold) busy() bool { return h.node.lanes[0].window.load+h.node.lanes[1].window.load > 0 }

// owes reports whether a pipeline of the given kinds awaits replies to what was sent before a stall ended.
func (h *hold) owes(kinds kind) bool {
	return slices.ContainsFunc(h.node.pipelines, func(p *Pipeline) bool {
		return p.kinds&kinds != 0 && p.flow == flowing && p.dropped+p.first < p.backlogEnd
	})
}

// connected takes the round trip of a handshake, and looks again at the chunks that have waited for it.
func (h *hold) connected(roundTrip time.Duration, now time.Time) {
	h.roundTrip = roundTrip
	for i := range h.node.lanes {
		l := &h.node.lanes[i]
		l.queue.take(func(c *Chunk) bool { return h.keeps(c, l, now) }, h.queue.push)
	}
}

// stalled notes that the node is silent, so that all it has been sent is a backlog.
func (h *hold) stalled(now time.Time) {
	h.backlog.silentAt = now
	for _, p := range h.node.pipelines {
		p.backlogEnd = p.dropped + len(p.entries)
	}
}

// release queues the chunks that need not or cannot wait any longer. A node that is slow to catch
// up is overloaded, and is then left to the windows.
func (h *hold) release(now time.Time) {
	n := h.node
	if h.full = false; now.Sub(h.backlog.silentAt) > memory {
		h.backlog = backlog{}
	}
	h.queue.take(func(c *Chunk) bool { return !h.keeps(c, n.laneOf(c), now) }, func(c *Chunk) { n.laneOf(c).queue.push(c) })
	if h.queue.head == nil && !h.owes(^bulk) {
		h.backlog = backlog{}
	}
}

// answered notes that chunks of the given kinds have all their replies, and the cost of
// the small ones. A release looks at every chunk, so most are left to the watchdog's tick.
func (h *hold) answered(kinds kind, smallCost int, now time.Time) {
	changed := h.roundTrip > 0
	h.roundTrip = 0
	for i := range h.overdue {
		if kinds&(1<<i) != 0 && !h.overdue[i].IsZero() {
			h.overdue[i], changed = time.Time{}, true
		}
	}
	if h.backlog.exists() && smallCost > 0 {
		h.backlog.observe(kinds, smallCost, now)
		changed = changed || h.backlog.answers == timed || !h.busy()
	}
	if changed {
		h.release(now)
	}
}
