package redisbatch

import (
	"math"
	"math/bits"

	"github.com/redisbatch/redisbatch/internal/topology"
)

// These bound the chunks that one call has under way to one node. A backlog that
// fits the burst goes in one round trip. A longer one is streamed: two chunks
// keep the node busy, and more would only make other callers wait longer.
const (
	burstWindow  = 4
	streamWindow = 2
)

// maxResends is how often an item may leave a dead or blocked connection without
// using up an attempt.
const maxResends = 3

// A role is the part that a node plays for some items.
type role uint8

const (
	asPrimary role = iota
	asReplica      // the primary takes over if it fails, and confirms its misses
	asNearest      // a primary that was picked for its zone; a replica takes over if it fails
	numRoles
)

// A route is a call's traffic to one node in one role.
type route struct {
	node      *topology.Node
	role      role
	backlog   queue
	underWay  int // chunks
	streaming bool
	replySize int // of one item, once the call has seen that its replies are large
}

// A planner puts the items of a batch on routes, and cuts chunks from those.
type planner struct {
	ledger *ledger
	table  *topology.Table
	opts   *Options

	replicaReads bool // the call only reads, and may do so from replicas
	replicaPick  int  // spreads calls over the replicas of a shard

	routes     []route
	routeIndex []int // by node and role: the index in routes, plus 1
	busyRoutes int

	// These are scratch space for cut.
	groups     []group
	groupIndex []int32 // a hash table: the index in groups, plus 1
}

// plan queues item i for the node that serves its slot by what is known now, and
// reports whether there is one.
func (p *planner) plan(i int) bool {
	item := &p.ledger.items[i]
	item.asking = false
	node, as := p.table.Owner(item.slot), asPrimary
	if node == nil {
		return false
	}
	if p.replicaReads && !item.primaryOnly {
		if reader := node.Reader(p.replicaPick); reader != node {
			node, as = reader, asReplica
		} else if p.opts.Zone != "" && item.standIns == 0 && len(node.Replicas()) > 0 {
			as = asNearest
		}
	}
	p.ledger.push(p.backlog(node, as), i)
	return true
}

// backlog returns the queue of a route. The pointer is valid until a route is added.
func (p *planner) backlog(n *topology.Node, as role) *queue {
	r := p.routeTo(n, as)
	return &p.routes[r].backlog
}

// routeTo returns the index of a route, which it adds if it is new.
func (p *planner) routeTo(n *topology.Node, as role) int {
	id := n.ID*int(numRoles) + int(as)
	if id >= len(p.routeIndex) {
		p.routeIndex = append(p.routeIndex, make([]int, id+1-len(p.routeIndex))...)
	}
	if p.routeIndex[id] == 0 {
		p.routes = append(p.routes, route{node: n, role: as})
		p.routeIndex[id] = len(p.routes)
	}
	return p.routeIndex[id] - 1
}

// unplan moves every item from the backlogs to the unplanned queue.
func (p *planner) unplan() {
	for r := range p.routes {
		for backlog := &p.routes[r].backlog; backlog.len > 0; {
			p.ledger.push(&p.ledger.unplanned, p.ledger.pop(backlog))
		}
	}
}

// hasWork reports whether some item can be planned or sent now.
func (p *planner) hasWork() bool {
	for r := range p.routes {
		if p.maySend(&p.routes[r]) {
			return true
		}
	}
	return p.ledger.unplanned.len > 0
}

func (p *planner) hasBacklog() bool {
	for r := range p.routes {
		if p.routes[r].backlog.len > 0 {
			return true
		}
	}
	return false
}

// maySend reports whether route has a backlog, and room for another chunk.
func (p *planner) maySend(route *route) bool {
	opts := p.opts
	if route.backlog.len == 0 {
		return false
	}
	if route.underWay == 0 {
		route.streaming = route.streaming || (route.backlog.len-1)/opts.MaxKeysPerPipeline >= burstWindow
		return p.busyRoutes < opts.MaxParallelism
	}
	if !route.streaming {
		return route.underWay < burstWindow
	}
	return route.underWay < streamWindow && route.node.StreamShare() > route.underWay*opts.MaxKeysPerPipeline
}

// A group is the items of one command.
type group struct {
	items queue
	key   int // what its members have in common: slot and kind
}

