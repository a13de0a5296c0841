package cache

import (
	"cmp"
	"context"
	"slices"
	"time"
)

// maxMerged is how many keys a merged load takes from further calls, without MaxLoadBatch.
const maxMerged = 10_000

// A call sees a request's misses through. Flights and polls post news of each miss to its
// inbox. The call's goroutine decodes that, and has each miss that is still open start or
// share a load, or join a poll. What the misses ask for in one round goes in one batch.
type call[K comparable, V any] struct {
	request[K, V]
	reason   LoadReason // LoadMiss or LoadRefresh
	began    uint64     // by the table's clock
	started  time.Time
	deadline time.Time
	life     *lifetime     // the Cache's, or one that never ends if that was closed already
	parent   *flight[K, V] // the one whose Load made this call, if any
	open     int           // misses that are not done
	reloads  []news[K, V]  // the loads that serve a Refresh
	wake     chan struct{}

	// The table's lock guards these.
	inbox     []news[K, V]
	impatient bool                   // it has used half of its time
	flights   map[*flight[K, V]]bool // those that it keeps going, and whether it gave each a key
	boarding  *flight[K, V]          // the last that it gave a key
	polled    []*record[K, V]        // for this round's poll
}

// A news says that a miss needs looking at.
type news[K comparable, V any] struct {
	miss *miss[K, V]
	load *load[K, V] // has an outcome for it; may be nil
	own  bool        // the miss started that load
}

// runCall returns when each of misses has an answer or an error. [call.awaitFills] must follow.
func runCall[K comparable, V any](r request[K, V], reason LoadReason, began uint64, misses []miss[K, V]) *call[K, V] {
	c := &call[K, V]{
		request: r, reason: reason, began: began, started: time.Now(), deadline: deadlineOf(r.ctx),
		life: r.life, open: len(misses), wake: make(chan struct{}, 1),
		inbox: make([]news[K, V], 0, len(misses)), flights: map[*flight[K, V]]bool{},
	}
	if c.life.closed() && reason == LoadMiss {
		c.life = newLifetime()
	}
	if parent, ok := r.ctx.Value(parentKey[K, V]{r.Cache}).(*flight[K, V]); ok && parent.phase.Load() == phaseLoading {
		c.parent = parent
		parent.nested.Add(1)
		defer parent.nested.Add(-1)
	}
	c.wait(misses)
	for i := range misses {
		if !misses[i].done {
			misses[i].finish(c.err())
		}
	}
	return c
}

// err returns why the call must stop waiting, or nil.
func (c *call[K, V]) err() error {
	if c.life.closed() {
		return errClosed
	}
	return c.ctx.Err()
}

// wait returns when every miss is done, or the call has an error.
func (c *call[K, V]) wait(misses []miss[K, V]) {
	c.join(misses)
	defer c.leave(misses)

	// This is long enough for a dead holder's lease to run out and another to load.
	patience := time.NewTimer(min(time.Until(c.deadline)/2, 2*c.cfg.leaseTTL(0)))
	defer patience.Stop()
	var inbox []news[K, V]
	for {
		inbox = c.swapInbox(inbox)
		now := milli(time.Now())
		var copies slab
		for i, n := range inbox {
			if n.load != nil && !n.miss.done && c.collect(n, now, &copies, len(inbox)-i) {
				c.open--
			}
		}
		if c.open == 0 || c.err() != nil {
			return
		}
		c.advance(inbox)
		select {
		case <-c.wake:
		case <-c.ctx.Done():
		case <-c.life.working.Done():
		case <-patience.C:
			c.losePatience(misses)
		}
	}
}

// collect reports whether the outcome in n finishes its miss. Each caller decodes the
// stored bytes, so it gets what a hit would give. The table must not be locked.
func (c *call[K, V]) collect(n news[K, V], now unixMilli, copies *slab, left int) bool {
	it := n.miss.item
	switch l := n.load; {
	case l.err != nil:
		it.finish(l.err)
	case c.reason == LoadRefresh:
		c.reloads = append(c.reloads, n)
		it.finish(nil)
	case l.answer != nil && c.take(it, copies.clone(l.answer, left), now):
	case n.own, l.exists && c.flat: // The codec cannot carry the row.
		it.value = l.row
		it.found = l.exists
		it.finish(nil)
	}
	return it.done
}

// awaitFills lets the loads that the call started reach Redis before it returns. A read
// has its values, so it waits for only part of its time.
func (c *call[K, V]) awaitFills() {
	ctx := c.ctx
	if c.reason == LoadMiss {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, cmp.Or(c.cfg.RedisTimeout, time.Until(c.deadline)/2))
		defer cancel()
	}
	for f, own := range c.flights {
		if own && f.phase.Load() == phaseLoaded {
			await(ctx, f.stored)
		}
	}
	for _, n := range c.reloads {
		if await(ctx, n.load.flight.stored) {
			n.miss.err = n.load.failure
		} else {
			n.miss.err = ctx.Err()
		}
	}
}

