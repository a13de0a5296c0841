package cache

import (
	"context"
	"crypto/rand"
	"flag"
	"fmt"
	"math"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/clustertest"
	"github.com/redisbatch/redisbatch/internal/testing/faultnet"
	"github.com/redisbatch/redisbatch/internal/testing/realcluster"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

func TestMain(m *testing.M) { rig.Main(m) }

var full = flag.Bool("cache.full", false, "run the tests of large batches at their full size")

// These bound a wait for something that must happen: in virtual time, and on real
// servers, where the machine may be slow.
const patience, realPatience = 5 * time.Second, time.Minute

type (
	config   = Config[string, string]
	loadFunc = func(ctx context.Context, keys []string) (map[string]string, error)
)

// A world is a cluster and a source, for caches that stand for processes.
type world struct {
	t       *testing.T
	way     rig.Way
	cluster rig.Cluster
	rdb     *redis.ClusterClient
	real    bool
	style   loadStyle

	mu       sync.Mutex
	rows     map[string]string // keys not here have valueOf(key); "" is absent
	loads    [][]string
	absorbed []error
}

// each runs test in virtual time, with Clients from Open and from New.
func each(t *testing.T, test func(t *testing.T, w *world)) {
	rig.Virtual(t, func(t *testing.T, way rig.Way, cluster *clustertest.Cluster) { test(t, newWorld(t, way, cluster)) })
}

// A loadStyle is how the caches of a world come by their loader.
type loadStyle string

const (
	configLoad  loadStyle = "Load"
	mergedLoads loadStyle = "MergeLoads"
	ownLoader   loadStyle = "own loader" // for the calls of start and world.get
)

// eachStyle is each in every loadStyle.
func eachStyle(t *testing.T, test func(t *testing.T, w *world)) {
	for _, style := range []loadStyle{configLoad, mergedLoads, ownLoader} {
		t.Run(string(style), func(t *testing.T) {
			each(t, func(t *testing.T, w *world) {
				w.style = style
				test(t, w)
			})
		})
	}
}

// ownLoaders has the loadFunc of each Cache in the style ownLoader.
var ownLoaders sync.Map

// bringsLoader marks the context of a call that has its own loader.
type bringsLoader struct{}

// getMany reads keys in the style of c.
func getMany[K comparable, V any](ctx context.Context, c *Cache[K, V], keys []K) (map[K]V, error) {
	stored, own := ownLoaders.Load(c)
	if !own {
		return c.GetMany(ctx, keys)
	}
	load := stored.(func(context.Context, []K) (map[K]V, error))
	ctx = context.WithValue(ctx, bringsLoader{}, true)
	if len(keys) != 1 {
		return c.GetManyOrLoad(ctx, keys, load)
	}
	value, found, err := c.GetOrLoad(ctx, keys[0], func(ctx context.Context) (V, bool, error) {
		rows, err := load(ctx, slices.Clone(keys))
		row, found := rows[keys[0]]
		return row, found, err
	})
	if !found {
		return map[K]V{}, err
	}
	return map[K]V{keys[0]: value}, err
}

// everywhere is each, and then the same on real servers. It is for tests of what
// the servers do with the cache's commands, whose verdict does not depend on time.
func everywhere(t *testing.T, test func(t *testing.T, w *world)) {
	each(t, test)
	t.Run("real", func(t *testing.T) {
		rig.EachWay(t, func(t *testing.T, way rig.Way) { test(t, newWorld(t, way, rig.SharedReal(t))) })
	})
}

func newWorld(t *testing.T, way rig.Way, cluster rig.Cluster) *world {
	_, isReal := cluster.(*realcluster.Cluster)
	rdb := rig.Client(t, cluster.Addrs(), rig.Via(cluster.Dial), rig.Unhurried)
	return &world{t: t, way: way, cluster: cluster, rdb: rdb, real: isReal, rows: map[string]string{}}
}

func (w *world) patience() time.Duration {
	if w.real {
		return realPatience
	}
	return patience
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
	return w.hooked(redisbatch.Hooks{}, tweaks...)
}

func (w *world) hooked(hooks redisbatch.Hooks, tweaks ...func(*redis.ClusterOptions)) *redisbatch.Client {
	if w.real {
		tweaks = append(tweaks, rig.Unhurried)
	}
	return w.way.On(w.t, w.cluster, &redisbatch.Options{Hooks: hooks}, tweaks...).Client
}

// faulty returns a Client whose connections go through a fault network.
func (w *world) faulty() (*redisbatch.Client, *faultnet.Dialer) {
	faults := &faultnet.Dialer{Base: w.cluster.Dial}
	return w.client(rig.Via(faults.Dial)), faults
}

func (w *world) addrOf(key string) string { return w.cluster.Addrs()[w.cluster.NodeOf(key)] }

// setFull makes key's node refuse, or accept again, what would take memory. The
// in-process cluster has no limit on memory, so there it refuses every command.
func (w *world) setFull(key string, full bool) {
	node := w.cluster.NodeOf(key)
	switch cluster := w.cluster.(type) {
	case *realcluster.Cluster:
		limit := map[bool]string{true: "1", false: "0"}[full]
		assert.NoError(w.t, cluster.Admin(node).ConfigSet(context.Background(), "maxmemory", limit).Err())
	case *clustertest.Cluster:
		commands := map[bool]int{true: math.MaxInt}[full]
		assert.NoError(w.t, cluster.Refuse(node, commands, "OOM command not allowed when used memory > 'maxmemory'."))
	}
}

// cache returns a Cache with a Client of its own.
func (w *world) cache(tweaks ...func(*config)) *Cache[string, string] {
	return w.cacheOn(w.client(), tweaks...)
}

func (w *world) cacheOn(client *redisbatch.Client, tweaks ...func(*config)) *Cache[string, string] {
	cfg := config{
		Key: func(key string) string { return key }, TTL: time.Hour, Codec: String{}, Load: w.load,
		OnError: w.absorb,
	}
	for _, tweak := range tweaks {
		tweak(&cfg)
	}
	return newCache(w, client, cfg)
}

// newCache returns a Cache that is closed when the test ends.
func newCache[K comparable, V any](w *world, client *redisbatch.Client, cfg Config[K, V]) *Cache[K, V] {
	if w.real && cfg.RedisTimeout == 0 { // a slow machine must not send keys to the source
		cfg.RedisTimeout = realPatience
	}
	cfg.MergeLoads = cfg.MergeLoads || w.style == mergedLoads
	load := cfg.Load
	own := w.style == ownLoader && load != nil
	if own { // Refresh still needs Load.
		cfg.Load = func(ctx context.Context, keys []K) (map[K]V, error) {
			assert.Nil(w.t, ctx.Value(bringsLoader{}), "Config.Load ran for a call with its own loader")
			return load(ctx, keys)
		}
	}
	c, err := New(client, cfg)
	require.NoError(w.t, err)
	if own {
		ownLoaders.Store(c, load)
		w.t.Cleanup(func() { ownLoaders.Delete(c) })
	}
	w.t.Cleanup(func() { assert.NoError(w.t, c.Close()) })
	return c
}

func loading(load loadFunc) func(*config) { return func(cfg *config) { cfg.Load = load } }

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

func (w *world) absorb(_ context.Context, err error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.absorbed = append(w.absorbed, err)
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
	require.Eventually(w.t, condition, w.patience(), time.Millisecond)
}

func (w *world) get(c *Cache[string, string], keys ...string) map[string]string {
	w.t.Helper()
	values, err := getMany(within(w.t, w.patience()), c, keys)
	require.NoError(w.t, err)
	return values
}

func within(t *testing.T, d time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), d)
	t.Cleanup(cancel)
	return ctx
}

