package behaviour

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/clustertest"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

// nodesBlamedIn returns the address in each NodeError that err joins.
func nodesBlamedIn(err error) (addrs []string) {
	if joined, ok := err.(interface{ Unwrap() []error }); ok {
		for _, err := range joined.Unwrap() {
			if nodeErr, ok := errors.AsType[*redisbatch.NodeError](err); ok {
				addrs = append(addrs, nodeErr.Addr)
			}
		}
	}
	return addrs
}

func statsOf(f *fixture, node int) redisbatch.NodeStats {
	f.t.Helper()
	all := f.Stats()
	i := slices.IndexFunc(all, func(s redisbatch.NodeStats) bool { return s.Addr == f.addr(node) })
	require.GreaterOrEqual(f.t, i, 0, all)
	return all[i]
}

func TestPingNamesEachNodeThatDoesNotAnswerWithinItsDeadline(t *testing.T) {
	virtual(t, func(t *testing.T, f *fixture) {
		require.NoError(t, f.Ping(t.Context()))
		require.NoError(t, errors.Join(f.cluster.Freeze(1), f.cluster.Stop(2)))
		for range 20 { // also when the node has long been silent
			start := time.Now()
			err := f.Ping(within(t, deadline))
			require.LessOrEqual(t, time.Since(start), deadline)
			require.ElementsMatch(t, []string{f.addr(1), f.addr(2)}, nodesBlamedIn(err), err)
			assert.True(t, redisbatch.Retryable(err), err)
			time.Sleep(time.Second)
		}
		assert.Equal(t, []bool{true, false, false}, []bool{statsOf(f, 0).Healthy, statsOf(f, 1).Healthy, statsOf(f, 2).Healthy})

		require.NoError(t, errors.Join(f.cluster.Resume(1), f.cluster.Restart(2)))
		// After many failed dials, go-redis repeats the last error and redials once a second. The Ping must not tie with that.
		time.Sleep(time.Second + time.Millisecond)
		require.NoError(t, f.Ping(within(t, deadline)))
		assert.True(t, statsOf(f, 1).Healthy && statsOf(f, 2).Healthy)

		require.NoError(t, f.Shut())
		assert.ErrorIs(t, f.Ping(t.Context()), redis.ErrClosed)
	})
}

func TestAColdPingNamesAFrozenNodeToo(t *testing.T) {
	for name, seeds := range map[string][]int{"the only seed": {1}, "one of the seeds": {0, 1, 2}, "no seed": {0}} {
		runInBubble(t, name, func(t *testing.T) {
			cluster := rig.Fake(t, 3)
			require.NoError(t, cluster.Freeze(1))
			var addrs []string
			for _, node := range seeds {
				addrs = append(addrs, cluster.Addrs()[node])
			}
			err := rig.Open.Cluster(t, addrs, nil).Ping(within(t, deadline))
			assert.ErrorIs(t, err, context.DeadlineExceeded)
			assert.Equal(t, cluster.Addrs()[1:2], nodesBlamedIn(err))
		})
	}
}

func TestPingAloneFindsTheSuccessorOfADeadPrimary(t *testing.T) {
	rig.Bubble(t, func(t *testing.T) {
		cluster := rig.Fake(t, 2)
		var primary atomic.Int32
		f := newFixture(t, rig.Open, cluster, nil, func(o *redis.ClusterOptions) {
			o.ClusterSlots = func(context.Context) ([]redis.ClusterSlot, error) {
				return []redis.ClusterSlot{{End: redisbatch.NumSlots - 1, Nodes: []redis.ClusterNode{{Addr: cluster.Addrs()[primary.Load()]}}}}, nil
			}
		})
		require.NoError(t, f.Ping(t.Context()))
		require.NoError(t, cluster.Stop(0))
		primary.Store(1)
		require.Error(t, f.Ping(within(t, deadline)))
		time.Sleep(time.Second)
		assert.NoError(t, f.Ping(within(t, deadline)))
	})
}

func TestPingWarmsTheClientUp(t *testing.T) {
	rig.Bubble(t, func(t *testing.T) {
		const roundTrip = 10 * time.Millisecond
		f := newFaultyFixture(t, rig.Open, rig.Fake(t, 3), nil)
		for node := range 3 {
			f.net.SetLatency(f.addr(node), roundTrip)
		}
		assert.Empty(t, f.Stats())
		require.NoError(t, f.Ping(t.Context()))
		start := time.Now()
		_, err := f.GetMany(t.Context(), keysOf("key:", 30))
		require.NoError(t, err)
		assert.Equal(t, roundTrip, time.Since(start))
	})
}

