package cache

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/redisbatch/redisbatch"
)

// A read is one GetMany. It looks in Redis, loads what it can lease, waits for
// the rest, and looks again.
type read[K comparable, V any] struct {
	*Cache[K, V]
	ctx    context.Context
	values map[K]V
	errs   KeyErrors[K]
	waits  []wait[K, V]

	forgiven *flight[K, V] // the first that failed this call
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
	r.awaitOthers()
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
		} else {
			r.takeRow(f, m.key)
		}
	}
	await(r.ctx, f.stored, time.After(r.cfg.stepTimeout(r.ctx)))
}

func (r *read[K, V]) takeRow(own *flight[K, V], key K) {
	if value, ok := own.rows[key]; ok {
		r.values[key] = value
	} else if own.err != nil {
		r.errs.add(key, own.err)
	}
}
