package behaviour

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
	"github.com/redisbatch/redisbatch/clustertest"
	"github.com/redisbatch/redisbatch/internal/testing/faultnet"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

func TestMain(m *testing.M) { rig.Main(m) }

// sized returns how much work a test should do, with and without -short.
func sized(full, short int) int {
	if testing.Short() {
		return short
	}
	return full
}

const (
	// deadline is the latency budget of the service that the tests stand for.
	deadline = 200 * time.Millisecond
	// promptly is far below go-redis's 5 s timeouts. Like deadline, it is for virtual time.
	promptly = 2 * time.Second
	// patiently bounds a wait on the wall clock, so that only a hang exceeds it.
	patiently = time.Minute
	// midReply is an offset inside the first value of a reply. A cut there costs a
	// read an attempt, and one before any reply does not.
	midReply = 8
)

type tweak = func(*redis.ClusterOptions)

// A fixture is a Client on a cluster, with faults between the two.
type fixture struct {
	rig.Batch
	t          *testing.T
	way        rig.Way
	cluster    rig.Cluster          // nil for a single server
	rdb        *redis.ClusterClient // another client with default options, to look at the data with
	net        *faultnet.Dialer     // nil unless made by newFaultyFixture
	goroutines func() int           // that the library runs for this test
}

func newFixture(t *testing.T, way rig.Way, cluster rig.Cluster, opts *redisbatch.Options, tweaks ...tweak) *fixture {
	t.Helper()
	f := fixtureOf(t, way, way.Cluster(t, cluster.Addrs(), opts, append([]tweak{via(cluster)}, tweaks...)...))
	f.cluster, f.rdb = cluster, rig.Client(t, cluster.Addrs(), via(cluster))
	return f
}

// via is a tweak that reaches cluster. Sockets are left to go-redis's own Dialer,
// which knows TLS.
func via(cluster rig.Cluster) tweak {
	if fake, ok := cluster.(*clustertest.Cluster); ok && fake.Network() != nil {
		return rig.Via(fake.Dial)
	}
	return func(*redis.ClusterOptions) {}
}

// newSingleFixture is newFixture for a server that is not a cluster node.
func newSingleFixture(t *testing.T, way rig.Way, addr string, opts *redisbatch.Options, tweaks ...tweak) *fixture {
	t.Helper()
	return fixtureOf(t, way, way.Single(t, addr, opts, tweaks...))
}

func fixtureOf(t *testing.T, way rig.Way, batch rig.Batch) *fixture {
	return &fixture{Batch: batch, t: t, way: way, goroutines: rig.OwnGoroutines(t)}
}

func newFaultyFixture(t *testing.T, way rig.Way, cluster rig.Cluster, opts *redisbatch.Options, tweaks ...tweak) *fixture {
	t.Helper()
	net := &faultnet.Dialer{Base: cluster.Dial}
	f := newFixture(t, way, cluster, opts, append(tweaks, func(o *redis.ClusterOptions) { o.Dialer = net.Dial })...)
	f.net = net
	return f
}

// eachCluster runs test each way, on the in-process cluster and on real servers.
func eachCluster(t *testing.T, test func(t *testing.T, way rig.Way, cluster rig.Cluster)) {
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		rig.Each(t, func(t *testing.T, cluster rig.Cluster) { test(t, way, cluster) })
	})
}

// each is eachCluster with default options.
func each(t *testing.T, test func(t *testing.T, f *fixture)) {
	eachCluster(t, func(t *testing.T, way rig.Way, cluster rig.Cluster) { test(t, newFixture(t, way, cluster, nil)) })
}

// eachStill is eachCluster for a test that counts commands or exchanges, or that cuts
// the next reply. See [rig.EachStill].
func eachStill(t *testing.T, test func(t *testing.T, way rig.Way, cluster rig.Cluster)) {
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		rig.EachStill(t, func(t *testing.T, cluster rig.Cluster) { test(t, way, cluster) })
	})
}

// sampled is each for a costly test: Open meets real servers, and New the in-process cluster.
func sampled(t *testing.T, test func(t *testing.T, f *fixture)) {
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		if way == rig.Open {
			t.Run("real", func(t *testing.T) { test(t, newFixture(t, way, rig.SharedReal(t), nil)) })
		} else {
			t.Run("fake", func(t *testing.T) { test(t, newFixture(t, way, rig.Fake(t, 3), nil)) })
		}
	})
}

// virtual is [rig.Virtual] with default options, and with faults to be had from
// f.net. For other options, call newFixture or newFaultyFixture inside rig.Virtual.
func virtual(t *testing.T, test func(t *testing.T, f *fixture)) {
	rig.Virtual(t, func(t *testing.T, way rig.Way, cluster *clustertest.Cluster) {
		test(t, newFaultyFixture(t, way, cluster, nil))
	})
}

