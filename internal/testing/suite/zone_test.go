package suite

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
		}, 30*time.Second, 20*time.Millisecond)
	}
}

// zonedCluster is a primary and two replicas that hold keys, in a zone each. It
// reports whether the servers announce their zones, as Valkey does.
func zonedCluster(t *testing.T, zones, keys []string) (_ *realcluster.Cluster, announced bool) {
	cluster := rig.Real(t, realcluster.Config{Primaries: 1, Replicas: 2})
	newFixture(t, rig.Open, cluster, nil).store(keys...)
	for node, zone := range zones {
		require.Eventually(t, func() bool {
			return cluster.Admin(node).DBSize(t.Context()).Val() == int64(len(keys))
		}, 10*time.Second, 10*time.Millisecond)
		announced = cluster.Admin(node).ConfigSet(t.Context(), "availability-zone", zone).Err() == nil
	}
	awaitListed(t, cluster, cluster.Addrs()...)
	if announced {
		awaitListed(t, cluster, zones...)
	}
	return cluster, announced
}

func TestReadsStayInTheirZoneAndNoneFailsWhenItsNodeIsKilled(t *testing.T) {
	t.Parallel()
	for home, role := range []string{"primary", "replica"} {
		t.Run(role, func(t *testing.T) {
			t.Parallel()
			zones, keys := keysOf("zone-", 3), keysOf("key:", 20)
			cluster, announced := zonedCluster(t, zones, keys)
			addrs := cluster.Addrs()
			zoneOf := func(addr string) string { return zones[slices.Index(addrs, addr)] }

			var log exchangeLog
			reader := func(way rig.Way, zone string, zoneOf func(string) string) *fixture {
				return newFixture(t, way, cluster, &redisbatch.Options{ReadFromReplicas: true, Zone: zone, ZoneOf: zoneOf, Hooks: log.hooks()}, readOnly)
			}
			servedBy := func(f *fixture) (used []string) {
				for range 30 {
					f.requireHits(keys...)
				}
				for _, exchange := range log.take() {
					if exchange.Statuses.OK > 0 && !slices.Contains(used, exchange.Addr) {
						used = append(used, exchange.Addr)
					}
				}
				return used
			}
			readers := map[string]*fixture{}
			for _, way := range rig.Ways() {
				assert.Subset(t, addrs[1:], servedBy(reader(way, "elsewhere", nil)), "with no node in the zone, the replicas serve")
				if announced {
					readers[fmt.Sprint(way, ", announced")] = reader(way, zones[home], nil)
				}
				readers[fmt.Sprint(way, ", ZoneOf")] = reader(way, zoneOf(addrs[home]), zoneOf)
			}

			for name, f := range readers {
				assert.Equal(t, addrs[home:home+1], servedBy(f), name)
			}
			require.NoError(t, cluster.Stop(home))
			for name, f := range readers {
				assert.NotContains(t, servedBy(f), addrs[home], name)
			}
		})
	}
}
