package redisbatch

import (
	"context"
	"sync/atomic"
	"time"
)

// A chunk is the commands that one call sends to one node in one pipeline, and
// their replies. The call fills it, a lane sends it, and the call has it again
// once back is set.
type chunk struct {
	// Set by the call, and constant while the chunk is under way.
	node         *node
	route        int
	replica      bool
	attempt      int
	bytes        int   // of keys and values
	items        []int // in the order of the commands
	commands     []command
	words        []string // the arguments of all the commands
	ctx          context.Context
	bell         *bell
	urgent       bool      // the call has something to do as soon as this chunk is back
	queuedAt     time.Time // zero unless a hook wants to know
	patientUntil time.Time // when the call gives up on a replica

	// Used while encoding.
	copyValues  bool
	arena       []byte // holds the words that are not the caller's strings
	lastTTL     time.Duration
	lastTTLWord string

	// Shared.
	gate      gate
	queueWait atomic.Int64
	back      atomic.Bool

	// The lane's, until back is set.
	wire
	replies  []Result // of the first items; a refusal is Failed with the server's error
	refused  bool     // some reply is a refusal
	reached  int      // how many of the first items may have been sent
	err      error    // why replies are missing
	nodeDown bool     // err says that the node's other work would fail too
	duration time.Duration
}

// small reports whether k is light enough to travel with latency-bound calls.
func (k *chunk) small() bool { return len(k.items) <= 128 && k.bytes <= 64<<10 }

// giveBack returns k to its call. The lane must not touch it afterwards. A call
// with nothing to do until its last chunk is back is woken only then.
func (k *chunk) giveBack(err error, nodeDown bool) {
	if len(k.replies) < len(k.items) {
		k.err, k.nodeDown = err, nodeDown
	}
	if !k.queuedAt.IsZero() {
		k.duration = time.Since(k.queuedAt)
	}
	bell, urgent := k.bell, k.urgent || k.refused || k.err != nil
	k.back.Store(true)
	if bell.awaited.Add(-1) == 0 || urgent {
		select {
		case bell.ring <- struct{}{}:
		default:
		}
	}
}

// A gate decides the race between a lane that is about to send a chunk and a
// call that is about to report it as never sent. Whoever comes first wins.
type gate struct{ state atomic.Uint32 }

const (
	gateUndecided = iota
	gatePassed
	gateClosed
)

// pass reports whether the chunk may be sent.
func (g *gate) pass() bool {
	return g.state.Load() == gatePassed || g.state.CompareAndSwap(gateUndecided, gatePassed)
}

// close reports whether the chunk has not been sent, and now never will be.
func (g *gate) close() bool { return g.state.CompareAndSwap(gateUndecided, gateClosed) }
