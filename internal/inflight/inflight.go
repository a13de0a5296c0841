// Package inflight counts the calls that are under way, so that Close can wait for them.
package inflight

import (
	"context"
	"sync"
	"sync/atomic"
	"time"
)

// Calls counts the calls of one Client. The zero value is open, and has none.
type Calls struct {
	count   atomic.Int32
	once    sync.Once
	drained atomic.Pointer[context.CancelFunc] // nil until Close
}

// Enter counts a call. The call asks [Calls.Closed] afterwards, so none slips past Close.
func (c *Calls) Enter() { c.count.Add(1) }

// Leave ends what Enter began.
func (c *Calls) Leave() {
	if c.count.Add(-1) == 0 && c.Closed() {
		(*c.drained.Load())()
	}
}

// Count returns how many calls are under way.
func (c *Calls) Count() int { return int(c.count.Load()) }

// Closed reports whether Close has been called.
func (c *Calls) Closed() bool { return c.drained.Load() != nil }

// Close returns when no call is under way, or after grace.
func (c *Calls) Close(grace time.Duration) {
	c.once.Do(func() {
		ctx, drained := context.WithTimeout(context.Background(), grace)
		defer drained()
		c.drained.Store(&drained)
		if c.Count() > 0 {
			<-ctx.Done()
		}
	})
}
