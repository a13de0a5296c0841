package redisbatch

import (
	"context"
	"fmt"
	"math/rand/v2"
	"strings"
	"time"

	"github.com/redisbatch/redisbatch/internal/callopt"
	"github.com/redisbatch/redisbatch/internal/lane"
)

// A call is one batch on its way through plan, send and settle. It drives its parts,
// and each part calls only those after it: retrier, planner, ledger.
//
// Only the caller's goroutine touches a call, its input and its results. Other
// goroutines see chunks, which refer to none of these. That is what lets a call
// return at any moment.
//
// An unfinished item is in exactly one place: behind another op of its sequence,
// in unplanned, in a route's backlog, in a pause, or in a chunk that is under way
// (and in its twin, if it is hedged).
type call struct {
	client    *Client
	ledger    ledger
	sequencer sequencer
	planner   planner
	retrier   retrier

	underWay []*chunk
	caller   *lane.Caller
	setbacks []setback // scratch space for settle

	settings     callopt.Options
	start        time.Time
	deadline     time.Time       // the context's, or zero
	tableChanged <-chan struct{} // closed if the table has changed since the backlogs were planned
	bytesSent    int
}

// run leaves every item finished.
func (c *call) run(start time.Time) {
	c.client.active.Enter()
	defer c.client.active.Leave()
	c.client.running.Add(1)
	defer c.client.running.Add(-1)
	if err := c.prepare(start); err != nil {
		c.ledger.failRemaining(err)
	}
	for c.ledger.unfinished > 0 {
		c.dispatch()
		if c.ledger.unfinished > 0 && !c.planner.hasWork() {
			c.wait()
		}
		c.collect()
		if c.ledger.unfinished > 0 && c.ledger.ctx.Err() != nil {
			c.abandon()
		}
	}
	c.ledger.needResults()
}

// prepare checks and hashes the ops, and plans all that can start.
func (c *call) prepare(start time.Time) error {
	writes := c.ledger.check()
	if c.ledger.unfinished == 0 {
		return nil
	}
	if c.ledger.ctx.Err() != nil {
		return contextError(c.ledger.ctx)
	}
	if err := c.client.awaitTable(c.ledger.ctx, start); err != nil {
		return err
	}
	c.start = start
	c.deadline, _ = c.ledger.ctx.Deadline()
	c.settings = callopt.From(c.ledger.ctx)
	c.tableChanged = c.client.table.Changed()
	if !c.client.table.OneSlot() {
		c.ledger.hash()
	}
	if writes > 0 && c.ledger.unfinished > 1 {
		c.sequencer.link(&c.ledger)
	} else if writes == 0 && c.client.opts.ReadFromReplicas && !c.settings.PrimaryOnly && !c.client.readsTracked(&c.ledger.in) {
		c.planner.replicaReads, c.planner.replicaPick = true, rand.IntN(1<<30)
	}
	for i := range c.ledger.items {
		if c.ledger.interrupted(i) {
			return contextError(c.ledger.ctx)
		}
		if item := &c.ledger.items[i]; !item.finished && !item.follows && !c.planner.plan(i) {
			c.retrier.unserved(i)
		}
	}
	return nil
}

// awaitTable returns once there is a slot table to plan by. Only a Client's first
// calls wait, and no longer than their limit on silence.
// It is also where a Client that is closing turns calls away.
func (c *Client) awaitTable(ctx context.Context, now time.Time) error {
	if c.closing.Load() || c.active.Closed() {
		return errClosed
	}
	if !c.table.Loaded() {
		if limit := callopt.From(ctx).MaxSilence; limit > 0 {
			var cancel context.CancelFunc
			ctx, cancel = context.WithTimeout(ctx, limit)
			defer cancel()
		}
	}
	for attempt := 1; ; attempt++ {
		err := c.table.Await(ctx, now)
		if err == nil {
			return nil
		}
		err = fmt.Errorf("redisbatch: loading the cluster's slots: %w", publicError(ctx, err))
		if attempt == c.opts.MaxAttempts || ctx.Err() != nil || !Retryable(err) {
			return err
		}
		select {
		case <-time.After(c.opts.drawBackoff()):
		case <-c.table.Closed():
		case <-ctx.Done():
			return interruptedPause(ctx, err)
		}
	}
}

// dispatch plans what is unplanned, and submits every chunk for which there is room.
// It takes the nodes in turn, so that all of them start early.
func (c *call) dispatch() {
	select {
	case <-c.tableChanged:
		c.tableChanged = c.client.table.Changed()
		c.planner.unplan()
	default:
	}
	for c.ledger.unplanned.len > 0 {
		if i := c.ledger.pop(&c.ledger.unplanned); !c.planner.plan(i) {
			c.retrier.unserved(i)
		}
	}

	c.caller.Offer(int(c.client.running.Load()), c.deadline)
	for sent := true; sent; {
		sent = false
		for r := range c.planner.routes {
			if c.planner.maySend(&c.planner.routes[r]) && c.ledger.ctx.Err() == nil {
				k := acquireChunk(c.client)
				c.submit(k, c.planner.cut(r, k), c.planner.routes[r].role != asPrimary)
				sent = true
			}
		}
	}
	c.ledger.needResults()
	for c.caller.Read() { // Each node's replies are settled while the later nodes are still at work.
		c.collect()
	}
}

