package cache

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/redisbatch/redisbatch"
)

// A phase is how far a flight has come.
type phase uint32

const (
	phaseQueued phase = iota // for a turn under MaxConcurrentLoads
	phaseLeasing
	phaseLoading
	phaseLoaded
	phaseStored
)

const (
	// maxClaims is how often Refresh tries to lease a key that keeps changing.
	maxClaims = 20

	// A lease that could not be given up is tried again after pauses that grow
	// from firstRelease to lastRelease, by at most maxReleasing flights.
	firstRelease = 10 * time.Millisecond
	lastRelease  = 500 * time.Millisecond
	maxReleasing = 100
)

var errContended = errors.New("cache: the key kept changing while Refresh tried to lease it")

// A flight leases some keys, calls Load once and fills them. It runs on a
// goroutine of its own and can outlive its caller, whose leaving must not strand
// the calls that wait on its leases.
type flight[K comparable, V any] struct {
	cache     *Cache[K, V]
	job       *job
	reason    LoadReason
	owner     *read[K, V]     // the call that started it; nil for RefreshAfter
	callerCtx context.Context // its deadline limits the trips to Redis before Load
	depth     int             // how many Loads it is nested in
	token     token
	lease     []byte // the entry that holds token

	// These are constant once it runs.
	loads    []*load[K, V]
	leaseTTL time.Duration

	// Its steps use these in turn.
	step *step
	sent []*load[K, V]

	current atomic.Uint32 // a phase; written with the table locked
	began   uint64        // by the table's clock; constant from phaseLoading
	nested  atomic.Int32  // calls that its Load has waiting in this Cache
	stored  chan struct{} // closed in phaseStored

	// The table's lock guards these.
	waiters   int
	orphan    bool // it goes on with no waiter
	abandoned bool // it was cancelled for want of a waiter
}

// parentKey is the context key for the flight whose Load was given that context.
type parentKey[K comparable, V any] struct{ cache *Cache[K, V] }

func newFlight[K comparable, V any](ctx context.Context, c *Cache[K, V], reason LoadReason, owner *read[K, V], parent *flight[K, V]) *flight[K, V] {
	f := &flight[K, V]{
		cache: c, job: newJob(ctx), reason: reason, owner: owner, callerCtx: ctx,
		token: c.table.newToken(), stored: make(chan struct{}),
	}
	f.lease = leaseEntry(f.token)
	if parent != nil {
		f.depth = parent.depth + 1
	}
	if parent != nil || c.table.turns == nil { // a nested Load runs in its parent's turn
		f.current.Store(uint32(phaseLeasing))
	}
	return f
}

func (f *flight[K, V]) phase() phase { return phase(f.current.Load()) }

func (f *flight[K, V]) reloads() bool { return f.reason != LoadMiss }

// add gives l to a flight that is not yet running. It is the first of at most n.
// The table is locked.
func (f *flight[K, V]) add(l *load[K, V], n int) {
	if f.loads == nil {
		f.loads = make([]*load[K, V], 0, min(n, cmp.Or(f.cache.cfg.MaxLoadBatch, n)))
	}
	l.flight = f
	l.wantsLease = l.fate == fateStore && (!f.cache.cfg.NoLeases || f.reason == LoadRefreshAfter)
	f.loads = append(f.loads, l)
	f.cache.table.add(l, n)
}

// launch starts f, whose keys are among so many that go to Redis side by side. It
// calls stored, if that is not nil, in phaseStored. The table is locked.
func (f *flight[K, V]) launch(keys int, stored func()) {
	t := f.cache.table
	if f.phase() == phaseQueued { // only a few flights have a turn at once
		keys = min(keys, cap(t.turns)*len(f.loads))
	}
	f.leaseTTL = f.cache.cfg.leaseTTL(keys)
	t.launch(f.job, func() {
		left := f.run()
		if stored != nil {
			stored()
		}
		f.release(left)
	})
}

// run takes f through its phases, and returns the loads whose leases may be left.
func (f *flight[K, V]) run() (left []*load[K, V]) {
	t := f.cache.table
	endTurn := f.awaitTurn()
	switch {
	case f.cancelled():
	case f.reloads():
		f.claim()
	default:
		f.dropTaken(f.takeLeases(f.loads))
	}
	t.publish(f, phaseLoading)
	f.load(endTurn)
	t.publish(f, phaseLoaded)
	left = f.fill()
	t.publish(f, phaseStored)
	close(f.stored)
	return left
}

func (f *flight[K, V]) cancelled() bool { return f.job.workCtx.Err() != nil }

