package lane

import (
	"cmp"
	"errors"
	"math"
	"time"

	"github.com/redisbatch/redisbatch/internal/callback"
	"github.com/redisbatch/redisbatch/internal/resp"
)

// A lane has from minSends to maxSends pipelines, enough that a chunk waits half a tick
// at most for one. That bounds the goroutines, connections and bytes of a stuck node.
const minSends, maxSends = 8, 32

// A borrower is the carrier for a Sender, which runs one pipeline at a time on each of
// its connections. Every pipeline therefore has a goroutine.
type borrower struct {
	node   *Node
	sender Sender

	// The least that a pipeline has taken since periodStart, and in the period before.
	quickest    [2]time.Duration
	periodStart time.Time

	probedAt time.Time

	// For a while after the node has turned a connection away, it gets no more pipelines than it had.
	allowed      int
	turnedAwayAt time.Time
}

// room reports whether l may have another pipeline, and counts those that the Sender has
// yet to write.
func (b *borrower) room(l *lane, now time.Time) (ok bool, unconnected int) {
	var all, active, canPause int
	var last time.Time // when the latest began
	for _, p := range b.node.pipelines {
		if p.kinds&pausable != 0 {
			canPause++
		}
		if p.kinds != l.kind {
			continue
		}
		if all++; p.flow != flowing {
			continue
		}
		active++
		last = p.watch.headAt
		p.mu.Lock()
		if !p.entries[0].released && p.head == 0 {
			unconnected++
		}
		p.mu.Unlock()
	}
	conns := cmp.Or(b.node.cfg.MaxConns, math.MaxInt)
	if l.kind&pausable != 0 { // A node can pause these alone, and reads must then still find a connection.
		conns = max(min((conns-1)/2, conns-1-canPause+all), 1)
	}
	conns = min(conns, maxSends)
	least := b.roundTrip(l)
	wanted := min(max(int(2*least/tick), minSends), conns)
	switch {
	case l.latency.last > 2*least+tick/2, b.behind(l, now):
		wanted = 2 // The node is slow, not far, and more connections would only add to its work.
	case least > noticeable && 2*active >= wanted && now.Sub(last) < least/time.Duration(wanted)-tick/2:
		wanted = active // Pipelines that start in a bunch would leave a long gap behind them.
	}
	full := now.Sub(b.turnedAwayAt) < memory && len(b.node.pipelines) >= b.allowed
	return all < conns && active < wanted && !full, unconnected
}

func (b *borrower) ready(l *lane, now time.Time) bool {
	ok, unconnected := b.room(l, now)
	l.window.waiting = l.window.waiting || !ok
	if least := b.roundTrip(l); least > 0 { // A near node that is slow to connect is not met with more dials.
		return ok && unconnected < max(int(2*least/tick), 1)
	}
	return ok
}

// carry goes on while l has work, since the connection that it has just used is free.
func (b *borrower) carry(l *lane, now time.Time) {
	cfg := b.node.cfg
	usual := math.MaxInt
	if l.kind&bulk == 0 { // A Sender's timeout covers a whole pipeline, which a small call must not make long.
		usual = smallBytes
	}
	for ok, _ := b.room(l, now); ok; ok, _ = b.room(l, now) {
		c := l.next(now)
		if c == nil {
			return
		}
		p := b.newPipeline()
		items := 0
		bytes := 0
		cost := 0
		for ; c != nil; c = l.next(now) {
			items += c.Items
			bytes += len(c.Request)
			cost += c.cost()
			if p.Len() > 0 && (items > cfg.MaxItems || bytes > cfg.MaxBytes || cost > cmp.Or(l.mostCost, usual) || !p.hasRoom(c)) {
				break
			}
			e := p.add(c, now)
			e.request = c.Request
			e.lent = true
		}
		b.node.kick(l, now)
		now = b.send(p, now)
		if first := &p.entries[0]; first.released && first.answered > 0 {
			b.resize(l, p.cost(), now.Sub(first.sentAt)+1, first.budget, now)
		}
	}
}

// resize sets the size of the next pipeline of l by one that has ended. The queue behind
// a slow one may be an overload, so the next takes only what can be answered in good time.
func (b *borrower) resize(l *lane, cost int, took, budget time.Duration, now time.Time) {
	if b.quickest[0] == 0 || now.Sub(b.periodStart) > max(longSilence/2, 2*took) {
		b.quickest = [2]time.Duration{took, cmp.Or(b.quickest[0], took)}
		b.periodStart = now
	}
	b.quickest[0] = min(b.quickest[0], took)

	switch least := b.roundTrip(l); {
	case took > tick+2*least, b.behind(l, now):
		queueing := min(max(noticeable, least/2), max(budget-least, tick)/4)
		ratio := min(float64(least+queueing)/float64(took), 2)
		if ratio > 1 { // Fractions of a chunk add up.
			cost = max(cost, min(l.mostCost, 2*cost))
		}
		l.mostCost = int(float64(cost)*ratio) + 1
	case l.queue.head == nil:
		l.mostCost = 0
	default:
		l.mostCost = 2 * min(l.mostCost, math.MaxInt32/2)
	}
}

