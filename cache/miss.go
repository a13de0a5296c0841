package cache

import (
	"bytes"
	"cmp"
	"errors"
	"slices"
	"time"

	"github.com/redisbatch/redisbatch"
)

// The state of a key that a call did not find is what the call last learnt from
// Redis, and decides what it does next:
//
//	state      Redis holds            the call
//	free       nothing, or junk       starts a load, which takes a lease and fills
//	leased     a lease                polls; if the lease is this Cache's own and
//	                                  cannot be shared, the key is free
//	outdated   something new          polls
//	bypass     no usable answer       starts a load that stores nothing
//	refresh    anything (Refresh)     starts a load that keeps the old value
//
// In every state it first shares any load of this process that it may (mayShare),
// and it starts one only while fewer than two are under way. It then waits for that
// one alone. A call that has used half of its time shares others again, and starts
// a load as if the key were in bypass.
//
//	event                              next state
//	a read gives an answer             done
//	a read gives anything else         free, leased or bypass (observe)
//	a load gives an answer             done
//	its own load fails, or a second    done, with the error
//	a load ends without an answer      outdated; bypass and refresh stay
type state uint8

const (
	stateFree state = iota
	stateLeased
	stateOutdated
	stateBypass
	stateRefresh
	stateDone
)

const (
	maxLoadsOfKey = 2

	// maxNesting stops a Load that asks the cache for its own key without end.
	maxNesting = 100

	// maxSpare is the most loads that are allocated together.
	maxSpare = 128
)

var errNesting = errors.New("cache: Load keeps asking the cache for a key that it is loading")

// A miss is one key of one call. Only the call's goroutine uses it.
type miss[K comparable, V any] struct {
	key   K
	name  string
	state state
	found []byte // what Redis held, or nil
	token token  // in stateLeased

	loads []*load[K, V] // that it started or shares
	poll  *poll
	pause time.Duration // before its next poll
	jobs  []*job        // that will wake it

	// Most misses have one load and one job, and these save allocating for them.
	oneLoad [1]*load[K, V]
	oneJob  [1]*job

	spent    uint64 // loads that began up to this time and have ended are of no more use
	forgiven bool   // a load that it shared has failed
	counted  bool   // in Stats.Waits
	woken    bool   // it is in the list that takeWoken is making
}

// observe sets the state from a read that gave no answer.
func (m *miss[K, V]) observe(result *redisbatch.Result, now unixMilli, noLeases bool) {
	m.state, m.found = stateFree, result.Value
	switch e := parse(result.Value, now); {
	case result.Err != nil, e.kind == entryLease && noLeases:
		m.state = stateBypass
	case e.kind == entryLease:
		m.state, m.token = stateLeased, e.token
	}
}

// collect takes what the miss's poll and loads have found. It runs the codec, so
// the table must not be locked.
func (m *miss[K, V]) collect(w *wait[K, V], now unixMilli) {
	pending := m.loads[:0]
	for _, l := range m.loads {
		if m.state != stateDone && !m.collectLoad(w, l, now) {
			pending = append(pending, l)
		}
	}
	m.loads = pending

	if m.state == stateDone || m.poll == nil || !m.poll.done.Load() {
		return
	}
	result := m.poll.result(m.name)
	m.poll, m.pause = nil, m.poll.nextPause
	if result.Status == redisbatch.OK && m.take(w, result.Value, now) {
		return
	}
	m.observe(result, now, w.cache.cfg.NoLeases)
}

// collectLoad reports whether l is over, as far as m is concerned.
func (m *miss[K, V]) collectLoad(w *wait[K, V], l *load[K, V], now unixMilli) bool {
	f := l.flight
	phase, own := f.phase(), f.owner == w.read
	switch {
	case m.state == stateRefresh:
		if phase == phaseStored {
			m.finish(w, l.unstored)
		}
		return phase == phaseStored
	case phase >= phaseLoading && l.fate == fateDropped:
		m.countWait(w)
	case phase < phaseLoaded:
		return false
	case l.err != nil && (own || m.forgiven):
		m.finish(w, l.err)
	case l.err != nil:
		// Another's failure is forgiven once. If it always were, the callers of a
		// broken source would each wait for their own turn to fail.
		m.forgiven = true
	case own, l.answer == nil && w.cache.plain: // a plain row needs no codec to copy it
		if l.exists {
			w.read.values[m.key] = l.row
		}
		m.finish(w, nil)
	case l.answer != nil:
		m.take(w, l.answer, now)
	}
	m.spent = max(m.spent, f.began)
	if m.state == stateFree || m.state == stateLeased {
		m.state = stateOutdated
	}
	return true
}

