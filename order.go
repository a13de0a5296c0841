package redisbatch

import (
	"hash/maphash"
	"math/bits"
)

// chainByKey puts each op on a written key behind the one before it. Their
// order in a pipeline would not do: a redirected op is overtaken by the next.
// It stops early if the context ends.
func (c *call) chainByKey(writes int) {
	latest := keyIndex{&c.in, c.emptyTable(writes), maphash.MakeSeed()}
	if writes < c.unfinished { // a read may come before the write that makes its key count
		for i := 0; i < len(c.items) && !c.interrupted(i); i++ {
			if c.items[i].kind.writes() {
				latest.swap(i, true)
			}
		}
	}
	for i := 0; i < len(c.items) && !c.interrupted(i); i++ {
		item := &c.items[i]
		if item.finished {
			continue
		}
		if before, ok := latest.swap(i, item.kind.writes()); ok && before < i {
			if c.successors == nil {
				c.successors = make([]int, len(c.items))
			}
			c.successors[before], item.blocked = i, true
		}
	}
}

// takeSuccessor unchains the next op on the key of item i. It returns 0 for none.
func (c *call) takeSuccessor(i int) (next int) {
	if c.successors != nil {
		next, c.successors[i] = c.successors[i], 0
	}
	return next
}

// A keyIndex maps keys to ops, in a fraction of the time and memory of a map.
type keyIndex struct {
	in *input
	// An entry is 0, or an op's index plus 1 above 16 bits of its key's hash. Those
	// bits spare a huge batch a cache miss for each collision.
	entries []uint64
	seed    maphash.Seed
}

// swap maps the key of op i to i, and returns the op that it was mapped to. A
// new key is mapped only if add is set.
func (x *keyIndex) swap(i int, add bool) (before int, ok bool) {
	key := x.in.key(i)
	hash := maphash.String(x.seed, key)
	for probe := hash >> 16; ; probe++ {
		entry := &x.entries[probe&uint64(len(x.entries)-1)]
		before = int(*entry>>16) - 1
		ok = *entry != 0 && uint16(*entry) == uint16(hash) && x.in.key(before) == key
		if ok || *entry == 0 {
			if ok || add {
				*entry = uint64(i+1)<<16 | uint64(uint16(hash))
			}
			return before, ok
		}
	}
}

// emptyTable returns a zeroed open-addressing table for n entries. Its length
// is a power of two.
func (c *call) emptyTable(n int) []uint64 {
	c.table = zeroed(c.table, 1<<bits.Len(uint(n+n/2)))
	return c.table
}
