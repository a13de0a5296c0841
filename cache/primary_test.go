package cache

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/internal/testing/faultnet"
	"github.com/redisbatch/redisbatch/internal/testing/realcluster"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

func TestTheCacheReadsFromPrimariesWhateverItsClientPrefers(t *testing.T) {
	t.Parallel()
	cluster, ctx := rig.Real(t, realcluster.Config{Primaries: 1, Replicas: 1}), t.Context()
	replica := cluster.ReplicaOf(0)
	w := newWorld(t, rig.Open, cluster)
	connect := func(way rig.Way) *redisbatch.Client {
		return way.On(t, cluster, &redisbatch.Options{ReadFromReplicas: true}, rig.Unhurried, func(o *redis.ClusterOptions) { o.ReadOnly = true }).Client
	}
	reachesReplica := func(read func()) bool {
		cluster.ResetCounts()
		read()
		return cluster.CommandCount(replica, "get")+cluster.CommandCount(replica, "mget") > 0
	}
	usesReplica := func(read func()) { w.await(func() bool { return reachesReplica(read) }) }
	plainRead := func(ctx context.Context, client *redisbatch.Client, key string) func() {
		return func() { _, _ = client.GetMany(ctx, []string{key}) }
	}

	open := connect(rig.Open)
	local := w.cacheOn(open, withLocal)
	caches := []*Cache[string, string]{local}
	for _, client := range []*redisbatch.Client{open, connect(rig.New)} {
		usesReplica(plainRead(ctx, client, "k"))
		c, loose := w.cacheOn(client), w.cacheOn(client, noLeases)
		caches = append(caches, c)
		assert.False(t, reachesReplica(func() { w.get(c, "k") }))
		usesReplica(func() { w.get(loose, "k") })

		// A Load's own calls are not the cache's.
		nested := w.cacheOn(client, loading(func(ctx context.Context, _ []string) (map[string]string, error) {
			plainRead(ctx, client, "k")()
			return nil, nil
		}))
		usesReplica(func() { w.get(nested, "absent") })
	}

	// The user of a Tracker cannot ask for primaries, and gets them for its prefix.
	tracker, err := open.Track(redisbatch.TrackOptions{Prefix: "app:", OnChange: func([]string) {}})
	require.NoError(t, err)
	usesReplica(plainRead(ctx, open, "k"))
	assert.False(t, reachesReplica(plainRead(ctx, open, "app:k")))
	require.NoError(t, tracker.Close())
	usesReplica(plainRead(ctx, open, "app:k"))

	// Replication is cut while the replica has the old value.
	w.keep(local, "k")
	require.NoError(t, cluster.Admin(0).Wait(ctx, 1, 0).Err())
	require.NoError(t, cluster.Admin(replica).Do(ctx, "config", "set", "masterauth", "wrong").Err())
	require.NoError(t, cluster.Admin(replica).ClientKillByFilter(ctx, "TYPE", "master").Err())
	for i, c := range caches {
		row := fmt.Sprint("v", i)
		w.write("k", row)
		require.NoError(t, c.Invalidate(ctx, "k"))
		assert.Equal(t, row, w.get(c, "k")["k"])
	}
}

// A balancer is one address that leads to the server it was last pointed at.
// Connections stay where they were made.
type balancer struct{ target atomic.Value }

func (b *balancer) in(dial func(ctx context.Context, network, addr string) (net.Conn, error)) func(*redis.ClusterOptions) {
	return rig.Via(func(ctx context.Context, network, _ string) (net.Conn, error) {
		return dial(ctx, network, b.target.Load().(string))
	})
}

// standalone makes a cluster of one node pass for a single server, and for a replica
// once it is demoted.
func standalone(demoted func() bool) faultnet.Tap {
	return faultnet.Tap{
		Write: func(conn net.Conn, p []byte) (int, error) {
			return conn.Write(bytes.ReplaceAll(p, []byte("cluster"), []byte("unknown")))
		},
		Read: func(conn net.Conn, p []byte) (int, error) {
			n, err := conn.Read(p)
			if demoted() { // a simple string is shorter than the bulk string that it replaces
				n = copy(p, bytes.ReplaceAll(p[:n], []byte("$6\r\nmaster"), []byte("+replica")))
			}
			return n, err
		},
	}
}

func TestLocalLeavesADemotedPrimaryBehindABalancerWithinASecond(t *testing.T) {
	for name, lag := range map[string]time.Duration{"the balancer follows at once": 0, "the balancer follows late": 5 * time.Second} {
		t.Run(name, func(t *testing.T) {
			rig.Bubble(t, func(t *testing.T) {
				old, promoted := newWorld(t, rig.Open, rig.Fake(t, 1)), newWorld(t, rig.Open, rig.Fake(t, 1))
				var b balancer
				var demoted atomic.Bool
				b.target.Store(old.addrOf("k"))
				c := old.cacheOn(old.client(b.in(faultnet.Tapped(old.cluster.Dial, func(addr string) faultnet.Tap {
					return standalone(func() bool { return demoted.Load() && addr == old.addrOf("k") })
				}))), withLocal, loading(nil))
				old.store("k", "old")
				old.keep(c, "k")

				demoted.Store(true)
				promoted.store("k", "new")
				if time.Sleep(lag); lag > 0 {
					hits := c.Stats().LocalHits
					old.get(c, "k")
					old.get(c, "k")
					assert.Equal(t, hits, c.Stats().LocalHits)
				}
				b.target.Store(promoted.addrOf("k"))
				old.sees(c, "k", "new")
				assert.Equal(t, "new", old.keep(c, "k")["k"])
				assert.ErrorContains(t, errors.Join(old.absorbedErrors()...), "replica")
			})
		})
	}
}

func TestLocalLeavesARealServerThatIsDemotedAndCannotReplicate(t *testing.T) {
	t.Parallel()
	rig.RequireServer(t)
	var servers [2]*realcluster.Server
	for i, value := range []string{"old", "new"} {
		server, err := realcluster.StartStandalone()
		require.NoError(t, err)
		t.Cleanup(server.Close)
		require.NoError(t, server.Admin().Set(t.Context(), "k", value, 0).Err())
		servers[i] = server
	}
	var b balancer
	b.target.Store(servers[0].Addr())
	w := &world{t: t, real: true}
	c := w.cacheOn(rig.Open.Single(t, servers[0].Addr(), nil, b.in(new(net.Dialer).DialContext)).Client, withLocal, loading(nil))
	assert.Equal(t, "old", w.keep(c, "k")["k"])

	b.target.Store(servers[1].Addr())
	host, port, _ := net.SplitHostPort(servers[1].Addr())
	require.NoError(t, servers[0].Admin().ConfigSet(t.Context(), "masterauth", "wrong").Err())
	require.NoError(t, servers[0].Admin().Do(t.Context(), "replicaof", host, port).Err())
	w.await(func() bool { return w.keep(c, "k")["k"] == "new" })
	assert.Equal(t, "old", servers[0].Admin().Get(t.Context(), "k").Val(), "it must not have replicated")
}
