package lane

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"time"
)

const (
	// keptConns is one connection for each lane, and two to get around trouble.
	keptConns = 6

	// maxConns is reached only while unexpectedly large replies hog the others.
	maxConns = 4 * keptConns
)

var (
	errReadTimeout  = fmt.Errorf("the node does not answer: %w", os.ErrDeadlineExceeded)
	errWriteTimeout = fmt.Errorf("the node does not take what is written: %w", os.ErrDeadlineExceeded)
)

// A pool is the carrier that owns its connections. It dials one at a time, in the
// background, and only for a reason that another connection cures: there is none, a
// large transfer is in the way of small calls, or those that it has are quiet.
type pool struct {
	node *Node
	dial func(context.Context, *Progress) (Conn, error)

	conns   []*conn
	closing int // sockets that have left conns and are not closed yet
	dials   dials
}

// pick returns the connection for the next chunks of l, or nil if they should wait.
func (p *pool) pick(l *lane, now time.Time) *conn {
	if l.kind&writes != 0 && p.stuckWrites() >= max(min(p.limit(), keptConns)/2, 1) {
		return nil
	}
	for {
		best := p.best(l.kind)
		switch {
		case best == nil:
			p.startDial(false, now)
			return nil
		case best.socket.Expired(best.usedAt, now), l.kind&writes != 0 && best.idle() && best.mayHaveDied(l.queue.head, now) && best.socket.HungUp():
			// Only writes pay for that system call. A read can find out by failing.
			p.retireOne(best)
			continue
		case l.kind&bulk == 0 && best.inTheWay():
			p.startSpareDial(now)
			if p.dials.busy() && now.Sub(p.dials.beganAt) < noticeable && l.queue.head.fresh(now) {
				return nil
			}
		}
		if best.writing {
			// Its writer looks at the queues when it is done. Behind a full socket buffer latency
			// stays level, and the overload shows only in the queue.
			l.window.waiting = l.window.waiting || now.Sub(l.queue.head.QueuedAt) > tick
			return nil
		}
		return best
	}
}

// best returns the connection on which chunks of kind k would least be delayed by other
// kinds, or delay them. Among equals it is the one used last, so that spare ones expire.
func (p *pool) best(k kind) (best *conn) {
	bestRank := 0
	for _, c := range p.conns {
		rank := 0
		switch {
		case c.retired, c.flow == stuck:
		case c.idle():
			rank = 4
		case c.kinds == 0: // It is being probed.
		case c.inTheWay() != (k&bulk != 0):
			rank = 1
		case c.kinds == k:
			rank = 5
		case c.kinds&k != 0:
			rank = 3
		default:
			rank = 2
		}
		if rank > bestRank || rank == bestRank && rank > 0 && c.usedAt.After(best.usedAt) {
			best, bestRank = c, rank
		}
	}
	return best
}

// turn returns the lane whose chunk goes next on a node's only connection: l, unless another
// has one from a call that is clearly older. A backlog thus goes out in the order of the calls.
func (p *pool) turn(l *lane, now time.Time) *lane {
	for i := 0; len(p.conns) == 1 && l.queue.head != nil && i < len(p.node.lanes); i++ {
		other := &p.node.lanes[i]
		if other.queue.head != nil && l.queue.head.Began.Sub(other.queue.head.Began) > tick && other.next(now) != nil {
			l = other
		}
	}
	return l
}

// stuckWrites counts the connections that a node may be blocking. It can block writes
// alone, and reads must then still find a connection.
func (p *pool) stuckWrites() (count int) {
	for _, c := range p.conns {
		if c.flow == stuck && c.kinds&writes != 0 {
			count++
		}
	}
	return count
}

func (p *pool) limit() int {
	if limit := p.node.cfg.MaxConns; limit > 0 {
		return min(limit, maxConns)
	}
	return maxConns
}

func (p *pool) ready(l *lane, now time.Time) bool { return p.pick(l, now) != nil }

func (p *pool) carry(l *lane, now time.Time) {
	if l.next(now) == nil {
		return
	}
	if c := p.pick(l, now); c != nil {
		c.fill(p.turn(l, now), now)
		c.finishWrite()
	}
}

func (p *pool) probe(quietSince time.Time, dial bool, now time.Time) {
	for _, c := range p.conns {
		if c.idle() && !c.writing && !c.heardAt.After(quietSince) {
			c.ping(now)
		}
	}
	if dial && p.dials.probeDue(quietSince, now) {
		p.startDial(true, now)
	}
}

func (p *pool) bypass(now time.Time) bool {
	if c := p.best(smallReads); c != nil && !c.inTheWay() {
		return true
	}
	p.startSpareDial(now)
	return false
}

