package lane

import (
	"errors"
	"net"
	"sync/atomic"
	"time"
)

// A state is what is known of whether a node can serve.
type state = uint32

const (
	healthy  state = iota // nothing is known against it
	silent                // it owes an answer, to a request or to a dial, and has been too long about it
	refusing              // it has no working connection, and turned a handshake down
)

// health is a node's state and the evidence for it. Any state can follow any other.
// Node.mu guards changes to it.
type health struct {
	state  atomic.Uint32
	since  time.Time // when it was last healthy
	lapsed bool      // it is healthy only because its trouble was forgotten

	silence  time.Duration // how long the node has owed an answer and sent nothing
	answered time.Time     // the start of the latest request or dial that it has answered
}

func (h *health) is(s state) bool { return h.state.Load() == s }

// worsen notes that the node is silent or refusing.
func (h *health) worsen(to state, now time.Time) {
	if h.state.Swap(to) == healthy {
		h.since = now
	}
}

// heard notes that the node has answered something that began at start, which may be zero.
func (h *health) heard(start time.Time) {
	if start.After(h.answered) {
		h.answered = start
	}
	h.silence = 0
	h.lapsed = false
	if !h.is(healthy) { // Other cores read it for every call, and a store would take it from their caches.
		h.state.Store(healthy)
	}
}

// dialFailed notes that the node has no working connection, and that err kept it from
// getting one. A node that turns us down is not silent: calls must get its reason.
func (h *health) dialFailed(err error, now time.Time) {
	if opErr, ok := errors.AsType[*net.OpError](err); (ok && opErr.Op == "dial") || isTimeout(err) {
		h.worsen(silent, now)
	} else {
		h.silence = 0
		h.worsen(refusing, now)
	}
}

// skips reports whether the node has been silent for so long that c could not outwait it.
func (h *health) skips(c *Chunk, now time.Time) bool {
	const patient = longSilence * 5 / 2
	outlasted := c.MaxSilence > 0 && h.silence >= c.MaxSilence
	return h.silence >= longSilence && (outlasted || c.timeLeft(now) < min(h.silence/2, patient))
}

func isTimeout(err error) bool {
	netErr, ok := errors.AsType[net.Error](err)
	return ok && netErr.Timeout()
}