// eachWayInBubble runs test each way in virtual time, where rig.Fake and
// startScripted put their servers in memory.
func eachWayInBubble(t *testing.T, test func(t *testing.T, way rig.Way)) {
	rig.EachWay(t, func(t *testing.T, way rig.Way) { rig.Bubble(t, func(t *testing.T) { test(t, way) }) })
}

// runInBubble is t.Run in virtual time.
func runInBubble(t *testing.T, name string, test func(t *testing.T)) {
	t.Run(name, func(t *testing.T) { rig.Bubble(t, test) })
}

func (f *fixture) addr(node int) string { return f.cluster.Addrs()[node] }

// store puts each key with valueOf(key), and waits until the Client is idle.
func (f *fixture) store(keys ...string) {
	f.t.Helper()
	_, err := f.PutMany(f.t.Context(), itemsOf(keys, 0))
	require.NoError(f.t, err)
	f.awaitIdle()
}

// awaitIdle waits for the background work that this test's calls have started.
func (f *fixture) awaitIdle() {
	f.t.Helper()
	require.True(f.t, rig.Eventually(func() bool { return f.goroutines() == 0 }), "the Client still runs goroutines")
}

// awaitNoGoroutines waits until the library runs nothing at all, so it is not
// for parallel tests.
func awaitNoGoroutines(t *testing.T) {
	t.Helper()
	require.True(t, rig.Eventually(func() bool { return rig.Goroutines() == 0 }), "the library still runs goroutines")
}

// do runs ops, none of which may fail.
func (f *fixture) do(ops ...redisbatch.Op) []redisbatch.Result {
	f.t.Helper()
	results, err := f.Do(f.t.Context(), ops)
	require.NoError(f.t, err)
	return results
}

// requireHits reads keys and expects what store put.
func (f *fixture) requireHits(keys ...string) {
	f.t.Helper()
	results, err := f.GetMany(f.t.Context(), keys)
	require.NoError(f.t, err)
	requireValues(f.t, keys, results)
}

// total sums a count over the first three nodes.
func total(count func(node int, name string) int, name string) int {
	return count(0, name) + count(1, name) + count(2, name)
}

func keysOf(prefix string, n int) []string {
	keys := make([]string, n)
	for i := range keys {
		keys[i] = fmt.Sprint(prefix, i)
	}
	return keys
}

func valueOf(key string) []byte { return []byte("value of " + key) }

func itemsOf(keys []string, ttl time.Duration) []redisbatch.Item {
	items := make([]redisbatch.Item, len(keys))
	for i, key := range keys {
		items[i] = redisbatch.Item{Key: key, Value: valueOf(key), TTL: ttl}
	}
	return items
}

func statuses(results []redisbatch.Result) []redisbatch.Status {
	all := make([]redisbatch.Status, len(results))
	for i, result := range results {
		all[i] = result.Status
	}
	return all
}

func requireAll(t *testing.T, want redisbatch.Status, results []redisbatch.Result) {
	t.Helper()
	require.NotEmpty(t, results)
	if i := slices.IndexFunc(results, func(r redisbatch.Result) bool {
		return r.Status != want || (r.Err != nil) != (want == redisbatch.Failed || want == redisbatch.Unknown)
	}); i >= 0 {
		require.Failf(t, "wrong result", "item %d is %v (%v), want %v", i, results[i].Status, results[i].Err, want)
	}
}

func requireValues(t *testing.T, keys []string, results []redisbatch.Result) {
	t.Helper()
	require.Len(t, results, len(keys))
	requireAll(t, redisbatch.OK, results)
	for i, key := range keys {
		if !slices.Equal(valueOf(key), results[i].Value) {
			require.Failf(t, "wrong value", "item %d (%s) has %q", i, key, results[i].Value)
		}
	}
}

func within(t *testing.T, d time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), d)
	t.Cleanup(cancel)
	return ctx
}

// exchangeLog records what the Exchange hook is told.
type exchangeLog struct {
	mu  sync.Mutex
	all []redisbatch.ExchangeInfo
}

func (l *exchangeLog) hooks() redisbatch.Hooks {
	return redisbatch.Hooks{Exchange: func(_ context.Context, info redisbatch.ExchangeInfo) {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.all = append(l.all, info)
	}}
}

// take returns the exchanges since it was last called.
func (l *exchangeLog) take() []redisbatch.ExchangeInfo {
	l.mu.Lock()
	defer l.mu.Unlock()
	all := l.all
	l.all = nil
	return all
}

type contextKey struct{}
