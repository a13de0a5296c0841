package lane

import (
	"slices"
	"time"
)

// A reply is a hog if it is this large, and takes two ticks or more.
const hogBytes = 128 << 10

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

	// largeReplies is the share of recent small reads that had a large reply. If it is
	// high, another connection would soon be hogged too.
	largeReplies float64
}

// pipelineWatch is what the watchdog remembers of one pipeline.
type pipelineWatch struct {
	movedAt   time.Time     // when its bytes last moved
	quiet     time.Duration // since then
	overtaken time.Duration // how long it has been known that the node answered something later
	unproven  bool          // no bytes have moved since it was idle, when it may have died unnoticed
	longIdle  bool          // it had been idle for longSilence or more
	headAt    time.Time     // when it last finished an entry
}

// start keeps the watchdog going.
func (w *watchdog) start(wanted bool, now time.Time) {
	if wanted {
		w.wantedAt = now
	}
	if w.armed {
		return
	}
	w.armed, w.tickedAt = true, now
	if w.timer == nil {
		w.timer = time.AfterFunc(tick, w.tick)
	} else {
		w.timer.Reset(tick)
	}
}

// answered notes that entry e of p has all its replies.
func (w *watchdog) answered(p *Pipeline, e *entry, now time.Time) {
	w.node.health.heard(e.sentAt, now)
	p.watch = pipelineWatch{movedAt: now, headAt: now}
	if p.flow == stuck {
		p.flow = flowing
	}
	if e.kind == smallReads {
		w.largeReplies -= w.largeReplies / 8
		if e.received >= hogBytes/2 {
			w.largeReplies += 1.0 / 8
		}
	}
}

func (w *watchdog) tick() {
	n, now := w.node, time.Now()
	n.mu.Lock()
	elapsed := min(now.Sub(w.tickedAt), 2*tick)
	w.tickedAt = now
	w.armed = w.look(elapsed, now)
	n.kickAll(now)
	if w.armed {
		w.timer.Reset(tick)
	}
	overdue := n.Suspect() && n.health.silence >= probeInterval
	n.mu.Unlock()
	if overdue {
		w.onSilent()
	}
}

// patience returns how long pipelines of the given kinds may be quiet before the node
// is probed.
func (w *watchdog) patience(of kind) time.Duration {
	return min(max(4*w.node.usualLatency(of), noticeable), longSilence)
}

// look does the work of one tick, and reports whether there will be more.
func (w *watchdog) look(elapsed time.Duration, now time.Time) bool {
	n, h := w.node, &w.node.health
	if h.state() == closed {
		return false
	}
	var owed kind // the lanes whose replies the node may be withholding
	var moved, awaited bool
	for _, p := range slices.Clone(n.pipelines) {
		if p.idle() || p.flow == aborted {
			continue
		}
		moved = w.inspect(p, elapsed, now) || moved
		awaited = awaited || p.items > 0
		if p.flow == flowing || p.flow == hogged {
			owed |= p.kinds
		}
	}
	dialling := n.carrier.maintain(now)
	queued := n.hold.queue.head != nil || slices.ContainsFunc(n.lanes[:], func(l lane) bool { return l.queue.head != nil })

	switch {
	case moved:
		h.heard(time.Time{}, now)
	case !awaited && !queued && now.Sub(w.wantedAt) > memory:
		w.giveUp(now)
		return false
	case h.state() == refusing:
	case owed != 0 || h.state() != healthy || queued && dialling:
		h.silence += elapsed
	default:
		h.silence = 0
	}
	if h.silence > w.patience(owed) {
		h.become(silent, nil, now)
	}
	if h.silence >= firstProbe || h.silence >= probeInterval && h.state() != silent {
		n.carrier.probe(h.since, true, now)
	}
	w.holdLanes(now)
	w.endWaits(now)
	return queued || dialling || h.state() != healthy ||
		slices.ContainsFunc(n.pipelines, func(p *Pipeline) bool { return !p.idle() && p.flow != aborted })
}

// giveUp forgets the trouble with a node that no call needs any more.
func (w *watchdog) giveUp(now time.Time) {
	n := w.node
	for _, p := range slices.Clone(n.pipelines) {
		if !p.idle() && p.flow != aborted {
			n.carrier.abort(p, Withdrawn, nil)
		}
	}
	lapsed := n.health.lapsed || n.Suspect()
	n.health.heard(time.Time{}, now)
	n.health.lapsed = lapsed
	w.holdLanes(now)
}

