package redisbatch

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/redisbatch/redisbatch/internal/callopt"
	"github.com/redisbatch/redisbatch/internal/direct"
	"github.com/redisbatch/redisbatch/internal/goredis"
	"github.com/redisbatch/redisbatch/internal/inflight"
	"github.com/redisbatch/redisbatch/internal/lane"
	"github.com/redisbatch/redisbatch/internal/plan"
	"github.com/redisbatch/redisbatch/internal/topology"
	"github.com/redisbatch/redisbatch/internal/track"
	"github.com/redisbatch/redisbatch/internal/wire"
)

// Client runs batches on a cluster or a single server. It is safe for concurrent
// use. Make one and share it: concurrent calls to one Client share pipelines.
type Client struct {
	opts  Options
	table *topology.Table

	direct        *direct.Source // nil for a Client from New
	viaSentinel   bool           // a Client from Open follows Sentinel
	db            int            // of a Client from New
	readOnlyConns bool           // go-redis has sent READONLY on its connections

	hedger        plan.Hedger
	active        inflight.Calls
	calls, chunks sync.Pool
	tracked       track.Pins
}

// Options tunes a [Client]. A zero field means its default, and a negative one
// is an error.
type Options struct {
	// MaxAttempts is how many times an item is tried when its node is unreachable or
	// gives a passing error, such as LOADING. A write that may have run is never tried
	// again. Redirects do not count. The default is 2, and the most is 100.
	MaxAttempts int

	// RetryBackoff is the pause before another attempt. Each call picks a random
	// one, from half of this to all of it. The default is 100 ms.
	RetryBackoff time.Duration

	// MaxParallelism is how many nodes one call talks to at once. The default is
	// all of them. A lower figure lets a sick node delay the healthy ones.
	MaxParallelism int

	// MaxKeysPerPipeline bounds the keys in one pipeline to one node. A larger batch
	// is sent as several. To keep the ops on one key together, a pipeline may hold four
	// times as many ops, and four times MaxBytesPerPipeline. The default is 1,024.
	MaxKeysPerPipeline int

	// MaxBytesPerPipeline bounds the bytes of keys and values in one pipeline: those
	// sent, and those expected back once a call has seen large replies. A larger
	// item travels alone. The default is 1 MiB.
	MaxBytesPerPipeline int

	// ReadFromReplicas sends calls that only read to replicas, so they may see
	// a lagging value. It needs ReadOnly set in go-redis's options.
	//
	// The primary confirms every miss, and takes over from a replica that is down or
	// loading. A late read is also asked of another node of the shard, which adds
	// under 10% more reads.
	ReadFromReplicas bool

	// Zone is the availability zone that this process runs in. Calls that only
	// read then prefer a healthy node in it, replica or primary, and fall back on
	// the others. It needs ReadFromReplicas.
	Zone string

	// ZoneOf returns the zone of the node at addr. It is asked about the nodes
	// that do not announce one, as only Valkey's do, each time the slots are loaded.
	ZoneOf func(addr string) string

	// Hooks observes calls, and the pipelines that they send.
	Hooks Hooks
}

const mostAttempts = 100

// withDefaults returns a checked copy of o, which may be nil, with no zero limit.
func (o *Options) withDefaults() (Options, error) {
	var r Options
	if o != nil {
		r = *o
	}
	for _, field := range []struct {
		name     string
		negative bool
	}{
		{"MaxAttempts", r.MaxAttempts < 0},
		{"RetryBackoff", r.RetryBackoff < 0},
		{"MaxParallelism", r.MaxParallelism < 0},
		{"MaxKeysPerPipeline", r.MaxKeysPerPipeline < 0},
		{"MaxBytesPerPipeline", r.MaxBytesPerPipeline < 0},
	} {
		if field.negative {
			return r, fmt.Errorf("redisbatch: Options.%s is negative: make it positive, or 0 for the default", field.name)
		}
	}
	if r.MaxAttempts > mostAttempts {
		return r, fmt.Errorf("redisbatch: Options.MaxAttempts is %d: make it %d at most", r.MaxAttempts, mostAttempts)
	}
	if r.Zone != "" && !r.ReadFromReplicas {
		return r, errors.New("redisbatch: Options.Zone needs ReadFromReplicas, or every read goes to a primary")
	}
	r.MaxAttempts = cmp.Or(r.MaxAttempts, 2)
	r.RetryBackoff = cmp.Or(r.RetryBackoff, 100*time.Millisecond)
	r.MaxParallelism = cmp.Or(r.MaxParallelism, math.MaxInt)
	r.MaxKeysPerPipeline = cmp.Or(r.MaxKeysPerPipeline, 1024)
	r.MaxBytesPerPipeline = cmp.Or(r.MaxBytesPerPipeline, 1<<20)
	return r, nil
}

