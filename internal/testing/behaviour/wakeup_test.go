package behaviour

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/clustertest"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

// A call streams to one node, a chunk at a time because there are small calls too. A
// redirect adds an item while the last chunk is under way, and only that chunk's return
// can let it go: the frozen node's chunk never comes back.
func TestAnItemRedirectedBehindTheLastChunkOfAStreamIsSent(t *testing.T) {
	const streamed, redirecting, frozen, roundTrip = 0, 1, 2, time.Millisecond
	rig.Virtual(t, func(t *testing.T, way rig.Way, cluster *clustertest.Cluster) {
		moved, stuck := rig.KeysOn(cluster, redirecting, 1, "moved")[0], rig.KeysOn(cluster, frozen, 1, "stuck")[0]
		stream := keysOf("{"+rig.KeysOn(cluster, streamed, 1, "tag")[0]+"}", 4200)
		left := 0
		f := newFixture(t, way, cluster, &redisbatch.Options{Hooks: redisbatch.Hooks{Exchange: func(_ context.Context, info redisbatch.ExchangeInfo) {
			if info.Addr != cluster.Addrs()[streamed] || left == 0 {
				return
			}
			if left -= info.Items; left <= info.Items { // the next chunk is the last
				left = 0
				time.AfterFunc(roundTrip/2, func() { assert.NoError(t, cluster.Resume(redirecting)) })
			}
		}}})
		require.NoError(t, cluster.Delay(streamed, roundTrip))
		f.store(moved, stuck, stream[0])
		require.NoError(t, cluster.MoveSlot(redisbatch.Slot(moved), streamed))
		require.NoError(t, cluster.Freeze(redirecting))
		require.NoError(t, cluster.Freeze(frozen))

		ops := []redisbatch.Op{redisbatch.Put(moved, nil, 0), redisbatch.Put(stuck, nil, 0)}
		for _, key := range stream {
			ops = append(ops, redisbatch.Put(key, nil, 0))
		}
		left = len(stream)
		results, _ := f.Do(within(t, deadline), ops)
		assert.Equal(t, []redisbatch.Status{redisbatch.OK, redisbatch.Unknown}, statuses(results[:2]), results[0].Err)
		requireAll(t, redisbatch.OK, results[2:])
		require.NoError(t, cluster.Resume(frozen))
	})
}
