package otelbatch

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"go.opentelemetry.io/otel/trace"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/clustertest"
	"github.com/redisbatch/redisbatch/internal/testing/realcluster"
	"github.com/redisbatch/redisbatch/internal/testing/rig"
)

func TestMain(m *testing.M) { rig.Main(m) }

type observed struct {
	*redisbatch.Client
	rdb     *redis.ClusterClient
	spans   *tracetest.InMemoryExporter
	metrics *sdkmetric.ManualReader
}

// newObserved returns all but the Client, and options that report to it.
func newObserved(sampler sdktrace.Sampler) (observed, *Options) {
	o := observed{spans: tracetest.NewInMemoryExporter(), metrics: sdkmetric.NewManualReader()}
	return o, &Options{
		TracerProvider: sdktrace.NewTracerProvider(sdktrace.WithSyncer(o.spans), sdktrace.WithSampler(sampler)),
		MeterProvider:  sdkmetric.NewMeterProvider(sdkmetric.WithReader(o.metrics)),
		Attributes:     []attribute.KeyValue{attribute.String("cluster", "main")},
	}
}

func observeWith(t *testing.T, sampler sdktrace.Sampler, connect func(*redisbatch.Options) (*redisbatch.Client, error)) observed {
	o, opts := newObserved(sampler)
	hooks, err := Hooks(opts)
	require.NoError(t, err)
	o.Client, err = connect(&redisbatch.Options{Hooks: hooks})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, o.Close()) })
	return o
}

func observeClient(t *testing.T, rdb redis.UniversalClient, sampler sdktrace.Sampler) observed {
	t.Cleanup(func() { _ = rdb.Close() })
	return observeWith(t, sampler, func(opts *redisbatch.Options) (*redisbatch.Client, error) { return redisbatch.New(rdb, opts) })
}

func observe(t *testing.T, cluster rig.Cluster, sampler sdktrace.Sampler) observed {
	rdb := rig.Client(t, cluster.Addrs())
	o := observeClient(t, rdb, sampler)
	o.rdb = rdb
	return o
}

// collect returns the sum of each counter and of each histogram of integers, and the
// count of each other histogram, by its name and the values of the attributes in by.
func (o observed) collect(t *testing.T, by ...attribute.Key) map[string]int64 {
	var collected metricdata.ResourceMetrics
	require.NoError(t, o.metrics.Collect(t.Context(), &collected))
	got := map[string]int64{}
	add := func(name string, attributes attribute.Set, n int64) {
		for _, key := range by {
			if value, ok := attributes.Value(key); ok {
				name += " " + value.AsString()
			}
		}
		got[name] += n
	}
	for _, scope := range collected.ScopeMetrics {
		for _, m := range scope.Metrics {
			switch data := m.Data.(type) {
			case metricdata.Sum[int64]:
				for _, point := range data.DataPoints {
					add(m.Name, point.Attributes, point.Value)
				}
			case metricdata.Histogram[int64]:
				for _, point := range data.DataPoints {
					add(m.Name, point.Attributes, point.Sum)
				}
			case metricdata.Histogram[float64]:
				for _, point := range data.DataPoints {
					add(m.Name, point.Attributes, int64(point.Count))
				}
			}
		}
	}
	return got
}

// lastCall returns the span that ended last, and the others.
func (o observed) lastCall() (tracetest.SpanStub, tracetest.SpanStubs) {
	spans := o.spans.GetSpans()
	return spans[len(spans)-1], spans[:len(spans)-1]
}

func valueOf(attributes []attribute.KeyValue, key attribute.Key) attribute.Value {
	set := attribute.NewSet(attributes...)
	value, _ := set.Value(key)
	return value
}

