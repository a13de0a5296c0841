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

	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

const stressKeys = 8

// A stress is a source of versions, and a check on what is read from it.
type stress struct {
	seed                uint64
	source, invalidated [stressKeys]atomic.Int64
	loads, reads, stale atomic.Int64
}

func (s *stress) random(stream int) *rand.Rand { return rand.New(rand.NewPCG(s.seed, uint64(stream))) }

// load is mostly quick, and now and then slower than a reader's patience, or fails.
func (s *stress) load(_ context.Context, keys []int) (map[int]int64, error) {
	rows := map[int]int64{}
	for _, key := range keys {
		rows[key] = s.source[key].Load()
	}
	random := s.random(1000 + int(s.loads.Add(1)))
	time.Sleep(time.Duration(random.IntN(8000)) * time.Microsecond)
	switch random.IntN(30) {
	case 0:
		time.Sleep(80 * time.Millisecond)
	case 1:
		return nil, errBroken
	}
	return rows, nil
}

func (s *stress) write(ctx context.Context, c *Cache[int, int64], key int) {
	version := s.source[key].Add(1)
	if c.Invalidate(ctx, key) == nil {
		raise(&s.invalidated[key], version)
	}
}

func raise(floor *atomic.Int64, to int64) {
	for old := floor.Load(); old < to && !floor.CompareAndSwap(old, to); {
		old = floor.Load()
	}
}

func (s *stress) read(ctx context.Context, t *testing.T, c *Cache[int, int64], batch []int) {
	floors := map[int]int64{}
	for _, key := range batch {
		floors[key] = s.invalidated[key].Load()
	}
	versions, err := getMany(ctx, c, batch)
	failed, _ := err.(KeyErrors[int]) //nolint:errorlint // it is never wrapped
	assert.Equal(t, len(batch), len(versions)+len(failed), "every key exists")
	for key, version := range versions {
		if s.reads.Add(1); version < floors[key] {
			s.stale.Add(1)
		}
	}
}

// staleReads runs readers, refreshers, writers and slow loaders in three
// processes, while nodes freeze and fill up. It counts the values that were
// older than the last Invalidate completed before their call began.
func staleReads(t *testing.T, w *world, leases bool) int64 {
	s := &stress{seed: rig.Seed(t)}
	running, stop := context.WithCancel(t.Context())
	var workers sync.WaitGroup
	repeat := func(stream int, f func(ctx context.Context, random *rand.Rand)) {
		workers.Go(func() {
			for random := s.random(stream); running.Err() == nil; {
				ctx, cancel := context.WithTimeout(t.Context(), time.Duration(20+random.IntN(200))*time.Millisecond)
				f(ctx, random)
				cancel()
				time.Sleep(time.Duration(random.IntN(3000)) * time.Microsecond)
			}
		})
	}
	var caches []*Cache[int, int64]
	for process, cfg := range []Config[int, int64]{{}, {RefreshAfter: 5 * time.Millisecond}, {RefreshAfter: 20 * time.Millisecond, MaxLoadBatch: 2, MaxConcurrentLoads: 4}} {
		if w.style == mergedLoads { // Loads merge only while they queue.
			cfg.MaxConcurrentLoads = 1 + process
		}
		cfg.Key, cfg.TTL, cfg.NoLeases, cfg.Load, cfg.LoadTimeout = strconv.Itoa, time.Hour, !leases, s.load, time.Second
		c := newCache(w, w.client(), cfg)
		caches = append(caches, c)
		repeat(10*process, func(ctx context.Context, random *rand.Rand) {
			s.write(ctx, c, random.IntN(stressKeys))
			time.Sleep(5 * time.Millisecond)
		})
		for reader := range 4 {
			repeat(10*process+1+reader, func(ctx context.Context, random *rand.Rand) {
				batch := random.Perm(stressKeys)[:1+random.IntN(4)]
				if random.IntN(30) == 0 {
					_ = c.Refresh(ctx, batch) // it fails with the source and the nodes
				}
				s.read(ctx, t, c, batch)
			})
		}
	}

	random := s.random(100)
	for round := 0; leases && round < 8 || !leases && s.stale.Load() == 0 && round < 100; round++ {
		time.Sleep(150 * time.Millisecond)
		key, spell := strconv.Itoa(random.IntN(stressKeys)), time.Duration(30+random.IntN(150))*time.Millisecond
		if round%2 == 0 {
			assert.NoError(t, w.cluster.Freeze(w.cluster.NodeOf(key)))
			time.Sleep(spell)
			assert.NoError(t, w.cluster.Resume(w.cluster.NodeOf(key)))
		} else {
			w.setFull(key, true)
			time.Sleep(spell)
			w.setFull(key, false)
		}
	}
	stop()
	workers.Wait()
	time.Sleep(linger + time.Second)
	for _, c := range caches {
		assert.True(t, idle(c), "the table is empty and every turn is free")
	}
	t.Logf("%d stale of %d values read; %d loads", s.stale.Load(), s.reads.Load(), s.loads.Load())
	require.Positive(t, s.reads.Load())
	return s.stale.Load()
}

func TestNoReadIsOlderThanTheLastInvalidate(t *testing.T) {
	eachStyle(t, func(t *testing.T, w *world) { assert.Zero(t, staleReads(t, w, true)) })
}

func TestWithoutLeasesSomeReadsAreStale(t *testing.T) {
	each(t, func(t *testing.T, w *world) { assert.Positive(t, staleReads(t, w, false)) })
}