// take ends the miss if stored, which other calls share, is an answer.
func (m *miss[K, V]) take(w *wait[K, V], stored []byte, now unixMilli) bool {
	hit := w.read.take(m.key, m.name, bytes.Clone(stored), now)
	if hit {
		m.finish(w, nil)
	}
	return hit
}

func (m *miss[K, V]) finish(w *wait[K, V], err error) {
	if err != nil {
		w.read.errs.add(m.key, err)
	}
	m.state = stateDone
	w.open--
}

// advance gives the miss something to wait for. The table is locked.
func (m *miss[K, V]) advance(w *wait[K, V]) {
	loading := slices.ContainsFunc(m.loads, func(l *load[K, V]) bool { return l.flight.owner == w.read })
	for l := w.cache.table.loads[m.name]; l != nil; l = l.earlier {
		if (!loading || w.impatient) && !slices.Contains(m.loads, l) && m.mayShare(w, l) {
			m.loads = append(m.loads, l)
			m.countWait(w)
			w.share(m, l.flight)
		}
	}
	if m.state == stateLeased {
		m.countWait(w)
	}
	filling := slices.ContainsFunc(m.loads, (*load[K, V]).mayLease)
	if m.state == stateLeased && !filling && w.cache.table.issued(m.token) {
		m.state = stateFree // promise 7
	}

	switch {
	case m.state == stateLeased || m.state == stateOutdated:
		if !filling {
			w.poll(m)
		}
	case len(m.loads) == 0:
		if !m.start(w, m.state) && m.state == stateFree {
			w.poll(m) // another process may fill it first
		}
	}

	// A second load can help only if the first, or the lease, is someone else's.
	if w.impatient && m.state <= stateOutdated &&
		(len(m.loads) == 0 || len(m.loads) == 1 && filling && m.loads[0].flight.owner != w.read) {
		m.start(w, stateBypass)
	}
	for _, l := range m.loads {
		w.watch(m, l.flight.job)
	}
}

// mayShare reports whether l's row would be a true answer for this call. Promise
// 3 forbids a row that was read before an Invalidate that returned before the
// call began. There are two proofs that none came in between:
//
//   - The call began before Load did.
//   - The lease was acknowledged before Load began, and the call saw it in Redis.
//     An Invalidate would have removed it. A lease that was not acknowledged
//     proves nothing, as it may have landed after the Invalidate.
func (m *miss[K, V]) mayShare(w *wait[K, V], l *load[K, V]) bool {
	f := l.flight
	phase := f.phase()
	switch {
	case f.abandoned, w.mayBlock(f), m.state == stateRefresh && f.reason != LoadRefresh:
		return false
	case phase < phaseLoading:
		return true
	case phase >= phaseLoaded && f.began <= m.spent:
		return false
	case f.began > w.read.began:
		return true
	}
	return m.state == stateLeased && m.token == f.token && l.hold == held && (phase == phaseLoading || l.answer != nil)
}

// start begins a load for a key in the given state, unless too many are under
// way. Then the miss waits for one of those to end.
func (m *miss[K, V]) start(w *wait[K, V], as state) bool {
	all := w.cache.table.running(m.name)
	nesting, running := len(all), slices.DeleteFunc(all, w.mayBlock)
	switch {
	case len(running) >= maxLoadsOfKey:
		for _, f := range running {
			w.watch(m, f.job)
		}
		return false
	case w.parent != nil && nesting > maxNesting && w.parent.depth > maxNesting:
		m.finish(w, errNesting)
		return false
	}
	m.loads = append(m.loads, w.start(m, as))
	return true
}

