package track

import (
	"math"
	"sync/atomic"
	"time"

	"github.com/redisbatch/redisbatch/internal/wire"
)

// A contact is a stretch of time in which one connection has reported every
// change on its node. A nil one covers no time.
type contact struct {
	began time.Time
	lasts atomic.Int64 // Nanoseconds from began; negative while it covers no time.
}

func newContact() *contact {
	c := &contact{began: time.Now()}
	c.end()
	return c
}

func (c *contact) covers(now time.Time) bool {
	return c != nil && int64(now.Sub(c.began)) < c.lasts.Load()
}

// extend has c cover the time until then. Tracker.mu is held.
func (c *contact) extend(until time.Time) {
	c.lasts.Store(max(c.lasts.Load(), int64(until.Sub(c.began))))
}

func (c *contact) end() {
	if c != nil {
		c.lasts.Store(math.MinInt64)
	}
}

// A term is a stretch of time in which every write to some slots has gone to the
// same nodes. A slot never gets a term back that it has lost.
type term struct {
	owner  *contact
	target *contact // Of a migration under way, or nil.
}

// terms has each slot's term, or nil if no Watch of it is valid.
type terms [wire.NumSlots]atomic.Pointer[term]

// set replaces each term that differs from termOf's. One without an owner is none.
func (t *terms) set(termOf func(slot int) term) {
	var shared *term // by a run of slots
	for slot := range t {
		want := termOf(slot)
		switch old := t[slot].Load(); {
		case want.owner == nil:
			t[slot].Store(nil)
		case old == nil || *old != want:
			if shared == nil || *shared != want {
				shared = new(want)
			}
			t[slot].Store(shared)
		}
	}
}

// A Watch is one slot's term at some moment. The zero Watch is never valid.
type Watch struct {
	slot *atomic.Pointer[term]
	term *term
}

// Valid reports whether the term still lasts, and its nodes have been heard from.
func (w Watch) Valid(now time.Time) bool {
	t := w.term
	return t != nil && w.slot.Load() == t && t.owner.covers(now) && (t.target == nil || t.target.covers(now))
}
