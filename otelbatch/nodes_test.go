package otelbatch

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"

	"github.com/redisbatch/redisbatch"
)

func TestEachFigureOfANodeIsReported(t *testing.T) {
	o, opts := newObserved(sdktrace.NeverSample())
	registration, err := ObserveClient(func() []redisbatch.NodeStats {
		return []redisbatch.NodeStats{
			{Addr: "a:1", Healthy: true, Conns: 3, Queued: 4, InFlight: 2, Dials: 5, Shed: 6},
			{Addr: "b:2", Replica: true, Conns: 1, InFlight: 100},
		}
	}, opts)
	require.NoError(t, err)
	assert.Subset(t, o.collect(t, "cluster", "db.system.name", "db.client.connection.pool.name", "db.client.connection.state"), map[string]int64{
		"db.client.connection.count main redis a:1 used": 2, "db.client.connection.count main redis a:1 idle": 1,
		"db.client.connection.count main redis b:2 used": 1, "db.client.connection.count main redis b:2 idle": 0,
		"db.client.connection.pending_requests main redis a:1": 4, "redisbatch.node.in_flight main redis a:1": 2,
		"redisbatch.node.dials main redis a:1": 5, "redisbatch.node.shed main redis a:1": 6,
	})

	var collected metricdata.ResourceMetrics
	require.NoError(t, o.metrics.Collect(t.Context(), &collected))
	healthyByReplica := map[attribute.Value]int64{}
	for _, m := range collected.ScopeMetrics[0].Metrics {
		if gauge, ok := m.Data.(metricdata.Gauge[int64]); ok && m.Name == "redisbatch.node.healthy" {
			for _, point := range gauge.DataPoints {
				healthyByReplica[valueOf(point.Attributes.ToSlice(), "redisbatch.replica")] = point.Value
			}
		}
	}
	assert.Equal(t, map[attribute.Value]int64{attribute.BoolValue(false): 1, attribute.BoolValue(true): 0}, healthyByReplica)

	require.NoError(t, registration.Unregister())
	assert.Empty(t, o.collect(t))
	_, err = ObserveClient(nil, nil)
	assert.ErrorContains(t, err, "Stats")
}
