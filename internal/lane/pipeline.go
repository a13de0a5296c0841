package lane

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redisbatch/redisbatch/internal/resp"
)

var (
	errAborted    = errors.New("nobody is waiting for the pipeline")
	errExtraReply = fmt.Errorf("%w: more replies than commands", resp.ErrProtocol)
)

// A Pipeline is the chunks that are under way on one connection, in the order in which
// they are answered. One of our own connections keeps its Pipeline, and adds to it. A
// Sender gets one that is complete, and may call its exported methods until Send returns.
//
// Its lock decides the race between a Sender that is about to write a chunk and
// a call that is about to report that chunk as never sent.
type Pipeline struct {
	node *Node
	peer string

	// Guarded by Node.mu.
	kinds   kind // of the chunks that it has had since it was last idle
	flow    flow
	watch   pipelineWatch
	items   int  // of the chunks that it holds
	asked   int  // the sum over the entries that await replies
	fresh   bool // its connection is known to be new
	writing bool // a request is being written to our own connection
	first   int  // the entry that comes back next; those before it are done with
	dropped int  // how many entries have been removed from the front

	moved atomic.Bool // the head has made progress since the watchdog last looked

	mu      sync.Mutex
	entries []entry // changes to the slice, or to an entry's chunk, need both locks
	head    int     // the entry that is being answered
	decoder resp.Decoder
	err     error // once it is set, no more bytes are taken for replies
	unsent  bool  // its Sender has had no connection for it

	onErrorReply func(reply []byte) // may be nil
}

// A flow says whether a pipeline can be expected to answer soon.
type flow uint8

const (
	flowing flow = iota
	hogged       // a large reply, which nobody expected, is in the way
	stuck        // it is quiet while the node answers others: it is dead, or its write is blocked
	aborted      // it has been given up, and its I/O has yet to end
)

// An entry is what the pipeline must know of a chunk even after giving it back.
type entry struct {
	chunk    *Chunk // nil once it has been given back
	request  []byte // kept only for a Sender
	commands int
	answered int
	received int // bytes
	released bool
	lent     bool  // its request may be being read for writing
	end      int64 // where its request ends among the bytes written to our own connection

	lane    *lane // nil for a probe
	counted bool  // it counts against the lane's window
	asked   int
	sentAt  time.Time
	sample
}

// repeatable reports whether the entry's chunk can safely be sent again elsewhere.
func (e *entry) repeatable() bool { return !e.chunk.Writes || !e.released }

// uncount takes the entry out of its lane's window.
func (e *entry) uncount() {
	if e.counted {
		e.counted = false
		e.lane.window.load -= e.cost
	}
}

// add takes c from the queue of its lane. It needs both locks.
func (p *Pipeline) add(c *Chunk, now time.Time) *entry {
	l := c.lane
	e := p.addEntry(c.Commands, now)
	l.queue.remove(c)
	l.window.load += c.cost()
	e.sample = sample{budget: c.budget(), cost: c.cost(), load: l.window.load, waited: l.window.waiting}
	e.chunk = c
	e.lane = l
	e.counted = true
	e.asked = c.asked
	c.pipeline = p
	c.position = p.dropped + len(p.entries) - 1
	c.TakenAt = now
	p.kinds |= l.kind
	p.items += max(c.Items, 1)
	p.asked += c.asked
	return e
}

var pingRequest = resp.AppendCommand(nil, "ping", "redisbatch")

// addProbe appends a PING that nobody waits for. It needs both locks.
func (p *Pipeline) addProbe(now time.Time) *entry {
	e := p.addEntry(1, now)
	e.request = pingRequest
	e.released = true
	return e
}

func (p *Pipeline) addEntry(commands int, now time.Time) *entry {
	if p.idle() {
		p.kinds = 0
		p.moved.Store(false)
		p.watch = pipelineWatch{movedAt: now, headAt: now, unproven: true, doubtful: p.watch.doubtful}
	}
	p.entries = append(p.entries, entry{commands: commands, sentAt: now})
	return &p.entries[len(p.entries)-1]
}

// idle reports whether the pipeline has no entry left. It needs Node.mu held, as do the next three.
func (p *Pipeline) idle() bool { return p.first == len(p.entries) }

// owes reports whether replies are awaited.
func (p *Pipeline) owes() bool { return !p.idle() && p.flow != aborted }

// hasRoom reports whether c may go behind what the pipeline carries.
func (p *Pipeline) hasRoom(c *Chunk) bool { return p.idle() || p.asked+c.asked <= maxAsked }

