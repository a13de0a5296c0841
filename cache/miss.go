package cache

import "github.com/redisbatch/redisbatch"

// The state of a miss is what its call last learnt of the key, and decides what the
// call does next:
//
//	state      Redis holds            the call
//	free       nothing, or junk       starts a load, which takes a lease and fills
//	leased     a lease                polls; but a lease of this Cache's own that will
//	                                  not serve the call counts as free
//	outdated   something new          polls
//	bypass     nothing of use         starts a load that stores nothing
//	refresh    anything (Refresh)     starts a load that keeps the old value
//
// In every state it would rather share a load of this process, and it starts one only
// while fewer than two are under way.
type state uint8

const (
	stateFree state = iota
	stateLeased
	stateOutdated
	stateBypass
	stateRefresh
)

const (
	maxLoadsOfKey = 2

	// maxLeases is how many leases of a key a call waits for. After one that stored
	// nothing, the next may well succeed. After two, the key probably does not exist or
	// the source is failing, and every process would wait for its turn to learn that.
	maxLeases = 2

	// maxNesting stops a Load that asks the cache for its own key without end.
	maxNesting = 100
)

// A miss is an item that its call has to load or wait for. The item is the call's own.
// The table's lock guards the rest, and every method but observe needs it.
type miss[K comparable, V any] struct {
	*item[K, V]
	call   *call[K, V]
	record *record[K, V] // nil once it has left the table
	index  int           // in the record's waiters

	found  []byte      // what Redis held, or nil
	token  token       // of the last lease that it saw
	own    *load[K, V] // the load that it started, until that ends
	state  state
	leases uint8 // how many it has seen

	polling     bool
	woken       bool // the call's inbox has news of it
	alone       bool // rows of its key cannot be shared, so it loads its own at once
	retriedOnce bool // a load that it shared has failed
	counted     bool // in Stats.Waits
}

// observe sets the state from a read of the key. If that was an answer, the state
// counts only if it does not decode.
func (m *miss[K, V]) observe(result *redisbatch.Result, noLeases bool, now unixMilli) (answer bool) {
	m.found = result.Value
	e := parse(result.Value, now)
	if e.kind == entryLease && e.token != m.token {
		m.token = e.token
		m.leases++
	}
	switch {
	case result.Err != nil:
		m.state = stateBypass
	case e.kind != entryLease:
		m.state = stateFree
	case noLeases, m.leases > maxLeases:
		m.state = stateBypass
	default:
		m.state = stateLeased
	}
	return result.Status == redisbatch.OK && e.answers()
}

// join makes m wait on r, and gives it any row that has already been loaded for it.
func (m *miss[K, V]) join(r *record[K, V]) {
	m.record = r
	m.index = len(r.waiters)
	r.waiters = append(r.waiters, m)
	for _, l := range r.loads {
		if l.flight.phase.Load() == phaseLoaded && m.accepts(l) {
			m.receive(l)
		}
	}
	m.wake()
}

func (m *miss[K, V]) leave() {
	r := m.record
	if r == nil {
		return
	}
	m.record = nil
	last := len(r.waiters) - 1
	r.waiters[m.index] = r.waiters[last]
	r.waiters[m.index].index = m.index
	r.waiters[last] = nil
	r.waiters = r.waiters[:last]
	m.call.table.prune(r)
}

// wake has the call look at m again.
func (m *miss[K, V]) wake() {
	if !m.woken {
		m.call.post(news[K, V]{miss: m})
	}
}

// accepts reports whether the outcome of l will do for m. Promise 3 forbids a row that
// was read before an Invalidate that returned before the call began. There are two
// proofs that none came in between:
//
//   - The call began before Load did.
//   - The lease was acknowledged before Load began, and the call saw it in Redis.
//     An Invalidate would have removed it.
func (m *miss[K, V]) accepts(l *load[K, V]) bool {
	f := l.flight
	switch {
	case m.own == l:
		return true
	case m.alone, m.own != nil && !m.call.impatient, m.state == stateRefresh && f.reason != LoadRefresh:
		return false
	}
	return f.phase.Load() < phaseLoading || f.began > m.call.began || (l.leased && m.token == f.token)
}

// receive gives m the outcome of a load that it accepts, and that has ended.
func (m *miss[K, V]) receive(l *load[K, V]) {
	outcome := news[K, V]{miss: m, load: l, own: m.own == l}
	if outcome.own {
		m.own = nil
	} else {
		m.countWait()
	}
	switch {
	case m.state == stateRefresh:
	case l.plan == planSkip:
		m.countWait()
		outcome.load = nil
	case l.err != nil && !outcome.own && !m.retriedOnce:
		// Another's failure is retried once. If it always were, the callers of a
		// broken source would each wait for their own turn to fail.
		m.retriedOnce = true
		outcome.load = nil
	}
	if m.state <= stateLeased {
		m.state = stateOutdated
	}
	m.call.post(outcome)
}

// advance gives m something to wait for.
func (m *miss[K, V]) advance() {
	c := m.call
	var running, serving int // loads that are under way, and those of them that m accepts
	var filling, queued bool // whether one that it accepts has a lease, or no turn yet
	for _, l := range m.record.loads {
		f := l.flight
		if f.phase.Load() == phaseLoaded || (l != m.own && !c.mayWaitFor(f)) {
			continue
		}
		running++
		if !f.cancelled() && m.accepts(l) {
			serving++
			filling = filling || l.leased
			queued = queued || f.phase.Load() == phaseQueued
			c.hold(f)
		}
	}
	if m.state == stateLeased || (serving > 0 && m.own == nil) {
		m.countWait()
	}
	if m.state == stateLeased && !filling && c.table.issued(m.token) {
		m.state = stateFree // This is promise 7.
	}

	mayStart := m.own == nil && (running < maxLoadsOfKey || m.alone)
	switch m.state {
	case stateLeased, stateOutdated:
		if !filling {
			c.poll(m)
		}
	case stateFree, stateBypass, stateRefresh:
		if serving == 0 && mayStart {
			c.start(m, m.state == stateBypass)
			return
		}
		if serving == 0 && m.state == stateFree {
			c.poll(m) // Another process may fill it before one of the two loads ends.
		}
	}

	// A second load can help only if the lease is another's, and its load is under way.
	if c.impatient && mayStart && m.state <= stateOutdated && (serving == 0 || (filling && !queued)) {
		c.start(m, true)
	}
}

func (m *miss[K, V]) countWait() {
	if !m.counted && m.state != stateRefresh {
		m.counted = true
		m.call.counters.waits.Add(1)
	}
}
