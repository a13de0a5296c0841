package lane

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"
)

var (
	errRecalled = errors.New("taken back from a connection or node that was stuck")
	errTooQuiet = fmt.Errorf("the node is silent: %w", context.DeadlineExceeded)
)

// A watchdog looks at a node's pipelines every tick while there is work. It tells a slow
// pipeline from a quiet one by whether its bytes move, and a dead connection from a silent
// node by whether the node answers on another.
//
// It measures silence by adding up its ticks, and a late tick counts for little. So a
// pause of this process is not held against the node. Node.mu guards it.
type watchdog struct {
	node     *Node
	onSilent func()

	timer    *time.Timer
	armed    bool
	tickedAt time.Time
	wantedAt time.Time // when a caller last had work for the node
	pausedAt time.Time // when a pausable pipeline was last found stuck
}

// pipelineWatch is what the watchdog remembers of one pipeline.
type pipelineWatch struct {
	movedAt time.Time     // when its bytes last moved
	headAt  time.Time     // when it last finished an entry
	quiet   time.Duration // since movedAt

	// These last until bytes move.
	unproven     bool          // it has been idle, and may have died unnoticed
	doubtful     bool          // that is likely: it was idle for long, or another connection is in trouble
	overtakenFor time.Duration // since the node was seen to have answered something that was sent later
}

// start keeps the watchdog going.
func (w *watchdog) start(now time.Time) {
	if w.armed {
		return
	}
	w.armed = true
	w.tickedAt = now
	if w.timer == nil {
		w.timer = time.AfterFunc(tick, w.tick)
	} else {
		w.timer.Reset(tick)
	}
}

func (w *watchdog) tick() {
	n := w.node
	now := time.Now()
	n.mu.Lock()
	w.armed = false
	if n.closed == nil && w.look(min(now.Sub(w.tickedAt), 2*tick), now) {
		w.start(now)
	}
	n.kickAll(now)
	overdue := n.Suspect() && n.health.silence >= probeInterval
	n.mu.Unlock()
	if overdue {
		w.onSilent()
	}
}

// patience returns how long pipelines of the given kinds may be quiet before the node
// is probed, which is no less than least.
func (w *watchdog) patience(of kind, least time.Duration) time.Duration {
	return min(max(4*w.node.usualLatency(of), least), longSilence)
}

// look does the work of one tick, and reports whether there will be more.
func (w *watchdog) look(elapsed time.Duration, now time.Time) bool {
	n := w.node
	h := &w.node.health
	var owed kind // the lanes whose replies the node may be withholding
	moved := false
	for _, p := range slices.Clone(n.pipelines) {
		if p.owes() {
			moved = w.inspect(p, elapsed, now) || moved
			if p.flow < stuck && !h.answered.After(p.watch.movedAt) {
				owed |= p.kinds
			}
		}
	}
	dialling := n.carrier.maintain(now)
	stats := n.stats()

	switch {
	case moved:
		h.heard(time.Time{})
	case stats.Queued+stats.InFlight == 0 && now.Sub(w.wantedAt) > memory:
		// No call needs the node any more, so its trouble is forgotten.
		for _, p := range slices.Clone(n.pipelines) {
			if p.owes() {
				n.carrier.abort(p, Withdrawn, nil)
			}
		}
		h.heard(time.Time{})
		h.lapsed = !stats.Healthy
	case h.is(refusing):
	case owed != 0, h.is(silent), stats.Queued > 0 && dialling:
		h.silence += elapsed
	default:
		h.silence = 0
	}
	if h.silence > w.patience(owed, noticeable) {
		h.worsen(silent, now)
	}
	if h.silence >= probeInterval && n.Suspect() {
		n.carrier.probe(h.since, true, now)
	}
	w.endWaits(now)
	return stats.Queued > 0 || dialling || n.Suspect() || slices.ContainsFunc(n.pipelines, (*Pipeline).owes)
}

