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

	last       time.Duration
	rise       time.Duration // the largest among the last few samples
	lastSentAt time.Time
	jumpedAt   time.Time
}

// observe takes a sample. It returns by how much the latency has jumped, or 0.
func (l *latency) observe(sentAt, now time.Time) (jump time.Duration) {
	took := max(now.Sub(sentAt), 1)
	if l.usual == 0 {
		l.usual, l.least, l.last = took, took, took
	}
	l.least = min(took, max(l.least+l.least/64, took/64))
	if sentAt.Before(l.lastSentAt) { // It has been overtaken on another connection, so there is nothing to compare it with.
		return 0
	}
	rise := took - l.last
	if rise > max(2*l.rise, 2*l.jitter, l.last/8) && !sentAt.Before(l.jumpedAt) {
		jump, l.jumpedAt = rise, now
	} else {
		l.jitter = max(rise, l.jitter-l.jitter/64)
	}
	l.last, l.lastSentAt, l.rise = took, sentAt, max(rise, l.rise/2)
	if !sentAt.Before(l.jumpedAt) {
		l.usual += (took - l.usual) / 4
	}
	return jump
}
