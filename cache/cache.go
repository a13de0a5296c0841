package cache

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redisbatch/redisbatch"
)

// Cache is a typed cache in Redis. It is safe for concurrent use. When some keys
// fail, a method's error is a [KeyErrors].
type Cache[K comparable, V any] struct {
	cfg       Config[K, V]
	plain     bool // copies of a V share nothing that can change
	counters  counters
	store     store
	table     *table[K, V]
	refresher *refresher[K, V] // nil without RefreshAfter
	local     *local[V]        // nil without Config.Local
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
	cache := &Cache[K, V]{cfg: cfg, table: newTable[K, V](cfg.MaxConcurrentLoads)}
	cache.store = store{client: c, timeout: cfg.RedisTimeout, counters: &cache.counters}
	_, cache.plain = plainSize(reflect.Zero(reflect.TypeFor[V]()))
	if cfg.RefreshAfter > 0 {
		cache.refresher = newRefresher(cache)
	}
	if cfg.Local != nil {
		var decoder Codec[V]
		if cache.plain {
			decoder = cfg.Codec
		}
		var err error
		if cache.local, err = newLocal(c, *cfg.Local, decoder, cache.absorb); err != nil {
			return nil, fmt.Errorf("cache: Config.Local: %w", err)
		}
		cache.store.onWrite = cache.local.forget // the server's notice may come after the next read
	}
	return cache, nil
}

// Close cancels the loads and reloads that are under way, gives up their leases,
// empties the tier of [Config.Local], and waits for the Cache's goroutines. Call it
// before closing the Client, or other processes wait for the leases to run out.
//
// It returns within about 2 s, even if Redis is silent or a Load ignores its
// context. OnError is told of leases that could not be given up. Calling it again
// does nothing, and the error is always nil.
//
// Calls that are waiting for a load fail. Later calls still read and write Redis,
// but what they load is not stored, and Refresh fails.
func (c *Cache[K, V]) Close() error {
	c.closeOnce.Do(func() {
		if c.local != nil {
			defer c.local.close()
		}
		c.table.close()
	})
	return nil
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
	r := c.newRead(ctx)
	if misses := r.look(keys); len(misses) > 0 && c.cfg.Load != nil {
		newWait(r).run(misses)
	}
	return r.values, r.errs.orNil()
}

// PutMany stores values unconditionally. It can undo a [Cache.Invalidate] that
// came after the values were read; [Cache.Refresh] cannot.
func (c *Cache[K, V]) PutMany(ctx context.Context, values map[K]V) error {
	var errs KeyErrors[K]
	keys, puts, now := make([]K, 0, len(values)), newStep(len(values), true), milli(time.Now())
	for key, value := range values {
		stored, ttl, err := c.encode(key, value, now)
		if err != nil {
			errs.add(key, err)
			continue
		}
		name := c.cfg.Key(key)
		keys = append(keys, key)
		puts.add(name, redisbatch.Put(name, stored, ttl), len(stored))
	}
	return c.write(ctx, keys, puts, redisBudget(ctx), errs)
}

// minInvalidate is the time that Invalidate gets when its deadline is about to pass.
const minInvalidate = 100 * time.Millisecond

// Invalidate removes keys, and with them the leases of loads that are running.
// Call it after changing the source. A key in the error may still be cached.
//
// The source has changed whether or not the caller is still there, so Invalidate
// goes ahead even if ctx has ended. [Config.RedisTimeout] says how long it waits.
func (c *Cache[K, V]) Invalidate(ctx context.Context, keys ...K) error {
	keys = distinct(keys)
	deletes := newStep(len(keys), true)
	for _, key := range keys {
		name := c.cfg.Key(key)
		deletes.add(name, redisbatch.Delete(name), 0)
	}
	budget := redisBudget(ctx)
	if budget > 0 {
		budget = max(budget, minInvalidate)
	}
	return c.write(context.WithoutCancel(ctx), keys, deletes, budget, nil)
}

