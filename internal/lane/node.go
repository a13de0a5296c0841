package lane

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"math/bits"
	"runtime"
	"slices"
	"sync"
	"time"

	"github.com/redisbatch/redisbatch/internal/callback"
)

// Config holds what is the same for all the nodes of a client.
type Config struct {
	// MaxItems and MaxBytes bound what chunks may add up to in a Sender's pipeline.
	MaxItems, MaxBytes int

	// ReadTimeout and WriteTimeout bound silence while replies are awaited, and while a
	// request cannot be written. 0 or less is no limit. A Sender enforces them itself
	// for what it has been given.
	ReadTimeout, WriteTimeout time.Duration

	// MaxConns is how many connections there may be at once. 0 is any number.
	MaxConns int
}

// A carrier puts a node's chunks on connections. Its methods need Node.mu held.
type carrier interface {
	// ready reports whether chunks of l could be sent now. If not, it may start a dial.
	ready(l *lane, now time.Time) bool

	// carry sends what l has queued. It runs on a goroutine of its own, and releases
	// the lock during I/O.
	carry(l *lane, now time.Time)

	// probe finds out whether the node answers on another connection than those that
	// have been quiet since the given time. With dial, that may be a new one.
	probe(quietSince time.Time, dial bool, now time.Time)

	// abort ends p, as far as that is possible.
	abort(p *Pipeline, outcome Outcome, err error)

	// maintain does the carrier's part of a tick, and reports whether it is dialling.
	maintain(now time.Time) bool
}

// A Node carries chunks to one server. It runs goroutines only while it has work.
type Node struct {
	cfg     *Config
	carrier carrier
	pool    *pool // the carrier, unless that is a borrower

	mu        sync.Mutex
	lanes     [numLanes]*lane
	pipelines []*Pipeline // one for each connection of a pool, or for each Send under way
	sizes     sizes
	health    health
	watchdog  watchdog
	smallAt   time.Time // when a caller last submitted a small chunk
	closed    error     // why, once it is
}

// NewNode returns a Node that reaches its server by t. It calls onSilent, with no lock
// held, again and again while the server has long failed to answer.
func NewNode(t Transport, cfg *Config, onSilent func()) *Node {
	n := &Node{cfg: cfg, sizes: sizes{}}
	n.watchdog = watchdog{node: n, onSilent: onSilent}
	if t.Dial != nil {
		n.pool = &pool{node: n, dial: t.Dial}
		n.carrier = n.pool
	} else {
		n.carrier = &borrower{node: n, sender: t.Sender}
	}
	for i := range n.lanes {
		n.lanes[i] = &lane{kind: 1 << i}
	}
	return n
}

// Submit sends c, or queues it. It comes back through its Caller, whatever happens.
func (n *Node) Submit(c *Chunk, now time.Time) {
	c.Caller.underWay.Add(1)
	c.QueuedAt = now
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.closed != nil {
		c.giveBack(Down, n.closed)
		return
	}
	n.sizes.recall(c)
	l := n.lanes[bits.TrailingZeros8(uint8(c.kind()))]
	c.lane = l
	c.asked = asks(c)
	n.watchdog.start(now)
	if !c.Background {
		n.watchdog.wantedAt = now
		if l.kind&bulk == 0 {
			n.smallAt = now
		}
	}
	if n.health.skips(c, now) {
		c.giveBack(Skipped, nil)
		return
	}
	l.push(c, now)
	if conn := c.Caller.claim(n.pool, c, now); conn != nil {
		conn.writeFor(l, now, c.Caller.until)
	} else {
		n.kick(l, now)
	}
}

