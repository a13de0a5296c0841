package otelbatch_test

import (
	"context"
	"fmt"
	"log"

	"github.com/redis/go-redis/v9"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/clustertest"
	"github.com/redisbatch/redisbatch/otelbatch"
)

func ExampleHooks() {
	cluster, err := clustertest.Start(3)
	if err != nil {
		log.Fatal(err)
	}
	defer cluster.Close()
	rdb := redis.NewClusterClient(&redis.ClusterOptions{Addrs: cluster.Addrs()})
	defer rdb.Close()

	// With nil options, the global providers are used.
	spans := tracetest.NewInMemoryExporter()
	hooks, err := otelbatch.Hooks(&otelbatch.Options{TracerProvider: sdktrace.NewTracerProvider(sdktrace.WithSyncer(spans))})
	if err != nil {
		log.Fatal(err)
	}
	client, err := redisbatch.New(rdb, &redisbatch.Options{Hooks: hooks})
	if err != nil {
		log.Fatal(err)
	}

	if _, err := client.GetMany(context.Background(), []string{"a", "b", "c", "d", "e"}); err != nil {
		log.Fatal(err)
	}
	for _, span := range spans.GetSpans() {
		fmt.Println(span.Name)
	}
	// Output:
	// PIPELINE
	// PIPELINE
	// PIPELINE
	// GetMany
}
