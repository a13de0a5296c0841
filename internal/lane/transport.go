package lane

import (
	"cmp"
	"context"
	"sync/atomic"
	"time"
)

// A Transport is the way to one node. Exactly one of its fields is set.
type Transport struct {
	// Dial makes a connection that is ready for commands, and that the Node then owns.
	// It gives up when ctx ends.
	Dial func(ctx context.Context, progress *Progress) (Conn, error)

	Sender Sender
}

// Progress is how a dial reports that it is getting somewhere.
type Progress struct {
	// Connected is set before the handshake, if another dial could only reach the same server.
	Connected atomic.Bool

	answered  atomic.Bool
	roundTrip time.Duration // the least; it may be read once the dial has succeeded
}

// Answered says that the server has answered a part of the handshake, so long after it was sent.
func (p *Progress) Answered(after time.Duration) {
	p.answered.Store(true)
	p.roundTrip = min(cmp.Or(p.roundTrip, forever), max(after, 1))
}

// A Conn is a connection. One goroutine may read while another writes.
type Conn interface {
	// Read and Write block until pause at most, unless that is zero. Either may return
	// early with no error, and can then be called again.
	Read(p []byte, pause time.Time) (int, error)
	Write(p []byte, pause time.Time) (int, error)

	// CanPause reports whether Read, and a Write of so many bytes, obey a pause.
	CanPause(bytes int) bool

	// Close ends the I/O under way.
	Close() error

	// Peer returns the remote address.
	Peer() string

	// Expired reports whether the connection, last used at usedAt, is too old for more work.
	Expired(usedAt, now time.Time) bool

	// HungUp reports whether the server has closed the idle connection, or written to it.
	HungUp() bool

	// Misdirected reports whether an error reply shows that the connection cannot serve.
	Misdirected(reply []byte) bool
}

// A Sender runs pipelines on connections that belong to someone else.
type Sender interface {
	// Send takes a connection, writes each request that p releases, and writes
	// the replies to p until p has them all. The error says why it could not.
	Send(p *Pipeline) (Outcome, error)

	// DropIdle keeps the connections that are idle now from carrying anything
	// more, unless they prove to be alive.
	DropIdle()
}

// Outcome says how a pipeline or a chunk ended.
type Outcome uint8

// A Sender reports the outcomes up to Panicked. The rest are this package's own.
const (
	Answered    Outcome = iota // every reply arrived
	Unreachable                // no connection could be made, so nothing was sent
	TurnedAway                 // the node refused another connection, so nothing was sent; those that it has may work
	Silent                     // the node stopped answering for too long
	Broken                     // the connection failed, or the replies were malformed
	Stale                      // a connection that had worked failed before any of the chunk's replies
	Refused                    // something in this process declined; that says nothing of the node
	Gone                       // the client, or its part for this node, is closed
	Panicked                   // a hook, a dialer or a connection panicked

	Shed      // it waited in the queue until it could not finish in time
	Skipped   // the node has long been silent, and the chunk could not outwait it
	TooQuiet  // the node has been silent for the chunk's MaxSilence; it may have been sent
	Recalled  // it will do better if it is planned again; it is a read, or was not sent
	Withdrawn // its caller stopped waiting
)
