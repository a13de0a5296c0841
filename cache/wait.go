package cache

import (
	"bytes"
	"cmp"
	"context"
	"slices"
	"time"
)

// A wait is a miss that someone else is loading.
type wait[K comparable, V any] struct {
	miss[K]
	flight *flight[K, V] // nil unless it is a flight of this Cache
}

func (w wait[K, V]) flying() bool { return w.flight != nil && !closed(w.flight.loaded) }

const (
	firstPoll = 2 * time.Millisecond
	lastPoll  = 50 * time.Millisecond
)

// awaitOthers settles r.waits.
func (r *read[K, V]) awaitOthers() {
	// Long enough for a dead holder's lease to run out and another to load.
	patientUntil := time.Now().Add(halfOfRemaining(r.ctx, 2*r.cfg.leaseTTL()))
	for poll := firstPoll; len(r.waits) > 0 && time.Now().Before(patientUntil) && r.ctx.Err() == nil; poll = min(2*poll, lastPoll) {
		if r.waits = slices.DeleteFunc(r.waits, r.takeShared); len(r.waits) == 0 {
			return
		}
		await(r.ctx, r.nextLanding(), time.After(min(poll, time.Until(patientUntil))))
		r.load(r.lookAgain())
	}
	if len(r.waits) > 0 {
		r.loadUnleased()
	}
}

// loadUnleased loads the keys that this call can wait for no longer. Their
// holders may still be first, so it goes on looking meanwhile.
func (r *read[K, V]) loadUnleased() {
	own := new(flight[K, V]) // one that never lands
	if r.ctx.Err() == nil {
		misses := make([]miss[K], len(r.waits))
		for i, w := range r.waits {
			misses[i] = miss[K]{key: w.key, name: w.name, state: stateBypass}
		}
		ctx, cancel := context.WithCancel(r.ctx)
		defer cancel()
		own = r.launch(ctx, misses)
	}
	for len(r.waits) > 0 && !await(r.ctx, own.loaded, time.After(lastPoll)) && r.ctx.Err() == nil {
		for _, m := range r.lookAgain() {
			r.waits = append(r.waits, wait[K, V]{miss: m})
		}
	}
	for _, w := range r.waits {
		if closed(own.loaded) {
			r.takeRow(own, w.key)
		} else {
			r.errs.add(w.key, r.ctx.Err())
		}
	}
}

// nextLanding returns the signal of a flight that is still awaited, or nil.
func (r *read[K, V]) nextLanding() <-chan struct{} {
	if i := slices.IndexFunc(r.waits, wait[K, V].flying); i >= 0 {
		return r.waits[i].flight.loaded
	}
	return nil
}

// lookAgain ends the waits that are not for a flight still under way, and
// returns those of their keys that remain misses.
func (r *read[K, V]) lookAgain() []miss[K] {
	var due []K
	r.waits = slices.DeleteFunc(r.waits, func(w wait[K, V]) bool {
		if w.flying() {
			return false
		}
		if !r.takeShared(w) {
			due = append(due, w.key)
		}
		return true
	})
	if len(due) == 0 {
		return nil
	}
	return r.look(due)
}

// takeShared reports whether the flight that w waits for has settled it. One
// failed flight is forgiven. A second one's error is taken, or the callers of a
// broken source would each wait for their own turn to fail.
func (r *read[K, V]) takeShared(w wait[K, V]) (settled bool) {
	f := w.flight
	if f == nil || w.flying() {
		return false
	}
	if stored, ok := f.shared[w.name]; ok {
		_, settled = r.take(w.key, bytes.Clone(stored))
		return settled
	}
	if _, loaded := f.rows[w.key]; loaded || f.err == nil || !f.detached {
		return false
	}
	if r.forgiven = cmp.Or(r.forgiven, f); r.forgiven == f {
		return false
	}
	r.errs.add(w.key, f.err)
	return true
}
