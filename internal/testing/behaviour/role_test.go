package behaviour

import (
	"context"
	"fmt"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/internal/testing/realcluster"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

// startServerWith starts a real server on which "key" has this value.
func startServerWith(t *testing.T, value string) *realcluster.Server {
	server := startStandalone(t)
	require.NoError(t, server.Admin().Set(t.Context(), "key", value, 0).Err())
	return server
}

// demote makes server a replica of primary that never catches up.
func demote(t *testing.T, server, primary *realcluster.Server) {
	host, port, _ := net.SplitHostPort(primary.Addr())
	require.NoError(t, server.Admin().ConfigSet(t.Context(), "masterauth", "wrong").Err())
	require.NoError(t, server.Admin().ReplicaOf(t.Context(), host, port).Err())
}

func TestNoReadGoesToAReplicaThatSharesThePrimarysName(t *testing.T) {
	t.Parallel()
	primary, replica := startServerWith(t, "fresh"), startServerWith(t, "stale")
	demote(t, replica, primary)
	turns := []string{primary.Addr(), replica.Addr(), replica.Addr()}
	for first := range turns {
		var dials atomic.Int64
		f := newSingleFixture(t, rig.Open, "redis.invalid:6379", nil, func(o *redis.ClusterOptions) {
			o.ConnMaxLifetime = 20 * time.Millisecond
			o.Dialer = func(ctx context.Context, network, _ string) (net.Conn, error) {
				return rig.Dial(ctx, network, turns[(first+int(dials.Add(1)))%len(turns)])
			}
		})
		require.True(t, rig.Eventually(func() bool {
			require.Equal(t, "fresh", whoAnswers(f))
			f.do(redisbatch.Put("other", nil, 0))
			return dials.Load() > 12
		}))
	}
}

func TestAClientThatOnlyReadsLeavesARealServerThatIsDemoted(t *testing.T) {
	t.Parallel()
	old, next, board := startServerWith(t, "old"), startServerWith(t, "next"), newSwitchboard()
	require.NoError(t, old.Admin().ACLSetUser(t.Context(), "app", strings.Fields("on >pw ~key "+documentedACL)...).Err())
	require.NoError(t, next.Admin().ACLSetUser(t.Context(), "app", strings.Fields("on >pw ~key "+documentedACL)...).Err())
	login := func(o *redis.ClusterOptions) { o.Username, o.Password = "app", "pw" }
	reader, pinger := board.client(t, rig.Open, []string{old.Addr()}, nil, login), board.client(t, rig.Open, []string{old.Addr()}, nil, login)
	borrower := newSingleFixture(t, rig.New, old.Addr(), nil)
	require.Equal(t, "old", whoAnswers(reader))
	require.NoError(t, pinger.Ping(t.Context()))
	require.NoError(t, borrower.Ping(t.Context()))

	demote(t, old, next)
	for _, f := range []*fixture{pinger, pinger, borrower} {
		assert.ErrorContains(t, f.Ping(t.Context()), "role: the server is a replica")
	}
	board.point(old.Addr(), next.Addr())
	assert.True(t, rig.Eventually(func() bool { return whoAnswers(reader) == "next" }))
	assert.NoError(t, pinger.Ping(t.Context()))
}

func TestADemotedServerIsLeftWithinFiveSecondsAndAnIdleClientAsksNothing(t *testing.T) {
	for _, custom := range []bool{false, true} {
		runInBubble(t, fmt.Sprint("ClusterSlots ", custom), func(t *testing.T) {
			old, next, board := startRoleServer(t, "old", false), startRoleServer(t, "next", false), newSwitchboard()
			f := board.client(t, rig.Open, []string{old.addr}, nil, func(o *redis.ClusterOptions) {
				if custom {
					o.ClusterSlots = allSlotsOn(func() string { return old.addr })
				}
			})
			repeat(10*time.Second, func() { require.Equal(t, "old", whoAnswers(f)) })
			assert.Equal(t, 1, board.Dials(old.addr))
			time.Sleep(time.Second)
			repeat(10*time.Second, func() { require.Zero(t, f.goroutines()) })

			old.setReplica(true)
			repeat(2500*time.Millisecond, func() { _, _ = f.GetMany(t.Context(), []string{"key"}) })
			repeat(10*time.Second, func() {
				_, err := f.GetMany(t.Context(), []string{"key"})
				require.ErrorContains(t, err, "role: the server is a replica")
				require.True(t, redisbatch.Retryable(err))
			})
			board.point(old.addr, next.addr)
			time.Sleep(time.Second)
			assert.Equal(t, "next", whoAnswers(f))
		})
	}
}

// Only the connection of small reads is asked for its role. Here that is dialled after the name has moved on.
func TestLargeReadsLeaveADemotedServerToo(t *testing.T) {
	rig.Bubble(t, func(t *testing.T) {
		old, next, board := startRoleServer(t, "old", false), startRoleServer(t, "next", false), newSwitchboard()
		f := board.client(t, rig.Open, []string{old.addr}, nil)
		readMany := func() string { return string(f.do(readsOf(keysOf("key:", 200))...)[0].Value) }
		require.Equal(t, "old", readMany())
		board.point(old.addr, next.addr)
		old.setReplica(true)

		var small sync.WaitGroup
		small.Go(func() {
			time.Sleep(time.Millisecond) // The only connection is busy by now.
			repeat(5*time.Second, func() { assert.True(t, t.Failed() || whoAnswers(f) == "next") })
		})
		require.Equal(t, "old", readMany())
		small.Wait()
		assert.Equal(t, "next", readMany())
	})
}

func TestAReaderEndpointIsLeftOnceItsAddressHasLedToAPrimary(t *testing.T) {
	rig.Bubble(t, func(t *testing.T) {
		replica, primary, board := startRoleServer(t, "replica", true), startRoleServer(t, "primary", false), newSwitchboard()
		f := board.client(t, rig.Open, []string{replica.addr}, nil)
		repeat(10*time.Second, func() { require.Equal(t, "replica", whoAnswers(f)) })
		board.point(replica.addr, primary.addr)
		require.NoError(t, f.Ping(t.Context())) // which dials a connection for writes
		time.Sleep(time.Second)
		assert.Equal(t, "primary", whoAnswers(f))
	})
}

func TestAnAddressThatHasOnlyLedToAReplicaServesReads(t *testing.T) {
	t.Parallel()
	replica := startServerWith(t, "replica")
	demote(t, replica, startStandalone(t))
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		f := newSingleFixture(t, way, replica.Addr(), nil)
		for range 2 {
			assert.Equal(t, "replica", whoAnswers(f))
			assert.NoError(t, f.Ping(t.Context()))
			results, err := f.PutMany(t.Context(), itemsOf([]string{"key"}, 0))
			requireAll(t, redisbatch.Failed, results)
			assert.True(t, redis.IsReadOnlyError(err), err)
		}
	})
}

