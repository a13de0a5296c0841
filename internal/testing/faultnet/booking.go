package faultnet

import "time"

// A booking is the turn that the front of a queue has on a pacer, and the timer that waits
// for it. Its methods need the conn's mu.
type booking struct {
	bytes int       // 0 for no turn
	due   time.Time // when the turn ends

	wake  func()
	timer *time.Timer
}

func (b *booking) wakeAt(t time.Time) {
	if b.timer == nil {
		b.timer = time.AfterFunc(time.Until(t), b.wake)
	} else {
		b.timer.Reset(time.Until(t))
	}
}

// hurry ends the wait for a turn that was booked under faults that are gone.
func (b *booking) hurry() {
	b.due = time.Now()
	if b.timer != nil && b.timer.Stop() {
		b.timer.Reset(0)
	}
}
