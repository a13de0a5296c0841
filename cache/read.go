package cache

import (
	"context"
	"fmt"
	"time"

	"github.com/redisbatch/redisbatch"
)

// These say how much work is worth another core.
const (
	keysPerCore  = 128
	bytesPerCore = 32 << 10
)

// A read looks keys up in memory and then in Redis. A hit needs nothing more, and
// takes no lock of the Cache's. The misses go to a [call].
type read[K comparable, V any] struct {
	*Cache[K, V]
	ctx    context.Context
	loader loader[K, V]
}

// one is many for one key, without the maps.
func (r read[K, V]) one(key K) (v V, found bool, err error) {
	items := []item[K, V]{{key: key, name: r.cfg.Key(key)}}
	if r.local != nil {
		r.recall(items)
	}
	r.fetch(items)
	return items[0].value, items[0].found, errorsOf(items)
}

func (r read[K, V]) many(keys []K) (map[K]V, error) {
	items := itemsOf[K, V](keys, r.cfg.Key)
	if r.local != nil {
		inParallel(len(items), len(items)/keysPerCore, func(from, to int) { r.recall(items[from:to]) })
	}
	r.fetch(items)
	values := make(map[K]V, len(items))
	for i := range items {
		if it := &items[i]; it.found {
			values[it.key] = it.value
		}
	}
	return values, errorsOf(items)
}

// recall takes the answers that are in memory.
func (r read[K, V]) recall(items []item[K, V]) {
	now := time.Now()
	var copies slab
	var hits uint64
	for i := range items {
		it := &items[i]
		if it.done || r.backlog.has(it.name) {
			continue
		}
		if e := r.local.get(it.name, now); e != nil && r.takeLocal(it, e, milli(now), &copies, len(items)-i) {
			hits += 1 + uint64(it.repeats)
		}
	}
	r.counters.localHits.Add(hits)
}

// fetch finishes the items that are not done, from Redis or else from the loader.
func (r read[K, V]) fetch(items []item[K, V]) {
	began := r.table.clock.Load()
	var misses []miss[K, V]
	var asked []*item[K, V]
	for i := range items {
		switch it := &items[i]; {
		case it.done:
		case r.backlog.has(it.name): // Redis may hold what was invalidated.
			misses = append(misses, miss[K, V]{item: it, state: stateBypass})
		default:
			if asked == nil {
				asked = make([]*item[K, V], 0, len(items)-i)
			}
			asked = append(asked, it)
		}
	}
	if len(asked) > 0 {
		misses = r.lookUp(asked, misses)
	}
	if r.refresher != nil && r.loader.load != nil {
		r.refresher.add(r, items)
	}
	if len(misses) == 0 {
		return
	}
	missed := uint64(len(misses))
	for i := range misses {
		missed += uint64(misses[i].repeats)
	}
	r.counters.misses.Add(missed)
	if r.loader.load != nil {
		runCall(r, LoadMiss, began, misses)
	}
}

// lookUp reads items from Redis, takes the hits, and appends the rest to misses.
func (r read[K, V]) lookUp(items []*item[K, V], misses []miss[K, V]) []miss[K, V] {
	gets := step{names: make([]string, len(items)), replicas: r.cfg.NoLeases && r.local == nil}
	for i, it := range items {
		gets.names[i] = it.name
	}
	var tickets []ticket
	if r.local != nil {
		tickets = r.local.begin(r.ctx, &gets)
		defer r.local.end(tickets) // A hook or the codec may panic.
	}
	results, err := r.store.run(r.ctx, &gets, budgetUntil(deadlineOf(r.ctx)))
	if err != nil && r.loader.load != nil && r.ctx.Err() == nil {
		r.report(r.ctx, err)
	}

	now := milli(time.Now())
	var present, size int
	for i := range items {
		if results[i].Status == redisbatch.OK {
			present++
			size += len(results[i].Value)
		}
	}
	cores := present/keysPerCore + size/bytesPerCore
	if isRaw(r.cfg.Codec) {
		cores = 1
	}
	inParallel(len(items), cores, func(from, to int) {
		var copies slab
		for i := from; i < to; i++ {
			if results[i].Status != redisbatch.OK {
				continue
			}
			var kept *localEntry[V]
			if tickets != nil {
				kept = r.local.keep(&tickets[i], results[i].Value, results)
			}
			if kept != nil && kept.decoded {
				r.takeLocal(items[i], kept, now, &copies, 1)
			} else {
				r.take(items[i], results[i].Value, now)
			}
		}
	})

	var hits uint64
	for i, it := range items {
		if it.done {
			hits += 1 + uint64(it.repeats)
			continue
		}
		if r.loader.load == nil {
			it.err = results[i].Err
		}
		if misses == nil {
			misses = make([]miss[K, V], 0, len(items)-present)
		}
		misses = append(misses, miss[K, V]{item: it})
		misses[len(misses)-1].observe(&results[i], now, r.cfg.NoLeases)
	}
	r.counters.redisHits.Add(hits)
	return misses
}

// take finishes an item if stored is an answer, and reports whether it is. The codec
// may keep stored.
func (r read[K, V]) take(it *item[K, V], stored []byte, now unixMilli) bool {
	e := parse(stored, now)
	if e.kind == entryValue {
		value, err := r.cfg.Codec.Unmarshal(e.payload)
		if err != nil {
			r.counters.codecErrors.Add(1)
			r.report(r.ctx, fmt.Errorf("cache: decoding a value: %w", err))
			return false
		}
		it.value = value
	}
	return r.accept(it, &e, now)
}

// takeLocal is take for an entry in memory, the first of at most n.
func (r read[K, V]) takeLocal(it *item[K, V], kept *localEntry[V], now unixMilli, copies *slab, n int) bool {
	if !kept.decoded {
		return r.take(it, copies.clone(kept.stored, n), now)
	}
	e := parse(kept.stored, now)
	if e.kind == entryValue {
		r.local.copier.Copy(&it.value, &kept.value)
	}
	return r.accept(it, &e, now)
}

// accept finishes an item that has been given the value of e, if e is an answer.
func (r read[K, V]) accept(it *item[K, V], e *entry, now unixMilli) bool {
	it.done = e.answers()
	it.found = e.kind == entryValue
	it.due = it.done && r.refresher != nil && r.refresher.due(e, now)
	return it.done
}