func TestALargeCallIsOneSpanAndAFewPerNode(t *testing.T) {
	rig.EachStill(t, func(t *testing.T, cluster rig.Cluster) {
		o := observe(t, cluster, sdktrace.AlwaysSample())
		keys, items := make([]string, 10_000), make([]redisbatch.Item, 4000)
		for i := range keys {
			keys[i] = fmt.Sprint("secret:", i)
		}
		for i := range items {
			items[i] = redisbatch.Item{Key: keys[i], Value: []byte("secret")}
		}
		_, err := o.PutMany(t.Context(), items)
		require.NoError(t, err)
		assert.NotContains(t, fmt.Sprintf("%+v", o.spans.GetSpans()), "secret")
		o.spans.Reset()
		_, err = o.GetMany(t.Context(), keys)
		require.NoError(t, err)
		assert.NotContains(t, fmt.Sprintf("%+v", o.spans.GetSpans()), "secret")

		call, exchanges := o.lastCall()
		assert.Equal(t, "GetMany", call.Name)
		assert.Equal(t, trace.SpanKindClient, call.SpanKind)
		assert.Equal(t, codes.Unset, call.Status.Code)
		commands := 0
		for node := range 3 {
			commands += cluster.CommandCount(node, "get") + cluster.CommandCount(node, "mget")
		}
		assert.Subset(t, call.Attributes, []attribute.KeyValue{
			attribute.String("db.system.name", "redis"), attribute.String("db.operation.name", "GetMany"),
			attribute.Int("db.operation.batch.size", 10_000), attribute.String("cluster", "main"),
			attribute.Int("redisbatch.items.ok", 4000), attribute.Int("redisbatch.items.not_found", 6000),
			attribute.Int("redisbatch.commands", commands),
		})

		perNode, misses := map[string]int{}, int64(0)
		for _, span := range exchanges {
			assert.Equal(t, call.SpanContext.SpanID(), span.Parent.SpanID())
			assert.Equal(t, codes.Unset, span.Status.Code)
			assert.WithinRange(t, span.StartTime, call.StartTime, span.EndTime)
			perNode[fmt.Sprint(valueOf(span.Attributes, "server.address").AsString(), ":", valueOf(span.Attributes, "server.port").AsInt64())]++
			misses += valueOf(span.Attributes, "redisbatch.items.not_found").AsInt64()
		}
		addrs := cluster.Addrs()
		assert.Equal(t, map[string]int{addrs[0]: 4, addrs[1]: 4, addrs[2]: 4}, perNode)
		assert.EqualValues(t, 6000, misses)
	})
}

func TestOnlyTheSickNodesExchangeIsAnError(t *testing.T) {
	rig.Bubble(t, func(t *testing.T) {
		cluster := rig.Fake(t, 3)
		o := observe(t, cluster, sdktrace.AlwaysSample())
		keys := append(rig.KeysOn(cluster, 0, 2, "secret:"), rig.KeysOn(cluster, 1, 2, "secret:")...)
		_, err := o.GetMany(t.Context(), keys)
		require.NoError(t, errors.Join(err, cluster.Freeze(0)))
		o.spans.Reset()

		ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
		defer cancel()
		_, err = o.DeleteMany(ctx, keys)
		require.Error(t, err)
		call, exchanges := o.lastCall()
		require.Len(t, exchanges, 2)
		assert.Equal(t, codes.Unset, exchanges[0].Status.Code)
		for _, span := range []tracetest.SpanStub{call, exchanges[1]} {
			assert.Equal(t, codes.Error, span.Status.Code)
			assert.Subset(t, span.Attributes, []attribute.KeyValue{attribute.String("error.type", "timeout"), attribute.Int("redisbatch.items.unknown", 2)})
		}
		assert.NotContains(t, fmt.Sprintf("%+v", o.spans.GetSpans()), "secret")
	})
}

// pipelineCounter counts the pipelines of GETs on a go-redis client.
type pipelineCounter struct{ atomic.Int32 }

func (*pipelineCounter) DialHook(next redis.DialHook) redis.DialHook          { return next }
func (*pipelineCounter) ProcessHook(next redis.ProcessHook) redis.ProcessHook { return next }
func (c *pipelineCounter) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return func(ctx context.Context, cmds []redis.Cmder) error {
		if cmds[0].Name() == "get" {
			c.Add(1)
		}
		return next(ctx, cmds)
	}
}

func TestCallsThatShareAPipelineKeepTheirOwnSpans(t *testing.T) {
	rig.Bubble(t, func(t *testing.T) {
		const calls = 100
		cluster := rig.Fake(t, 1)
		o := observe(t, cluster, sdktrace.AlwaysSample())
		var pipelines pipelineCounter
		o.rdb.OnNewNode(func(node *redis.Client) { node.AddHook(&pipelines) })
		require.NoError(t, cluster.Delay(0, 50*time.Millisecond))
		var callers sync.WaitGroup
		for range calls {
			callers.Go(func() {
				_, err := o.GetMany(t.Context(), []string{"key"})
				assert.NoError(t, err)
			})
		}
		callers.Wait()

		require.Less(t, int(pipelines.Load()), calls)
		traces := map[trace.TraceID][]string{}
		for _, span := range o.spans.GetSpans() {
			traces[span.SpanContext.TraceID()] = append(traces[span.SpanContext.TraceID()], span.Name)
			assert.EqualValues(t, 1, valueOf(span.Attributes, "redisbatch.items").AsInt64())
		}
		require.Len(t, traces, calls)
		for _, names := range traces {
			assert.Equal(t, []string{"PIPELINE GET", "GetMany"}, names)
		}
	})
}

