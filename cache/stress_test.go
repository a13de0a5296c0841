package cache

import (
	"context"
	"math/rand/v2"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch/internal/rig"
)

// staleReads runs readers, refreshers, writers and slow loaders in three
// processes. It counts the values that were older than the last Invalidate
// completed before their call began.
func staleReads(t *testing.T, w *world, leases bool) int64 {
	const keys = 8
	var (
		source, invalidated [keys]atomic.Int64 // versions
		loads, reads, stale atomic.Int64
		workers             sync.WaitGroup
		writing             atomic.Int32
	)
	seed := rig.Seed(t)
	for process := range uint64(3) {
		c, err := New(w.client(), Config[int, int64]{
			Key: strconv.Itoa, TTL: time.Hour, NoLeases: !leases,
			Load: func(_ context.Context, keys []int) (map[int]int64, error) {
				rows := map[int]int64{}
				for _, key := range keys {
					rows[key] = source[key].Load()
				}
				time.Sleep(time.Duration(rand.New(rand.NewPCG(seed, uint64(loads.Add(1)))).IntN(8000)) * time.Microsecond)
				return rows, nil
			},
		})
		require.NoError(t, err)

		writing.Add(1)
		workers.Go(func() {
			defer writing.Add(-1)
			random := rand.New(rand.NewPCG(seed, process))
			for range 150 {
				key := random.IntN(keys)
				version := source[key].Add(1)
				assert.NoError(t, c.Invalidate(t.Context(), key))
				for old := invalidated[key].Load(); old < version && !invalidated[key].CompareAndSwap(old, version); {
					old = invalidated[key].Load()
				}
				time.Sleep(time.Duration(random.IntN(8000)) * time.Microsecond)
			}
		})
		for reader := range uint64(3) {
			workers.Go(func() {
				random := rand.New(rand.NewPCG(seed, 10+process*3+reader))
				for writing.Load() > 0 {
					batch := random.Perm(keys)[:1+random.IntN(4)]
					if random.IntN(50) == 0 {
						assert.NoError(t, c.Refresh(t.Context(), batch))
					}
					floors := map[int]int64{}
					for _, key := range batch {
						floors[key] = invalidated[key].Load()
					}
					versions, err := c.GetMany(t.Context(), batch)
					assert.NoError(t, err)
					assert.Len(t, versions, len(batch))
					for key, version := range versions {
						if reads.Add(1); version < floors[key] {
							stale.Add(1)
						}
					}
				}
			})
		}
	}
	workers.Wait()
	t.Logf("%d stale of %d values read; %d loads", stale.Load(), reads.Load(), loads.Load())
	require.Positive(t, reads.Load())
	return stale.Load()
}

func TestNoReadIsOlderThanTheLastInvalidate(t *testing.T) {
	each(t, func(t *testing.T, w *world) { assert.Zero(t, staleReads(t, w, true)) })
}

func TestWithoutLeasesSomeReadsAreStale(t *testing.T) {
	each(t, func(t *testing.T, w *world) { assert.Positive(t, staleReads(t, w, false)) })
}
