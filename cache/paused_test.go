package cache

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch/internal/testing/faultnet"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

// The step is too large to be timed as a whole, and the node keeps answering reads,
// so only the limit on the silence of the writes can end it.
func TestANodeThatHoldsWritesAndAnswersReadsCountsAsSilent(t *testing.T) {
	const slack = 100 * time.Millisecond
	for name, tc := range map[string]struct{ deadline, silence time.Duration }{
		"a distant deadline": {time.Hour, maxSilence},
		"a near deadline":    {2 * time.Second, time.Second},
	} {
		t.Run(name, func(t *testing.T) {
			each(t, func(t *testing.T, w *world) {
				faults := faultnet.Dialer{Base: w.cluster.Dial}
				client := w.client(rig.Via(faults.Dial))
				loadedAt := make(chan time.Time, 10)
				c := w.cacheOn(client, loading(func(ctx context.Context, keys []string) (map[string]string, error) {
					loadedAt <- time.Now()
					return w.load(ctx, keys)
				}))
				warm, cold := rig.KeysOn(w.cluster, 0, 1, "warm:"), rig.KeysOn(w.cluster, 0, 2*smallStepKeys, "cold:")
				require.NoError(t, c.PutMany(t.Context(), valuesOf(warm...)))

				faults.PauseWrites(w.cluster.Addrs()[0])
				begin := time.Now()
				got := start(within(t, tc.deadline), c, cold...)
				for len(got) == 0 && time.Since(begin) < time.Minute {
					time.Sleep(slack)
					assert.Equal(t, valuesOf(warm...), w.get(c, warm...))
				}
				assert.Less(t, time.Since(begin), min(tc.deadline, 2*maxSilence+3*slack))
				assert.Equal(t, answer{values: valuesOf(cold...)}, <-got)
				require.Equal(t, [][]string{cold}, w.takeLoads())
				assert.WithinRange(t, <-loadedAt, begin.Add(tc.silence), begin.Add(tc.silence+slack))
				assert.NotEmpty(t, w.absorbedErrors())
				assert.Empty(t, w.stored(cold[0]))
			})
		})
	}
}