// inspect frees what is stuck in p, and reports whether its bytes have moved.
func (w *watchdog) inspect(p *Pipeline, elapsed time.Duration, now time.Time) (moved bool) {
	n := w.node
	s := &p.watch
	if moved = p.moved.Swap(false); moved {
		*s = pipelineWatch{movedAt: now, headAt: s.headAt}
	} else {
		s.quiet += min(elapsed, now.Sub(s.movedAt))
	}
	patience := w.patience(p.kinds, noticeable)
	if s.doubtful && p.kinds != 0 {
		patience = w.patience(p.kinds, tick)
	}
	canPause := p.kinds&pausable != 0
	overtaken := n.health.answered.After(s.movedAt)

	switch {
	case p.flow == stuck:
	case s.quiet <= patience:
		p.noticeHog(now)
		if p.flow == hogged && now.Sub(s.headAt) >= 2*tick {
			w.bypass(p, now)
		}
	case canPause && !s.movedAt.Before(w.pausedAt) && now.Sub(w.pausedAt) < probeInterval:
		// It has just replaced a stuck one, so the node pauses writes, and a third would fare no better.
	case overtaken && !s.doubtful && !s.unproven && s.overtakenFor < noticeable:
		// A node that comes out of a stall serves its connections in any order.
		s.overtakenFor += elapsed
	case overtaken:
		n.carrier.probe(s.movedAt, false, now)
		p.setAside(stuck)
		p.giveBackIf(Recalled, errRecalled, func(e *entry) bool { return e.repeatable() && !e.chunk.NoResend })
		if canPause {
			w.pausedAt = now
		}
	case p.kinds != 0:
		// Probes cost a stalled node time, which adds up over many Clients. So they wait unless this
		// connection is the likelier fault, or no later call has come to tell. A dial costs most.
		likely := s.doubtful || s.quiet >= probeInterval
		if alone := s.unproven && p.items > 0 && w.wantedAt.Sub(s.movedAt) <= tick; likely || alone {
			n.carrier.probe(s.movedAt, likely || s.quiet >= 2*patience, now)
		}
	}
	if p.flow == stuck && p.items == 0 {
		n.carrier.abort(p, Withdrawn, nil)
	}
	return moved
}

// bypass takes back the small reads that wait behind a large reply, if they have time for a
// dial. It gives the connection up when nobody waits for it, unless it is the only one.
func (w *watchdog) bypass(p *Pipeline, now time.Time) {
	n := w.node
	p.giveBackIf(Recalled, errRecalled, func(e *entry) bool {
		return e.received == 0 && e.lane.kind == reads && e.chunk.timeLeft(now) > 6*n.usualLatency(reads)
	})
	if p.items == 0 && len(n.pipelines) > 1 {
		n.carrier.abort(p, Withdrawn, nil)
	}
}

// endWaits tells each lane whether its replies are overdue, and gives back the chunks that
// have waited in silence as long as they may. A node can be silent to some lanes alone, as
// when it pauses writes.
func (w *watchdog) endWaits(now time.Time) {
	n := w.node
	h := &w.node.health
	for _, p := range n.pipelines {
		if silence := max(p.watch.quiet, h.silence); silence > 0 {
			p.giveBackIf(Skipped, errTooQuiet, func(e *entry) bool { return e.chunk.waited(e.chunk.MaxSilence, silence, now) })
		}
	}
	for _, l := range n.lanes {
		var overdue time.Duration
		if l.kind&pausable != 0 && h.is(silent) { // A write that has been sent cannot go elsewhere.
			overdue = h.silence
		}
		silence := h.silence
		for _, p := range n.pipelines {
			if quiet := p.watch.quiet; l.awaits(p) {
				silence = max(silence, quiet)
				if p.flow == flowing && quiet >= max(4*n.usualLatency(l.kind), tick) {
					overdue = max(overdue, quiet)
				}
			}
		}
		l.setOverdue(overdue, now)
		if silence > 0 {
			l.drain(Skipped, errTooQuiet, func(c *Chunk) bool { return c.waited(c.MaxSilence, silence, now) })
		}
		if h.is(silent) {
			l.drain(Down, errReadTimeout, func(c *Chunk) bool { return c.waited(n.cfg.ReadTimeout, silence, now) })
		}
	}
}
