package suite

import (
	"context"
	"errors"
	"sync"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch"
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

		require.NoError(t, errors.Join(f.cluster.Resume(1), f.cluster.Restart(2)))
		time.Sleep(time.Second)
		require.NoError(t, f.Ping(within(t, deadline)))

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

func TestPingWarmsTheClientUp(t *testing.T) {
	rig.Bubble(t, func(t *testing.T) {
		const roundTrip = 10 * time.Millisecond
		f := newFaultyFixture(t, rig.Open, rig.Fake(t, 3), nil)
		for node := range 3 {
			f.net.SetLatency(f.addr(node), roundTrip)
		}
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
