package cache

import (
	"container/list"
	"context"
	"slices"
	"sync/atomic"
	"time"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/internal/callback"
)

// A phase is how far a flight has come.
type phase = uint32

const (
	phaseQueued phase = iota // for a turn under MaxConcurrentLoads
	phaseLeasing
	phaseLoading
	phaseLoaded
)

// maxClaims is how often a reload tries to lease a key that keeps changing.
const maxClaims = 20

// A flight leases some keys, calls Load once and fills them. It runs on a goroutine
// of its own and can outlive its callers, whose leaving must not strand the calls that
// wait on its leases.
type flight[K comparable, V any] struct {
	request[K, V] // Its ctx is for trips to Redis, and cancel does not end it.
	life          *lifetime
	reason        LoadReason
	depth         int // how many Loads it is nested in
	token         token
	workCtx       context.Context // for Load
	cancel        context.CancelFunc

	// These are constant from phaseLeasing.
	loads    []*load[K, V]
	earliest time.Time // the first deadline of the calls that gave it keys
	started  time.Time
	leaseTTL time.Duration

	phase  atomic.Uint32 // written with the table locked
	began  uint64        // by the table's clock; constant from phaseLoading
	nested atomic.Int32  // calls that its Load has waiting in this Cache
	stored chan struct{} // closed once it has filled its keys

	// The table's lock guards these.
	spare   []load[K, V]  // for the keys to come
	place   *list.Element // in the queue
	latest  time.Time     // the last deadline of the calls that have waited for it
	waiters int
	orphan  bool // it goes on with no waiter
}

// parentKey is the context key for the flight whose Load was given that context.
type parentKey[K comparable, V any] struct{ cache *Cache[K, V] }

// newFlight returns a flight with no keys, for the loader of r.
func newFlight[K comparable, V any](r request[K, V], life *lifetime, reason LoadReason) *flight[K, V] {
	f := &flight[K, V]{
		request: r, life: life, reason: reason,
		token: r.table.newToken(), earliest: never, stored: make(chan struct{}),
	}
	if r.loader.merges {
		r.ctx = context.Background()
	}
	f.ctx = detached{life.cleaning, r.ctx}
	f.workCtx, f.cancel = context.WithCancel(detached{life.working, r.ctx})
	return f
}

// add gives f, which is still queued, the key of a record. The table is locked.
func (f *flight[K, V]) add(r *record[K, V], p plan, found []byte) *load[K, V] {
	if p == planLease && f.cfg.NoLeases && f.reason != LoadRefreshAfter {
		p = planStore
	}
	l := carve(&f.spare, len(f.loads)+1)
	l.key = r.key
	l.name = r.name
	l.flight = f
	l.record = r
	l.plan = p
	l.leased = p == planLease
	l.found = found
	f.loads = append(f.loads, l)
	r.loads = append(r.loads, l)
	return l
}

// hasRoom reports whether f, which may be nil, can take a key if it may have so many.
// With 0 there is no limit. The table is locked.
func (f *flight[K, V]) hasRoom(most int) bool {
	return f != nil && f.phase.Load() == phaseQueued && !f.cancelled() && (most == 0 || len(f.loads) < most)
}

// cancelled also asks the lifetime, because Close reaches the flights' contexts one by one.
func (f *flight[K, V]) cancelled() bool { return f.life.closed() || f.workCtx.Err() != nil }

// run is the goroutine of f. Its turn comes before its leases, so that they do not run
// out in the queue.
func (f *flight[K, V]) run() {
	defer f.cancel()
	t := &f.table
	t.prepare(f)
	if f.reason == LoadMiss {
		f.skipTaken(f.takeLeases(f.loads))
	} else {
		f.claim()
	}
	t.begin(f)
	f.load()
	t.finish(f)
	f.confirm(f.fill())
	t.retire(f)
	close(f.stored)
}

// budget is how long a trip to Redis may take before Load.
func (f *flight[K, V]) budget() time.Duration {
	budget := budgetUntil(f.earliest)
	if f.loader.merges { // One caller's haste must not cost the others their leases.
		return max(budget, minBudget)
	}
	return budget
}

