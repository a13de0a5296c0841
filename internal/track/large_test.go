package track_test

import (
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/clustertest"
	"github.com/redisbatch/redisbatch/internal/testing/faultnet"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

// These clusters are large enough for most heartbeats to be HELLO.

func TestAnIdleTrackerOnSixtyPrimariesCostsUnder100kBASecond(t *testing.T) {
	rig.Bubble(t, func(t *testing.T) {
		cluster := rig.Fake(t, 60)
		var total atomic.Int64
		f := track(t, cluster.Addrs(), rig.Via(faultnet.Meter(&total).Around(cluster.Dial)))
		for node := range 60 { // so that the heartbeats drift apart
			require.NoError(t, cluster.Delay(node, time.Duration(node)*time.Millisecond))
		}
		time.Sleep(3 * time.Second)
		var watches []redisbatch.Watch
		for node := range 60 {
			watches = append(watches, f.watch(rig.KeysOn(cluster, node, 1, "app:")[0]))
		}
		const seconds = 10
		total.Store(0)
		time.Sleep(seconds * time.Second)
		t.Logf("%d bytes a second", total.Load()/seconds)
		assert.Less(t, total.Load()/seconds, int64(100_000))
		for _, w := range watches {
			assert.True(t, w.Valid(time.Now()))
			assert.False(t, w.Valid(time.Now().Add(time.Second)))
		}
	})
}

func TestInALargeClusterAWatchEndsWithinASecond(t *testing.T) {
	const key, primaries = "app:k", 12
	slot := redisbatch.Slot(key)
	type world struct {
		*clustertest.Cluster
		faults       *faultnet.Dialer
		f            *fixture
		owner, other int
	}
	for name, event := range map[string]func(w world) error{
		"its slot moves":     func(w world) error { return w.MoveSlot(slot, w.other) },
		"its node is silent": func(w world) error { return w.Freeze(w.owner) },
		"its slot migrates to a new primary": func(w world) error {
			added, _ := w.AddPrimary()
			return w.BeginMigration(slot, added)
		},
		"its slot migrates to a node that is silent": func(w world) error {
			w.faults.DropPackets(w.Addrs()[w.other])
			return w.BeginMigration(slot, w.other)
		},
		"its slot migrates, and the target's connection is replaced": func(w world) error {
			w.faults.ForgetAndReset(w.Addrs()[w.other])
			return w.BeginMigration(slot, w.other)
		},
		"its slot migrates, and the Client is redirected": func(w world) error {
			err := w.BeginMigration(slot, w.other)
			w.f.put(key)
			return err
		},
	} {
		t.Run(name, func(t *testing.T) {
			rig.Bubble(t, func(t *testing.T) {
				cluster := rig.Fake(t, primaries)
				w := world{Cluster: cluster, faults: &faultnet.Dialer{Base: cluster.Dial}, owner: cluster.NodeOf(key)}
				w.f, w.other = track(t, cluster.Addrs(), rig.Via(w.faults.Dial)), (w.owner+1)%primaries
				time.Sleep(2100 * time.Millisecond)
				watch, bystander := w.f.watch(key), w.f.watch(rig.KeysOn(cluster, (w.owner+2)%primaries, 1, "app:")[0])
				require.NoError(t, event(w))
				time.Sleep(time.Second)
				assert.False(t, watch.Valid(time.Now()))
				time.Sleep(3 * time.Second)
				assert.True(t, bystander.Valid(time.Now()), "other nodes' keys stay")
			})
		})
	}
}