// kick starts a goroutine for l if it has work that can go. It needs n.mu held.
//
// Large pipelines save system calls when the CPU is the limit, and small ones save
// time when it is not. So the scheduler decides: the goroutine takes whatever has
// queued up by the time it gets to run. On an idle CPU that is at once.
func (n *Node) kick(l *lane, now time.Time) {
	if l.starting || l.next(now) == nil || !n.carrier.ready(l, now) {
		return
	}
	l.starting = true
	go func() {
		// The callers that are ready to run can then join this pipeline. They may be many
		// with nothing on the wire, if they take longer over a reply than the node does.
		runtime.Gosched()
		now := time.Now()
		n.mu.Lock()
		defer n.mu.Unlock()
		l.starting = false
		n.carrier.carry(l, now)
	}()
}

func (n *Node) kickAll(now time.Time) {
	for _, l := range n.lanes {
		n.kick(l, now)
	}
}

// drain gives back the unsent chunks that meet a condition. It needs n.mu held.
func (n *Node) drain(outcome Outcome, err error, condition func(*Chunk) bool) {
	for _, l := range n.lanes {
		l.drain(outcome, err, condition)
	}
}

// dialFailed notes that a dial from start has left the node with no connection, and spares
// each queued chunk a failure of its own. One that came during a dial that timed out gets
// another. It needs n.mu held.
func (n *Node) dialFailed(outcome Outcome, err error, start, now time.Time) {
	n.health.dialFailed(err, now)
	n.watchdog.start(now) // The dial may have outlasted it, and it alone finds out when the node is back.
	n.drain(outcome, wrapped(err), func(c *Chunk) bool { return !isTimeout(err) || !c.QueuedAt.After(start) })
}

// wrapped returns err as a comparable error, whatever a Dialer or a hook made it of.
func wrapped(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%w", err)
}

// Withdraw has c given back at once, with the replies that have arrived. If it
// has not been sent, it never will be.
func (n *Node) Withdraw(c *Chunk) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if c.queue != nil {
		c.queue.remove(c)
		c.giveBack(Withdrawn, nil)
	} else if c.pipeline != nil {
		c.pipeline.withdraw(c)
	}
}

// Exchange submits c and returns when it is back, which is soon after ctx ends.
func (n *Node) Exchange(ctx context.Context, c *Chunk) {
	c.Caller = NewCaller()
	c.Context = ctx
	n.Submit(c, time.Now())
	select {
	case <-c.Caller.C:
	case <-ctx.Done():
		n.Withdraw(c)
	}
}

// Recall gives back the work that could go to another node instead: what is
// queued and, if the server is silent, what is safe to send again.
func (n *Node) Recall() {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.drain(Recalled, errRecalled, always)
	if n.Suspect() {
		for _, p := range n.pipelines {
			p.giveBackIf(Recalled, errRecalled, (*entry).repeatable)
		}
	}
}

// Connect returns once the node has a connection, and sends nothing. With a Sender it
// returns at once.
func (n *Node) Connect(ctx context.Context) error {
	c := &Chunk{Commands: 1, Items: 1, Background: true}
	if n.pool != nil {
		n.Exchange(ctx, c)
	}
	if c.Outcome == Withdrawn {
		return ctx.Err()
	}
	return c.Err
}

// Warm dials until reads and writes can each have a connection. It waits for that for a
// second at most, and leaves a failure for the next chunk to find.
func (n *Node) Warm(ctx context.Context) {
	if n.pool == nil {
		return
	}
	n.mu.Lock()
	n.pool.wanted = 2
	n.pool.dialWanted(time.Now())
	dials := slices.Clone(n.pool.dials.underWay)
	n.mu.Unlock()
	ctx, cancel := context.WithTimeout(ctx, longSilence)
	defer cancel()
	for _, d := range dials {
		select {
		case <-d.ctx.Done():
		case <-ctx.Done():
		}
	}
}

