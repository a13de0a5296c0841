package cache

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/redisbatch/redisbatch/internal/callback"
)

const (
	reloadBatch = 1000 // without MaxLoadBatch

	// maxRemembered bounds the keys that wait for a reload, and again those that are put off.
	maxRemembered = 100_000

	// redisBackoff puts off a key for which Redis would not give a lease.
	redisBackoff = time.Second
)

// A refresher reloads the hits that are older than RefreshAfter. Each key's lease
// picks one process of the fleet, and the stamp holds the back-off for all.
//
// Without MergeLoads the keys of different calls never share a reload, since Load may
// depend on the values of its context, such as a tenant.
type refresher[K comparable, V any] struct {
	*Cache[K, V]

	// The table's lock guards this.
	putOff map[string]unixMilli // names not to look at before then
}

// due reports whether the answer e should be reloaded. One with no stamp may be,
// and is left to stillDue.
func (r *refresher[K, V]) due(e *entry, now unixMilli) bool {
	return now >= e.until && now >= e.stamp.retry && now-e.stamp.stored >= unixMilli(r.cfg.RefreshAfter.Milliseconds()) &&
		(e.kind == entryValue || r.cfg.reloadsAbsences())
}

// stillDue is due for an answer that has just been read along with its ttl.
//
// An answer with no stamp is aged by how much of its TTL has gone. Reloading or
// stamping it at once would make it a miss for the processes that stored it,
// which would store it again, and so on for every read.
func (r *refresher[K, V]) stillDue(ctx context.Context, l *load[K, V], e *entry, ttl time.Duration) bool {
	if due := r.due(e, milli(time.Now())); !due || e.stamp.stored != 0 || e.stamp.failures > 0 || ttl == 0 {
		return due
	}
	var full time.Duration
	if err := callback.Isolate(func() (err error) {
		full, err = r.fullTTL(l.key, e)
		return err
	}); err != nil {
		r.report(ctx, fmt.Errorf("cache: finding a value's age: %w", err))
		return true
	}
	wait := r.cfg.RefreshAfter - max(full-ttl, 0)
	if wait > 0 {
		r.postpone(l.name, wait)
	}
	return wait <= 0
}

// fullTTL returns the TTL that e would have been stored with, before Jitter.
func (r *refresher[K, V]) fullTTL(key K, e *entry) (time.Duration, error) {
	switch {
	case e.kind == entryAbsence:
		return r.cfg.NotFoundTTL, nil
	case r.cfg.TTLOf == nil:
		return r.cfg.TTL, nil
	}
	value, err := r.cfg.Codec.Unmarshal(bytes.Clone(e.payload))
	if err != nil {
		return 0, err
	}
	return cmp.Or(r.cfg.TTLOf(key, value), r.cfg.TTL), nil
}

// backOff returns answer with one more failure in its stamp, and the time of the
// next try.
func (r *refresher[K, V]) backOff(answer []byte, now time.Time) []byte {
	period := r.cfg.RefreshAfter
	first := min(max(period, 100*time.Millisecond), time.Second)
	last := min(max(period, 5*time.Second), time.Minute)
	s := parse(answer, milli(now)).stamp
	s.failures = min(s.failures, 16) + 1
	s.retry = milli(now.Add(min(first<<(s.failures-1), last)))
	return withStamp(answer, s)
}

// add queues those of items that by has found due. One that finds no room is added
// again by its next hit.
func (r *refresher[K, V]) add(by request[K, V], items []item[K, V]) {
	if !slices.ContainsFunc(items, func(it item[K, V]) bool { return it.due }) {
		return
	}
	now := milli(time.Now())
	t := &r.table
	t.mu.Lock()
	defer t.mu.Unlock()
	var f *flight[K, V]
	if n := len(t.queue.reloads); n > 0 && by.loader.merges && t.queue.reloads[n-1].loader.merges {
		f = t.queue.reloads[n-1]
	}
	for i := range items {
		it := &items[i]
		if !it.due || t.records[it.name] != nil || now < r.putOff[it.name] || len(t.records) >= maxRemembered || r.life.closed() {
			continue
		}
		if !f.hasRoom(cmp.Or(r.cfg.MaxLoadBatch, reloadBatch)) {
			f = newFlight(by, r.life, LoadRefreshAfter)
			f.waiters = 1 // The refresher is a waiter that never leaves.
			f.latest = never
			t.queue.reloads = append(t.queue.reloads, f)
		}
		f.add(t.recordOf(it.key, it.name, 1, new([]record[K, V])), planLease, nil)
	}
	t.dispatch()
}

// postponeFailed puts off those of loads that could not be leased.
func (r *refresher[K, V]) postponeFailed(loads []*load[K, V]) {
	for _, l := range loads {
		if l.failure != nil {
			r.postpone(l.name, redisBackoff)
		}
	}
}

// postpone has name left alone for d. That only saves reads, so a full map is simply cleared.
func (r *refresher[K, V]) postpone(name string, d time.Duration) {
	r.table.mu.Lock()
	defer r.table.mu.Unlock()
	if len(r.putOff) >= maxRemembered {
		clear(r.putOff)
	}
	r.putOff[name] = milli(time.Now().Add(d))
}
