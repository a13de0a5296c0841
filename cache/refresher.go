package cache

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"
	"time"
)

const (
	reloadBatch  = 1000    // without MaxLoadBatch
	maxReloads   = 8       // flights at once
	maxRemembers = 100_000 // keys that are pending, and again keys that are put off

	// redisBackoff puts off a key for which Redis would not give a lease.
	redisBackoff = time.Second
)

// A refresher reloads the hits that are older than RefreshAfter. Each key's lease
// picks one process of the fleet, and the stamp holds the back-off for all.
//
// The keys of different calls never share a reload, since Load may depend on the
// values of its context, such as a tenant.
type refresher[K comparable, V any] struct {
	cache *Cache[K, V]
	most  int // flights at once

	mu      sync.Mutex // taken before the table's
	queue   []reload[K]
	pending map[string]bool      // names in the queue or in a flight
	putOff  map[string]unixMilli // names not to look at before then
	running int
}

type keyName[K comparable] struct {
	key  K
	name string
}

// A reload is keys that one call has found due, and that call's context values.
type reload[K comparable] struct {
	ctx  context.Context
	keys []keyName[K]
}

func newRefresher[K comparable, V any](c *Cache[K, V]) *refresher[K, V] {
	r := &refresher[K, V]{cache: c, most: maxReloads, pending: map[string]bool{}, putOff: map[string]unixMilli{}}
	if limit := c.cfg.MaxConcurrentLoads; limit > 0 {
		r.most = min(max(limit/2, 1), maxReloads) // callers are waiting for the other turns
	}
	return r
}

// due reports whether the answer e should be reloaded. One with no stamp may be,
// and is left to confirm.
func (r *refresher[K, V]) due(e *entry, now unixMilli) bool {
	cfg := &r.cache.cfg
	return now >= e.until && now >= e.stamp.retry && now-e.stamp.stored >= unixMilli(cfg.RefreshAfter.Milliseconds()) &&
		(e.kind == entryValue || cfg.reloadsAbsences())
}

// confirm is due for an answer that has just been read along with its ttl.
//
// An answer with no stamp is aged by how much of its TTL has gone. Reloading or
// stamping it at once would make it a miss for the processes that stored it,
// which would store it again, and so on for every read.
func (r *refresher[K, V]) confirm(ctx context.Context, key K, name string, e *entry, ttl time.Duration) bool {
	now := time.Now()
	if due := r.due(e, milli(now)); !due || e.stamp.stored != 0 || e.stamp.failures > 0 || ttl == 0 {
		return due
	}
	var full time.Duration
	var err error
	if crash := isolate(func() { full, err = r.fullTTL(key, e) }); crash != nil || err != nil {
		r.cache.absorb(ctx, fmt.Errorf("cache: finding a value's age: %w", cmp.Or(crash, err)))
		return true
	}
	wait := r.cache.cfg.RefreshAfter - max(full-ttl, 0)
	if wait > 0 {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.postpone(name, now.Add(wait))
	}
	return wait <= 0
}

// fullTTL returns the TTL that e would have been stored with, before Jitter.
func (r *refresher[K, V]) fullTTL(key K, e *entry) (time.Duration, error) {
	cfg := &r.cache.cfg
	switch {
	case e.kind == entryAbsence:
		return cfg.NotFoundTTL, nil
	case cfg.TTLOf == nil:
		return cfg.TTL, nil
	}
	value, err := cfg.Codec.Unmarshal(bytes.Clone(e.payload))
	if err != nil {
		return 0, err
	}
	return cmp.Or(cfg.TTLOf(key, value), cfg.TTL), nil
}

// backOff returns answer with one more failure in its stamp, and the time of the
// next try.
func (r *refresher[K, V]) backOff(answer []byte, now time.Time) []byte {
	period := r.cache.cfg.RefreshAfter
	first, last := min(max(period, 100*time.Millisecond), time.Second), min(max(period, 5*time.Second), time.Minute)
	s := parse(answer, milli(now)).stamp
	s.failures = min(s.failures, 16) + 1
	s.retry = milli(now.Add(min(first<<(s.failures-1), last)))
	return withStamp(answer, s)
}

// add queues the keys that the call with ctx has found due, and overwrites due.
// Those that find no room are added again by their next hit.
func (r *refresher[K, V]) add(ctx context.Context, due []keyName[K]) {
	now, keys := milli(time.Now()), due[:0]
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, k := range due {
		if !r.pending[k.name] && now >= r.putOff[k.name] && len(r.pending) < maxRemembers {
			delete(r.putOff, k.name)
			r.pending[k.name], keys = true, append(keys, k)
		}
	}
	if len(keys) == 0 {
		return
	}
	for batch := range slices.Chunk(keys, cmp.Or(r.cache.cfg.MaxLoadBatch, reloadBatch)) {
		r.queue = append(r.queue, reload[K]{context.WithoutCancel(ctx), slices.Clone(batch)})
	}
	r.dispatch()
}

// postpone has name left alone until then. That only saves reads, so a full map
// is simply cleared. r is locked.
func (r *refresher[K, V]) postpone(name string, until time.Time) {
	if len(r.putOff) >= maxRemembers {
		clear(r.putOff)
	}
	r.putOff[name] = milli(until)
}

// dispatch starts as many flights as there is room for. r is locked.
func (r *refresher[K, V]) dispatch() {
	t := r.cache.table
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.closed() {
		r.queue = nil
	}
	for len(r.queue) > 0 && r.running < r.most {
		next := r.queue[0]
		r.queue[0], r.queue = reload[K]{}, r.queue[1:]
		f := newFlight(next.ctx, r.cache, LoadRefreshAfter, nil, nil)
		for _, k := range next.keys {
			if len(t.running(k.name)) > 0 {
				delete(r.pending, k.name)
			} else {
				f.add(&load[K, V]{key: k.key, name: k.name}, len(next.keys))
			}
		}
		r.running++
		t.review(f)
		f.launch(len(f.loads), func() { r.finish(f) })
	}
}

// finish makes room for the next flight once f has stored its keys.
func (r *refresher[K, V]) finish(f *flight[K, V]) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, l := range f.loads {
		delete(r.pending, l.name)
		if l.fate == fateDropped && l.unstored != nil {
			r.postpone(l.name, time.Now().Add(redisBackoff))
		}
	}
	r.running--
	r.dispatch()
}
