package redisbatch

import (
	"math"
	"math/rand/v2"
	"strings"
	"time"

	"github.com/redisbatch/redisbatch/internal/callopt"
	"github.com/redisbatch/redisbatch/internal/lane"
)

const (
	// ownIOTime is how long a lone caller does its own I/O, deaf to its context,
	// before it leaves the nodes that have not answered to goroutines.
	ownIOTime = 10 * time.Millisecond
	// maxLoneCalls is the most calls that may be running for one to count as lone.
	// With more, sharing pipelines saves more than goroutines cost.
	maxLoneCalls = 2

	// maxStandInWait is the longest that a read waits for a node before it asks a
	// stand-in. Waiting for an error would outlast most deadlines.
	maxStandInWait = 500 * time.Millisecond
)

// A call is one batch on its way through plan, send and settle.
//
// Only the caller's goroutine touches a call, its input and its results. Other
// goroutines see chunks, which refer to none of these. That is what lets a call
// return at any moment.
//
// An unfinished item is in exactly one place: behind an earlier op on its key,
// in unplanned, in a route's backlog, in a pause, or in a chunk that is under way.
type call struct {
	planner
	pauses   pauses
	underWay []*chunk
	wakeup   *lane.Wakeup

	settings     callopt.Options
	deadline     time.Time       // the context's, or zero
	tableChanged <-chan struct{} // closed if the table has changed since the backlogs were planned
	hashed       bool
	bytesSent    int
}

// run leaves every item finished.
func (c *call) run(start time.Time) {
	c.client.running.Add(1)
	defer c.client.running.Add(-1)
	if err := c.prepare(start); err != nil {
		c.failRemaining(err)
	}
	for c.unfinished > 0 {
		c.dispatch()
		c.needResults()
		if c.unfinished > 0 && !c.hasWork() {
			c.wait()
		}
		c.collect()
		if c.unfinished > 0 && c.ctx.Err() != nil {
			c.abandon()
		}
	}
	c.needResults()
}

// prepare checks and hashes the ops, and plans all that can start.
func (c *call) prepare(start time.Time) error {
	writes := c.check()
	if c.unfinished == 0 {
		return nil
	}
	if c.ctx.Err() != nil {
		return contextError(c.ctx)
	}
	if err := c.client.awaitTable(c.ctx, start); err != nil {
		return err
	}
	c.deadline, _ = c.ctx.Deadline()
	c.settings = callopt.From(c.ctx)
	c.tableChanged = c.client.table.Changed()
	if !c.client.table.OneSlot() {
		c.needSlots()
	}
	if writes > 0 && c.unfinished > 1 {
		c.chainByKey()
	} else if writes == 0 && c.client.opts.ReadFromReplicas && !c.settings.PrimaryOnly {
		c.replicaReads, c.replicaPick = true, rand.IntN(1<<30)
	}
	for i := range c.items {
		if c.interrupted(i) {
			return contextError(c.ctx)
		}
		if item := &c.items[i]; !item.finished && !item.blocked && !c.plan(i) {
			c.unserved(i)
		}
	}
	return nil
}

func (c *call) needSlots() {
	if !c.hashed {
		c.hash()
		c.hashed = true
	}
}

func (c *call) unserved(i int) {
	c.client.table.RefreshSoon()
	(&settlement{call: c}).retry(i, errUnserved)
}

// dispatch hands nodes as many chunks as they may have, a node at a time in turn.
func (c *call) dispatch() {
	select {
	case <-c.tableChanged:
		c.tableChanged = c.client.table.Changed()
		c.unplan()
	default:
	}
	for c.unplanned.len > 0 {
		if i := c.pop(&c.unplanned); !c.plan(i) {
			c.unserved(i)
		}
	}

	ownIOUntil := c.ownIODeadline()
	if !ownIOUntil.IsZero() {
		defer c.handOverBegun()
	}
	for sent := true; sent; {
		sent = false
		for r := range c.routes {
			if c.maySend(&c.routes[r]) && c.ctx.Err() == nil {
				c.submit(c.cut(r), ownIOUntil)
				sent = true
			}
		}
	}
	if !ownIOUntil.IsZero() {
		c.needResults()
		c.awaitBegun(ownIOUntil)
	}
}

// ownIODeadline returns until when the caller may do its own I/O, or zero if it should not.
func (c *call) ownIODeadline() time.Time {
	if len(c.underWay) > 0 || c.client.direct == nil || c.client.running.Load() > maxLoneCalls {
		return time.Time{}
	}
	now := time.Now()
	if c.deadline.IsZero() {
		return now.Add(ownIOTime)
	}
	return now.Add(min(ownIOTime, c.deadline.Sub(now)/4))
}

// awaitBegun reads the replies to the chunks that the caller has written itself.
// It settles each while the later nodes are still at work, unless a hook would
// then run, and might panic or dawdle, while pipelines wait for this goroutine.
func (c *call) awaitBegun(until time.Time) {
	remaining := c.underWay[:0]
	for i, k := range c.underWay {
		c.underWay[i] = nil
		if begun := k.begun; begun != nil {
			k.begun = nil
			k.node.Await(begun, until)
		}
		if k.Back() && c.client.opts.Hooks.Exchange == nil {
			c.settle(k)
		} else {
			remaining = append(remaining, k)
		}
	}
	c.underWay = remaining
}

