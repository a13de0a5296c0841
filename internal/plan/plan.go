package plan

import (
	"math"
	"math/bits"
	"slices"
	"time"

	"github.com/redisbatch/redisbatch/internal/lane"
	"github.com/redisbatch/redisbatch/internal/topology"
	"github.com/redisbatch/redisbatch/internal/wire"
)

const (
	// These bound the chunks that one call has under way to one node. A backlog that
	// fits the burst goes in one round trip. A longer one is streamed: two chunks
	// keep the node busy, and more would only make other callers wait longer.
	burstChunks  = 4
	streamChunks = 2

	// MaxResends is how often an item may leave a dead or blocked connection without
	// using up an attempt.
	MaxResends = 3

	// largeReply is the size of one item's reply from which replies count towards the
	// bytes of a pipeline.
	largeReply = 8 << 10
)

// A Role is the part that a node plays for some items.
type Role uint8

// The roles.
const (
	AsPrimary Role = iota
	AsReplica      // the primary takes over if it fails, and confirms its misses
	AsNearest      // a primary that was picked for its zone; a replica takes over if it fails
	numRoles
)

// A Route is a call's traffic to one node in one role.
type Route struct {
	Node     *topology.Node
	Role     Role
	Backlog  Queue
	UnderWay int // chunks

	streaming bool
	replySize int // of one item, once the call has seen that its replies are large
}

// A Chunk is one pipeline's worth of a route.
type Chunk struct {
	lane.Chunk
	Node    *topology.Node
	Role    Role
	Route   int // its index in Planner.Routes
	Attempt int
	Bytes   int // of keys and values

	HedgeAt   time.Time // when to consider a hedge; zero for never
	lateAfter time.Duration
}

// A Group is the items of one command.
type Group struct {
	Queue
	slot   uint16
	kind   wire.Kind
	closed bool // no more may join
}

// Config is what the calls of one Client have in common.
type Config struct {
	Table                       *topology.Table
	MaxKeys, MaxBytes, MaxNodes int
	Zoned                       bool
}

// A Planner puts the items of a batch on routes, and cuts chunks from those.
type Planner struct {
	*Config
	Batch  *Batch
	Routes []Route

	ReplicaReads bool // the call only reads, and may do so from replicas
	ReplicaPick  int  // spreads calls over the replicas of a shard

	routeIndex []int // by node and role: the index in Routes, plus 1
	busyRoutes int

	// These are scratch space for Cut.
	groups     []Group
	groupIndex []int32 // a hash table by slot: the index in groups, plus 1
}

// Reset readies p for another call. It keeps its memory.
func (p *Planner) Reset() {
	clear(p.Routes)
	clear(p.routeIndex)
	p.Routes = p.Routes[:0]
	p.ReplicaReads = false
}

// Plan queues item i for the node that serves its slot by what is known now, and
// reports whether there is one.
func (p *Planner) Plan(i int) bool {
	item := &p.Batch.Items[i]
	item.Asking = false
	node := p.Table.Owner(item.Slot)
	if node == nil {
		return false
	}
	role := AsPrimary
	if p.ReplicaReads && !item.PrimaryOnly {
		if reader := node.Reader(p.ReplicaPick); reader != node {
			node = reader
			role = AsReplica
		} else if p.Zoned && item.Fallbacks == 0 && len(node.Replicas()) > 0 {
			role = AsNearest
		}
	}
	p.Send(i, node, role)
	return true
}

// Send queues item i for n.
func (p *Planner) Send(i int, n *topology.Node, role Role) {
	r := p.routeTo(n, role)
	p.Batch.Push(&p.Routes[r].Backlog, i)
}

// routeTo returns the index of a route, which it adds if it is new.
func (p *Planner) routeTo(n *topology.Node, role Role) int {
	id := n.ID*int(numRoles) + int(role)
	if id >= len(p.routeIndex) {
		p.routeIndex = append(p.routeIndex, make([]int, id+1-len(p.routeIndex))...)
	}
	if p.routeIndex[id] == 0 {
		p.Routes = append(p.Routes, Route{Node: n, Role: role})
		p.routeIndex[id] = len(p.Routes)
	}
	return p.routeIndex[id] - 1
}

// HasWork reports whether some item can be planned or sent now.
func (p *Planner) HasWork() bool {
	for r := range p.Routes {
		if p.MaySend(r) {
			return true
		}
	}
	return p.Batch.Unplanned.Len > 0
}

// HasBacklog reports whether some item has a route, and is still to be sent.
func (p *Planner) HasBacklog() bool {
	return slices.ContainsFunc(p.Routes, func(route Route) bool { return route.Backlog.Len > 0 })
}

// MaySend reports whether route r has a backlog, and room for another chunk.
func (p *Planner) MaySend(r int) bool {
	switch route := &p.Routes[r]; {
	case route.Backlog.Len == 0:
		return false
	case route.UnderWay == 0:
		route.streaming = route.streaming || (route.Backlog.Len-1)/burstChunks >= p.MaxKeys
		return p.busyRoutes < p.MaxNodes
	case route.streaming:
		return route.UnderWay < streamChunks && route.Node.StreamShare() > route.UnderWay*p.MaxKeys
	default:
		return route.UnderWay < burstChunks
	}
}

