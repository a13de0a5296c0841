package cache

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/redisbatch/redisbatch/internal/callback"
)

const (
	// loadGrace lets a Load that has timed out still hand over rows, with RowErrors.
	loadGrace = 100 * time.Millisecond

	// closeGrace is how long Close waits for a Load that it has cancelled.
	closeGrace = 300 * time.Millisecond
)

// A loader is Config.Load, or a call's own.
type loader[K comparable, V any] struct {
	load   func(context.Context, []K) (map[K]V, error) // nil for none
	merges bool                                        // it is Config.Load, with MergeLoads
}

// A loadResult is what one call of Load gave. If it has an error that is not rowErrs,
// the rows may be cut short, and are not used.
type loadResult[K comparable, V any] struct {
	rows    map[K]V
	rowErrs RowErrors[K]
	err     error
}

// callLoad calls the Load of f, and then OnLoad. It returns soon after LoadTimeout or
// Close, even if Load panics, exits or ignores its context. The flight's turn ends only
// when Load really has.
func callLoad[K comparable, V any](f *flight[K, V], keys []K, reason LoadReason) (result loadResult[K, V]) {
	c := f.Cache
	start := time.Now()
	c.counters.loads.Add(1)
	c.counters.loadedKeys.Add(uint64(len(keys)))

	ctx := context.WithValue(f.workCtx, parentKey[K, V]{c}, f)
	loadCtx, cancel := context.WithTimeout(ctx, c.cfg.LoadTimeout)
	defer cancel()
	done := make(chan loadResult[K, V], 1)
	var rows map[K]V
	go callback.Run(func() (err error) {
		rows, err = f.loader.load(loadCtx, keys)
		return err
	}, func(err error) {
		c.table.endTurn(f)
		done <- loadResult[K, V]{rows: rows, err: err}
	})
	select {
	case result = <-done:
	case <-time.After(c.cfg.LoadTimeout + loadGrace):
		result.err = context.DeadlineExceeded
	case <-f.life.working.Done():
		select {
		case <-done:
		case <-time.After(closeGrace):
		}
		result.err = errClosed
	}

	rowErrs, partial := asRowErrors[K](result.err)
	if partial && !slices.ContainsFunc(rowErrs.Unwrap(), func(err error) bool { return err != nil }) {
		result.err = nil
	}
	if result.err != nil {
		result.rowErrs = rowErrs
		result.err = fmt.Errorf("cache: Load: %w", result.err)
		c.counters.loadErrors.Add(1)
	}
	if c.cfg.OnLoad != nil {
		ctx := context.WithoutCancel(ctx)
		if err := callback.Isolate(func() error {
			c.cfg.OnLoad(ctx, LoadInfo{Keys: len(keys), Duration: time.Since(start), Err: result.err, Reason: reason})
			return nil
		}); err != nil {
			c.report(ctx, fmt.Errorf("cache: OnLoad: %w", err))
		}
	}
	return result
}

// assign gives each of loads its row or its error. They are matched by name, since a
// database may spell a key in its own way, which Key can allow for. It returns an error
// if the result has any other key: one that it seems to leave out may be that key.
func (r *loadResult[K, V]) assign(loads []*load[K, V], nameOf func(K) string) (unasked error) {
	failure := r.err
	matched := 0
	for i := 0; r.err == nil && i < len(loads); i++ { // Most results are spared the naming of each row.
		l := loads[i]
		if l.row, l.exists = r.rows[l.key]; l.exists {
			matched++
		}
	}
	if (r.err == nil && matched < len(r.rows)) || r.rowErrs != nil {
		byName := make(map[string]*load[K, V], len(loads))
		for _, l := range loads {
			byName[l.name] = l
		}
		failure = callback.Isolate(func() error {
			for key, row := range r.rows {
				if l := byName[nameOf(key)]; l == nil {
					unasked = errUnasked
				} else if !l.exists || l.key == key {
					l.row = row
					l.exists = true
				}
			}
			for key, err := range r.rowErrs {
				if l := byName[nameOf(key)]; l == nil {
					unasked = errUnasked
				} else if err != nil {
					l.err = fmt.Errorf("cache: Load: %w", err)
				}
			}
			return nil
		})
	}
	for _, l := range loads {
		l.err = cmp.Or(failure, l.err)
	}
	return unasked
}
