package lane

import (
	"cmp"
	"fmt"
	"os"
	"sync/atomic"
	"time"
)

const (
	tickInterval = 10 * time.Millisecond

	// Patience is how long nothing may arrive before that means something. It is
	// four times the recent latency, within these bounds.
	minPatience, firstPatience, maxPatience = 50 * time.Millisecond, 200 * time.Millisecond, time.Second

	// A pipeline that nobody waits for gets this long to end by itself, which
	// keeps its connection. Callers who give up early then cause no dials.
	abandonGrace = 250 * time.Millisecond

	// A silent node is probed at this interval, for this long after its last call.
	probeInterval = 400 * time.Millisecond
	probeLinger   = 4 * time.Second
	maxProbes     = 16

	// After skipAfter of silence, a chunk skips the node if it has less time left
	// than half of the silence so far, and less than maxSkipped.
	skipAfter  = time.Second
	maxSkipped = 2500 * time.Millisecond

	// A hog is a small chunk whose reply turns out this large and takes this long.
	hogBytes = 128 << 10
	hogTime  = 2 * tickInterval
	// A hog leaves the window only if it has hogShare left for itself and for
	// each that has left before it. Too many would share the link until all miss
	// their deadlines.
	hogShare = 100 * time.Millisecond
)

var errQueueTimeout = fmt.Errorf("the node does not answer: %w", os.ErrDeadlineExceeded)

// A watchdog looks at a node's pipelines every few milliseconds while it has
// any, and tells a slow one from a dead one by whether its bytes move.
//
// It measures time by adding up its ticks, and a late tick counts for little. So
// a pause of this process is not held against the node.
type watchdog struct {
	node    *Node
	suspect atomic.Bool

	// Guarded by Node.mu.
	timer    *time.Timer
	armed    bool
	tickedAt time.Time
	wantedAt time.Time // when a caller last had work for the node
	probedAt time.Time
	news     bool          // a pipeline that has ended since the last tick was answered
	answered time.Time     // the latest start of a pipeline that was answered
	failing  bool          // the last pipeline to end got no answer
	silence  time.Duration // how long the node has owed an answer and sent nothing
	stalled  bool          // it is silent and has pipelines that hang, so new work stays unsent
}

// pipelineWatch is what the watchdog remembers of one pipeline.
type pipelineWatch struct {
	progress, head int
	movedAt        time.Time
	quiet          time.Duration // since its bytes last moved
	atHead         time.Duration // since its head last changed
	abandoned      time.Duration // since its last caller left
	aborted        bool          // the Sender has yet to notice, and there is nothing more to do
	overtaken      int           // ticks for which a later pipeline has had an answer and this one none
}

// admit reports whether c should be queued, and keeps the watchdog going.
func (w *watchdog) admit(c *Chunk, now time.Time) bool {
	if !c.Background {
		w.wantedAt = now
	}
	if !w.armed {
		w.armed, w.tickedAt = true, now
		if w.timer == nil {
			w.timer = time.AfterFunc(tickInterval, w.tick)
		} else {
			w.timer.Reset(tickInterval)
		}
	}
	return w.silence < skipAfter || c.timeLeft(now) >= min(w.silence/2, maxSkipped)
}

// ended learns from a pipeline that is over, and reports whether the node is down.
func (w *watchdog) ended(p *Pipeline, outcome Outcome) (down bool) {
	switch {
	case p.heard && (outcome == Answered || p.news):
		w.news = true
		if outcome == Answered && p.startedAt.After(w.answered) {
			w.answered = p.startedAt
		}
		if p.lane == nil { // the next doubt deserves a probe of its own
			w.probedAt = time.Time{}
		}
		w.clear()
	case outcome == Refused && p.watch.quiet < minPatience, outcome == Gone, outcome == Panicked:
		w.clear() // waiting longer would say nothing more about the node
	case outcome == Unreachable || outcome == Silent:
		down = w.answered.Before(p.startedAt) && (outcome == Unreachable || w.stalled)
		if down {
			w.failing = true
			w.suspect.Store(true)
		}
	}
	return down
}

// clear ends the silence, and lets the work go that it has held back.
func (w *watchdog) clear() {
	if w.silence == 0 && !w.failing {
		return
	}
	w.silence, w.failing, w.stalled = 0, false, false
	w.suspect.Store(false)
	w.node.kickAll()
}

func (w *watchdog) tick() {
	n := w.node
	now := time.Now()
	n.mu.Lock()
	silent := w.look(now)
	n.kickAll()
	if w.armed {
		w.timer.Reset(tickInterval)
	}
	n.mu.Unlock()
	if silent {
		n.onSilent()
	}
}

