// Package lane carries chunks of commands to one node. It decides which chunks
// share a pipeline and a connection, how much may be on the wire, what is shed,
// whether the node is silent, and whether a chunk was sent.
//
// Its rule is to do as a plain client would, and write each chunk at once, unless
// there is evidence that waiting is better. There are two kinds of evidence:
//
//   - Replies flow, but take longer and longer. The node is overloaded, so a
//     [window] bounds what is on the wire, and what cannot finish in time is shed.
//   - Replies have stopped. The chunks that can afford to wait then stay in a [hold],
//     while the [watchdog] finds out whether the node or a connection is at fault.
//
// A [Node] has four lanes, for small and bulk reads and writes. Their chunks are
// moved by a carrier: a [pool] of our own connections, or a [borrower] of go-redis's.
//
// Locks are taken in the order Node.mu, Pipeline.mu. Neither is held during I/O.
package lane

import "time"

// The package's other durations derive from these, or from a node's latency.
const (
	// tick is how often the watchdog looks at a node that has work.
	tick = 10 * time.Millisecond

	// noticeable is the least delay that is taken for trouble rather than noise.
	noticeable = 5 * tick

	// longestRoute is about the longest round trip between two data centres.
	longestRoute = 5 * noticeable

	// longSilence is how long a node must be silent for hasty calls to skip it. It is
	// also how soon service must be back once the node is.
	longSilence = time.Second

	// probeInterval leaves the rest of longSilence for a handshake.
	probeInterval = longSilence * 7 / 10

	// firstProbe is as late as that allows. A stall that ends before it costs the node no handshake.
	firstProbe = longSilence - noticeable

	// memory is how long trouble with a node is remembered when no call needs the node.
	memory = 4 * longSilence

	forever = time.Duration(1<<63 - 1)
)
