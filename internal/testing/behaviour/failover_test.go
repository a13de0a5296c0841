package behaviour

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/clustertest"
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
		}, patiently, 10*time.Millisecond)
	}
}

var sickenings = map[string]func(rig.Cluster, int) error{"frozen": rig.Cluster.Freeze, "killed": rig.Cluster.Stop}

// awaitRecovery reads keys until a call succeeds, writes them once settle has
// returned, and returns how long that took. No key may go missing meanwhile.
func (f *fixture) awaitRecovery(keys []string, settle func()) time.Duration {
	for start := time.Now(); ; time.Sleep(20 * time.Millisecond) {
		results, err := f.GetMany(within(f.t, deadline), keys)
		require.NotContains(f.t, statuses(results), redisbatch.NotFound)
		if err == nil {
			requireValues(f.t, keys, results)
			settle()
			_, err = f.PutMany(within(f.t, patiently), itemsOf(keys, 0))
			require.NoError(f.t, err)
			return time.Since(start)
		}
		require.Less(f.t, time.Since(start), patiently, err)
	}
}

// The new owner is a node that the Client knows, as a promoted replica is.
func TestBatchesSucceedSoonAfterASickNodesSlotsGetANewOwner(t *testing.T) {
	for name, sicken := range sickenings {
		for _, outage := range []time.Duration{time.Second, 1700 * time.Millisecond, 7 * time.Second} {
			t.Run(fmt.Sprint(name, " for ", outage), func(t *testing.T) {
				virtual(t, func(t *testing.T, f *fixture) {
					keys := keysOf("key:", 30)
					f.store(keys...)
					require.NoError(t, sicken(f.cluster, 0))
					time.AfterFunc(outage, func() {
						for _, key := range keys {
							if f.cluster.NodeOf(key) == 0 {
								assert.NoError(t, f.cluster.MoveSlot(redisbatch.Slot(key), 1))
							}
						}
					})
					assert.Less(t, f.awaitRecovery(keys, func() {})-outage, 2*time.Second)
				})
			})
		}
	}
}

func TestBatchesSucceedAfterARealReplicaIsPromoted(t *testing.T) {
	t.Parallel()
	for name, sicken := range sickenings {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			cluster := rig.Real(t, realcluster.Config{Replicas: 1})
			keys := keysOf("key:", 300)
			var fixtures []*fixture
			for _, way := range rig.Ways() {
				f := newFixture(t, way, cluster, nil)
				fixtures = append(fixtures, f)
				f.store(keys...)
			}
			awaitReplicas(t, cluster)
			require.NoError(t, sicken(cluster, 0))
			var failover sync.WaitGroup
			defer failover.Wait()
			failover.Go(func() { assert.NoError(t, cluster.AwaitFailover(cluster.ReplicaOf(0))) })
			for _, f := range fixtures {
				f.awaitRecovery(keys, failover.Wait)
			}
			replica := cluster.Admin(cluster.ReplicaOf(0))
			assert.True(t, isPrimary(t.Context(), replica), replica.ClusterNodes(t.Context()).String())
		})
	}
}

func TestAFailedPrimaryWithoutAReplicaFailsOnlyItsOwnItems(t *testing.T) {
	t.Parallel()
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		t.Parallel()
		cluster := rig.Real(t, realcluster.Config{})
		warm := newFixture(t, way, cluster, nil)
		sick, healthy := rig.KeysOn(cluster, 0, 20, "key:"), slices.Concat(rig.KeysOn(cluster, 1, 20, "key:"), rig.KeysOn(cluster, 2, 20, "key:"))
		warm.store(healthy...)
		require.NoError(t, cluster.Stop(0))
		require.NoError(t, cluster.AwaitFailure(0))

		for _, f := range []*fixture{warm, newFixture(t, way, cluster, nil)} {
			results, err := f.GetMany(t.Context(), slices.Concat(sick, healthy))
			assert.True(t, redisbatch.Retryable(err), err)
			requireAll(t, redisbatch.Failed, results[:len(sick)])
			requireValues(t, healthy, results[len(sick):])
		}
	})
}

func readOnly(o *redis.ClusterOptions) { o.ReadOnly = true }

// A replicaReader reads keys of node 0 from that node's replica.
type replicaReader struct {
	*fixture
	log     exchangeLog
	replica int
	keys    []string
}

