package topology

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/redisbatch/redisbatch/internal/dialect"
	"github.com/redisbatch/redisbatch/internal/lane"
	"github.com/redisbatch/redisbatch/internal/resp"
)

// restTime is how long replica reads avoid a node that has failed one.
const restTime = maxAge / 5

// A Node is an address, and the server that it leads to.
type Node struct {
	*lane.Node
	ID   int // small and unique, to index by
	Addr string

	Dialect dialect.Dialect

	// Tracking counts the connections that trackers make for themselves.
	Tracking struct{ Conns, Dials atomic.Int64 }

	replicas    atomic.Pointer[[]*Node]
	near        atomic.Bool // it is in the client's zone
	listed      atomic.Bool // the table sends work to it
	primary     atomic.Bool // the last layout left it with slots
	restUntil   atomic.Pointer[time.Time]
	replication replication
	roles       roleHistory
	firstView   atomic.Pointer[Layout]    // from a handshake before the first layout
	fence       atomic.Pointer[lane.Node] // a closed node that takes the writes; nil while n does
	seenAt      time.Time                 // guarded by Table.mu
}

// Submit is [lane.Node.Submit], except that it obeys [Node.Fence].
func (n *Node) Submit(c *lane.Chunk, now time.Time) {
	to := n.Node
	if fence := n.fence.Load(); fence != nil && c.Writes {
		to = fence
	}
	to.Submit(c, now)
}

// Fence has writes to n fail with err and stay unsent, until it is called with nil.
func (n *Node) Fence(err error) {
	var fence *lane.Node
	if err != nil {
		fence = lane.NewNode(lane.Transport{}, &lane.Config{}, nil)
		fence.Close(err)
	}
	n.fence.Store(fence)
}

// FirstView connects to n, and returns the layout that its server told in the handshake.
// That is nil if n was connected already, or the table has been loaded.
func (n *Node) FirstView(ctx context.Context) (*Layout, error) {
	if err := n.Connect(ctx); err != nil {
		return nil, &Error{n.Addr, err}
	}
	return n.firstView.Swap(nil), nil
}

// Busy reports whether n has work, or a tracker's connection.
func (n *Node) Busy() bool { return n.Tracking.Conns.Load() > 0 || n.Node.Busy() }

// Rest has replica reads avoid n for a while.
func (n *Node) Rest() {
	until := time.Now().Add(restTime)
	n.restUntil.Store(&until)
}

// Healthy reports whether n is neither resting nor suspect.
func (n *Node) Healthy() bool {
	until := n.restUntil.Load()
	if until != nil && time.Until(*until) < 0 {
		n.restUntil.CompareAndSwap(until, nil)
		until = nil
	}
	return until == nil && !n.Suspect()
}

// Readable reports whether n, a replica, is healthy and follows its primary. It may
// have the latter checked, in the background.
func (n *Node) Readable() bool { return n.Healthy() && n.replication.up(n) }

// Reader returns the node that should take a replica read for the slots of n, a
// primary: a fit one in the client's zone, or else a fit replica, or else n. pick
// spreads calls over those that are equally good.
//
// While n is suspect, a replica that has lost it is fit too. That is how the replicas
// of a dead primary look, and they have the newest data there is.
func (n *Node) Reader(pick int) *Node {
	replicas := n.Replicas()
	fit := func(c *Node) bool { return (c != n && c.Readable()) || ((c == n || n.Suspect()) && c.Healthy()) }
	for i := range len(replicas) + 1 {
		candidate := n
		if at := (pick + i) % (len(replicas) + 1); at < len(replicas) {
			candidate = replicas[at]
		}
		if candidate.near.Load() && fit(candidate) {
			return candidate
		}
	}
	for i := range replicas {
		if replica := replicas[(pick+i)%len(replicas)]; fit(replica) {
			return replica
		}
	}
	return n
}

// Replicas returns the replicas of n, a primary. It knows them only with Config.Replicas.
func (n *Node) Replicas() []*Node {
	if replicas := n.replicas.Load(); replicas != nil {
		return *replicas
	}
	return nil
}

// maxResends bounds how often Ask sends again after meeting a dead connection.
const maxResends = 3

// Ask sends commands that only read to n, one after the other on one connection,
// and returns the reply to each. An error reply is a reply.
func (n *Node) Ask(ctx context.Context, commands ...[]string) ([][]resp.Value, error) {
	var request []byte
	for _, command := range commands {
		request = resp.AppendCommand(request, command...)
	}
	for resends := 0; ; resends++ {
		c := &lane.Chunk{
			Request: request, Commands: len(commands), Items: len(commands),
			NoResend: resends >= maxResends, Background: true,
		}
		n.Exchange(ctx, c)
		switch c.Outcome {
		case lane.Answered:
			return split(c.Values), nil
		case lane.Withdrawn:
			return nil, &Error{n.Addr, ctx.Err()}
		case lane.Recalled:
		default:
			return nil, &Error{n.Addr, c.Err}
		}
	}
}

// split returns each of the complete replies in values.
func split(values []resp.Value) (replies [][]resp.Value) {
	for len(values) > 0 {
		var reply []resp.Value
		reply, values = resp.Cut(values)
		replies = append(replies, reply)
	}
	return replies
}

// An Error is a failure of the node at Addr.
type Error struct {
	Addr string
	Err  error
}

func (e *Error) Error() string { return fmt.Sprintf("node %s: %v", e.Addr, e.Err) }
func (e *Error) Unwrap() error { return e.Err }