// roundTrip returns the least that a pipeline has taken of late, or 0 before the first.
// Every pipeline may be long by now, but that does not slow the first chunk of each.
func (b *borrower) roundTrip(l *lane) time.Duration {
	return min(b.quickest[0], b.quickest[1], cmp.Or(l.window.baseline.base, forever))
}

// behind reports whether l has more work than the node gets through.
func (b *borrower) behind(l *lane, now time.Time) bool {
	c := l.queue.head
	return l.window.limit > 0 || (c != nil && l.window.waiting && now.Sub(c.QueuedAt) > noticeable+2*b.roundTrip(l))
}

func (b *borrower) newPipeline() *Pipeline {
	p := &Pipeline{node: b.node}
	p.decoder.Pushes = resp.RejectPushes // The Sender's connection would take a push for a reply.
	b.node.pipelines = append(b.node.pipelines, p)
	return p
}

// send has the Sender run p, and returns the time afterwards.
func (b *borrower) send(p *Pipeline, start time.Time) (now time.Time) {
	outcome := Broken
	b.node.mu.Unlock()
	callback.Run(func() (err error) {
		outcome, err = b.sender.Send(p)
		if outcome == Recalled && !p.unsent { // What killed this connection has probably killed the others.
			b.dropIdle()
		}
		return err
	}, func(err error) {
		now = time.Now()
		b.node.mu.Lock()
		b.finish(p, outcome, err, start, now)
	})
	return now
}

// finish gives back the chunks that p still has, and learns from its outcome.
func (b *borrower) finish(p *Pipeline, outcome Outcome, err error, start, now time.Time) {
	n := b.node
	crashed := errors.Is(err, callback.ErrPanic)
	p.mu.Lock()
	for i := range p.entries {
		p.entries[i].lent = false
	}
	if crashed {
		p.distrust()
	} else if outcome == Answered && p.err != nil {
		outcome = Broken
		err = p.err
	}
	p.mu.Unlock()
	p.collect(p.Len(), now)
	p.end(outcome, err)
	n.pipelines = without(n.pipelines, p)

	switch {
	case crashed, p.unsent && outcome == Broken && p.watch.quiet < noticeable:
		n.health.heard(time.Time{}) // Waiting longer would say nothing more about the node.
	case p.unsent && outcome == Recalled:
		b.allowed = max(len(n.pipelines), 1)
		b.turnedAwayAt = now
	case p.unsent && outcome == Down && !n.health.answered.After(start):
		n.dialFailed(Down, err, start, now)
	}
	n.kickAll(now)
}

func (b *borrower) probe(quietSince time.Time, dial bool, now time.Time) {
	probes := 0
	for _, p := range b.node.pipelines {
		if p.kinds == 0 {
			probes++
		}
	}
	if !dial || probes >= maxSends/2 || (b.probedAt.After(quietSince) && now.Sub(b.probedAt) < probeInterval) {
		return
	}
	b.probedAt = now
	p := b.newPipeline()
	p.addProbe(now)
	go func() {
		b.dropIdle()
		b.node.mu.Lock()
		defer b.node.mu.Unlock()
		b.send(p, now)
	}()
}

// abort cannot interrupt the Sender, which notices at the next reply or timeout.
func (*borrower) abort(p *Pipeline, outcome Outcome, err error) { p.end(outcome, err) }

// maintain keeps a wait in silence from being prolonged by the longer timeout of a shared
// pipeline, or by those of a handshake.
func (b *borrower) maintain(now time.Time) bool {
	timeout := b.node.cfg.ReadTimeout
	silence := b.node.health.silence
	for _, p := range b.node.pipelines {
		switch {
		case timeout <= 0 || p.items == 0:
		case p.watch.quiet >= timeout && p.Timeouts() > p.timeoutsForSize():
			p.end(Down, errReadTimeout)
		case p.timeoutsForSize() == 1:
			p.giveBackIf(Down, errReadTimeout, func(e *entry) bool { return e.chunk.waited(max(timeout, memory), silence, now) })
		}
	}
	return false
}

// dropIdle must not be called with Node.mu held.
func (b *borrower) dropIdle() {
	_ = callback.Protect(func() error {
		b.sender.DropIdle()
		return nil
	})
}
