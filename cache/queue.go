package cache

import (
	"container/list"
	"time"
)

// maxReloads is how many reloads of RefreshAfter have a turn, or wait for one, at once.
const maxReloads = 8

// A queue gives flights their turns under MaxConcurrentLoads. The table's lock guards it.
//
// It is first come, first served while the first can finish in time. Otherwise it is
// too long, and each flight would reach its head only as its callers gave up. Then the
// last goes first.
type queue[K comparable, V any] struct {
	limit   int
	waiting list.List       // of *flight[K, V]
	reloads []*flight[K, V] // of RefreshAfter, which join waiting a few at a time

	running   int
	reloading int           // those running or waiting that came from reloads
	keys      int           // of those running
	turn      time.Duration // about the longest that recent turns have taken
}

// push adds f. A nested Load runs in its parent's turn, so it goes to the front.
func (q *queue[K, V]) push(f *flight[K, V]) {
	f.place = q.waiting.PushBack(f)
	if f.depth > 0 {
		q.waiting.MoveToFront(f.place)
	}
}

// pop gives a flight its turn, or returns nil if none can have one.
func (q *queue[K, V]) pop() *flight[K, V] {
	if len(q.reloads) > 0 && q.reloading < min(max(q.limit/2, 1), maxReloads) { // The other turns are for callers.
		q.push(q.reloads[0])
		q.reloads[0] = nil
		q.reloads = q.reloads[1:]
		q.reloading++
	}
	if q.waiting.Len() == 0 {
		return nil
	}
	f, _ := q.waiting.Front().Value.(*flight[K, V])
	if f.depth == 0 {
		if q.running == q.limit {
			return nil
		}
		if time.Until(f.latest) < 2*q.turn {
			f, _ = q.waiting.Back().Value.(*flight[K, V])
		}
		q.running++
	}
	q.waiting.Remove(f.place)
	q.keys += len(f.loads)
	f.started = time.Now()
	return f
}

func (q *queue[K, V]) endTurn(f *flight[K, V]) {
	q.keys -= len(f.loads)
	if f.reason == LoadRefreshAfter {
		q.reloading--
	}
	if f.depth == 0 {
		q.running--
		q.turn = max(time.Since(f.started), q.turn/8*7)
	}
}
