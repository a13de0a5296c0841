package cache

import (
	"hash/maphash"
	"math/bits"
	"slices"
)

// An item is one distinct key of a call, and what the call has for it so far.
type item[K comparable, V any] struct {
	key   K
	name  string
	value V
	err   error

	times uint64 // how often the call names the key
	done  bool   // it has its value, its absence or its error
	found bool   // it has a value
	due   bool   // it is a hit that may need a reload
}

func (it *item[K, V]) finish(err error) {
	it.err = err
	it.done = true
}

var nameSeed = maphash.MakeSeed()

// itemsOf returns an item for each distinct key. Keys that differ and have one name
// are done, with an error. It reuses spare, which is empty and zeroed, and may be nil.
func itemsOf[K comparable, V any](keys []K, nameOf func(K) string, spare []item[K, V]) []item[K, V] {
	items := slices.Grow(spare, len(keys))
	// This is a hash set of items by name, with linear probing. It holds an index plus one.
	// A map would take as long as the rest of a hit in memory.
	slots := make([]uint32, 2<<bits.Len(uint(len(keys))))
	mask := uint64(len(slots) - 1)
nextKey:
	for _, key := range keys {
		name := nameOf(key)
		var clash *item[K, V]
		slot := maphash.String(nameSeed, name) & mask
		for ; slots[slot] != 0; slot = (slot + 1) & mask {
			if other := &items[slots[slot]-1]; other.name == name {
				if other.key == key {
					other.times++
					continue nextKey
				}
				clash = other
			}
		}
		items = items[:len(items)+1]
		slots[slot] = uint32(len(items))
		it := &items[len(items)-1]
		it.key = key
		it.name = name
		it.times = 1
		if clash != nil {
			clash.finish(errSameName)
			it.finish(errSameName)
		}
	}
	return items
}

// errorsOf returns a [KeyErrors] for the items that have failed, or nil.
func errorsOf[K comparable, V any](items []item[K, V]) error {
	var errs KeyErrors[K]
	for i := range items {
		if it := &items[i]; it.err != nil {
			if errs == nil {
				errs = KeyErrors[K]{}
			}
			errs[it.key] = it.err
		}
	}
	if errs == nil {
		return nil
	}
	return errs
}
