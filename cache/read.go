package cache

import (
	"slices"
	"time"

	"github.com/redisbatch/redisbatch"
)

const (
	// These say how much work is worth another core.
	keysPerCore  = 128
	bytesPerCore = 32 << 10

	// maxPooled is the most keys that a read in the pool has room for.
	maxPooled = 4096
)

// A read looks the keys of a request up in memory and then in Redis. A hit needs nothing
// more, and takes no lock of the Cache's. The misses go to a [call].
//
// Reads are pooled, since allocating the items would cost a third of a hit in memory.
type read[K comparable, V any] struct {
	request[K, V]
	items []item[K, V]
	call  *call[K, V] // nil if it had no miss to load

	// These are for the items that go to Redis, by index.
	asked   []*item[K, V]
	names   []string
	tickets []ticket // nil without Local
	results []redisbatch.Result
}

// runRead returns a read whose items are final. The caller releases it.
func runRead[K comparable, V any](req request[K, V], keys []K) *read[K, V] {
	r, ok := req.reads.Get().(*read[K, V])
	if !ok {
		r = new(read[K, V])
	}
	r.request = req
	r.items = itemsOf(keys, r.cfg.Key, r.items)
	if r.local != nil && r.flat { // Copying a flat value costs less than handing it to another core.
		r.recall(0, len(r.items))
	} else if r.local != nil {
		inParallel(len(r.items), r.coresFor(len(r.items), 0), r, (*read[K, V]).recall)
	}
	began := r.table.clock.Load()
	misses := r.fetch()
	if r.loader.load != nil && r.refresher != nil {
		r.refresher.add(req, r.items)
	}
	if r.loader.load != nil && len(misses) > 0 {
		r.call = runCall(req, LoadMiss, began, misses)
	}
	return r
}

// release waits for the fills, which have gone on while the caller took its values.
func (r *read[K, V]) release() {
	if r.call != nil {
		defer r.call.awaitFills()
	}
	if pool := &r.reads; cap(r.items) <= maxPooled {
		clear(r.items)
		clear(r.names)
		*r = read[K, V]{items: r.items[:0], asked: r.asked[:0], names: r.names[:0]}
		pool.Put(r)
	}
}

// recall takes the answers that are in memory, for a range of the items.
func (r *read[K, V]) recall(from, to int) {
	now := time.Now()
	nowMilli := milli(now)
	var copies slab
	var hits uint64
	for i := from; i < to; i++ {
		it := &r.items[i]
		if it.done || r.backlog.has(it.name) {
			continue
		}
		if kept := r.local.get(it.name, now); kept != nil && r.takeLocal(it, kept, nowMilli, &copies, to-i) {
			hits += it.times
		}
	}
	r.counters.localHits.Add(hits)
}

// fetch takes the answers that are in Redis, and returns the items that are still not done.
func (r *read[K, V]) fetch() (misses []miss[K, V]) {
	for i := range r.items {
		switch it := &r.items[i]; {
		case it.done:
		case r.backlog.has(it.name): // Redis may hold what was invalidated.
			misses = append(misses, miss[K, V]{item: it, state: stateBypass})
			r.counters.misses.Add(it.times)
		default:
			r.asked = append(r.asked, it)
			r.names = append(r.names, it.name)
		}
	}
	if len(r.asked) == 0 {
		return misses
	}
	gets := step{names: r.names, replicas: r.cfg.NoLeases && r.local == nil}
	if r.local != nil {
		r.tickets = r.local.begin(r.ctx, &gets)
		defer r.local.end(r.tickets) // A hook or the codec may panic.
	}
	var err error
	r.results, err = r.store.run(r.ctx, &gets, budgetUntil(deadlineOf(r.ctx)))
	if err != nil && r.loader.load != nil && r.ctx.Err() == nil {
		r.report(r.ctx, err)
	}
	size := 0
	for i := range r.results {
		size += len(r.results[i].Value)
	}
	inParallel(len(r.asked), r.coresFor(len(r.asked), size), r, (*read[K, V]).decode)

	var hits uint64
	var now unixMilli
	for i, it := range r.asked {
		if it.done {
			hits += it.times
			continue
		}
		if r.loader.load == nil {
			it.err = r.results[i].Err
		}
		if now == 0 { // This is the first miss.
			now = milli(time.Now())
			misses = slices.Grow(misses, len(r.asked)-i)
		}
		misses = append(misses, miss[K, V]{item: it})
		misses[len(misses)-1].observe(&r.results[i], r.cfg.NoLeases, now)
		r.counters.misses.Add(it.times)
	}
	r.counters.redisHits.Add(hits)
	return misses
}

// coresFor returns how many cores it pays to use for so many values, of size bytes in all.
func (r *read[K, V]) coresFor(values, size int) int {
	switch any(r.cfg.Codec).(type) {
	case Bytes, String:
		return 1
	}
	return values/keysPerCore + size/bytesPerCore
}

// decode takes the answers in a range of the results.
func (r *read[K, V]) decode(from, to int) {
	now := milli(time.Now())
	for i := from; i < to; i++ {
		if r.results[i].Status != redisbatch.OK {
			continue
		}
		var kept *localEntry[V]
		if r.local != nil {
			kept = r.local.keep(&r.tickets[i], r.results[i].Value, r.results)
		}
		if kept != nil && kept.decoded {
			r.takeLocal(r.asked[i], kept, now, nil, 0)
		} else {
			r.take(r.asked[i], r.results[i].Value, now)
		}
	}
}
