package lane

import (
	"context"
	"errors"
	"fmt"
	"sync"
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
	writing bool // a request is being written to our own connection
	first   int  // the entry that comes back next; those before it are done with
	dropped int  // how many entries have been removed from the front

	backlogEnd int // the position after its last entry when the node was last silent

	mu      sync.Mutex
	entries []entry // changes to the slice, or to an entry's chunk, need both locks
	head    int     // the entry that is being answered
	decoder resp.Decoder
	err     error // once it is set, no more bytes are taken for replies
	moved   bool  // the head has made progress since the watchdog last looked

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

	lane   *lane // whose window it counts against; nil for a probe, and once it is set aside
	kind   kind
	cost   int
	budget time.Duration
	waited bool // as in a sample
	load   int
	sentAt time.Time
}

// repeatable reports whether the entry's chunk can safely be sent again elsewhere.
func (e *entry) repeatable() bool { return !e.chunk.Writes || !e.released }

// add appends c, which is the head of l, or a probe if l is nil. It needs both locks.
func (p *Pipeline) add(c *Chunk, l *lane, now time.Time) *entry {
	if p.idle() {
		p.kinds, p.moved = 0, false
		longIdle := !p.watch.movedAt.IsZero() && now.Sub(p.watch.movedAt) >= longSilence
		p.watch = pipelineWatch{movedAt: now, headAt: now, unproven: true, longIdle: longIdle}
	}
	e := entry{chunk: c, commands: c.Commands, lane: l, cost: c.cost(), budget: c.budget(), sentAt: now}
	if l != nil {
		l.queue.remove(c)
		l.window.load += e.cost
		e.kind, e.waited, e.load = l.kind, l.window.waiting, l.window.load
		p.kinds |= l.kind
	}
	c.pipeline, c.position, c.TakenAt = p, p.dropped+len(p.entries), now
	p.entries, p.items = append(p.entries, e), p.items+max(c.Items, 1)
	return &p.entries[len(p.entries)-1]
}

var pingRequest = resp.AppendCommand(nil, "ping", "redisbatch")

// addProbe appends a PING that nobody waits for. It needs both locks.
func (p *Pipeline) addProbe(now time.Time) *entry {
	e := p.add(&Chunk{Commands: 1}, nil, now)
	e.chunk, e.released, p.items = nil, true, p.items-1
	return e
}

// idle reports whether the pipeline awaits no reply. It needs Node.mu held.
func (p *Pipeline) idle() bool { return p.first == len(p.entries) }

// inTheWay reports whether a small chunk would wait long behind what the pipeline
// carries. It needs Node.mu held.
func (p *Pipeline) inTheWay() bool { return !p.idle() && (p.kinds&bulk != 0 || p.flow == hogged) }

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
// reports false, the Sender either sends nothing and calls [Pipeline.Skip], or
// sends a harmless command in place of each.
func (p *Pipeline) Release(i, commands int) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	e := &p.entries[i]
	if e.chunk != nil {
		if !e.released { // The wait for a connection is no part of the node's latency.
			e.released, e.sentAt = true, time.Now()
		}
		e.chunk.Sent = max(e.chunk.Sent, commands)
	}
	return e.released
}

// Skip says that request i was not released and is left out, so it gets no reply.
func (p *Pipeline) Skip(i int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.entries[i].answered = p.entries[i].commands
	p.advance()
}

// Unsent says that of request i only the first so many commands reached the
// connection, and nothing of the later requests did.
func (p *Pipeline) Unsent(i, commands int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for ; i < len(p.entries); i, commands = i+1, 0 {
		if c := p.entries[i].chunk; c != nil {
			c.Sent = max(min(c.Sent, commands), c.Answered)
		}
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
	p.moved = true
	head := p.head
	for len(replies) > 0 && p.err == nil {
		if p.head == len(p.entries) { // Only a push may follow.
			if _, _, extra, err := p.decoder.Decode(nil, replies, 1); extra > 0 || err != nil {
				p.err = errExtraReply
				p.distrust()
			}
			break
		}
		replies = p.decodeEntry(&p.entries[p.head], replies)
		p.advance()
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
	e.answered, e.received, p.err = e.answered+answered, e.received+used, err
	if e.chunk != nil {
		e.chunk.Values, e.chunk.Answered = values, e.answered
	}
	return replies[used:]
}

// advance moves the head past the entries that need no more replies.
func (p *Pipeline) advance() {
	for p.head < len(p.entries) && p.entries[p.head].answered == p.entries[p.head].commands {
		p.head++
	}
}

// distrust discards the replies of the chunks that have not been given back.
func (p *Pipeline) distrust() {
	for i := range p.entries {
		if c := p.entries[i].chunk; c != nil {
			clear(c.Values)
			c.Values, c.Answered, p.head = c.Values[:0], 0, min(p.head, i)
		}
	}
}

// collect gives back the answered chunks among the entries before end, and learns from
// them. It needs Node.mu held, as do the methods below.
func (p *Pipeline) collect(end int, now time.Time) {
	p.mu.Lock()
	defer p.mu.Unlock()
	kinds, smallCost := kind(0), 0
	for ; p.first < min(p.head, end); p.first++ {
		e := &p.entries[p.first]
		p.node.watchdog.answered(p, e, now)
		if l := e.lane; l != nil {
			l.window.load, e.lane = l.window.load-e.cost, nil
			if e.released {
				l.observe(e, now)
				if kinds |= l.kind; l.kind&bulk == 0 {
					smallCost += e.cost
				}
			}
		}
		p.giveBack(p.first, Answered, nil)
	}
	if kinds != 0 {
		p.node.hold.answered(kinds, smallCost, now)
	}
}

// end gives back every chunk that is left, and takes no more replies. With Stale, a
// chunk that has had some of its replies is Broken.
func (p *Pipeline) end(outcome Outcome, err error) {
	err = wrapped(err)
	p.setAside(aborted)
	p.mu.Lock()
	defer p.mu.Unlock()
	for i := p.first; i < len(p.entries); i++ {
		if outcome == Stale && p.entries[i].received > 0 {
			p.giveBack(i, Broken, err)
		} else {
			p.giveBack(i, outcome, err)
		}
	}
	if p.err == nil {
		p.err = errAborted
	}
}

// setAside stops the pipeline from counting against any window.
func (p *Pipeline) setAside(as flow) {
	p.flow = as
	for i := p.first; i < len(p.entries); i++ {
		if e := &p.entries[i]; e.lane != nil {
			e.lane.window.load, e.lane = e.lane.window.load-e.cost, nil
		}
	}
}

// withdraw gives c back at once.
func (p *Pipeline) withdraw(c *Chunk) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.giveBack(c.position-p.dropped, Withdrawn, nil)
}

// giveBackIf gives back the chunks whose entries meet a condition.
func (p *Pipeline) giveBackIf(outcome Outcome, condition func(*entry) bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for i := p.first; i < len(p.entries); i++ {
		if e := &p.entries[i]; e.chunk != nil && condition(e) {
			p.giveBack(i, outcome, nil)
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
	c.Received, c.Peer, c.Borrowed = p.received(i), p.peer, e.lent
	e.chunk, p.items = nil, p.items-max(c.Items, 1)
	c.giveBack(outcome, err)
}

// received returns the bytes that entry i has received or been told to expect. It needs p.mu held.
func (p *Pipeline) received(i int) int {
	if i == p.head {
		return p.entries[i].received + p.decoder.Pending()
	}
	return p.entries[i].received
}