// awaitTurn returns when the flight may load, or is abandoned. The turn comes
// before the leases, so that they do not run out in the queue.
func (f *flight[K, V]) awaitTurn() (endTurn func()) {
	if t := f.cache.table; f.phase() == phaseQueued {
		select {
		case t.turns <- struct{}{}:
			t.publish(f, phaseLeasing)
			return func() { <-t.turns }
		case <-f.job.workCtx.Done():
		}
	}
	return func() {}
}

// each runs, in one step, the ops that opFor gives for some of loads, and hands
// their results to settle. budget is as for [store.run].
func (f *flight[K, V]) each(budget time.Duration, writes bool, loads []*load[K, V],
	opFor func(*load[K, V]) (redisbatch.Op, bool), settle func(*load[K, V], *redisbatch.Result),
) error {
	if len(loads) == 0 {
		return nil
	}
	if f.step == nil {
		f.step, f.sent = newStep(len(f.loads), writes), make([]*load[K, V], 0, len(f.loads))
	}
	s, sent := f.step, f.sent
	*s = step{names: s.names[:0], ops: s.ops[:0], writes: writes}
	for _, l := range loads {
		if op, ok := opFor(l); ok {
			s.add(l.name, op, len(l.found)+len(l.lease)+len(l.answer))
			sent = append(sent, l)
		}
	}
	results, err := f.cache.store.runIsolated(f.job.redisCtx, s, budget)
	for i := range results {
		settle(sent[i], &results[i])
	}
	return err
}

// report tells OnError of err, unless a caller of Refresh gets it.
func (f *flight[K, V]) report(err error) {
	if f.reason != LoadRefresh {
		f.cache.absorb(f.job.redisCtx, err)
	}
}

// takeLeases leases the keys of loads. It returns those that it could not because
// they no longer hold what was found.
func (f *flight[K, V]) takeLeases(loads []*load[K, V]) (changed []*load[K, V]) {
	now := time.Now()
	f.report(f.each(redisBudget(f.callerCtx), true, loads, func(l *load[K, V]) (redisbatch.Op, bool) {
		return l.leaseOp(now, f.leaseTTL), l.wantsLease && l.fate != fateDropped
	}, func(l *load[K, V], result *redisbatch.Result) {
		switch result.Status {
		case redisbatch.OK:
			l.hold = held
		case redisbatch.NotFound, redisbatch.Conflict:
			changed = append(changed, l)
		default:
			if result.Status == redisbatch.Unknown {
				l.hold = uncertain
			}
			if l.fate = fateBypass; f.reloads() { // a reload that cannot be stored is of no use
				l.fate = fateDropped
			}
			l.fail(result.Err)
		}
	}))
	return changed
}

// dropTaken drops the keys that someone else leased or stored first. But a key that
// could not be leased and still reads as missing holds another Redis type, which
// nobody will fill, so it is loaded and not stored. That is harmless if it was in
// fact leased and deleted meanwhile.
func (f *flight[K, V]) dropTaken(changed []*load[K, V]) {
	f.report(f.each(redisBudget(f.callerCtx), false, changed, func(l *load[K, V]) (redisbatch.Op, bool) {
		l.fate = fateDropped
		return redisbatch.Get(l.name), l.found == nil
	}, func(l *load[K, V], result *redisbatch.Result) {
		if result.Status != redisbatch.OK {
			l.fate = fateBypass
		}
	}))
}

// claim leases the keys of a reload. A lease that carries the old answer keeps
// the readers served. Comparing the old answer alone at the fill would not do:
// the key may have been invalidated, and filled with the same bytes again.
func (f *flight[K, V]) claim() {
	changed := f.loads
	for round := 0; len(changed) > 0 && round < maxClaims; round++ {
		f.inspect(changed, round > 0)
		changed = f.takeLeases(changed)
	}
	for _, l := range changed {
		l.fate = fateDropped
		l.fail(errContended)
	}
}

// inspect reads what the keys of a reload hold, and drops those to leave alone.
func (f *flight[K, V]) inspect(loads []*load[K, V], again bool) {
	at := time.Now()
	f.report(f.each(redisBudget(f.callerCtx), false, loads, func(l *load[K, V]) (redisbatch.Op, bool) {
		if l.wantsLease {
			return redisbatch.GetWithTTL(l.name), true
		}
		return redisbatch.Get(l.name), true
	}, func(l *load[K, V], result *redisbatch.Result) {
		otherType := again && l.found == nil && result.Status == redisbatch.NotFound
		l.found, l.old = result.Value, nil
		l.fail(result.Err)
		e := parse(l.found, milli(time.Now()))
		if l.found != nil && e.answers() {
			l.keepOld(&e, at, result.TTL)
		}
		if result.Err != nil || otherType ||
			f.reason == LoadRefreshAfter && (l.old == nil || !f.cache.refresher.confirm(f.job.redisCtx, l.key, l.name, &e, result.TTL)) {
			l.fate = fateDropped
		}
	}))
}

