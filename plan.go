package redisbatch

import "math/rand/v2"

// item is the progress of the op at the same index.
type item struct {
	next     int   // in the queue that holds it
	size     int32 // of its key and values
	slot     uint16
	kind     opKind
	attempts uint8 // that have failed
	hops     uint8

	finished    bool
	blocked     bool // it starts out behind an earlier op on its key
	grouped     bool // it last travelled in a multi-key command
	alone       bool // it must not travel in one
	asking      bool // it is following an ASK
	primaryOnly bool
}

// A queue is a list of items, linked through them, so that it never allocates.
type queue struct{ head, tail, len int }

func (c *call) push(q *queue, i int) {
	if q.len == 0 {
		q.head = i
	} else {
		c.items[q.tail].next = i
	}
	q.tail = i
	q.len++
}

func (c *call) pop(q *queue) int {
	i := q.head
	q.head = c.items[i].next
	q.len--
	return i
}

// A route is a call's traffic to one node in one role.
type route struct {
	node      *node
	replica   bool
	backlog   queue
	underWay  int // chunks
	streaming bool
}

// interrupted looks at the context now and then in a loop over a whole batch.
func (c *call) interrupted(i int) bool { return i%4096 == 0 && c.ctx.Err() != nil }

// prepare checks and hashes the ops, and plans all that can start.
func (c *call) prepare() error {
	topology := c.client.topology
	var scratch Op
	writes := 0
	for i := range c.items {
		if c.interrupted(i) {
			return contextError(c.ctx)
		}
		op, item := c.in.at(i, &scratch), &c.items[i]
		if err := op.validate(); err != nil {
			c.fail(i, Failed, err)
			continue
		}
		item.kind, item.size = op.kind, int32(len(op.key)+len(op.value)+len(op.old))
		item.alone = op.kind != opGet && (op.kind != opPut || op.ttl != 0)
		if op.kind.writes() {
			writes++
		}
		if topology.cluster != nil { // a single server is one slot
			item.slot = uint16(Slot(op.key))
		}
	}
	if c.unfinished == 0 {
		return nil
	}
	if writes > 0 {
		c.chainByKey(writes)
	} else if c.client.opts.ReadFromReplicas {
		c.replicaReads, c.replicaPick = true, rand.IntN(1<<30)
	}
	if err := c.awaitTopology(); err != nil {
		return err
	}
	for i := range c.items {
		if c.interrupted(i) {
			return contextError(c.ctx)
		}
		if item := &c.items[i]; !item.finished && !item.blocked {
			c.plan(i)
		}
	}
	return nil
}

// plan queues item i for the node that owns its slot, by what is known now.
func (c *call) plan(i int) {
	item := &c.items[i]
	item.asking = false
	owner := c.client.topology.owner(item.slot)
	if owner == nil {
		c.client.topology.refreshSoon()
		c.retry(i, errUnserved, &settlement{})
		return
	}
	if c.replicaReads && !item.primaryOnly {
		if replica := owner.healthyReplica(c.replicaPick); replica != nil {
			c.push(c.backlog(replica, true), i)
			return
		}
	}
	c.push(c.backlog(owner, false), i)
}

// backlog returns the queue of the route to n, which is good until the next call.
func (c *call) backlog(n *node, replica bool) *queue {
	id := n.id * 2
	if replica {
		id++
	}
	if id >= len(c.routeIndex) {
		c.routeIndex = append(c.routeIndex, make([]int, id+1-len(c.routeIndex))...)
	}
	if c.routeIndex[id] == 0 {
		c.routes = append(c.routes, route{node: n, replica: replica})
		c.routeIndex[id] = len(c.routes)
	}
	return &c.routes[c.routeIndex[id]-1].backlog
}

// A group is the items of one command.
type group struct {
	items queue
	key   int // what its members have in common: slot and kind
}

// cut takes one pipeline's worth from the backlog of route r. Plain reads of
// one slot become one command, and so do puts without a TTL. Deletes do not,
// because a multi-key delete answers only with a count.
func (c *call) cut(r int) *chunk {
	route, opts := &c.routes[r], &c.client.opts
	k := c.client.acquireChunk()
	k.node, k.route, k.replica, k.bell, k.ctx = route.node, r, route.replica, c.bell, c.ctx

	most := min(route.backlog.len, opts.MaxKeysPerPipeline)
	table, groups := c.emptyTable(most), c.groups[:0]
	for taken := range most {
		item := &c.items[route.backlog.head]
		if taken > 0 && k.bytes+int(item.size) > opts.MaxBytesPerPipeline {
			break
		}
		k.bytes += int(item.size)
		i := c.pop(&route.backlog)
		k.attempt = max(k.attempt, int(item.attempts)+1)

		g, key := len(groups), int(item.slot)+int(item.kind)*NumSlots
		if !item.alone && !item.asking {
			for h := int(item.slot); ; h++ {
				entry := &table[h&(len(table)-1)]
				if *entry == 0 {
					*entry = uint64(g + 1)
					break
				}
				if groups[*entry-1].key == key {
					g = int(*entry - 1)
					break
				}
			}
		}
		if g == len(groups) {
			groups = append(groups, group{key: key})
		}
		c.push(&groups[g].items, i)
	}
	c.groups = groups
	c.encode(k, groups)
	return k
}
