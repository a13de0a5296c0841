package cache

import (
	"context"
	"fmt"
	"slices"
	"time"
)

// LoadInfo describes a call of Load that has ended.
type LoadInfo struct {
	Keys     int // how many it was given
	Duration time.Duration
	Err      error // also set if it failed only some rows, panicked or timed out
	Reason   LoadReason
}

// LoadReason says why Load was called. It is fit to be a metric's label.
type LoadReason string

const (
	// LoadMiss is a load of keys that were not cached.
	LoadMiss LoadReason = "miss"
	// LoadUnleased is a load whose rows are not stored: Redis was down, full or
	// slow, another's load took too long, the keys hold another type, or the Cache
	// is closed.
	LoadUnleased LoadReason = "unleased"
	// LoadRefresh is a load for [Cache.Refresh].
	LoadRefresh LoadReason = "refresh"
	// LoadRefreshAfter is a reload in the background, for [Config.RefreshAfter].
	LoadRefreshAfter LoadReason = "refresh_after"
)

// A loadResult is what one call of Load gave.
type loadResult[K comparable, V any] struct {
	rows    map[K]V
	rowErrs RowErrors[K] // if not nil, err is for these keys alone
	err     error
}

func (r *loadResult[K, V]) row(key K) (row V, exists bool, err error) {
	if err := r.rowErrs[key]; err != nil {
		return row, false, fmt.Errorf("cache: Load: %w", err)
	}
	if row, exists = r.rows[key]; exists || r.rowErrs != nil {
		return row, exists, nil
	}
	return row, false, r.err
}

const (
	// loadGrace lets a Load that has timed out still hand over the rows it has.
	loadGrace = 100 * time.Millisecond

	// closeGrace is how long Close waits for a Load that it has cancelled.
	closeGrace = 300 * time.Millisecond
)

// callLoad calls Load and then OnLoad. It returns soon after LoadTimeout, or after
// closing is closed, even if Load panics, exits or ignores its context. It calls
// returned when Load really has ended.
func callLoad[K comparable, V any](ctx context.Context, c *Cache[K, V], keys []K, reason LoadReason, closing <-chan struct{}, returned func()) loadResult[K, V] {
	info, start := LoadInfo{Keys: len(keys), Reason: reason}, time.Now()
	c.counters.loads.Add(1)
	c.counters.loadedKeys.Add(uint64(len(keys)))

	loadCtx, cancel := context.WithTimeout(ctx, c.cfg.LoadTimeout)
	defer cancel()
	var loaded loadResult[K, V] // ours to read once done is closed
	done := make(chan struct{})
	go protect(func() { loaded.rows, loaded.err = c.cfg.Load(loadCtx, keys) }, func(crash error) {
		if crash != nil {
			loaded.err = crash
		}
		returned()
		close(done)
	})
	var result loadResult[K, V]
	select {
	case <-done:
		result = loaded
	case <-time.After(c.cfg.LoadTimeout + loadGrace):
		result.err = context.DeadlineExceeded
	case <-closing:
		await(context.Background(), done, time.After(closeGrace))
		result.err = errClosed
	}

	if rowErrs, ok := asRowErrors[K](result.err); ok {
		if result.rowErrs = rowErrs; !slices.ContainsFunc(rowErrs.Unwrap(), func(err error) bool { return err != nil }) {
			result.err = nil
		}
	}
	if result.err != nil {
		result.err = fmt.Errorf("cache: Load: %w", result.err)
		c.counters.loadErrors.Add(1)
	}
	if c.cfg.OnLoad != nil {
		ctx := context.WithoutCancel(ctx)
		info.Duration, info.Err = time.Since(start), result.err
		if err := isolate(func() { c.cfg.OnLoad(ctx, info) }); err != nil {
			c.absorb(ctx, fmt.Errorf("cache: OnLoad: %w", err))
		}
	}
	return result
}
