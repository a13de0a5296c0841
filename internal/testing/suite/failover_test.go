package suite

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/internal/testing/realcluster"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

func isPrimary(ctx context.Context, server *redis.Client) bool {
	return strings.Contains(server.Info(ctx, "replication").Val(), "role:master")
}

// awaitReplicas returns once every replica has all that its primary has written.
func awaitReplicas(t *testing.T, cluster *realcluster.Cluster) {
	t.Helper()
	info := func(node int) map[string]string {
		return cluster.Admin(node).InfoMap(t.Context(), "replication").Val()["Replication"]
	}
	for primary := range 3 {
		require.Eventually(t, func() bool {
			replica := info(cluster.ReplicaOf(primary))
			return replica["master_link_status"] == "up" && replica["master_repl_offset"] == info(primary)["master_repl_offset"]
		}, 10*time.Second, 10*time.Millisecond)
	}
}

func TestBatchesSucceedSoonAfterAReplicaIsPromoted(t *testing.T) {
	t.Parallel()
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		t.Parallel()
		for name, sicken := range map[string]func(rig.Cluster, int) error{"frozen": rig.Cluster.Freeze, "killed": rig.Cluster.Stop} {
			t.Run(name, func(t *testing.T) {
				t.Parallel()
				cluster := rig.Real(t, realcluster.Config{Replicas: 1, NodeTimeout: time.Second})
				f := newFixture(t, way, cluster, nil)
				keys := keysOf("key:", 300)
				f.store(keys...)
				awaitReplicas(t, cluster)
				require.NoError(t, sicken(cluster, 0))

				// The promotion comes after the last moment at which it had not happened.
				notYetPromoted := time.Now()
				for giveUp := time.Now().Add(30 * time.Second); ; {
					require.True(t, time.Now().Before(giveUp), "no recovery")
					if now := time.Now(); !isPrimary(t.Context(), cluster.Admin(cluster.ReplicaOf(0))) {
						notYetPromoted = now
					}
					results, err := f.GetMany(within(t, deadline), keys)
					require.NotContains(t, statuses(results), redisbatch.NotFound)
					if err == nil {
						requireValues(t, keys, results)
						break
					}
				}
				_, err := f.PutMany(within(t, promptly), itemsOf(keys, 0))
				require.NoError(t, err)
				t.Logf("recovered at most %v after the promotion", time.Since(notYetPromoted))
				assert.Less(t, time.Since(notYetPromoted), 2*time.Second)
			})
		}
	})
}

func TestAFailedPrimaryWithoutAReplicaFailsOnlyItsOwnItems(t *testing.T) {
	t.Parallel()
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		t.Parallel()
		cluster := rig.Real(t, realcluster.Config{NodeTimeout: 500 * time.Millisecond})
		warm := newFixture(t, way, cluster, nil)
		sick, healthy := rig.KeysOn(cluster, 0, 20, "key:"), slices.Concat(rig.KeysOn(cluster, 1, 20, "key:"), rig.KeysOn(cluster, 2, 20, "key:"))
		warm.store(healthy...)
		require.NoError(t, cluster.Stop(0))
		for node := 1; node < 3; node++ {
			require.Eventually(t, func() bool {
				return strings.Contains(cluster.Admin(node).ClusterNodes(t.Context()).Val(), "master,fail ")
			}, 20*time.Second, 20*time.Millisecond)
		}

		for _, f := range []*fixture{warm, newFixture(t, way, cluster, nil)} {
			results, err := f.GetMany(t.Context(), slices.Concat(sick, healthy))
			assert.True(t, redisbatch.Retryable(err), err)
			requireAll(t, redisbatch.Failed, results[:len(sick)])
			requireValues(t, healthy, results[len(sick):])
		}
	})
}

func readOnly(o *redis.ClusterOptions) { o.ReadOnly = true }

