package cache

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"reflect"
	"time"

	"github.com/redisbatch/redisbatch/internal/exactjson"
)

// Config describes a [Cache]. Its funcs must be safe for concurrent use.
type Config[K comparable, V any] struct {
	// Key returns the Redis key for a key. Different keys need different names.
	// It is required.
	Key func(K) string

	// TTL is how long a value is kept. It is required.
	TTL time.Duration

	// Load reads keys from the source, and leaves out those that do not exist.
	// It can fail single keys by returning [RowErrors]. If it is nil, the cache
	// only gets and puts.
	//
	// It runs on a goroutine of its own, with the values of one caller's context,
	// and gets only keys that this caller asked for. When others may be waiting for
	// it, it outlives that caller. It may read other keys from the same Cache, if
	// it passes its context on.
	Load func(ctx context.Context, keys []K) (map[K]V, error)

	// Codec converts values to and from bytes. The default is encoding/json, checked
	// so that a hit is what Load gave: see promise 11. [JSON] is the same unchecked.
	Codec Codec[V]

	// Jitter is the most that is taken off each TTL, at random, so that keys
	// stored together do not expire together. It must be less than TTL.
	// NotFoundTTL loses at most half to it.
	Jitter time.Duration

	// NotFoundTTL is how long a key's absence is kept. With 0 it is not, and each
	// call loads such a key again.
	NotFoundTTL time.Duration

	// TTLOf gives a value its own TTL, of which Jitter takes at most half. A
	// result of 0 means TTL. A negative one is an error, and the value is not
	// stored. It may be nil.
	TTLOf func(K, V) time.Duration

	// RefreshAfter is the age from which a hit, while it is served, also makes one
	// process reload the key in the background. While reloads fail, the old value
	// is served until its TTL. A reload has the context values of the call
	// that hit its keys.
	//
	// It needs Load, and must be less than TTL unless TTLOf is set. Values are
	// then stored with a timestamp. With 0 it is off.
	RefreshAfter time.Duration

	// MaxLoadBatch is the most keys in one Load. A larger batch is split, and its
	// parts load side by side. With 0 there is no limit.
	MaxLoadBatch int

	// MaxConcurrentLoads is the most calls of Load that this Cache makes at once.
	// Others wait their turn, except those that a running Load is waiting for.
	// With 0 there is no limit, but at most 100 loads outlive their callers.
	MaxConcurrentLoads int

	// LoadTimeout bounds one Load. A lease lasts a second longer, and a further
	// 250 ms for each 1,024 keys that its call loads at once. The default is 10 s.
	LoadTimeout time.Duration

	// RedisTimeout bounds each trip to Redis. By default only silence is bounded, so
	// a large batch takes as long as it needs. A node's keys are then given up once it
	// has been silent for half of the time that the context has left, or 2 s at most.
	// With under 400 ms left, the share can be up to two thirds.
	RedisTimeout time.Duration

	// NoLeases makes a miss cheaper and keeps leases out of Redis, but gives up
	// promises 2 and 3: a key may be loaded many times at once, and a slow load
	// may bring back a value that was invalidated. RefreshAfter still takes leases.
	// Without Local, reads then go to replicas if the Client has ReadFromReplicas.
	NoLeases bool

	// OnError is told of the errors that no caller gets: those of Redis and the
	// codec that were absorbed, and those of reloads in the background. It may run
	// after the call has returned, and may be nil. A panic in it is dropped.
	OnError func(context.Context, error)

	// OnLoad runs after each Load, before its rows are handed out. It may be nil.
	OnLoad func(context.Context, LoadInfo)

	// Local keeps hits in the process's memory too. It needs a Client from
	// [redisbatch.Open]. With nil there is no such tier.
	Local *LocalConfig
}

