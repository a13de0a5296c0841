package cache

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/redisbatch/redisbatch"
)

const (
	// maxBacklog bounds a backlog, of which leases can take half.
	maxBacklog = 100_000

	// The pause before a retry doubles from firstRetry to lastRetry.
	firstRetry = 10 * time.Millisecond
	lastRetry  = 250 * time.Millisecond

	// lateTries is how often to look for a lease that is not there. One that was sent
	// with no reply may yet land.
	lateTries = 3
)

// A backlog retries the removals that Redis did not take: of keys that were
// invalidated, and of leases that no value will replace. It runs one goroutine while
// it has any.
type backlog struct {
	store *store
	life  *lifetime

	// clock advances with each removal that is added. A write makes up for only those
	// that were added before it began.
	clock atomic.Uint64

	mu       sync.RWMutex
	removals map[string]*removal // by name
	retrying atomic.Bool         // written with mu held
}

type removal struct {
	name  string
	lease *lease // nil to delete whatever the key holds
	added uint64
	tries int // that found no such lease
}

// has reports whether name is yet to be invalidated.
func (b *backlog) has(name string) bool {
	if !b.retrying.Load() {
		return false
	}
	b.mu.RLock()
	defer b.mu.RUnlock()
	r := b.removals[name]
	return r != nil && r.lease == nil
}

// add has the lease l given up, or with nil has name deleted. It reports false if there
// is no room. A lease then runs out by itself.
func (b *backlog) add(name string, l *lease) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	switch earlier := b.removals[name]; {
	case earlier != nil && earlier.lease == nil && l != nil: // The delete removes the lease too.
		return true
	case earlier == nil && (len(b.removals) >= maxBacklog || (l != nil && len(b.removals) >= maxBacklog/2)):
		return false
	}
	if !b.retrying.Swap(true) {
		b.removals = map[string]*removal{}
		b.life.spawn(b.run)
	}
	b.removals[name] = &removal{name: name, lease: l, added: b.clock.Add(1)}
	return true
}

// overwrite runs a step of puts or deletes. Each that succeeds makes up for a removal.
func (b *backlog) overwrite(ctx context.Context, s *step, budget time.Duration) []redisbatch.Result {
	began := b.clock.Load()
	results, _ := b.store.run(ctx, s, budget)
	for i := 0; i < len(results) && b.retrying.Load(); i++ {
		if results[i].Err == nil {
			b.forget(s.names[i], began)
		}
	}
	return results
}

// forget drops the removal of name, unless it was added after the time began.
func (b *backlog) forget(name string, began uint64) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if r := b.removals[name]; r != nil && r.added <= began {
		delete(b.removals, name)
	}
}

func (b *backlog) run() {
	for pause := firstRetry; await(b.life.cleaning, time.After(pause)); pause = min(2*pause, lastRetry) {
		b.retry()
		b.mu.Lock()
		more := len(b.removals) > 0
		b.retrying.Store(more)
		b.mu.Unlock()
		if !more {
			return
		}
	}
}

// retry sends every removal once.
func (b *backlog) retry() {
	b.mu.RLock()
	removals := slices.Collect(maps.Values(b.removals))
	b.mu.RUnlock()
	now := time.Now()
	s := newStep(len(removals), true)
	for _, r := range removals {
		op := redisbatch.Delete(r.name)
		if r.lease != nil {
			op = r.lease.releaseOp(now)
		}
		s.add(r.name, op, 0)
	}
	results, _ := b.store.runIsolated(b.life.cleaning, s, forever)
	for i, r := range removals {
		if r.isOver(&results[i], now) {
			b.forget(r.name, r.added)
		}
	}
}

// err says what is left at Close.
func (b *backlog) err() error {
	b.mu.RLock()
	defer b.mu.RUnlock()
	if len(b.removals) == 0 {
		return nil
	}
	return fmt.Errorf("cache: Close could not remove %d leases or invalidated keys", len(b.removals))
}

// isOver reports whether there is no point in trying again after result.
func (r *removal) isOver(result *redisbatch.Result, now time.Time) bool {
	switch err := result.Err; {
	case r.lease != nil && now.After(r.lease.until):
		return true
	case err != nil: // Only a key that Redis cannot hold and a closed Client are hopeless.
		return errors.Is(err, redisbatch.ErrInvalid) || (errors.Is(err, redis.ErrClosed) && !redisbatch.Retryable(err))
	}
	r.tries++
	return r.lease == nil || result.Status == redisbatch.OK || r.tries == lateTries
}