func TestReplicaReads(t *testing.T) {
	t.Parallel()
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		t.Parallel()
		cluster := rig.Real(t, realcluster.Config{Replicas: 1})
		replica := cluster.ReplicaOf(0)
		keys := rig.KeysOn(cluster, 0, 50, "key:")
		newFixture(t, way, cluster, nil).store(keys...)
		awaitReplicas(t, cluster)
		var log exchangeLog
		start := func(t *testing.T) *fixture {
			for node := range cluster.Addrs() { // a replica that was loading is unlisted until gossip has caught up
				require.Eventually(t, func() bool {
					return strings.Contains(fmt.Sprint(cluster.Admin(node).ClusterSlots(t.Context()).Val()), cluster.Addrs()[replica])
				}, 20*time.Second, 10*time.Millisecond)
			}
			f := newFixture(t, way, cluster, &redisbatch.Options{ReadFromReplicas: true, MaxAttempts: 1, Hooks: log.hooks()}, readOnly)
			log.take()
			f.requireHits(keys...)
			exchanges := log.take()
			require.Len(t, exchanges, 1)
			require.Equal(t, f.addr(replica), exchanges[0].Addr)
			require.True(t, exchanges[0].Replica)
			return f
		}

		t.Run("a call that writes goes to the primary", func(t *testing.T) {
			f := start(t)
			requireAll(t, redisbatch.OK, f.do(redisbatch.GetWithTTL(keys[0])))
			assert.Equal(t, f.addr(replica), log.take()[0].Addr)
			f.do(redisbatch.Get(keys[0]), redisbatch.Put(keys[1], valueOf(keys[1]), 0))
			exchanges := log.take()
			require.Len(t, exchanges, 1)
			assert.Equal(t, f.addr(0), exchanges[0].Addr)
		})

		t.Run("only commands that are known to read go to a replica", func(t *testing.T) {
			f := start(t)
			requireAll(t, redisbatch.OK, f.do(redisbatch.Command("STRLEN", keys[0]), redisbatch.Exists(keys[1])))
			assert.Equal(t, f.addr(replica), log.take()[0].Addr)
			for _, op := range []redisbatch.Op{redisbatch.Command("PERSIST", keys[0]), redisbatch.Script("return 1", keys[0]), redisbatch.GetAndExpire(keys[0], time.Hour)} {
				requireAll(t, redisbatch.OK, f.do(op))
				assert.Equal(t, f.addr(0), log.take()[0].Addr, op.Name())
			}
		})

		t.Run("without the option reads go to the primary", func(t *testing.T) {
			cluster.ResetCounts()
			newFixture(t, way, cluster, nil, readOnly).requireHits(keys[0])
			assert.Equal(t, [2]int{1, 0}, [2]int{cluster.CommandCount(0, "get"), cluster.CommandCount(replica, "get")})
		})

		t.Run("a miss is confirmed on the primary", func(t *testing.T) {
			f := start(t)
			require.NoError(t, cluster.BeginMigration(redisbatch.Slot(keys[0]), 1))
			require.NoError(t, cluster.MigrateKeys(keys[0]))
			awaitReplicas(t, cluster)
			f.requireHits(keys...)
			requireAll(t, redisbatch.NotFound, f.do(redisbatch.Get("missing")))
			requireAll(t, redisbatch.OK, f.do(redisbatch.Exists(keys[0])))
			assert.Equal(t, fmt.Sprintf(`"%d"`, len(valueOf(keys[0]))), show(f.do(redisbatch.Command("STRLEN", keys[0]))[0].Reply))
			require.NoError(t, cluster.MoveSlot(redisbatch.Slot(keys[0]), 1))
			f.requireHits(keys...)
			keys = keys[1:]
		})

		t.Run("the primary stands in for a loading replica", func(t *testing.T) {
			f, server := start(t), cluster.Admin(replica)
			require.NoError(t, server.ConfigSet(t.Context(), "key-load-delay", "500").Err())
			// A loading server answers once for every 2 MiB that it reads.
			require.NoError(t, cluster.Admin(0).ConfigSet(t.Context(), "rdbcompression", "no").Err())
			ballast, value := itemsOf(keysOf("{"+keys[0]+"}", 2000), time.Hour), make([]byte, 16<<10)
			for i := range ballast {
				ballast[i].Value = value
			}
			// The replica misses more than the backlog holds, so it must load everything again.
			require.NoError(t, cluster.Admin(0).ConfigSet(t.Context(), "repl-backlog-size", "16384").Err())
			require.NoError(t, cluster.Freeze(replica))
			require.NoError(t, cluster.Admin(0).ClientKillByFilter(t.Context(), "type", "replica").Err())
			_, err := f.PutMany(t.Context(), ballast)
			require.NoError(t, err)
			require.NoError(t, cluster.Resume(replica))
			require.Eventually(t, func() bool {
				return strings.Contains(server.Info(t.Context(), "persistence").Val(), "\nloading:1")
			}, 20*time.Second, 5*time.Millisecond)

			log.take()
			f.requireHits(keys...)
			exchanges := log.take()
			require.Len(t, exchanges, 2)
			assert.Equal(t, f.addr(0), exchanges[1].Addr)
			awaitReplicas(t, cluster)
		})

		for _, fault := range []struct {
			name   string
			sicken func(node int) error
		}{{"frozen", cluster.Freeze}, {"killed", cluster.Stop}} {
			t.Run("the primary stands in for a "+fault.name+" replica", func(t *testing.T) {
				f := start(t)
				require.NoError(t, fault.sicken(replica))
				for range 2 {
					log.take()
					results, err := f.GetMany(within(t, deadline), keys)
					require.NoError(t, err)
					requireValues(t, keys, results)
				}
				assert.Len(t, log.take(), 1, "the second call leaves the replica alone")
				if fault.name == "frozen" {
					require.NoError(t, cluster.Resume(replica))
				}
			})
		}
	})
}

func TestAReadOnlyClientDoesNotReadFromADemotedPrimary(t *testing.T) {
	t.Parallel()
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		t.Parallel()
		cluster := rig.Real(t, realcluster.Config{Replicas: 1})
		f, replica := newFixture(t, way, cluster, nil, readOnly), cluster.ReplicaOf(0)
		key := rig.KeysOn(cluster, 0, 1, "key:")[0]
		f.store(key)
		require.NoError(t, cluster.Admin(replica).ClusterFailover(t.Context()).Err())
		require.NoError(t, cluster.AwaitPromotion(replica))

		cluster.ResetCounts()
		f.requireHits(key)
		assert.Equal(t, [2]int{0, 1}, [2]int{cluster.CommandCount(0, "get"), cluster.CommandCount(replica, "get")})
	})
}
