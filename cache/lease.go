package cache

import (
	"time"

	"github.com/redisbatch/redisbatch"
)

// A lease is a flight's claim on one key in Redis.
type lease struct {
	name  string
	found []byte    // what it replaces; nil for nothing
	entry []byte    // what the key holds while it is leased
	until time.Time // when it runs out

	old     []byte    // the answer that a reload carries, and puts back if it fails; may be nil
	expires time.Time // of old; zero for never
}

// carry has the lease keep e, the answer that was found at the time at with ttl left.
func (l *lease) carry(e *entry, at time.Time, ttl time.Duration) {
	l.old = withoutReload(l.found)
	switch {
	case e.expires != 0:
		l.expires = time.UnixMilli(int64(e.expires))
	case ttl > 0:
		l.expires = at.Add(ttl)
	}
}

// takeOp returns the op that takes the lease for at least ttl from now. bare is the
// entry of a lease that carries nothing.
func (l *lease) takeOp(bare []byte, now time.Time, ttl time.Duration) redisbatch.Op {
	l.entry = bare
	l.until = now.Add(ttl)
	if l.old != nil {
		var expires unixMilli
		switch {
		case l.expires.IsZero():
			ttl = 0
		case l.expires.After(l.until):
			ttl = l.expires.Sub(now)
		default:
			expires = milli(l.expires) // The lease outlives the answer.
		}
		l.entry = withReload(l.old, token(bare[len(leasePrefix):]), milli(l.until), expires)
	}
	if l.found == nil {
		return redisbatch.PutIfAbsent(l.name, l.entry, ttl)
	}
	return redisbatch.PutIfEqual(l.name, l.found, l.entry, ttl)
}

// releaseOp returns the op that gives the lease up, and puts back what it carried.
func (l *lease) releaseOp(now time.Time) redisbatch.Op {
	switch {
	case l.old != nil && l.expires.IsZero():
		return redisbatch.PutIfEqual(l.name, l.entry, l.old, 0)
	case l.old != nil && l.expires.After(now):
		return redisbatch.PutIfEqual(l.name, l.entry, l.old, l.expires.Sub(now))
	}
	return redisbatch.DeleteIfEqual(l.name, l.entry)
}
