package cache

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/internal/callopt"
)

const (
	// maxSilence is the longest that a step waits for a node that sends nothing.
	maxSilence = 2 * time.Second

	// ordinaryPause is how long a healthy node may stand still, for a fork or a
	// slow command. Going to the source for that would load it with every hit.
	ordinaryPause = 200 * time.Millisecond

	// A step within these sizes cannot be slow because it is large.
	smallStepKeys  = 100
	smallStepBytes = 64 << 10
)

// A store is a Cache's way to Redis.
type store struct {
	client   *redisbatch.Client
	timeout  time.Duration // Config.RedisTimeout
	counters *counters
	onWrite  func(names []string) // told when a write has ended, however it did; may be nil
}

// A step is one call of the Client, about distinct keys.
type step struct {
	names    []string
	ops      []redisbatch.Op // one for each name, and any others after those; nil to get each name
	bytes    int             // of the values that it sends
	writes   bool
	replicas bool // it may read from replicas, if the Client does
}

func newStep(keys int, writes bool) *step {
	return &step{names: make([]string, 0, keys), ops: make([]redisbatch.Op, 0, keys), writes: writes}
}

func (s *step) add(name string, op redisbatch.Op, bytes int) {
	s.names, s.ops, s.bytes = append(s.names, name), append(s.ops, op), s.bytes+bytes
}

// redisBudget returns how long a caller with ctx can wait for Redis and still have
// time for the source: half of its time, or up to two thirds to sit out an
// ordinaryPause. It is 0 if ctx has no deadline or has ended.
func redisBudget(ctx context.Context) time.Duration {
	left := timeLeft(ctx)
	return max(left/2, min(left/3*2, ordinaryPause))
}

// timeLeft returns 0 if ctx has no deadline or has ended.
func timeLeft(ctx context.Context) time.Duration {
	if deadline, ok := ctx.Deadline(); ok && ctx.Err() == nil {
		return max(time.Until(deadline), 0)
	}
	return 0
}

// run returns one result for each op of s, and an error if any has one. budget is
// from [redisBudget]. It limits the silence of each node, and the whole of a small step.
func (st *store) run(ctx context.Context, s *step, budget time.Duration) (results []redisbatch.Result, err error) {
	if len(s.names) == 0 {
		return nil, nil
	}
	if s.writes && st.onWrite != nil {
		defer st.onWrite(s.names)
	}
	opts, timeout := callopt.Options{PrimaryOnly: !s.replicas}, st.timeout
	if timeout == 0 {
		opts.MaxSilence = min(cmp.Or(budget, maxSilence), maxSilence)
		if len(s.names) <= smallStepKeys && s.bytes <= smallStepBytes {
			timeout = budget
		}
	}
	if ctx = callopt.With(ctx, opts); timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, timeout)
		defer cancel()
	}

	if s.ops == nil {
		results, err = st.client.GetMany(ctx, s.names)
	} else {
		results, err = st.client.Do(ctx, s.ops)
	}
	for i := 0; err != nil && i < len(s.names); i++ {
		if results[i].Err != nil {
			st.counters.redisErrors.Add(1)
		}
	}
	return results, err
}

// runIsolated is run for the cache's own goroutines. If one of the Client's hooks
// panics or exits, every result is Unknown.
func (st *store) runIsolated(ctx context.Context, s *step, budget time.Duration) (results []redisbatch.Result, err error) {
	if len(s.names) == 0 {
		return nil, nil
	}
	if crash := isolate(func() { results, err = st.run(ctx, s, budget) }); crash != nil {
		return slices.Repeat([]redisbatch.Result{{Status: redisbatch.Unknown, Err: crash}}, len(s.names)), crash
	}
	return results, err
}
