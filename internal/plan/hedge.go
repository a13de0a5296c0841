package plan

import (
	"sync/atomic"
	"time"

	"github.com/redisbatch/redisbatch/internal/topology"
)

const (
	// Each read earns one credit, and an extra read costs hedgeCost, which keeps those under 10%.
	hedgeCost = 11
	// maxHedgeCredit caps the credit. It is large because one stall makes many reads late at once.
	maxHedgeCredit = 4096 * hedgeCost
	// smallRead is about the most items that a node's LateAfter is meant for.
	smallRead = 128
	// overloadMemory is how long hedging stays off after an overload was seen, since the
	// queue of an overloaded node is often empty for a moment.
	overloadMemory = time.Second
)

// A Hedger decides which late reads of a Client are also asked of another node of their
// shard. A batch waits for its slowest node, so these set its tail latency.
//
// The call takes the replies of either the first chunk or its hedge, as it would any
// chunk's, so a replica's miss still goes to the primary.
type Hedger struct {
	credit atomic.Int64 // in reads
	calmAt atomic.Int64 // in Unix nanoseconds: when the last overload counts as over
}

// Watch starts the clock of k, a read that another node could answer too. chunks is
// how many its call has under way to that node, k included.
func (h *Hedger) Watch(k *Chunk, chunks int, now time.Time) {
	if !h.overloaded(k.Node, now) && h.credit.Load() < maxHedgeCredit {
		h.credit.Add(int64(k.Items))
	}
	k.lateAfter = k.Node.LateAfter() * time.Duration(chunks*(1+k.Items/smallRead))
	k.HedgeAt = now.Add(k.lateAfter)
	if !k.Deadline.IsZero() {
		k.HedgeAt = Earlier(k.HedgeAt, now.Add(k.Deadline.Sub(now)/3))
	}
}

// Consider returns the node that should now be asked for the items of k too, or nil.
// owner is their primary.
//
// A node that is silent, or that has used up a third of the caller's time where the
// other would have answered, is not late but failing. New reads avoid it, so those that
// it holds are few, and need no credit.
func (h *Hedger) Consider(k *Chunk, owner *topology.Node, now time.Time) *topology.Node {
	waited := now.Sub(k.QueuedAt)
	k.HedgeAt = now.Add(max(waited/2, time.Millisecond))
	other := otherReader(owner, k.Node)
	switch {
	case other == nil || other.Overloaded():
		return nil
	case k.Node.Suspect():
	case h.overloaded(k.Node, now):
		return nil
	case waited >= k.lateAfter && h.spend(k.Items):
	case !k.Deadline.IsZero() && waited >= max(k.Deadline.Sub(k.QueuedAt)/3, other.LateAfter()):
		k.Node.Rest()
	default:
		return nil
	}
	k.HedgeAt = time.Time{}
	return other
}

// overloaded reports whether n is overloaded, or some node has lately been. A silent
// node has a queue too, but that says nothing of the load.
func (h *Hedger) overloaded(n *topology.Node, now time.Time) bool {
	if n.Overloaded() && !n.Suspect() {
		h.calmAt.Store(now.Add(overloadMemory).UnixNano())
	}
	return now.UnixNano() < h.calmAt.Load()
}

func (h *Hedger) spend(items int) bool {
	for cost := int64(items) * hedgeCost; ; {
		credit := h.credit.Load()
		if credit < cost || h.credit.CompareAndSwap(credit, credit-cost) {
			return credit >= cost
		}
	}
}

// otherReader returns a fit node of owner's shard that is not n, or nil. The primary
// comes first, because its misses need no confirmation.
func otherReader(owner, n *topology.Node) *topology.Node {
	if owner == nil {
		return nil
	}
	if owner != n && owner.Healthy() {
		return owner
	}
	for _, replica := range owner.Replicas() {
		if replica != n && (replica.Readable() || (owner.Suspect() && replica.Healthy())) {
			return replica
		}
	}
	return nil
}
