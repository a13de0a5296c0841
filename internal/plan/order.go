package plan

import (
	"context"
	"hash/maphash"
	"math/bits"

	"github.com/redisbatch/redisbatch/internal/topology"
	"github.com/redisbatch/redisbatch/internal/wire"
)

// Interrupted reports whether ctx has ended. It looks only at every 4,096th item, so that
// a loop over a whole batch can afford it.
func Interrupted(ctx context.Context, i int) bool { return i%4096 == 4095 && ctx.Err() != nil }

// Link finds the ops that must take effect in order, and links them into sequences. key
// returns the only key of an item. It stops early if ctx ends.
//
// A sequence is all the ops on a key that the call writes, in the order of the input. The
// planner puts it in one chunk, which keeps its order. If it does not fit, the rest waits
// until that chunk is back. Its ops never share an MGET or MSET: that would move them, and a
// refusal that another key had caused would let their successors overtake them.
func Link(ctx context.Context, b *Batch, key func(i int) string) {
	// Ops on one key share a slot, and in most batches few ops do. Leaving the
	// others out of the table takes a twentieth off a put of 1,000 keys.
	var used, shared, written topology.SlotSet
	for i := range b.Items {
		slot := int(b.Items[i].Slot)
		if used.Has(slot) {
			shared.Add(slot)
		}
		used.Add(slot)
		if wire.Kinds[b.Items[i].Kind].Writes {
			written.Add(slot)
		}
	}
	candidate := func(item *Item) bool {
		return shared.Has(int(item.Slot)) && written.Has(int(item.Slot)) && !item.Finished
	}

	// The hash table has an item on each written key, plus 1. With a map in its place, a
	// put of a million keys takes a quarter more CPU and three times the memory.
	b.latest = zeroed(b.latest, 1<<bits.Len(uint(len(b.Items)*3/2)))
	latestOnKey := func(i int) *int {
		own := key(i)
		for h := maphash.String(keySeed, own); ; h++ {
			if entry := &b.latest[h&uint64(len(b.latest)-1)]; *entry == 0 || key(*entry-1) == own {
				return entry
			}
		}
	}

	// A read may come before the write that makes its key count, so writes go first.
	distinctWrites := true
	for i := 0; i < len(b.Items) && !Interrupted(ctx, i); i++ {
		switch item := &b.Items[i]; {
		case !candidate(item):
		case wire.Kinds[item.Kind].Writes:
			latest := latestOnKey(i)
			distinctWrites = distinctWrites && *latest == 0
			*latest = i + 1
		default:
			distinctWrites = false
		}
	}
	for i := 0; i < len(b.Items) && !distinctWrites && !Interrupted(ctx, i); i++ {
		if !candidate(&b.Items[i]) {
			continue
		}
		if latest := latestOnKey(i); *latest != 0 {
			if *latest <= i {
				putBehind(b, *latest-1, i)
			}
			*latest = i + 1
		}
	}
}

var keySeed = maphash.MakeSeed()

// LinkAcrossKeys is [Link] for a batch in which some op has several keys, and so joins their
// sequences into one. It finds them as the sets of a union-find, whose roots are their last ops.
//
// On a cluster, keys meet only within a slot. A Command with keys in several slots is left
// for the server to refuse, and must not tie their nodes together.
func LinkAcrossKeys(ctx context.Context, b *Batch, op func(i int) *wire.Op, cluster bool) {
	type slotKey struct {
		slot uint16
		key  string
	}
	keyOf := func(i int, key string) slotKey {
		if cluster {
			return slotKey{b.Items[i].Slot, key}
		}
		return slotKey{key: key}
	}
	latest := map[slotKey]int{} // by written key: the last item on it so far, plus 1
	for i := 0; i < len(b.Items) && !Interrupted(ctx, i); i++ {
		if wire.Kinds[b.Items[i].Kind].Writes {
			for key := range op(i).Keys {
				latest[keyOf(i, key)] = 0
			}
		}
	}
	parents := make([]int, len(b.Items))
	root := func(i int) int {
		for ; parents[i] != i; i = parents[i] {
			parents[i] = parents[parents[i]]
		}
		return i
	}
	for i := range b.Items {
		if Interrupted(ctx, i) {
			return
		}
		if parents[i] = i; b.Items[i].Finished {
			continue
		}
		for key := range op(i).Keys {
			if before, written := latest[keyOf(i, key)]; written {
				if latest[keyOf(i, key)] = i + 1; before != 0 {
					parents[root(before-1)] = i
				}
			}
		}
	}
	lastSeen := make([]int, len(b.Items)) // by root: an item of its set, plus 1
	for i := range b.Items {
		last := &lastSeen[root(i)]
		if *last != 0 {
			putBehind(b, *last-1, i)
		}
		*last = i + 1
	}
}

func putBehind(b *Batch, before, i int) {
	if b.Successors == nil {
		b.Successors = make([]int, len(b.Items))
	}
	b.Successors[before] = i
	b.Items[before].Alone = true
	b.Items[i].Alone = true
	b.Items[i].Follows = true
}
