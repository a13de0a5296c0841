// Package sweep checks that a Client from Open never fails calls that a plain
// client would have served. Each seeded scenario runs in virtual time on both,
// with the same calls at the same moments, and the failures are compared.
//
//	go test ./internal/testing/sweep                       # a sample
//	go test ./internal/testing/sweep -scenarios 2000       # seeds 1 to 2,000
//	go test ./internal/testing/sweep -scenarios 500 -first 501
//	go test ./internal/testing/sweep -v -seed 17           # one, with its failures over time
//	go test ./internal/testing/sweep -v -scenarios 2000 -report   # list the failing seeds, and pass
//
// A seed fixes the scenario, its calls and the jitter at each moment. It does not fix
// the order in which goroutines run, so a few counts differ a little from run to run.
package sweep
