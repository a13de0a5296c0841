package behaviour

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/clustertest"
	"github.com/redisbatch/redisbatch/internal/testing/realcluster"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

// These tests run New on go-redis as services set it up.

func plainClient(addr string) *redis.Client {
	return redis.NewClient(&redis.Options{Addr: addr, Protocol: rig.Protocol()})
}

func TestNewGivesHooksOrdinaryArgumentsToKeep(t *testing.T) {
	rig.Bubble(t, func(t *testing.T) {
		f := newFixture(t, rig.New, rig.Fake(t, 1), nil)
		var kept [][]any
		f.hookNodes(func(ctx context.Context, cmds []redis.Cmder, next redis.ProcessPipelineHook) error {
			for _, cmd := range cmds {
				assert.IsType(t, "", cmd.Args()[1])
				assert.Contains(t, cmd.String(), fmt.Sprint(cmd.Args()[1]))
				kept = append(kept, cmd.Args())
			}
			return next(ctx, cmds)
		})
		keys := keysOf("key:", 20)
		for _, key := range keys {
			f.store(key)
		}
		f.requireHits(keys...)

		require.Len(t, kept, 2*len(keys))
		for i, key := range keys {
			assert.Equal(t, []any{"set", key, string(valueOf(key))}, kept[i], "a later call has reused the slice or the bytes")
		}
	})
}

func TestNewLetsAHookRewriteKeys(t *testing.T) {
	server := miniredis.RunT(t)
	rdb := plainClient(server.Addr())
	rdb.AddHook(pipelineHook(func(ctx context.Context, cmds []redis.Cmder, next redis.ProcessPipelineHook) error {
		for _, cmd := range cmds {
			cmd.Args()[1] = "app:" + cmd.Args()[1].(string)
		}
		return next(ctx, cmds)
	}))
	f := borrow(t, rdb, nil)
	for _, key := range []string{"a", "b"} {
		f.store(key)
		f.requireHits(key)
		server.CheckGet(t, "app:"+key, string(valueOf(key)))
	}
	assert.Equal(t, []string{"app:a", "app:b"}, server.Keys())
}

// A tripwire panics while it is armed.
type tripwire struct {
	armed atomic.Bool
	trips atomic.Int32
}

func (w *tripwire) touch() {
	if w.armed.Load() {
		w.trips.Add(1)
		panic("tripwire")
	}
}

// checkPanic expects the panic to fail a call's items truthfully or to reach its
// caller, and the Client to work again once the panics stop.
func checkPanic(t *testing.T, f *fixture, wire *tripwire) {
	keys := keysOf("key:", 30)
	var results []redisbatch.Result
	wire.armed.Store(true)
	func() {
		defer func() {
			if recovered := recover(); recovered != nil {
				assert.Equal(t, "tripwire", recovered)
			}
		}()
		results, _ = f.PutMany(within(t, promptly), itemsOf(keys, 0))
	}()
	wire.armed.Store(false)
	require.Positive(t, wire.trips.Load())
	for i, result := range results {
		if stored := f.rdb.Exists(t.Context(), keys[i]).Val() == 1; result.Status != redisbatch.Unknown {
			require.Equal(t, stored, result.Status == redisbatch.OK, "item %d is %v", i, result.Status)
		}
		if result.Err != nil {
			require.ErrorContains(t, result.Err, "tripwire")
		}
	}

	require.EventuallyWithT(t, func(c *assert.CollectT) {
		_, err := f.PutMany(within(t, promptly), itemsOf(keys, 0))
		assert.NoError(c, err)
	}, 5*time.Second, 20*time.Millisecond)
	f.requireHits(keys...)
}

// commandHook is a go-redis hook before single commands, such as CLUSTER SLOTS.
type commandHook func()

func (commandHook) DialHook(next redis.DialHook) redis.DialHook { return next }
func (commandHook) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return next
}
func (h commandHook) ProcessHook(next redis.ProcessHook) redis.ProcessHook {
	return func(ctx context.Context, cmd redis.Cmder) error {
		h()
		return next(ctx, cmd)
	}
}

func TestNewSurvivesAGoRedisHookThatPanics(t *testing.T) {
	var wire tripwire
	for name, hook := range map[string]redis.Hook{
		"before a pipeline": pipelineHook(func(ctx context.Context, cmds []redis.Cmder, next redis.ProcessPipelineHook) error {
			wire.touch()
			return next(ctx, cmds)
		}),
		"after a pipeline": pipelineHook(func(ctx context.Context, cmds []redis.Cmder, next redis.ProcessPipelineHook) error {
			defer wire.touch()
			return next(ctx, cmds)
		}),
	} {
		runInBubble(t, name, func(t *testing.T) {
			wire.trips.Store(0)
			f := newFixture(t, rig.New, rig.Fake(t, 3), &redisbatch.Options{RetryBackoff: time.Millisecond})
			f.Borrowed.(*redis.ClusterClient).OnNewNode(func(node *redis.Client) { node.AddHook(hook) })
			checkPanic(t, f, &wire)
		})
	}
}

