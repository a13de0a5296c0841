module github.com/redisbatch/redisbatch/bench

go 1.26.0

require (
	github.com/redis/go-redis/v9 v9.24.1
	github.com/redis/rueidis v1.0.80
	github.com/redis/rueidis/rueidisaside v1.0.74
	github.com/redisbatch/redisbatch v0.0.0
	github.com/redisbatch/redisbatch/otelbatch v0.0.0
	github.com/segmentio/encoding v0.5.4
	go.opentelemetry.io/otel/sdk v1.48.0
	go.opentelemetry.io/otel/sdk/metric v1.48.0
	golang.org/x/sync v0.25.0
)

require (
	github.com/cespare/xxhash/v2 v2.3.0 // indirect
	github.com/go-json-experiment/json v1.27.2 // indirect
	github.com/go-logr/logr v1.4.4 // indirect
	github.com/go-logr/stdr v1.2.2 // indirect
	github.com/google/uuid v1.6.0 // indirect
	github.com/maypok86/otter/v2 v2.4.0 // indirect
	github.com/segmentio/asm v1.1.3 // indirect
	go.opentelemetry.io/auto/sdk v1.2.2 // indirect
	go.opentelemetry.io/otel v1.48.0 // indirect
	go.opentelemetry.io/otel/log v1.48.0 // indirect
	go.opentelemetry.io/otel/metric v1.48.0 // indirect
	go.opentelemetry.io/otel/trace v1.48.0 // indirect
	go.uber.org/atomic v1.12.0 // indirect
	golang.org/x/sys v0.50.0 // indirect
)

replace github.com/redisbatch/redisbatch => ../

replace github.com/redisbatch/redisbatch/otelbatch => ../otelbatch
