package cache

import (
	"bytes"
	"cmp"
	"crypto/rand"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// maxOrphans bounds the flights that go on with no waiter, without MaxConcurrentLoads.
	maxOrphans = 100

	noLimit = math.MaxInt32

	// linger is how long a row that Redis could not take is kept for calls that
	// began before its load, and are still waiting for Redis to fail.
	linger = maxSilence
)

// A table has a record of each key that one Cache is loading or waiting for. It is
// where flights and calls meet. Hits never take its lock, and no func of the user's
// runs under it.
type table[K comparable, V any] struct {
	// clock orders calls and loads. A flight advances it just before Load, and a
	// call reads it before it asks Redis.
	clock atomic.Uint64

	issuer [tokenSize / 2]byte // random; every token of this Cache starts with it

	mu      sync.Mutex
	records map[string]*record[K, V] // by name; nil when empty, as a map never shrinks
	queue   queue[K, V]
	merging *flight[K, V] // the last that MergeLoads began for misses, while it is queued
	orphans int
}

// A record is in the table while it has a load or a waiter.
type record[K comparable, V any] struct {
	key     K
	name    string
	loads   []*load[K, V]
	waiters []*miss[K, V]
	pollers []*miss[K, V] // those for whom a poll is yet to be sent

	// Most records have one load and one waiter, and these save allocating for them.
	oneLoad   [1]*load[K, V]
	oneWaiter [1]*miss[K, V]
}

func (t *table[K, V]) init(maxLoads int) {
	_, _ = rand.Read(t.issuer[:]) // It never fails.
	t.queue.limit = cmp.Or(min(maxLoads, noLimit), noLimit)
}

func (t *table[K, V]) newToken() (tok token) {
	_, _ = rand.Read(tok[copy(tok[:], t.issuer[:]):])
	return tok
}

// issued reports whether tok is from this Cache.
func (t *table[K, V]) issued(tok token) bool { return bytes.HasPrefix(tok[:], t.issuer[:]) }

// A flight's goroutine calls the next five methods, in this order except for endTurn.

// prepare skips the keys that f need not load, now that it has its turn.
func (t *table[K, V]) prepare(f *flight[K, V]) {
	t.mu.Lock()
	defer t.mu.Unlock()
	f.leaseTTL = f.cfg.leaseTTL(t.queue.keys)
	for _, l := range f.loads {
		wanted := len(l.record.waiters) > 0
		if f.reason == LoadRefreshAfter {
			wanted = len(l.record.loads) == 1
		}
		if !wanted || f.cancelled() {
			l.plan = planSkip
			t.withdraw(l, false)
		}
	}
}

// begin publishes which keys f has leased, just before it calls Load.
func (t *table[K, V]) begin(f *flight[K, V]) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, l := range f.loads {
		if l.plan == planSkip {
			t.withdraw(l, true)
		} else if l.leased && l.plan != planLease {
			l.leased = false
			t.announce(l, false)
		}
	}
	f.began = t.clock.Add(1)
	f.phase.Store(phaseLoading)
	t.review(f)
}

// finish hands the rows of f to the calls that wait for them.
func (t *table[K, V]) finish(f *flight[K, V]) {
	t.mu.Lock()
	defer t.mu.Unlock()
	f.phase.Store(phaseLoaded)
	t.review(f)
	cancelled := f.cancelled() // Then its errors say nothing of the source.
	for _, l := range f.loads {
		if cancelled {
			t.withdraw(l, false)
		} else {
			t.announce(l, true)
		}
	}
}

