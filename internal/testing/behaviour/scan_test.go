package behaviour

import (
	"context"
	"errors"
	"math/rand/v2"
	"net"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/alicebob/miniredis/v2"
	"github.com/alicebob/miniredis/v2/proto"
	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/clustertest"
	"github.com/redisbatch/redisbatch/internal/testing/realcluster"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

// scanAll returns the distinct keys of a scan, which must not fail. It calls
// afterPage, if that is not nil, with the number of each page from 0.
func scanAll(f *fixture, opts redisbatch.ScanOptions, afterPage func(page int)) []string {
	f.t.Helper()
	var all []string
	page := 0
	for keys, err := range f.Scan(within(f.t, time.Minute), opts) {
		require.NoError(f.t, err)
		require.NotEmpty(f.t, keys)
		all = append(all, keys...)
		if afterPage != nil {
			afterPage(page)
		}
		page++
	}
	slices.Sort(all)
	return slices.Compact(all)
}

// requireScanned expects got, which is sorted, to be the keys of want.
func requireScanned(t *testing.T, want, got []string) {
	t.Helper()
	missed := slices.DeleteFunc(slices.Clone(want), func(key string) bool {
		_, found := slices.BinarySearch(got, key)
		return found
	})
	require.Empty(t, missed[:min(len(missed), 10)], "%d keys were missed", len(missed))
	require.Equal(t, len(want), len(got), "other keys were yielded")
}

// scanFailure returns the error that a scan ends with.
func scanFailure(ctx context.Context, f *fixture, opts redisbatch.ScanOptions) (last error) {
	for _, err := range f.Scan(ctx, opts) {
		require.NoError(f.t, last, "the scan went on after an error")
		last = err
	}
	return last
}

// halfMove opens a migration of key's slot, and moves key and more.
func halfMove(f *fixture, key string, to int, more ...string) {
	f.t.Helper()
	require.NoError(f.t, f.cluster.BeginMigration(redisbatch.Slot(key), to))
	require.NoError(f.t, f.cluster.MigrateKeys(append([]string{key}, more...)...))
}

func storeHashes(f *fixture, keys []string) {
	var ops []redisbatch.Op
	for _, key := range keys {
		ops = append(ops, redisbatch.Command("HSET", key, "f", "v"))
	}
	f.do(ops...)
}

// The slot of {b} starts on node 0, and that of {a} on node 2.
var slotOfB = redisbatch.Slot("b")

func requireFilters(f *fixture, prefix string, disturb func(texts, hashes []string)) {
	t := f.t
	texts, hashes := keysOf(prefix+"text:", 300), keysOf(prefix+"hash:", 300)
	f.store(texts...)
	storeHashes(f, hashes)
	disturb(texts, hashes)
	requireScanned(t, slices.Concat(texts, hashes), scanAll(f, redisbatch.ScanOptions{}, nil))
	requireScanned(t, texts, scanAll(f, redisbatch.ScanOptions{Match: "*text:*", Count: 50}, nil))
	requireScanned(t, hashes, scanAll(f, redisbatch.ScanOptions{Type: "hash", Count: 50}, nil))
	assert.Empty(t, scanAll(f, redisbatch.ScanOptions{Match: "*text:*", Type: "hash"}, nil))

	deleted, err := f.DeleteMatching(t.Context(), "*hash:*")
	require.NoError(t, err)
	assert.Equal(t, len(hashes), deleted)
	requireScanned(t, texts, scanAll(f, redisbatch.ScanOptions{}, nil))
}

func TestScanAndDeleteMatchingFilterKeys(t *testing.T) {
	each(t, func(_ *testing.T, f *fixture) { requireFilters(f, "", func(_, _ []string) {}) })
}

func TestScanAndDeleteMatchingFilterAHalfMovedSlotAlike(t *testing.T) {
	t.Parallel()
	each(t, func(_ *testing.T, f *fixture) {
		requireFilters(f, "{a}", func(texts, hashes []string) { halfMove(f, texts[0], 0, slices.Concat(texts[:150], hashes[:150])...) })
	})
}

func TestScanServesASingleServer(t *testing.T) {
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		t.Run("fake", func(t *testing.T) {
			requireFilters(newSingleFixture(t, way, miniredis.RunT(t).Addr(), nil), "", func(_, _ []string) {})
		})
		t.Run("real", func(t *testing.T) {
			rig.RequireServer(t)
			server, err := realcluster.StartStandalone()
			require.NoError(t, err)
			t.Cleanup(server.Close)
			requireFilters(newSingleFixture(t, way, server.Addr(), nil), "", func(_, _ []string) {})
		})
	})
}

