package cache

import (
	"bytes"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/redisbatch/redisbatch"
)

// A miss is a key for which Redis had no answer to give.
type miss[K comparable] struct {
	key   K
	name  string
	state missState
	found []byte // what Redis held, if anything
}

type missState int

const (
	stateMissing   missState = iota
	stateUnusable            // Redis holds something to replace
	stateRefresh             // whatever Redis holds is to be replaced
	stateBypass              // to be loaded and not stored
	stateForeign             // another call is loading it, or has just stored it
	stateLeased              // the flight's lease was acknowledged
	stateUncertain           // the flight's lease may have been stored, or may yet be
)

func distinct[K comparable](misses []miss[K]) []miss[K] {
	seen := make(map[K]bool, len(misses))
	return slices.DeleteFunc(misses, func(m miss[K]) bool {
		again := seen[m.key]
		seen[m.key] = true
		return again
	})
}

// A wait is a miss that someone else is loading.
type wait[K comparable, V any] struct {
	miss[K]
	flight *flight[K, V] // nil unless it is a flight of this Cache
}

const (
	firstPoll = 2 * time.Millisecond
	lastPoll  = 50 * time.Millisecond
)

// A read is one GetMany. It looks in Redis, loads what it can lease, waits for
// the rest, and looks again.
type read[K comparable, V any] struct {
	*Cache[K, V]
	ctx    context.Context
	values map[K]V
	errs   KeyErrors[K]
	waits  []wait[K, V]
}

func (r *read[K, V]) run(keys []K) {
	misses := r.look(keys)
	r.counters.hits.Add(uint64(len(keys) - len(misses)))
	r.counters.misses.Add(uint64(len(misses)))
	if r.cfg.Load == nil || len(misses) == 0 {
		return
	}
	r.load(distinct(misses))
	r.counters.waits.Add(uint64(len(r.waits)))

	// Long enough for a dead holder's lease to run out and another to load.
	patientUntil := time.Now().Add(halfOfRemaining(r.ctx, 2*r.cfg.leaseTTL()))
	for poll := firstPoll; len(r.waits) > 0 && time.Now().Before(patientUntil) && r.ctx.Err() == nil; poll = min(2*poll, lastPoll) {
		if due := r.pause(min(poll, time.Until(patientUntil))); len(due) > 0 {
			r.load(r.look(due))
		}
	}

	misses = misses[:0]
	for _, w := range r.waits {
		if !r.takeShared(w) {
			w.state = stateBypass
			misses = append(misses, w.miss)
		}
	}
	r.load(misses)
}

// look reads keys from Redis, keeps the hits and returns the misses.
func (r *read[K, V]) look(keys []K) (misses []miss[K]) {
	names := make([]string, len(keys))
	for i, key := range keys {
		names[i] = r.cfg.Key(key)
	}
	results, err := step(r.ctx, r.cfg.stepTimeout(r.ctx), &r.counters, r.client.GetMany, names)
	if r.cfg.Load != nil && r.ctx.Err() == nil {
		r.absorb(r.ctx, err)
	}
	for i := range results {
		result, state := &results[i], stateMissing
		switch result.Status {
		case redisbatch.OK:
			var hit bool
			if state, hit = r.take(keys[i], result.Value); hit {
				continue
			}
		case redisbatch.NotFound:
		default:
			if state = stateBypass; r.cfg.Load == nil {
				r.errs.add(keys[i], result.Err)
			}
		}
		misses = append(misses, miss[K]{keys[i], names[i], state, result.Value})
	}
	return misses
}

// take keeps stored as the answer for key, or says why it is none.
func (r *read[K, V]) take(key K, stored []byte) (state missState, hit bool) {
	switch kind, payload := parse(stored); kind {
	case storedValue:
		value, err := r.cfg.Codec.Unmarshal(payload)
		if err == nil {
			r.values[key] = value
			return 0, true
		}
		r.counters.codecErrors.Add(1)
		r.absorb(r.ctx, fmt.Errorf("cache: decoding a value: %w", err))
	case storedAbsence:
		return 0, true
	case storedLease:
		if r.cfg.NoLeases {
			return stateBypass, false
		}
		return stateForeign, false
	}
	return stateUnusable, false
}

// load answers the misses that nobody else is loading, and adds the others to r.waits.
func (r *read[K, V]) load(misses []miss[K]) {
	misses = slices.DeleteFunc(misses, func(m miss[K]) bool {
		if m.state == stateForeign {
			// A flight is joined only by a lease just read from Redis. Joining by key
			// would hand this call a load from before an Invalidate.
			r.waits = append(r.waits, wait[K, V]{m, r.flightOf(m.found)})
		}
		return m.state == stateForeign
	})
	if len(misses) == 0 {
		return
	}
	if r.ctx.Err() == nil {
		if f := r.launch(r.ctx, slices.Clone(misses)); await(r.ctx, f.loaded, nil) {
			r.takeLoaded(f)
			return
		}
	}
	for _, m := range misses {
		r.errs.add(m.key, r.ctx.Err())
	}
}

// takeLoaded takes the answers of this call's own flight.
func (r *read[K, V]) takeLoaded(f *flight[K, V]) {
	for _, m := range f.misses {
		if m.state == stateForeign {
			r.waits = append(r.waits, wait[K, V]{miss: m})
		} else if value, ok := f.rows[m.key]; ok {
			r.values[m.key] = value
		} else if f.err != nil {
			r.errs.add(m.key, f.err)
		}
	}
	await(r.ctx, f.stored, time.After(r.cfg.stepTimeout(r.ctx)))
}

// pause waits for a flight to land, or for poll. It takes what flights have
// loaded, and returns the keys to look for in Redis again.
func (r *read[K, V]) pause(poll time.Duration) (due []K) {
	r.waits = slices.DeleteFunc(r.waits, r.takeShared)
	if len(r.waits) == 0 {
		return nil
	}
	flying := func(w wait[K, V]) bool { return w.flight != nil && !closed(w.flight.loaded) }
	var landing chan struct{}
	if i := slices.IndexFunc(r.waits, flying); i >= 0 {
		landing = r.waits[i].flight.loaded
	}
	await(r.ctx, landing, time.After(poll))

	r.waits = slices.DeleteFunc(r.waits, func(w wait[K, V]) bool {
		if flying(w) {
			return false
		}
		if !r.takeShared(w) {
			due = append(due, w.key)
		}
		return true
	})
	return due
}

// takeShared reports whether the flight that w waits for has answered it.
func (r *read[K, V]) takeShared(w wait[K, V]) (hit bool) {
	if w.flight != nil && closed(w.flight.loaded) {
		if stored, ok := w.flight.shared[w.name]; ok {
			_, hit = r.take(w.key, bytes.Clone(stored))
		}
	}
	return hit
}
