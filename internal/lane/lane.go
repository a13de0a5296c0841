package lane

import (
	"math"
	"time"
)

// A kind names a lane. Each is a bit, so that a kind can also be a set of lanes.
type kind uint8

const (
	reads kind = 1 << iota
	writes
	commands
	bulkReads
	bulkWrites
	numLanes = iota

	bulk     = bulkReads | bulkWrites
	pausable = writes | commands | bulkWrites
)

// A lane is the queue and the window for one kind of chunk. Node.mu guards it.
type lane struct {
	kind    kind
	queue   queue
	window  window
	latency latency

	// While replies are overdue, the chunks that can afford it wait in deferred. Unsent,
	// they can still go to another connection or node, or fail with no effect.
	deferred queue
	overdue  time.Duration // how long replies have been missing; 0 while they come

	connectedAt time.Time     // when a dial last ended its wait; zero once it has had a reply since
	roundTrip   time.Duration // as it was known then

	answered time.Time // when the latest chunk that has been answered was sent
	itemSize int       // about the median of the bytes in an item's reply
	mostCost int       // that a Sender's next pipeline may have; 0 for the usual
	starting bool      // a goroutine has been started and has not yet looked at the queue
	shed     int       // items, since the node was made
}

func (l *lane) push(c *Chunk, now time.Time) {
	if l.defers(c, now) {
		l.deferred.push(c)
	} else {
		l.queue.push(c)
	}
}

// defers reports whether c should stay unsent for another tick.
//
// A chunk that has waited for a dial until it has less than a round trip left would only delay
// those behind it. It is not shed, since the first reply may show that the route is now shorter.
//
// A silence may mean that the node has become more distant, so a chunk keeps enough time for
// any route, and a hasty one goes at once. But once a near node has been silent for longer
// than a write's whole budget, that write is better off Failed than Unknown.
func (l *lane) defers(c *Chunk, now time.Time) bool {
	if c.QueuedAt.Before(l.connectedAt) && c.timeLeft(now) < l.roundTrip {
		return true
	}
	if l.overdue == 0 {
		return false
	}
	latency := max(l.latency.usual, l.latency.last)
	hopeless := c.Writes && latency < tick && l.overdue >= c.budget()
	return hopeless || c.timeLeft(now)-tick > max(probeInterval, 4*latency)
}

// connected notes that a dial has succeeded, and how long it took. That is two round trips at least,
// which bounds one also if the lane's earlier chunks were all slow to run.
func (l *lane) connected(took time.Duration, now time.Time) {
	if l.window.load == 0 {
		l.connectedAt = now
		l.roundTrip = min(l.latency.least, took/2)
		l.queue.take(func(c *Chunk) bool { return l.defers(c, now) }, l.deferred.push)
	}
}

// setOverdue also queues the deferred chunks that need not or cannot wait any longer.
func (l *lane) setOverdue(overdue time.Duration, now time.Time) {
	l.overdue = overdue
	l.deferred.take(func(c *Chunk) bool { return !l.defers(c, now) }, l.queue.push)
}

// drain gives back the unsent chunks that meet a condition.
func (l *lane) drain(outcome Outcome, err error, condition func(*Chunk) bool) {
	giveBack := func(c *Chunk) { c.giveBack(outcome, err) }
	l.queue.take(condition, giveBack)
	l.deferred.take(condition, giveBack)
}

// next returns the chunk that may go on the wire now, or nil. It first sheds those
// that have waited for the window until they cannot finish in time. A context can end
// while the lock is held, so a second call may give another answer.
func (l *lane) next(now time.Time) *Chunk {
	for c := l.queue.head; c != nil; c = l.queue.head {
		switch {
		case c.Background && c.Context.Err() != nil: // Its goroutine has yet to withdraw it.
			l.queue.remove(c)
			c.giveBack(Withdrawn, nil)
		case l.window.sheds(c, now):
			l.queue.remove(c)
			l.shed += c.Items
			c.giveBack(Shed, nil)
		case l.window.admit(l.ceiling(), now):
			return c
		default:
			return nil
		}
	}
	l.window.waiting = false
	return nil
}

// ceiling returns more than a server can get through in the lane's round trip. A burst of
// small calls beyond that would gain nothing on the wire, where it could bury a slow node
// before its first replies showed the overload. Large calls bound their own chunks.
func (l *lane) ceiling() int {
	const perMicrosecond = 256
	if l.kind&bulk != 0 || l.latency.least == 0 {
		return math.MaxInt
	}
	return smallBytes + perMicrosecond*int(min(l.latency.least, longSilence)/time.Microsecond)
}

// observe learns from an entry that has all its replies.
func (l *lane) observe(e *entry, now time.Time) {
	if e.sentAt.After(l.answered) {
		l.answered = e.sentAt
	}
	s := e.sample
	s.took = max(now.Sub(e.sentAt), 1)
	s.change = l.latency.observe(e.sentAt, s.took, s.load == s.cost)
	l.window.observe(&s, l.queue.cost, now)
	l.connectedAt = time.Time{}
	l.setOverdue(0, now)
}

// awaits reports whether p owes the lane replies, and the lane has had none to anything
// that it has sent since p last moved.
func (l *lane) awaits(p *Pipeline) bool {
	return p.kinds&l.kind != 0 && !p.idle() && !l.answered.After(p.watch.movedAt)
}