func TestPingPassesWithoutPermissionButNotOnABusyOrLockedServer(t *testing.T) {
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		cluster := rig.SharedReal(t)
		for node := range 3 {
			require.NoError(t, cluster.Admin(node).ACLSetUser(t.Context(), "prober", "on", ">password", "+cluster|slots").Err())
		}
		as := func(password string) *fixture {
			return newFixture(t, way, cluster, nil, func(o *redis.ClusterOptions) { o.Username, o.Password = "prober", password })
		}
		f := as("password")
		assert.NoError(t, f.Ping(t.Context()))
		assert.ErrorContains(t, as("wrong").Ping(t.Context()), "WRONGPASS")

		f = newFixture(t, way, cluster, nil)
		require.NoError(t, f.Ping(t.Context()))
		admin := cluster.Admin(1)
		require.NoError(t, admin.ConfigSet(t.Context(), "lua-time-limit", "1").Err())
		var script sync.WaitGroup
		script.Go(func() { _ = admin.Eval(t.Context(), "while true do end", nil).Err() })
		assert.True(t, rig.Eventually(func() bool { return redis.HasErrorPrefix(f.Ping(t.Context()), "BUSY") }))
		require.NoError(t, admin.ScriptKill(t.Context()).Err())
		script.Wait()
		require.NoError(t, admin.ConfigSet(t.Context(), "lua-time-limit", "5000").Err())
	})
}

func TestStatsAgreeWithClientList(t *testing.T) {
	cluster := rig.SharedReal(t)
	var conns *rig.Connections
	f := newFixture(t, rig.Open, cluster, nil, watched(&conns), func(o *redis.ClusterOptions) { o.ClientName = "counted" })
	agree := func(trackers int) {
		t.Helper()
		var stats []redisbatch.NodeStats
		require.True(t, rig.Eventually(func() bool {
			stats = f.Stats()
			agreed, dials := len(stats) == 3, 0
			for node := range 3 {
				list, s := cluster.Admin(node).ClientList(t.Context()).Val(), statsOf(f, node)
				agreed = agreed && s.Conns == strings.Count(list, " name=counted ") && strings.Count(list, " flags=tB ") == trackers
				agreed = agreed && s.Healthy && !s.Replica && s.Queued+s.InFlight == 0
				dials += s.Dials
			}
			return agreed && dials == conns.Dialled()
		}), "%+v", &stats)
	}
	require.NoError(t, f.Ping(t.Context()))
	agree(0)
	assert.Positive(t, statsOf(f, 0).Conns)

	var callers sync.WaitGroup
	for _, size := range []int{1, 10, 5000, 20_000} {
		callers.Go(func() {
			_, err := f.PutMany(t.Context(), itemsOf(keysOf("key:", size), 0))
			assert.NoError(t, err)
		})
	}
	callers.Wait()
	agree(0)

	tracker, err := f.Track(redisbatch.TrackOptions{OnChange: func([]string) {}})
	require.NoError(t, err)
	agree(1)
	require.NoError(t, tracker.Close())
	agree(0)

	require.NoError(t, f.Close())
	assert.True(t, rig.Eventually(func() bool {
		return !slices.ContainsFunc(f.Stats(), func(s redisbatch.NodeStats) bool { return s.Conns > 0 })
	}))
}

func TestStatsCountTheItemsThatWaitAndThoseThatAreShed(t *testing.T) {
	rig.Virtual(t, func(t *testing.T, way rig.Way, cluster *clustertest.Cluster) {
		f := newFaultyFixture(t, way, cluster, nil)
		keys := rig.KeysOn(cluster, 0, 20, "key:")
		f.store(keys...)
		f.net.SetServiceTime(f.addr(0), 100*time.Microsecond) // 500 calls a second

		var (
			callers             sync.WaitGroup
			mu                  sync.Mutex
			shed, queued, onWay int
		)
		for range sized(1500, 600) {
			callers.Go(func() {
				results, _ := f.PutMany(within(t, deadline), itemsOf(keys, time.Hour))
				mu.Lock()
				defer mu.Unlock()
				for _, result := range results {
					if errors.Is(result.Err, redisbatch.ErrShed) {
						shed++
					}
				}
			})
			time.Sleep(time.Millisecond)
			now := statsOf(f, 0)
			queued, onWay = max(queued, now.Queued), max(onWay, now.InFlight)
		}
		callers.Wait()
		f.awaitIdle()
		assert.GreaterOrEqual(t, min(queued, onWay, shed), len(keys), "queued %d, in flight %d, shed %d", queued, onWay, shed)
		after := statsOf(f, 0)
		assert.Equal(t, []int{0, 0, shed}, []int{after.Queued, after.InFlight, after.Shed})
		assert.Equal(t, way == rig.Open, after.Conns > 0)
		assert.Zero(t, statsOf(f, 1).Shed)
	})
}