// Refresh loads keys and stores them, whether or not they were cached. It is the
// safe way to warm a cache. Readers get the old value meanwhile, and it stays if
// the load fails. A key of another Redis type is left alone.
//
// A later Refresh or Invalidate of a key overrides one that is under way, which
// then stores nothing and reports no error. So after changing the source, call
// [Cache.Invalidate].
func (c *Cache[K, V]) Refresh(ctx context.Context, keys []K) error {
	if c.cfg.Load == nil {
		return errors.New("cache: Refresh needs Config.Load")
	}
	w := newWait(c.newRead(ctx))
	if w.afterClose() {
		return errClosed
	}
	keys = distinct(keys)
	misses := make([]miss[K, V], len(keys))
	for i, key := range keys {
		misses[i] = miss[K, V]{key: key, name: c.cfg.Key(key), state: stateRefresh}
	}
	w.run(misses)
	return w.read.errs.orNil()
}

func (c *Cache[K, V]) newRead(ctx context.Context) *read[K, V] {
	return &read[K, V]{cache: c, ctx: ctx, began: c.table.clock.Load()}
}

// write runs s, which has one op for each key, and adds those that fail to errs.
func (c *Cache[K, V]) write(ctx context.Context, keys []K, s *step, budget time.Duration, errs KeyErrors[K]) error {
	results, _ := c.store.run(ctx, s, budget)
	for i := range results {
		if err := results[i].Err; err != nil {
			errs.add(keys[i], err)
		}
	}
	return errs.orNil()
}

// encode returns what to store for a value, and for how long. The bytes may be
// the value's own.
func (c *Cache[K, V]) encode(key K, value V, now unixMilli) ([]byte, time.Duration, error) {
	payload, err := c.cfg.Codec.Marshal(value)
	if err != nil {
		c.counters.codecErrors.Add(1)
		return nil, 0, fmt.Errorf("cache: encoding a value: %w", err)
	}
	stored := escape(payload)
	if c.cfg.RefreshAfter > 0 {
		stored = withStamp(stored, stamp{stored: now})
	}
	ttl, err := c.cfg.valueTTL(key, value)
	return stored, ttl, err
}

// absorb reports err, if there is one, to OnError.
func (c *Cache[K, V]) absorb(ctx context.Context, err error) {
	if err != nil && c.cfg.OnError != nil {
		_ = isolate(func() { c.cfg.OnError(ctx, err) }) // there is nobody left to tell
	}
}

// Stats counts what a [Cache] has done since it was made.
type Stats struct {
	Hits   uint64 // keys whose value or absence was there at a call's first look
	Misses uint64 // all other keys asked for

	LocalHits uint64 // those of Hits that came from the process's memory

	Loads      uint64 // calls of Load
	LoadedKeys uint64 // keys given to Load
	LoadErrors uint64 // calls of Load that failed, panicked or timed out

	Waits         uint64 // keys for which a call found another's lease, or shared another's load
	RejectedFills uint64 // loaded keys not stored because their lease was gone

	RedisErrors uint64 // keys for which a call to Redis failed
	CodecErrors uint64 // values that did not encode or decode
}

type counters struct {
	hits, localHits, misses, loads, loadedKeys, loadErrors, waits, rejectedFills, redisErrors, codecErrors atomic.Uint64
}

// Stats returns a snapshot of the counters.
func (c *Cache[K, V]) Stats() Stats {
	n := &c.counters
	return Stats{
		Hits: n.hits.Load(), Misses: n.misses.Load(), LocalHits: n.localHits.Load(),
		Loads: n.loads.Load(), LoadedKeys: n.loadedKeys.Load(), LoadErrors: n.loadErrors.Load(),
		Waits: n.waits.Load(), RejectedFills: n.rejectedFills.Load(),
		RedisErrors: n.redisErrors.Load(), CodecErrors: n.codecErrors.Load(),
	}
}

// distinct returns keys without repeats, in a new slice.
func distinct[K comparable](keys []K) []K {
	seen, unique := make(map[K]bool, len(keys)), make([]K, 0, len(keys))
	for _, key := range keys {
		if !seen[key] {
			seen[key], unique = true, append(unique, key)
		}
	}
	return unique
}

// await waits for done, alarm or the end of ctx, and reports whether done is closed.
func await(ctx context.Context, done <-chan struct{}, alarm <-chan time.Time) bool {
	select {
	case <-done:
	case <-alarm:
	case <-ctx.Done():
	}
	select {
	case <-done:
		return true
	default:
		return false
	}
}