func TestMetricsCountUnsampledCallsToo(t *testing.T) {
	rig.Bubble(t, func(t *testing.T) {
		cluster := rig.Fake(t, 3)
		o := observe(t, cluster, sdktrace.NeverSample())
		_, err := o.Do(t.Context(), []redisbatch.Op{redisbatch.Put("a", nil, 0), redisbatch.Get("b"), {}})
		require.Error(t, err)
		require.NoError(t, cluster.Stop(cluster.NodeOf("a")))
		require.NoError(t, cluster.MoveSlot(redisbatch.Slot("a"), cluster.NodeOf("b")))
		_, err = o.Do(t.Context(), []redisbatch.Op{redisbatch.Get("a")})
		require.NoError(t, errors.Join(err, cluster.MoveSlot(redisbatch.Slot("b"), 1)))
		_, err = o.Do(t.Context(), []redisbatch.Op{redisbatch.Get("b")})
		require.NoError(t, err)

		assert.Equal(t, map[string]int64{
			"db.client.operation.duration 0": 2, "db.client.operation.duration 0 invalid": 1, "redisbatch.batch.size": 5,
			"redisbatch.items ok": 2, "redisbatch.items not_found": 2, "redisbatch.items failed": 1,
			"redisbatch.retries": 1, "redisbatch.redirects": 1,
		}, o.collect(t, "db.namespace", "error.type", "redisbatch.status"))
		assert.Empty(t, o.spans.GetSpans())
	})
}

func TestErrorsFallIntoFewTypes(t *testing.T) {
	for want, cause := range map[string]error{
		"CROSSSLOT": redis.ErrCrossSlot, "canceled": context.Canceled, "timeout": context.DeadlineExceeded,
		"connection": io.EOF, "moved": redisbatch.ErrMoved, "_OTHER": errors.New("other"),
		"shed": redisbatch.ErrShed, "skipped": redisbatch.ErrSkipped, "closed": redis.ErrClosed, "invalid": redisbatch.ErrInvalid,
	} {
		assert.Equal(t, want, valueOf(errorAttributes(&redisbatch.NodeError{Err: cause}), "error.type").AsString())
	}
}

func TestAPipelineIsNamedForItsCommandAndItsNode(t *testing.T) {
	cluster := clustertest.Run(t, 1)
	addr := netip.MustParseAddrPort(cluster.Addrs()[0])
	o := observeWith(t, sdktrace.AlwaysSample(), func(opts *redisbatch.Options) (*redisbatch.Client, error) {
		return redisbatch.Open(&redis.ClusterOptions{
			ClusterSlots: func(context.Context) ([]redis.ClusterSlot, error) {
				return []redis.ClusterSlot{{End: 16383, Nodes: []redis.ClusterNode{{Addr: "redis.test:7000"}}}}, nil
			},
			Dialer: func(context.Context, string, string) (net.Conn, error) { return net.Dial("tcp", addr.String()) },
		}, opts)
	})
	for name, ops := range map[string][]redisbatch.Op{
		"PIPELINE GET":  {redisbatch.Get("a"), redisbatch.Get("b")},
		"PIPELINE HLEN": {redisbatch.Command("hlen", "a"), redisbatch.Command("HLEN", "b")},
		"PIPELINE":      {redisbatch.Get("a"), redisbatch.Command("HLEN", "b")},
	} {
		o.spans.Reset()
		_, err := o.Do(t.Context(), ops)
		require.NoError(t, err)
		call, exchanges := o.lastCall()
		require.Len(t, exchanges, 1)
		assert.Contains(t, call.Attributes, attribute.String("db.namespace", "0"))
		assert.Equal(t, name, exchanges[0].Name)
		assert.Subset(t, exchanges[0].Attributes, []attribute.KeyValue{
			attribute.String("db.operation.name", name), attribute.String("db.namespace", "0"), attribute.Int("db.operation.batch.size", 2),
			attribute.String("server.address", "redis.test"), attribute.Int("server.port", 7000),
			attribute.String("network.peer.address", "127.0.0.1"), attribute.Int("network.peer.port", int(addr.Port())),
		})
	}
}

