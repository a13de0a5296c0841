package cache

import (
	"cmp"
	"context"
	"errors"
	"math/rand/v2"
	"time"
)

// Config describes a [Cache]. Its funcs must be safe for concurrent use.
type Config[K comparable, V any] struct {
	// Key returns the Redis key for a key. Different keys need different names.
	// It is required.
	Key func(K) string

	// TTL is how long a value is kept. It is required.
	TTL time.Duration

	// Load reads keys from the source, and leaves out those that do not exist.
	// It runs on a goroutine of its own, with the values of the caller's context.
	// When others may be waiting for it, it outlives that caller. If it is nil,
	// the cache only gets and puts.
	Load func(ctx context.Context, keys []K) (map[K]V, error)

	// Codec converts values to and from bytes. The default is [JSON].
	Codec Codec[V]

	// Jitter is the most that is taken off each TTL, at random, so that keys
	// stored together do not expire together. It must be less than TTL.
	// NotFoundTTL loses at most half to it.
	Jitter time.Duration

	// NotFoundTTL is how long a key's absence is kept. With 0 it is not, and each
	// call loads such a key again.
	NotFoundTTL time.Duration

	// LoadTimeout bounds one Load. A lease lasts a second longer. The default is 10 s.
	LoadTimeout time.Duration

	// RedisTimeout bounds each Redis step of a call. The default is half of the
	// time that the context has left, and 2 s at most.
	RedisTimeout time.Duration

	// NoLeases makes a miss cheaper and keeps leases out of Redis, but gives up
	// promises 2 and 3: a key may be loaded many times at once, and a slow load
	// may bring back a value that was invalidated.
	NoLeases bool

	// OnError is told of the Redis and codec errors that were absorbed. It may
	// run after the call has returned, and may be nil.
	OnError func(context.Context, error)
}

const (
	maxRedisStep = 2 * time.Second
	leaseMargin  = time.Second // for taking the lease and filling
)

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
	} {
		if rule.broken {
			return errors.New("cache: Config." + rule.text)
		}
	}
	if cfg.Codec == nil {
		cfg.Codec = JSON[V]{}
	}
	cfg.LoadTimeout = cmp.Or(cfg.LoadTimeout, 10*time.Second)
	return nil
}

func (cfg *Config[K, V]) valueTTL() time.Duration { return cfg.TTL - rand.N(cfg.Jitter+1) }

func (cfg *Config[K, V]) absenceTTL() time.Duration {
	return cfg.NotFoundTTL - rand.N(min(cfg.Jitter, cfg.NotFoundTTL/2)+1)
}

func (cfg *Config[K, V]) leaseTTL() time.Duration { return cfg.LoadTimeout + leaseMargin }

// stepTimeout is how long a Redis step that begins now may take.
func (cfg *Config[K, V]) stepTimeout(ctx context.Context) time.Duration {
	return cmp.Or(cfg.RedisTimeout, halfOfRemaining(ctx, maxRedisStep))
}

func halfOfRemaining(ctx context.Context, most time.Duration) time.Duration {
	if deadline, ok := ctx.Deadline(); ok {
		return min(time.Until(deadline)/2, most)
	}
	return most
}
