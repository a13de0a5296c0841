package main

import (
	"context"
	"errors"
	"fmt"

	"go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/trace"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/otelbatch"
)

// measureHooks times reads with otelbatch's hooks on OpenTelemetry's SDK, which records
// all but exports nothing, beside reads without hooks.
func (s *session) measureHooks() {
	type outcome struct {
		name     string
		entrants []*entrant
	}
	var outcomes []outcome
	for _, c := range []cell{{name: "get 1", keys: 1}, {name: "64 callers get 1", keys: 1, callers: 64}, {name: "get 1,000", keys: 1000}} {
		at := s.site(c)
		results := s.runCell(at, c, []contender{ours(at, c), withOTel(at, c, "unsampled", trace.NeverSample()), withOTel(at, c, "sampled", trace.AlwaysSample())})
		outcomes = append(outcomes, outcome{c.name, []*entrant{results.best[nameOurs], results.best["unsampled"], results.best["sampled"]}})
	}
	header := []string{"Workload", "No hooks", "Metrics, and no span sampled", "Metrics, and every span sampled"}
	printTable("otelbatch: µs a call (time over no hooks) / allocations a call", header, outcomes, func(o outcome) []string {
		row := []string{o.name}
		for _, e := range o.entrants {
			text := ""
			if e != nil {
				text = fmt.Sprintf("%.1f (%.2f) / %.0f", e.median().wall, e.timeOver(o.entrants[0]), e.median().allocs)
			}
			row = append(row, text)
		}
		return row
	})
}

func withOTel(at site, c cell, name string, sampler trace.Sampler) contender {
	tracers := trace.NewTracerProvider(trace.WithSampler(sampler))
	meters := metric.NewMeterProvider(metric.WithReader(metric.NewManualReader()))
	hooks := must(otelbatch.Hooks(&otelbatch.Options{TracerProvider: tracers, MeterProvider: meters}))
	client := must(redisbatch.OpenUniversal(at.options(), &redisbatch.Options{Hooks: hooks}))
	return contenderOf(name, client, func() {
		check(errors.Join(client.Close(), tracers.Shutdown(context.Background()), meters.Shutdown(context.Background())))
	}, c)
}