func (m *miss[K, V]) countWait(w *wait[K, V]) {
	if !m.counted && m.state != stateRefresh {
		m.counted = true
		w.cache.counters.waits.Add(1)
	}
}

// A wait is the loop of a call that has misses. It wakes each miss when a job
// that it waits for has news, and gathers the loads and polls that the misses ask
// for into batches.
type wait[K comparable, V any] struct {
	cache     *Cache[K, V]
	read      *read[K, V]
	closing   <-chan struct{} // the table's; nil if the call began after Close
	parent    *flight[K, V]   // the one whose Load made this call, if any
	open      int             // misses that are not done
	impatient bool            // it has used half of its time

	inbox   inbox
	waiting map[*job][]*miss[K, V]
	shared  map[*flight[K, V]]bool // the flights that count this call as a waiter

	// What the misses of this round have asked for.
	flights   []*flight[K, V]
	nextPoll  *poll
	spare     []load[K, V] // allocated together, for the flights
	unvisited int          // misses that the round has yet to finish with
}

func newWait[K comparable, V any](r *read[K, V]) *wait[K, V] {
	parent, _ := r.ctx.Value(parentKey[K, V]{r.cache}).(*flight[K, V])
	if parent != nil && parent.phase() != phaseLoading {
		parent = nil
	}
	w := &wait[K, V]{
		cache: r.cache, read: r, parent: parent, inbox: inbox{wake: make(chan struct{}, 1)},
		waiting: map[*job][]*miss[K, V]{}, shared: map[*flight[K, V]]bool{},
	}
	if t := r.cache.table; !t.closed() {
		w.closing = t.closing
	}
	return w
}

func (w *wait[K, V]) afterClose() bool { return w.closing == nil }

// err returns why the call must stop waiting, or nil.
func (w *wait[K, V]) err() error {
	if !w.afterClose() && w.cache.table.closed() {
		return errClosed
	}
	return w.read.ctx.Err()
}

// run returns when each of all has an answer or an error.
func (w *wait[K, V]) run(all []miss[K, V]) {
	misses := make([]*miss[K, V], len(all))
	for i := range all {
		m := &all[i]
		m.loads, m.jobs, misses[i] = m.oneLoad[:0], m.oneJob[:0], m
	}
	if w.parent != nil {
		w.parent.nested.Add(1)
		defer w.parent.nested.Add(-1)
	}
	defer w.leave()

	// Long enough for a dead holder's lease to run out and another to load.
	most := 2 * w.cache.cfg.leaseTTL(0)
	patience := time.NewTimer(min(cmp.Or(timeLeft(w.read.ctx)/2, most), most))
	defer patience.Stop()

	w.open = len(misses)
	for woken := misses; w.open > 0 && w.err() == nil; {
		if w.advance(woken); w.open == 0 {
			break
		}
		select {
		case <-w.inbox.wake:
			woken = w.takeWoken()
		case <-patience.C:
			w.impatient, woken = true, misses
		case <-w.read.ctx.Done():
			woken = misses
		case <-w.closing:
			woken = misses
		}
		now := milli(time.Now())
		for _, m := range woken {
			m.woken = false
			m.collect(w, now)
		}
	}
	for _, m := range misses {
		if m.state != stateDone {
			m.finish(w, w.err())
		}
	}
	w.awaitFills()
}

// advance moves misses on, and starts what they ask for.
func (w *wait[K, V]) advance(misses []*miss[K, V]) {
	t := w.cache.table
	t.mu.Lock()
	defer t.mu.Unlock()
	if w.err() != nil { // checked under the lock, so that Close misses no job
		return
	}
	for i, m := range misses {
		if w.unvisited = len(misses) - i; m.state != stateDone {
			m.advance(w)
		}
	}
	keys := 0
	for _, f := range w.flights {
		keys += len(f.loads)
	}
	for _, f := range w.flights {
		f.launch(keys, nil)
	}
	if p := w.nextPoll; p != nil {
		t.launch(p.job, func() { runPoll(w.cache, p) })
	}
	w.flights, w.nextPoll = nil, nil
}

