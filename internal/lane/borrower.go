package lane

import (
	"cmp"
	"math"
	"time"

	"github.com/redisbatch/redisbatch/internal/resp"
)

const (
	// A lane has from minSends to maxSends pipelines, enough that a chunk waits half a tick
	// at most for one. That bounds the goroutines, connections and bytes of a stuck node.
	minSends, maxSends = 8, 32

	// maxUnconnected bounds those among them that are still waiting for a connection, so
	// that a slow node is not met with a storm of dials.
	maxUnconnected = 1
)

// A borrower is the carrier for a Sender, which runs one pipeline at a time on each of
// its connections. Every pipeline therefore has a goroutine.
type borrower struct {
	node   *Node
	sender Sender

	probedAt time.Time
}

// room reports whether l may have another pipeline, and counts those that the Sender has
// yet to write.
func (b *borrower) room(l *lane) (ok bool, unconnected int) {
	all, active := 0, 0
	for _, p := range b.node.pipelines {
		if p.kinds != l.kind {
			continue
		}
		if all++; p.flow != flowing {
			continue
		}
		active++
		p.mu.Lock()
		if !p.entries[0].released && p.head == 0 {
			unconnected++
		}
		p.mu.Unlock()
	}
	conns := cmp.Or(b.node.cfg.MaxConns, math.MaxInt)
	if l.kind&writes != 0 { // A node can block writes alone, and reads must then still find a connection.
		conns = max((conns-1)/2, 1)
	}
	return all < min(conns, maxSends) && active < max(int(2*l.latency.least/tick), minSends), unconnected
}

func (b *borrower) ready(l *lane, _ time.Time) bool {
	ok, unconnected := b.room(l)
	ok = ok && unconnected < max(int(l.latency.least/tick), maxUnconnected)
	if !ok && l.window.limit > 0 {
		l.window.waiting = true
	}
	return ok
}

// carry goes on while l has work, since the connection that it has just used is free.
func (b *borrower) carry(l *lane, now time.Time) {
	cfg, most := b.node.cfg, math.MaxInt
	for ok, _ := b.room(l); ok && l.next(now) != nil; ok, _ = b.room(l) {
		p := b.newPipeline()
		if l.window.limit > 0 { // Connections share the node evenly, so a long pipeline would be slower than the window expects.
			most = min(most, l.window.limit/minSends)
		}
		items, bytes, cost := 0, 0, 0
		for c := l.next(now); c != nil; c = l.next(now) {
			items, bytes, cost = items+c.Items, bytes+len(c.Request), cost+c.cost()
			if p.Len() > 0 && (items > cfg.MaxItems || bytes > cfg.MaxBytes || cost > most) {
				break
			}
			e := p.add(c, l, now)
			e.request, e.lent = c.Request, true
			if !e.waited { // The wait for a pipeline shows a slow node as a wait on the wire would.
				e.sentAt = c.QueuedAt
			}
		}
		b.node.kick(l, now)
		start := now
		if now, most = b.send(p, start), math.MaxInt; now.Sub(start) > noticeable+2*l.latency.least {
			most = 2 * p.Cost() // The queue that has built up behind a slow pipeline may be an overload.
		}
	}
}

func (b *borrower) newPipeline() *Pipeline {
	p := &Pipeline{node: b.node}
	p.decoder.Pushes = resp.RejectPushes // The Sender's connection would take a push for a reply.
	b.node.pipelines = append(b.node.pipelines, p)
	return p
}

// send has the Sender run p, and returns the time afterwards.
func (b *borrower) send(p *Pipeline, start time.Time) (now time.Time) {
	outcome, err := Panicked, error(nil)
	defer func() {
		if outcome == Panicked && err == nil {
			err = panicError(recover())
		}
		now = time.Now()
		b.finish(p, outcome, err, start, now)
	}()
	b.node.unlocked(func() {
		if outcome, err = b.sender.Send(p); outcome == Stale { // What killed this connection has probably killed the others.
			b.dropIdle()
		}
	})
	return now
}

// finish gives back the chunks that p still has, and learns from its outcome.
func (b *borrower) finish(p *Pipeline, outcome Outcome, err error, start, now time.Time) {
	n := b.node
	p.mu.Lock()
	for i := range p.entries {
		p.entries[i].lent = false
	}
	if outcome == Panicked {
		p.distrust()
	} else if outcome == Answered && p.err != nil {
		outcome, err = Broken, p.err
	}
	p.mu.Unlock()
	p.collect(p.Len(), now)
	p.end(outcome, err)
	n.forget(p)

	switch {
	case outcome == Unreachable && !n.health.answered.After(start):
		n.health.dialFailed(err, now)
		n.drain(outcome, wrapped(err), always) // That spares each queued chunk a failure of its own.
	case outcome == Gone, outcome == Panicked, outcome == Refused && p.watch.quiet < noticeable:
		n.health.heard(time.Time{}, now) // Waiting longer would say nothing more about the node.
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
	if !dial || probes >= maxSends/2 || b.probedAt.After(quietSince) && now.Sub(b.probedAt) < probeInterval {
		return
	}
	b.probedAt = now
	p := b.newPipeline()
	p.addProbe(now).request = pingRequest
	go func() {
		b.dropIdle()
		b.node.mu.Lock()
		defer b.node.mu.Unlock()
		b.send(p, now)
	}()
}

func (*borrower) bypass(time.Time) bool { return true }

// abort cannot interrupt the Sender, which notices at the next reply or timeout.
func (*borrower) abort(p *Pipeline, outcome Outcome, err error) { p.end(outcome, err) }

func (*borrower) maintain(time.Time) bool { return false }

// dropIdle must not be called with Node.mu held.
func (b *borrower) dropIdle() {
	_ = Protect(func() error {
		b.sender.DropIdle()
		return nil
	})
}
