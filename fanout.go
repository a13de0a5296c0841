package redisbatch

import (
	"math/rand/v2"
	"strings"
	"time"

	"github.com/redisbatch/redisbatch/internal/callopt"
	"github.com/redisbatch/redisbatch/internal/lane"
	"github.com/redisbatch/redisbatch/internal/plan"
)

// A call is one batch on its way through plan, send, match and retry.
//
// Only the caller's goroutine touches a call, its input and its results. Other
// goroutines see chunks, which refer to none of these. That is what lets a call
// return at any moment.
//
// An unfinished item is in exactly one place: behind another op of its sequence,
// among the unplanned, in a route's backlog, in a pause, or in a chunk that is under way
// (and in its hedge, if it has one).
type call struct {
	client  *Client
	ledger  ledger
	planner plan.Planner
	pauses  plan.Pauses
	backoff time.Duration // drawn once, so that the call's items wait and leave together

	underWay []*chunk
	caller   *lane.Caller
	setbacks []setback // scratch space for settle
	spare    *chunk    // for the next chunk; see pool.go
	only     [1]Result // the results of DoOne

	settings     callopt.Options
	deadline     time.Time       // the context's, or zero
	tableChanged <-chan struct{} // closed if the table has changed since the backlogs were planned
	bytesSent    int
}

// run leaves every item finished, between the CallStart and CallEnd hooks.
func (c *call) run(method string) error {
	l := &c.ledger
	hooks := &c.client.opts.Hooks
	start := time.Now()
	if hooks.CallStart != nil {
		if derived := hooks.CallStart(l.ctx, CallStartInfo{Method: method, Items: len(l.Items)}); derived != nil {
			l.ctx = derived
		}
	}
	c.finishItems(start)
	l.needResults()
	err := l.batchError()
	if hooks.CallEnd != nil {
		hooks.CallEnd(l.ctx, c.endInfo(method, start, err))
	}
	return err
}

func (c *call) finishItems(start time.Time) {
	l := &c.ledger
	c.client.active.Enter()
	defer c.client.active.Leave()
	if err := c.prepare(start); err != nil {
		l.failRemaining(err)
	}
	for l.unfinished > 0 {
		c.dispatch()
		if l.unfinished > 0 && !c.planner.HasWork() {
			c.wait()
		}
		c.collect()
		if l.unfinished > 0 && l.ctx.Err() != nil {
			c.abandon()
		}
	}
}

// prepare checks and hashes the ops, and plans all that can start.
func (c *call) prepare(start time.Time) error {
	l := &c.ledger
	table := c.client.table
	writes := l.check()
	if l.unfinished == 0 {
		return nil
	}
	if l.ctx.Err() != nil {
		return contextError(l.ctx)
	}
	if err := c.client.awaitTable(l.ctx, start); err != nil {
		return err
	}
	c.deadline, _ = l.ctx.Deadline()
	c.settings = callopt.From(l.ctx)
	c.tableChanged = table.Changed()
	cluster := !table.Single()
	if cluster || !table.OneSlot() {
		l.hash()
	}
	if cluster && l.severalKeys {
		l.checkSlots()
	}
	switch {
	case writes == 0:
		if c.client.opts.ReadFromReplicas && !c.settings.PrimaryOnly && !c.client.readsTracked(l) {
			c.planner.ReplicaReads = true
			c.planner.ReplicaPick = rand.IntN(1 << 30)
		}
	case l.unfinished < 2:
	case l.severalKeys:
		plan.LinkAcrossKeys(l.ctx, &l.Batch, l.in.at, cluster)
	default:
		plan.Link(l.ctx, &l.Batch, l.in.key)
	}
	for i := range l.Items {
		if plan.Interrupted(l.ctx, i) {
			return contextError(l.ctx)
		}
		if !l.Items[i].Finished && !l.Items[i].Follows {
			c.plan(i)
		}
	}
	return nil
}

// plan gives item i a route. If no node is known for its slot, that costs it an attempt.
func (c *call) plan(i int) {
	if !c.planner.Plan(i) {
		c.client.table.RefreshSoon()
		r := retrier{call: c}
		r.handle(setback{failure: *newFailure(nil, retryLater, errUnserved), item: i})
	}
}

// dispatch plans what is unplanned, and submits every chunk for which there is room.
// It takes the nodes in turn, so that all of them start early.
func (c *call) dispatch() {
	l := &c.ledger
	p := &c.planner
	if changed := c.client.table.Changed(); changed != c.tableChanged {
		c.tableChanged = changed
		for r := range p.Routes {
			l.Unplan(&p.Routes[r].Backlog)
		}
	}
	for l.Unplanned.Len > 0 {
		c.plan(l.Pop(&l.Unplanned))
	}

	c.caller.Offer(c.client.active.Count(), c.deadline)
	for sent := true; sent; {
		sent = false
		for r := range p.Routes {
			if p.MaySend(r) && l.ctx.Err() == nil {
				k := acquireChunk(c)
				c.submit(k, p.Cut(r, &k.Chunk))
				sent = true
			}
		}
	}
	l.needResults()
	for c.caller.Read() { // Each node's replies are settled while the later nodes are still at work.
		c.collect()
	}
}

// submit encodes groups in k, which the planner has cut, and sends it.
func (c *call) submit(k *chunk, groups []plan.Group) {
	route := &c.planner.Routes[k.Route]
	k.Timed = c.client.opts.Hooks.Exchange != nil
	k.encode(&c.ledger, groups, c.client.readOnlyConns, k.Timed)
	k.OneOfSeveral = route.Backlog.Len > 0 || route.UnderWay > 1
	k.Context = c.ledger.ctx
	k.Deadline = c.deadline
	k.Caller = c.caller
	k.MaxSilence = c.settings.MaxSilence
	now := time.Now()
	if k.Role != plan.AsPrimary && k.rival == nil {
		c.client.hedger.Watch(&k.Chunk, route.UnderWay, now)
		c.caller.Limit(k.HedgeAt)
	}
	c.bytesSent += k.Bytes
	c.underWay = append(c.underWay, k)
	k.Node.Submit(&k.Chunk.Chunk, now)
}

