package lane

import (
	"math"
	"math/bits"
	"time"
)

// A kind names a lane. Each is a bit, so that a kind can also be a set of lanes.
type kind uint8

const (
	smallReads kind = 1 << iota
	smallWrites
	bulkReads
	bulkWrites

	bulk   = bulkReads | bulkWrites
	writes = smallWrites | bulkWrites
)

func (k kind) index() int { return bits.TrailingZeros8(uint8(k)) }

// A lane is the queue and the window for one kind of chunk. Node.mu guards it.
type lane struct {
	kind    kind
	queue   queue
	window  window
	latency latency

	starting bool // a goroutine has been started and has not yet looked at the queue
	shed     int  // items, since the node was made

	answered time.Time // when the latest chunk that has been answered was sent
}

// next returns the chunk that may go on the wire now, or nil. It first sheds those
// that have waited for the window until they cannot finish in time.
func (l *lane) next(now time.Time) *Chunk {
	c := l.queue.head
	for ; c != nil; c = l.queue.head {
		if c.Background && c.Context.Err() != nil { // Its goroutine has yet to withdraw it.
			l.queue.remove(c)
			c.giveBack(Withdrawn, nil)
		} else if l.window.sheds(c, now) {
			l.queue.remove(c)
			l.shed += c.Items
			c.giveBack(Shed, nil)
		} else {
			break
		}
	}
	if !l.window.admit(c != nil, l.ceiling(), now) {
		return nil
	}
	return c
}

// ceiling returns more than a server can get through in the lane's round trip. A burst of
// small calls beyond that would gain nothing on the wire, where it could bury a slow node
// before its first replies showed the overload. Large calls bound their own chunks.
func (l *lane) ceiling() int {
	const burst, perMicrosecond = 64 << 10, 256
	if l.kind&bulk != 0 || l.latency.least == 0 {
		return math.MaxInt
	}
	return burst + perMicrosecond*int(min(l.latency.least, longSilence)/time.Microsecond)
}

// observe learns from an entry that has all its replies.
func (l *lane) observe(e *entry, now time.Time) {
	if e.sentAt.After(l.answered) {
		l.answered = e.sentAt
	}
	took := max(now.Sub(e.sentAt), 1)
	change := l.latency.observe(e.sentAt, took, e.load == e.cost)
	l.window.observe(sample{change: change, took: took, budget: e.budget, cost: e.cost, waited: e.waited, load: e.load}, l.queue.cost, now)
}

// awaits reports whether p owes the lane replies, and the lane has had none to anything
// that it has sent since p last moved.
func (l *lane) awaits(p *Pipeline) bool {
	return p.kinds&l.kind != 0 && !p.idle() && !l.answered.After(p.watch.movedAt)
}
