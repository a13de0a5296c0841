package redisbatch

import (
	"context"
	"errors"
	"fmt"
	"hash/maphash"
	"math/bits"
)

// input presents any method's argument as ops, without copying it. Only the
// caller's goroutine reads it, so the caller has it back at the return.
type input struct {
	len   int
	kind  opKind // of keys or items
	keys  []string
	items []Item
	ops   []Op

	scratch Op
}

// at returns op i, which is good until the next call.
func (in *input) at(i int) *Op {
	op := &in.scratch
	switch {
	case in.keys != nil:
		op.kind, op.key = in.kind, in.keys[i]
	case in.items != nil:
		item := &in.items[i]
		op.kind, op.key, op.value, op.ttl = in.kind, item.Key, item.Value, item.TTL
	default:
		return &in.ops[i]
	}
	return op
}

func (in *input) key(i int) string {
	switch {
	case in.keys != nil:
		return in.keys[i]
	case in.items != nil:
		return in.items[i].Key
	}
	return in.ops[i].key
}

// item is the progress of the op at the same index.
type item struct {
	next     int   // in the queue that holds it
	size     int32 // of its key and values
	slot     uint16
	kind     opKind
	attempts uint8 // that have failed
	hops     uint8 // redirects
	standIns uint8 // times that another node has taken over a replica read
	resends  uint8 // for a reason that cost no attempt

	finished    bool
	blocked     bool // it starts out behind an earlier op on its key
	alone       bool // it must not travel in a multi-key command
	asking      bool // it is following an ASK
	primaryOnly bool
}

// A queue is a list of items, linked through them, so that it never allocates.
type queue struct{ head, tail, len int }

type slotSet [NumSlots / 64]uint64

func (s *slotSet) add(slot uint16)      { s[slot/64] |= 1 << (slot % 64) }
func (s *slotSet) has(slot uint16) bool { return s[slot/64]&(1<<(slot%64)) != 0 }

// A ledger holds the items of one call and their results.
type ledger struct {
	ctx     context.Context
	in      input
	items   []item
	results []Result

	unfinished int
	hashed     bool
	unplanned  queue // items that may be sent, and have no route yet
	successors []int // by item: the next op on its key, or 0; nil if no op waits behind another
	latest     []int // chainByKey's hash table of written keys: an item on the key, plus 1

	tally  statusTally
	causes causeSet
}

func (l *ledger) push(q *queue, i int) {
	if q.len == 0 {
		q.head = i
	} else {
		l.items[q.tail].next = i
	}
	q.tail = i
	q.len++
}

func (l *ledger) pop(q *queue) int {
	i := q.head
	q.head = l.items[i].next
	q.len--
	return i
}

// interrupted looks at the context now and then in a loop over a whole batch.
func (l *ledger) interrupted(i int) bool { return i%4096 == 0 && l.ctx.Err() != nil }

// check fails the invalid ops, notes what planning needs of the others, and returns
// how many write. It stops early if the context ends, as do hash and chainByKey.
func (l *ledger) check() (writes int) {
	for i := 0; i < len(l.items) && !l.interrupted(i); i++ {
		op, item := l.in.at(i), &l.items[i]
		size, err := op.check()
		if err != nil {
			l.fail(i, Failed, err)
			continue
		}
		row := &kinds[op.kind]
		item.kind, item.size = op.kind, int32(size)
		item.alone, item.primaryOnly = row.group == "" || op.ttl != 0, row.primaryOnly
		if row.writes {
			writes++
		}
	}
	return writes
}

// hash gives each item its slot, unless that has been done.
func (l *ledger) hash() {
	if l.hashed {
		return
	}
	l.hashed = true
	for i := 0; i < len(l.items) && !l.interrupted(i); i++ {
		l.items[i].slot = uint16(Slot(l.in.key(i)))
	}
}

