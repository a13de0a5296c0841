package behaviour

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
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

func startSentinels(t *testing.T, config realcluster.SentinelConfig) *realcluster.Sentinel {
	t.Helper()
	rig.RequireServer(t)
	group, err := realcluster.StartSentinels(config)
	require.NoError(t, err)
	t.Cleanup(group.Close)
	return group
}

func openSentinels(t *testing.T, board *switchboard, addrs ...string) *fixture {
	return openUniversal(t, &redis.UniversalOptions{MasterName: realcluster.MasterName, Addrs: addrs, Dialer: board.Dial}, nil)
}

// pinRole keeps Sentinel from promoting or demoting server.
func pinRole(t *testing.T, server *realcluster.Server) {
	require.NoError(t, server.Admin().ACLSetUser(t.Context(), "default", "-slaveof", "-replicaof").Err())
}

// requireWritesGoTo makes new keys for so long, and expects server to have each.
func requireWritesGoTo(f *fixture, server *realcluster.Server, d time.Duration) {
	f.t.Helper()
	repeat(d, func() {
		key := time.Now().String()
		f.do(redisbatch.Put(key, nil, 0))
		require.EqualValues(f.t, 1, server.Admin().Exists(f.t.Context(), key).Val())
	})
}

// awaitWritesGoTo waits until a write of f is found on server.
func awaitWritesGoTo(f *fixture, server *realcluster.Server) {
	f.t.Helper()
	require.True(f.t, rig.Eventually(func() bool {
		key := time.Now().String()
		_, err := f.PutMany(f.t.Context(), itemsOf([]string{key}, 0))
		return err == nil && server.Admin().Exists(f.t.Context(), key).Val() == 1
	}))
}

func TestRealSentinelsOutvoteOneThatIsWrongOrAStranger(t *testing.T) {
	t.Parallel()
	group := startSentinels(t, realcluster.SentinelConfig{Sentinels: 3})
	other := startSentinels(t, realcluster.SentinelConfig{Epoch: 4})
	ours, dead := group.Addrs(), deadListing(t, "").addr

	for i, named := range []string{group.Replica().Addr(), dead} {
		require.NoError(t, group.AddCutOffSentinel(named))
		requireWritesGoTo(openSentinels(t, newSwitchboard(), group.Addrs()[3+i], ours[0], ours[1]), group.Primary(), 200*time.Millisecond)
	}

	board := newSwitchboard()
	f := openSentinels(t, board, append(ours, dead)...)
	requireWritesGoTo(f, group.Primary(), 100*time.Millisecond)
	board.point(dead, other.Addrs()[0])
	require.True(t, rig.Eventually(func() bool { return board.OpenConns(dead) == 2 }))
	requireWritesGoTo(f, group.Primary(), 1500*time.Millisecond)
	requireWritesGoTo(openSentinels(t, board, append([]string{dead}, ours...)...), group.Primary(), 200*time.Millisecond)
	assert.Zero(t, other.Primary().Admin().DBSize(t.Context()).Val())
}

func TestAfterARealSplitBrainAClientNeverGoesBack(t *testing.T) {
	t.Parallel()
	group := startSentinels(t, realcluster.SentinelConfig{Sentinels: 2})
	deposed := group.Primary()
	require.NoError(t, group.AddCutOffSentinel(deposed.Addr()))
	pinRole(t, deposed)
	board := newSwitchboard()
	f := openSentinels(t, board, group.Addrs()...)
	requireWritesGoTo(f, deposed, 100*time.Millisecond)
	require.NoError(t, group.Failover())
	awaitWritesGoTo(f, group.Primary())

	for informed := range 2 {
		board.ForgetAndReset(group.Addrs()[informed])
	}
	requireWritesGoTo(f, group.Primary(), 2500*time.Millisecond)
	require.NoError(t, errors.Join(group.Sentinel(0).Freeze(), group.Sentinel(1).Freeze()))
	requireWritesGoTo(f, group.Primary(), 7*time.Second)

	named, err := group.Sentinel(2).Admin().Do(t.Context(), "sentinel", "get-master-addr-by-name", realcluster.MasterName).StringSlice()
	require.NoError(t, err)
	assert.Equal(t, deposed.Addr(), strings.Join(named, ":"), "the third Sentinel never heard")
	assert.NoError(t, deposed.Admin().Set(t.Context(), "still", "a primary", 0).Err())
}