// noticeHog sets a small lane's pipeline aside if the reply under way is large, and far
// larger than is usual there. It reports whether it has.
//
// If the node is behind, it first waits for as long as that reply has queued. Calls that
// went around it sooner would only take the node's time from those that have waited longest.
func (p *Pipeline) noticeHog(now time.Time) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.flow != flowing || p.kinds&^bulk == 0 || p.head == len(p.entries) {
		return false
	}
	e := &p.entries[p.head]
	if p.received(p.head) < 2*max(smallBytes, e.asked) || e.lane == nil {
		return false
	}
	if queued := p.watch.headAt.Sub(e.sentAt) - e.lane.latency.least; now.Sub(p.watch.headAt) < queued {
		return false
	}
	p.setAside(hogged)
	return true
}

// Len returns the number of requests in the pipeline.
func (p *Pipeline) Len() int { return len(p.entries) }

// Timeouts returns how many read timeouts the whole pipeline may take. A large one gets
// more, and so does one that many calls share, since each would have had its own.
func (p *Pipeline) Timeouts() int {
	const chunksPerTimeout, most = 16, 8
	return max(p.timeoutsForSize(), min(1+p.Len()/chunksPerTimeout, most))
}

func (p *Pipeline) timeoutsForSize() int { return 1 + p.cost()/(2<<20) }

// cost returns roughly how many bytes the pipeline is expected to move.
func (p *Pipeline) cost() (cost int) {
	for i := range p.entries {
		cost += p.entries[i].cost
	}
	return cost
}

// Context returns a context that never ends. An unshared pipeline carries its
// caller's context values, so that hooks can trace it.
func (p *Pipeline) Context() context.Context {
	p.mu.Lock()
	defer p.mu.Unlock()
	if c := p.entries[0].chunk; len(p.entries) == 1 && c != nil && c.Context != nil {
		return context.WithoutCancel(c.Context)
	}
	return context.Background()
}

// Request returns request i and its number of commands. It may be sent only
// after [Pipeline.Release] has allowed that.
func (p *Pipeline) Request(i int) (request []byte, commands int) {
	return p.entries[i].request, p.entries[i].commands
}

// Release reports whether request i may be sent, and from then on counts its
// first so many commands as sent. Requests must be released in order. If it
// reports false, the Sender must still supply as many replies, which are dropped.
func (p *Pipeline) Release(i, commands int) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	e := &p.entries[i]
	if e.chunk != nil {
		if !e.released { // The wait for a connection is no part of the node's latency.
			e.released = true
			e.sentAt = time.Now()
		}
		e.chunk.Sent = max(e.chunk.Sent, commands)
	}
	return e.released
}

// Unsent says that of request i only the first so many commands reached the
// connection, and nothing of the later requests did.
func (p *Pipeline) Unsent(i, commands int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.unsent = i == 0 && commands == 0
	for ; i < len(p.entries); i++ {
		if c := p.entries[i].chunk; c != nil {
			c.Sent = max(min(c.Sent, commands), c.Answered)
		}
		commands = 0
	}
}

// Complete reports whether every reply has arrived.
func (p *Pipeline) Complete() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.head == len(p.entries)
}

// BetweenReplies reports whether the next byte starts a reply.
func (p *Pipeline) BetweenReplies() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.decoder.Between()
}

// Write takes the next bytes of the replies, split in any way. It gives each
// chunk back as soon as that has all of its own. The last waits for Send to
// return, so that its caller's next call finds the connection free.
func (p *Pipeline) Write(replies []byte) (int, error) {
	answered, err := p.decode(replies)
	if answered {
		now := time.Now()
		p.node.mu.Lock()
		p.collect(len(p.entries)-1, now)
		p.node.kickAll(now)
		p.node.mu.Unlock()
	}
	if err != nil {
		return 0, err
	}
	return len(replies), nil
}

// decode adds replies to their chunks. It reports whether that has completed one
// besides the last.
func (p *Pipeline) decode(replies []byte) (answered bool, err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.moved.Store(true)
	head := p.head
	for len(replies) > 0 && p.err == nil {
		if p.head == len(p.entries) { // Only a push may follow.
			stray := p.decoder.Between() && replies[0] != '>'
			if _, _, extra, err := p.decoder.Decode(nil, replies, 1); stray || extra > 0 || err != nil {
				p.err = errExtraReply
				p.distrust()
			}
			break
		}
		replies = p.decodeEntry(&p.entries[p.head], replies)
		if e := &p.entries[p.head]; e.answered == e.commands {
			p.head++
		}
	}
	return min(p.head, len(p.entries)-1) > head, p.err
}

