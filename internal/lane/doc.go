// Package lane carries chunks of commands to one node. It decides which connection a
// chunk takes, how much may be on the wire, what is shed, whether the node is silent,
// and whether a chunk was sent.
//
// # Which connection a chunk takes
//
// A server answers a connection in order, so a chunk waits for all that is ahead of it.
// Each kind of traffic therefore has a [lane], and a lane has connections of its own:
//
//	reads       small, and never paused by a server
//	writes      small, with replies of a few bytes
//	commands    small, and pausable, with replies of any size: scripts, GETEX, mixed calls
//	bulkReads   over 128 items or 64 KiB, or known to have a large reply (see [sizes])
//	bulkWrites  the same, and pausable
//
// A lane with no connection takes over an idle one, though never that of the reads, and
// otherwise waits for a dial. Lanes share a connection only if no other can be had in
// time. A connection is asked for [maxAsked] bytes at once, and one on which a large reply
// turns up leaves its lane, though later if the node is behind. That is the work of the [pool].
// With go-redis's connections, a [borrower] gives each lane pipelines of its own instead.
//
// # When a chunk waits, and when it is shed
//
// A chunk is written at once, as a plain client would, unless one of two things is so:
//
//   - Replies flow, but take longer and longer. The node is overloaded, so the lane's
//     [window] bounds what is on the wire. A chunk that has waited for room until it
//     cannot finish by its deadline is shed.
//   - The lane's replies have stopped. A chunk with time to spare then stays unsent, while
//     the [watchdog] finds out whether the node or the connection is at fault. After a
//     second of silence, a chunk that could not outwait the node is skipped.
//
// A chunk that has waited for a dial until it cannot finish goes behind those that can.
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

	// longSilence is how long a node must be silent for hasty calls to skip it. It is
	// also how soon service must be back once the node is.
	longSilence = time.Second

	// probeInterval leaves the rest of longSilence for a handshake.
	probeInterval = longSilence * 7 / 10

	// memory is how long trouble with a node is remembered when no call needs the node.
	memory = 4 * longSilence

	forever = time.Duration(1<<63 - 1)
)
