package lane

import (
	"errors"
	"net"
	"sync/atomic"
	"time"
)

// A state is what is known of whether a node can serve.
type state uint32

const (
	healthy     state = iota // nothing is known against it
	silent                   // it owes replies, and has sent nothing for longer than its patience
	unreachable              // it has no working connection, and a dial got no answer
	refusing                 // it has no working connection, and turned a handshake down
	closed                   // it is not used any more
)

// follows has the states that each state can change to. Silence says less than a
// failed dial, so it does not replace one.
var follows = [...][closed + 1]bool{
	healthy:     {silent: true, unreachable: true, refusing: true, closed: true},
	silent:      {healthy: true, unreachable: true, refusing: true, closed: true},
	unreachable: {healthy: true, refusing: true, closed: true},
	refusing:    {healthy: true, unreachable: true, closed: true},
	closed:      {},
}

// health is a node's state and the evidence for it. Node.mu guards changes to it.
type health struct {
	current atomic.Uint32 // a state
	err     error         // why it is unreachable, refusing or closed
	since   time.Time     // when it was last healthy
	lapsed  bool          // it is healthy only because its trouble was forgotten

	silence  time.Duration // how long the node has owed an answer and sent nothing
	answered time.Time     // the start of the latest request or dial that it has answered
}

func (h *health) state() state { return state(h.current.Load()) }

// become changes the state, if that transition is allowed.
func (h *health) become(next state, err error, now time.Time) {
	if current := h.state(); follows[current][next] || current == next && next != closed {
		if current == healthy {
			h.since = now
		}
		h.current.Store(uint32(next))
		h.err = err
	}
}

// heard notes that the node has answered something that began at start, which may be zero.
func (h *health) heard(start, now time.Time) {
	if start.After(h.answered) {
		h.answered = start
	}
	if h.silence, h.lapsed = 0, false; h.state() != healthy {
		h.become(healthy, nil, now)
	}
}

// dialFailed notes that the node has no working connection, and that err kept it from
// getting one. A node that turns us down is not silent: calls must get its reason.
func (h *health) dialFailed(err error, now time.Time) {
	if opErr, ok := errors.AsType[*net.OpError](err); ok && opErr.Op == "dial" || isTimeout(err) {
		h.become(unreachable, err, now)
	} else {
		h.silence = 0
		h.become(refusing, err, now)
	}
}

// skips reports whether the node has been silent for so long that c could not outwait it.
func (h *health) skips(c *Chunk, now time.Time) bool {
	const patient = longSilence * 5 / 2
	return h.silence >= longSilence && c.timeLeft(now) < min(h.silence/2, patient)
}

func isTimeout(err error) bool {
	netErr, ok := errors.AsType[net.Error](err)
	return ok && netErr.Timeout()
}