// chainByKey puts each op on a written key behind the one before it. Their
// order in a pipeline would not do: a redirected op is overtaken by the next.
func (l *ledger) chainByKey() {
	// Ops on one key share a slot, and in most batches few ops do. Leaving the
	// others out of the table takes a twentieth off a put of 1,000 keys.
	var used, shared, written slotSet
	for i := range l.items {
		item := &l.items[i]
		if used.has(item.slot) {
			shared.add(item.slot)
		}
		used.add(item.slot)
		if kinds[item.kind].writes {
			written.add(item.slot)
		}
	}
	candidate := func(item *item) bool { return shared.has(item.slot) && written.has(item.slot) && !item.finished }

	// A read may come before the write that makes its key count, so writes go first.
	l.latest = zeroed(l.latest, 1<<bits.Len(uint(len(l.items)*3/2)))
	distinctWrites := true
	for i := 0; i < len(l.items) && !l.interrupted(i); i++ {
		switch item := &l.items[i]; {
		case !candidate(item):
		case kinds[item.kind].writes:
			latest := l.latestOnKey(i)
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
		latest := l.latestOnKey(i)
		if *latest == 0 {
			continue
		}
		if before := *latest - 1; before < i {
			if l.successors == nil {
				l.successors = make([]int, len(l.items))
			}
			l.successors[before], l.items[i].blocked = i, true
		}
		*latest = i + 1
	}
}

var keySeed = maphash.MakeSeed()

// latestOnKey returns the entry of l.latest for the key of item i. With a map in its
// place, a put of a million keys takes a quarter more CPU and three times the memory.
func (l *ledger) latestOnKey(i int) *int {
	key := l.in.key(i)
	for h := maphash.String(keySeed, key); ; h++ {
		entry := &l.latest[h&uint64(len(l.latest)-1)]
		if *entry == 0 || l.in.key(*entry-1) == key {
			return entry
		}
	}
}

// takeSuccessor unchains the next op on the key of item i. It returns 0 for none.
func (l *ledger) takeSuccessor(i int) (next int) {
	if l.successors != nil {
		next, l.successors[i] = l.successors[i], 0
	}
	return next
}

// needResults allocates the results. That is put off until the first chunks are
// under way, when it delays nobody.
func (l *ledger) needResults() {
	if l.results == nil {
		l.results = make([]Result, len(l.items))
	}
}

// finish records that item i has its result, and lets the next op on its key go.
func (l *ledger) finish(i int) {
	l.items[i].finished = true
	l.tally[l.results[i].Status]++
	l.unfinished--
	if next := l.takeSuccessor(i); next != 0 {
		l.push(&l.unplanned, next)
	}
}

// fail finishes item i as Failed or Unknown. An Unknown write may yet land, on
// top of whatever followed it, so the later ops on its key fail unsent.
func (l *ledger) fail(i int, status Status, err error) {
	l.needResults()
	l.causes.add(err)
	later := 0
	if status == Unknown {
		later = l.takeSuccessor(i)
	}
	l.results[i] = Result{Status: status, Err: err}
	l.finish(i)
	if later == 0 {
		return
	}
	if nodeErr, ok := errors.AsType[*NodeError](err); ok {
		err = &NodeError{nodeErr.Addr, fmt.Errorf("%w: %w", errAfterUnknown, nodeErr.Err)}
	}
	for later != 0 {
		i, later = later, l.takeSuccessor(later)
		l.results[i] = Result{Status: Failed, Err: err}
		l.finish(i)
	}
}

func (l *ledger) failAll(q *queue, err error) {
	for q.len > 0 {
		l.fail(l.pop(q), Failed, err)
	}
}

// failRemaining fails every unfinished item, none of which may be under way.
func (l *ledger) failRemaining(err error) {
	for i := 0; l.unfinished > 0; i++ {
		if !l.items[i].finished {
			l.fail(i, Failed, err)
		}
	}
}

func (l *ledger) batchError() error {
	if l.tally[Failed]+l.tally[Unknown] == 0 {
		return nil
	}
	return &BatchError{Total: len(l.results), Failed: l.tally[Failed], Unknown: l.tally[Unknown], causes: l.causes.causes}
}