// LocalConfig describes the tier of a [Cache] in the process's memory. The
// servers report changes to it: see [redisbatch.Client.Track]. Where they do not,
// reads go to Redis, and OnError is told why.
//
// A value made of only strings, numbers and bools is kept decoded. Any other is
// decoded for each caller.
type LocalConfig struct {
	// MaxBytes bounds the memory that entries take. Each counts as its name, its
	// value and 200 bytes more. It is required.
	MaxBytes int64

	// Prefix is what the names of the keys to keep start with. The servers report
	// every change under it, so make it narrow. With "" it is every name.
	// OnError is told, once, if the first read has no name that starts with it.
	Prefix string

	// MaxAge is the longest that an entry is kept. The default is 1 minute.
	MaxAge time.Duration
}

// resolve checks cfg and fills in its defaults.
func (cfg *Config[K, V]) resolve() error {
	for _, rule := range []struct {
		broken bool
		text   string
	}{
		{cfg.Key == nil, "Key is required"},
		{cfg.TTL <= 0, "TTL must be positive"},
		{cfg.Jitter < 0 || cfg.Jitter >= cfg.TTL, "Jitter must be from 0 to less than TTL"},
		{cfg.NotFoundTTL < 0, "NotFoundTTL is negative"},
		{cfg.LoadTimeout < 0 || cfg.LoadTimeout > 24*time.Hour, "LoadTimeout must be from 0 to 24 hours"},
		{cfg.RedisTimeout < 0, "RedisTimeout is negative"},
		{cfg.RefreshAfter < 0, "RefreshAfter is negative"},
		{cfg.RefreshAfter >= cfg.TTL && cfg.TTLOf == nil, "RefreshAfter must be less than TTL"},
		{cfg.RefreshAfter > 0 && cfg.Load == nil, "RefreshAfter needs Load"},
		{cfg.MaxLoadBatch < 0, "MaxLoadBatch is negative"},
		{cfg.MaxConcurrentLoads < 0, "MaxConcurrentLoads is negative"},
		{cfg.Local != nil && cfg.Local.MaxBytes <= 0, "Local.MaxBytes must be positive"},
		{cfg.Local != nil && cfg.Local.MaxAge < 0, "Local.MaxAge is negative"},
	} {
		if rule.broken {
			return errors.New("cache: Config." + rule.text)
		}
	}
	if cfg.Codec == nil {
		codec, err := exactjson.New[V]()
		if err != nil {
			return fmt.Errorf("cache: %w. To store it as it is, set Config.Codec to cache.JSON[%v]{}", err, reflect.TypeFor[V]())
		}
		cfg.Codec = codec
	}
	cfg.LoadTimeout = cmp.Or(cfg.LoadTimeout, 10*time.Second)
	if cfg.Local != nil {
		cfg.Local = new(*cfg.Local)
		cfg.Local.MaxAge = cmp.Or(cfg.Local.MaxAge, time.Minute)
	}
	return nil
}

// valueTTL returns how long to keep a value from now.
func (cfg *Config[K, V]) valueTTL(key K, value V) (time.Duration, error) {
	if cfg.TTLOf != nil {
		switch ttl := cfg.TTLOf(key, value); {
		case ttl < 0:
			return 0, errors.New("cache: Config.TTLOf returned a negative TTL")
		case ttl > 0:
			return cfg.jittered(ttl), nil
		}
	}
	return cfg.TTL - rand.N(cfg.Jitter+1), nil
}

func (cfg *Config[K, V]) jittered(ttl time.Duration) time.Duration {
	return ttl - rand.N(min(cfg.Jitter, ttl/2)+1)
}

// leaseTTL returns how long a lease must last: for the Load, and for leasing and
// filling so many keys.
func (cfg *Config[K, V]) leaseTTL(keys int) time.Duration {
	return cfg.LoadTimeout + time.Second + time.Duration(keys/1024)*250*time.Millisecond
}

// reloadsAbsences reports whether an absence can live long enough to be reloaded.
func (cfg *Config[K, V]) reloadsAbsences() bool {
	return cfg.RefreshAfter > 0 && cfg.NotFoundTTL > cfg.RefreshAfter
}
