package lane

import (
	"context"
	"slices"
	"time"
)

// dials is a pool's attempts to add a connection, and says when another may begin.
// Node.mu guards it.
type dials struct {
	underWay []*dial
	count    int           // since the pool was made
	beganAt  time.Time     // of the latest
	probedAt time.Time     // when a probe last began; zero once a dial has succeeded
	movedAt  time.Time     // when one last began, or had a part of its handshake answered
	failedAt time.Time     // when one last failed
	took     time.Duration // by the latest that succeeded
}

// A dial is one attempt to add a connection.
type dial struct {
	start    time.Time
	probe    bool            // it is only to find out whether the node answers
	ctx      context.Context // ends when the dial does
	cancel   context.CancelFunc
	canceled bool
	progress Progress
}

func (ds *dials) busy() bool { return len(ds.underWay) > 0 }

// moved reports whether a handshake has had an answer since the last call. One that is
// only slow, on a far or busy node, is then neither silence nor a reason for another.
func (ds *dials) moved(now time.Time) (moved bool) {
	for _, d := range ds.underWay {
		if d.progress.answered.Swap(false) {
			ds.movedAt = now
			moved = true
		}
	}
	return moved
}

// mayBegin reports whether a dial could achieve what those under way will not. One whose
// bytes were lost hangs after the network is back, even if a proxy has accepted it. So
// one that is overdue is joined by another.
func (ds *dials) mayBegin(now time.Time) bool {
	return !ds.busy() || (now.Sub(ds.movedAt) >= probeInterval && len(ds.underWay) <= 2*keptConns)
}

// begin adds a dial.
func (ds *dials) begin(probe bool, now time.Time) *dial {
	ctx, cancel := context.WithCancel(context.Background())
	d := &dial{start: now, probe: probe, ctx: ctx, cancel: cancel}
	ds.underWay = append(ds.underWay, d)
	ds.count++
	ds.beganAt = now
	ds.movedAt = now
	if probe {
		ds.probedAt = now
	}
	return d
}

// end removes d, and reports whether err counts as a failure.
func (ds *dials) end(d *dial, err error, now time.Time) (failed bool) {
	d.cancel()
	ds.underWay = without(ds.underWay, d)
	switch {
	case err == nil:
		ds.took = now.Sub(d.start)
		ds.probedAt = time.Time{}
	case !d.canceled:
		ds.failedAt = now
		return true
	}
	return false
}

// cancelProbes is for when a connection has received bytes. A node that comes out of a stall
// is then spared the rest of the handshakes that were to find out whether it has.
func (ds *dials) cancelProbes() {
	for _, d := range ds.underWay {
		if d.probe {
			d.canceled = true
			d.cancel()
		}
	}
}

// without removes one element from all, in place.
func without[T comparable](all []T, one T) []T {
	return slices.DeleteFunc(all, func(other T) bool { return other == one })
}
