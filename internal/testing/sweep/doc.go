// Package sweep measures how often a Client from Open fails calls that a plain client
// would have served, and how much of an overloaded node's work ends in success. Each
// seeded scenario runs in virtual time on both, with the same calls at the same moments.
//
//	go test ./internal/testing/sweep                                          # a sample
//	go test ./internal/testing/sweep -run Beside -v -scenarios 2000 -first 501
//	go test ./internal/testing/sweep -run Beside -v -seed 17                  # one, with its failures over time
//
// The verdict is on the totals, since no rule suits every scenario. Judge a change to the
// rules on seeds that it was not tuned on.
//
// A seed fixes the scenario, its calls and the jitter at each moment. It does not fix
// the order in which goroutines run, so a few counts differ a little from run to run.
package sweep
