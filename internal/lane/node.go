package lane

import (
	"cmp"
	"context"
	"math"
	"runtime"
	"slices"
	"sync"
	"time"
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

	// bypass reports whether small reads have a way around a large reply, and starts
	// to make one if not.
	bypass(now time.Time) bool

	// abort ends p, as far as that is possible.
	abort(p *Pipeline, outcome Outcome, err error)

	// maintain does the carrier's part of a tick, and reports whether it is dialling.
	maintain(now time.Time) bool
}

// A Node carries chunks to one server. It runs goroutines only while it has work.
type Node struct {
	cfg     *Config
	carrier carrier

	mu        sync.Mutex
	lanes     [4]lane
	hold      hold
	pipelines []*Pipeline // one for each connection of a pool, or for each Send under way
	health    health
	watchdog  watchdog
	smallAt   time.Time // when a caller last submitted a small chunk
}

// NewNode returns a Node that reaches its server by t. It calls onSilent, with no lock
// held, again and again while the server has long failed to answer.
func NewNode(t Transport, cfg *Config, onSilent func()) *Node {
	n := &Node{cfg: cfg}
	n.hold, n.watchdog = hold{node: n}, watchdog{node: n, onSilent: onSilent}
	if t.Dial != nil {
		n.carrier = &pool{node: n, dial: t.Dial}
	} else {
		n.carrier = &borrower{node: n, sender: t.Sender}
	}
	for i := range n.lanes {
		n.lanes[i].kind = 1 << i
	}
	return n
}

// Submit sends c, or queues it. It comes back through its Caller, whatever happens.
func (n *Node) Submit(c *Chunk, now time.Time) {
	c.Caller.underWay.Add(1)
	c.QueuedAt = now
	l := n.laneOf(c)
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.health.state() == closed {
		c.giveBack(Gone, n.health.err)
		return
	}
	n.watchdog.start(!c.Background, now)
	if n.health.skips(c, now) {
		c.giveBack(Skipped, nil)
		return
	}
	if l.kind&bulk == 0 && !c.Background {
		n.smallAt = now
	}
	n.hold.push(c, l, now)
	if conn := c.Caller.claim(n.carrier, l, c, now); conn != nil {
		conn.writeFor(l, now, c.Caller.until)
	} else {
		n.kick(l, now)
	}
}

func (n *Node) laneOf(c *Chunk) *lane { return &n.lanes[c.kind().index()] }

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
	crowded := l.window.load > 0
	go func() {
		if crowded {
			runtime.Gosched() // The callers that are ready to run can then join this pipeline.
		}
		now := time.Now()
		n.mu.Lock()
		defer n.mu.Unlock()
		l.starting = false
		n.carrier.carry(l, now)
	}()
}

func (n *Node) kickAll(now time.Time) {
	for i := range n.lanes {
		n.kick(&n.lanes[i], now)
	}
}

// unlocked runs f, which may panic or end its goroutine, with n.mu released.
func (n *Node) unlocked(f func()) {
	n.mu.Unlock()
	defer n.mu.Lock()
	f()
}

// drain gives back the unsent chunks that meet a condition. It needs n.mu held.
func (n *Node) drain(outcome Outcome, err error, condition func(*Chunk) bool) {
	giveBack := func(c *Chunk) { c.giveBack(outcome, err) }
	for i := range n.lanes {
		n.lanes[i].queue.take(condition, giveBack)
	}
	n.hold.queue.take(condition, giveBack)
}

// dialFailed notes that the node cannot be reached. The dial may have outlasted the
// watchdog, which alone finds out when the node is back. It needs n.mu held.
func (n *Node) dialFailed(err error, now time.Time) {
	n.health.dialFailed(err, now)
	n.watchdog.start(false, now)
}

// forget drops p, which has ended. It needs n.mu held.
func (n *Node) forget(p *Pipeline) {
	n.pipelines = slices.DeleteFunc(n.pipelines, func(other *Pipeline) bool { return other == p })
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
	c.Caller, c.Context = NewCaller(), ctx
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
	n.drain(Recalled, nil, always)
	if n.Suspect() {
		for _, p := range n.pipelines {
			p.giveBackIf(Recalled, (*entry).repeatable)
		}
	}
}

// DropIdle keeps the node's present connections from taking more work.
func (n *Node) DropIdle() {
	switch carrier := n.carrier.(type) {
	case *borrower:
		carrier.dropIdle()
	case *pool:
		n.mu.Lock()
		defer n.mu.Unlock()
		carrier.retire()
	}
}

// Close ends the work under way with err, and any that is submitted later. It closes
// the connections that the Node owns.
func (n *Node) Close(err error) {
	n.mu.Lock()
	n.health.become(closed, err, time.Now())
	n.drain(Gone, err, always)
	var sockets []Conn
	if p, own := n.carrier.(*pool); own {
		sockets = p.sockets()
	}
	for _, p := range slices.Clone(n.pipelines) {
		n.carrier.abort(p, Gone, err)
	}
	n.mu.Unlock()
	for _, socket := range sockets {
		_ = Protect(socket.Close)
	}
}

// Suspect reports whether the server has failed to answer, and not answered since.
func (n *Node) Suspect() bool { return n.health.state() != healthy }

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
	return max(3*n.usualLatency(smallReads), tick/4)
}

// usualLatency returns the highest latency among the given lanes. Without a sample
// it goes by the other lanes, and then by a guess. It needs n.mu held.
func (n *Node) usualLatency(of kind) time.Duration {
	var theirs, others time.Duration
	for i := range n.lanes {
		if l := &n.lanes[i]; l.kind&of != 0 {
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
	for i := range n.lanes {
		// A Sender's pipelines can run out before the window has a limit.
		if l := &n.lanes[i]; l.window.waiting && l.queue.head != nil &&
			(l.window.limit > 0 || n.hold.overdue[i].IsZero() && time.Since(l.queue.head.QueuedAt) > noticeable) {
			return true
		}
	}
	return false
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
	for i := range n.lanes {
		roundTrip = min(roundTrip, cmp.Or(n.lanes[i].latency.least, roundTrip))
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
func (n *Node) Stats() (s Stats) {
	n.mu.Lock()
	defer n.mu.Unlock()
	s.Healthy, s.Queued = !n.Suspect() && !n.health.lapsed, n.hold.queue.items
	for i := range n.lanes {
		l := &n.lanes[i]
		s.Queued, s.Shed = s.Queued+l.queue.items, s.Shed+l.shed
	}
	for _, p := range n.pipelines {
		s.InFlight += p.items
	}
	if p, own := n.carrier.(*pool); own {
		s.Conns, s.Dials = len(p.conns), p.dials.count
	}
	return s
}