func (p *Pipeline) decodeEntry(e *entry, replies []byte) (rest []byte) {
	var values []resp.Value // Those of a chunk that is gone are dropped.
	if e.chunk != nil {
		values = e.chunk.Values
	}
	known := len(values)
	values, used, answered, err := p.decoder.Decode(values, replies, e.commands-e.answered)
	for i := known; p.onErrorReply != nil && i < len(values); i++ {
		if values[i].Kind == resp.Error {
			p.onErrorReply(values[i].Data)
		}
	}
	e.answered += answered
	e.received += used
	p.err = err
	if e.chunk != nil {
		e.chunk.Values = values
		e.chunk.Answered = e.answered
	}
	return replies[used:]
}

// distrust discards the replies of the chunks that have not been given back.
func (p *Pipeline) distrust() {
	for i := range p.entries {
		if c := p.entries[i].chunk; c != nil {
			clear(c.Values)
			c.Values = c.Values[:0]
			c.Answered = 0
			p.head = min(p.head, i)
		}
	}
}

// collect gives back the answered chunks among the entries before end, and learns from
// them. It needs Node.mu held, as do the methods below.
func (p *Pipeline) collect(end int, now time.Time) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for ; p.first < min(p.head, end); p.first++ {
		e := &p.entries[p.first]
		p.node.health.heard(e.sentAt)
		p.watch = pipelineWatch{movedAt: now, headAt: now}
		p.asked -= e.asked
		if p.flow == stuck {
			p.flow = flowing
		}
		if e.counted {
			e.uncount()
			if e.released {
				e.lane.observe(e, now)
			}
		}
		p.giveBack(p.first, Answered, nil)
	}
}

// end gives back every chunk that is left, and takes no more replies.
//
// Recalled says that the server hung up. That costs a chunk an attempt, unless it may be
// another chunk's doing, or the connection may have been dead before the chunk came.
func (p *Pipeline) end(outcome Outcome, err error) {
	err = wrapped(err)
	p.setAside(aborted)
	p.mu.Lock()
	defer p.mu.Unlock()
	alone := len(p.entries)-p.first == 1
	for i := p.first; i < len(p.entries); i++ {
		e := &p.entries[i]
		if c := e.chunk; c != nil && outcome == Recalled {
			cut := e.received > 0 || (c.Writes && c.Sent < c.Commands && !p.unsent)
			if c.NoResend || (alone && (p.fresh || cut)) {
				p.giveBack(i, Broken, err)
			}
		}
		p.giveBack(i, outcome, err)
	}
	if p.err == nil {
		p.err = errAborted
	}
}

// setAside stops the pipeline from counting against any window.
func (p *Pipeline) setAside(as flow) {
	p.flow = as
	for i := p.first; i < len(p.entries); i++ {
		p.entries[i].uncount()
	}
}

// withdraw gives c back at once.
func (p *Pipeline) withdraw(c *Chunk) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.giveBack(c.position-p.dropped, Withdrawn, nil)
}

// giveBackIf gives back the chunks whose entries meet a condition.
func (p *Pipeline) giveBackIf(outcome Outcome, err error, condition func(*entry) bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for i := p.first; i < len(p.entries); i++ {
		if e := &p.entries[i]; e.chunk != nil && condition(e) {
			p.giveBack(i, outcome, err)
		}
	}
}

// giveBack returns the chunk of entry i, if it is still here. It needs both locks.
func (p *Pipeline) giveBack(i int, outcome Outcome, err error) {
	e := &p.entries[i]
	c := e.chunk
	if c == nil {
		return
	}
	if e.lent && e.released { // The rest may still be written, and a transaction must not be torn.
		c.Sent = c.Commands
	}
	c.Received = p.received(i)
	c.Peer = p.peer
	c.Borrowed = e.lent
	e.chunk = nil
	p.items -= max(c.Items, 1)
	p.node.sizes.learn(c)
	c.giveBack(outcome, err)
}

// received returns the bytes that entry i has received or been told to expect. It needs p.mu held.
func (p *Pipeline) received(i int) int {
	if i == p.head {
		return p.entries[i].received + p.decoder.Pending()
	}
	return p.entries[i].received
}
