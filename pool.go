package redisbatch

import (
	"context"

	"github.com/redisbatch/redisbatch/internal/lane"
	"github.com/redisbatch/redisbatch/internal/plan"
)

// Calls and chunks are reused with their slices, which leaves a batch few
// allocations beside its results. All of the package's pooling is in this file.
// What is pooled refers to no caller's memory, and what has grown huge is not pooled.
const (
	maxPooledItems = 1 << 14
	maxPooledBytes = 2 << 20
)

// acquireCall returns a call of so many items, whose input is still to be set.
func acquireCall(ctx context.Context, client *Client, items int) *call {
	c, ok := client.calls.Get().(*call)
	if !ok {
		c = &call{client: client, caller: lane.NewCaller()}
		c.planner = plan.Planner{Batch: &c.ledger.Batch, Config: &plan.Config{
			Table:    client.table,
			MaxKeys:  client.opts.MaxKeysPerPipeline,
			MaxBytes: client.opts.MaxBytesPerPipeline,
			MaxNodes: client.opts.MaxParallelism,
			Zoned:    client.opts.Zone != "",
		}}
	}
	c.ledger.Reset(items)
	c.ledger.ctx = ctx
	c.ledger.unfinished = items
	return c
}

func releaseCall(c *call) {
	if len(c.ledger.Items) <= maxPooledItems {
		c.planner.Reset()
		c.ledger.progress = progress{}
		c.ledger.Successors = nil
		c.pauses = nil
		c.backoff = 0
		c.bytesSent = 0
		c.only[0] = Result{}
		c.client.calls.Put(c)
	}
}

// acquireChunk prefers the chunk that c has kept. Most small calls need only that one, and
// spare the pool, in which many callers take chunks from each other's cores.
func acquireChunk(c *call) *chunk {
	if k := c.spare; k != nil {
		c.spare = nil
		return k
	}
	if k, ok := c.client.chunks.Get().(*chunk); ok {
		return k
	}
	return new(chunk)
}

// releaseChunk takes a chunk that is back from its lane.
func releaseChunk(c *call, k *chunk) {
	if k.Borrowed || len(k.items) > maxPooledItems || cap(k.Values) > maxPooledItems || cap(k.Request) > maxPooledBytes {
		return
	}
	clear(k.Values)
	request := k.Request[:0]
	values := k.Values[:0]
	*k = chunk{items: k.items[:0], spans: k.spans[:0]}
	k.Request = request
	k.Values = values
	if c.spare == nil {
		c.spare = k
	} else {
		c.client.chunks.Put(k)
	}
}
