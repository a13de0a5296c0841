package redisbatch

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch/internal/faultnet"
	"github.com/redisbatch/redisbatch/internal/rig"
)

func TestMain(m *testing.M) { rig.Main(m) }

const (
	// deadline is the latency budget of the service that the tests stand for.
	deadline = 200 * time.Millisecond
	// promptly is far below go-redis's 5 s timeouts, and far above scheduling noise.
	promptly = 2 * time.Second
)

type tweak = func(*redis.ClusterOptions)

// A fixture is a Client on a cluster, with faults between the two.
type fixture struct {
	*Client
	t       *testing.T
	cluster rig.Cluster
	rdb     *redis.ClusterClient
	net     *faultnet.Dialer // nil unless made by newFaultyFixture
}

func newFixture(t *testing.T, cluster rig.Cluster, opts *Options, tweaks ...tweak) *fixture {
	t.Helper()
	rdb := rig.Client(t, cluster.Addrs(), tweaks...)
	client, err := New(rdb, opts)
	require.NoError(t, err)
	return &fixture{Client: client, t: t, cluster: cluster, rdb: rdb}
}

func newFaultyFixture(t *testing.T, cluster rig.Cluster, opts *Options, tweaks ...tweak) *fixture {
	t.Helper()
	net := new(faultnet.Dialer)
	f := newFixture(t, cluster, opts, append(tweaks, func(o *redis.ClusterOptions) { o.Dialer = net.Dial })...)
	f.net = net
	return f
}

// each runs test with default options on the in-process cluster and on real servers.
func each(t *testing.T, test func(t *testing.T, f *fixture)) {
	rig.Each(t, func(t *testing.T, cluster rig.Cluster) { test(t, newFixture(t, cluster, nil)) })
}

func (f *fixture) addr(node int) string { return f.cluster.Addrs()[node] }

// store puts each key with valueOf(key), and waits until the Client is idle.
func (f *fixture) store(keys ...string) {
	f.t.Helper()
	_, err := f.PutMany(f.t.Context(), itemsOf(keys, 0))
	require.NoError(f.t, err)
	f.awaitIdle()
}

func (f *fixture) awaitIdle() {
	f.t.Helper()
	require.Eventually(f.t, func() bool {
		f.topology.mu.Lock()
		defer f.topology.mu.Unlock()
		for _, n := range f.topology.nodes {
			if n.busy() || n.probed.Load() {
				return false
			}
		}
		return f.topology.running == nil && f.topology.census == nil
	}, 15*time.Second, time.Millisecond)
}

// do runs ops, none of which may fail.
func (f *fixture) do(ops ...Op) []Result {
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

func itemsOf(keys []string, ttl time.Duration) []Item {
	items := make([]Item, len(keys))
	for i, key := range keys {
		items[i] = Item{Key: key, Value: valueOf(key), TTL: ttl}
	}
	return items
}

func statuses(results []Result) []Status {
	all := make([]Status, len(results))
	for i, result := range results {
		all[i] = result.Status
	}
	return all
}

func requireAll(t *testing.T, want Status, results []Result) {
	t.Helper()
	require.NotEmpty(t, results)
	if i := slices.IndexFunc(results, func(r Result) bool {
		return r.Status != want || (r.Err != nil) != (want == Failed || want == Unknown)
	}); i >= 0 {
		require.Failf(t, "wrong result", "item %d is %v (%v), want %v", i, results[i].Status, results[i].Err, want)
	}
}

func requireValues(t *testing.T, keys []string, results []Result) {
	t.Helper()
	require.Len(t, results, len(keys))
	requireAll(t, OK, results)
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
	all []ExchangeInfo
}

func (l *exchangeLog) hooks() Hooks {
	return Hooks{Exchange: func(_ context.Context, info ExchangeInfo) {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.all = append(l.all, info)
	}}
}

// take returns the exchanges since it was last called.
func (l *exchangeLog) take() []ExchangeInfo {
	l.mu.Lock()
	defer l.mu.Unlock()
	all := l.all
	l.all = nil
	return all
}

// pipelineHook is a go-redis hook around the pipelines of a batch, and no others.
type pipelineHook func(ctx context.Context, cmds []redis.Cmder, next redis.ProcessPipelineHook) error

func (pipelineHook) DialHook(next redis.DialHook) redis.DialHook          { return next }
func (pipelineHook) ProcessHook(next redis.ProcessHook) redis.ProcessHook { return next }
func (h pipelineHook) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return func(ctx context.Context, cmds []redis.Cmder) error {
		if _, ours := cmds[0].(*command); !ours {
			return next(ctx, cmds)
		}
		return h(ctx, cmds, next)
	}
}

// hookNodes must come before the fixture's first call.
func (f *fixture) hookNodes(hook pipelineHook) {
	f.rdb.OnNewNode(func(node *redis.Client) { node.AddHook(hook) })
}
