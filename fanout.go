package redisbatch

import (
	"context"
	"fmt"
	"math"
	"slices"
	"sync/atomic"
	"time"
)

// These bound the chunks that one call has under way to one node. A backlog that
// fits the burst goes in one round trip. A longer one is streamed: two chunks
// keep the node busy, and more would only make other callers wait longer.
const (
	burstWindow  = 4
	streamWindow = 2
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
	client  *Client
	ctx     context.Context
	in      input
	results []Result
	items   []item

	unfinished   int
	successors   []int // by item: the next op on its key, or 0; nil if no op waits behind another
	replicaReads bool
	replicaPick  int

	unplanned    queue
	routes       []route
	routeIndex   []int // by node id and role: the index in routes, plus 1
	busyRoutes   int
	underWay     []*chunk
	pauses       []pause
	drawnBackoff time.Duration
	bell         *bell
	withdrew     bool // a chunk was left behind, so the bell's count is off for good

	tally     statusTally
	causes    causeSet
	bytesSent int

	groups []group  // scratch space of cut
	table  []uint64 // scratch space of cut and chainByKey
}

// A bell wakes a call when its chunks come back. It may ring for nothing.
type bell struct {
	awaited atomic.Int32
	ring    chan struct{}
}

// run leaves every item finished.
func (c *call) run() {
	if len(c.items) == 0 {
		c.needResults()
		return
	}
	if err := c.prepare(); err != nil {
		c.failRemaining(err)
		return
	}
	for {
		c.dispatch()
		if c.unfinished == 0 {
			return
		}
		c.needResults()
		c.wait()
		c.collect()
		if c.unfinished > 0 && c.ctx.Err() != nil {
			c.abandon()
			return
		}
	}
}

// needResults allocates the results. That is put off until the first chunks are
// under way, when it delays nobody.
func (c *call) needResults() {
	if c.results == nil {
		c.results = make([]Result, len(c.items))
	}
}

// dispatch hands nodes as many chunks as they may have, a node at a time in turn.
func (c *call) dispatch() {
	for c.unplanned.len > 0 {
		c.plan(c.pop(&c.unplanned))
	}
	for sent := true; sent; {
		sent = false
		for r := range c.routes {
			route := &c.routes[r]
			if !c.maySend(route) {
				continue
			}
			k := c.cut(r)
			if c.ctx.Err() != nil {
				c.interrupt(k, false)
				return
			}
			c.submit(k, route)
			sent = true
		}
	}
}

func (c *call) maySend(route *route) bool {
	opts := &c.client.opts
	if route.backlog.len == 0 {
		return false
	}
	if route.underWay == 0 {
		route.streaming = route.streaming || (route.backlog.len-1)/opts.MaxKeysPerPipeline >= burstWindow
		return c.busyRoutes < opts.MaxParallelism
	}
	return route.underWay < streamWindow || !route.streaming && route.underWay < burstWindow
}

func (c *call) submit(k *chunk, route *route) {
	opts := &c.client.opts
	k.urgent = route.backlog.len > 0 || route.underWay > 0 || c.successors != nil || c.replicaReads ||
		opts.MaxParallelism != math.MaxInt
	if opts.Hooks.Exchange != nil {
		k.queuedAt = time.Now()
	}
	if k.replica {
		k.patientUntil = time.Now().Add(c.replicaPatience())
	}
	if route.underWay++; route.underWay == 1 {
		c.busyRoutes++
	}
	c.bytesSent += k.bytes
	c.underWay = append(c.underWay, k)
	c.bell.awaited.Add(1)
	k.node.lanesFor(k).submit(k)
}

// wait blocks until there may be something to collect, or the context ends.
func (c *call) wait() {
	var alarm <-chan time.Time
	if at := c.nextAlarm(); !at.IsZero() {
		alarm = time.After(time.Until(at))
	}
	select {
	case <-c.bell.ring:
	case <-alarm:
	case <-c.ctx.Done():
	}
}

// collect settles the chunks that have come back or that a replica has kept too
// long, and ends the pauses that are over.
func (c *call) collect() {
	c.underWay = slices.DeleteFunc(c.underWay, func(k *chunk) bool {
		back := k.back.Load()
		if !back && (!k.replica || time.Now().Before(k.patientUntil)) {
			return false
		}
		route := &c.routes[k.route]
		if route.underWay--; route.underWay == 0 {
			c.busyRoutes--
		}
		if back {
			c.settle(k)
			c.client.releaseChunk(k)
		} else {
			c.giveUpOnReplica(k)
		}
		return true
	})
	c.endPauses()
}

// abandon finishes every item without waiting, once the context has ended.
func (c *call) abandon() {
	for _, k := range c.underWay {
		c.interrupt(k, c.withdraw(k))
	}
	cause := contextError(c.ctx)
	for r := range c.routes {
		route := &c.routes[r]
		c.failAll(&route.backlog, &NodeError{route.node.addr, cause})
	}
	for p := range c.pauses {
		pause := &c.pauses[p]
		c.failAll(&pause.items, blame(pause.node, fmt.Errorf("%w while waiting to try again after: %w", cause, pause.cause)))
	}
	c.failRemaining(cause)
}

// withdraw stops waiting for k, and reports whether it may have been sent. If
// not, it never will be. A lane may still hold k, so k is not reused.
func (c *call) withdraw(k *chunk) (sent bool) {
	sent = !k.gate.close()
	k.node.lanesFor(k).remove(k)
	c.client.topology.doubt(k.node)
	c.withdrew = true
	return sent
}

// interrupt finishes the items of k with the context's error.
func (c *call) interrupt(k *chunk, sent bool) {
	err := &NodeError{k.node.addr, contextError(c.ctx)}
	for _, i := range k.items {
		if sent && c.items[i].kind.writes() {
			c.fail(i, Unknown, err)
		} else {
			c.fail(i, Failed, err)
		}
	}
	if !k.queuedAt.IsZero() {
		c.reportExchange(k, time.Since(k.queuedAt), &settlement{err: err})
	}
}

func (c *call) failAll(q *queue, err error) {
	for q.len > 0 {
		c.fail(c.pop(q), Failed, err)
	}
}

// failRemaining fails every unfinished item, none of which may be under way.
func (c *call) failRemaining(err error) {
	for i := 0; c.unfinished > 0; i++ {
		if !c.items[i].finished {
			c.fail(i, Failed, err)
		}
	}
}

func (c *call) batchError() error {
	if c.tally[Failed]+c.tally[Unknown] == 0 {
		return nil
	}
	return &BatchError{Total: len(c.results), Failed: c.tally[Failed], Unknown: c.tally[Unknown], causes: c.causes.causes}
}