// Cut takes one pipeline's worth from the backlog of route r for k, and counts k as
// under way. It returns the commands to encode, which are good until the next Cut.
// Items of one kind and slot become one command if their kind has one.
//
// The parts of a sequence cannot be under way at once. So one that starts in k may make it
// as large as a whole burst, and then takes no more round trips than distinct keys would.
func (p *Planner) Cut(r int, k *Chunk) []Group {
	b := p.Batch
	route := &p.Routes[r]
	most := p.MaxKeys
	if k.Streamed = route.streaming; k.Streamed {
		most = min(most, route.Node.StreamShare())
	}
	p.begin(r, k, min(most, route.Backlog.Len))
	var attempts, resends uint8
	for taken := 0; taken < most && route.Backlog.Len > 0; {
		ops := 1
		bytes := int(b.Items[route.Backlog.Head].Size)
		used := k.Bytes + k.ReplyBytes
		if taken > 0 && used+bytes+route.replySize > p.MaxBytes {
			break
		}
		if b.Successor(route.Backlog.Head) != 0 {
			ops, bytes = p.measure(route, burst(most)-taken, burst(p.MaxBytes)-used)
		}
		taken += ops
		k.Bytes += bytes
		k.ReplyBytes += ops * route.replySize
		for i := b.Pop(&route.Backlog); ops > 0; ops-- {
			attempts = max(attempts, b.Items[i].Attempts)
			resends = max(resends, b.Items[i].Resends)
			p.group(i)
			i = b.Successor(i)
		}
	}
	if b.Successors != nil && route.UnderWay == burstChunks && route.Backlog.Len > 0 {
		route.streaming = true // The backlog counts a sequence as one item, so this shows only now.
	}
	k.Attempt = int(attempts) + 1
	k.NoResend = resends >= MaxResends
	return p.groups
}

// burst returns what a limit on one chunk comes to for a burst of them.
func burst(limit int) int { return min(limit, math.MaxInt/burstChunks) * burstChunks }

// CutHedge is Cut for a hedge, which takes the items of k to n.
func (p *Planner) CutHedge(k, hedge *Chunk, items []int, n *topology.Node, role Role) []Group {
	p.begin(p.routeTo(n, role), hedge, len(items))
	hedge.Attempt = k.Attempt
	hedge.Bytes = k.Bytes
	hedge.ReplyBytes = k.ReplyBytes
	for _, i := range items {
		p.group(i)
	}
	return p.groups
}

// begin counts k as under way on route r, and makes room to group so many items.
func (p *Planner) begin(r int, k *Chunk, items int) {
	route := &p.Routes[r]
	k.Node = route.Node
	k.Role = route.Role
	k.Route = r
	if route.UnderWay++; route.UnderWay == 1 {
		p.busyRoutes++
	}
	// A sparse table costs less to clear than a full one does in collisions.
	p.groupIndex = zeroed(p.groupIndex, 1<<bits.Len(uint(4*items)))
	p.groups = p.groups[:0]
}

// measure returns how many ops of the first sequence in the backlog of route go in a
// chunk that has room for so many items and bytes, and their bytes. It is one op at least.
func (p *Planner) measure(route *Route, items, room int) (ops, bytes int) {
	b := p.Batch
	first := &b.Items[route.Backlog.Head]
	ops = 1
	bytes = int(first.Size)
	for i := b.Successor(route.Backlog.Head); i != 0; i = b.Successor(i) {
		item := &b.Items[i]
		// Only an op that was itself told ASK may go to the target of a migration. Any
		// other might make a second copy of a key that is still on the source.
		if (first.Asking && !item.Asking) || ops == items || bytes+int(item.Size)+(ops+1)*route.replySize > room {
			break
		}
		item.Asking = first.Asking
		ops++
		bytes += int(item.Size)
	}
	return ops, bytes
}

// group adds item i to a command, which may be a new one. An op that may touch any key of
// its slot closes the slot's commands, so that no later op is merged into one ahead of it.
func (p *Planner) group(i int) {
	item := &p.Batch.Items[i]
	merges := !item.Alone && !item.Asking
	for h := int(item.Slot); merges || wire.Kinds[item.Kind].Opaque; h++ {
		entry := &p.groupIndex[h&(len(p.groupIndex)-1)]
		if *entry != 0 {
			g := &p.groups[*entry-1]
			g.closed = g.closed || (!merges && g.slot == item.Slot)
			if g.slot != item.Slot || g.kind != item.Kind {
				continue
			}
			if !g.closed {
				p.Batch.Push(&g.Queue, i)
				return
			}
		}
		if merges {
			*entry = int32(len(p.groups) + 1)
		}
		break
	}
	p.groups = append(p.groups, Group{Queue: Queue{i, i, 1}, slot: item.Slot, kind: item.Kind})
}

// Returned counts k, which is back, as no longer under way. answered is how many of its
// items had a reply, and items is 0 if another chunk has answered for it.
func (p *Planner) Returned(k *Chunk, items, answered int) {
	route := &p.Routes[k.Route]
	if route.UnderWay--; route.UnderWay == 0 {
		p.busyRoutes--
	}
	if items == 0 {
		return
	}
	if size := k.Received / min(answered+1, items); size >= largeReply || (answered > 0 && size < route.replySize/2) {
		route.replySize = size
	}
}
