package redisbatch

import (
	"slices"
	"testing"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch/internal/rig"
)

// checkMidMigration holds a slot half-way to target, and uses keys of it that
// have moved, have not, and do not exist.
func checkMidMigration(t *testing.T, f *fixture, target int) {
	keys := []string{"{t}moved", "{t}stayed", "{t}missing"}
	f.store(keys[:2]...)
	require.NoError(t, f.cluster.BeginMigration(Slot("t"), target))
	require.NoError(t, f.cluster.MigrateKeys(keys[0]))

	results, err := f.GetMany(t.Context(), keys)
	require.NoError(t, err)
	requireValues(t, keys[:2], results[:2])
	requireAll(t, NotFound, results[2:])
	assert.Equal(t, []Status{OK, OK, NotFound}, statuses(f.do(GetWithTTL(keys[0]), GetWithTTL(keys[1]), GetWithTTL(keys[2]))))
	assert.Equal(t, []Status{Conflict, Conflict}, statuses(f.do(PutIfAbsent(keys[0], nil, 0), PutIfAbsent(keys[1], nil, 0))))

	requireAll(t, OK, f.do(Put(keys[0], nil, 0), Put(keys[1], nil, 0), Put(keys[2], nil, 0)))
	requireAll(t, OK, f.do(DeleteIfEqual(keys[2], nil)))
	results, err = f.DeleteMany(t.Context(), keys)
	require.NoError(t, err)
	assert.Equal(t, []Status{OK, OK, NotFound}, statuses(results))

	f.store(keys...)
	require.NoError(t, f.cluster.MoveSlot(Slot("t"), target))
	f.requireHits(keys...)
}

func TestASlotHeldMidMigrationAnswersTruly(t *testing.T) {
	each(t, func(t *testing.T, f *fixture) { checkMidMigration(t, f, (f.cluster.NodeOf("t")+1)%3) })
}

func TestASlotMigratingToAnEmptyPrimaryAnswersTruly(t *testing.T) {
	t.Parallel()
	each(t, func(t *testing.T, f *fixture) {
		f.store("warm")
		target, err := f.cluster.AddPrimary()
		require.NoError(t, err)
		checkMidMigration(t, f, target)
	})
}

func TestANodeWithoutAClientIsReachedThroughTheClusterClient(t *testing.T) {
	for name, readOnly := range map[string]bool{"primaries": false, "ReadOnly": true} {
		t.Run(name, func(t *testing.T) {
			rig.Each(t, func(t *testing.T, cluster rig.Cluster) {
				f := newFixture(t, cluster, nil, func(o *redis.ClusterOptions) { o.ReadOnly = readOnly })
				f.store("warm")
				target := (cluster.NodeOf("t") + 1) % 3
				// A census that is already over and found nothing.
				over := make(chan struct{})
				close(over)
				setCensus := func(census chan struct{}) {
					f.topology.mu.Lock()
					defer f.topology.mu.Unlock()
					f.topology.census = census
				}
				keys := []string{"{t}moved", "{t}stayed", "{t}missing"}
				f.store(keys[:2]...)
				setCensus(over)
				f.topology.node(f.addr(target)).client.Store(nil)
				require.NoError(t, cluster.BeginMigration(Slot("t"), target))
				require.NoError(t, cluster.MigrateKeys(keys[0]))

				results := f.do(Get(keys[0]), Get(keys[1]), Get(keys[2]))
				requireValues(t, keys[:2], results[:2])
				requireAll(t, NotFound, results[2:])
				assert.Equal(t, []Status{Conflict, OK, OK, OK, NotFound}, statuses(f.do(PutIfAbsent(keys[0], nil, 0),
					Put(keys[2], []byte("x"), 0), GetWithTTL(keys[2]), DeleteIfEqual(keys[2], []byte("x")), Delete(keys[2]))))
				assert.Nil(t, f.topology.node(f.addr(target)).client.Load())
				setCensus(nil)
			})
		})
	}
}

func TestOnlyAMovedSlotsItemsAreSentAgain(t *testing.T) {
	rig.Each(t, func(t *testing.T, cluster rig.Cluster) {
		var log exchangeLog
		f := newFixture(t, cluster, &Options{MaxAttempts: 1, Hooks: log.hooks()})
		source := cluster.NodeOf("t")
		keys := slices.Concat(keysOf("{t}", 5), rig.KeysOn(cluster, source, 100, "key:"))
		f.store(keys...)
		require.NoError(t, cluster.MoveSlot(Slot("t"), (source+1)%3))
		log.take()

		f.requireHits(keys...)
		exchanges := log.take()
		require.Len(t, exchanges, 2)
		assert.Equal(t, 5, exchanges[0].Redirects)
		assert.NoError(t, exchanges[0].Err)
		assert.Equal(t, f.addr((source+1)%3), exchanges[1].Addr)
		assert.Equal(t, 5, exchanges[1].Items)

		f.requireHits(keys...)
		assert.Equal(t, 1, cluster.ErrorCount(source, "MOVED"), "the next call knows the new owner")
	})
}

func TestEndlessRedirectsEndInErrMoved(t *testing.T) {
	cluster := rig.SharedReal(t)
	f := newFixture(t, cluster, nil)
	f.store("other")
	// The source sends the key on, but the target is not importing and sends it back.
	source := cluster.NodeOf("t")
	targetID := cluster.Admin((source + 1) % 3).ClusterMyID(t.Context()).Val()
	require.NoError(t, cluster.Admin(source).Do(t.Context(), "cluster", "setslot", Slot("t"), "migrating", targetID).Err())

	results, err := f.Do(t.Context(), []Op{Put("t", nil, 0), Get("other")})
	require.ErrorIs(t, err, ErrMoved)
	assert.True(t, Retryable(err))
	assert.Equal(t, []Status{Failed, OK}, statuses(results))
	require.NoError(t, cluster.Admin(source).Do(t.Context(), "cluster", "setslot", Slot("t"), "stable").Err())
}

func TestRedirectAddressesAreSpelledAsGoRedisDoes(t *testing.T) {
	from := &node{addr: "[::1]:7000"}
	for reply, want := range map[string]string{
		"MOVED 1 10.0.0.1:7001":   "10.0.0.1:7001",
		"ASK 1 node.example:7001": "node.example:7001",
		"MOVED 1 :7001":           "[::1]:7001",
		"MOVED 1 fd00::2:7001":    "[fd00::2]:7001",
		"MOVED 1 ?:7001":          "?:7001",
	} {
		assert.Equal(t, want, redirectAddr(reply, from))
	}
}