func TestScanFollowsSlotsToANodeThatIsDone(t *testing.T) {
	t.Parallel()
	each(t, func(t *testing.T, f *fixture) {
		keys := slices.Concat(rig.KeysOn(f.cluster, 2, 500, "key:"), keysOf("{a}", 50)) // Node 0 has none, and is done at once.
		f.store(keys...)
		unscanned := append([]string{"a"}, keys[:3]...)
		got := scanAll(f, redisbatch.ScanOptions{Count: 10}, func(page int) {
			if page > 0 && page%7 == 0 && len(unscanned) > 0 {
				require.NoError(t, f.cluster.MoveSlot(redisbatch.Slot(unscanned[0]), 0))
				unscanned = unscanned[1:]
			}
		})
		require.Empty(t, unscanned)
		requireScanned(t, keys, got)
	})
}

func TestScanFindsASlotThatLeftAndCameBack(t *testing.T) {
	t.Parallel()
	each(t, func(t *testing.T, f *fixture) {
		keys := slices.Concat(rig.KeysOn(f.cluster, 0, 300, "key:"), keysOf("{b}", 200))
		f.store(keys...)
		requireScanned(t, keys, scanAll(f, redisbatch.ScanOptions{Count: 20}, func(page int) {
			if to, due := map[int]int{1: 1, 6: 0}[page]; due {
				require.NoError(t, f.cluster.MoveSlot(slotOfB, to))
			}
		}))
	})
}

func TestScanReachesAnImportingPrimaryThatOwnsNoSlot(t *testing.T) {
	t.Parallel()
	rig.Each(t, func(t *testing.T, cluster rig.Cluster) {
		keys, fixtures := keysOf("{a}", 100), []*fixture{}
		for _, way := range rig.Ways() {
			f := newFixture(t, way, cluster, nil)
			f.store(keys...)
			fixtures = append(fixtures, f)
		}
		added, err := cluster.AddPrimary()
		require.NoError(t, err)
		halfMove(fixtures[0], keys[0], added, keys[:50]...)
		for _, f := range fixtures {
			requireScanned(t, keys, scanAll(f, redisbatch.ScanOptions{}, nil))
		}
	})
}

// The slot is too large to be listed, so its source is scanned and then its target.
// Between the two it completes its move, comes back, and starts to move again.
func TestScanCoversALargeHalfMovedSlotWhoseKeysGoBack(t *testing.T) {
	if testing.Short() {
		t.Skip("it moves 21,000 keys twice")
	}
	t.Parallel()
	sampled(t, func(t *testing.T, f *fixture) {
		keys := keysOf("{b}", 21_000)
		f.store(keys...)
		halfMove(f, keys[0], 1, keys[:500]...)
		var all []string
		wentBack := false
		for page, err := range f.Scan(within(t, 2*time.Minute), redisbatch.ScanOptions{Count: 100}) {
			require.NoError(t, err)
			require.Less(t, len(page), 1000, "the slot was read in one piece")
			all = append(all, page...)
			if !wentBack && slices.Contains(keys[:500], page[0]) {
				wentBack = true
				require.NoError(t, f.cluster.MoveSlot(slotOfB, 0))
				halfMove(f, keys[len(keys)-1], 1)
			}
		}
		require.True(t, wentBack)
		slices.Sort(all)
		requireScanned(t, keys, slices.Compact(all))
	})
}

// moveInSteps moves the slot of keys, and leaves it half-moved for a moment.
func moveInSteps(cluster rig.Cluster, random *rand.Rand, keys []string, to int) error {
	slot := redisbatch.Slot(keys[0])
	err := errors.Join(cluster.BeginMigration(slot, to), cluster.MigrateKeys(keys[:1+random.IntN(len(keys))]...))
	time.Sleep(time.Duration(random.IntN(2000)) * time.Microsecond)
	return errors.Join(err, cluster.MoveSlot(slot, to))
}

