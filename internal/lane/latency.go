package lane

import "time"

// A latency follows how long a lane's chunks take from being sent to being answered.
//
// It tells a jump from a climb. A queue makes each chunk a little slower than the one
// before. A stall or a longer route makes one chunk much slower than the one before.
type latency struct {
	usual  time.Duration // a moving average that leaves out stalls; 0 before the first sample
	least  time.Duration // about the fastest of late; it falls at once, and rises slowly unless it is far off
	jitter time.Duration // the largest rise from one sample to the next of late, jumps apart
	rise   time.Duration // the largest among the last few samples, jumps included

	last       time.Duration
	lastSentAt time.Time

	// half is the last jump, until it has been repeated. A longer route shows in two: first
	// for the replies that were on their way, and then for whole round trips.
	half     time.Duration
	halfway  time.Duration // the latency after it
	jumpedAt time.Time
}

// A change compares a chunk's latency with that of the chunk before it.
type change struct {
	rise    time.Duration // negative for a fall
	jump    bool
	stalled bool          // there was a jump while it was on the wire
	jitter  time.Duration // as the lane's latency has it
}

// observe takes a chunk that was sent at sentAt and has taken so long. alone says that the
// lane had nothing else on the wire then.
func (l *latency) observe(sentAt time.Time, took time.Duration, alone bool) (c change) {
	if l.usual == 0 {
		*l = latency{usual: took, least: took, last: took, lastSentAt: sentAt}
	}
	switch { // The least must follow a longer route, but not a growing queue.
	case alone && took <= l.last:
		l.least = max(l.least, took/4)
	case took <= l.last && sentAt.After(l.lastSentAt):
		l.least = max(l.least+l.least/64, took/64)
	}
	l.least = min(l.least, took)
	if !sentAt.Before(l.lastSentAt) { // One that was overtaken on another connection has nothing to be compared with.
		c.rise = took - l.last
		switch first := !sentAt.Before(l.jumpedAt); {
		case first && c.rise > max(l.rise*5/2, 2*l.jitter, l.last/16):
			c.jump = true
			l.half = c.rise
			l.halfway = took
		case !first && l.half > 5*l.jitter && c.rise > max(l.half/2, sentAt.Sub(l.lastSentAt)) && max(c.rise, took-l.halfway) > l.half*3/4:
			c.jump = true
			l.half = 0
		default:
			l.jitter = max(c.rise, l.jitter-l.jitter/32)
		}
		if c.jump {
			l.jumpedAt = sentAt.Add(took)
		}
		l.last = took
		l.lastSentAt = sentAt
		l.rise = max(c.rise, l.rise/2)
	}
	c.jitter = l.jitter
	c.stalled = sentAt.Before(l.jumpedAt)
	if !c.stalled {
		l.usual += (took - l.usual) / 4
	}
	return c
}
