package otelbatch

import (
	"context"
	"errors"
	"slices"

	"go.opentelemetry.io/otel/metric"

	"github.com/redisbatch/redisbatch"
)

type metrics struct {
	duration                  metric.Float64Histogram
	size                      metric.Int64Histogram
	items, retries, redirects metric.Int64Counter
}

// durationBuckets are those that the conventions give for database calls, in seconds.
func durationBuckets() metric.HistogramOption {
	return metric.WithExplicitBucketBoundaries(0.001, 0.005, 0.01, 0.05, 0.1, 0.5, 1, 5, 10)
}

func newMetrics(meter metric.Meter) (m metrics, err error) {
	var errs [5]error
	item := metric.WithUnit("{item}")
	m.duration, errs[0] = meter.Float64Histogram("db.client.operation.duration", metric.WithUnit("s"),
		metric.WithDescription("Duration of database client operations."), durationBuckets())
	m.size, errs[1] = meter.Int64Histogram("redisbatch.batch.size", item, metric.WithDescription("Items in a call."),
		metric.WithExplicitBucketBoundaries(1, 4, 16, 64, 256, 1024, 4096, 16384, 65536, 262144))
	m.items, errs[2] = meter.Int64Counter("redisbatch.items", item, metric.WithDescription("Items finished, by status."))
	m.retries, errs[3] = meter.Int64Counter("redisbatch.retries", item, metric.WithDescription("Items given another attempt."))
	m.redirects, errs[4] = meter.Int64Counter("redisbatch.redirects", item, metric.WithDescription("Items sent on after a redirect."))
	return m, errors.Join(errs[:]...)
}

func (m *metrics) record(ctx context.Context, c *call, info redisbatch.CallEndInfo) {
	duration := c.labels.duration
	if info.Err != nil {
		duration = append(slices.Clip(duration), metric.WithAttributes(errorAttributes(info.Err)...))
	}
	m.duration.Record(ctx, info.Duration.Seconds(), duration...)
	m.size.Record(ctx, int64(info.Items), c.labels.size...)
	for i, status := range byStatus(info.Statuses) {
		if status.count > 0 {
			m.items.Add(ctx, int64(status.count), c.labels.items[i]...)
		}
	}
	m.retries.Add(ctx, int64(c.retries), c.labels.counter...)
	m.redirects.Add(ctx, int64(c.redirects), c.labels.counter...)
}
