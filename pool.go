package redisbatch

import (
	"context"
)

// Calls and chunks are reused with their slices, which leaves a batch few
// allocations beside its results. All pooling is in this file. What is pooled
// refers to no key, value or context, and what has grown huge is not pooled.
const (
	maxPooledItems = 1 << 14
	maxPooledBytes = 2 << 20
)

func (c *Client) acquireCall(ctx context.Context, in input) *call {
	acquired, ok := c.calls.Get().(*call)
	if !ok {
		acquired = &call{client: c, bell: &bell{ring: make(chan struct{}, 1)}}
	}
	acquired.ctx, acquired.in, acquired.unfinished = ctx, in, in.len
	acquired.items = zeroed(acquired.items, in.len)
	return acquired
}

func (c *Client) releaseCall(used *call) {
	if used.withdrew || len(used.items) > maxPooledItems {
		return
	}
	clear(used.routes)
	clear(used.routeIndex)
	*used = call{
		client: c, bell: used.bell, items: used.items, routes: used.routes[:0], routeIndex: used.routeIndex,
		underWay: used.underWay, groups: used.groups, table: used.table,
	}
	c.calls.Put(used)
}

func (c *Client) acquireChunk() *chunk {
	k, ok := c.chunks.Get().(*chunk)
	if !ok {
		k = new(chunk)
		k.wire = newWire(k)
	}
	return k
}

// releaseChunk takes a chunk that is back from its lane.
func (c *Client) releaseChunk(k *chunk) {
	if len(k.items) > maxPooledItems || cap(k.arena) > maxPooledBytes {
		return
	}
	clear(k.words)
	clear(k.replies)
	*k = chunk{
		items: k.items[:0], commands: k.commands[:0], words: k.words[:0], arena: k.arena[:0],
		replies: k.replies[:0], wire: k.recycled(),
	}
	c.chunks.Put(k)
}

// zeroed returns n zero elements, in the array of s if that is large enough.
func zeroed[T uint64 | item](s []T, n int) []T {
	if n > cap(s) {
		return make([]T, n)
	}
	s = s[:n]
	clear(s)
	return s
}
