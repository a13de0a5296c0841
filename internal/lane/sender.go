// Package lane carries chunks of commands to one node. It owns the node's
// queues: which chunks share a pipeline, how much may be on the wire, what is
// shed, and whether a chunk was sent. It does no I/O itself: that is a [Sender]'s.
//
// A [Node] has four lanes, for small and bulk reads and writes, so that a small
// call never waits behind a large one, nor a read behind a blocked write. A
// watchdog runs while the node has work, and deals with what has stopped moving.
//
// Locks are taken in the order Node.mu, Pipeline.mu. Neither is held during I/O.
package lane

import "time"

// A Sender moves the bytes of pipelines to and from one node.
type Sender interface {
	// Send takes a connection, writes each request that p releases, and writes
	// the replies to p until p has them all. The error says why it could not.
	Send(p *Pipeline) (Outcome, error)

	// DropIdle keeps the connections that are idle now from carrying anything
	// more, unless they prove to be alive.
	DropIdle()
}

// A Stepper is a Sender that lets the caller's goroutine begin a pipeline. Send
// then completes it, without blocking if Read has reported it over.
type Stepper interface {
	// Write sends p on an idle connection, as far as it can before the deadline.
	// It reports whether all of it went.
	Write(p *Pipeline, deadline time.Time) bool

	// Read takes replies until the deadline, and reports whether p is over.
	Read(p *Pipeline, deadline time.Time) bool
}

// An ErrorWatcher is a connection that, once it is attached to a pipeline, is shown
// the error replies. That happens inside [Pipeline.Write], with the pipeline's lock held.
type ErrorWatcher interface {
	NoteErrorReply(reply []byte)
}

// Outcome says how a pipeline or a chunk ended.
type Outcome uint8

// A Sender reports the outcomes up to Panicked. The rest are this package's own.
const (
	Answered    Outcome = iota // every reply arrived
	Unreachable                // no connection could be made, so nothing was sent
	Silent                     // the node stopped answering for too long
	Broken                     // the connection failed, or the replies were malformed
	Stale                      // a connection that had been idle failed before any reply
	Refused                    // something in this process declined; that says nothing of the node
	Gone                       // the client, or its part for this node, is closed
	Panicked                   // a hook, a dialer or a connection panicked

	Shed      // it waited in the queue until it could not finish in time
	Skipped   // the node has long been silent, and the chunk could not outwait it
	TooQuiet  // the node has been silent for the chunk's MaxSilence; it may have been sent
	Recalled  // it will do better if it is planned again; it is a read, or was not sent
	Withdrawn // its caller stopped waiting
)