func TestASingleServersSpansHaveItsDatabaseAndNoMadeUpAddress(t *testing.T) {
	rig.RequireServer(t)
	sentinel, err := realcluster.StartSentinel()
	require.NoError(t, err)
	t.Cleanup(sentinel.Close)
	for address, rdb := range map[string]*redis.Client{
		"127.0.0.1": redis.NewClient(&redis.Options{Addr: sentinel.Primary().Addr(), DB: 3}),
		"":          redis.NewFailoverClient(&redis.FailoverOptions{MasterName: realcluster.MasterName, SentinelAddrs: sentinel.Addrs(), DB: 3}),
	} {
		o := observeClient(t, rdb, sdktrace.AlwaysSample())
		_, err = o.GetMany(t.Context(), []string{"key"})
		require.NoError(t, err)
		_, exchanges := o.lastCall()
		for key, want := range map[attribute.Key]string{"db.namespace": "3", "server.address": address, "network.peer.address": address} {
			assert.Equal(t, want, valueOf(exchanges[0].Attributes, key).AsString(), key)
		}
	}
}

func TestOnlyAnErrorCodeBecomesAnErrorType(t *testing.T) {
	cluster := clustertest.Run(t, 1)
	o := observe(t, cluster, sdktrace.AlwaysSample())
	for reply, want := range map[string][2]string{"NOPERM no": {"NOPERM", "NOPERM"}, "user42 is unknown": {"_OTHER", ""}} {
		require.NoError(t, cluster.Refuse(0, 1, reply))
		_, err := o.DeleteMany(t.Context(), []string{"key"})
		require.Error(t, err)
		call, _ := o.lastCall()
		assert.Equal(t, want, [2]string{valueOf(call.Attributes, "error.type").AsString(), valueOf(call.Attributes, "db.response.status_code").AsString()})
	}
}

func TestNothingThatAScriptHasReadReachesASpanOrAMetric(t *testing.T) {
	rig.EachStill(t, func(t *testing.T, cluster rig.Cluster) {
		o := observe(t, cluster, sdktrace.AlwaysSample())
		for _, stored := range []string{"SWORDFISH", "SWORDFISH is the word", "my swordfish"} {
			require.NoError(t, o.DoOne(t.Context(), redisbatch.Put("key", []byte(stored), 0)).Err)
			for _, script := range []string{
				"return redis.error_reply(redis.call('GET', KEYS[1]))",
				"return redis.error_reply('ERR no ' .. redis.call('GET', KEYS[1]))",
				"error(redis.call('GET', KEYS[1]))",
				"return redis.call(redis.call('GET', KEYS[1]))",
			} {
				o.spans.Reset()
				require.Error(t, o.DoOne(t.Context(), redisbatch.Script(script, "key")).Err)
				call, _ := o.lastCall()
				assert.Equal(t, sdktrace.Status{Code: codes.Error, Description: valueOf(call.Attributes, "error.type").AsString()}, call.Status)
				assert.Regexp(t, "^[A-Z_]+$", call.Status.Description)
				recorded := fmt.Sprintf("%+v %v", o.spans.GetSpans(), o.collect(t, "error.type", "db.response.status_code"))
				assert.False(t, strings.Contains(strings.ToUpper(recorded), "SWORDFISH"), "%q by %s", stored, script)
			}
		}
	})
}

func TestAnUnsampledCallMakesFewAllocations(t *testing.T) {
	_, opts := newObserved(sdktrace.NeverSample())
	hooks, err := Hooks(opts)
	require.NoError(t, err)
	assert.LessOrEqual(t, testing.AllocsPerRun(100, func() {
		ctx := hooks.CallStart(t.Context(), redisbatch.CallStartInfo{Method: "DoOne", Items: 1})
		hooks.Exchange(ctx, redisbatch.ExchangeInfo{Items: 1, Commands: 1})
		hooks.CallEnd(ctx, redisbatch.CallEndInfo{Method: "DoOne", Items: 1, Statuses: redisbatch.StatusCounts{OK: 1}})
	}), 10.0)
}
