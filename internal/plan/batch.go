// Package plan decides which items of one call travel together, to which node and when. It
// knows an item's slot, kind and size, and nothing of its reply. One goroutine uses a call's
// [Batch], [Planner] and [Pauses].
package plan

import "github.com/redisbatch/redisbatch/internal/wire"

// An Item is the progress of the op at the same index.
type Item struct {
	next int   // in the queue that holds it
	Size int32 // of its key and values
	Slot uint16
	Kind wire.Kind

	Attempts  uint8 // that have failed
	Hops      uint8 // redirects
	Fallbacks uint8 // times that another node has taken over a replica read
	Resends   uint8 // after it was taken back from a dead or blocked connection

	Finished    bool
	Follows     bool // it starts out behind another op of its sequence
	Alone       bool // it must not be merged into a multi-key command
	Asking      bool // it is following an ASK
	PrimaryOnly bool
	EvalOnly    bool // a node has refused a variant of it
}

// A Queue is a list of items, linked through them, so that it never allocates.
type Queue struct{ Head, tail, Len int }

// A Batch is the items of one call.
type Batch struct {
	Items     []Item
	Unplanned Queue // the items that may be sent, and have no route yet

	// Successors links the ops that must take effect in order into sequences. Only the
	// first unfinished op of a sequence is ever in a queue, and it stands for the rest.
	// It is nil if there is no sequence.
	Successors []int

	latest []int // scratch space for Link
}

// Reset makes b a batch of n new items. It keeps its memory.
func (b *Batch) Reset(n int) { *b = Batch{Items: zeroed(b.Items, n), latest: b.latest} }

// Push adds item i at the end of q.
func (b *Batch) Push(q *Queue, i int) {
	if q.Len == 0 {
		q.Head = i
	} else {
		b.Items[q.tail].next = i
	}
	q.tail = i
	q.Len++
}

// Pop removes the first item of q.
func (b *Batch) Pop(q *Queue) int {
	i := q.Head
	q.Head = b.Items[i].next
	q.Len--
	return i
}

// Unplan moves the items of q to Unplanned.
func (b *Batch) Unplan(q *Queue) {
	for q.Len > 0 {
		b.Push(&b.Unplanned, b.Pop(q))
	}
}

// Successor returns the next op in the sequence of item i, or 0 for none.
func (b *Batch) Successor(i int) int {
	if b.Successors == nil {
		return 0
	}
	return b.Successors[i]
}

// zeroed returns n zero elements, in the array of s if that is large enough.
func zeroed[T int | int32 | Item](s []T, n int) []T {
	if n > cap(s) {
		return make([]T, n)
	}
	s = s[:n]
	clear(s)
	return s
}
