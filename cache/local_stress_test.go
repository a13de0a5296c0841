package cache

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/internal/testing/realcluster"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

// A history is the versions of one key. Its one writer counts them up.
type history struct {
	mu      sync.Mutex
	version int64
	writes  []write // those that were acknowledged
}

type write struct {
	version int64
	at      time.Time
	by      int // the process
}

func (h *history) write(process int, put func(version int64) error) {
	h.version++
	if put(h.version) == nil {
		h.mu.Lock()
		defer h.mu.Unlock()
		h.writes = append(h.writes, write{h.version, time.Now(), process})
	}
}

// floor returns the oldest version that a read in process may see if it begins now.
func (h *history) floor(process int) int64 {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, w := range slices.Backward(h.writes) {
		if w.by == process || time.Since(w.at) > staleBound {
			return w.version
		}
	}
	return 0
}

func TestLocalNeverServesWhatWasReplacedLongAgoOrByItsOwnProcess(t *testing.T) {
	eachLocal(t, func(t *testing.T, w *world) {
		cut := func(node int) error { return errors.Join(w.cluster.Stop(node), w.cluster.Restart(node)) }
		for _, stats := range stressLocal(t, w, 10, cut, func() {}) {
			assert.Greater(t, stats.LocalHits, stats.Hits/4)
		}
	})
}

// A manual failover loses no write, and leaves the old primary's connections open.
func TestLocalKeepsItsBoundThroughAManualFailover(t *testing.T) {
	t.Parallel()
	cluster := rig.Real(t, realcluster.Config{Replicas: 1})
	cut := func(node int) error {
		return cluster.Admin(node).ClientKillByFilter(t.Context(), "TYPE", "normal").Err()
	}
	for _, stats := range stressLocal(t, newWorld(t, rig.Open, cluster), 3, cut, func() {
		replica := cluster.ReplicaOf(0)
		require.NoError(t, cluster.Admin(replica).ClusterFailover(t.Context()).Err())
		require.NoError(t, cluster.AwaitPromotion(replica))
	}) {
		assert.Positive(t, stats.LocalHits)
	}
}

// stressLocal checks promise 10 in three processes, through some rounds of moving
// slots and cutting a node's connections, and then through last. It returns the
// Stats of each process.
//
// Writes come in bursts with long rests between them, since a stale entry is
// mended by the key's next write. Replies to reads are held up at random, so
// that notices overtake them.
func stressLocal(t *testing.T, w *world, rounds int, cut func(node int) error, last func()) (stats []Stats) {
	const keys, processes, outsider = 40, 3, -1
	seed, cluster := rig.Seed(t), w.cluster
	running, stop := context.WithCancel(t.Context())
	var (
		histories [keys]history
		workers   sync.WaitGroup
		caches    []*Cache[int, int64]
		delays    atomic.Uint64
	)
	defer workers.Wait()
	defer stop()
	repeat := func(stream int, f func(*rand.Rand)) {
		workers.Go(func() {
			for random := rand.New(rand.NewPCG(seed, uint64(stream))); running.Err() == nil; {
				f(random)
			}
		})
	}

	for process := range processes {
		client := w.hooked(redisbatch.Hooks{CallEnd: func(_ context.Context, info redisbatch.CallEndInfo) {
			if info.BytesReceived > 0 {
				time.Sleep(time.Duration(rand.New(rand.NewPCG(seed, delays.Add(1))).IntN(10_000)) * time.Microsecond)
			}
		}})
		c := newCache(w, client, Config[int, int64]{Key: strconv.Itoa, TTL: time.Hour, Local: &LocalConfig{MaxBytes: 1 << 20}})
		caches = append(caches, c)
		for reader := range 2 {
			repeat(100+10*process+reader, func(random *rand.Rand) {
				batch, floors := random.Perm(keys)[:keys/2], map[int]int64{}
				for _, key := range batch {
					floors[key] = histories[key].floor(process)
				}
				versions, _ := c.GetMany(running, batch) // a read may fail in a failover
				for key, version := range versions {
					if !assert.GreaterOrEqual(t, version, floors[key], "process %d, key %d", process, key) {
						stop()
					}
				}
				time.Sleep(3 * time.Millisecond)
			})
		}
	}
	for key := range keys {
		repeat(key, func(random *rand.Rand) {
			for range 3 {
				process := random.IntN(processes+1) - 1
				histories[key].write(process, func(version int64) error {
					if process == outsider {
						return w.rdb.Set(t.Context(), strconv.Itoa(key), version, 0).Err()
					}
					return caches[process].PutMany(t.Context(), map[int]int64{key: version})
				})
				time.Sleep(time.Duration(random.IntN(5000)) * time.Microsecond)
			}
			await(running, time.After(time.Duration(random.IntN(2500))*time.Millisecond))
		})
	}

	random := rand.New(rand.NewPCG(seed, 1000))
	for range rounds {
		key, to := strconv.Itoa(random.IntN(keys)), random.IntN(3)
		if random.IntN(3) == 0 {
			require.NoError(t, cut(to))
		} else if to != cluster.NodeOf(key) {
			require.NoError(t, cluster.BeginMigration(redisbatch.Slot(key), to))
			require.NoError(t, cluster.MigrateKeys(key))
			time.Sleep(100 * time.Millisecond)
			require.NoError(t, cluster.MoveSlot(redisbatch.Slot(key), to))
		}
		time.Sleep(300 * time.Millisecond)
	}
	last()
	time.Sleep(2 * staleBound)

	stop()
	workers.Wait()
	for _, c := range caches {
		stats = append(stats, c.Stats())
	}
	return stats
}

func TestLocalFollowsAFailover(t *testing.T) {
	t.Parallel()
	cluster := rig.Real(t, realcluster.Config{Replicas: 1})
	w := newWorld(t, rig.Open, cluster)
	c, writer := w.cache(withLocal, loading(nil)), w.cache()
	put := func(value string) {
		require.Eventually(t, func() bool {
			return writer.PutMany(within(t, time.Second), map[string]string{"k": value}) == nil
		}, realPatience, 10*time.Millisecond)
	}
	put("old")
	w.keep(c, "k")
	primary := cluster.NodeOf("k")
	replica := cluster.ReplicaOf(primary)
	require.NoError(t, cluster.Stop(primary))
	require.NoError(t, cluster.AwaitFailover(replica))
	for _, value := range []string{"new", "newer"} {
		put(value)
		w.sees(c, "k", value)
		w.keep(c, "k")
	}
}