// TestWritesStopWhileAReplicaIsPromotedAndNoReadMovesBeforeItIs has the two seconds, in virtual time.
func TestARealPromotionThatNeverFinishesMovesNoReadAndLetsWritesGoOn(t *testing.T) {
	t.Parallel()
	group := startSentinels(t, realcluster.SentinelConfig{})
	pinRole(t, group.Replica())
	var log exchangeLog
	f := openURL(t, "redis://"+group.Addrs()[0]+"?master_name="+realcluster.MasterName, &redisbatch.Options{Hooks: log.hooks()})
	f.do(redisbatch.Put("stored", valueOf("stored"), 0))
	sentinel := group.Sentinel(0).Admin()
	require.True(t, rig.Eventually(func() bool {
		return sentinel.Do(t.Context(), "sentinel", "failover", realcluster.MasterName).Err() == nil
	}))

	for _, wanted := range []redisbatch.Status{redisbatch.Failed, redisbatch.OK} {
		require.True(t, rig.Eventually(func() bool {
			f.requireHits("stored")
			results, _ := f.PutMany(t.Context(), itemsOf([]string{"key"}, 0))
			return results[0].Status == wanted
		}))
	}
	requireWritesGoTo(f, group.Primary(), 1500*time.Millisecond)
	assert.Contains(t, fmt.Sprint(sentinel.Do(t.Context(), "sentinel", "master", realcluster.MasterName).Val()), "failover_in_progress")
	for _, exchange := range log.take() {
		require.Equal(t, group.Primary().Addr(), exchange.Addr)
	}
}

// A Client has a tenth of a second to hear that a replica is chosen, which a busy machine can
// cost it. Without that notice it would lose hundreds each time.
func TestAPlannedFailoverUnderLoadLosesNextToNoWrite(t *testing.T) {
	t.Parallel()
	var lost int64
	for range 3 {
		group := startSentinels(t, realcluster.SentinelConfig{Sentinels: 3})
		f := openSentinels(t, newSwitchboard(), group.Addrs()...)
		var (
			writers      sync.WaitGroup
			acknowledged atomic.Int64
			over         atomic.Bool
		)
		for range 4 {
			writers.Go(func() {
				for ; !over.Load(); time.Sleep(2 * time.Millisecond) {
					if _, err := f.Do(t.Context(), []redisbatch.Op{redisbatch.Increment("count", 1, 0)}); err == nil {
						acknowledged.Add(1)
					}
				}
			})
		}
		assert.True(t, rig.Eventually(func() bool { return acknowledged.Load() > 100 }))
		assert.NoError(t, group.Failover())
		before := acknowledged.Load()
		assert.True(t, rig.Eventually(func() bool { return acknowledged.Load() > before+100 }))
		over.Store(true)
		writers.Wait()
		kept, err := group.Primary().Admin().Get(t.Context(), "count").Int64()
		require.NoError(t, err)
		if lost = acknowledged.Load() - kept; lost <= 4 {
			return
		}
		t.Log(lost, "writes were lost")
	}
	t.Fail()
}

// A deadlinelessConn refuses deadlines, as an SSH tunnel's connections do.
type deadlinelessConn struct{ net.Conn }

func (deadlinelessConn) SetDeadline(time.Time) error      { return os.ErrNoDeadline }
func (deadlinelessConn) SetReadDeadline(time.Time) error  { return os.ErrNoDeadline }
func (deadlinelessConn) SetWriteDeadline(time.Time) error { return os.ErrNoDeadline }