func (p *pool) abort(pipeline *Pipeline, outcome Outcome, err error) {
	i := slices.IndexFunc(p.conns, func(c *conn) bool { return &c.Pipeline == pipeline })
	p.conns[i].abort(outcome, err)
	if outcome == Gone { // The Client is closing, and does not wait for a writer.
		pipeline.end(outcome, err)
	}
}

// maintain enforces the timeouts. They count the watchdog's ticks, not a socket's
// deadline, so replies that arrive while this process is stopped are not lost.
func (p *pool) maintain(now time.Time) bool {
	cfg := p.node.cfg
	for _, c := range slices.Backward(p.conns) {
		timeout, err, quiet := cfg.ReadTimeout, errReadTimeout, c.watch.quiet
		if c.writing {
			timeout, err, quiet = cfg.WriteTimeout, errWriteTimeout, min(quiet, now.Sub(c.usedAt))
		}
		if timeout > 0 && !c.idle() && quiet >= timeout {
			c.abort(Silent, err)
		} else {
			c.needReader() // A caller that has written may be busy with another node.
		}
	}
	if h := &p.node.health; p.dials.moved(now) && len(p.conns) == 0 && h.state() != refusing {
		h.heard(time.Time{}, now)
	}
	return p.dials.busy()
}

// startSpareDial dials a connection that calls can do without.
func (p *pool) startSpareDial(now time.Time) {
	if !p.dials.busy() && now.Sub(p.dials.failedAt) > memory && len(p.conns) < p.limit() && !p.node.Suspect() {
		p.startDial(false, now)
	}
}

// startDial dials, unless that has just been done.
func (p *pool) startDial(probe bool, now time.Time) {
	n := p.node
	pause := min(now.Sub(n.health.since)/4, noticeable) // It grows from nothing as the failures go on.
	if n.health.state() == closed || !p.dials.mayBegin(now) || now.Sub(p.dials.failedAt) < pause {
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
	d, ctx := p.dials.begin(probe, now)
	go func() {
		var socket Conn
		err := panicError(nil) // It stands if the user's code ends this goroutine.
		defer func() { p.endDial(d, socket, err) }()
		err = Protect(func() (err error) {
			socket, err = p.dial(ctx, &d.progress)
			return err
		})
	}()
}

// endDial takes the result of d. It takes Node.mu.
func (p *pool) endDial(d *dial, socket Conn, err error) {
	n, start, now := p.node, d.start, time.Now()
	n.mu.Lock()
	defer n.mu.Unlock()
	defer n.kickAll(now)
	failed := p.dials.end(d, err, now)
	if err == nil {
		n.health.heard(start, now)
		n.hold.connected(d.progress.roundTrip, now)
		if n.health.state() == closed || len(p.conns) >= p.limit() {
			p.close(socket)
			return
		}
		c := newConn(p, socket, now)
		p.conns, n.pipelines = append(p.conns, c), append(n.pipelines, &c.Pipeline)
		p.trim()
	}
	if !failed || slices.ContainsFunc(p.conns, func(c *conn) bool { return !c.retired && c.flow != stuck }) {
		return // No call fails with a dial while a connection may still serve it.
	}
	n.dialFailed(err, now)
	outcome := Unreachable
	if errors.Is(err, ErrPanic) {
		outcome = Panicked
	}
	// A chunk that came during a dial that timed out gets a dial of its own.
	n.drain(outcome, wrapped(err), func(c *Chunk) bool { return !isTimeout(err) || !c.QueuedAt.After(start) })
}

// trim closes the idle connections beyond keptConns, but for one.
func (p *pool) trim() {
	spare := false
	for i := len(p.conns) - 1; i >= 0 && len(p.conns) > keptConns; i-- {
		if c := p.conns[i]; c.idle() && spare {
			c.abort(Gone, nil)
		} else if c.idle() {
			spare = true
		}
	}
}

// retire keeps every connection from taking more work.
func (p *pool) retire() {
	for _, c := range slices.Backward(p.conns) {
		p.retireOne(c)
	}
}

func (p *pool) retireOne(c *conn) {
	if c.retired = true; c.idle() {
		c.abort(Gone, nil)
	}
}

// remove forgets c, and closes its socket.
func (p *pool) remove(c *conn) {
	p.conns = slices.DeleteFunc(p.conns, func(other *conn) bool { return other == c })
	p.node.forget(&c.Pipeline)
	p.close(c.socket)
}

// close closes a socket in the background, since the goodbye of TLS can block.
func (p *pool) close(socket Conn) {
	p.closing++
	go func() {
		_ = Protect(socket.Close)
		p.node.mu.Lock()
		defer p.node.mu.Unlock()
		p.closing--
		p.node.kickAll(time.Now())
	}()
}

func (p *pool) sockets() []Conn {
	sockets := make([]Conn, len(p.conns))
	for i, c := range p.conns {
		sockets[i] = c.socket
	}
	return sockets
}
