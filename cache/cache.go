package cache

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/internal/callback"
	"github.com/redisbatch/redisbatch/internal/deepcopy"
)

// Cache is a typed cache in Redis. It is safe for concurrent use. When some keys
// fail, a method's error is a [KeyErrors].
type Cache[K comparable, V any] struct {
	cfg       Config[K, V]
	loader    loader[K, V] // Config.Load
	flat      bool         // assigning a V copies all of it that can change
	counters  counters
	life      *lifetime
	store     store
	backlog   backlog
	table     table[K, V]
	refresher *refresher[K, V] // nil without RefreshAfter
	local     *local[V]        // nil without Config.Local
	reads     sync.Pool        // of *read[K, V]
	closeOnce sync.Once
}

// New returns a Cache on c. It waits for no I/O. A bad Config is an error that
// names the field. Close the Cache before c.
func New[K comparable, V any](c *redisbatch.Client, cfg Config[K, V]) (*Cache[K, V], error) {
	if c == nil {
		return nil, errors.New("cache: the redisbatch.Client is nil")
	}
	if err := cfg.resolve(); err != nil {
		return nil, err
	}
	cache := &Cache[K, V]{cfg: cfg, loader: loader[K, V]{cfg.Load, cfg.MergeLoads}, flat: deepcopy.New[V](false) != nil, life: newLifetime()}
	cache.store = store{client: c, timeout: cfg.RedisTimeout, counters: &cache.counters}
	cache.backlog = backlog{store: &cache.store, life: cache.life}
	cache.table.init(cfg.MaxConcurrentLoads)
	if cfg.RefreshAfter > 0 {
		cache.refresher = &refresher[K, V]{Cache: cache, putOff: map[string]unixMilli{}}
	}
	if cfg.Local != nil {
		var err error
		if cache.local, err = newLocal(c, *cfg.Local, cfg.Codec, cache.report); err != nil {
			return nil, fmt.Errorf("cache: Config.Local: %w", err)
		}
		cache.store.onWrite = cache.local.forget // The server's notice may come after the next read.
	}
	return cache, nil
}

// Close cancels the loads and reloads that are under way, gives up their leases,
// empties the tier of [Config.Local], and waits for the Cache's goroutines. Call it
// before closing the Client, or other processes wait for the leases to run out.
//
// It returns within about 2 s, even if Redis is silent or a Load ignores its
// context. OnError is told of leases and invalidated keys that it could not remove.
// Calling it again does nothing, and the error is always nil.
//
// Calls that are waiting for a load fail. Later calls still read and write Redis,
// but what they load is not stored, and Refresh fails.
func (c *Cache[K, V]) Close() error {
	c.closeOnce.Do(func() {
		c.life.close()
		if c.local != nil {
			c.local.close()
		}
		c.report(context.Background(), c.backlog.err())
	})
	return nil
}

// Get is [Cache.GetMany] for one key.
func (c *Cache[K, V]) Get(ctx context.Context, key K) (v V, found bool, err error) {
	return request[K, V]{c, ctx, c.loader}.one(key)
}

// GetMany returns the values of keys, from Redis or else from Load. It always
// returns what it has, also with an error. A key that is in neither the map nor
// the error does not exist, or, without Load, is not cached.
func (c *Cache[K, V]) GetMany(ctx context.Context, keys []K) (map[K]V, error) {
	return request[K, V]{c, ctx, c.loader}.many(keys)
}

// GetOrLoad is [Cache.GetManyOrLoad] for one key.
func (c *Cache[K, V]) GetOrLoad(ctx context.Context, key K, load func(context.Context) (v V, found bool, err error)) (v V, found bool, err error) {
	if load == nil {
		return v, false, errNoLoader
	}
	return request[K, V]{c, ctx, loader[K, V]{load: func(ctx context.Context, _ []K) (map[K]V, error) {
		v, found, err := load(ctx)
		if err != nil || !found {
			return nil, RowErrors[K]{key: err}
		}
		return map[K]V{key: v}, nil
	}}}.one(key)
}

// GetManyOrLoad is [Cache.GetMany] with a loader for this call, in place of
// Config.Load, which may be nil.
//
// load is treated as Load is, with the same leases and limits, and is never merged
// with another call's. So it must use the context that it is given, and can run after
// this call has returned. Calls that want one key share a load, whosever it is.
func (c *Cache[K, V]) GetManyOrLoad(ctx context.Context, keys []K, load func(context.Context, []K) (map[K]V, error)) (map[K]V, error) {
	if load == nil {
		return map[K]V{}, errNoLoader
	}
	return request[K, V]{c, ctx, loader[K, V]{load: load}}.many(keys)
}