func newReplicaReader(t *testing.T, way rig.Way, cluster rig.Cluster, replica int, keys []string) *replicaReader {
	r := &replicaReader{replica: replica, keys: keys}
	r.fixture = newFixture(t, way, cluster, &redisbatch.Options{ReadFromReplicas: true, MaxAttempts: 1, Hooks: r.log.hooks()}, readOnly)
	return r
}

// replicaServesAlone runs ops, and reports whether the replica's one exchange did for them.
func (r *replicaReader) replicaServesAlone(ops ...redisbatch.Op) bool {
	r.log.take()
	requireAll(r.t, redisbatch.OK, r.do(ops...))
	exchanges := r.log.take()
	return len(exchanges) == 1 && exchanges[0].Addr == r.addr(r.replica) && exchanges[0].Replica
}

// primaryServesAlone is replicaServesAlone for the primary.
func (r *replicaReader) primaryServesAlone(ops ...redisbatch.Op) bool {
	r.log.take()
	requireAll(r.t, redisbatch.OK, r.do(ops...))
	exchanges := r.log.take()
	return len(exchanges) == 1 && exchanges[0].Addr == r.addr(0) && !exchanges[0].Replica
}

func (r *replicaReader) gets() (ops []redisbatch.Op) {
	for _, key := range r.keys {
		ops = append(ops, redisbatch.Get(key))
	}
	return ops
}

// checkRouting checks which ops go to the replica. holds decides how many chances
// a read gets, since the primary stands in for a replica that a busy machine slows.
func (r *replicaReader) checkRouting(holds func(func() bool) bool) {
	key, other := r.keys[0], r.keys[1]
	for _, ops := range [][]redisbatch.Op{r.gets(), {redisbatch.GetWithTTL(key)}, {redisbatch.Command("STRLEN", key), redisbatch.Exists(other)}} {
		assert.True(r.t, holds(func() bool { return r.replicaServesAlone(ops...) }), ops[0].Name())
	}
	for _, ops := range [][]redisbatch.Op{
		{redisbatch.Get(key), redisbatch.Put(other, valueOf(other), 0)},
		{redisbatch.Command("PERSIST", key)}, {redisbatch.Script("return 1", key)}, {redisbatch.GetAndExpire(key, time.Hour)},
	} {
		assert.True(r.t, holds(func() bool { return r.primaryServesAlone(ops...) }), ops[0].Name())
	}

	r.cluster.ResetCounts()
	newFixture(r.t, r.way, r.cluster, nil, readOnly).requireHits(key)
	assert.Equal(r.t, [2]int{1, 0}, [2]int{r.cluster.CommandCount(0, "get"), r.cluster.CommandCount(r.replica, "get")},
		"without the option reads go to the primary")
}

// withVirtualReplica runs test on a reader that has used its replica.
func withVirtualReplica(t *testing.T, test func(t *testing.T, r *replicaReader, cluster *clustertest.Cluster)) {
	rig.Virtual(t, func(t *testing.T, way rig.Way, cluster *clustertest.Cluster) {
		replica, err := cluster.AddReplica(0)
		require.NoError(t, err)
		r := newReplicaReader(t, way, cluster, replica, rig.KeysOn(cluster, 0, 50, "key:"))
		newFixture(t, way, cluster, nil).store(r.keys...)
		require.True(t, r.replicaServesAlone(r.gets()...))
		test(t, r, cluster)
	})
}

func TestOnlyCallsThatAreKnownToReadGoToAReplica(t *testing.T) {
	withVirtualReplica(t, func(_ *testing.T, r *replicaReader, _ *clustertest.Cluster) {
		r.checkRouting(func(condition func() bool) bool { return condition() })
	})
}

func TestThePrimaryStandsInForALoadingReplica(t *testing.T) {
	withVirtualReplica(t, func(t *testing.T, r *replicaReader, cluster *clustertest.Cluster) {
		require.NoError(t, cluster.Refuse(r.replica, len(r.keys), "LOADING Redis is loading the dataset in memory"))
		r.requireHits(r.keys...)
		exchanges := r.log.take()
		require.Len(t, exchanges, 2)
		assert.Equal(t, r.addr(0), exchanges[1].Addr)
	})
}

func TestThePrimaryStandsInForASickReplicaWithinTheDeadline(t *testing.T) {
	for name, sicken := range sickenings {
		t.Run(name, func(t *testing.T) {
			withVirtualReplica(t, func(t *testing.T, r *replicaReader, cluster *clustertest.Cluster) {
				require.NoError(t, sicken(cluster, r.replica))
				for range 2 {
					r.log.take()
					results, err := r.GetMany(within(t, deadline), r.keys)
					require.NoError(t, err)
					requireValues(t, r.keys, results)
				}
				assert.Len(t, r.log.take(), 1, "the second call leaves the replica alone")
			})
		})
	}
}

