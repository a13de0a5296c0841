package behaviour

import (
	"context"
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

// checkMidMigration holds a slot half-way to target, and uses keys of it that
// have moved, have not, and do not exist.
func checkMidMigration(t *testing.T, f *fixture, target int) {
	keys := []string{"{t}moved", "{t}stayed", "{t}missing"}
	f.store(keys[:2]...)
	require.NoError(t, f.cluster.BeginMigration(redisbatch.Slot("t"), target))
	require.NoError(t, f.cluster.MigrateKeys(keys[0]))

	results, err := f.GetMany(t.Context(), keys)
	require.NoError(t, err)
	requireValues(t, keys[:2], results[:2])
	requireAll(t, redisbatch.NotFound, results[2:])
	assert.Equal(t, []redisbatch.Status{redisbatch.OK, redisbatch.OK, redisbatch.NotFound}, statuses(f.do(redisbatch.GetWithTTL(keys[0]), redisbatch.GetWithTTL(keys[1]), redisbatch.GetWithTTL(keys[2]))))
	assert.Equal(t, []redisbatch.Status{redisbatch.Conflict, redisbatch.Conflict}, statuses(f.do(redisbatch.PutIfAbsent(keys[0], nil, 0), redisbatch.PutIfAbsent(keys[1], nil, 0))))

	requireAll(t, redisbatch.OK, f.do(redisbatch.Put(keys[0], nil, 0), redisbatch.Put(keys[1], nil, 0), redisbatch.Put(keys[2], nil, 0)))
	requireAll(t, redisbatch.OK, f.do(redisbatch.DeleteIfEqual(keys[2], nil)))
	results, err = f.DeleteMany(t.Context(), keys)
	require.NoError(t, err)
	assert.Equal(t, []redisbatch.Status{redisbatch.OK, redisbatch.OK, redisbatch.NotFound}, statuses(results))

	f.store(keys...)
	require.NoError(t, f.cluster.MoveSlot(redisbatch.Slot("t"), target))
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

func TestANodeThatTheLayoutOmitsIsReachedByItsRedirect(t *testing.T) {
	t.Parallel()
	for name, readOnly := range map[string]bool{"primaries": false, "ReadOnly": true} {
		t.Run(name, func(t *testing.T) {
			eachCluster(t, func(t *testing.T, way rig.Way, cluster rig.Cluster) {
				source := cluster.Addrs()[cluster.NodeOf("t")]
				f := newFixture(t, way, cluster, nil, func(o *redis.ClusterOptions) {
					o.Addrs, o.ReadOnly, o.ClusterSlots = []string{source}, readOnly, allSlotsOn(func() string { return source })
				})
				keys := []string{"{t}moved", "{t}stayed", "{t}missing"}
				f.store(keys[:2]...)
				require.NoError(t, cluster.BeginMigration(redisbatch.Slot("t"), (cluster.NodeOf("t")+1)%3))
				require.NoError(t, cluster.MigrateKeys(keys[0]))

				results := f.do(redisbatch.Get(keys[0]), redisbatch.Get(keys[1]), redisbatch.Get(keys[2]))
				requireValues(t, keys[:2], results[:2])
				requireAll(t, redisbatch.NotFound, results[2:])
				assert.Equal(t, []redisbatch.Status{redisbatch.Conflict, redisbatch.OK, redisbatch.OK, redisbatch.OK, redisbatch.NotFound}, statuses(f.do(redisbatch.PutIfAbsent(keys[0], nil, 0),
					redisbatch.Put(keys[2], []byte("x"), 0), redisbatch.GetWithTTL(keys[2]), redisbatch.DeleteIfEqual(keys[2], []byte("x")), redisbatch.Delete(keys[2]))))
			})
		})
	}
}

func TestOnlyAMovedSlotsItemsAreSentAgain(t *testing.T) {
	eachStill(t, func(t *testing.T, way rig.Way, cluster rig.Cluster) {
		var log exchangeLog
		f := newFixture(t, way, cluster, &redisbatch.Options{MaxAttempts: 1, Hooks: log.hooks()})
		source := cluster.NodeOf("t")
		keys := slices.Concat(keysOf("{t}", 5), rig.KeysOn(cluster, source, 100, "key:"))
		f.store(keys...)
		require.NoError(t, cluster.MoveSlot(redisbatch.Slot("t"), (source+1)%3))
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
	t.Parallel()
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		cluster := rig.SharedReal(t)
		f := newFixture(t, way, cluster, nil)
		f.store("other")
		// The source sends the key on, but the target is not importing and sends it back.
		source := cluster.NodeOf("t")
		targetID := cluster.Admin((source + 1) % 3).ClusterMyID(t.Context()).Val()
		require.NoError(t, cluster.Admin(source).Do(t.Context(), "cluster", "setslot", redisbatch.Slot("t"), "migrating", targetID).Err())

		results, err := f.Do(t.Context(), []redisbatch.Op{redisbatch.Put("t", nil, 0), redisbatch.Get("other")})
		require.ErrorIs(t, err, redisbatch.ErrMoved)
		assert.True(t, redisbatch.Retryable(err))
		assert.Equal(t, []redisbatch.Status{redisbatch.Failed, redisbatch.OK}, statuses(results))
		require.NoError(t, cluster.Admin(source).Do(t.Context(), "cluster", "setslot", redisbatch.Slot("t"), "stable").Err())
	})
}

func TestRedirectAddressesAreSpelledAsGoRedisDoes(t *testing.T) {
	const from = "[::1]:7000"
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		for reply, want := range map[string]string{
			"MOVED 0 192.0.2.1:7001":   "192.0.2.1:7001",
			"ASK 0 node.invalid:7001":  "node.invalid:7001",
			"MOVED 0 :7001":            "[::1]:7001",
			"MOVED 0 2001:db8::2:7001": "[2001:db8::2]:7001",
		} {
			source, target := startScripted(t, always("-"+reply+"\r\n")), startScripted(t, always("$-1\r\n"))
			var log exchangeLog
			client := way.Cluster(t, []string{from}, &redisbatch.Options{Hooks: log.hooks()}, func(o *redis.ClusterOptions) {
				o.Dialer = dialOnly(map[string]string{from: source.addr, want: target.addr})
				o.ClusterSlots = func(context.Context) ([]redis.ClusterSlot, error) {
					return []redis.ClusterSlot{
						{Nodes: []redis.ClusterNode{{Addr: from}}},
						{Start: 1, End: redisbatch.NumSlots - 1, Nodes: []redis.ClusterNode{{Addr: want}}},
					}, nil
				}
			})
			_, err := client.GetMany(t.Context(), []string{""}) // in slot 0
			require.NoError(t, err, reply)
			exchanges := log.take()
			assert.Equal(t, want, exchanges[len(exchanges)-1].Addr)
		}
	})
}

