package otelbatch

import (
	"slices"
	"strconv"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	semconv "go.opentelemetry.io/otel/semconv/v1.45.0"
	"go.opentelemetry.io/otel/trace"

	"github.com/redisbatch/redisbatch"
)

// noDB is the database of a call that has asked no node yet.
const noDB = -1

type labelKey struct {
	method string
	db     int
}

// labels are the attributes that all calls of a method on a database share. They are
// made once, since sorting them into sets costs more than a call for one key does.
type labels struct {
	labelKey
	namespace      []attribute.KeyValue // It is empty for noDB.
	span           []trace.SpanStartOption
	duration, size []metric.RecordOption
	counter        []metric.AddOption
	items          [][]metric.AddOption // In the order of byStatus.
}

func newLabels(key labelKey, operation []attribute.KeyValue) *labels {
	with := func(more ...attribute.KeyValue) metric.MeasurementOption {
		return metric.WithAttributes(slices.Concat(operation, more)...)
	}
	l := &labels{
		labelKey: key,
		span:     []trace.SpanStartOption{trace.WithSpanKind(trace.SpanKindClient), trace.WithAttributes(operation...)},
		size:     []metric.RecordOption{with()},
		counter:  []metric.AddOption{with()},
	}
	if key.db != noDB {
		l.namespace = []attribute.KeyValue{semconv.DBNamespace(strconv.Itoa(key.db))}
	}
	l.duration = []metric.RecordOption{with(l.namespace...)}
	for _, status := range byStatus(redisbatch.StatusCounts{}) {
		l.items = append(l.items, []metric.AddOption{with(attribute.String("redisbatch.status", status.name))})
	}
	return l
}
