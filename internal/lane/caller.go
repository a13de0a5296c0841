package lane

import (
	"sync/atomic"
	"time"
)

// maxLoneCalls is the most calls that may be running for one to do its own I/O. With
// more, sharing pipelines saves more than goroutines cost.
const maxLoneCalls = 2

// A Caller is the goroutine of one call, as its chunks know it. This file alone decides
// whether that goroutine does the call's I/O itself, which saves two goroutine
// switches for each node: half the time of a small call.
type Caller struct {
	// C has a token after any chunk has come back, so no return can go unnoticed. It
	// may also have one for nothing.
	C chan struct{}

	underWay atomic.Int32 // chunks

	until  time.Time // how long it may do I/O, deaf to its context; zero if it may not
	unread []unread
	next   int // in unread
}

// An unread is a chunk that the caller has written itself. It is known by its position,
// since the chunk may have come back and been reused by the time it is read for.
type unread struct {
	conn     *conn
	position int
}

// NewCaller returns a Caller with no chunk under way.
func NewCaller() *Caller { return &Caller{C: make(chan struct{}, 1)} }

func (k *Caller) wake() {
	k.underWay.Add(-1)
	select {
	case k.C <- struct{}{}:
	default:
	}
}

// Offer offers the goroutine for the I/O of the chunks that it submits next. It must
// then call [Caller.Read] until that reports false. running is the number of the
// Client's calls, and deadline is that of this one, or zero.
func (k *Caller) Offer(running int, deadline time.Time) {
	if running > maxLoneCalls || k.underWay.Load() > 0 {
		return
	}
	now := time.Now()
	k.until = now.Add(tick)
	if !deadline.IsZero() {
		k.Limit(now.Add(deadline.Sub(now) / 4))
	}
}

// Limit ends the offer at t, if that is sooner: the caller has something else to do then.
func (k *Caller) Limit(t time.Time) {
	if t.Before(k.until) {
		k.until = t
	}
}

// claim returns the connection on which the caller should write c itself, or nil. c
// has just been queued, and p is nil for a Sender. It needs Node.mu held.
func (k *Caller) claim(p *pool, c *Chunk, now time.Time) *conn {
	l := c.lane
	if p == nil || k.until.IsZero() || c.OneOfSeveral {
		return nil
	}
	// A timer that is due at another moment than the watchdog's slows every small call. So the
	// socket's deadline falls on the next tick, and the calls until then share it.
	k.Limit(p.node.watchdog.tickedAt.Add(tick))
	if !now.Before(k.until) || l.queue.tail != c || l.next(now) != c {
		return nil
	}
	if conn := p.pick(l, now); conn != nil && conn.idle() && conn.socket.CanPause(len(c.Request)) {
		k.unread = append(k.unread, unread{conn, conn.dropped + len(conn.entries)})
		return conn
	}
	return nil
}

// Read reads some replies to the next chunk that the caller has written itself, and
// reports whether there was one. The chunk's Back says whether it is done. The nodes take
// turns, so replies are decoded while the servers still work on the rest. A slow node is
// left to a goroutine, so that it holds up no other.
func (k *Caller) Read() bool {
	if k.next == len(k.unread) {
		clear(k.unread)
		k.until = time.Time{}
		k.unread = k.unread[:0]
		k.next = 0
		return false
	}
	next := k.unread[k.next]
	k.next++
	if next.conn.readFor(next.position, k.until) {
		k.unread = append(k.unread, next)
	}
	return true
}
