package cache

import (
	"context"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/redisbatch/redisbatch"
	"github.com/redisbatch/redisbatch/internal/callback"
	"github.com/redisbatch/redisbatch/internal/callopt"
)

const (
	// maxSilence is the longest that a step waits for a node that sends nothing.
	maxSilence = 2 * time.Second

	// ordinaryPause is how long a healthy node may stand still, for a fork or a
	// slow command. Going to the source for that would load it with every hit.
	ordinaryPause = 200 * time.Millisecond

	// minBudget is the least time for a step that others than its caller depend on.
	minBudget = 100 * time.Millisecond

	// forever is the budget of a step that has no deadline.
	forever time.Duration = math.MaxInt64

	// A step within these sizes cannot be slow because it is large.
	smallStepKeys  = 100
	smallStepBytes = 64 << 10
)

// never is the deadline of a context that has none.
var never = time.Date(9999, 1, 1, 0, 0, 0, 0, time.UTC)

// A store is a Cache's way to Redis.
type store struct {
	client   *redisbatch.Client
	timeout  time.Duration // Config.RedisTimeout
	counters *counters
	onWrite  func(names []string) // told when a write has ended, however it did; may be nil
}

// A step is one call of the Client.
type step struct {
	names    []string
	ops      []redisbatch.Op // one for each name, and any others after those; nil to get each name
	bytes    int             // of the values that it sends
	writes   bool
	replicas bool // it may read from replicas, if the Client does
}

// steps are pooled, since the ops of its two trips would be a sixth of what a miss allocates.
var steps = sync.Pool{New: func() any { return new(step) }}

func newStep(keys int, writes bool) *step {
	s, _ := steps.Get().(*step)
	*s = step{names: slices.Grow(s.names, keys), ops: slices.Grow(s.ops, keys), writes: writes}
	return s
}

// release lets s be used again. It need not be called.
func (s *step) release() {
	if cap(s.ops) <= maxPooled {
		clear(s.names)
		clear(s.ops)
		s.names = s.names[:0]
		s.ops = s.ops[:0]
		steps.Put(s)
	}
}

func (s *step) add(name string, op redisbatch.Op, bytes int) {
	s.names = append(s.names, name)
	s.ops = append(s.ops, op)
	s.bytes += bytes
}

func deadlineOf(ctx context.Context) time.Time {
	if deadline, ok := ctx.Deadline(); ok {
		return deadline
	}
	return never
}

// budgetUntil returns how long a caller can wait for Redis and still have time for the
// source: half of its time, or up to two thirds to sit out an ordinaryPause. A deadline
// that has passed limits nothing, as whatever is still sent is not for that caller.
func budgetUntil(deadline time.Time) time.Duration {
	if deadline.Equal(never) {
		return forever
	}
	if left := time.Until(deadline); left > 0 {
		return max(left/2, min(left/3*2, ordinaryPause), 1)
	}
	return forever
}

// run returns one result for each op of s, and an error if any has one. budget is
// from [budgetUntil]. It limits the silence of each node, and the whole of a small step.
func (st *store) run(ctx context.Context, s *step, budget time.Duration) (results []redisbatch.Result, err error) {
	if len(s.names) == 0 {
		return nil, nil
	}
	if s.writes && st.onWrite != nil {
		defer st.onWrite(s.names)
	}
	opts := callopt.Options{PrimaryOnly: !s.replicas}
	timeout := st.timeout
	if timeout == 0 {
		opts.MaxSilence = min(budget, maxSilence)
		if budget != forever && len(s.names) <= smallStepKeys && s.bytes <= smallStepBytes {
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
	crash := callback.Isolate(func() error {
		results, err = st.run(ctx, s, budget)
		return nil
	})
	if crash != nil {
		return slices.Repeat([]redisbatch.Result{{Status: redisbatch.Unknown, Err: crash}}, len(s.names)), crash
	}
	return results, err
}