// load calls Load, and encodes what is to be stored and shared.
func (f *flight[K, V]) load(endTurn func()) {
	loads := slices.DeleteFunc(slices.Clone(f.loads), func(l *load[K, V]) bool { return l.fate == fateDropped })
	var result loadResult[K, V]
	if result.err = f.job.workCtx.Err(); result.err != nil || len(loads) == 0 {
		endTurn()
	} else {
		keys, reason := make([]K, len(loads)), LoadUnleased
		for i, l := range loads {
			if keys[i] = l.key; l.fate == fateStore {
				reason = f.reason
			}
		}
		ctx := context.WithValue(f.job.workCtx, parentKey[K, V]{f.cache}, f)
		result = callLoad(ctx, f.cache, keys, reason, f.job.closing, endTurn)
		if f.reason == LoadRefreshAfter && !f.cancelled() {
			f.report(result.err)
		}
	}

	cfg, now := &f.cache.cfg, milli(time.Now())
	absence := []byte(absenceMarker)
	if cfg.reloadsAbsences() {
		absence = withStamp(absence, stamp{stored: now})
	}
	rows := loads[:0]
	for _, l := range loads {
		switch l.row, l.exists, l.err = result.row(l.key); {
		case l.err != nil:
			l.fail(l.err)
		case l.exists:
			rows = append(rows, l)
		default:
			l.answer, l.ttl = absence, cfg.jittered(cfg.NotFoundTTL)
		}
	}
	f.encode(rows, now)
}

// encode gives each of loads its answer. A row at which the codec or TTLOf fails,
// panics or exits is left without one.
func (f *flight[K, V]) encode(loads []*load[K, V], now unixMilli) {
	var copies slab // the owner may change a row that the codec did not copy
	for len(loads) > 0 {
		var err error
		crash := isolate(func() {
			for ; len(loads) > 0; loads = loads[1:] {
				l := loads[0]
				var stored []byte
				if stored, l.ttl, err = f.cache.encode(l.key, l.row, now); err != nil {
					return
				}
				l.answer = copies.clone(stored, len(loads))
			}
		})
		if err = cmp.Or(crash, err); err != nil {
			loads[0].fail(err)
			f.report(err)
			loads = loads[1:]
		}
	}
}

// fill stores the answers and gives up the leases that have none. It returns the
// loads whose leases may still be there.
func (f *flight[K, V]) fill() (left []*load[K, V]) {
	now := time.Now()
	f.report(f.each(0, true, f.loads, func(l *load[K, V]) (redisbatch.Op, bool) {
		return l.fillOp(now)
	}, func(l *load[K, V], result *redisbatch.Result) {
		l.fail(result.Err)
		switch {
		case result.Status == redisbatch.OK:
		case l.hold == uncertain, l.hold == held && result.Err != nil:
			left = append(left, l)
		case l.hold == held && l.answer != nil:
			f.cache.counters.rejectedFills.Add(1)
		}
	}))
	return left
}

// release keeps trying to give up leases, so that other processes do not wait
// for them to run out. This process takes them over without waiting.
func (f *flight[K, V]) release(left []*load[K, V]) {
	if len(left) == 0 {
		return
	}
	t := f.cache.table
	crowded := t.releasing.Add(1) > maxReleasing
	defer t.releasing.Add(-1)
	end, answered := time.Now().Add(f.leaseTTL), 0
	for pause := firstRelease; ; pause = min(2*pause, lastRelease) {
		loads, now := left, time.Now()
		left = nil
		err := f.each(0, true, loads, func(l *load[K, V]) (redisbatch.Op, bool) {
			return l.releaseOp(now), true
		}, func(l *load[K, V], result *redisbatch.Result) {
			clientClosed := errors.Is(result.Err, redis.ErrClosed) && !redisbatch.Retryable(result.Err)
			// An uncertain lease that is not there may be about to land, so it gets a few more tries.
			mayLand := result.Err == nil && result.Status != redisbatch.OK && l.hold == uncertain && answered < 3
			if result.Err != nil && !clientClosed || mayLand {
				left = append(left, l)
			}
		})
		if err == nil {
			answered++
		}
		if len(left) == 0 || crowded || time.Now().After(end) || await(f.job.redisCtx, f.job.redisCtx.Done(), time.After(pause)) {
			return
		}
	}
}

