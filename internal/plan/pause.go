package plan

import (
	"slices"
	"time"

	"github.com/redisbatch/redisbatch/internal/topology"
)

// A Pause holds items that are to be planned again after a while.
type Pause struct {
	Items Queue
	Node  *topology.Node
	Cause error // of the first item

	length time.Duration
	until  time.Time // zero while items may still join
}

// Pauses are those of one call.
type Pauses []Pause

// Add pauses item i, which n has failed.
func (ps *Pauses) Add(b *Batch, i int, length time.Duration, n *topology.Node, cause error) {
	for p := len(*ps) - 1; p >= 0 && (*ps)[p].until.IsZero(); p-- {
		if open := &(*ps)[p]; open.Node == n && open.length == length {
			b.Push(&open.Items, i)
			return
		}
	}
	pause := Pause{Node: n, Cause: cause, length: length}
	b.Push(&pause.Items, i)
	*ps = append(*ps, pause)
}

// NextEnd starts the new pauses, and returns when the first ends, or zero for never.
func (ps Pauses) NextEnd() (at time.Time) {
	for p := range ps {
		if ps[p].until.IsZero() {
			ps[p].until = time.Now().Add(ps[p].length)
		}
		at = Earlier(at, ps[p].until)
	}
	return at
}

// End unplans the items of the pauses that are over, or of all.
func (ps *Pauses) End(b *Batch, all bool) {
	*ps = slices.DeleteFunc(*ps, func(p Pause) bool {
		over := all || (!p.until.IsZero() && !time.Now().Before(p.until))
		if over {
			b.Unplan(&p.Items)
		}
		return over
	})
}

// Earlier returns the earlier of two times, where zero is never.
func Earlier(a, b time.Time) time.Time {
	if a.IsZero() || (!b.IsZero() && b.Before(a)) {
		return b
	}
	return a
}