func TestARemoteSentinelIsFollowedThroughATunnel(t *testing.T) {
	t.Parallel()
	group := startSentinels(t, realcluster.SentinelConfig{})
	remote := map[string]string{}
	for _, addr := range append(group.Addrs(), group.Primary().Addr(), group.Replica().Addr()) {
		remote[atSeedHost(addr)] = addr // Sentinel names 127.0.0.1, which means its own machine.
	}
	f := openUniversal(t, &redis.UniversalOptions{
		MasterName: realcluster.MasterName, Addrs: []string{atSeedHost(group.Addrs()[0])}, ReadTimeout: -2,
		Dialer: func(ctx context.Context, network, addr string) (net.Conn, error) {
			conn, err := dialOnly(remote)(ctx, network, addr)
			return deadlinelessConn{conn}, err
		},
	}, nil)
	requireWritesGoTo(f, group.Primary(), 100*time.Millisecond)
	require.NoError(t, group.Failover())
	awaitWritesGoTo(f, group.Primary())
	requireWritesGoTo(f, group.Primary(), 100*time.Millisecond)
}

func TestAReplicaThatKnowsItsPrimaryByNameGetsReads(t *testing.T) {
	t.Parallel()
	group := startSentinels(t, realcluster.SentinelConfig{})
	_, port, _ := net.SplitHostPort(group.Primary().Addr())
	replica := group.Replica().Admin()
	require.NoError(t, replica.ReplicaOf(t.Context(), "localhost", port).Err())
	require.True(t, rig.Eventually(func() bool { return strings.Contains(replica.Info(t.Context()).Val(), "master_link_status:up") }))
	require.NoError(t, group.AddCutOffSentinel(group.Primary().Addr())) // A new one asks the replica at once.

	var log exchangeLog
	f := openURL(t, "redis://"+group.Addrs()[1]+"?replica_only=true&master_name="+realcluster.MasterName, &redisbatch.Options{ReadFromReplicas: true, Hooks: log.hooks()})
	f.do(redisbatch.Put("key", valueOf("key"), 0))
	require.True(t, rig.Eventually(func() bool {
		log.take()
		f.requireHits("key")
		return log.take()[0].Addr == group.Replica().Addr()
	}))
	assert.Contains(t, fmt.Sprint(group.Sentinel(1).Admin().Do(t.Context(), "sentinel", "replicas", realcluster.MasterName).Val()), "localhost")
}

func TestOpenFollowsTheOptionsOfAFailoverClusterClient(t *testing.T) {
	t.Parallel()
	group := startSentinels(t, realcluster.SentinelConfig{})
	rdb := redis.NewFailoverClusterClient(&redis.FailoverOptions{MasterName: realcluster.MasterName, SentinelAddrs: group.Addrs()})
	defer rdb.Close()
	client, err := redisbatch.Open(rdb.Options(), nil)
	require.NoError(t, err)
	defer client.Close()
	f := fixtureOf(t, rig.Open, rig.Batch{Client: client})
	requireWritesGoTo(f, group.Primary(), 100*time.Millisecond)
	pinRole(t, group.Primary()) // so that it never refuses a write
	require.NoError(t, group.Failover())
	awaitWritesGoTo(f, group.Primary())
}

func TestAClusterSlotsFunctionIsFollowedWithinTwoSecondsAlsoByAnIdleClient(t *testing.T) {
	for _, busy := range []bool{true, false} {
		runInBubble(t, fmt.Sprint("busy ", busy), func(t *testing.T) {
			var primary atomic.Pointer[roleServer]
			primary.Store(startRoleServer(t, "old", false))
			f := fixtureOf(t, rig.Open, rig.Open.Cluster(t, nil, nil, func(o *redis.ClusterOptions) {
				o.ClusterSlots = allSlotsOn(func() string {
					time.Sleep(time.Millisecond)
					return primary.Load().addr
				})
			}))
			require.Equal(t, "old", whoAnswers(f))
			primary.Store(startRoleServer(t, "next", false))
			repeat(2*time.Second+time.Millisecond, func() {
				if busy {
					whoAnswers(f)
				}
			})
			assert.Equal(t, "next", whoAnswers(f))
		})
	}
}