// Put is [Cache.PutMany] for one key, with a TTL of its own, of which Jitter takes
// at most half. 0 means the Config's, and any other must be at least 1 ms.
func (c *Cache[K, V]) Put(ctx context.Context, key K, value V, ttl time.Duration) error {
	if !validDuration(ttl) {
		return KeyErrors[K]{key: fmt.Errorf("cache: Put's ttl is %v: %s", ttl, durationRule)}
	}
	return c.put(ctx, map[K]V{key: value}, ttl)
}

// PutMany stores values unconditionally. It can undo a [Cache.Invalidate] that
// came after the values were read; [Cache.Refresh] cannot.
func (c *Cache[K, V]) PutMany(ctx context.Context, values map[K]V) error {
	return c.put(ctx, values, 0)
}

func (c *Cache[K, V]) put(ctx context.Context, values map[K]V, ownTTL time.Duration) error {
	items := itemsOf[K, V](slices.Collect(maps.Keys(values)), c.cfg.Key, nil)
	puts := newStep(len(items), true)
	var sent []*item[K, V]
	now := milli(time.Now())
	for i := range items {
		it := &items[i]
		stored, ttl, err := c.encode(it.key, values[it.key], ownTTL, now)
		if it.err = cmp.Or(it.err, err); it.err == nil {
			puts.add(it.name, redisbatch.Put(it.name, stored, ttl), len(stored))
			sent = append(sent, it)
		}
	}
	for i, result := range c.backlog.overwrite(ctx, puts, budgetUntil(deadlineOf(ctx))) {
		sent[i].err = result.Err
	}
	return errorsOf(items)
}

// Invalidate removes keys, and with them the leases of loads that are running.
// Call it after changing the source.
//
// The source has changed whether or not the caller is still there, so Invalidate
// goes ahead even if ctx has ended. [Config.RedisTimeout] says how long it waits.
//
// This Cache stops serving a key that is in the error, and keeps trying to delete
// it until Close. Other processes may serve it until then. A Cache remembers up to
// 100,000 such keys, and the error of any further one says that it was not remembered.
func (c *Cache[K, V]) Invalidate(ctx context.Context, keys ...K) error {
	items := itemsOf[K, V](keys, c.cfg.Key, nil)
	deletes := newStep(len(items), true)
	for i := range items {
		deletes.add(items[i].name, redisbatch.Delete(items[i].name), 0)
	}
	budget := max(budgetUntil(deadlineOf(ctx)), minBudget)
	for i, result := range c.backlog.overwrite(context.WithoutCancel(ctx), deletes, budget) {
		it := &items[i]
		if it.err = result.Err; it.err != nil && !c.backlog.add(it.name, nil) {
			it.err = fmt.Errorf("%w: %w", errForgotten, it.err)
		}
	}
	return errorsOf(items)
}

// Refresh loads keys and stores them, whether or not they were cached. It is the
// safe way to warm a cache. Readers get the old value meanwhile, and it stays if
// the load fails. A key of another Redis type is left alone.
//
// A later Refresh or Invalidate of a key overrides one that is under way. But if
// Refresh returns nil, the value that it found has gone, or is still the source's.
func (c *Cache[K, V]) Refresh(ctx context.Context, keys []K) error {
	if c.cfg.Load == nil {
		return errors.New("cache: Refresh needs Config.Load")
	}
	if c.life.closed() {
		return errClosed
	}
	items := itemsOf[K, V](keys, c.cfg.Key, nil)
	for range 2 { // The second round is for keys whose lease went to a reload that stored nothing.
		var misses []miss[K, V]
		for i := range items {
			if it := &items[i]; !it.done || errors.Is(it.err, errOvertaken) {
				it.done = false
				misses = append(misses, miss[K, V]{item: it, state: stateRefresh})
			}
		}
		runCall(request[K, V]{c, ctx, c.loader}, LoadRefresh, c.table.clock.Load(), misses).awaitFills()
	}
	return errorsOf(items)
}

// encode returns what to store for a value, and for how long. The bytes may be
// the value's own. ownTTL is as for Put.
func (c *Cache[K, V]) encode(key K, value V, ownTTL time.Duration, now unixMilli) ([]byte, time.Duration, error) {
	payload, err := c.cfg.Codec.Marshal(value)
	if err != nil {
		c.counters.codecErrors.Add(1)
		return nil, 0, fmt.Errorf("cache: encoding a value: %w", err)
	}
	stored := escape(payload)
	if c.cfg.RefreshAfter > 0 {
		stored = withStamp(stored, stamp{stored: now})
	}
	ttl, err := c.cfg.valueTTL(key, value, ownTTL)
	return stored, ttl, err
}

// report tells OnError of err, if there is one.
func (c *Cache[K, V]) report(ctx context.Context, err error) {
	if err != nil && c.cfg.OnError != nil {
		_ = callback.Isolate(func() error { // If it panics, there is nobody left to tell.
			c.cfg.OnError(ctx, err)
			return nil
		})
	}
}

// Stats returns a snapshot of the counters.
func (c *Cache[K, V]) Stats() Stats { return c.counters.snapshot() }
