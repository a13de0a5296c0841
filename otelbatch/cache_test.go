package otelbatch

import (
	"context"
	"errors"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"

	"github.com/redisbatch/redisbatch/cache"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

func TestACachesHitsLoadsAndLoadTimeAreReported(t *testing.T) {
	rig.Bubble(t, func(t *testing.T) {
		const loadTime = 20 * time.Millisecond
		o, opts := newObserved(sdktrace.NeverSample())
		onLoad, err := OnLoad(opts)
		require.NoError(t, err)
		names, err := cache.New(rig.Open.Cluster(t, rig.Fake(t, 3).Addrs(), nil).Client, cache.Config[string, string]{
			Key: strings.ToLower, TTL: time.Minute, OnLoad: onLoad,
			Load: func(_ context.Context, keys []string) (map[string]string, error) {
				time.Sleep(loadTime)
				if keys[0] == "bad" {
					return nil, errors.New("the source is down")
				}
				return map[string]string{"a": "1", "b": "2"}, nil
			},
		})
		require.NoError(t, err)
		registration, err := ObserveCache(names.Stats, opts)
		require.NoError(t, err)
		for range 3 {
			_, err = names.GetMany(t.Context(), []string{"a", "b"})
			require.NoError(t, err)
		}
		_, err = names.GetMany(t.Context(), []string{"bad"})
		require.Error(t, err)

		assert.Subset(t, o.collect(t, "cluster", "redisbatch.cache.load.reason", "error.type"), map[string]int64{
			"redisbatch.cache.hits main": 4, "redisbatch.cache.misses main": 3, "redisbatch.cache.loads main": 2,
			"redisbatch.cache.loaded_keys main": 3, "redisbatch.cache.local_hits main": 0, "redisbatch.cache.load_errors main": 1,
			"redisbatch.cache.load.duration main miss": 1, "redisbatch.cache.load.duration main miss _OTHER": 1,
		})

		require.NoError(t, registration.Unregister())
		var collected metricdata.ResourceMetrics
		require.NoError(t, o.metrics.Collect(t.Context(), &collected))
		require.Len(t, collected.ScopeMetrics[0].Metrics, 1)
		seconds := collected.ScopeMetrics[0].Metrics[0].Data.(metricdata.Histogram[float64]).DataPoints[0].Sum
		assert.Equal(t, loadTime.Seconds(), seconds)
	})
}

func TestEveryFieldOfStatsHasItsCounter(t *testing.T) {
	var stats cache.Stats
	want := map[string]int64{}
	for field, value := range reflect.ValueOf(&stats).Elem().Fields() {
		value.SetUint(uint64(len(want) + 1))
		want[strings.ToLower(field.Name)] = int64(value.Uint())
	}
	o, opts := newObserved(sdktrace.NeverSample())
	_, err := ObserveCache(func() cache.Stats { return stats }, opts)
	require.NoError(t, err)
	got := map[string]int64{}
	for name, value := range o.collect(t) {
		got[strings.NewReplacer("redisbatch.cache.", "", "_", "").Replace(name)] = value
	}
	assert.Equal(t, want, got)

	_, err = ObserveCache(nil, nil)
	assert.ErrorContains(t, err, "stats is nil")
}
