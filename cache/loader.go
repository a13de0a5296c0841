package cache

import (
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"time"
)

type loadResult[K comparable, V any] struct {
	rows map[K]V
	err  error
}

// loadGrace lets a Load that heeds its context still hand over the rows it has.
const loadGrace = 100 * time.Millisecond

// callLoad returns in time, even if Load panics, exits or ignores its context.
func (c *Cache[K, V]) callLoad(ctx context.Context, keys []K) loadResult[K, V] {
	ctx, cancel := context.WithTimeout(ctx, c.cfg.LoadTimeout)
	defer cancel()
	result, done := loadResult[K, V]{err: errors.New("its goroutine exited")}, make(chan struct{})
	go func() {
		defer close(done)
		result.rows, result.err = protect(func() (map[K]V, error) { return c.cfg.Load(ctx, keys) })
	}()
	if !await(ctx, done, nil) && !await(context.Background(), done, time.After(loadGrace)) {
		return loadResult[K, V]{err: fmt.Errorf("cache: Load: %w", ctx.Err())}
	}
	if result.err != nil {
		result.err = fmt.Errorf("cache: Load: %w", result.err)
	}
	return result
}

// protect turns a panic into an error, since no caller is on a flight's
// goroutines to recover it.
func protect[T any](f func() (T, error)) (v T, err error) {
	defer func() {
		if p := recover(); p != nil {
			err = fmt.Errorf("panic: %v\n%s", p, debug.Stack())
		}
	}()
	return f()
}