// cut takes one pipeline's worth from the backlog of route r for k, and counts k as
// under way. It returns the commands to encode, which are good until the next cut.
// Items of one kind and slot become one command if their kind has one.
//
// The parts of a sequence cannot be under way at once. So one that starts in k may make it
// as large as a whole burst, and then takes no more round trips than distinct keys would.
func (p *planner) cut(r int, k *chunk) []group {
	route, opts := &p.routes[r], p.opts
	l, most := p.ledger, opts.MaxKeysPerPipeline
	if k.Streamed = route.streaming; k.Streamed {
		most = min(most, route.node.StreamShare())
	}
	p.begin(r, k, min(most, route.backlog.len))
	var attempts, resends uint8
	for taken := 0; taken < most && route.backlog.len > 0; {
		ops, bytes, used := 1, int(l.items[route.backlog.head].size), k.bytes+k.ReplyBytes
		if taken > 0 && used+bytes+route.replySize > opts.MaxBytesPerPipeline {
			break
		}
		if l.successor(route.backlog.head) != 0 {
			ops, bytes = p.measure(route, burst(most)-taken, burst(opts.MaxBytesPerPipeline)-used)
		}
		taken, k.bytes, k.ReplyBytes = taken+ops, k.bytes+bytes, k.ReplyBytes+ops*route.replySize
		for i := l.pop(&route.backlog); ops > 0; i, ops = l.successor(i), ops-1 {
			attempts, resends = max(attempts, l.items[i].attempts), max(resends, l.items[i].resends)
			l.push(p.groupOf(&l.items[i]), i)
		}
	}
	if l.successors != nil && route.underWay == burstWindow && route.backlog.len > 0 {
		route.streaming = true // the backlog counts a sequence as one item, so this shows only now
	}
	k.attempt, k.Pinned = int(attempts)+1, resends >= maxResends
	return p.groups
}

// burst returns what a limit on one chunk comes to for a burst of them.
func burst(limit int) int { return min(limit, math.MaxInt/burstWindow) * burstWindow }

// duplicate is cut for a twin of k, which takes the same items to n.
func (p *planner) duplicate(k, twin *chunk, n *topology.Node, as role) []group {
	p.begin(p.routeTo(n, as), twin, len(k.items))
	twin.attempt, twin.bytes, twin.ReplyBytes = k.attempt, k.bytes, k.ReplyBytes
	for _, i := range k.items {
		p.ledger.push(p.groupOf(&p.ledger.items[i]), i)
	}
	return p.groups
}

// begin counts k as under way on route r, and makes room to group so many items.
func (p *planner) begin(r int, k *chunk, items int) {
	route := &p.routes[r]
	k.node, k.route, k.role = route.node, r, route.role
	if route.underWay++; route.underWay == 1 {
		p.busyRoutes++
	}
	// A sparse table costs less to clear than a full one does in collisions.
	p.groupIndex, p.groups = zeroed(p.groupIndex, 1<<bits.Len(uint(4*items))), p.groups[:0]
}

// measure returns how many ops of the first sequence in the backlog of route go in a
// chunk that has room for so many items and bytes, and their bytes. It is one op at least.
func (p *planner) measure(route *route, items, room int) (ops, bytes int) {
	l := p.ledger
	first := &l.items[route.backlog.head]
	ops, bytes = 1, int(first.size)
	for i := l.successor(route.backlog.head); i != 0; i = l.successor(i) {
		item := &l.items[i]
		// Only an op that was itself told ASK may go to the target of a migration. Any
		// other might make a second copy of a key that is still on the source.
		if first.asking && !item.asking || ops == items || bytes+int(item.size)+(ops+1)*route.replySize > room {
			break
		}
		item.asking = first.asking
		ops, bytes = ops+1, bytes+int(item.size)
	}
	return ops, bytes
}

// groupOf returns the members of the command that item joins, which may be a new one.
func (p *planner) groupOf(item *item) *queue {
	key := int(item.slot) + int(item.kind)*NumSlots
	if !item.alone && !item.asking {
		for h := int(item.slot); ; h++ {
			entry := &p.groupIndex[h&(len(p.groupIndex)-1)]
			if *entry == 0 {
				*entry = int32(len(p.groups) + 1)
				break
			}
			if g := &p.groups[*entry-1]; g.key == key {
				return &g.items
			}
		}
	}
	p.groups = append(p.groups, group{key: key})
	return &p.groups[len(p.groups)-1].items
}

// largeReply is the size of one item's reply from which replies count towards the
// bytes of a pipeline.
const largeReply = 8 << 10

// returned counts k, which is back, as no longer under way. answered is how many
// of its items had a reply.
func (p *planner) returned(k *chunk, answered int) {
	route := &p.routes[k.route]
	if route.underWay--; route.underWay == 0 {
		p.busyRoutes--
	}
	if len(k.items) == 0 { // it has lost to its twin
		return
	}
	if size := k.Received / min(answered+1, len(k.items)); size >= largeReply || answered > 0 && size < route.replySize/2 {
		route.replySize = size
	}
}
