package main

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch/clustertest"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

func TestMain(m *testing.M) { rig.Main(m) }

func newLimiter(t *testing.T, cluster rig.Cluster) limiter {
	return limiter{client: rig.Open.Cluster(t, cluster.Addrs(), nil).Client, limit: 3, window: time.Minute}
}

func TestEachTenantGetsItsLimitAndNoMore(t *testing.T) {
	rig.Each(t, func(t *testing.T, cluster rig.Cluster) {
		l := newLimiter(t, cluster)
		var requests []string
		for i := range 2000 {
			requests = append(requests, fmt.Sprint(i), fmt.Sprint(i))
		}
		for _, want := range [][]verdict{{allowed, allowed}, {allowed, denied}} {
			verdicts, err := l.decide(t.Context(), requests)
			require.NoError(t, err)
			assert.Equal(t, slices.Repeat(want, 2000), verdicts)
		}
	})
}

func TestALostReplyIsCountedOnceAndTheWindowEnds(t *testing.T) {
	cluster := clustertest.Run(t, 3)
	l := newLimiter(t, cluster)
	require.NoError(t, cluster.LoseReplies(cluster.NodeOf(prefix+"a"), 1))
	verdicts, err := l.decide(t.Context(), []string{"a"})
	require.Error(t, err)
	assert.Equal(t, []verdict{undecided}, verdicts)

	verdicts, err = l.decide(t.Context(), []string{"a", "a", "a"})
	require.NoError(t, err)
	assert.Equal(t, []verdict{allowed, allowed, denied}, verdicts)

	cluster.FastForward(l.window)
	verdicts, err = l.decide(t.Context(), []string{"a"})
	require.NoError(t, err)
	assert.Equal(t, []verdict{allowed}, verdicts)
}
