package behaviour

import (
	"context"
	"errors"
	"net"
	"os"
	"runtime"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"
	"weak"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/clustertest"
	"github.com/redisbatch/redisbatch/internal/testing/faultnet"
	"github.com/redisbatch/redisbatch/internal/testing/realcluster"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

// These tests pin what New needs from go-redis, and what it promises to its users.

// pipelineHook is a go-redis hook around the pipelines of a batch, and no others.
type pipelineHook func(ctx context.Context, cmds []redis.Cmder, next redis.ProcessPipelineHook) error

func (pipelineHook) DialHook(next redis.DialHook) redis.DialHook          { return next }
func (pipelineHook) ProcessHook(next redis.ProcessHook) redis.ProcessHook { return next }
func (h pipelineHook) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return func(ctx context.Context, cmds []redis.Cmder) error {
		if !slices.ContainsFunc(cmds, carriesItems) {
			return next(ctx, cmds)
		}
		return h(ctx, cmds, next)
	}
}

// hookNodes must come before the fixture's first call.
func (f *fixture) hookNodes(hook pipelineHook) {
	f.Borrowed.(*redis.ClusterClient).OnNewNode(func(node *redis.Client) { node.AddHook(hook) })
}

func carriesItems(cmd redis.Cmder) bool {
	return !slices.Contains([]string{"hello", "auth", "client", "select", "readonly", "readwrite", "ping", "cluster"}, cmd.Name())
}

// borrow returns a Client from New on rdb, and closes rdb when t ends.
func borrow(t *testing.T, rdb redis.UniversalClient, opts *redisbatch.Options) *fixture {
	t.Helper()
	t.Cleanup(func() { _ = rdb.Close() })
	client, err := redisbatch.New(rdb, opts)
	require.NoError(t, err)
	return fixtureOf(t, rig.New, rig.Batch{Client: client, Borrowed: rdb})
}

func TestNewShowsNodeHooksTheCommandsAndALoneCallersValues(t *testing.T) {
	f := newFixture(t, rig.New, clustertest.Run(t, 3), nil)
	var seen []string
	f.hookNodes(func(ctx context.Context, cmds []redis.Cmder, next redis.ProcessPipelineHook) error {
		assert.Equal(t, "traced", ctx.Value(contextKey{}))
		assert.Nil(t, ctx.Done())
		err := next(ctx, cmds)
		seen = append(seen, cmds[0].Name(), cmds[0].FullName())
		return err
	})
	_, err := f.PutMany(context.WithValue(t.Context(), contextKey{}, "traced"), []redisbatch.Item{{Key: "key"}})
	require.NoError(t, err)
	assert.Equal(t, []string{"set", "set"}, seen)
}

func runAgainOnError(ctx context.Context, cmds []redis.Cmder, next redis.ProcessPipelineHook) error {
	if next(ctx, cmds) == nil {
		return nil
	}
	return next(ctx, cmds)
}

func TestNewRepeatsNoWriteWhenAHookRunsAFailedPipelineAgain(t *testing.T) {
	rig.Bubble(t, func(t *testing.T) {
		cluster := rig.Fake(t, 3)
		f := newFaultyFixture(t, rig.New, cluster, nil)
		f.hookNodes(runAgainOnError)
		f.store("{t}warm")
		cluster.ResetCounts()
		f.net.CutAfterRead(f.addr(cluster.NodeOf("t")), len("+OK\r\n"))

		results, _ := f.Do(t.Context(), []redisbatch.Op{redisbatch.PutIfAbsent("{t}a", nil, 0), redisbatch.PutIfAbsent("{t}b", nil, 0)})
		assert.Equal(t, []redisbatch.Status{redisbatch.OK, redisbatch.Unknown}, statuses(results))
		assert.Equal(t, 2, total(cluster.CommandCount, "set"))
	})
}

// stallAfter times out once, after so many bytes, and then goes on. Negative means never.
func stallAfter(untilStall *atomic.Int64) faultnet.Tap {
	return faultnet.Tap{Read: func(conn net.Conn, p []byte) (int, error) {
		left := untilStall.Load()
		if left < 0 {
			return conn.Read(p)
		}
		n, err := 0, os.ErrDeadlineExceeded
		if left > 0 {
			n, err = conn.Read(p[:min(int64(len(p)), left)])
		}
		untilStall.Add(-int64(max(n, 1)))
		return n, err
	}}
}

