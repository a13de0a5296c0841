package redisbatch

import (
	"time"

	"github.com/redisbatch/redisbatch/internal/topology"
)

// A pause holds items that are to be planned again after a while.
type pause struct {
	items  queue
	length time.Duration
	until  time.Time // zero while items may still join
	node   *topology.Node
	cause  error // of the first item
}

// pauses holds the pauses of one call.
type pauses struct{ all []pause }

func (ps *pauses) add(l *ledger, i int, length time.Duration, n *topology.Node, cause error) {
	for p := len(ps.all) - 1; p >= 0 && ps.all[p].until.IsZero(); p-- {
		if open := &ps.all[p]; open.node == n && open.length == length {
			l.push(&open.items, i)
			return
		}
	}
	ps.all = append(ps.all, pause{length: length, node: n, cause: cause})
	l.push(&ps.all[len(ps.all)-1].items, i)
}

// nextEnd starts the new pauses, and returns when the first ends, or zero for never.
func (ps *pauses) nextEnd() (at time.Time) {
	for p := range ps.all {
		pause := &ps.all[p]
		if pause.until.IsZero() {
			pause.until = time.Now().Add(pause.length)
		}
		at = earlier(at, pause.until)
	}
	return at
}

// cutShort makes every pause expire now.
func (ps *pauses) cutShort() {
	now := time.Now()
	for p := range ps.all {
		ps.all[p].until = now
	}
}

// end moves the items of the expired pauses to the unplanned queue.
func (ps *pauses) end(l *ledger) {
	remaining := ps.all[:0]
	for _, p := range ps.all {
		if p.until.IsZero() || time.Now().Before(p.until) {
			remaining = append(remaining, p)
			continue
		}
		for p.items.len > 0 {
			l.push(&l.unplanned, l.pop(&p.items))
		}
	}
	ps.all = remaining
}

// fail fails every paused item, once the context has ended.
func (ps *pauses) fail(l *ledger) {
	for _, p := range ps.all {
		l.failAll(&p.items, blame(p.node, interruptedPause(l.ctx, p.cause)))
	}
	ps.all = nil
}

// earlier returns the earlier of two times, where zero is never.
func earlier(a, b time.Time) time.Time {
	if a.IsZero() || !b.IsZero() && b.Before(a) {
		return b
	}
	return a
}

// blame wraps cause in a NodeError for n. If n is nil, it returns cause.
func blame(n *topology.Node, cause error) error {
	if n == nil {
		return cause
	}
	return &NodeError{n.Addr, cause}
}