// newLease returns the lease of some other process.
func newLease() []byte { return leaseEntry(token([]byte(rand.Text()))) }

// slow returns a Load that reads the source and then takes d, or as long as its
// context lets it.
func (w *world) slow(d time.Duration) loadFunc {
	return func(ctx context.Context, keys []string) (map[string]string, error) {
		rows, _ := w.load(ctx, keys)
		if !await(ctx, time.After(d)) {
			return nil, ctx.Err()
		}
		return rows, nil
	}
}

// together runs f on n goroutines, and waits for them.
func together(n int, f func(i int)) {
	var all sync.WaitGroup
	for i := range n {
		all.Go(func() { f(i) })
	}
	all.Wait()
}

// A gauge counts what is under way.
type gauge struct {
	mu        sync.Mutex
	now, most int
}

func (g *gauge) add(n int) (now, most int) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.now += n
	g.most = max(g.most, g.now)
	return g.now, g.most
}

func (g *gauge) current() int {
	now, _ := g.add(0)
	return now
}

func (g *gauge) peak() int {
	_, most := g.add(0)
	return most
}

func (g *gauge) around(load loadFunc) loadFunc {
	return func(ctx context.Context, keys []string) (map[string]string, error) {
		g.add(1)
		defer g.add(-1)
		return load(ctx, keys)
	}
}