func TestTwoSeedsInDifferentClustersGetNoCommand(t *testing.T) {
	t.Parallel()
	first, second := rig.SharedReal(t), rig.Real(t, realcluster.Config{Primaries: 1})
	seeds := []string{first.Addrs()[0], second.Addrs()[0]}
	results, err := fixtureOf(t, rig.Open, rig.Open.Cluster(t, seeds, nil)).PutMany(t.Context(), itemsOf(keysOf("key:", 30), 0))
	requireAll(t, redisbatch.Failed, results)
	assert.ErrorContains(t, err, seeds[0])
	assert.ErrorContains(t, err, seeds[1])
	assert.Zero(t, dataCommands(first)+int(second.Admin(0).DBSize(t.Context()).Val()))
}

func TestAConnectionFromBeforeTheFirstLayoutIsJudgedByIt(t *testing.T) {
	rig.Bubble(t, func(t *testing.T) {
		keys, board, other := keysOf("key:", 30), newSwitchboard(), rig.Fake(t, 3)
		cluster := filledCluster(t, keys)
		board.point(cluster.Addrs()[0], other.Addrs()[0])
		board.SetLatency(cluster.Addrs()[1], time.Millisecond)
		board.SetLatency(cluster.Addrs()[2], time.Millisecond)
		_, err := board.client(t, rig.Open, cluster.Addrs(), nil).GetMany(t.Context(), keys)
		assert.ErrorContains(t, err, "not a known node")
		assert.Zero(t, dataCommands(other))
	})
}

func TestPingByTheDocumentedUserSaysWhyCallsWouldFail(t *testing.T) {
	t.Parallel()
	cluster := rig.Real(t, realcluster.Config{Primaries: 1, Args: []string{"--cluster-require-full-coverage", "yes", "--lua-time-limit", "1"}})
	single := startStandalone(t)
	require.NoError(t, single.Admin().ConfigSet(t.Context(), "lua-time-limit", "1").Err())
	for _, admin := range []*redis.Client{cluster.Admin(0), single.Admin()} {
		require.NoError(t, admin.ACLSetUser(t.Context(), "app", strings.Fields("on >pw ~app:* "+documentedACL)...).Err())
	}
	login := func(o *redis.ClusterOptions) { o.Username, o.Password = "app", "pw" }
	onSingle := newSingleFixture(t, rig.Open, single.Addr(), nil, login)
	var onCluster []*fixture
	for _, way := range rig.Ways() {
		onCluster = append(onCluster, newFixture(t, way, cluster, nil, login), newFixture(t, way, cluster, nil))
	}
	awaitError := func(code string, clients ...*fixture) {
		for i, f := range clients {
			assert.True(t, rig.Eventually(func() bool { return redis.HasErrorPrefix(f.Ping(t.Context()), code) }), "client %d: %s", i, code)
		}
	}
	for admin, clients := range map[*redis.Client][]*fixture{cluster.Admin(0): onCluster, single.Admin(): {onSingle}} {
		for _, f := range clients {
			require.NoError(t, f.Ping(t.Context()))
		}
		var script sync.WaitGroup
		script.Go(func() { _ = admin.Eval(t.Context(), "while true do end", nil).Err() })
		awaitError("BUSY", clients...)
		require.NoError(t, admin.ScriptKill(t.Context()).Err())
		script.Wait()
	}

	require.NoError(t, cluster.Admin(0).ClusterDelSlots(t.Context(), 7).Err())
	awaitError("CLUSTERDOWN", onCluster...)
	assert.Error(t, newFixture(t, rig.Open, cluster, nil, login).Ping(t.Context()))
}

func TestPingSeesAClusterThatIsDownThoughEveryPrimaryAnswers(t *testing.T) {
	rig.Bubble(t, func(t *testing.T) {
		p := startPoser(t, "a")
		p.tells(primariesOnly(p.listing)...)
		p.says("cluster info", "-NOPERM this user has no permissions to run that command\r\n")
		f := newSwitchboard().client(t, rig.Open, []string{p.addr}, nil)
		require.NoError(t, f.Ping(t.Context()))
		p.says("exists ", "-CLUSTERDOWN The cluster is down\r\n")
		assert.ErrorContains(t, f.Ping(t.Context()), "CLUSTERDOWN")
	})
}