// hold says whether a load has its lease.
type hold uint8

const (
	unheld    hold = iota
	held           // acknowledged before Load began
	uncertain      // sent with no reply: it may be there, or may yet land
)

// A fate is what a flight does with a key.
type fate uint8

const (
	fateStore   fate = iota // load it and store it
	fateBypass              // load it and store nothing
	fateDropped             // do not load it after all
)

// A load is one key of a flight. The flight's goroutine writes it, and others
// read each group of fields only from the phase that is named.
type load[K comparable, V any] struct {
	flight     *flight[K, V]
	key        K
	name       string
	wantsLease bool

	// The table's lock guards these.
	listed  bool
	earlier *load[K, V] // in the table's list for name

	// From phaseLoading.
	hold hold
	fate fate

	// From phaseLoaded.
	row    V // for the flight's owner alone, unless V is plain
	exists bool
	answer []byte // the row or its absence as it is stored, or nil if there is none to share
	err    error

	// From phaseStored.
	unstored error // why nothing was stored, if that was a failure

	// For the flight alone.
	found   []byte        // what the lease replaces; nil for nothing
	lease   []byte        // what the key holds while it is leased
	old     []byte        // the answer that a reload puts back if it fails, or nil
	expires time.Time     // of old; zero for never
	ttl     time.Duration // of answer
}

// mayLease reports whether the load has a lease, or is yet to ask for one.
func (l *load[K, V]) mayLease() bool {
	if l.flight.phase() < phaseLoading {
		return l.wantsLease
	}
	return l.hold == held
}

// fail records the first reason why the load stores nothing.
func (l *load[K, V]) fail(err error) {
	if l.unstored == nil {
		l.unstored = err
	}
}

// keepOld has the lease carry the answer that the key holds, as read at the time
// at with ttl left.
func (l *load[K, V]) keepOld(e *entry, at time.Time, ttl time.Duration) {
	l.old, l.expires = withoutReload(l.found), time.Time{}
	switch {
	case e.expires != 0:
		l.expires = time.UnixMilli(int64(e.expires))
	case ttl > 0:
		l.expires = at.Add(ttl)
	}
}

// leaseOp returns the op that takes the lease for at least ttl from now.
func (l *load[K, V]) leaseOp(now time.Time, ttl time.Duration) redisbatch.Op {
	l.lease = l.flight.lease
	if l.old != nil {
		until, expires := now.Add(ttl), unixMilli(0)
		switch {
		case l.expires.IsZero():
			ttl = 0
		case l.expires.After(until):
			ttl = l.expires.Sub(now)
		default:
			expires = milli(l.expires) // the lease outlives the answer
		}
		l.lease = withReload(l.old, l.flight.token, milli(until), expires)
	}
	if l.found == nil {
		return redisbatch.PutIfAbsent(l.name, l.lease, ttl)
	}
	return redisbatch.PutIfEqual(l.name, l.found, l.lease, ttl)
}

// fillOp returns the op that ends the load, if it needs one.
func (l *load[K, V]) fillOp(now time.Time) (redisbatch.Op, bool) {
	answered := l.answer != nil
	keep := answered && l.ttl > 0
	switch {
	case l.hold == held && keep:
		return redisbatch.PutIfEqual(l.name, l.lease, l.answer, l.ttl), true
	case l.hold == held && answered:
		return redisbatch.DeleteIfEqual(l.name, l.lease), true
	case l.hold != unheld:
		return l.releaseOp(now), true
	case l.fate != fateStore:
		return redisbatch.Op{}, false
	// The rest is for NoLeases.
	case l.found == nil:
		return redisbatch.PutIfAbsent(l.name, l.answer, l.ttl), keep
	case keep:
		return redisbatch.Put(l.name, l.answer, l.ttl), true
	}
	return redisbatch.Delete(l.name), answered
}

// releaseOp returns the op that gives the lease up, and puts back what it carried.
func (l *load[K, V]) releaseOp(now time.Time) redisbatch.Op {
	var ttl time.Duration
	if !l.expires.IsZero() {
		ttl = l.expires.Sub(now)
	}
	if l.old == nil || !l.expires.IsZero() && ttl <= 0 {
		return redisbatch.DeleteIfEqual(l.name, l.lease)
	}
	old := l.old
	if l.flight.reason == LoadRefreshAfter && !l.flight.cancelled() {
		old = l.flight.cache.refresher.backOff(old, now)
	}
	return redisbatch.PutIfEqual(l.name, l.lease, old, ttl)
}