// handOverBegun leaves to goroutines the pipelines that the caller has written and
// not read. There are some only if a net.Conn of the user's has panicked.
func (c *call) handOverBegun() {
	for _, k := range c.underWay {
		if k != nil && k.begun != nil {
			k.node.HandOver(k.begun)
		}
	}
}

func (c *call) submit(k *chunk, ownIOUntil time.Time) {
	route, now := &c.routes[k.route], time.Now()
	oneOfSeveral := route.backlog.len > 0 || route.underWay > 1
	k.Context, k.Deadline, k.Wakeup, k.Timed = c.ctx, c.deadline, c.wakeup, c.client.opts.Hooks.Exchange != nil
	k.MaxSilence = c.settings.MaxSilence
	k.Urgent = oneOfSeveral || c.successors != nil || c.replicaReads || c.client.opts.MaxParallelism != math.MaxInt
	if k.role != asPrimary {
		wait := maxStandInWait
		if !c.deadline.IsZero() { // leave the stand-in most of the time that remains
			wait = min(wait, c.deadline.Sub(now)/3)
		}
		k.standInAt = now.Add(wait)
	}
	c.bytesSent += k.bytes
	c.underWay = append(c.underWay, k)
	if oneOfSeveral || !now.Before(ownIOUntil) {
		k.node.Submit(&k.Chunk, now)
	} else {
		k.begun = k.node.Begin(&k.Chunk, now, ownIOUntil)
	}
}

// wait blocks until there may be something to do, or the context ends.
func (c *call) wait() {
	select {
	case <-c.wakeup.C:
		return
	default:
	}
	at := c.pauses.nextEnd()
	for _, k := range c.underWay {
		at = earlier(at, k.standInAt)
	}
	var alarm <-chan time.Time
	if !at.IsZero() {
		alarm = time.After(time.Until(at))
	}
	var tableChanged <-chan struct{}
	if c.hasBacklog() {
		tableChanged = c.tableChanged
	}
	var closed <-chan struct{}
	if len(c.pauses.all) > 0 {
		closed = c.client.table.Closed()
	}
	select {
	case <-c.wakeup.C:
	case <-alarm:
	case <-tableChanged:
	case <-closed:
		c.pauses.cutShort()
	case <-c.ctx.Done():
	}
}

// earlier returns the earlier of two times, where zero is never.
func earlier(a, b time.Time) time.Time {
	if a.IsZero() || !b.IsZero() && b.Before(a) {
		return b
	}
	return a
}

// collect settles the chunks that are back or overdue, and ends the pauses that are over.
func (c *call) collect() {
	remaining := c.underWay[:0]
	for _, k := range c.underWay {
		if !k.standInAt.IsZero() && !k.Back() && time.Now().After(k.standInAt) {
			k.node.Withdraw(&k.Chunk)
		}
		if k.Back() {
			c.settle(k)
		} else {
			remaining = append(remaining, k)
		}
	}
	clear(c.underWay[len(remaining):])
	c.underWay = remaining
	if c.ctx.Err() == nil {
		c.pauses.end(&c.batch)
	}
}

// abandon finishes every item without waiting, once the context has ended.
func (c *call) abandon() {
	for _, k := range c.underWay {
		k.node.Withdraw(&k.Chunk)
	}
	c.collect()
	cause := contextError(c.ctx)
	for r := range c.routes {
		route := &c.routes[r]
		c.failAll(&route.backlog, &NodeError{route.node.Addr, cause})
	}
	c.pauses.fail(&c.batch)
	c.failRemaining(cause)
}

// settle gives each item of k, which is back, its result or its next step.
func (c *call) settle(k *chunk) {
	s := settlement{call: c, node: k.node, chunk: k}
	s.run()
	c.returned(k, s.answered)
	if hook := c.client.opts.Hooks.Exchange; hook != nil {
		hook(c.ctx, c.exchangeInfo(k, &s))
	}
	s.settleBacklog()
	releaseChunk(c.client, k)
}

func (c *call) exchangeInfo(k *chunk, s *settlement) ExchangeInfo {
	var tally statusTally
	for _, i := range k.items {
		if c.items[i].finished {
			tally[c.results[i].Status]++
		}
	}
	info := ExchangeInfo{
		Addr: k.node.Addr, Replica: k.role == asReplica, Attempt: k.attempt, Items: len(k.items), Commands: k.Commands,
		Redirects: s.redirects, Retries: s.retries, Statuses: tally.counts(),
		Start: k.QueuedAt, QueueWait: k.BackAt.Sub(k.QueuedAt), Duration: k.BackAt.Sub(k.QueuedAt), Err: s.err,
		Command: strings.ToUpper(string(k.name)), Peer: k.Peer, DB: c.client.db,
	}
	if !k.TakenAt.IsZero() {
		info.QueueWait = min(max(k.TakenAt.Sub(k.QueuedAt), 1), info.Duration)
	}
	if c.client.direct != nil {
		info.DB = c.client.direct.DB()
	}
	return info
}

func (c *call) endInfo(method string, start time.Time, err error) CallEndInfo {
	info := CallEndInfo{
		Method: method, Items: len(c.results), Statuses: c.tally.counts(),
		BytesSent: c.bytesSent, Duration: time.Since(start), Err: err,
	}
	for i := range c.results {
		info.BytesReceived += len(c.results[i].Value)
	}
	return info
}