// scanWhileSlotsMove scans again and again, while move takes six slots from node to
// node without a rest. stored are the keys that the cluster has already.
func scanWhileSlotsMove(f *fixture, stored []string, move func(random *rand.Rand, keys []string, to int) error) {
	t := f.t
	seed := rig.Seed(t)
	var moving [][]string
	for _, tag := range keysOf("moving", 6) {
		moving = append(moving, keysOf("{"+tag+"}", 100))
	}
	keys := append(slices.Concat(moving...), keysOf("key:", 1000)...)
	f.store(keys...)
	keys = append(keys, stored...)

	ctx, stop := context.WithCancel(t.Context())
	var resharder sync.WaitGroup
	var moves atomic.Int64
	defer resharder.Wait()
	defer stop()
	resharder.Go(func() {
		for random := rand.New(rand.NewPCG(seed, 0)); ctx.Err() == nil; moves.Add(1) {
			keys := moving[random.IntN(len(moving))]
			if !assert.NoError(t, move(random, keys, (f.cluster.NodeOf(keys[0])+1+random.IntN(2))%3)) {
				return
			}
		}
	})
	random, scans := rand.New(rand.NewPCG(seed, 1)), 0
	for ; !t.Failed() && (moves.Load() < 10 || scans < sized(5, 2)); scans++ {
		opts := redisbatch.ScanOptions{Count: 10 + random.IntN(100), Type: []string{"", "string"}[random.IntN(2)]}
		requireScanned(t, keys, scanAll(f, opts, func(int) { time.Sleep(time.Duration(random.IntN(3)) * time.Millisecond) }))
	}
	t.Logf("%d scans during %d slot moves", scans, moves.Load())
}

func TestScanMissesNoKeyUnderContinuousResharding(t *testing.T) { virtual(t, scanWhileResharding) }

func TestScanMissesNoKeyUnderContinuousReshardingOfRealServers(t *testing.T) {
	t.Parallel()
	rig.EachWay(t, func(t *testing.T, way rig.Way) { scanWhileResharding(t, newFixture(t, way, rig.SharedReal(t), nil)) })
}

func scanWhileResharding(_ *testing.T, f *fixture) {
	stuck := keysOf("{a}", 100)
	f.store(stuck...)
	halfMove(f, stuck[0], 0, stuck[:50]...)
	scanWhileSlotsMove(f, stuck, func(random *rand.Rand, keys []string, to int) error { return moveInSteps(f.cluster, random, keys, to) })
}

// No slot stays half-moved here, since servers then refuse an atomic migration.
func TestScanMissesNoKeyUnderContinuousAtomicResharding(t *testing.T) {
	t.Parallel()
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		cluster := rig.SharedReal(t)
		if !cluster.SupportsAtomicMigration() {
			t.Skip("the server has no atomic slot migration")
		}
		scanWhileSlotsMove(newFixture(t, way, cluster, nil), nil, func(_ *rand.Rand, keys []string, to int) error {
			return cluster.MoveSlotAtomically(redisbatch.Slot(keys[0]), to)
		})
	})
}

func TestScanGoesOnAfterAFailover(t *testing.T) {
	t.Parallel()
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		t.Parallel()
		cluster := rig.Real(t, realcluster.Config{Replicas: 1})
		f := newFixture(t, way, cluster, nil)
		keys := keysOf("key:", 1500)
		f.store(keys...)
		awaitReplicas(t, cluster)
		var failover sync.WaitGroup
		defer failover.Wait()
		requireScanned(t, keys, scanAll(f, redisbatch.ScanOptions{Count: 20}, func(page int) {
			switch page {
			case 3: // The primary lives on, as a replica.
				require.NoError(t, cluster.Admin(cluster.ReplicaOf(0)).ClusterFailover(t.Context()).Err())
				require.NoError(t, cluster.AwaitPromotion(cluster.ReplicaOf(0)))
			case 10:
				require.NoError(t, cluster.Stop(1))
				failover.Go(func() { assert.NoError(t, cluster.AwaitFailover(cluster.ReplicaOf(1))) })
			}
		}))
	})
}

