package faultnet

import (
	"bytes"
	"time"
)

// A queue holds the bytes that are under way in one direction.
type queue struct {
	segments []segment
	bytes    int
}

type segment struct {
	data    []byte
	arrival time.Time
}

// push adds a copy of p. As in TCP, it waits for the bytes before it if those
// arrive later.
func (q *queue) push(p []byte, arrival time.Time) {
	if n := len(q.segments); n > 0 {
		arrival = latest(arrival, q.segments[n-1].arrival)
	}
	q.segments = append(q.segments, segment{bytes.Clone(p), arrival})
	q.bytes += len(p)
}

// drop removes n bytes of the first segment.
func (q *queue) drop(n int) {
	q.bytes -= n
	first := &q.segments[0]
	if first.data = first.data[n:]; len(first.data) == 0 {
		*first = segment{}
		q.segments = q.segments[1:]
	}
}
