package redisbatch

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"
)

// Client runs batches on a go-redis client. It is safe for concurrent use.
// Make one for each go-redis client and share it: concurrent calls to one
// Client share pipelines.
type Client struct {
	opts     Options
	topology *topology

	calls, chunks sync.Pool

	// resendWrites turns the at-most-once rule off. Only a test sets it, to
	// prove that the history checker notices.
	resendWrites bool
}

// New returns a Client on rdb, which must be a *redis.ClusterClient or a
// *redis.Client (standalone or Sentinel). It borrows rdb and does no I/O; there
// is nothing to close. opts may be nil, and is copied.
func New(rdb redis.UniversalClient, opts *Options) (*Client, error) {
	resolved, err := opts.withDefaults()
	if err != nil {
		return nil, err
	}
	c := &Client{opts: resolved}
	switch rdb := rdb.(type) {
	case nil:
	case *redis.ClusterClient:
		if rdb != nil {
			c.topology = newClusterTopology(rdb, &c.opts)
		}
	case *redis.Client:
		if rdb != nil {
			c.topology = newSingleTopology(rdb, &c.opts)
		}
	case *redis.Ring:
		return nil, errors.New("redisbatch: a *redis.Ring rehashes around a dead shard, which turns failures into misses: " +
			"pass a *redis.ClusterClient or a *redis.Client")
	default:
		return nil, fmt.Errorf("redisbatch: %T is not supported: pass a *redis.ClusterClient or a *redis.Client", rdb)
	}
	if c.topology == nil {
		return nil, errors.New("redisbatch: the go-redis client is nil: pass a *redis.ClusterClient or a *redis.Client")
	}
	if c.opts.ReadFromReplicas && !c.topology.readOnlyClient() {
		return nil, errors.New("redisbatch: Options.ReadFromReplicas needs a *redis.ClusterClient with ReadOnly set")
	}
	return c, nil
}

// GetMany reads keys. Each result is OK with its Value, NotFound or Failed.
// It is [Client.Do] with a [Get] for each key.
func (c *Client) GetMany(ctx context.Context, keys []string) ([]Result, error) {
	return c.run(ctx, "GetMany", input{len: len(keys), kind: opGet, keys: keys})
}

// PutMany stores items. Each result is OK, Failed or Unknown.
// It is [Client.Do] with a [Put] for each item.
func (c *Client) PutMany(ctx context.Context, items []Item) ([]Result, error) {
	return c.run(ctx, "PutMany", input{len: len(items), kind: opPut, items: items})
}

// DeleteMany removes keys. Each result is OK, NotFound, Failed or Unknown.
// It is [Client.Do] with a [Delete] for each key.
func (c *Client) DeleteMany(ctx context.Context, keys []string) ([]Result, error) {
	return c.run(ctx, "DeleteMany", input{len: len(keys), kind: opDelete, keys: keys})
}

// Do runs any mix of ops and returns one result for each, at the op's index,
// also when the error is not nil. The error is nil exactly when no result is
// Failed or Unknown, and is otherwise a [*BatchError].
//
// A batch is not a transaction: an item fails alone. Ops on one key take effect
// in order, at a round trip each if any of them writes. Do returns promptly
// when ctx ends, and does not use ops or their values afterwards.
func (c *Client) Do(ctx context.Context, ops []Op) ([]Result, error) {
	return c.run(ctx, "Do", input{len: len(ops), ops: ops})
}

// run is the one engine behind the four methods, between the call hooks.
func (c *Client) run(ctx context.Context, method string, in input) ([]Result, error) {
	hooks := &c.opts.Hooks
	var start time.Time
	if hooks.CallEnd != nil {
		start = time.Now()
	}
	if hooks.CallStart != nil {
		if derived := hooks.CallStart(ctx, CallStartInfo{Method: method, Items: in.len}); derived != nil {
			ctx = derived
		}
	}

	call := c.acquireCall(ctx, in)
	call.run()
	results, err := call.results, call.batchError()
	if hooks.CallEnd != nil {
		hooks.CallEnd(ctx, call.endInfo(method, start, err))
	}
	c.releaseCall(call)
	return results, err
}