// trip runs, in one step, the ops that opFor gives for some of loads, and hands their
// results to settle.
func (f *flight[K, V]) trip(budget time.Duration, writes bool, loads []*load[K, V],
	opFor func(*load[K, V]) (redisbatch.Op, bool), settle func(*load[K, V], *redisbatch.Result),
) {
	s := newStep(len(loads), writes)
	defer s.release()
	sent := make([]*load[K, V], 0, len(loads))
	for _, l := range loads {
		if l.plan == planSkip {
			continue
		}
		if op, ok := opFor(l); ok {
			s.add(l.name, op, len(l.found)+len(l.entry)+len(l.answer))
			sent = append(sent, l)
		}
	}
	results, err := f.store.runIsolated(f.ctx, s, budget)
	for i := range results {
		settle(sent[i], &results[i])
	}
	f.absorb(err)
}

// absorb tells OnError of err, unless a caller of Refresh gets it.
func (f *flight[K, V]) absorb(err error) {
	if f.reason != LoadRefresh {
		f.report(f.ctx, err)
	}
}

// takeLeases leases the keys of loads. It returns those that it could not because
// they no longer hold what was found.
func (f *flight[K, V]) takeLeases(loads []*load[K, V]) (changed []*load[K, V]) {
	if !slices.ContainsFunc(loads, func(l *load[K, V]) bool { return l.plan == planLease }) {
		return nil
	}
	now := time.Now()
	bare := leaseEntry(f.token)
	f.trip(f.budget(), true, loads, func(l *load[K, V]) (redisbatch.Op, bool) {
		return l.takeOp(bare, now, f.leaseTTL), l.plan == planLease
	}, func(l *load[K, V], result *redisbatch.Result) {
		if result.Err == nil {
			if result.Status != redisbatch.OK {
				changed = append(changed, l)
			}
			return
		}
		// A lease with no reply may land after an Invalidate, so it is never filled.
		if result.Status == redisbatch.Unknown {
			f.backlog.add(l.name, new(l.lease))
		}
		l.fail(result.Err)
		l.plan = planBypass
		if f.reason != LoadMiss { // A reload that cannot be stored is of no use.
			l.plan = planSkip
		}
	})
	return changed
}

// skipTaken skips the keys that someone else leased or stored first. But a key that
// could not be leased and still reads as missing holds another Redis type, which
// nobody will fill, so it is loaded and not stored. That is harmless if it was in
// fact leased and deleted meanwhile.
func (f *flight[K, V]) skipTaken(changed []*load[K, V]) {
	f.trip(f.budget(), false, changed, func(l *load[K, V]) (redisbatch.Op, bool) {
		l.plan = planSkip
		return redisbatch.Get(l.name), l.found == nil
	}, func(l *load[K, V], result *redisbatch.Result) {
		if result.Status != redisbatch.OK {
			l.plan = planBypass
		}
	})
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
		l.plan = planSkip
		l.fail(errContended)
	}
	if f.reason == LoadRefreshAfter {
		f.refresher.postponeFailed(f.loads)
	}
}

// inspect reads what the keys of a reload hold, and skips those to leave alone.
func (f *flight[K, V]) inspect(loads []*load[K, V], again bool) {
	at := time.Now()
	f.trip(f.budget(), false, loads, func(l *load[K, V]) (redisbatch.Op, bool) {
		if l.plan == planLease {
			return redisbatch.GetWithTTL(l.name), true
		}
		return redisbatch.Get(l.name), true
	}, func(l *load[K, V], result *redisbatch.Result) {
		otherType := again && l.found == nil && result.Status == redisbatch.NotFound
		l.lease = lease{name: l.name, found: result.Value}
		l.fail(result.Err)
		e := parse(l.found, milli(time.Now()))
		if l.found != nil && e.answers() {
			l.carry(&e, at, result.TTL)
		}
		wanted := f.reason == LoadRefresh || (l.old != nil && f.refresher.stillDue(f.ctx, l, &e, result.TTL))
		if result.Err != nil || otherType || !wanted {
			l.plan = planSkip
		}
	})
}

