package behaviour

import (
	"sync"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

func TestCloseGivesCallsUnderWayASecondAndRefusesNewOnes(t *testing.T) {
	for name, c := range map[string]struct {
		delay, closeTakes time.Duration
		want              redisbatch.Status
	}{
		"a call that is done": {0, 0, redisbatch.OK},
		"a slow call":         {300 * time.Millisecond, 290 * time.Millisecond, redisbatch.OK},
		"a stuck call":        {3 * time.Second, time.Second, redisbatch.Unknown},
	} {
		runInBubble(t, name, func(t *testing.T) {
			f := newFaultyFixture(t, rig.Open, rig.Fake(t, 3), nil)
			keys := rig.KeysOn(f.cluster, 1, 10, "key:")
			f.store(keys...)
			f.net.SetLatency(f.addr(1), c.delay)

			var calls sync.WaitGroup
			calls.Go(func() {
				results, err := f.PutMany(t.Context(), itemsOf(keys, 0))
				assert.Equal(t, c.want, results[0].Status)
				if c.want != redisbatch.OK {
					assert.ErrorIs(t, err, redis.ErrClosed)
				}
			})
			calls.Go(func() {
				time.Sleep(20 * time.Millisecond)
				start := time.Now()
				results, err := f.PutMany(t.Context(), itemsOf([]string{"late"}, 0))
				assert.Equal(t, redisbatch.Failed, results[0].Status)
				assert.ErrorIs(t, err, redis.ErrClosed)
				assert.Zero(t, time.Since(start))
			})
			time.Sleep(10 * time.Millisecond)
			start := time.Now()
			require.NoError(t, f.Close())
			assert.InDelta(t, c.closeTakes, time.Since(start), float64(2*time.Millisecond))
			calls.Wait()
			assert.Zero(t, f.rdb.Exists(t.Context(), "late").Val())
		})
	}
}
