package lane

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/redisbatch/redisbatch/internal/callback"
)

const (
	// keptConns is one connection for each lane, and a spare.
	keptConns = numLanes + 1

	// maxConns is reached only while large transfers fill the others.
	maxConns = 4 * keptConns

	// maxStuck bounds the connections that wait for paused writes.
	maxStuck = keptConns / 2
)

var (
	errReadTimeout  = fmt.Errorf("the node does not answer: %w", os.ErrDeadlineExceeded)
	errWriteTimeout = fmt.Errorf("the node does not take what is written: %w", os.ErrDeadlineExceeded)
)

// A pool is the carrier that owns its connections, and shares them out among the lanes.
// It dials in the background.
type pool struct {
	node *Node
	dial func(context.Context, *Progress) (Conn, error)

	conns    []*conn
	closing  int // sockets that have left conns and are not closed yet
	dials    dials
	hungUpAt time.Time // when the server last hung up on a connection that had been of use
	wanted   int       // how many connections to have, if more are to be dialled although no chunk waits
}

// pick returns the connection for the next chunks of l, or nil if they should wait.
func (p *pool) pick(l *lane, now time.Time) *conn {
	k := l.queue.head
	c := p.find(k, now)
	for c != nil && c.expired(now) {
		c.retire()
		c = p.find(k, now)
	}
	if c == nil || !c.available(k, now) {
		// Behind a full socket buffer latency stays level, and an overload shows only in the queue.
		if c != nil && c.writing && now.Sub(k.QueuedAt) > tick {
			l.window.waiting = true
		}
		return nil
	}
	return c
}

// find returns a connection of k's lane that has room for k, or else an idle one, which
// joins the lane. Failing that it dials, and returns one to share if k cannot wait for that.
func (p *pool) find(k *Chunk, now time.Time) *conn {
	var spare, others, shared *conn
	own := false
	blocked := 0
	canPause := k.lane.kind&pausable != 0
	for _, c := range p.conns {
		switch {
		case c.flow == stuck:
			blocked++
		case c.retired, c.flow == hogged:
		case c.lane == k.lane && c.hasRoom(k):
			return c.join(k)
		case c.lane == k.lane:
			own = true
		case c.idle() && c.reserved == 0:
			spare = c
		case c.idle() && c.reserved != reads:
			others = c
		case c.asked >= maxAsked, canPause && c.reserved == reads && now.Sub(p.node.watchdog.pausedAt) < memory:
		case shared == nil, canPause == (c.kinds&pausable != 0):
			shared = c
		}
	}
	switch {
	case canPause && blocked >= min(maxStuck, max(p.limit()/2, 1)): // Reads must still find a connection.
		return nil
	case spare != nil:
		return spare.join(k)
	case others != nil && !own:
		if k.lane.kind&bulk == 0 { // A small lane keeps it, so the one that loses it gets another at the next tick.
			p.wanted = len(p.conns) + 1
		}
		return others.join(k)
	}

	refused := now.Sub(p.dials.failedAt) < memory && (own || shared != nil)
	// On a fast link, a large transfer is over sooner than another connection would pay.
	if !refused && p.dials.mayBegin(now) && (!own || len(p.conns) < keptConns || now.Sub(k.QueuedAt) >= tick) {
		p.startDial(false, now)
	}
	if own {
		k.lane.window.waiting = true
		return nil
	}
	if shared == nil || (!refused && len(p.conns) < p.limit() && p.inTime(k, now)) {
		return nil
	}
	if k.lane.kind != reads { // Of two lanes that share, the reads move on to the next connection.
		shared.join(k)
	}
	return shared
}

// inTime reports whether k can wait for the dial that is under way.
func (p *pool) inTime(k *Chunk, now time.Time) bool {
	took := p.dials.took
	rest := max(took-now.Sub(p.dials.beganAt), 0)
	return k.timeLeft(now) > rest+took/2+2*k.lane.latency.usual+tick && now.Sub(k.QueuedAt) < longSilence
}

func (p *pool) limit() int { return min(cmp.Or(p.node.cfg.MaxConns, maxConns), maxConns) }

func (p *pool) ready(l *lane, now time.Time) bool { return p.pick(l, now) != nil }

func (p *pool) carry(l *lane, now time.Time) {
	if l.next(now) == nil {
		return
	}
	c := p.pick(l, now)
	switch k := l.queue.head; {
	case c == nil:
	case k.Request == nil: // It is from Connect.
		l.queue.remove(k)
		k.giveBack(Answered, nil)
		p.node.kick(l, now)
	default:
		c.fill(l, now)
		c.finishWrite()
	}
}

func (p *pool) probe(quietSince time.Time, dial bool, now time.Time) {
	for _, c := range p.conns {
		if c.idle() && !c.writing && !c.heardAt.After(quietSince) && c.check(now) {
			c.ping(now)
		}
	}
	if dial && now.Sub(p.dials.probedAt) >= probeInterval && p.dials.mayBegin(now) {
		p.startDial(true, now)
	}
}

// suspectOthers is for when the server has hung up on c. What killed that connection has probably
// killed the others, and the dials under way, unless they already replace another of its victims.
func (p *pool) suspectOthers(c *conn, now time.Time) {
	if p.hungUpAt.Before(c.heardAt) {
		p.dials.movedAt = time.Time{}
	}
	p.hungUpAt = now
	for _, other := range p.conns {
		if !other.writing && (other.owes() || other.check(now)) { // Only a write draws a balancer's reset.
			other.ping(now)
		}
	}
	if p.node.Suspect() && p.dials.mayBegin(now) { // Its work may all be deferred, and then asks for no dial.
		p.startDial(false, now)
	}
}