func TestScanStartsANodeOverWhenItHasRestarted(t *testing.T) {
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		keys := keysOf("key:", 900)
		scanWith := func(f *fixture, restart func()) {
			f.store(keys...)
			requireScanned(f.t, keys, scanAll(f, redisbatch.ScanOptions{Count: 20}, func(page int) {
				if page == 7 {
					restart()
				}
			}))
		}
		t.Run("fake", func(t *testing.T) {
			rig.Bubble(t, func(t *testing.T) {
				cluster := new(clustertest.Network).Run(t, 3)
				scanWith(newFixture(t, way, cluster, nil), func() { require.NoError(t, errors.Join(cluster.Stop(0), cluster.Restart(0))) })
			})
		})
		t.Run("real", func(t *testing.T) {
			rig.RequireServer(t)
			server, err := realcluster.StartStandalone()
			require.NoError(t, err)
			t.Cleanup(server.Close)
			var loading sync.Mutex // keeps the scan, which reads ahead, from the empty server
			f := newSingleFixture(t, way, server.Addr(), nil, rig.Via(func(ctx context.Context, network, addr string) (net.Conn, error) {
				conn, err := new(net.Dialer).DialContext(ctx, network, addr)
				loading.Lock()
				defer loading.Unlock()
				return conn, err
			}))
			scanWith(f, func() {
				loading.Lock()
				defer loading.Unlock()
				require.NoError(t, errors.Join(server.Stop(), server.Restart()))
				for _, key := range keys { // as if it had loaded them from disk
					require.NoError(t, server.Admin().Set(t.Context(), key, "v", 0).Err())
				}
			})
		})
	})
}

func TestScanOutlastsPassingFaults(t *testing.T) {
	rig.Virtual(t, func(t *testing.T, way rig.Way, cluster *clustertest.Cluster) {
		f := newFixture(t, way, cluster, nil)
		keys := keysOf("key:", 600)
		f.store(keys...)
		require.NoError(t, errors.Join(cluster.LoseReplies(0, 2), cluster.Refuse(1, 2, "LOADING Redis is loading the dataset in memory")))
		requireScanned(t, keys, scanAll(f, redisbatch.ScanOptions{Count: 50}, nil))
		assert.Equal(t, 2, cluster.ErrorCount(1, "LOADING"))
	})
}

func TestScanAndDeleteMatchingFailWhenANodeIsDead(t *testing.T) {
	virtual(t, func(t *testing.T, f *fixture) {
		f.store(keysOf("key:", 300)...)
		require.NoError(t, f.cluster.Stop(1))
		ctx := within(t, 25*time.Second)
		_, deleteErr := f.DeleteMatching(ctx, "key:*")
		for _, err := range []error{deleteErr, scanFailure(ctx, f, redisbatch.ScanOptions{})} {
			nodeErr, ok := errors.AsType[*redisbatch.NodeError](err)
			require.True(t, ok, err)
			assert.Equal(t, f.addr(1), nodeErr.Addr)
			assert.True(t, redisbatch.Retryable(err), err)
		}
		assert.NoError(t, ctx.Err())
	})
}

func TestScanEndsWithItsCallerOrItsContextOrItsClient(t *testing.T) {
	virtual(t, func(t *testing.T, f *fixture) {
		f.store(keysOf("key:", 600)...)
		f.cluster.ResetCounts()
		for range f.Scan(t.Context(), redisbatch.ScanOptions{Count: 10}) {
			time.Sleep(time.Minute)
			break
		}
		f.awaitIdle()
		assert.Equal(t, 1+3*2, total(f.cluster.CommandCount, "scan"), "the page that was yielded, and two ahead on each primary")

		assert.Panics(t, func() {
			for range f.Scan(t.Context(), redisbatch.ScanOptions{Count: 10}) {
				panic("in the caller's loop")
			}
		})
		f.awaitIdle()

		require.NoError(t, f.cluster.Freeze(1))
		start := time.Now()
		assert.ErrorIs(t, scanFailure(within(t, deadline), f, redisbatch.ScanOptions{}), context.DeadlineExceeded)
		assert.Equal(t, deadline, time.Since(start))
		require.NoError(t, errors.Join(f.cluster.Resume(1), f.Shut()))
		assert.ErrorIs(t, scanFailure(t.Context(), f, redisbatch.ScanOptions{}), redis.ErrClosed)
		assert.Less(t, time.Since(start), 2*deadline)
	})
}