// The next five methods take the table's lock.

func (c *call[K, V]) join(misses []miss[K, V]) {
	c.table.mu.Lock()
	defer c.table.mu.Unlock()
	var spare []record[K, V]
	for i := range misses {
		m := &misses[i]
		m.call = c
		if r := c.table.recordOf(m.key, m.name, len(misses)-i, &spare); r.key != m.key && len(r.loads)+len(r.waiters) > 0 {
			c.fail(m, errSameName)
		} else {
			m.join(r)
		}
	}
}

func (c *call[K, V]) swapInbox(spare []news[K, V]) []news[K, V] {
	c.table.mu.Lock()
	defer c.table.mu.Unlock()
	inbox := c.inbox
	c.inbox = slices.Grow(spare[:0], c.open)
	for _, n := range inbox {
		n.miss.woken = false
	}
	return inbox
}

// advance moves the misses in inbox on, and starts what they ask for.
func (c *call[K, V]) advance(inbox []news[K, V]) {
	c.table.mu.Lock()
	defer c.table.mu.Unlock()
	for _, n := range inbox {
		m := n.miss
		if n.load != nil && n.load.exists { // If m is not done, the codec could not carry the row to it.
			m.alone = true
			m.state = stateBypass
		}
		if m.done {
			m.leave()
		} else if !m.woken { // Otherwise it has later news, which may be its answer.
			m.advance()
		}
	}
	c.table.dispatch()
	if records := c.polled; records != nil {
		c.polled = nil
		c.life.spawn(func() { runPoll(detached{c.life.working, c.ctx}, c.Cache, records, pauseAfter(c.started)) })
	}
}

func (c *call[K, V]) losePatience(misses []miss[K, V]) {
	c.table.mu.Lock()
	defer c.table.mu.Unlock()
	c.impatient = true
	for i := range misses {
		misses[i].wake()
	}
}

func (c *call[K, V]) leave(misses []miss[K, V]) {
	c.table.mu.Lock()
	defer c.table.mu.Unlock()
	for i := range misses {
		misses[i].leave()
	}
	for f := range c.flights {
		f.waiters--
		c.table.review(f)
	}
}

// The methods below need the table to be locked.

func (c *call[K, V]) post(n news[K, V]) {
	n.miss.woken = true
	c.inbox = append(c.inbox, n)
	select {
	case c.wake <- struct{}{}:
	default:
	}
}

func (c *call[K, V]) fail(m *miss[K, V], err error) {
	c.post(news[K, V]{miss: m, load: &load[K, V]{err: err}})
}

// mayWaitFor is false for a reload that is far from its turn, and for a flight that might
// be waiting for the Load that made this call: its own Load is inside the cache too, or it
// needs a turn that one holds. The last call to join a cycle of waits would find that, so
// none forms.
func (c *call[K, V]) mayWaitFor(f *flight[K, V]) bool {
	if f.phase.Load() == phaseQueued {
		return c.parent == nil && f.reason != LoadRefreshAfter
	}
	return c.parent == nil || f.nested.Load() == 0
}

// hold keeps f going until the call returns.
func (c *call[K, V]) hold(f *flight[K, V]) {
	if _, known := c.flights[f]; known {
		return
	}
	c.flights[f] = false
	f.waiters++
	if c.deadline.After(f.latest) {
		f.latest = c.deadline
	}
	c.table.review(f)
}

// start has a flight load the key of m, with a lease unless bypass is set.
func (c *call[K, V]) start(m *miss[K, V], bypass bool) {
	if c.parent != nil && c.parent.depth > maxNesting && len(m.record.loads) > maxNesting {
		c.fail(m, errNesting)
		return
	}
	p := planLease
	if bypass || c.life != c.Cache.life {
		p = planBypass
	}
	if !c.boarding.hasRoom(c.cfg.MaxLoadBatch) {
		c.board()
	}
	m.own = c.boarding.add(m.record, p, m.found)
}

// board finds a flight for the call's next keys: the one that is merging, or a new one.
func (c *call[K, V]) board() {
	t := &c.table
	merges := c.loader.merges && c.reason == LoadMiss && c.parent == nil
	f := t.merging
	if !merges || !f.hasRoom(cmp.Or(c.cfg.MaxLoadBatch, maxMerged)) {
		f = newFlight(c.request, c.life, c.reason)
		if c.parent != nil {
			f.depth = c.parent.depth + 1
		}
		if merges {
			t.merging = f
		}
		t.queue.push(f)
	}
	if c.deadline.Before(f.earliest) {
		f.earliest = c.deadline
	}
	c.hold(f)
	c.flights[f] = true
	c.boarding = f
}

// poll has the key of m read again, once for all who are waiting to.
func (c *call[K, V]) poll(m *miss[K, V]) {
	if m.polling {
		return
	}
	m.polling = true
	if len(m.record.pollers) == 0 {
		c.polled = append(c.polled, m.record)
	}
	m.record.pollers = append(m.record.pollers, m)
}