func TestNewLeavesNoReplyForALaterCallAfterATimeoutAtAnyByte(t *testing.T) {
	rig.Bubble(t, func(t *testing.T) {
		var untilStall atomic.Int64
		untilStall.Store(-1)
		rdb := redis.NewClient(&redis.Options{
			Addr: rig.Fake(t, 1).Addrs()[0], Protocol: rig.Protocol(), PipelineReadBufferSize: 64,
			Dialer: stallAfter(&untilStall).Around(rig.Dial),
		})
		f := borrow(t, rdb, &redisbatch.Options{MaxAttempts: 1})
		values := map[string]string{"{t}short": "-secret\n", "{t}long": strings.Repeat("+secret\r\n", 10), "{t}next": "next"}
		for key, value := range values {
			f.do(redisbatch.Put(key, []byte(value), 0))
		}

		for _, steps := range [][]step{
			{{name: "Get", key: "{t}short"}}, {{name: "Get", key: "{t}long"}},
			{{name: "Get", key: "{t}short"}, {name: "Get", key: "{t}long"}},
			{{name: "GetWithTTL", key: "{t}short"}, {name: "GetWithTTL", key: "{t}long"}},
		} {
			for offset := int64(0); ; offset++ {
				untilStall.Store(offset)
				results, err := f.Do(t.Context(), opsOf(steps))
				stalled := untilStall.Swap(-1) < 0
				if err != nil {
					require.ErrorIs(t, err, os.ErrDeadlineExceeded)
				}
				for i, result := range results {
					require.True(t, result.Status == redisbatch.Failed || string(result.Value) == values[steps[i].key])
				}
				require.Equal(t, "next", string(f.do(redisbatch.Get("{t}next"))[0].Value), "offset %d", offset)
				if !stalled {
					break
				}
			}
		}
	})
}

type unhashableError []string

func (unhashableError) Error() string { return "refused by a hook" }

func TestNewFailsTheItemsOfAPipelineThatAHookSwallows(t *testing.T) {
	for want, err := range map[string]error{"refused by a hook": unhashableError{}, "without its replies": nil} {
		f := newFixture(t, rig.New, clustertest.Run(t, 3), &redisbatch.Options{RetryBackoff: time.Millisecond})
		f.hookNodes(func(context.Context, []redis.Cmder, redis.ProcessPipelineHook) error { return err })
		results, err := f.Do(t.Context(), []redisbatch.Op{redisbatch.Put("{t}a", nil, 0), redisbatch.Get("{t}b")})
		assert.ErrorContains(t, err, want)
		requireAll(t, redisbatch.Failed, results)
	}
}

func TestNewDropsAConnectionToAServerThatBecameAReplica(t *testing.T) {
	servers := []*realcluster.Server{startStandalone(t), startStandalone(t)}
	var primary atomic.Int32 // as a DNS name would lead to it
	rdb := redis.NewClient(&redis.Options{Protocol: rig.Protocol(), Dialer: func(ctx context.Context, network, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, network, servers[primary.Load()].Addr())
	}})
	rdb.AddHook(pipelineHook(runAgainOnError))
	f := borrow(t, rdb, &redisbatch.Options{RetryBackoff: time.Millisecond})
	f.store("before")

	host, port, err := net.SplitHostPort(servers[1].Addr())
	require.NoError(t, errors.Join(err, servers[0].Admin().Do(t.Context(), "replicaof", host, port).Err()))
	primary.Store(1)
	requireAll(t, redisbatch.OK, f.do(redisbatch.PutIfAbsent("after", valueOf("after"), 0)))
	assert.Equal(t, string(valueOf("after")), servers[1].Admin().Get(t.Context(), "after").Val())
}

func TestNewOnAPlainClientOfAClusterNodeSaysWhatToUse(t *testing.T) {
	rig.Each(t, func(t *testing.T, cluster rig.Cluster) {
		f := newFixture(t, rig.New, cluster, nil)
		rdb := redis.NewClient(&redis.Options{Addr: f.addr(0), Protocol: rig.Protocol()})
		t.Cleanup(func() { _ = rdb.Close() })
		client, err := redisbatch.New(rdb, nil)
		require.NoError(t, err)
		for _, keys := range [][]string{rig.KeysOn(f.cluster, 1, 100, "key:"), rig.KeysOn(f.cluster, 2, 1, "key:")} {
			results, err := client.GetMany(t.Context(), keys)
			require.ErrorContains(t, err, "use a redis.ClusterClient")
			assert.False(t, redisbatch.Retryable(err))
			requireAll(t, redisbatch.Failed, results)
		}
	})
}

func TestNewOnAWarmClientWorksBesideAFrozenNode(t *testing.T) {
	rig.Bubble(t, func(t *testing.T) {
		cluster := rig.Fake(t, 3)
		f := newFixture(t, rig.New, cluster, nil)
		keys := rig.KeysOn(f.cluster, 1, 10, "key:")
		f.store(keys...)
		require.NoError(t, f.cluster.Freeze(0))
		fresh, err := redisbatch.New(f.Borrowed, nil)
		require.NoError(t, err)
		results, err := fresh.GetMany(within(t, promptly), keys)
		require.NoError(t, err)
		requireValues(t, keys, results)
	})
}

