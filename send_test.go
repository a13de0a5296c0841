package redisbatch

import (
	"context"
	"errors"
	"io"
	"net"
	"os"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch/clustertest"
	"github.com/redisbatch/redisbatch/internal/realcluster"
	"github.com/redisbatch/redisbatch/internal/rig"
)

// These tests pin what send.go needs from go-redis, together with
// TestAWriteWhoseReplyIsLostIsUnknownAndRanOnce and
// TestAWriteStillWaitingForAConnectionIsFailedAndNeverSent.

type contextKey struct{}

func TestNodeHooksSeeTheCommandsAndALoneCallersValues(t *testing.T) {
	f := newFixture(t, clustertest.Run(t, 3), nil)
	var seen []string
	f.hookNodes(func(ctx context.Context, cmds []redis.Cmder, next redis.ProcessPipelineHook) error {
		assert.Equal(t, "traced", ctx.Value(contextKey{}))
		assert.Nil(t, ctx.Done())
		err := next(ctx, cmds)
		seen = append(seen, cmds[0].Name(), cmds[0].FullName(), cmds[0].String(), *cmds[0].Args()[1].(*string))
		return err
	})
	_, err := f.PutMany(context.WithValue(t.Context(), contextKey{}, "traced"), []Item{{Key: "key"}})
	require.NoError(t, err)
	assert.Equal(t, []string{"set", "set", "set", "key"}, seen)
}

func runAgainOnError(ctx context.Context, cmds []redis.Cmder, next redis.ProcessPipelineHook) error {
	if next(ctx, cmds) == nil {
		return nil
	}
	return next(ctx, cmds)
}

func TestAHookThatRunsAFailedPipelineAgainRepeatsNoWrite(t *testing.T) {
	cluster := clustertest.Run(t, 3)
	f := newFaultyFixture(t, cluster, nil)
	f.hookNodes(runAgainOnError)
	f.store("{t}warm")
	cluster.ResetCounts()
	f.net.CutAfterRead(f.addr(cluster.NodeOf("t")), len("+OK\r\n"))

	results, _ := f.Do(t.Context(), []Op{PutIfAbsent("{t}a", nil, 0), PutIfAbsent("{t}b", nil, 0)})
	assert.Equal(t, []Status{OK, Unknown}, statuses(results))
	assert.Equal(t, 2, total(cluster.CommandCount, "set"))
}

// A stallingConn times out once, after a set number of bytes, and then goes on.
type stallingConn struct {
	net.Conn
	untilStall *atomic.Int64 // negative for never
}

func (c stallingConn) Read(p []byte) (int, error) {
	left := c.untilStall.Load()
	if left < 0 {
		return c.Conn.Read(p)
	}
	n, err := 0, os.ErrDeadlineExceeded
	if left > 0 {
		n, err = c.Conn.Read(p[:min(int64(len(p)), left)])
	}
	c.untilStall.Add(-int64(max(n, 1)))
	return n, err
}

func TestATimeoutAtAnyByteLeavesNoReplyForALaterCall(t *testing.T) {
	var untilStall atomic.Int64
	untilStall.Store(-1)
	rdb := redis.NewClient(&redis.Options{
		Addr: clustertest.Run(t, 1).Addrs()[0], Protocol: rig.Protocol(), PipelineReadBufferSize: 64,
		Dialer: func(ctx context.Context, network, addr string) (net.Conn, error) {
			conn, err := new(net.Dialer).DialContext(ctx, network, addr)
			return stallingConn{conn, &untilStall}, err
		},
	})
	t.Cleanup(func() { _ = rdb.Close() })
	client, err := New(rdb, &Options{MaxAttempts: 1})
	require.NoError(t, err)
	f := &fixture{Client: client, t: t}
	values := map[string]string{"{t}short": "-secret\n", "{t}long": strings.Repeat("+secret\r\n", 10), "{t}next": "next"}
	for key, value := range values {
		f.do(Put(key, []byte(value), 0))
	}

	for _, ops := range [][]Op{
		{Get("{t}short")}, {Get("{t}long")}, {Get("{t}short"), Get("{t}long")}, {GetWithTTL("{t}short"), GetWithTTL("{t}long")},
	} {
		for offset := int64(0); ; offset++ {
			untilStall.Store(offset)
			results, err := f.Do(t.Context(), ops)
			stalled := untilStall.Swap(-1) < 0
			if err != nil {
				require.ErrorIs(t, err, os.ErrDeadlineExceeded)
			}
			for i, result := range results {
				require.True(t, result.Status == Failed || string(result.Value) == values[ops[i].key])
			}
			require.Equal(t, "next", string(f.do(Get("{t}next"))[0].Value), "offset %d", offset)
			if !stalled {
				break
			}
		}
	}
}

