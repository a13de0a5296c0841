package redisbatch

import (
	"context"

	"github.com/redisbatch/redisbatch/internal/lane"
)

// Calls and chunks are reused with their slices, which leaves a batch few
// allocations beside its results. All of the package's pooling is in this file.
// What is pooled refers to no caller's memory, and what has grown huge is not pooled.
const (
	maxPooledItems = 1 << 14
	maxPooledBytes = 2 << 20
)

func acquireCall(ctx context.Context, client *Client, in input) *call {
	c, ok := client.calls.Get().(*call)
	if !ok {
		c = &call{caller: lane.NewCaller()}
	}
	c.client = client
	l, p := &c.ledger, &c.planner
	l.ctx, l.in, l.unfinished, l.items = ctx, in, in.len, zeroed(l.items, in.len)
	p.ledger, p.table, p.opts = l, client.table, &client.opts
	c.retrier = retrier{ledger: l, planner: p, table: client.table, opts: &client.opts}
	return c
}

func releaseCall(c *call) {
	client, l, p := c.client, &c.ledger, &c.planner
	if len(l.items) > maxPooledItems {
		return
	}
	clear(p.routes)
	clear(p.routeIndex)
	*c = call{
		caller: c.caller, underWay: c.underWay, setbacks: c.setbacks,
		ledger: ledger{items: l.items}, sequencer: c.sequencer,
		planner: planner{routes: p.routes[:0], routeIndex: p.routeIndex, groups: p.groups, groupIndex: p.groupIndex},
	}
	client.calls.Put(c)
}

func acquireChunk(client *Client) *chunk {
	if k, ok := client.chunks.Get().(*chunk); ok {
		return k
	}
	return new(chunk)
}

// releaseChunk takes a chunk that is back from its lane.
func releaseChunk(client *Client, k *chunk) {
	if k.Borrowed || len(k.items) > maxPooledItems || cap(k.Values) > maxPooledItems || cap(k.Request) > maxPooledBytes {
		return
	}
	clear(k.Values)
	request, values := k.Request[:0], k.Values[:0]
	*k = chunk{items: k.items[:0], groups: k.groups[:0]}
	k.Request, k.Values = request, values
	client.chunks.Put(k)
}

// zeroed returns n zero elements, in the array of s if that is large enough.
func zeroed[T int | int32 | item](s []T, n int) []T {
	if n > cap(s) {
		return make([]T, n)
	}
	s = s[:n]
	clear(s)
	return s
}