func (o *Options) drawBackoff() time.Duration { return o.RetryBackoff - rand.N(o.RetryBackoff/2+1) }

func (o *Options) tableConfig(readTimeout, writeTimeout, reloadInterval time.Duration, maxConns int) topology.Config {
	return topology.Config{
		Lane: lane.Config{
			MaxItems: o.MaxKeysPerPipeline, MaxBytes: o.MaxBytesPerPipeline,
			ReadTimeout: readTimeout, WriteTimeout: writeTimeout, MaxConns: maxConns,
		},
		ReloadInterval: reloadInterval, Replicas: o.ReadFromReplicas, Zone: o.Zone, ZoneOf: o.ZoneOf,
	}
}

// New returns a Client on rdb, which must be a *redis.ClusterClient or a
// *redis.Client (standalone or Sentinel). Everything travels through rdb, so its
// hooks, pools and Limiter apply. Prefer [Open] unless you need those.
//
// New borrows rdb and does no I/O; there is nothing to close. opts may be nil,
// and is copied.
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
			theirs := rdb.Options()
			source := goredis.NewCluster(rdb, resolved.ReadFromReplicas)
			conns := goredis.MaxConns(theirs.PoolSize, theirs.MaxActiveConns, theirs.PipelinePoolSize)
			cfg := resolved.tableConfig(theirs.ReadTimeout, theirs.WriteTimeout, theirs.ClusterStateReloadInterval, conns)
			if theirs.ClusterSlots != nil { // Such servers may never redirect, so a stale entry would stay wrong.
				cfg.Owner = source.Owner
			}
			c.table = topology.New(source, cfg)
			c.readOnlyConns = theirs.ReadOnly
		}
	case *redis.Client:
		if rdb != nil {
			theirs := rdb.Options()
			conns := goredis.MaxConns(theirs.PoolSize, theirs.MaxActiveConns, theirs.PipelinePoolSize)
			c.table = topology.New(goredis.Single{Client: rdb}, resolved.tableConfig(theirs.ReadTimeout, theirs.WriteTimeout, 0, conns))
			c.db = theirs.DB
			c.table.Apply(topology.SingleLayout(theirs.Addr))
		}
	case *redis.Ring:
		return nil, errors.New("redisbatch: a *redis.Ring rehashes around a dead shard, which turns failures into misses: " +
			"pass a *redis.ClusterClient or a *redis.Client")
	default:
		return nil, fmt.Errorf("redisbatch: %T is not supported: pass a *redis.ClusterClient or a *redis.Client", rdb)
	}
	if c.table == nil {
		return nil, errors.New("redisbatch: the go-redis client is nil: pass a *redis.ClusterClient or a *redis.Client")
	}
	if resolved.ReadFromReplicas && !c.readOnlyConns {
		return nil, errors.New("redisbatch: Options.ReadFromReplicas needs a *redis.ClusterClient with ReadOnly set")
	}
	return c, nil
}

// GetMany reads keys. Each result is OK with its Value, NotFound or Failed.
// It is [Client.Do] with a [Get] for each key.
func (c *Client) GetMany(ctx context.Context, keys []string) ([]Result, error) {
	return c.run(ctx, "GetMany", len(keys), &input{keys: keys, op: wire.Op{Kind: wire.Get}})
}

