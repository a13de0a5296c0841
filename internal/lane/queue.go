package lane

// A queue is a list of unsent chunks, oldest first. Node.mu guards it.
type queue struct {
	head, tail  *Chunk
	items, cost int
}

// push inserts c by the time at which it was queued.
func (q *queue) push(c *Chunk) {
	prev := q.tail
	for prev != nil && prev.QueuedAt.After(c.QueuedAt) {
		prev = prev.prev
	}
	c.queue, c.prev, c.next = q, prev, *q.after(prev)
	*q.after(c.prev), *q.before(c.next) = c, c
	q.items, q.cost = q.items+c.Items, q.cost+c.cost()
}

func (q *queue) remove(c *Chunk) {
	*q.after(c.prev), *q.before(c.next) = c.next, c.prev
	c.queue, c.prev, c.next = nil, nil, nil
	q.items, q.cost = q.items-c.Items, q.cost-c.cost()
}

// after returns the link to the chunk that follows c, or to the first if c is nil.
func (q *queue) after(c *Chunk) **Chunk {
	if c == nil {
		return &q.head
	}
	return &c.next
}

func (q *queue) before(c *Chunk) **Chunk {
	if c == nil {
		return &q.tail
	}
	return &c.prev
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