// DropIdle keeps the node's present connections from taking more work.
func (n *Node) DropIdle() {
	if b, ok := n.carrier.(*borrower); ok {
		b.dropIdle()
		return
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	n.pool.retire()
}

// Close ends the work under way with err, and any that is submitted later. It closes
// the connections that the Node owns.
func (n *Node) Close(err error) {
	n.mu.Lock()
	if n.closed == nil {
		n.closed = err
	}
	n.drain(Down, err, always)
	var closers []func() error
	if n.pool != nil {
		for _, c := range n.pool.conns {
			reset := !c.idle()
			closers = append(closers, func() error { return c.socket.Close(reset) })
		}
	}
	for _, p := range slices.Clone(n.pipelines) {
		n.carrier.abort(p, Down, err)
		p.end(Down, err) // This does not wait for a writer.
	}
	n.mu.Unlock()
	for _, closeSocket := range closers {
		_ = callback.Protect(closeSocket)
	}
}

// Suspect reports whether the server has failed to answer, and not answered since.
func (n *Node) Suspect() bool { return !n.health.is(healthy) }

// Busy reports whether the node has work, queued or sent.
func (n *Node) Busy() bool {
	stats := n.Stats()
	return stats.Queued+stats.InFlight > 0
}

// LateAfter returns how long a small read may take before it is late for this node.
// A stall does not raise it.
func (n *Node) LateAfter() time.Duration {
	n.mu.Lock()
	defer n.mu.Unlock()
	return max(3*n.usualLatency(reads), tick/4)
}

// usualLatency returns the highest latency among the given lanes. Without a sample
// it goes by the other lanes, and then by a guess. It needs n.mu held.
func (n *Node) usualLatency(of kind) time.Duration {
	var theirs, others time.Duration
	for _, l := range n.lanes {
		if l.kind&of != 0 {
			theirs = max(theirs, l.latency.usual)
		} else {
			others = max(others, l.latency.usual)
		}
	}
	return cmp.Or(theirs, others, noticeable)
}

// Overloaded reports whether chunks are waiting because the node cannot keep up.
func (n *Node) Overloaded() bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	return slices.ContainsFunc(n.lanes[:], func(l *lane) bool {
		if !l.window.waiting || l.queue.head == nil {
			return false
		}
		// A Sender's pipelines can run out before the window has a limit.
		return l.window.limit > 0 || (l.overdue == 0 && time.Since(l.queue.head.QueuedAt) > noticeable)
	})
}

// StreamShare returns how many items a call that streams may have under way.
//
// A server works through what it has been sent before it turns to a small call. So
// while there are small calls, a stream gets only about one round trip's worth of work
// ahead, which keeps it moving and at worst doubles their latency.
func (n *Node) StreamShare() int {
	// A server gets through an item in about itemTime. With fewer than minShare at a
	// time, a stream would spend its time on system calls.
	const itemTime, minShare = time.Microsecond, 128
	now := time.Now()
	n.mu.Lock()
	defer n.mu.Unlock()
	if now.Sub(n.smallAt) > noticeable {
		return math.MaxInt
	}
	roundTrip := longSilence
	for _, l := range n.lanes {
		roundTrip = min(roundTrip, cmp.Or(l.latency.least, roundTrip))
	}
	return max(int(roundTrip/itemTime), minShare)
}

// Stats is a node's figures at one moment.
type Stats struct {
	Healthy          bool // unlike Suspect, it is not reset while the node is not needed
	Conns            int  // that the Node owns
	Queued, InFlight int  // items
	Dials, Shed      int  // since the Node was made; Shed counts items
}

// Stats does no I/O.
func (n *Node) Stats() Stats {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.stats()
}

func (n *Node) stats() (s Stats) {
	s.Healthy = !n.Suspect() && !n.health.lapsed
	for _, l := range n.lanes {
		s.Queued += l.queue.items + l.deferred.items
		s.Shed += l.shed
	}
	for _, p := range n.pipelines {
		s.InFlight += p.items
	}
	if n.pool != nil {
		s.Conns = len(n.pool.conns)
		s.Dials = n.pool.dials.count
	}
	return s
}
