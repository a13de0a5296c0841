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
	count    int       // since the pool was made
	beganAt  time.Time // of the latest
	movedAt  time.Time // when one last began, or had a part of its handshake answered
	failedAt time.Time // when one last failed
	needless bool      // the latest was a probe of a node that had only stalled
}

// A dial is one attempt to add a connection.
type dial struct {
	start    time.Time
	probe    bool // it is only to find out whether the node answers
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
			moved, ds.movedAt = true, now
		}
	}
	return moved
}

// mayBegin reports whether a dial could achieve what those under way will not. One whose
// packets were lost hangs after the network is back, so one that is overdue is joined by
// another. One that has connected gets longer. If that is a probe,
// it shows that the node has stalled, and will answer it.
func (ds *dials) mayBegin(now time.Time) bool {
	quiet := now.Sub(ds.movedAt)
	promising := func(d *dial) bool { return d.progress.Connected.Load() && (d.probe || quiet < longSilence) }
	return !ds.busy() || quiet >= probeInterval && len(ds.underWay) <= 2*keptConns && !slices.ContainsFunc(ds.underWay, promising)
}

// probeDue reports whether it is time for a probe of connections that have been quiet since then.
func (ds *dials) probeDue(quietSince, now time.Time) bool {
	return now.Sub(ds.beganAt) >= probeInterval || !ds.busy() && !ds.needless && ds.failedAt.Before(quietSince)
}

// begin adds a dial, and returns it with its context.
func (ds *dials) begin(probe bool, now time.Time) (*dial, context.Context) {
	ctx, cancel := context.WithCancel(context.Background())
	d := &dial{start: now, probe: probe, cancel: cancel}
	ds.underWay, ds.count, ds.beganAt, ds.needless = append(ds.underWay, d), ds.count+1, now, false
	ds.movedAt = now
	return d, ctx
}

// end removes d, and reports whether err counts as a failure.
func (ds *dials) end(d *dial, err error, now time.Time) (failed bool) {
	d.cancel()
	ds.underWay = slices.DeleteFunc(ds.underWay, func(other *dial) bool { return other == d })
	if failed = err != nil && !d.canceled; failed {
		ds.failedAt = now
	}
	return failed
}

// cancelProbes is for when a connection has received bytes. A node that comes out of a stall
// is then spared the rest of the handshakes that were to find out whether it has.
func (ds *dials) cancelProbes() {
	for _, d := range ds.underWay {
		if d.probe {
			d.canceled, ds.needless = true, true
			d.cancel()
		}
	}
}
