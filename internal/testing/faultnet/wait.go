package faultnet

import (
	"sync"
	"time"
)

// A turn is a lock that can be held across a wait. Waiting for a sync.Mutex
// would stop the clock of a synctest bubble.
type turn chan struct{}

func (t turn) take() { t <- struct{}{} }
func (t turn) give() { <-t }

// An alarm is a condition variable with a time limit, for one waiter. Its
// methods need the lock that wait is given.
type alarm struct {
	rung    chan struct{}
	timer   *time.Timer
	waiting bool
}

func newAlarm() alarm { return alarm{rung: make(chan struct{}, 1)} }

func (a *alarm) ring() {
	if a.waiting {
		select {
		case a.rung <- struct{}{}:
		default:
		}
	}
}

// wait releases mu until a rings or the limit comes, unless that is zero. It may
// return early.
func (a *alarm) wait(mu *sync.Mutex, limit time.Time) {
	var timeout <-chan time.Time
	if !limit.IsZero() {
		if a.timer == nil {
			a.timer = time.NewTimer(time.Until(limit))
		} else {
			a.timer.Reset(time.Until(limit))
		}
		timeout = a.timer.C
	}
	a.waiting = true
	mu.Unlock()
	select {
	case <-a.rung:
	case <-timeout:
	}
	mu.Lock()
	a.waiting = false
}

// passed reports whether t is set and has come.
func passed(t time.Time) bool { return !t.IsZero() && !t.After(time.Now()) }

func latest(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}

// earliest takes a zero time for never.
func earliest(a, b time.Time) time.Time {
	if a.IsZero() || !b.IsZero() && b.Before(a) {
		return b
	}
	return a
}