// takeWoken returns the misses whose jobs have news, each once.
func (w *wait[K, V]) takeWoken() (woken []*miss[K, V]) {
	t := w.cache.table
	t.mu.Lock()
	ready := w.inbox.ready
	w.inbox.ready = nil
	t.mu.Unlock()

	for _, j := range ready {
		woken = slices.Grow(woken, len(w.waiting[j]))
		for _, m := range w.waiting[j] {
			m.jobs = slices.DeleteFunc(m.jobs, func(other *job) bool { return other == j })
			if !m.woken {
				m.woken, woken = true, append(woken, m)
			}
		}
		w.waiting[j] = nil
	}
	return woken
}

// awaitFills lets the call's own loads reach Redis before it returns.
func (w *wait[K, V]) awaitFills() {
	var alarm <-chan time.Time
	if bound := cmp.Or(w.cache.cfg.RedisTimeout, timeLeft(w.read.ctx)/2); bound > 0 {
		alarm = time.After(bound)
	}
	for f := range w.shared {
		if f.owner == w.read && f.phase() >= phaseLoaded && !await(w.read.ctx, f.stored, alarm) {
			return
		}
	}
}

func (w *wait[K, V]) leave() {
	t := w.cache.table
	t.mu.Lock()
	defer t.mu.Unlock()
	for j := range w.waiting {
		delete(j.watchers, &w.inbox)
	}
	for f := range w.shared {
		f.waiters--
		t.review(f)
	}
}

// The methods below are for a miss to call, with the table locked.

// mayBlock reports whether f might be waiting for the Load that made this call:
// its own Load is inside the cache too, or it needs a turn that one holds. The
// last call to join a cycle of waits would find that, so none forms.
func (w *wait[K, V]) mayBlock(f *flight[K, V]) bool {
	return w.parent != nil && (f.phase() == phaseQueued || f.phase() == phaseLoading && f.nested.Load() > 0)
}

// watch wakes m at the next news from j.
func (w *wait[K, V]) watch(m *miss[K, V], j *job) {
	if slices.Contains(m.jobs, j) {
		return
	}
	misses, known := w.waiting[j]
	if !known {
		j.watchers[&w.inbox] = true
	}
	m.jobs, w.waiting[j] = append(m.jobs, j), append(misses, m)
}

// share keeps f going until the call returns.
func (w *wait[K, V]) share(m *miss[K, V], f *flight[K, V]) {
	w.watch(m, f.job)
	if f.phase() >= phaseLoaded {
		w.inbox.post(f.job)
	}
	if !w.shared[f] {
		w.shared[f] = true
		f.waiters++
		w.cache.table.review(f)
	}
}

// start adds m's key to this round's flight.
func (w *wait[K, V]) start(m *miss[K, V], as state) *load[K, V] {
	if n := len(w.flights); n == 0 || len(w.flights[n-1].loads) == w.cache.cfg.MaxLoadBatch {
		reason := LoadMiss
		if as == stateRefresh {
			reason = LoadRefresh
		}
		w.flights = append(w.flights, newFlight(w.read.ctx, w.cache, reason, w.read, w.parent))
		w.share(m, w.flights[n])
	}
	if len(w.spare) == 0 {
		w.spare = make([]load[K, V], min(w.unvisited, maxSpare))
	}
	l := &w.spare[0]
	w.spare = w.spare[1:]
	l.key, l.name, l.found = m.key, m.name, m.found
	if as == stateBypass || w.afterClose() {
		l.fate = fateBypass
	}
	w.flights[len(w.flights)-1].add(l, w.unvisited)
	return l
}

// poll has m's key read again, along with any other call's that is due.
func (w *wait[K, V]) poll(m *miss[K, V]) {
	if m.poll == nil {
		polls := w.cache.table.polls
		if polls[m.name] == nil {
			if w.nextPoll == nil {
				w.nextPoll = newPoll(w.read.ctx)
			}
			w.nextPoll.add(m.name, m.pause)
			polls[m.name] = w.nextPoll
		}
		m.poll = polls[m.name]
		m.poll.join(m.pause)
	}
	w.watch(m, m.poll.job)
}
