package cache

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/redisbatch/redisbatch/internal/exactjson"
)

// Config describes a [Cache]. Its funcs must be safe for concurrent use. A duration
// that is set must be at least 1 ms.
type Config[K comparable, V any] struct {
	// Key returns the Redis key for a key. Different keys need different names:
	// two that meet under one, in a call or while one is loaded, are errors. It is required.
	Key func(K) string

	// TTL is how long a value is kept. It is required.
	TTL time.Duration

	// Load reads keys from the source, and leaves out those that do not exist. If it is
	// nil, only calls that bring their own loader load.
	//
	// If it returns an error, its rows may be cut short, so every key fails. It can fail
	// single keys by returning [RowErrors]. A row that was not asked for is matched by
	// its name. Otherwise OnError is told, and that load caches no absence.
	//
	// It runs on a goroutine of its own. Unless MergeLoads is set, it has the values of
	// one caller's context, and gets only keys that this caller asked for. When others
	// may be waiting for it, it outlives that caller. It may read other keys from the same
	// Cache, if it passes its context on.
	Load func(ctx context.Context, keys []K) (map[K]V, error)

	// MergeLoads lets one Load have the keys of many calls, and then its context has none
	// of their values. There is no timer: a miss loads at once while fewer than
	// MaxConcurrentLoads are running (8 by default with this set), and otherwise joins
	// the next load, up to MaxLoadBatch. Without that, it takes no more calls once it has
	// 10,000 keys.
	MergeLoads bool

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
	// is served until its TTL. A reload has the loader and the context values of the
	// call that hit its keys.
	//
	// It must be less than TTL unless TTLOf is set. Values are then stored with a
	// timestamp. With 0 it is off.
	RefreshAfter time.Duration

	// MaxLoadBatch is the most keys in one Load. A larger batch is split, and its
	// parts load side by side. With 0 there is no limit.
	MaxLoadBatch int

	// MaxConcurrentLoads is the most calls of Load that this Cache makes at once.
	// Others wait their turn, except those that a running Load is waiting for. If
	// the queue is too long for its first to finish in time, its last goes first.
	// With 0 there is no limit, but at most 100 loads outlive their callers.
	MaxConcurrentLoads int

	// LoadTimeout bounds one Load. A lease lasts a second longer, and a further
	// 250 ms for each 1,024 keys that the Cache loads at once. The default is 10 s.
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
// A value is kept decoded, and each caller gets a deep copy, wherever that is exact.
// Any other is decoded for each caller.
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

const (
	defaultMergedLoads = 8

	durationRule = "a duration counts nanoseconds, so make it at least time.Millisecond"
)

// validDuration catches a duration that is negative, or was written without its unit.
func validDuration(d time.Duration) bool { return d == 0 || d >= time.Millisecond }

// resolve checks cfg and fills in its defaults.
func (cfg *Config[K, V]) resolve() error {
	local := *cmp.Or(cfg.Local, new(LocalConfig))
	for _, field := range []struct {
		name  string
		value time.Duration
	}{
		{"TTL", cfg.TTL},
		{"Jitter", cfg.Jitter},
		{"NotFoundTTL", cfg.NotFoundTTL},
		{"RefreshAfter", cfg.RefreshAfter},
		{"LoadTimeout", cfg.LoadTimeout},
		{"RedisTimeout", cfg.RedisTimeout},
		{"Local.MaxAge", local.MaxAge},
	} {
		if !validDuration(field.value) {
			return fmt.Errorf("cache: Config.%s is %v: %s", field.name, field.value, durationRule)
		}
	}
	for _, rule := range []struct {
		broken bool
		text   string
	}{
		{cfg.Key == nil, "Key is required"},
		{cfg.TTL == 0, "TTL is required"},
		{cfg.Jitter >= cfg.TTL, "Jitter must be less than TTL"},
		{cfg.LoadTimeout > 24*time.Hour, "LoadTimeout must be at most 24 hours"},
		{cfg.RefreshAfter >= cfg.TTL && cfg.TTLOf == nil, "RefreshAfter must be less than TTL"},
		{cfg.MaxLoadBatch < 0, "MaxLoadBatch is negative"},
		{cfg.MaxConcurrentLoads < 0, "MaxConcurrentLoads is negative"},
		{cfg.Local != nil && local.MaxBytes <= 0, "Local.MaxBytes must be positive"},
	} {
		if rule.broken {
			return errors.New("cache: Config." + rule.text)
		}
	}
	if cfg.Codec == nil {
		codec, err := exactjson.New[V]()
		if err != nil {
			return fmt.Errorf("cache: %w", err)
		}
		cfg.Codec = codec
	}
	cfg.LoadTimeout = cmp.Or(cfg.LoadTimeout, 10*time.Second)
	if cfg.Local != nil {
		local.MaxAge = cmp.Or(local.MaxAge, time.Minute)
		cfg.Local = &local
	}
	if cfg.MergeLoads {
		cfg.MaxConcurrentLoads = cmp.Or(cfg.MaxConcurrentLoads, defaultMergedLoads)
	}
	return nil
}

// valueTTL returns how long to keep a value from now. own is as for Put.
func (cfg *Config[K, V]) valueTTL(key K, value V, own time.Duration) (time.Duration, error) {
	if own == 0 && cfg.TTLOf != nil {
		own = cfg.TTLOf(key, value)
	}
	switch {
	case own < 0:
		return 0, errors.New("cache: Config.TTLOf returned a negative TTL")
	case own > 0:
		return cfg.jittered(own), nil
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
