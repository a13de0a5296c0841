package lane

// A queue is a list of unsent chunks, oldest first. Node.mu guards it.
type queue struct {
	head, tail  *Chunk
	items, cost int
}

// push inserts c by the time at which it was queued.
func (q *queue) push(c *Chunk) {
	var next *Chunk
	prev := q.tail
	for prev != nil && prev.QueuedAt.After(c.QueuedAt) {
		next = prev
		prev = prev.prev
	}
	q.link(prev, c)
	q.link(c, next)
	c.queue = q
	q.items += c.Items
	q.cost += c.cost()
}

func (q *queue) remove(c *Chunk) {
	q.link(c.prev, c.next)
	c.queue = nil
	q.items -= c.Items
	q.cost -= c.cost()
}

// link makes b follow a. Nil stands for either end of the queue.
func (q *queue) link(a, b *Chunk) {
	if a == nil {
		q.head = b
	} else {
		a.next = b
	}
	if b == nil {
		q.tail = a
	} else {
		b.prev = a
	}
}

// take removes the chunks that meet a condition, and passes each to then.
func (q *queue) take(condition func(*Chunk) bool, then func(*Chunk)) {
	for c := q.head; c != nil; {
		next := c.next
		if condition(c) {
			q.remove(c)
			then(c)
		}
		c = next
	}
}

func always(*Chunk) bool { return true }