// A pattern that matches few keys leaves only the cost of the walk itself.
func TestScanTakesAsManyRoundTripsOnAnyNumberOfPrimaries(t *testing.T) {
	const roundTrip = 2 * time.Millisecond
	for primaries, stored := range map[int]int{3: 4500, 60: 100, 64: sized(100_000, 100), 100: 100} {
		t.Run(strconv.Itoa(primaries), func(t *testing.T) {
			rig.Bubble(t, func(t *testing.T) {
				cluster := new(clustertest.Network).Run(t, primaries)
				f := newFaultyFixture(t, rig.Open, cluster, nil)
				wanted := keysOf("wanted:", 10)
				f.store(append(keysOf("other:", stored-len(wanted)), wanted...)...)
				require.NoError(t, scanFailure(t.Context(), f, redisbatch.ScanOptions{Match: "none", Count: stored})) // It connects.
				for _, addr := range cluster.Addrs() {
					f.net.SetLatency(addr, roundTrip)
				}
				start := time.Now()
				requireScanned(t, wanted, scanAll(f, redisbatch.ScanOptions{Match: "wanted:*"}, nil))
				assert.LessOrEqual(t, time.Since(start), 3*roundTrip, "one for the server's mode, and two pages")
			})
		})
	}
}

// The server's cursor names the page's last key, and it goes on from the second key
// that is not less, as Kvrocks does. So it skips one if that key has been deleted.
func TestDeleteMatchingLeavesNoKeyOnAServerWhoseCursorIsAKey(t *testing.T) {
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		var mu sync.Mutex
		keys := slices.Sorted(slices.Values(keysOf("key:", 3000)))
		server := startScripted(t, func(args []string) string {
			mu.Lock()
			defer mu.Unlock()
			switch args[0] {
			case "scan":
				from, cursor := 0, "0"
				if args[1] != "0" {
					from, _ = slices.BinarySearch(keys, args[1])
					from++
				}
				page := keys[from:min(from+100, len(keys))]
				if from+len(page) < len(keys) {
					cursor = page[len(page)-1]
				}
				return proto.Array(proto.String(cursor), proto.Strings(page...))
			case "unlink":
				before := len(keys)
				keys = slices.DeleteFunc(keys, func(key string) bool { return slices.Contains(args[1:], key) })
				return proto.Int(before - len(keys))
			}
			return "-ERR unknown command\r\n"
		})
		deleted, err := newSingleFixture(t, way, server.addr, nil).DeleteMatching(t.Context(), "key:*")
		require.NoError(t, err)
		assert.Equal(t, 3000, deleted)
		assert.Empty(t, keys)
	})
}

func TestScanRefusesBadInput(t *testing.T) {
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		f := newFixture(t, way, clustertest.Run(t, 3), nil)
		f.store("key")
		assert.ErrorIs(t, scanFailure(t.Context(), f, redisbatch.ScanOptions{Count: -1}), redisbatch.ErrInvalid)
		_, err := f.DeleteMatching(t.Context(), "")
		assert.ErrorIs(t, err, redisbatch.ErrInvalid)
		f.requireHits("key")
	})
}

func TestNewDoesNotTakeOneNodeForTheWholeClusterInAScan(t *testing.T) {
	rig.Each(t, func(t *testing.T, cluster rig.Cluster) {
		f := newSingleFixture(t, rig.New, cluster.Addrs()[0], nil)
		assert.ErrorContains(t, scanFailure(t.Context(), f, redisbatch.ScanOptions{}), "ClusterClient")
	})
}

func TestScanNeedsThePermissionsThatTheManualLists(t *testing.T) {
	t.Parallel()
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		cluster := rig.SharedReal(t)
		grant := func(rules string) {
			args := []any{"acl", "setuser", "scanner"}
			for rule := range strings.FieldsSeq(rules) {
				args = append(args, rule)
			}
			for node := range 3 {
				require.NoError(t, cluster.Admin(node).Do(t.Context(), args...).Err())
			}
		}
		grant("on >password ~* +set +mset +unlink +asking +cluster|slots +scan +multi +exec +cluster|nodes +cluster|getkeysinslot +type")
		f := newFixture(t, way, cluster, nil, func(o *redis.ClusterOptions) { o.Username, o.Password = "scanner", "password" })
		keys := keysOf("{a}", 20)
		f.store(keys...)
		halfMove(f, keys[0], 0)
		assert.ErrorContains(t, scanFailure(t.Context(), f, redisbatch.ScanOptions{}), "NOPERM")
		grant("+info")
		requireScanned(t, keys, scanAll(f, redisbatch.ScanOptions{Type: "string"}, nil))
	})
}
