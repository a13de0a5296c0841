package redisbatch

import (
	"context"

	"github.com/redisbatch/redisbatch/internal/plan"
	"github.com/redisbatch/redisbatch/internal/wire"
)

// input presents any method's argument as ops, without copying it. Only the
// caller's goroutine reads it, so the caller has it back at the return.
type input struct {
	keys  []string
	items []Item
	ops   []Op

	// op has the kind of the keys or items, and stands for each in turn. It is DoOne's only op.
	op wire.Op
}

// at returns op i. For keys and items, the pointer is valid until at is called again.
func (in *input) at(i int) *wire.Op {
	switch {
	case in.keys != nil:
		in.op.Key = in.keys[i]
	case in.items != nil:
		in.op.Key = in.items[i].Key
		in.op.Payload = in.items[i].Value
		in.op.TTL = in.items[i].TTL
	case in.ops != nil:
		return &in.ops[i].op
	}
	return &in.op
}

// key returns the key of op i. It does without at, so that it is inlined.
func (in *input) key(i int) string {
	switch {
	case in.keys != nil:
		return in.keys[i]
	case in.items != nil:
		return in.items[i].Key
	case in.ops != nil:
		return in.ops[i].op.Key
	}
	return in.op.Key
}

// A ledger holds the items of one call and their results.
type ledger struct {
	plan.Batch
	progress
}

// progress is the part of a ledger that does not outlive its call.
type progress struct {
	ctx     context.Context
	in      input
	results []Result

	unfinished  int
	hashed      bool
	severalKeys bool // some op has more than one
	variants    bool // some op can be sent in several ways
	atomics     bool // some op is an Atomic

	tally  statusTally
	causes causeSet
}

// traits returns those of item i.
func (l *ledger) traits(i int) *wire.Traits { return &wire.Kinds[l.Items[i].Kind] }

// check fails the invalid ops, notes what planning needs of the others, and returns
// how many write. It stops early if the context ends, as does hash.
func (l *ledger) check() (writes int) {
	for i := 0; i < len(l.Items) && !plan.Interrupted(l.ctx, i); i++ {
		op := l.in.at(i)
		size, err := op.Check()
		if err != nil {
			l.fail(i, Failed, err)
			continue
		}
		traits := &wire.Kinds[op.Kind]
		item := &l.Items[i]
		item.Kind = op.Kind
		item.Size = int32(size)
		item.Alone = traits.Merged == "" || op.TTL != 0
		item.PrimaryOnly = traits.PrimaryOnly
		l.severalKeys = l.severalKeys || op.HasMoreKeys()
		l.variants = l.variants || traits.Variants != 0
		l.atomics = l.atomics || traits.Atomic
		if traits.Writes {
			writes++
		}
	}
	return writes
}

// checkSlots fails the ops that only a single server could run.
func (l *ledger) checkSlots() {
	for i := range l.Items {
		if err := l.in.at(i).CheckSlots(); err != nil && !l.Items[i].Finished {
			l.fail(i, Failed, err)
		}
	}
}

// hash gives each item its slot, unless that has been done.
func (l *ledger) hash() {
	for i := 0; !l.hashed && i < len(l.Items) && !plan.Interrupted(l.ctx, i); i++ {
		l.Items[i].Slot = uint16(wire.Slot(l.in.key(i)))
	}
	l.hashed = true
}

// needResults allocates the results. That is put off until the first chunks are
// under way, when it delays nobody.
func (l *ledger) needResults() {
	if l.results == nil {
		l.results = make([]Result, len(l.Items))
	}
}

// finish records that item i has its result.
func (l *ledger) finish(i int) {
	l.Items[i].Finished = true
	l.tally[l.results[i].Status]++
	l.unfinished--
}

// reopen discards the answer to item i, a read that must be sent again.
func (l *ledger) reopen(i int) {
	l.Items[i].Finished = false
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

// failSequence fails item i and the rest of its sequence, none of which is under way.
func (l *ledger) failSequence(i int, err error) {
	for more := true; more; more = i != 0 {
		l.fail(i, Failed, err)
		i = l.Successor(i)
	}
}

func (l *ledger) failAll(q *plan.Queue, err error) {
	for q.Len > 0 {
		l.failSequence(l.Pop(q), err)
	}
}

// failRemaining fails every unfinished item, none of which may be under way.
func (l *ledger) failRemaining(err error) {
	for i := 0; l.unfinished > 0; i++ {
		if !l.Items[i].Finished {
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
