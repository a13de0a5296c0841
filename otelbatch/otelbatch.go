// Package otelbatch reports redisbatch calls and caches to OpenTelemetry, by its
// conventions for Redis. No key or value is ever recorded, and a miss is not an error.
//
// # Spans
//
// A call is one client span, named for its method, such as "GetMany". It has a
// child for each pipeline that it sent to a node, also when other calls shared
// that pipeline. A child is named "PIPELINE GET" if all of its commands are GET,
// and "PIPELINE" if they differ.
//
//	db.system.name, db.operation.name   both
//	db.operation.batch.size             both, unless it is 1
//	db.namespace                        both: the database that the client was configured with
//	error.type                          both, on failure
//	db.response.status_code             both, for a server's error reply
//	server.address, server.port         child; not with New on Sentinel, where go-redis does not tell them
//	network.peer.address, .port         child; with New, only if the node is known by its IP address
//	redisbatch.items                    both
//	redisbatch.items.ok, .not_found,    both: the items that it finished
//	  .conflict, .failed, .unknown
//	redisbatch.commands                 both
//	redisbatch.redirects, .retries      both, in items
//	redisbatch.attempt, .replica        child
//	redisbatch.queue_wait               child, in seconds
//
// # Metrics
//
// All have db.system.name and db.operation.name. For the nodes and their connections,
// see [ObserveClient], and for a cache [ObserveCache] and [OnLoad].
//
//	db.client.operation.duration   histogram of calls, in seconds, with db.namespace and error.type
//	redisbatch.batch.size          histogram of items in a call
//	redisbatch.items               counter, by redisbatch.status
//	redisbatch.retries             counter of items
//	redisbatch.redirects           counter of items
//
// # Values of error.type
//
// A call with several kinds of failure gets the first that applies. It is also the
// description of a span's status: a span never has an error's text.
//
//	OOM, NOPERM, ERR, ...   the code of a server's error reply, also in db.response.status_code
//	shed                    an overloaded node's queue dropped the items unsent
//	skipped                 the items were not sent to a node that has long been silent
//	canceled                the context was canceled
//	timeout                 the context's deadline or a network timeout passed
//	connection              a connection could not be made, or broke
//	closed                  the client is closed
//	moved                   the slot was still moving when the redirects ran out
//	invalid                 the item was refused before sending
//	_OTHER                  anything else
package otelbatch

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"sync"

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

func (o *Options) meter() metric.Meter {
	meters := o.MeterProvider
	if meters == nil {
		meters = otel.GetMeterProvider()
	}
	return meters.Meter(scope, metric.WithSchemaURL(semconv.SchemaURL))
}

// Hooks returns a value for [redisbatch.Options].Hooks. opts may be nil. It
// fails only if the meter refuses an instrument.
func Hooks(opts *Options) (redisbatch.Hooks, error) {
	opts = cmp.Or(opts, new(Options))
	tracers := opts.TracerProvider
	if tracers == nil {
		tracers = otel.GetTracerProvider()
	}
	metrics, err := newMetrics(opts.meter())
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

	labels sync.Map // It has *labels by labelKey, for the few methods and databases.
}

// A call is what its hooks share. They all run on one goroutine.
type call struct {
	span                         trace.Span
	labels                       *labels
	commands, redirects, retries int
}

// callKey differs between reporters, so that the hooks of two can be combined.
type callKey struct{ *reporter }

func (r *reporter) labelsFor(key labelKey) *labels {
	known, ok := r.labels.Load(key)
	if !ok {
		known, _ = r.labels.LoadOrStore(key, newLabels(key, r.operation(key.method)))
	}
	return known.(*labels)
}

func (r *reporter) operation(name string, more ...attribute.KeyValue) []attribute.KeyValue {
	return slices.Concat(r.common, []attribute.KeyValue{semconv.DBOperationName(name)}, more)
}

func (r *reporter) callStart(ctx context.Context, info redisbatch.CallStartInfo) context.Context {
	labels := r.labelsFor(labelKey{info.Method, noDB})
	options := labels.span
	if size := batchSize(info.Items); size != nil {
		options = append(slices.Clip(options), trace.WithAttributes(size...))
	}
	ctx, span := r.tracer.Start(ctx, info.Method, options...)
	return context.WithValue(ctx, callKey{r}, &call{span: span, labels: labels})
}

func (r *reporter) exchange(ctx context.Context, info redisbatch.ExchangeInfo) {
	c, ok := ctx.Value(callKey{r}).(*call)
	if !ok {
		return
	}
	if c.labels.db == noDB {
		c.labels = r.labelsFor(labelKey{c.labels.method, info.DB})
	}
	c.commands += info.Commands
	c.redirects += info.Redirects
	c.retries += info.Retries
	if !c.span.IsRecording() {
		return
	}
	name := strings.TrimSpace("PIPELINE " + info.Command)
	_, span := r.tracer.Start(ctx, name, trace.WithSpanKind(trace.SpanKindClient), trace.WithTimestamp(info.Start),
		trace.WithAttributes(r.operation(name, slices.Concat(c.labels.namespace, batchSize(info.Commands), endpoints(info))...)...))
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
		c.span.SetAttributes(c.labels.namespace...)
		markError(c.span, info.Err)
	}
	c.span.End()
	r.metrics.record(ctx, c, info)
}

// batchSize leaves out a size of 1, which by the conventions is not a batch.
func batchSize(n int) []attribute.KeyValue {
	if n == 1 {
		return nil
	}
	return []attribute.KeyValue{semconv.DBOperationBatchSize(n)}
}

// sentinelAddr is what go-redis gives as the address of a client from NewFailoverClient.
const sentinelAddr = "FailoverClient"

// endpoints describes the node of an exchange.
func endpoints(info redisbatch.ExchangeInfo) []attribute.KeyValue {
	if info.Addr == "" || info.Addr == sentinelAddr {
		return nil
	}
	all := hostAndPort(info.Addr, semconv.ServerAddressKey, semconv.ServerPortKey)
	peer := info.Peer
	if _, err := netip.ParseAddrPort(info.Addr); peer == "" && (err == nil || strings.HasPrefix(info.Addr, "/")) {
		peer = info.Addr
	}
	if peer == "" {
		return all
	}
	return append(all, hostAndPort(peer, semconv.NetworkPeerAddressKey, semconv.NetworkPeerPortKey)...)
}

func hostAndPort(addr string, hostKey, portKey attribute.Key) []attribute.KeyValue {
	host, portText, splitErr := net.SplitHostPort(addr)
	port, portErr := strconv.Atoi(portText)
	if errors.Join(splitErr, portErr) != nil { // a Unix socket
		return []attribute.KeyValue{hostKey.String(addr)}
	}
	return []attribute.KeyValue{hostKey.String(host), portKey.Int(port)}
}

type statusCount struct {
	name  string
	count int
}

func byStatus(s redisbatch.StatusCounts) [5]statusCount {
	return [5]statusCount{{"ok", s.OK}, {"not_found", s.NotFound}, {"conflict", s.Conflict}, {"failed", s.Failed}, {"unknown", s.Unknown}}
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