// load calls Load, and encodes what is to be stored and shared.
func (f *flight[K, V]) load() {
	cfg := &f.cfg
	loads := slices.DeleteFunc(slices.Clone(f.loads), func(l *load[K, V]) bool { return l.plan == planSkip })
	result := loadResult[K, V]{err: f.workCtx.Err()}
	if result.err != nil || len(loads) == 0 {
		f.table.endTurn(f)
	} else {
		keys := make([]K, len(loads))
		reason := LoadUnleased
		for i, l := range loads {
			keys[i] = l.key
			if l.plan != planBypass {
				reason = f.reason
			}
		}
		result = callLoad(f, keys, reason)
		if f.reason == LoadRefreshAfter && !f.cancelled() {
			f.absorb(result.err)
		}
	}
	unasked := result.assign(loads, cfg.Key)
	f.report(f.ctx, unasked)

	now := milli(time.Now())
	absence := []byte(absenceMarker)
	if cfg.reloadsAbsences() {
		absence = withStamp(absence, stamp{stored: now})
	}
	rows := loads[:0]
	for _, l := range loads {
		switch {
		case l.err != nil:
			l.fail(l.err)
		case l.exists:
			rows = append(rows, l)
		default:
			l.answer = absence
			if unasked == nil {
				l.ttl = cfg.jittered(cfg.NotFoundTTL)
			}
		}
	}
	f.encodeRows(rows, now)
}

// encodeRows gives each of loads its answer. A row at which the codec or TTLOf fails,
// panics or exits is left without one.
func (f *flight[K, V]) encodeRows(loads []*load[K, V], now unixMilli) {
	var copies slab // The codec may return the row's own bytes, which Load's owner may change.
	for len(loads) > 0 {
		err := callback.Isolate(func() error {
			for ; len(loads) > 0; loads = loads[1:] {
				l := loads[0]
				stored, ttl, err := f.encode(l.key, l.row, 0, now)
				if err != nil {
					return err
				}
				l.answer = copies.clone(stored, len(loads))
				l.ttl = ttl
			}
			return nil
		})
		if err != nil {
			loads[0].fail(err)
			f.absorb(err)
			loads = loads[1:]
		}
	}
}

// fill stores the answers, and gives up the leases that have none. It returns the
// loads of a Refresh that found their leases gone, and had a new answer.
func (f *flight[K, V]) fill() (overtaken []*load[K, V]) {
	now := time.Now()
	f.trip(forever, true, f.loads, func(l *load[K, V]) (redisbatch.Op, bool) {
		if f.reason == LoadRefreshAfter && !f.cancelled() { // The old answer goes back only if this reload fails.
			l.old = f.refresher.backOff(l.old, now)
		}
		return l.fillOp(now)
	}, func(l *load[K, V], result *redisbatch.Result) {
		l.fail(result.Err)
		switch {
		case l.plan != planLease, result.Status == redisbatch.OK:
		case result.Err != nil:
			f.backlog.add(l.name, new(l.lease))
		case l.answer != nil:
			f.counters.rejectedFills.Add(1)
			if f.reason == LoadRefresh && l.old != nil && !sameAnswer(l.old, l.answer) {
				overtaken = append(overtaken, l)
			}
		}
	})
	return overtaken
}

// confirm fails those of loads whose old answer stays. It covers this schedule:
//
//  1. Refresh A leases the key, which holds "old", and loads "new".
//  2. Refresh B takes the lease over, still carrying "old".
//  3. A's fill is rejected.
//  4. B's load fails, and B puts "old" back.
//
// B began after A, and should take about as long, so A waits for it that long twice over.
func (f *flight[K, V]) confirm(loads []*load[K, V]) {
	start := time.Now()
	patience := 2*start.Sub(f.started) + lastPause
	for len(loads) > 0 {
		mayWait := await(f.workCtx, time.After(pauseAfter(start))) && time.Since(start) < patience
		var pending []*load[K, V]
		f.trip(forever, false, loads, func(l *load[K, V]) (redisbatch.Op, bool) {
			return redisbatch.Get(l.name), true
		}, func(l *load[K, V], result *redisbatch.Result) {
			switch {
			case result.Status != redisbatch.OK, !sameAnswer(result.Value, l.old):
				l.fail(result.Err)
			case mayWait && isReload(result.Value):
				pending = append(pending, l)
			default:
				l.fail(errOvertaken)
			}
		})
		loads = pending
	}
}
