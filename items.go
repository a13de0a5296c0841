package redisbatch

import "context"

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

// at returns op i. The pointer is valid until at is called again.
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
	follows     bool // it starts out behind another op of its sequence
	alone       bool // it must not travel in a multi-key command
	asking      bool // it is following an ASK
	primaryOnly bool
	evalOnly    bool     // a node has refused a cheaper spelling of it
	spelling    spelling // in the chunk that is being encoded
}

// A queue is a list of items, linked through them, so that it never allocates.
type queue struct{ head, tail, len int }

// A ledger holds the items of one call and their results.
type ledger struct {
	ctx     context.Context
	in      input
	items   []item
	results []Result

	unfinished  int
	hashed      bool
	severalKeys bool  // some op has more than one
	scripts     bool  // some op has several spellings
	unplanned   queue // items that may be sent, and have no route yet

	// successors links the ops that must take effect in order into sequences. Only the
	// first unfinished op of a sequence is ever in a queue, and it stands for the rest.
	// It is nil if there is no sequence. See order.go.
	successors []int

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

// interrupted reports whether the context has ended. It looks only at every 4,096th
// item, so that a loop over a whole batch can afford it.
func (l *ledger) interrupted(i int) bool { return i%4096 == 0 && l.ctx.Err() != nil }

// check fails the invalid ops, notes what planning needs of the others, and returns
// how many write. It stops early if the context ends, as does hash.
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
		l.severalKeys = l.severalKeys || op.extra != nil && op.extra.moreKeys != nil
		l.scripts = l.scripts || row.cheaper != 0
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

// successor returns the next op in the sequence of item i, or 0 for none.
func (l *ledger) successor(i int) int {
	if l.successors == nil {
		return 0
	}
	return l.successors[i]
}

// needResults allocates the results. That is put off until the first chunks are
// under way, when it delays nobody.
func (l *ledger) needResults() {
	if l.results == nil {
		l.results = make([]Result, len(l.items))
	}
}

// finish records that item i has its result.
func (l *ledger) finish(i int) {
	l.items[i].finished = true
	l.tally[l.results[i].Status]++
	l.unfinished--
}

// reopen discards the answer to item i, a read that must be sent again.
func (l *ledger) reopen(i int) {
	l.items[i].finished = false
	l.tally[l.results[i].Status]--
	l.unfinished++
	l.results[i] = Result{}
}

// fail finishes item i as Failed or Unknown.
func (l *ledger) fail(i int, status Status, err error) {
	l.needResults()
	l.causes.add(err)
	l.results[i] = Result{Status: status, Err: err}
	l.finish(i)
}

// failFollowers fails the rest of the sequence of item i, none of which is under way.
func (l *ledger) failFollowers(i int, err error) {
	for i = l.successor(i); i != 0; i = l.successor(i) {
		l.fail(i, Failed, err)
	}
}

func (l *ledger) failAll(q *queue, err error) {
	for q.len > 0 {
		i := l.pop(q)
		l.fail(i, Failed, err)
		l.failFollowers(i, err)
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
