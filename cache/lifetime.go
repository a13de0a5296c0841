package cache

import (
	"cmp"
	"context"
	"time"

	"github.com/redisbatch/redisbatch/internal/inflight"
)

// closeTimeout is how long Close lets the Cache's goroutines take to clean up.
const closeTimeout = maxSilence

// A lifetime runs the goroutines of a Cache, and ends them in two stages.
type lifetime struct {
	working  context.Context // for loads and polls; it ends when Close begins
	cleaning context.Context // for giving up leases; it ends when Close stops waiting

	stopWorking, stopCleaning context.CancelFunc

	goroutines inflight.Calls
}

func newLifetime() *lifetime {
	l := new(lifetime)
	l.working, l.stopWorking = context.WithCancel(context.Background())
	l.cleaning, l.stopCleaning = context.WithCancel(context.Background())
	return l
}

func (l *lifetime) closed() bool { return l.working.Err() != nil }

// spawn runs f on a goroutine that close waits for.
func (l *lifetime) spawn(f func()) {
	l.goroutines.Enter()
	go func() {
		f()
		l.goroutines.Leave()
	}()
}

func (l *lifetime) close() {
	l.stopWorking()
	defer l.stopCleaning()
	defer time.AfterFunc(closeTimeout, l.stopCleaning).Stop()
	l.goroutines.Close(closeTimeout + loadGrace) // Only the user's code can outlast cleaning.
}

// A detached context has the values of a call's context, and outlives that call.
type detached struct {
	context.Context                 // a stage of a lifetime
	values          context.Context // the call's
}

// Value asks the stage first, which lets package context find what cancels d.
func (d detached) Value(key any) any { return cmp.Or(d.Context.Value(key), d.values.Value(key)) }

// await waits to receive from ch, and reports false if ctx ends first.
func await[T any](ctx context.Context, ch <-chan T) bool {
	select {
	case <-ch:
		return true
	case <-ctx.Done():
		return false
	}
}
