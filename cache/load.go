package cache

import (
	"time"

	"github.com/redisbatch/redisbatch"
)

// A plan is what a flight does with a key.
type plan uint8

const (
	planLease  plan = iota // lease it, load it, and fill the lease
	planStore              // load it and store it, for NoLeases
	planBypass             // load it and store nothing
	planSkip               // do not load it after all
)

// A load is one key of a flight. Only the flight's goroutine writes it once that runs,
// and others read each group of fields only from the phase that is named.
type load[K comparable, V any] struct {
	key    K
	flight *flight[K, V]

	// The table's lock guards these.
	record *record[K, V] // nil once the load is off the table
	leased bool          // it has its lease, or is yet to ask for it

	// From phaseLoading.
	plan plan

	// From phaseLoaded.
	exists bool
	row    V
	answer []byte // the row or its absence as it is stored; nil if it did not encode
	err    error

	// From when the flight is stored.
	failure error // why nothing was stored, for Refresh

	// For the flight alone.
	lease
	ttl time.Duration // of answer; 0 if it is not to be kept
}

// fail records the first reason why the load stores nothing.
func (l *load[K, V]) fail(err error) {
	if l.failure == nil {
		l.failure = err
	}
}

// fillOp returns the op that ends the load, if it needs one.
func (l *load[K, V]) fillOp(now time.Time) (redisbatch.Op, bool) {
	answered := l.answer != nil
	keep := answered && l.ttl > 0
	switch {
	case l.plan == planLease && keep:
		return redisbatch.PutIfEqual(l.name, l.entry, l.answer, l.ttl), true
	case l.plan == planLease && answered:
		return redisbatch.DeleteIfEqual(l.name, l.entry), true
	case l.plan == planLease:
		return l.releaseOp(now), true
	case l.plan != planStore:
		return redisbatch.Op{}, false
	case l.found == nil:
		return redisbatch.PutIfAbsent(l.name, l.answer, l.ttl), keep
	case keep:
		return redisbatch.Put(l.name, l.answer, l.ttl), true
	}
	return redisbatch.Delete(l.name), answered
}