func (p *pool) abort(pipeline *Pipeline, outcome Outcome, err error) {
	i := slices.IndexFunc(p.conns, func(c *conn) bool { return &c.Pipeline == pipeline })
	p.conns[i].abort(outcome, err)
}

// maintain enforces the timeouts. They count the watchdog's ticks, not a socket's
// deadline, so replies that arrive while this process is stopped are not lost.
func (p *pool) maintain(now time.Time) bool {
	n := p.node
	for _, c := range slices.Backward(p.conns) {
		limit := n.cfg.ReadTimeout
		err := errReadTimeout
		quiet := c.watch.quiet
		if c.writing {
			limit = n.cfg.WriteTimeout
			err = errWriteTimeout
			quiet = min(quiet, now.Sub(c.usedAt))
		}
		switch {
		case limit > 0 && !c.idle() && quiet >= limit:
			c.abort(Down, err)
		case c.needsPing(now):
			c.ping(now)
		default:
			c.needReader() // A caller that has written may be busy with another node.
		}
	}
	if p.dials.moved(now) && len(p.conns) == 0 && !n.health.is(refusing) {
		n.health.heard(time.Time{})
	}
	p.dialWanted(now)
	return p.dials.busy()
}

// dialWanted dials the connections that are wanted, if the node has been taking them.
func (p *pool) dialWanted(now time.Time) {
	if now.Sub(p.dials.failedAt) > memory && !p.node.Suspect() {
		for range min(p.wanted, keptConns, p.limit()) - len(p.conns) - len(p.dials.underWay) {
			p.startDial(false, now)
		}
	}
	p.wanted = 0
}

// startDial dials, unless one has just failed or there is no room. The clock must have moved
// since a failure, or in virtual time a node that refuses at once would be dialled for ever.
func (p *pool) startDial(probe bool, now time.Time) {
	n := p.node
	pause := min(now.Sub(n.health.since)/4, noticeable) // It grows from nothing as the failures go on.
	if n.closed != nil || now.Sub(p.dials.failedAt) <= pause {
		return
	}
	if len(p.conns) >= p.limit() { // Make room by giving up a connection that nobody waits for.
		i := slices.IndexFunc(p.conns, func(c *conn) bool { return !c.idle() && c.items == 0 && c.watch.quiet > noticeable })
		if i < 0 {
			return
		}
		p.conns[i].abort(Withdrawn, nil)
	}
	if n.cfg.MaxConns > 0 && len(p.conns)+p.closing+len(p.dials.underWay) >= n.cfg.MaxConns {
		return
	}
	d := p.dials.begin(probe, now)
	// After a long idle time, the old connections are likelier to be dead than the node to have stalled.
	d.progress.Tentative = probe && (n.health.silence >= probeInterval || now.Sub(n.health.answered) < memory)
	var socket Conn
	go callback.Run(func() (err error) {
		socket, err = p.dial(d.ctx, &d.progress)
		return err
	}, func(err error) { p.endDial(d, socket, err) })
}

// endDial takes the result of d. It takes Node.mu.
func (p *pool) endDial(d *dial, socket Conn, err error) {
	n := p.node
	now := time.Now()
	n.mu.Lock()
	defer n.mu.Unlock()
	failed := p.dials.end(d, err, now)
	switch {
	case err == nil && (n.closed != nil || len(p.conns) >= p.limit()):
		n.health.heard(d.start)
		p.close(socket, false)
	case err == nil:
		n.health.heard(d.start)
		for _, l := range n.lanes {
			l.connected(p.dials.took, now)
		}
		c := newConn(p, socket, now)
		p.conns = append(p.conns, c)
		n.pipelines = append(n.pipelines, &c.Pipeline)
	case !failed, slices.ContainsFunc(p.conns, func(c *conn) bool { return !c.retired && c.flow != stuck }):
		// No call fails with a dial while a connection may still serve it.
	case errors.Is(err, callback.ErrPanic):
		n.dialFailed(Broken, err, d.start, now)
	default:
		n.dialFailed(Down, err, d.start, now)
	}
	n.kickAll(now)
	p.trim()
}

// trim closes the idle connections beyond keptConns, but for one.
func (p *pool) trim() {
	spare := false
	for _, c := range slices.Backward(p.conns) {
		if len(p.conns) <= keptConns {
			return
		}
		if c.idle() && spare {
			c.retire()
		}
		spare = spare || c.idle()
	}
}

// retire keeps every connection from taking more work.
func (p *pool) retire() {
	for _, c := range slices.Backward(p.conns) {
		c.retire()
	}
}

// remove forgets c, and closes its socket. If requests are unanswered it resets that, or
// the kernel might deliver a write long after its call has been told Unknown.
func (p *pool) remove(c *conn) {
	p.conns = without(p.conns, c)
	p.node.pipelines = without(p.node.pipelines, &c.Pipeline)
	p.close(c.socket, !c.idle())
}

// close closes a socket in the background, since the goodbye of TLS can block.
func (p *pool) close(socket Conn, reset bool) {
	p.closing++
	go callback.Run(func() error { return socket.Close(reset) }, func(error) {
		p.node.mu.Lock()
		defer p.node.mu.Unlock()
		p.closing--
		p.node.kickAll(time.Now())
	})
}