// inspect frees what is stuck in p, and reports whether its bytes have moved.
func (w *watchdog) inspect(p *Pipeline, elapsed time.Duration, now time.Time) (moved bool) {
	n, s, patience := w.node, &p.watch, w.patience(p.kinds)
	p.mu.Lock()
	moved, p.moved = p.moved, false
	hog := p.head < len(p.entries) && p.received(p.head) >= hogBytes && now.Sub(s.headAt) >= 2*tick
	p.mu.Unlock()
	if moved {
		s.movedAt, s.quiet, s.overtaken, s.unproven = now, 0, 0, false
	} else {
		s.quiet += min(elapsed, now.Sub(s.movedAt))
	}

	switch {
	case s.quiet <= patience:
		if hog && p.kinds&smallReads != 0 {
			w.bypass(p, now)
		}
	case p.flow == stuck:
	case n.health.answered.After(s.movedAt):
		// The node has answered something that was sent later. The wait spares a
		// connection that was only just behind, as at the end of a stall.
		n.carrier.probe(s.movedAt, false, now)
		if s.overtaken += elapsed; s.overtaken >= patience/3 {
			p.setAside(stuck)
			p.giveBackIf(Recalled, func(e *entry) bool { return e.repeatable() && !e.chunk.Pinned })
		}
	case p.kinds != 0:
		// Idle connections are asked first.
		dial := s.quiet >= firstProbe || s.quiet >= 2*patience && w.blamesConnection(p)
		n.carrier.probe(s.movedAt, dial, now)
	}
	if p.items == 0 && (p.flow == stuck || p.flow == hogged && n.carrier.bypass(now)) {
		n.carrier.abort(p, Withdrawn, nil)
	}
	return moved
}

// blamesConnection reports whether p is likelier to be quiet by itself than because the
// node has stalled. A dial is then worth what it would cost a stalled node.
func (w *watchdog) blamesConnection(p *Pipeline) bool {
	blockedWrite := p.entries[p.first].kind&writes != 0 && p.kinds&^writes != 0
	alone := p.items > 0 && w.wantedAt.Sub(p.watch.movedAt) <= tick // No later call has come to share its wait.
	return blockedWrite || p.watch.unproven && (p.watch.longIdle || alone)
}

// bypass takes the small reads that wait behind a hog to another connection.
func (w *watchdog) bypass(p *Pipeline, now time.Time) {
	if p.flow == flowing && w.largeReplies < 0.5 {
		p.setAside(hogged)
	}
	if p.flow != hogged || !w.node.carrier.bypass(now) {
		return
	}
	latency := w.node.usualLatency(smallReads)
	p.giveBackIf(Recalled, func(e *entry) bool {
		c := e.chunk
		return e.received == 0 && e.kind == smallReads && !c.Pinned && c.timeLeft(now) > 2*latency
	})
}

// holdLanes tells the hold which lanes' replies are overdue. Writes are also held while
// the whole node is silent, since one that has been sent cannot go elsewhere.
func (w *watchdog) holdLanes(now time.Time) {
	n := w.node
	for i := range n.lanes {
		l := &n.lanes[i]
		var quietSince time.Time
		if l.kind&writes != 0 && n.health.state() == silent {
			quietSince = now.Add(-n.health.silence)
		}
		for _, p := range n.pipelines {
			if s := &p.watch; l.awaits(p) && p.flow == flowing &&
				s.quiet >= max(4*n.usualLatency(l.kind), tick) && (quietSince.IsZero() || s.movedAt.Before(quietSince)) {
				quietSince = s.movedAt
			}
		}
		n.hold.overdue[i] = quietSince
	}
	if n.health.state() == silent {
		n.hold.stalled(now)
	}
	n.hold.release(now)
}

// endWaits gives back the chunks that have waited in silence as long as they may. A node
// can be silent to one lane alone, as when it blocks writes.
func (w *watchdog) endWaits(now time.Time) {
	n := w.node
	waited := func(c *Chunk, silence, limit time.Duration) bool {
		return limit > 0 && min(silence, now.Sub(c.QueuedAt)) >= limit
	}
	for _, p := range n.pipelines {
		if silence := max(p.watch.quiet, n.health.silence); silence > 0 {
			p.giveBackIf(TooQuiet, func(e *entry) bool { return waited(e.chunk, silence, e.chunk.MaxSilence) })
		}
	}
	var silences [len(n.lanes)]time.Duration
	for i := range n.lanes {
		silences[i] = n.health.silence
		for _, p := range n.pipelines {
			if n.lanes[i].awaits(p) {
				silences[i] = max(silences[i], p.watch.quiet)
			}
		}
	}
	if slices.Max(silences[:]) > 0 {
		n.drain(TooQuiet, nil, func(c *Chunk) bool { return waited(c, silences[c.kind().index()], c.MaxSilence) })
	}
	if n.health.state() == silent {
		n.drain(Silent, errReadTimeout, func(c *Chunk) bool { return waited(c, silences[c.kind().index()], n.cfg.ReadTimeout) })
	}
}
