package cache

import (
	"bytes"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/redisbatch/redisbatch"
)

// A read is one call of GetMany or Refresh, and what it has so far. Hits need
// nothing more; a [wait] sees to the misses.
type read[K comparable, V any] struct {
	cache  *Cache[K, V]
	ctx    context.Context
	began  uint64 // by the table's clock
	values map[K]V
	errs   KeyErrors[K]
	due    []keyName[K] // hits that may need a reload
}

// look reads keys from memory and Redis, keeps the hits and returns the distinct misses.
func (r *read[K, V]) look(keys []K) (misses []miss[K, V]) {
	c := r.cache
	r.values = make(map[K]V, len(keys))
	rest := keys
	if c.local != nil {
		rest = r.lookLocally(keys)
		c.counters.localHits.Add(uint64(len(keys) - len(rest)))
	}
	unique, repeats := r.reserve(rest)
	names := make([]string, len(unique))
	for i, key := range unique {
		names[i] = c.cfg.Key(key)
	}
	results := r.fetch(names)

	now, missed := milli(time.Now()), 0
	for i, key := range unique {
		result := &results[i]
		if result.Status == redisbatch.OK && r.take(key, names[i], result.Value, now) {
			continue
		}
		if result.Err != nil && c.cfg.Load == nil {
			r.errs.add(key, result.Err)
		}
		delete(r.values, key)
		if misses == nil {
			misses = make([]miss[K, V], 0, countNotOK(results[i:len(unique)]))
		}
		misses, missed = append(misses, miss[K, V]{key: key, name: names[i]}), missed+1+repeats[key]
		misses[len(misses)-1].observe(result, now, c.cfg.NoLeases)
	}
	c.counters.hits.Add(uint64(len(keys) - missed))
	c.counters.misses.Add(uint64(missed))
	if len(r.due) > 0 {
		c.refresher.add(r.ctx, r.due)
	}
	return misses
}

func countNotOK(results []redisbatch.Result) (n int) {
	for i := range results {
		if results[i].Status != redisbatch.OK {
			n++
		}
	}
	return n
}

// A slab lets the copies of small values share an allocation.
type slab []byte

// slabSize bounds what a small copy keeps alive.
const slabSize = 1 << 10

// clone returns a copy of b, which is never nil. It is the first of at most n.
func (s *slab) clone(b []byte, n int) []byte {
	if len(b) > slabSize/4 {
		return bytes.Clone(b)
	}
	if len(*s) < len(b) || *s == nil {
		*s = make([]byte, min(len(b)*n, slabSize))
	}
	size := copy(*s, b)
	b, *s = (*s)[:size:size], (*s)[size:]
	return b
}

// lookLocally keeps the hits in memory, and returns the other keys.
func (r *read[K, V]) lookLocally(keys []K) (rest []K) {
	c, now := r.cache, time.Now()
	ms := milli(now)
	var copies slab
	repeats := false // whether a repeated key has been seen; until then none is looked for
	for i, key := range keys {
		if repeats && r.has(key) {
			continue
		}
		name, before := c.cfg.Key(key), len(r.values)
		e := c.local.get(name, now)
		hit := e != nil
		if hit && e.decoded {
			hit = r.takeDecoded(key, name, e, ms)
		} else if hit {
			hit = r.take(key, name, copies.clone(e.stored, len(keys)-i), ms)
		}
		if !hit {
			rest = append(rest, key)
		}
		repeats = repeats || hit && len(r.values) == before
	}
	return slices.DeleteFunc(rest, r.has) // a repeated key may have come or gone meanwhile
}

func (r *read[K, V]) has(key K) bool {
	_, ok := r.values[key]
	return ok
}

// fetch reads names from Redis, and lets the local tier keep what it can.
func (r *read[K, V]) fetch(names []string) []redisbatch.Result {
	c := r.cache
	gets := step{names: names, replicas: c.cfg.NoLeases && c.local == nil}
	var fetches []fetch
	var began time.Time
	if c.local != nil && len(names) > 0 {
		began = time.Now()
		fetches = c.local.begin(r.ctx, &gets, began)
		defer c.local.end(fetches) // a hook or the codec may panic
	}
	results, err := c.store.run(r.ctx, &gets, redisBudget(r.ctx))
	for i, f := range fetches {
		c.local.keep(f, &results[f.index], &results[len(names)+i], began)
	}
	if c.cfg.Load != nil && r.ctx.Err() == nil {
		c.absorb(r.ctx, err)
	}
	return results
}

// reserve gives r.values a zero value for each of keys, which finds the repeats
// without a second map. It returns the keys without them, and how often each
// key was repeated.
func (r *read[K, V]) reserve(keys []K) (unique []K, repeats map[K]int) {
	unique = keys
	var zero V
	for i, key := range keys {
		before := len(r.values)
		r.values[key] = zero
		switch {
		case len(r.values) == before:
			if repeats == nil {
				repeats, unique = map[K]int{}, keys[:i:i]
			}
			repeats[key]++
		case repeats != nil:
			unique = append(unique, key)
		}
	}
	return unique, repeats
}

// take keeps stored as the answer for key, and reports whether it was one. The
// codec may keep stored.
func (r *read[K, V]) take(key K, name string, stored []byte, now unixMilli) bool {
	if r.cache.refresher == nil && !reserved(stored) {
		return r.decode(key, stored)
	}
	e := parse(stored, now)
	switch {
	case e.kind == entryAbsence:
		delete(r.values, key)
	case e.kind != entryValue || !r.decode(key, e.payload):
		return false
	}
	r.noteIfDue(key, name, &e, now)
	return true
}

// takeDecoded is take for a local entry that holds a value.
func (r *read[K, V]) takeDecoded(key K, name string, e *localEntry[V], now unixMilli) bool {
	if len(e.stored) > 0 || r.cache.refresher != nil {
		header := parse(e.stored, now)
		if !header.answers() {
			return false
		}
		r.noteIfDue(key, name, &header, now)
	}
	r.values[key] = e.value
	return true
}

func (r *read[K, V]) noteIfDue(key K, name string, e *entry, now unixMilli) {
	if refresher := r.cache.refresher; refresher != nil && refresher.due(e, now) {
		r.due = append(r.due, keyName[K]{key, name})
	}
}

func (r *read[K, V]) decode(key K, payload []byte) bool {
	value, err := r.cache.cfg.Codec.Unmarshal(payload)
	if err != nil {
		r.cache.counters.codecErrors.Add(1)
		r.cache.absorb(r.ctx, fmt.Errorf("cache: decoding a value: %w", err))
		return false
	}
	r.values[key] = value
	return true
}
