package behaviour

import (
	"reflect"
	"runtime"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/internal/testing/bubble"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

// The servers are real because the in-process cluster's allocations would count.
func TestAllocationsStayWithinTheirBudgets(t *testing.T) {
	if bubble.UnderRaceDetector() {
		t.Skip("the race detector makes sync.Pool drop what it is given")
	}
	keys, tags := keysOf("key:", 1000), keysOf("{t}", 1000)
	items := itemsOf(keys, time.Hour)
	rig.EachWay(t, func(t *testing.T, way rig.Way) {
		rig.Still(t, rig.SharedReal(t), func(t *testing.T, cluster rig.Cluster) {
			f := newFixture(t, way, cluster, nil)
			f.store(slices.Concat(keys, tags)...)
			awaitNoGoroutines(t)
			for _, c := range []struct {
				name   string
				call   func() ([]redisbatch.Result, error)
				budget map[rig.Way]float64 // for one call
			}{
				{"get 1,000", func() ([]redisbatch.Result, error) { return f.GetMany(t.Context(), keys) }, map[rig.Way]float64{rig.Open: 100, rig.New: 3500}},
				{"get 1,000 in one slot", func() ([]redisbatch.Result, error) { return f.GetMany(t.Context(), tags) }, map[rig.Way]float64{rig.Open: 100, rig.New: 3500}},
				{"get 10", func() ([]redisbatch.Result, error) { return f.GetMany(t.Context(), keys[:10]) }, map[rig.Way]float64{rig.Open: 20, rig.New: 130}},
				{"put 1,000", func() ([]redisbatch.Result, error) { return f.PutMany(t.Context(), items) }, map[rig.Way]float64{rig.Open: 100, rig.New: 3500}},
			} {
				allocations := testing.AllocsPerRun(20, func() {
					if _, err := c.call(); err != nil {
						t.Fatal(err)
					}
				})
				t.Logf("%s: %.0f allocations", c.name, allocations)
				assert.Less(t, allocations, c.budget[way], c.name)
			}
		})
	})
}

func TestAHugePutTakesFewBytesBeyondItsResults(t *testing.T) {
	if bubble.UnderRaceDetector() {
		t.Skip("the race detector makes sync.Pool drop what it is given")
	}
	items := itemsOf(keysOf("key:", 250_000), 0)
	f := newFixture(t, rig.Open, rig.SharedReal(t), nil)
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	_, err := f.PutMany(t.Context(), items)
	runtime.ReadMemStats(&after)
	require.NoError(t, err)
	extra := int(after.TotalAlloc-before.TotalAlloc)/len(items) - int(reflect.TypeFor[redisbatch.Result]().Size())
	t.Logf("%d bytes for each key", extra)
	assert.Less(t, extra, 100)
}
