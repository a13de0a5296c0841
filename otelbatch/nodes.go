package otelbatch

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	semconv "go.opentelemetry.io/otel/semconv/v1.45.0"

	"github.com/redisbatch/redisbatch"
)

// ObserveClient reports a Client's [redisbatch.NodeStats] whenever metrics are
// collected. stats is the Client's Stats method.
//
//	db.client.connection.count              Conns, by db.client.connection.state
//	db.client.connection.pending_requests   Queued
//	redisbatch.node.in_flight               InFlight
//	redisbatch.node.healthy                 1 or 0, with redisbatch.replica
//	redisbatch.node.dials, .shed            counters
//
// Each has the node's address as db.client.connection.pool.name. Items share
// connections, so one counts as used for each item in flight, and the rest as idle.
//
// Give each Client its own [Options].Attributes, to tell them apart; opts may be nil.
// The meter keeps the Client alive until the result's Unregister is called.
func ObserveClient(stats func() []redisbatch.NodeStats, opts *Options) (metric.Registration, error) {
	if stats == nil {
		return nil, errors.New("otelbatch: stats is nil: pass the Client's Stats method")
	}
	opts = cmp.Or(opts, new(Options))
	meter, common := opts.meter(), metric.WithAttributes(append(slices.Clone(opts.Attributes), semconv.DBSystemNameRedis)...)
	var errs []error
	keep := func(instrument metric.Int64Observable, err error) metric.Int64Observable {
		errs = append(errs, err)
		return instrument
	}
	unit, about := metric.WithUnit, metric.WithDescription
	conns := keep(meter.Int64ObservableUpDownCounter("db.client.connection.count", unit("{connection}"), about("Open connections, by state.")))
	queued := keep(meter.Int64ObservableUpDownCounter("db.client.connection.pending_requests", unit("{request}"), about("Items that wait to be sent.")))
	inFlight := keep(meter.Int64ObservableUpDownCounter("redisbatch.node.in_flight", unit("{item}"), about("Items that wait for replies.")))
	healthy := keep(meter.Int64ObservableGauge("redisbatch.node.healthy", about("1 unless the node has failed or is silent.")))
	dials := keep(meter.Int64ObservableCounter("redisbatch.node.dials", unit("{dial}"), about("Attempts to connect.")))
	shed := keep(meter.Int64ObservableCounter("redisbatch.node.shed", unit("{item}"), about("Items that an overloaded node had no time for.")))
	if err := errors.Join(errs...); err != nil {
		return nil, fmt.Errorf("otelbatch: %w", err)
	}

	registration, err := meter.RegisterCallback(func(_ context.Context, observer metric.Observer) error {
		for _, node := range stats() {
			observe := func(instrument metric.Int64Observable, value int, more ...attribute.KeyValue) {
				observer.ObserveInt64(instrument, int64(value), common, metric.WithAttributes(append(more, semconv.DBClientConnectionPoolName(node.Addr))...))
			}
			used, up := min(node.Conns, node.InFlight), 0
			if node.Healthy {
				up = 1
			}
			observe(conns, used, semconv.DBClientConnectionStateUsed)
			observe(conns, node.Conns-used, semconv.DBClientConnectionStateIdle)
			observe(queued, node.Queued)
			observe(inFlight, node.InFlight)
			observe(healthy, up, attribute.Bool("redisbatch.replica", node.Replica))
			observe(dials, node.Dials)
			observe(shed, node.Shed)
		}
		return nil
	}, conns, queued, inFlight, healthy, dials, shed)
	if err != nil {
		return nil, fmt.Errorf("otelbatch: %w", err)
	}
	return registration, nil
}