// A key can expire between the node's check that it holds the key and the
// script's first command, which the server then refuses as not local.
func TestKeysThatExpireInAMigratingSlotAreMerelyMissing(t *testing.T) {
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		f := newFixture(t, way, rig.SharedReal(t), nil)
		keys := keysOf("{t}", 300)
		var puts, polls []redisbatch.Op
		for i, key := range keys {
			puts = append(puts, redisbatch.Put(key, nil, 200*time.Millisecond+time.Duration(i)*time.Millisecond))
			polls = append(polls, []redisbatch.Op{redisbatch.GetWithTTL(key), redisbatch.PutIfEqual(key, []byte("other"), nil, 0), redisbatch.DeleteIfEqual(key, []byte("other"))}[i%3])
		}
		f.do(puts...)
		require.NoError(t, f.cluster.BeginMigration(redisbatch.Slot("t"), (f.cluster.NodeOf("t")+1)%3))
		for len(polls) > 0 {
			next := polls[:min(len(polls), 5)] // those that expire next, so that each is polled as often as can be
			if f.do(next...)[0].Status == redisbatch.NotFound {
				polls = polls[1:]
			}
		}
	})
}

// Servers have lost acknowledged writes here: those of MSETEX, and on Valkey 9.1
// those that follow a script in a transaction.
func TestAnAtomicLosesNoWriteToAnAtomicMigration(t *testing.T) {
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		cluster := rig.SharedReal(t)
		if !cluster.SupportsAtomicMigration() {
			t.Skip("the server cannot migrate atomically")
		}
		f, source := newFixture(t, way, cluster, nil), cluster.NodeOf("t")
		var steps []step
		var setUp []redisbatch.Op
		for _, first := range []string{"Get", "GetWithTTL", "PutIfEqual", "Increment", "Script"} {
			for _, last := range []string{"Put", "PutIfPresent", "PutIfEqual", "Delete", "Expire", "GetAndExpire", "Increment"} {
				key := "{t}" + first + last
				steps = append(steps, step{name: "Atomic", key: key, parts: []step{
					{name: first, key: key, old: []byte("1"), value: []byte("2"), ttl: time.Hour},
					{name: last, key: key, old: []byte("2"), value: []byte("4")},
				}})
				setUp = append(setUp, redisbatch.Put(key, []byte("1"), 0))
			}
		}
		f.do(setUp...)
		// The source takes a snapshot of the slot, slowly, and passes later writes on after it.
		require.NoError(t, cluster.Admin(source).ConfigSet(t.Context(), "rdb-key-save-delay", "15000").Err())
		moved := make(chan error, 1)
		go func() { moved <- cluster.MoveSlotAtomically(redisbatch.Slot("t"), (source+1)%3) }()
		require.Eventually(t, func() bool {
			return strings.Contains(cluster.Admin(source).Info(t.Context(), "stats").Val(), "total_forks:1")
		}, 10*time.Second, 5*time.Millisecond)
		results, _ := f.Do(t.Context(), opsOf(steps))
		require.NoError(t, <-moved)

		for i, s := range steps {
			want := cell{value: "1", exists: true}
			if !errors.Is(results[i].Err, redisbatch.ErrInvalid) {
				require.True(t, want.explains(s, results[i]), describe(s, results[i]))
				want, _ = want.apply(s)
			}
			read := step{name: "GetWithTTL", key: s.key}
			got := f.do(read.op())[0]
			assert.True(t, want.explains(read, got), "%s should be %+v, and is %s", s.key, want, describe(read, got))
		}
	})
}