func TestNewFollowsACustomLayoutAsSoonAsGoRedisHasIt(t *testing.T) {
	servers := []*clustertest.Cluster{clustertest.Run(t, 1), clustertest.Run(t, 1)} // neither ever redirects
	var current atomic.Int32
	f := newFixture(t, rig.New, servers[0], nil, func(o *redis.ClusterOptions) {
		o.ClusterSlots = allSlotsOn(func() string { return servers[current.Load()].Addrs()[0] })
	})
	f.store("a")

	current.Store(1)
	require.NoError(t, f.Borrowed.(*redis.ClusterClient).ForEachMaster(t.Context(), func(context.Context, *redis.Client) error { return nil })) // it reloads
	requireAll(t, redisbatch.NotFound, f.do(redisbatch.Get("a")))
}

func TestNewIsNotKeptAliveByTheGoRedisClient(t *testing.T) {
	rdb := rig.Client(t, clustertest.Run(t, 3).Addrs())
	var log exchangeLog // stands for all that the Client holds
	client, err := redisbatch.New(rdb, &redisbatch.Options{Hooks: log.hooks()})
	require.NoError(t, err)
	_, err = client.GetMany(t.Context(), keysOf("key:", 10))
	require.NoError(t, err)
	dropped := weak.Make(&log)
	require.Eventually(t, func() bool {
		runtime.GC()
		return dropped.Value() == nil
	}, patiently, 50*time.Millisecond)
}

func TestNewOnASentinelClientFollowsAFailover(t *testing.T) {
	t.Parallel()
	rig.RequireServer(t)
	group, err := realcluster.StartSentinel()
	require.NoError(t, err)
	t.Cleanup(group.Close)
	rdb := redis.NewFailoverClient(&redis.FailoverOptions{
		MasterName: realcluster.MasterName, SentinelAddrs: group.Addrs(), Protocol: rig.Protocol(),
	})
	t.Cleanup(func() { _ = rdb.Close() })
	client, err := redisbatch.New(rdb, nil)
	require.NoError(t, err)
	checkAgainstModel(t, client, rig.Seed(t), "before:", func(int) {})

	require.NoError(t, group.Primary().Stop())
	require.NoError(t, group.Failover())
	checkAgainstModel(t, client, rig.Seed(t), "after:", func(int) {})
}

func TestNewLetsACallerLeaveASharedPipelineBeforeItIsSent(t *testing.T) {
	rig.Bubble(t, func(t *testing.T) {
		cluster := rig.Fake(t, 1)
		f := newFixture(t, rig.New, cluster, nil)
		var shared atomic.Bool
		passenger := make(chan string, 1) // a key of the first shared pipeline, which is held
		held, release := context.WithCancel(t.Context())
		f.hookNodes(func(ctx context.Context, cmds []redis.Cmder, next redis.ProcessPipelineHook) error {
			if len(cmds) > 1 && cmds[0].Name() == "set" {
				assert.Nil(t, ctx.Value(contextKey{}), "a shared pipeline has no caller's context")
				if !shared.Swap(true) {
					passenger <- strings.TrimPrefix(cmds[1].String(), "set ") // Args would count it as sent
					<-held.Done()
				}
			}
			return next(ctx, cmds)
		})
		f.store("warm")
		require.NoError(t, cluster.Freeze(0))
		keys, traced := keysOf("key:", 30), context.WithValue(t.Context(), contextKey{}, "traced")
		cancels, returned := map[string]context.CancelFunc{}, map[string]chan []redisbatch.Result{}
		for _, key := range keys {
			ctx, cancel := context.WithCancel(traced)
			defer cancel()
			done := make(chan []redisbatch.Result, 1)
			cancels[key], returned[key] = cancel, done
			go func() {
				results, _ := f.PutMany(ctx, itemsOf([]string{key}, 0))
				done <- results
			}()
			time.Sleep(5 * time.Millisecond)
		}

		require.NoError(t, cluster.Resume(0))
		time.Sleep(settleTime)
		require.Len(t, passenger, 1, "no pipeline was shared")
		leaver := <-passenger
		require.Contains(t, keys, leaver)
		cancels[leaver]()
		requireAll(t, redisbatch.Failed, <-returned[leaver])
		release()

		stayed := slices.DeleteFunc(keys, func(key string) bool { return key == leaver })
		for _, key := range stayed {
			requireAll(t, redisbatch.OK, <-returned[key])
		}
		f.requireHits(stayed...)
		requireAll(t, redisbatch.NotFound, f.do(redisbatch.Get(leaver)))
	})
}