func TestReadsFromARealReplica(t *testing.T) {
	t.Parallel()
	cluster := rig.Real(t, realcluster.Config{Replicas: 1})
	replica := cluster.ReplicaOf(0)
	keys := rig.KeysOn(cluster, 0, 50, "key:")
	newFixture(t, rig.Open, cluster, nil).store(keys...)
	awaitReplicas(t, cluster)
	// stage has each way use the replica, applies change, and then checks each way.
	stage := func(name string, change func(t *testing.T), check func(r *replicaReader)) {
		t.Run(name, func(t *testing.T) {
			awaitListed(t, cluster, cluster.Addrs()[replica])
			var readers []*replicaReader
			for _, way := range rig.Ways() {
				r := newReplicaReader(t, way, cluster, replica, keys)
				require.True(t, rig.Eventually(func() bool { return r.replicaServesAlone(r.gets()...) }))
				readers = append(readers, r)
			}
			change(t)
			for _, r := range readers {
				check(r)
			}
		})
	}
	hits := func(r *replicaReader) { r.requireHits(keys...) }

	stage("routing", func(*testing.T) {}, func(r *replicaReader) { r.checkRouting(rig.Eventually) })

	stage("a miss is confirmed on the primary", func(t *testing.T) {
		require.NoError(t, cluster.BeginMigration(redisbatch.Slot(keys[0]), 1))
		require.NoError(t, cluster.MigrateKeys(keys[0]))
		awaitReplicas(t, cluster)
	}, func(r *replicaReader) {
		hits(r)
		requireAll(r.t, redisbatch.NotFound, r.do(redisbatch.Get("missing")))
		requireAll(r.t, redisbatch.OK, r.do(redisbatch.Exists(keys[0])))
		assert.Equal(r.t, fmt.Sprintf(`"%d"`, len(valueOf(keys[0]))), show(r.do(redisbatch.Command("STRLEN", keys[0]))[0].Reply))
	})

	moved := keys[0]
	keys = keys[1:]
	stage("the slot has moved", func(t *testing.T) { require.NoError(t, cluster.MoveSlot(redisbatch.Slot(moved), 1)) },
		func(r *replicaReader) { r.requireHits(append(slices.Clone(keys), moved)...) })

	stage("loading", func(t *testing.T) { makeReplicaLoad(t, cluster, keys[0]) }, hits)
	awaitReplicas(t, cluster)

	stage("frozen", func(t *testing.T) { require.NoError(t, cluster.Freeze(replica)) }, hits)
	require.NoError(t, cluster.Resume(replica))
	stage("killed", func(t *testing.T) { require.NoError(t, cluster.Stop(replica)) }, hits)
}

// makeReplicaLoad returns once node 0's replica has begun a load of about a second.
func makeReplicaLoad(t *testing.T, cluster *realcluster.Cluster, keyOfNode string) {
	ctx, replica := t.Context(), cluster.ReplicaOf(0)
	require.NoError(t, cluster.Admin(replica).ConfigSet(ctx, "key-load-delay", "500").Err())
	// A loading server answers once for every 2 MiB that it reads.
	require.NoError(t, cluster.Admin(0).ConfigSet(ctx, "rdbcompression", "no").Err())
	ballast, value := itemsOf(keysOf("{"+keyOfNode+"}", 2000), time.Hour), make([]byte, 16<<10)
	for i := range ballast {
		ballast[i].Value = value
	}
	// The replica misses more than the backlog holds, so it must load everything again.
	require.NoError(t, cluster.Admin(0).ConfigSet(ctx, "repl-backlog-size", "16384").Err())
	require.NoError(t, cluster.Freeze(replica))
	require.NoError(t, cluster.Admin(0).ClientKillByFilter(ctx, "type", "replica").Err())
	_, err := newFixture(t, rig.Open, cluster, nil).PutMany(ctx, ballast)
	require.NoError(t, errors.Join(err, cluster.Resume(replica)))
	require.True(t, rig.Eventually(func() bool {
		// A test that was held up for the whole load finds the ballast instead.
		return strings.Contains(cluster.Admin(replica).Info(ctx, "persistence").Val(), "\nloading:1") ||
			cluster.Admin(replica).DBSize(ctx).Val() > int64(len(ballast))
	}))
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
