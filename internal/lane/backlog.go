package lane

import (
	"slices"
	"time"
)

// A backlog measures how fast a node gets through small chunks as it comes out of a
// stall. It has work waiting then, so the gaps between replies are the node's own pace.
type backlog struct {
	silentAt time.Time // when the node was last silent; zero once it has caught up

	answeredAt time.Time
	answers    int // how often replies have come since the stall

	// By small lane: the latest gaps, each divided by the cost that was answered after it.
	paces [2][]float64
}

// timed is how many answers give two gaps. One alone could be another stall.
const timed = 3

func (b *backlog) exists() bool { return !b.silentAt.IsZero() }

// observe notes that small chunks of the given kinds and cost have been answered together.
func (b *backlog) observe(kinds kind, cost int, now time.Time) {
	const kept = 4
	for i, paces := range b.paces {
		if kinds&(1<<i) != 0 && b.answers > 0 {
			b.paces[i] = append(paces[max(len(paces)+1-kept, 0):], float64(now.Sub(b.answeredAt))/float64(cost))
		}
	}
	b.answeredAt, b.answers = now, b.answers+1
}

// lasts returns how long the node needs for what the small lanes have sent and queued. It
// goes by the quickest of the latest paces, so it errs on the low side.
func (b *backlog) lasts(lanes *[4]lane) (total time.Duration) {
	for i, paces := range b.paces {
		if l := &lanes[i]; len(paces) > 0 {
			total += time.Duration(slices.Min(paces) * float64(l.window.load+l.queue.cost))
		}
	}
	return total
}