func TestNewSurvivesAHookThatPanicsWhenItAsksForTheLayout(t *testing.T) {
	t.Parallel()
	f := newFixture(t, rig.New, clustertest.Run(t, 3), nil)
	var armed atomic.Bool
	f.Borrowed.(*redis.ClusterClient).OnNewNode(func(node *redis.Client) {
		node.AddHook(commandHook(func() {
			if armed.Swap(false) {
				panic("once")
			}
		}))
	})
	keys := keysOf("key:", 30)
	f.store(keys...)

	armed.Store(true)
	_, err := f.MineTags(t.Context(), "%d", 1)
	assert.NoError(t, err, "another node tells it")
	assert.False(t, armed.Load())
	f.requireHits(keys...)
}

func TestNewFailsAWriteWhoseDialIsRefusedAndTriesAgain(t *testing.T) {
	for name, setUp := range map[string]func(*redis.Options) *redis.Client{
		"a hook reads Args": func(o *redis.Options) *redis.Client {
			rdb := redis.NewClient(o)
			rdb.AddHook(pipelineHook(func(ctx context.Context, cmds []redis.Cmder, next redis.ProcessPipelineHook) error {
				assert.NotEmpty(t, cmds[0].Args())
				return next(ctx, cmds)
			}))
			return rdb
		},
		"ClientSideCacheConfig": func(o *redis.Options) *redis.Client {
			o.Protocol, o.ClientSideCacheConfig = 3, &redis.ClientSideCacheConfig{}
			return redis.NewClient(o)
		},
	} {
		t.Run(name, func(t *testing.T) {
			var log exchangeLog
			rdb := setUp(&redis.Options{Addr: "down.invalid:1", Protocol: rig.Protocol(), Dialer: dialOnly(nil), DialerRetries: 1})
			f := borrow(t, rdb, &redisbatch.Options{RetryBackoff: time.Millisecond, Hooks: log.hooks()})
			results, err := f.PutMany(t.Context(), itemsOf(keysOf("key:", 3), 0))
			require.ErrorIs(t, err, syscall.ECONNREFUSED)
			requireAll(t, redisbatch.Failed, results)
			exchanges := log.take()
			require.Len(t, exchanges, 2)
			assert.Equal(t, 2, exchanges[1].Attempt)
		})
	}
}

// A limiter refuses as many times as it has been told to.
type limiter struct {
	refusals atomic.Int32
	err      error
}

func (l *limiter) ReportResult(error) {}
func (l *limiter) Allow() error {
	if l.refusals.Add(-1) >= 0 {
		return l.err
	}
	return nil
}

func TestNewDoesNotTakeALocalRefusalForADeadNode(t *testing.T) {
	rig.Bubble(t, func(t *testing.T) {
		keys := keysOf("key:", sized(30_000, 10_000))
		for _, refusal := range []error{errors.New("over the limit"), redis.ErrPoolExhausted, redis.ErrPoolTimeout} {
			l := &limiter{err: refusal}
			rdb := redis.NewClient(&redis.Options{Addr: startScripted(t, misses).addr, Dialer: rig.Dial, Limiter: l})
			f := borrow(t, rdb, &redisbatch.Options{MaxAttempts: 1})
			f.do(redisbatch.Get("warm"))
			f.awaitIdle()

			l.refusals.Store(2)
			_, err := f.GetMany(t.Context(), keys)
			var batchErr *redisbatch.BatchError
			require.ErrorAs(t, err, &batchErr)
			assert.ErrorIs(t, err, refusal)
			assert.LessOrEqual(t, batchErr.Failed, 2*1024)
		}
	})
}

func TestNewReportsAClosedNodeClientAsRetryable(t *testing.T) {
	t.Parallel()
	cluster := rig.Real(t, realcluster.Config{Primaries: 1})
	leaver, err := cluster.AddPrimary()
	require.NoError(t, errors.Join(err, cluster.MoveSlot(redisbatch.Slot("a"), leaver)))
	f := newFixture(t, rig.New, cluster, &redisbatch.Options{MaxAttempts: 1}, func(o *redis.ClusterOptions) { o.Addrs = o.Addrs[:1] })
	f.store("a")
	rdb := f.Borrowed.(*redis.ClusterClient)
	node, err := rdb.MasterForKey(t.Context(), "a")
	require.NoError(t, errors.Join(err, cluster.MoveSlot(redisbatch.Slot("a"), 0)))
	id := cluster.Admin(leaver).ClusterMyID(t.Context()).Val()
	require.NoError(t, errors.Join(cluster.Stop(leaver), cluster.Admin(0).ClusterForget(t.Context(), id).Err()))
	// go-redis reloads its table, and a minute later would close the node's client.
	require.NoError(t, rdb.ForEachMaster(t.Context(), func(context.Context, *redis.Client) error { return nil }))
	require.NoError(t, node.Close())

	results, err := f.PutMany(t.Context(), itemsOf([]string{"a"}, 0))
	requireAll(t, redisbatch.Failed, results)
	assert.True(t, redisbatch.Retryable(err), err)
}

func TestNewLeavesClosingToGoRedis(t *testing.T) {
	f := newFixture(t, rig.New, clustertest.Run(t, 3), nil)
	f.store("a")
	require.NoError(t, f.Close())
	f.requireHits("a")
	assert.NoError(t, f.Borrowed.Ping(t.Context()).Err())
}
