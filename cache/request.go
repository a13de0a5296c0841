package cache

import (
	"context"
	"fmt"
)

// A request is one call of a Cache's method that reads.
type request[K comparable, V any] struct {
	*Cache[K, V]
	ctx    context.Context
	loader loader[K, V]
}

// one is many for one key, without the maps.
func (r request[K, V]) one(key K) (v V, found bool, err error) {
	read := runRead(r, []K{key})
	defer read.release()
	return read.items[0].value, read.items[0].found, errorsOf(read.items)
}

func (r request[K, V]) many(keys []K) (map[K]V, error) {
	read := runRead(r, keys)
	defer read.release()
	values := make(map[K]V, len(read.items))
	for i := range read.items {
		if it := &read.items[i]; it.found {
			values[it.key] = it.value
		}
	}
	return values, errorsOf(read.items)
}

// take finishes an item if stored is an answer, and reports whether it is. The codec
// may keep stored.
func (r *request[K, V]) take(it *item[K, V], stored []byte, now unixMilli) bool {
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
	it.done = e.answers()
	it.found = e.kind == entryValue
	it.due = it.done && r.refresher != nil && r.refresher.due(&e, now)
	return it.done
}

// takeLocal is take for an entry in memory, the first of at most n.
func (r *request[K, V]) takeLocal(it *item[K, V], kept *localEntry[V], now unixMilli, copies *slab, n int) bool {
	if !kept.decoded {
		return r.take(it, copies.clone(kept.stored, n), now)
	}
	r.local.copier.Copy(&it.value, &kept.value)
	it.done = true
	it.found = true
	if r.refresher != nil {
		it.due = r.refresher.due(new(parse(kept.stored, now)), now)
	}
	return true
}