// PutMany stores items. Each result is OK, Failed or Unknown.
// It is [Client.Do] with a [Put] for each item.
func (c *Client) PutMany(ctx context.Context, items []Item) ([]Result, error) {
	return c.run(ctx, "PutMany", len(items), &input{items: items, op: wire.Op{Kind: wire.Put}})
}

// DeleteMany removes keys. Each result is OK, NotFound, Failed or Unknown.
// It is [Client.Do] with a [Delete] for each key.
func (c *Client) DeleteMany(ctx context.Context, keys []string) ([]Result, error) {
	return c.run(ctx, "DeleteMany", len(keys), &input{keys: keys, op: wire.Op{Kind: wire.Delete}})
}

// Do runs any mix of ops and returns one result for each, at the op's index,
// also when the error is not nil. The error is nil exactly when no result is
// Failed or Unknown, and is otherwise a [*BatchError].
//
// A batch is not a transaction: an item fails alone. Ops on one key travel
// together and never take effect out of order, but each runs whatever became of
// the one before it. Do returns promptly when ctx ends, and does not use ops or
// their values afterwards.
func (c *Client) Do(ctx context.Context, ops []Op) ([]Result, error) {
	return c.run(ctx, "Do", len(ops), &input{ops: ops})
}

// DoOne is [Client.Do] for one op. The error is the Result's.
func (c *Client) DoOne(ctx context.Context, op Op) Result {
	call := acquireCall(ctx, c, 1)
	call.ledger.in.op = op.op
	call.ledger.results = call.only[:]
	_ = call.run("DoOne")
	result := call.only[0]
	releaseCall(call)
	return result
}

// run carries out a call of so many items.
func (c *Client) run(ctx context.Context, method string, items int, in *input) ([]Result, error) {
	call := acquireCall(ctx, c, items)
	call.ledger.in = *in
	err := call.run(method)
	results := call.ledger.results
	releaseCall(call)
	return results, err
}

// awaitTable returns once there is a slot table to plan by. Only a Client's first
// calls wait, and no longer than their limit on silence.
// It is also where a Client that is closing turns calls away.
func (c *Client) awaitTable(ctx context.Context, now time.Time) error {
	if c.active.Closed() {
		return errClosed
	}
	if !c.table.Loaded() {
		if limit := callopt.From(ctx).MaxSilence; limit > 0 {
			var cancel context.CancelFunc
			ctx, cancel = context.WithTimeout(ctx, limit)
			defer cancel()
		}
	}
	for attempt := 1; ; attempt++ {
		err := c.table.Await(ctx, now)
		if err == nil {
			return nil
		}
		err = fmt.Errorf("redisbatch: loading the cluster's slots: %w", publicError(ctx, err))
		if ctx.Err() != nil && c.direct != nil && c.direct.Stuck() != nil { // TLS to a plain port only hangs.
			err = fmt.Errorf("%w: %v", err, c.direct.Stuck()) //nolint:errorlint // it is a hint, not the cause
		}
		if attempt == c.opts.MaxAttempts || ctx.Err() != nil || !Retryable(err) {
			return err
		}
		select {
		case <-time.After(c.opts.drawBackoff()):
		case <-c.table.Closed():
		case <-ctx.Done():
			return interruptedPause(ctx, err)
		}
	}
}

// MineTags is the function [MineTags] on the slots that the cluster reports
// now. A single server counts as one primary with every slot.
func (c *Client) MineTags(ctx context.Context, template string, perPrimary int) (*TagSet, error) {
	if _, err := checkMining(template, perPrimary); err != nil {
		return nil, err
	}
	layout, err := c.table.Refresh(ctx)
	if err != nil {
		return nil, fmt.Errorf("redisbatch: asking for the cluster's slots: %w", publicError(ctx, err))
	}
	ranges := map[string][]SlotRange{}
	for _, r := range layout.Ranges {
		ranges[r.Nodes[0].Addr] = append(ranges[r.Nodes[0].Addr], SlotRange{r.Start, r.End})
	}
	return MineTags(template, perPrimary, slices.Collect(maps.Values(ranges)))
}
