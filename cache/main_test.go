package cache

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/internal/rig"
)

func TestMain(m *testing.M) { rig.Main(m) }

// patience bounds a wait for something that must happen.
const patience = 5 * time.Second

type (
	config   = Config[string, string]
	loadFunc = func(ctx context.Context, keys []string) (map[string]string, error)
)

// A world is a cluster and a source, for caches that stand for processes.
type world struct {
	t       *testing.T
	cluster rig.Cluster
	rdb     *redis.ClusterClient

	mu       sync.Mutex
	rows     map[string]string // keys not here have valueOf(key); "" is absent
	loads    [][]string
	absorbed []error
}

func each(t *testing.T, test func(t *testing.T, w *world)) {
	rig.Each(t, func(t *testing.T, cluster rig.Cluster) {
		test(t, &world{t: t, cluster: cluster, rdb: rig.Client(t, cluster.Addrs()), rows: map[string]string{}})
	})
}

func valueOf(key string) string { return "value of " + key }

func valuesOf(keys ...string) map[string]string {
	values := map[string]string{}
	for _, key := range keys {
		values[key] = valueOf(key)
	}
	return values
}

func keysOf(n int) []string {
	keys := make([]string, n)
	for i := range keys {
		keys[i] = fmt.Sprint("key:", i)
	}
	return keys
}

func (w *world) client(tweaks ...func(*redis.ClusterOptions)) *redisbatch.Client {
	client, err := redisbatch.New(rig.Client(w.t, w.cluster.Addrs(), tweaks...), nil)
	require.NoError(w.t, err)
	return client
}

// cache returns a Cache with a go-redis client of its own.
func (w *world) cache(tweaks ...func(*config)) *Cache[string, string] {
	return w.cacheOn(w.client(), tweaks...)
}

func (w *world) cacheOn(client *redisbatch.Client, tweaks ...func(*config)) *Cache[string, string] {
	cfg := config{
		Key: func(key string) string { return key }, TTL: time.Hour, Codec: String{}, Load: w.load,
		OnError: func(_ context.Context, err error) {
			w.mu.Lock()
			defer w.mu.Unlock()
			w.absorbed = append(w.absorbed, err)
		},
	}
	for _, tweak := range tweaks {
		tweak(&cfg)
	}
	c, err := New(client, cfg)
	require.NoError(w.t, err)
	return c
}

func loading(load loadFunc) func(*config) { return func(cfg *config) { cfg.Load = load } }

// unhurried is for a test that fills a thousand keys. Under the race detector the
// in-process cluster can take longer over that than a step's default 2 s, and
// the cache would rightly go round it.
func unhurried(cfg *config) { cfg.RedisTimeout, cfg.LoadTimeout = time.Minute, time.Minute }

func noLeases(cfg *config) { cfg.NoLeases = true }

func (w *world) load(_ context.Context, keys []string) (map[string]string, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.loads = append(w.loads, slices.Clone(keys))
	rows := map[string]string{}
	for _, key := range keys {
		if row, set := w.rows[key]; !set {
			rows[key] = valueOf(key)
		} else if row != "" {
			rows[key] = row
		}
	}
	return rows, nil
}

func (w *world) write(key, row string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.rows[key] = row
}

// takeLoads returns the keys of each Load since it was last called.
func (w *world) takeLoads() [][]string {
	w.mu.Lock()
	defer w.mu.Unlock()
	loads := w.loads
	w.loads = nil
	return loads
}

func (w *world) absorbedErrors() []error {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.Clone(w.absorbed)
}

// stored returns what Redis holds, or "" for nothing.
func (w *world) stored(key string) string { return w.rdb.Get(w.t.Context(), key).Val() }

func (w *world) store(key, value string) {
	require.NoError(w.t, w.rdb.Set(w.t.Context(), key, value, 0).Err())
}

func (w *world) await(condition func() bool) {
	w.t.Helper()
	require.Eventually(w.t, condition, patience, time.Millisecond)
}

func (w *world) get(c *Cache[string, string], keys ...string) map[string]string {
	w.t.Helper()
	values, err := c.GetMany(within(w.t, patience), keys)
	require.NoError(w.t, err)
	return values
}

func within(t *testing.T, d time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), d)
	t.Cleanup(cancel)
	return ctx
}
