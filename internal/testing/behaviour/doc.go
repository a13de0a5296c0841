// Package behaviour holds the behavioural tests of package redisbatch, and no code.
//
// The tests use only the public API. Most run once for each way to make a
// Client, on the in-process cluster and on real servers, as subtests such as
// TestX/New/real. Those whose names start with TestNew pin what New needs from
// go-redis. Package rig lists the environment variables that choose the way,
// the server, the protocol and the seed.
//
// This package takes longest, and go test starts packages in the order of their names.
package behaviour
