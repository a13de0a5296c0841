package behaviour

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/internal/testing/realcluster"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

// awaitListed waits until every node's CLUSTER SLOTS mentions each of words. A
// replica is left out until gossip has told of its offset.
func awaitListed(t *testing.T, cluster *realcluster.Cluster, words ...string) {
	t.Helper()
	for node := range cluster.Addrs() {
		require.Eventually(t, func() bool {
			layout := fmt.Sprint(cluster.Admin(node).ClusterSlots(t.Context()).Val())
			return !slices.ContainsFunc(words, func(word string) bool { return !strings.Contains(layout, word) })
		}, patiently, 20*time.Millisecond)
	}
}

var zones, zonedKeys = keysOf("zone-", 3), keysOf("key:", 20)

// zonedCluster is a primary and two replicas that hold zonedKeys, in a zone each. It
// reports whether the servers announce their zones, as Valkey does.
func zonedCluster(t *testing.T) (_ *realcluster.Cluster, announced bool) {
	cluster := rig.Real(t, realcluster.Config{Primaries: 1, Replicas: 2})
	newFixture(t, rig.Open, cluster, nil).store(zonedKeys...)
	for node, zone := range zones {
		require.Eventually(t, func() bool {
			return cluster.Admin(node).DBSize(t.Context()).Val() == int64(len(zonedKeys))
		}, patiently, 10*time.Millisecond)
		announced = cluster.Admin(node).ConfigSet(t.Context(), "availability-zone", zone).Err() == nil
	}
	awaitListed(t, cluster, cluster.Addrs()...)
	if announced {
		awaitListed(t, cluster, zones...)
	}
	return cluster, announced
}

// checkZones reads from the zone of node home, and then kills that node. holds
// decides how many chances the reads get to stay where they belong.
func checkZones(t *testing.T, cluster rig.Cluster, home int, announced bool, holds func(func() bool) bool) {
	addrs := cluster.Addrs()
	zoneOf := func(addr string) string { return zones[slices.Index(addrs, addr)] }
	var log exchangeLog
	reader := func(way rig.Way, zone string, zoneOf func(string) string) *fixture {
		return newFixture(t, way, cluster, &redisbatch.Options{ReadFromReplicas: true, Zone: zone, ZoneOf: zoneOf, Hooks: log.hooks()}, readOnly)
	}
	servedOnlyBy := func(f *fixture, nodes []string) bool {
		return holds(func() bool {
			for range 30 {
				f.requireHits(zonedKeys...)
			}
			return !slices.ContainsFunc(log.take(), func(e redisbatch.ExchangeInfo) bool {
				return e.Statuses.OK > 0 && !slices.Contains(nodes, e.Addr)
			})
		})
	}
	readers := map[string]*fixture{}
	for _, way := range rig.Ways() {
		assert.True(t, servedOnlyBy(reader(way, "elsewhere", nil), addrs[1:]), "with no node in the zone, the replicas serve")
		if announced {
			readers[fmt.Sprint(way, ", announced")] = reader(way, zones[home], nil)
		}
		readers[fmt.Sprint(way, ", ZoneOf")] = reader(way, zones[home], zoneOf)
	}

	for name, f := range readers {
		assert.True(t, servedOnlyBy(f, addrs[home:home+1]), name)
	}
	require.NoError(t, cluster.Stop(home))
	for name, f := range readers {
		assert.True(t, servedOnlyBy(f, slices.Concat(addrs[:home], addrs[home+1:])), name)
	}
}

func TestReadsStayInTheirZoneAndNoneFailsWhenItsNodeIsKilled(t *testing.T) {
	for home, role := range []string{"primary", "replica"} {
		runInBubble(t, role, func(t *testing.T) {
			cluster := rig.Fake(t, 1)
			for range 2 {
				_, err := cluster.AddReplica(0)
				require.NoError(t, err)
			}
			newFixture(t, rig.Open, cluster, nil).store(zonedKeys...)
			checkZones(t, cluster, home, false, func(condition func() bool) bool { return condition() })
		})
	}
}

// Another node stands in for one that a busy machine slows, so reads get many chances.
func TestReadsFindTheirZoneOnRealServers(t *testing.T) {
	t.Parallel()
	for home, role := range []string{"primary", "replica"} {
		t.Run(role, func(t *testing.T) {
			t.Parallel()
			cluster, announced := zonedCluster(t)
			checkZones(t, cluster, home, announced, rig.Eventually)
		})
	}
}