func TestRepliesDecodeFromAnyReader(t *testing.T) {
	k := chunkExpecting(shapeValues)
	bodies := strings.NewReader("one\r\ntwo\r\n")
	for _, header := range []string{"*2\r\n", "$3\r\n", "$3\r\n"} {
		_, err := k.Write([]byte(header))
		if err == nil && header[0] == '$' {
			_, err = io.CopyN(&k.wire, bodies, 5)
		}
		require.NoError(t, err)
	}
	assert.Equal(t, []Result{{Status: OK, Value: []byte("one")}, {Status: OK, Value: []byte("two")}}, k.replies)
}

type unhashableError []string

func (unhashableError) Error() string { return "refused by a hook" }

func TestAHookThatSwallowsAPipelineFailsItsItems(t *testing.T) {
	for want, err := range map[string]error{"refused by a hook": unhashableError{}, "without its replies": nil} {
		f := newFixture(t, clustertest.Run(t, 3), &Options{RetryBackoff: time.Millisecond})
		f.hookNodes(func(context.Context, []redis.Cmder, redis.ProcessPipelineHook) error { return err })
		results, err := f.Do(t.Context(), []Op{Put("{t}a", nil, 0), Get("{t}b")})
		assert.ErrorContains(t, err, want)
		requireAll(t, Failed, results)
	}
}

func TestAConnectionToAServerThatBecameAReplicaIsDropped(t *testing.T) {
	rig.RequireServer(t)
	var servers [2]*realcluster.Server
	for i := range servers {
		server, err := realcluster.StartStandalone()
		require.NoError(t, err)
		t.Cleanup(server.Close)
		servers[i] = server
	}
	var primary atomic.Int32 // as a DNS name would lead to it
	rdb := redis.NewClient(&redis.Options{Protocol: rig.Protocol(), Dialer: func(ctx context.Context, network, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, network, servers[primary.Load()].Addr())
	}})
	t.Cleanup(func() { _ = rdb.Close() })
	rdb.AddHook(pipelineHook(runAgainOnError))
	client, err := New(rdb, &Options{RetryBackoff: time.Millisecond})
	require.NoError(t, err)
	f := &fixture{Client: client, t: t}
	f.store("before")

	host, port, err := net.SplitHostPort(servers[1].Addr())
	require.NoError(t, errors.Join(err, servers[0].Admin().Do(t.Context(), "replicaof", host, port).Err()))
	primary.Store(1)
	requireAll(t, OK, f.do(PutIfAbsent("after", valueOf("after"), 0)))
	assert.Equal(t, string(valueOf("after")), servers[1].Admin().Get(t.Context(), "after").Val())
}

func TestOtherGoRedisOptionsChangeNoAnswer(t *testing.T) {
	rig.Each(t, func(t *testing.T, cluster rig.Cluster) {
		seed := rig.Seed(t)
		layout := rig.Client(t, cluster.Addrs()).ClusterSlots(t.Context()).Val()
		for name, option := range map[string]tweak{
			"ContextTimeoutEnabled": func(o *redis.ClusterOptions) { o.ContextTimeoutEnabled = true },
			"MaxRedirects":          func(o *redis.ClusterOptions) { o.MaxRedirects = -1 },
			"RouteRandomly":         func(o *redis.ClusterOptions) { o.RouteRandomly = true },
			"tiny pools":            func(o *redis.ClusterOptions) { o.PoolSize, o.PipelinePoolSize = 1, 1 },
			"tiny buffers":          func(o *redis.ClusterOptions) { o.PipelineReadBufferSize, o.PipelineWriteBufferSize = 64, 64 },
			"ClientSideCacheConfig": func(o *redis.ClusterOptions) { o.ClientSideCacheConfig = &redis.ClientSideCacheConfig{} },
			"ClusterSlots": func(o *redis.ClusterOptions) {
				o.ClusterSlots = func(context.Context) ([]redis.ClusterSlot, error) { return layout, nil }
			},
		} {
			t.Run(name, func(t *testing.T) {
				checkAgainstModel(t, newFixture(t, cluster, nil, option).Client, seed, name, func(int) {})
			})
		}
	})
}
