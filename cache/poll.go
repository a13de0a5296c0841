package cache

import (
	"context"
	"time"
)

const (
	firstPause = 2 * time.Millisecond
	lastPause  = 50 * time.Millisecond
)

// pauseAfter returns the pause before the next poll of a wait that began at start. It
// makes the wait at most a quarter longer.
func pauseAfter(start time.Time) time.Duration {
	return min(max(time.Since(start)/4, firstPause), lastPause)
}

// runPoll reads the keys of records again after a pause, for their pollers. A miss joins
// a poll only before it is sent, so what it reads is never older than the call.
func runPoll[K comparable, V any](ctx context.Context, c *Cache[K, V], records []*record[K, V], pause time.Duration) {
	await(ctx, time.After(pause))
	t := &c.table
	var gets step
	var pollers [][]*miss[K, V]
	t.mu.Lock()
	for _, r := range records {
		if len(r.waiters) > 0 {
			gets.names = append(gets.names, r.name)
			pollers = append(pollers, r.pollers)
		}
		r.pollers = nil
	}
	t.mu.Unlock()

	results, err := c.store.runIsolated(ctx, &gets, forever)
	if ctx.Err() == nil {
		c.report(ctx, err)
	}

	now := milli(time.Now())
	t.mu.Lock()
	defer t.mu.Unlock()
	for i, misses := range pollers {
		for _, m := range misses {
			m.polling = false
			outcome := news[K, V]{miss: m}
			if m.observe(&results[i], c.cfg.NoLeases, now) {
				outcome.load = &load[K, V]{answer: results[i].Value}
			}
			m.call.post(outcome)
		}
	}
}
