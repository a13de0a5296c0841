package track

import (
	"math"
	"sync/atomic"
	"time"
)

// A contact is a stretch of time in which one connection has reported every
// change on its node.
type contact struct {
	began time.Time
	lasts atomic.Int64 // nanoseconds from began; negative while it does not hold
}

func newContact() *contact {
	c := &contact{began: time.Now()}
	c.end()
	return c
}

func (c *contact) holds(now time.Time) bool { return int64(now.Sub(c.began)) < c.lasts.Load() }

// extend has c hold until then at least. Tracker.mu is held.
func (c *contact) extend(until time.Time) {
	c.lasts.Store(max(c.lasts.Load(), int64(until.Sub(c.began))))
}

func (c *contact) end() { c.lasts.Store(math.MinInt64) }

// A term is a stretch of time in which every write to some slots has gone to the
// same nodes. A slot never gets a term back that it has lost.
type term struct {
	owner  *contact
	target *contact // of a migration under way, or nil
}

// A Watch is one slot's term at some moment. The zero Watch is never valid.
type Watch struct {
	slot *atomic.Pointer[term]
	term *term
}

// Valid reports whether the term still lasts, and its nodes have been heard from.
func (w Watch) Valid(now time.Time) bool {
	t := w.term
	return t != nil && w.slot.Load() == t && t.owner.holds(now) && (t.target == nil || t.target.holds(now))
}