// submit encodes groups in k, which the planner has filled, and sends it.
func (c *call) submit(k *chunk, groups []group, mayHedge bool) {
	k.encode(&c.ledger, groups, c.client.readOnlyConns, c.client.opts.Hooks.Exchange != nil)
	route, now := &c.planner.routes[k.route], time.Now()
	k.OneOfSeveral = route.backlog.len > 0 || route.underWay > 1
	k.Context, k.Deadline, k.Caller, k.Timed = c.ledger.ctx, c.deadline, c.caller, c.client.opts.Hooks.Exchange != nil
	k.Began, k.MaxSilence = c.start, c.settings.MaxSilence
	if mayHedge {
		c.client.hedger.watch(k, route.underWay, now)
		c.caller.Limit(k.hedge.checkAt)
	}
	c.bytesSent += k.bytes
	c.underWay = append(c.underWay, k)
	k.node.Submit(&k.Chunk, now)
}

// hedgeIfLate gives k, a read that is under way, a twin on another node if it is time for one.
func (c *call) hedgeIfLate(k *chunk) {
	now := time.Now()
	if now.Before(k.hedge.checkAt) || c.ledger.ctx.Err() != nil {
		return
	}
	owner, as := c.client.table.Owner(c.ledger.items[k.items[0]].slot), asReplica
	if other := c.client.hedger.consider(k, owner, now); other != nil {
		if other == owner {
			as = asPrimary
		}
		twin := acquireChunk(c.client)
		k.hedge.twin, twin.hedge.twin = twin, k
		c.submit(twin, c.planner.duplicate(k, twin, other, as), false)
	}
}

// wait blocks until there may be something to do, or the context ends.
func (c *call) wait() {
	select {
	case <-c.caller.C:
		return
	default:
	}
	at := c.retrier.pauses.nextEnd()
	for _, k := range c.underWay {
		at = earlier(at, k.hedge.checkAt)
	}
	var alarm <-chan time.Time
	if !at.IsZero() {
		alarm = time.After(time.Until(at))
	}
	var tableChanged <-chan struct{}
	if c.planner.hasBacklog() {
		tableChanged = c.tableChanged
	}
	var closed <-chan struct{}
	if len(c.retrier.pauses.all) > 0 {
		closed = c.client.table.Closed()
	}
	select {
	case <-c.caller.C:
	case <-alarm:
	case <-tableChanged:
	case <-closed:
		c.retrier.pauses.cutShort()
	case <-c.ledger.ctx.Done():
	}
}

// collect settles the chunks that are back, hedges those that are late, and ends the
// pauses that are over.
func (c *call) collect() {
	for _, k := range c.underWay {
		if back := k.Back(); back && k.hedge.twin != nil {
			endRace(k)
		} else if !back && !k.hedge.checkAt.IsZero() {
			c.hedgeIfLate(k)
		}
	}
	remaining := c.underWay[:0]
	for _, k := range c.underWay {
		if k.hedge.twin == nil && k.Back() {
			c.settle(k)
		} else {
			remaining = append(remaining, k)
		}
	}
	clear(c.underWay[len(remaining):])
	c.underWay = remaining
	if c.ledger.ctx.Err() == nil {
		c.retrier.pauses.end(&c.ledger)
	}
}

// abandon finishes every item without waiting, once the context has ended.
func (c *call) abandon() {
	for _, k := range c.underWay {
		k.node.Withdraw(&k.Chunk)
	}
	c.collect()
	cause := contextError(c.ledger.ctx)
	for r := range c.planner.routes {
		route := &c.planner.routes[r]
		c.ledger.failAll(&route.backlog, &NodeError{route.node.Addr, cause})
	}
	c.retrier.pauses.fail(&c.ledger)
	c.ledger.failRemaining(cause)
}

// settle gives each item of k, which is back, its result or its next step.
func (c *call) settle(k *chunk) {
	m := matcher{ledger: &c.ledger, chunk: k, report: report{setbacks: c.setbacks}}
	m.run()
	c.planner.returned(k, m.report.answered)
	c.retrier.settle(&m.report, k)
	if hook := c.client.opts.Hooks.Exchange; hook != nil {
		hook(c.ledger.ctx, c.exchangeInfo(k, &m.report))
	}
	c.retrier.settleBacklog(&m.report, k)
	clear(m.report.setbacks)
	c.setbacks = m.report.setbacks[:0]
	releaseChunk(c.client, k)
}

func (c *call) exchangeInfo(k *chunk, rep *report) ExchangeInfo {
	var tally statusTally
	for _, i := range k.items {
		if c.ledger.items[i].finished {
			tally[c.ledger.results[i].Status]++
		}
	}
	info := ExchangeInfo{
		Addr: k.node.Addr, Replica: k.role == asReplica, Attempt: k.attempt, Items: k.Items, Commands: k.Commands,
		Redirects: rep.redirects, Retries: rep.retries, Statuses: tally.counts(),
		Start: k.QueuedAt, QueueWait: k.BackAt.Sub(k.QueuedAt), Duration: k.BackAt.Sub(k.QueuedAt), Err: rep.err,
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
		Method: method, Items: len(c.ledger.results), Statuses: c.ledger.tally.counts(),
		BytesSent: c.bytesSent, Duration: time.Since(start), Err: err,
	}
	for i := range c.ledger.results {
		info.BytesReceived += len(c.ledger.results[i].Value)
	}
	return info
}