// look does the work of one tick, and reports whether the node is worth replacing.
func (w *watchdog) look(now time.Time) (silent bool) {
	n := w.node
	elapsed, patience := min(now.Sub(w.tickedAt), 5*tickInterval), w.patience()
	w.tickedAt = now

	var hanging, doubtful, wanted, owed, watched bool
	probes := 0
	for _, p := range n.flying {
		p.mu.Lock()
		w.inspect(p, now, elapsed, patience)
		hangs, awaited := p.watch.quiet > patience, p.waiting > 0 && p.lane != nil
		p.mu.Unlock()
		hanging = hanging || hangs && (p.watch.overtaken == 0 || p.lane == nil)
		doubtful = doubtful || hangs && p.watch.overtaken == 0 && p.lane != nil && !p.aside
		wanted = wanted || awaited
		watched = watched || !p.watch.aborted
		owed = owed || !p.watch.aborted && p.watch.overtaken == 0
		if p.lane == nil {
			probes++
		}
	}
	for i := range n.lanes {
		wanted = wanted || n.lanes[i].head != nil
	}

	lingering := n.closed == nil && now.Sub(w.wantedAt) < probeLinger
	owed = owed || w.failing || w.silence > patience
	if w.news || !owed || !wanted && !lingering {
		w.news = false
		w.clear()
	} else {
		w.silence += elapsed
	}
	silent = w.failing || w.silence > patience
	w.stalled = w.silence > patience && hanging
	if silent {
		w.suspect.Store(true)
	}

	if (silent || doubtful) && probes < maxProbes && now.Sub(w.probedAt) >= probeInterval && (wanted || lingering) {
		w.probedAt, watched = now, true
		n.probe(now)
	}
	w.tidyQueues(now)
	w.skipImpatient(now)
	w.armed = wanted || silent || watched
	return w.failing || w.silence > 2*patience
}

func (w *watchdog) tidyQueues(now time.Time) {
	n := w.node
	if w.silence == 0 {
		for i := range n.lanes {
			n.lanes[i].shed(now)
		}
	} else if timeout := n.cfg.Timeout; w.stalled && timeout > 0 && w.silence >= timeout {
		n.drain(Silent, errQueueTimeout, func(c *Chunk) bool { return now.Sub(c.QueuedAt) >= timeout })
	}
}

// skipImpatient gives back the chunks that have reached their MaxSilence.
func (w *watchdog) skipImpatient(now time.Time) {
	over := func(c *Chunk) bool {
		return c != nil && c.MaxSilence > 0 && min(w.silence, now.Sub(c.QueuedAt)) >= c.MaxSilence
	}
	w.node.drain(TooQuiet, nil, over)
	for _, p := range w.node.flying {
		p.mu.Lock()
		for i := range p.entries {
			if over(p.entries[i].chunk) {
				p.giveBack(i, TooQuiet, nil, true)
			}
		}
		p.mu.Unlock()
	}
}

// patience goes by the slowest lane that is in use, or else by the last one used.
func (w *watchdog) patience() time.Duration {
	var busy time.Duration
	var last window
	for i := range w.node.lanes {
		l := &w.node.lanes[i]
		if l.active > 0 {
			busy = max(busy, l.window.latency)
		}
		if l.window.latency > 0 && l.window.lastUse.After(last.lastUse) {
			last = l.window
		}
	}
	if last.latency == 0 {
		return firstPatience
	}
	return min(max(4*cmp.Or(busy, last.latency), minPatience), maxPatience)
}

// inspect frees what is stuck in p, and ends p if nobody waits. It needs p.mu held.
func (w *watchdog) inspect(p *Pipeline, now time.Time, elapsed, patience time.Duration) {
	s := &p.watch
	w.news, p.news = w.news || p.news, false
	if s.aborted {
		s.quiet += elapsed
		return
	}
	elapsed = min(elapsed, now.Sub(p.startedAt))
	s.quiet, s.atHead = s.quiet+elapsed, s.atHead+elapsed
	if s.progress != p.progress {
		s.progress, s.movedAt, s.quiet, s.overtaken = p.progress, now, 0, 0
	}
	if s.head != p.head {
		s.head, s.atHead = p.head, 0
	}
	if p.lane == nil { // a probe has no caller, and is over when it is of no more use
		if s.quiet > max(patience, probeInterval) {
			p.abort(Silent, nil)
			s.aborted = true
		}
		return
	}

	// The node answers what was sent later, so this connection is dead or blocked.
	// A second look spares one that was only just behind.
	if s.quiet > patience && w.answered.Sub(s.movedAt) > patience/2 {
		if s.overtaken++; s.overtaken == 2 {
			p.recall(0, false)
			p.lane.setAside(p)
		}
	}
	hog := p.lane.small && !p.lane.writes && p.head < len(p.entries) && s.atHead >= hogTime && p.received(p.head) >= hogBytes
	if hog {
		p.recall(p.head+1, false)
		if c := p.entries[p.head].chunk; c != nil && p.lane.aside < maxPipelines-maxActive &&
			c.timeLeft(now) > time.Duration(p.lane.aside+1)*hogShare {
			p.lane.setAside(p)
		}
	}
	if p.waiting > 0 {
		return
	}
	if s.abandoned += elapsed; hog || s.abandoned > max(patience, abandonGrace) {
		if !p.aside && !w.stalled && !p.sentAt.IsZero() {
			p.lane.observe(p, now.Sub(p.sentAt))
		}
		p.abort(Withdrawn, nil)
		p.lane.setAside(p)
		s.aborted = true
	}
}
