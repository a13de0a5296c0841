package faultnet

import (
	"math"
	"sync"
	"time"
)

const (
	// turnLength is how long one connection uses a pacer while others wait.
	turnLength = 250 * time.Microsecond

	// packetSize is the fewest bytes that a turn is good for.
	packetSize = 1460

	// catchUp is how late a goroutine may come back for the rest of a transfer
	// without losing bandwidth.
	catchUp = 20 * time.Millisecond
)

// A pacer books the time of something that handles so many units a second. Each
// connection books one short turn at a time, so they share it evenly. Bookings
// are kept by the clock and not by sleeping, so a goroutine that wakes late
// catches up, and the rate holds on a busy machine.
type pacer struct {
	mu   sync.Mutex
	rate float64   // 0 for no limit
	free time.Time // when the last booking ends
}

func (p *pacer) setRate(rate float64) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.rate, p.free = max(rate, 0), latest(p.free, time.Now())
}

// idleUntil keeps bookings from catching up on the time before t.
func (p *pacer) idleUntil(t time.Time) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.free = latest(p.free, t)
}

// clear ends the limit and the bookings.
func (p *pacer) clear() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.rate, p.free = 0, time.Time{}
}

func (p *pacer) unlimited() bool { return p.within(time.Second) == math.MaxInt }

// within returns how many units pass in d.
func (p *pacer) within(d time.Duration) int {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.rate == 0 && d > 0 {
		return math.MaxInt
	}
	return int(p.rate * d.Seconds())
}

// turn returns how many units one booking may have, which is no less than least.
func (p *pacer) turn(least int) int { return max(least, p.within(turnLength)) }

// reserve books units that have been ready since the given time, and returns
// when they are through.
func (p *pacer) reserve(units int, since time.Time) time.Time {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.rate == 0 || units == 0 {
		return latest(p.free, since)
	}
	p.free = latest(p.free, since).Add(time.Duration(float64(units) / p.rate * float64(time.Second)))
	return p.free
}

// occupy is reserve for a length of time.
func (p *pacer) occupy(d time.Duration, since time.Time) time.Time {
	if d <= 0 {
		return since
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.free = latest(p.free, since).Add(d)
	return p.free
}