// retire forgets the loads of f once it has stored them, or after they have lingered.
func (t *table[K, V]) retire(f *flight[K, V]) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.holdsOnly(f) { // Deleting its records one by one would be much of the time of a cold batch.
		t.records = nil
		return
	}
	lingers := false
	for _, l := range f.loads {
		if l.plan != planBypass || l.record == nil {
			t.unlist(l)
			continue
		}
		lingers = true
		for _, other := range slices.Clone(l.record.loads) { // l serves every call that an earlier one could.
			if other.flight.phase.Load() == phaseLoaded && other.plan == planBypass && other.flight.began < f.began {
				t.unlist(other)
			}
		}
	}
	if lingers {
		time.AfterFunc(linger, func() {
			t.mu.Lock()
			defer t.mu.Unlock()
			for _, l := range f.loads {
				t.unlist(l)
			}
		})
	}
}

// endTurn lets the next flight go, once the Load of f has returned.
func (t *table[K, V]) endTurn(f *flight[K, V]) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.queue.endTurn(f)
	t.dispatch()
}

// The methods below need t to be locked.

// recordOf returns the record for name, and makes one if there is none.
// That is one of at most n, which are carved from spare.
func (t *table[K, V]) recordOf(key K, name string, n int, spare *[]record[K, V]) *record[K, V] {
	r := t.records[name]
	if r == nil {
		if t.records == nil {
			t.records = make(map[string]*record[K, V], n)
		}
		r = carve(spare, n)
		r.key = key
		r.name = name
		r.loads = r.oneLoad[:0]
		r.waiters = r.oneWaiter[:0]
		t.records[name] = r
	}
	return r
}

// holdsOnly reports whether the table has nothing but the loads of f, none of which lingers.
func (t *table[K, V]) holdsOnly(f *flight[K, V]) bool {
	return len(t.records) == len(f.loads) && !slices.ContainsFunc(f.loads, func(l *load[K, V]) bool {
		return l.plan == planBypass || l.record == nil || len(l.record.loads) > 1 || len(l.record.waiters) > 0
	})
}

// prune removes r if nothing needs it.
func (t *table[K, V]) prune(r *record[K, V]) {
	if len(r.loads) == 0 && len(r.waiters) == 0 {
		delete(t.records, r.name)
		if len(t.records) == 0 {
			t.records = nil
		}
	}
}

// unlist takes l off its record, if it is still there.
func (t *table[K, V]) unlist(l *load[K, V]) {
	if r := l.record; r != nil {
		l.record = nil
		r.loads = slices.DeleteFunc(r.loads, func(other *load[K, V]) bool { return other == l })
		t.prune(r)
	}
}

// announce wakes those who wait for the key of l. If l has ended, those whom it can
// serve get its outcome.
func (t *table[K, V]) announce(l *load[K, V], ended bool) {
	if l.record == nil {
		return
	}
	for _, m := range l.record.waiters {
		if ended && m.accepts(l) {
			m.receive(l)
		} else {
			m.wake()
		}
	}
}

// withdraw is announce and then unlist.
func (t *table[K, V]) withdraw(l *load[K, V], ended bool) {
	t.announce(l, ended)
	t.unlist(l)
}

// dispatch starts every flight that can have a turn.
func (t *table[K, V]) dispatch() {
	for f := t.queue.pop(); f != nil; f = t.queue.pop() {
		if t.merging == f {
			t.merging = nil
		}
		f.phase.Store(phaseLeasing)
		f.life.spawn(f.run)
	}
}

// review decides whether f goes on. With no waiter left it does so only if it will
// fill keys, which other processes and later calls wait for.
func (t *table[K, V]) review(f *flight[K, V]) {
	if f.orphan {
		f.orphan = false
		t.orphans--
	}
	switch phase := f.phase.Load(); {
	case f.waiters > 0, phase == phaseLoaded:
	case phase == phaseQueued:
		f.cancel()
		t.queue.waiting.Remove(f.place)
		for _, l := range f.loads {
			t.withdraw(l, false)
		}
	case (t.orphans < maxOrphans || t.queue.limit != noLimit) && slices.ContainsFunc(f.loads, func(l *load[K, V]) bool { return l.leased }):
		f.orphan = true
		t.orphans++
	default:
		f.cancel()
	}
}
