package cache

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/redisbatch/redisbatch"
)

// Cache is a typed cache in Redis. It is safe for concurrent use, and there is
// nothing to close. When some keys fail, a method's error is a [KeyErrors].
type Cache[K comparable, V any] struct {
	client   *redisbatch.Client
	cfg      Config[K, V]
	counters counters

	mu      sync.Mutex
	flights map[string]*flight[K, V] // by lease; guarded by mu
}

// New returns a Cache on c. It does no I/O. A bad Config is an error that names
// the field.
func New[K comparable, V any](c *redisbatch.Client, cfg Config[K, V]) (*Cache[K, V], error) {
	if c == nil {
		return nil, errors.New("cache: the redisbatch.Client is nil")
	}
	if err := cfg.resolve(); err != nil {
		return nil, err
	}
	return &Cache[K, V]{client: c, cfg: cfg, flights: map[string]*flight[K, V]{}}, nil
}

// Get is [Cache.GetMany] for one key.
func (c *Cache[K, V]) Get(ctx context.Context, key K) (v V, found bool, err error) {
	values, err := c.GetMany(ctx, []K{key})
	v, found = values[key]
	return v, found, err
}

// GetMany returns the values of keys, from Redis or else from Load. It always
// returns what it has, also with an error. A key that is in neither the map nor
// the error does not exist, or, without Load, is not cached.
func (c *Cache[K, V]) GetMany(ctx context.Context, keys []K) (map[K]V, error) {
	r := read[K, V]{Cache: c, ctx: ctx, values: make(map[K]V, len(keys))}
	r.run(keys)
	return r.values, r.errs.orNil()
}

// PutMany stores values unconditionally. It can undo an [Cache.Invalidate] that
// came after the values were read; [Cache.Refresh] cannot.
func (c *Cache[K, V]) PutMany(ctx context.Context, values map[K]V) error {
	var errs KeyErrors[K]
	keys, ops := make([]K, 0, len(values)), make([]redisbatch.Op, 0, len(values))
	for key, value := range values {
		stored, err := c.encode(value)
		if err != nil {
			errs.add(key, err)
			continue
		}
		keys, ops = append(keys, key), append(ops, redisbatch.Put(c.cfg.Key(key), stored, c.cfg.valueTTL()))
	}
	return c.write(ctx, keys, ops, errs)
}

// Invalidate removes keys, and with them the leases of loads that are running.
// Call it after changing the source. A key in the error may still be cached.
func (c *Cache[K, V]) Invalidate(ctx context.Context, keys ...K) error {
	ops := make([]redisbatch.Op, len(keys))
	for i, key := range keys {
		ops[i] = redisbatch.Delete(c.cfg.Key(key))
	}
	return c.write(ctx, keys, ops, nil)
}

// Refresh leases keys, loads them and stores them, whether or not they were
// cached. It is the safe way to warm a cache. The lease takes the old value's
// place, so readers wait for the new one, and a failed load leaves a miss.
func (c *Cache[K, V]) Refresh(ctx context.Context, keys []K) error {
	if c.cfg.Load == nil {
		return errors.New("cache: Refresh needs Config.Load")
	}
	misses := make([]miss[K], len(keys))
	for i, key := range keys {
		misses[i] = miss[K]{key: key, name: c.cfg.Key(key), state: stateRefresh}
	}
	misses = distinct(misses)
	if len(misses) == 0 {
		return nil
	}
	if ctx.Err() == nil {
		if f := c.launch(ctx, misses); await(ctx, f.stored, nil) {
			return f.unstored.orNil()
		}
	}
	var errs KeyErrors[K]
	for _, key := range keys {
		errs.add(key, ctx.Err())
	}
	return errs
}

// write runs one op for each key, and adds those that fail to errs.
func (c *Cache[K, V]) write(ctx context.Context, keys []K, ops []redisbatch.Op, errs KeyErrors[K]) error {
	results, _ := c.do(ctx, c.cfg.stepTimeout(ctx), ops)
	for i, result := range results {
		if result.Err != nil {
			errs.add(keys[i], result.Err)
		}
	}
	return errs.orNil()
}

func (c *Cache[K, V]) do(ctx context.Context, timeout time.Duration, ops []redisbatch.Op) ([]redisbatch.Result, error) {
	if len(ops) == 0 {
		return nil, nil
	}
	return step(ctx, timeout, &c.counters, c.client.Do, ops)
}

// step makes one call to Redis.
func step[T string | redisbatch.Op](ctx context.Context, timeout time.Duration, counters *counters,
	call func(context.Context, []T) ([]redisbatch.Result, error), input []T,
) ([]redisbatch.Result, error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	results, err := call(ctx, input)
	if batch, ok := errors.AsType[*redisbatch.BatchError](err); ok {
		counters.redisErrors.Add(uint64(batch.Failed + batch.Unknown))
	}
	return results, err
}

func (c *Cache[K, V]) encode(value V) ([]byte, error) {
	payload, err := c.cfg.Codec.Marshal(value)
	if err != nil {
		c.counters.codecErrors.Add(1)
		return nil, fmt.Errorf("cache: encoding a value: %w", err)
	}
	return escape(payload), nil
}

// absorb reports err, if there is one, to OnError.
func (c *Cache[K, V]) absorb(ctx context.Context, err error) {
	if err != nil && c.cfg.OnError != nil {
		c.cfg.OnError(ctx, err)
	}
}

// await waits for done, alarm or the end of ctx, and reports whether done is closed.
func await(ctx context.Context, done <-chan struct{}, alarm <-chan time.Time) bool {
	select {
	case <-done:
	case <-alarm:
	case <-ctx.Done():
	}
	return closed(done)
}

func closed(done <-chan struct{}) bool {
	select {
	case <-done:
		return true
	default:
		return false
	}
}
