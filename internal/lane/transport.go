package lane

import (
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
	// Tentative is set if the node has probably stalled. The dial should then wait for one answer
	// before it sends the rest of its handshake, since it is cancelled if an old connection answers.
	Tentative bool

	answered atomic.Bool
}

// Answered says that the server has answered a part of the handshake.
func (p *Progress) Answered() { p.answered.Store(true) }

// A Conn is a connection. One goroutine may read while another writes.
type Conn interface {
	// Read and Write block until pause at most, unless that is zero. Either may return
	// early with no error, and can then be called again.
	Read(p []byte, pause time.Time) (int, error)
	Write(p []byte, pause time.Time) (int, error)

	// CanPause reports whether Read, and a Write of so many bytes, obey a pause.
	CanPause(bytes int) bool

	// Close ends the I/O under way. With reset, bytes that the kernel still has are
	// dropped rather than delivered.
	Close(reset bool) error

	// Peer returns the remote address.
	Peer() string

	// Expired reports whether the connection, last used at usedAt, is too old for more work.
	Expired(usedAt, now time.Time) bool

	// Readable reports whether the server has closed the idle connection, or written to it.
	Readable() bool

	// Misdirected reports whether an error reply shows that the connection cannot serve.
	Misdirected(reply []byte) bool
}

// A Sender runs pipelines on connections that belong to someone else.
type Sender interface {
	// Send takes a connection, writes each request that p releases, and writes the replies
	// to p until p has them all. Otherwise it returns Recalled, Broken or Down, and why.
	// If it has had no connection, it says so with [Pipeline.Unsent], and then they mean:
	//
	//	Recalled  the node refused another connection, but those that it has may work
	//	Broken    something in this process declined, which says nothing of the node
	//	Down      the node cannot be reached
	Send(p *Pipeline) (Outcome, error)

	// DropIdle keeps the connections that are idle now from carrying anything
	// more, unless they prove to be alive.
	DropIdle()
}

// Outcome says how a chunk ended, and so what its call should do about the commands that
// have no reply. [Chunk.Sent] says which of those may have run.
type Outcome uint8

// The outcomes. Recalled, Broken and Down come with an error.
const (
	Answered  Outcome = iota // every reply arrived
	Recalled                 // its connection or node was the wrong one, so sending it again is no new attempt
	Broken                   // its connection failed, or a hook or a limit did
	Down                     // the node is unreachable, silent or closed, so the call's other chunks would fail too
	Shed                     // it waited in the queue until it could not finish in time
	Skipped                  // it cannot outwait the node's silence; there is an error if that is for its MaxSilence
	Withdrawn                // its caller stopped waiting
)
