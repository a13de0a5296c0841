// Package otelbatch reports redisbatch calls to OpenTelemetry. No key or value
// is ever recorded, and a miss is not an error.
//
// # Spans
//
// A call is one client span, named for its method, such as "GetMany". It has a
// child named "PIPELINE" for each exchange with a node, also when that pipeline
// was shared with other calls. They follow OpenTelemetry's database conventions:
// db.system.name, db.operation.name, db.operation.batch.size, and where they
// apply server.address, server.port, error.type and db.response.status_code.
// Further attributes:
//
//	redisbatch.items                  both
//	redisbatch.items.ok, .not_found,  both: the items that it finished
//	  .conflict, .failed, .unknown
//	redisbatch.commands               both
//	redisbatch.redirects, .retries    both, in items
//	redisbatch.attempt, .replica      exchange
//	redisbatch.queue_wait             exchange, in seconds
//
// # Metrics
//
// All have db.system.name and db.operation.name.
//
//	db.client.operation.duration   histogram of calls, in seconds, with error.type
//	redisbatch.batch.size          histogram of items in a call
//	redisbatch.items               counter, by redisbatch.status
//	redisbatch.retries             counter of items
//	redisbatch.redirects           counter of items
package otelbatch

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"strconv"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	semconv "go.opentelemetry.io/otel/semconv/v1.45.0"
	"go.opentelemetry.io/otel/trace"

	"github.com/redisbatch/redisbatch"
)

const scope = "github.com/redisbatch/redisbatch/otelbatch"

// Options says where to report.
type Options struct {
	TracerProvider trace.TracerProvider // default: the global one
	MeterProvider  metric.MeterProvider // default: the global one

	// Attributes are added to every span and measurement, for instance to tell
	// two clusters apart.
	Attributes []attribute.KeyValue
}

// Hooks returns a value for [redisbatch.Options].Hooks. opts may be nil. It
// fails only if the meter refuses an instrument.
func Hooks(opts *Options) (redisbatch.Hooks, error) {
	opts = cmp.Or(opts, new(Options))
	tracers, meters := opts.TracerProvider, opts.MeterProvider
	if tracers == nil {
		tracers = otel.GetTracerProvider()
	}
	if meters == nil {
		meters = otel.GetMeterProvider()
	}
	metrics, err := newMetrics(meters.Meter(scope, metric.WithSchemaURL(semconv.SchemaURL)))
	if err != nil {
		return redisbatch.Hooks{}, fmt.Errorf("otelbatch: %w", err)
	}
	r := &reporter{
		tracer: tracers.Tracer(scope, trace.WithSchemaURL(semconv.SchemaURL)), metrics: metrics,
		common: append(slices.Clone(opts.Attributes), semconv.DBSystemNameRedis),
	}
	return redisbatch.Hooks{CallStart: r.callStart, Exchange: r.exchange, CallEnd: r.callEnd}, nil
}

type reporter struct {
	tracer  trace.Tracer
	metrics metrics
	common  []attribute.KeyValue
}

// A call is what its hooks share. They all run on one goroutine.
type call struct {
	span                         trace.Span
	commands, redirects, retries int
}

// callKey differs between reporters, so that the hooks of two can be combined.
type callKey struct{ *reporter }

func (r *reporter) operation(name string, more ...attribute.KeyValue) []attribute.KeyValue {
	return slices.Concat(r.common, []attribute.KeyValue{semconv.DBOperationName(name)}, more)
}

func (r *reporter) callStart(ctx context.Context, info redisbatch.CallStartInfo) context.Context {
	ctx, span := r.tracer.Start(ctx, info.Method, trace.WithSpanKind(trace.SpanKindClient),
		trace.WithAttributes(r.operation(info.Method, batchSize(info.Items)...)...))
	return context.WithValue(ctx, callKey{r}, &call{span: span})
}

func (r *reporter) exchange(ctx context.Context, info redisbatch.ExchangeInfo) {
	c, ok := ctx.Value(callKey{r}).(*call)
	if !ok {
		return
	}
	c.commands += info.Commands
	c.redirects += info.Redirects
	c.retries += info.Retries
	if !c.span.IsRecording() {
		return
	}
	const name = "PIPELINE"
	_, span := r.tracer.Start(ctx, name, trace.WithSpanKind(trace.SpanKindClient), trace.WithTimestamp(info.Start),
		trace.WithAttributes(r.operation(name, slices.Concat(batchSize(info.Commands), server(info.Addr))...)...))
	span.SetAttributes(counts(info.Items, info.Commands, info.Redirects, info.Retries, info.Statuses)...)
	span.SetAttributes(
		attribute.Int("redisbatch.attempt", info.Attempt),
		attribute.Bool("redisbatch.replica", info.Replica),
		attribute.Float64("redisbatch.queue_wait", info.QueueWait.Seconds()),
	)
	markError(span, info.Err)
	span.End(trace.WithTimestamp(info.Start.Add(info.Duration)))
}

func (r *reporter) callEnd(ctx context.Context, info redisbatch.CallEndInfo) {
	c, ok := ctx.Value(callKey{r}).(*call)
	if !ok {
		return
	}
	if c.span.IsRecording() {
		c.span.SetAttributes(counts(info.Items, c.commands, c.redirects, c.retries, info.Statuses)...)
		markError(c.span, info.Err)
	}
	c.span.End()
	r.metrics.record(ctx, r.operation(info.Method), c, info)
}

// batchSize leaves out a size of 1, which by the conventions is not a batch.
func batchSize(n int) []attribute.KeyValue {
	if n == 1 {
		return nil
	}
	return []attribute.KeyValue{semconv.DBOperationBatchSize(n)}
}

func server(addr string) []attribute.KeyValue {
	host, portText, splitErr := net.SplitHostPort(addr)
	port, portErr := strconv.Atoi(portText)
	if errors.Join(splitErr, portErr) != nil { // a Unix socket, or a Sentinel client
		return []attribute.KeyValue{semconv.ServerAddress(addr)}
	}
	return []attribute.KeyValue{semconv.ServerAddress(host), semconv.ServerPort(port)}
}

type statusCount struct {
	name  string
	count int
}

func byStatus(s redisbatch.StatusCounts) []statusCount {
	return []statusCount{{"ok", s.OK}, {"not_found", s.NotFound}, {"conflict", s.Conflict}, {"failed", s.Failed}, {"unknown", s.Unknown}}
}

func counts(items, commands, redirects, retries int, statuses redisbatch.StatusCounts) []attribute.KeyValue {
	all := []attribute.KeyValue{
		attribute.Int("redisbatch.items", items), attribute.Int("redisbatch.commands", commands),
		attribute.Int("redisbatch.redirects", redirects), attribute.Int("redisbatch.retries", retries),
	}
	for _, status := range byStatus(statuses) {
		all = append(all, attribute.Int("redisbatch.items."+status.name, status.count))
	}
	return all
}
