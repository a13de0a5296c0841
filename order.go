package redisbatch

import (
	"hash/maphash"
	"math/bits"

	"github.com/redisbatch/redisbatch/internal/topology"
)

// A sequencer finds the ops of a call that must take effect in order, and links them
// into sequences.
//
// A sequence is all the ops on a key that the call writes, in the order of the input.
// An op on several keys joins their sequences into one. The planner puts a sequence
// in one chunk, which keeps its order. If it does not fit, the rest waits until that
// chunk is back. Its ops never share an MGET or MSET: that would move them, and a
// refusal that another key had caused would let their successors overtake them.
type sequencer struct {
	latest []int // a hash table of written keys: an item on the key, plus 1
}

// link fills in l.successors. It stops early if the context ends.
func (s *sequencer) link(l *ledger) {
	if l.severalKeys {
		linkAcrossKeys(l)
		return
	}

	// Ops on one key share a slot, and in most batches few ops do. Leaving the
	// others out of the table takes a twentieth off a put of 1,000 keys.
	var used, shared, written topology.SlotSet
	for i := range l.items {
		slot := int(l.items[i].slot)
		if used.Has(slot) {
			shared.Add(slot)
		}
		used.Add(slot)
		if kinds[l.items[i].kind].writes {
			written.Add(slot)
		}
	}
	candidate := func(item *item) bool {
		return shared.Has(int(item.slot)) && written.Has(int(item.slot)) && !item.finished
	}

	// A read may come before the write that makes its key count, so writes go first.
	s.latest = zeroed(s.latest, 1<<bits.Len(uint(len(l.items)*3/2)))
	distinctWrites := true
	for i := 0; i < len(l.items) && !l.interrupted(i); i++ {
		switch item := &l.items[i]; {
		case !candidate(item):
		case kinds[item.kind].writes:
			latest := s.latestOnKey(&l.in, i)
			distinctWrites = distinctWrites && *latest == 0
			*latest = i + 1
		default:
			distinctWrites = false
		}
	}
	if distinctWrites {
		return
	}
	for i := 0; i < len(l.items) && !l.interrupted(i); i++ {
		if !candidate(&l.items[i]) {
			continue
		}
		latest := s.latestOnKey(&l.in, i)
		if *latest == 0 {
			continue
		}
		if before := *latest - 1; before < i {
			putBehind(l, before, i)
		}
		*latest = i + 1
	}
}

var keySeed = maphash.MakeSeed()

// latestOnKey returns the entry of s.latest for the key of item i. With a map in its
// place, a put of a million keys takes a quarter more CPU and three times the memory.
func (s *sequencer) latestOnKey(in *input, i int) *int {
	key := in.key(i)
	for h := maphash.String(keySeed, key); ; h++ {
		entry := &s.latest[h&uint64(len(s.latest)-1)]
		if *entry == 0 || in.key(*entry-1) == key {
			return entry
		}
	}
}

// linkAcrossKeys is link for a call in which some op has several keys. It finds the
// sequences as the sets of a union-find, whose roots are their last ops.
func linkAcrossKeys(l *ledger) {
	latest := map[string]int{} // by written key: the last item on it so far, plus 1
	for i := 0; i < len(l.items) && !l.interrupted(i); i++ {
		if item := &l.items[i]; kinds[item.kind].writes {
			for key := range l.in.at(i).keys {
				latest[key] = 0
			}
		}
	}
	parents := make([]int, len(l.items))
	root := func(i int) int {
		for ; parents[i] != i; i = parents[i] {
			parents[i] = parents[parents[i]]
		}
		return i
	}
	for i := range l.items {
		if l.interrupted(i) {
			return
		}
		if parents[i] = i; l.items[i].finished {
			continue
		}
		for key := range l.in.at(i).keys {
			if before, written := latest[key]; written {
				if latest[key] = i + 1; before != 0 {
					parents[root(before-1)] = i
				}
			}
		}
	}
	lastSeen := make([]int, len(l.items)) // by root: an item of its set, plus 1
	for i := range l.items {
		last := &lastSeen[root(i)]
		if *last != 0 {
			putBehind(l, *last-1, i)
		}
		*last = i + 1
	}
}

func putBehind(l *ledger, before, i int) {
	if l.successors == nil {
		l.successors = make([]int, len(l.items))
	}
	l.successors[before], l.items[i].follows = i, true
	l.items[before].alone, l.items[i].alone = true, true
}

// A keyOrder says which ops of a sequence can still take effect in order, after some
// of them had setbacks in one chunk.
type keyOrder struct {
	in   *input
	keys map[string]keyState
}

type keyState struct {
	lastWrite int   // the last item that has written to the key, or may have
	resent    bool  // an op on the key will be sent again
	stopped   error // why its ops that have not run must not
}

// of merges the states of the keys of item i.
func (o keyOrder) of(i int) (merged keyState) {
	for key := range o.in.at(i).keys {
		state := o.keys[key]
		merged.lastWrite, merged.resent = max(merged.lastWrite, state.lastWrite), merged.resent || state.resent
		if merged.stopped == nil {
			merged.stopped = state.stopped
		}
	}
	return merged
}

// note changes the state of each key of item i.
func (o keyOrder) note(i int, change func(keyState) keyState) {
	for key := range o.in.at(i).keys {
		o.keys[key] = change(o.keys[key])
	}
}

func (o keyOrder) wrote(i int) {
	o.note(i, func(s keyState) keyState { s.lastWrite = max(s.lastWrite, i); return s })
}

func (o keyOrder) resend(i int) {
	o.note(i, func(s keyState) keyState { s.resent = true; return s })
}

func (o keyOrder) stop(i int, err error) {
	o.note(i, func(s keyState) keyState { s.stopped = err; return s })
}