// hedgeIfLate also sends the items of k, a read that is under way, to another node if it is time to.
func (c *call) hedgeIfLate(k *chunk) {
	now := time.Now()
	if now.Before(k.HedgeAt) || c.ledger.ctx.Err() != nil {
		return
	}
	owner := c.client.table.Owner(c.ledger.Items[k.items[0]].Slot)
	if other := c.client.hedger.Consider(&k.Chunk, owner, now); other != nil {
		role := plan.AsReplica
		if other == owner {
			role = plan.AsPrimary
		}
		k.rival = acquireChunk(c)
		k.rival.rival = k
		c.submit(k.rival, c.planner.CutHedge(&k.Chunk, &k.rival.Chunk, k.items, other, role))
	}
}

// wait blocks until there may be something to do, or the context ends.
func (c *call) wait() {
	at := c.pauses.NextEnd()
	for _, k := range c.underWay {
		at = plan.Earlier(at, k.HedgeAt)
	}
	if at.IsZero() && !c.planner.HasBacklog() { // This is the usual case, and a shorter select is cheaper.
		select {
		case <-c.caller.C:
		case <-c.ledger.ctx.Done():
		}
		return
	}
	var alarm <-chan time.Time
	if !at.IsZero() {
		alarm = time.After(time.Until(at))
	}
	var closed <-chan struct{}
	if len(c.pauses) > 0 {
		closed = c.client.table.Closed()
	}
	select {
	case <-c.caller.C:
	case <-alarm:
	case <-c.tableChanged:
	case <-closed:
		c.pauses.End(&c.ledger.Batch, true)
	case <-c.ledger.ctx.Done():
	}
}

// collect settles the chunks that are back, hedges those that are late, and ends the
// pauses that are over.
func (c *call) collect() {
	for _, k := range c.underWay {
		if back := k.Back(); back && k.rival != nil {
			k.endRace()
		} else if !back && !k.HedgeAt.IsZero() {
			c.hedgeIfLate(k)
		}
	}
	remaining := c.underWay[:0]
	for _, k := range c.underWay {
		if k.rival == nil && k.Back() {
			c.settle(k)
		} else {
			remaining = append(remaining, k)
		}
	}
	clear(c.underWay[len(remaining):])
	c.underWay = remaining
	if len(c.pauses) > 0 && c.ledger.ctx.Err() == nil {
		c.pauses.End(&c.ledger.Batch, false)
	}
}

// abandon finishes every item without waiting, once the context has ended.
func (c *call) abandon() {
	l := &c.ledger
	for _, k := range c.underWay {
		k.Node.Withdraw(&k.Chunk.Chunk)
	}
	c.collect()
	cause := contextError(l.ctx)
	for _, route := range c.planner.Routes {
		l.failAll(&route.Backlog, blame(route.Node, cause))
	}
	for _, pause := range c.pauses {
		l.failAll(&pause.Items, blame(pause.Node, interruptedPause(l.ctx, pause.Cause)))
	}
	l.failRemaining(cause)
}

// settle gives each item of k, which is back, its result or its remedy.
func (c *call) settle(k *chunk) {
	m := matcher{call: c, ledger: &c.ledger, chunk: k, setbacks: c.setbacks}
	m.run()
	c.planner.Returned(&k.Chunk, len(k.items), m.answered)
	r := retrier{call: c, node: k.Node, role: k.Role}
	if m.lost != nil {
		r.err = m.lost.err
	}
	r.settle(k.items, m.setbacks)
	if hook := c.client.opts.Hooks.Exchange; hook != nil {
		hook(c.ledger.ctx, c.exchangeInfo(k, &r))
	}
	if k.Outcome == lane.Down {
		c.client.table.RefreshSoon()
	}
	if m.lost != nil && m.lost.remedy == askAnother && len(m.setbacks) > 0 {
		k.Node.Rest()
	}
	// If the node is down, each further chunk would only wait to fail in the same way.
	if (k.Outcome == lane.Down && k.Received == 0) || k.Outcome == lane.Skipped || (k.Outcome == lane.Withdrawn && k.Role != plan.AsPrimary) {
		for backlog := &c.planner.Routes[k.Route].Backlog; backlog.Len > 0; {
			r.handle(setback{failure: *m.lost, item: c.ledger.Pop(backlog)})
		}
	}
	clear(m.setbacks)
	c.setbacks = m.setbacks[:0]
	releaseChunk(c, k)
}

func (c *call) exchangeInfo(k *chunk, r *retrier) ExchangeInfo {
	var tally statusTally
	for _, i := range k.items {
		if c.ledger.Items[i].Finished {
			tally[c.ledger.results[i].Status]++
		}
	}
	took := k.BackAt.Sub(k.QueuedAt)
	info := ExchangeInfo{
		Addr: k.Node.Addr, Replica: k.Role == plan.AsReplica, Attempt: k.Attempt, Items: k.Items, Commands: k.Commands,
		Redirects: r.redirects, Retries: r.retries, Statuses: tally.counts(),
		Start: k.QueuedAt, QueueWait: took, Duration: took, Err: r.err,
		Command: strings.ToUpper(string(k.name)), Peer: k.Peer, DB: c.client.db,
	}
	if !k.TakenAt.IsZero() {
		info.QueueWait = min(max(k.TakenAt.Sub(k.QueuedAt), 1), took)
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
