package redisbatch

import (
	"context"
	"time"
)

// Hooks observes a [Client]. Every func is optional, and costs nothing when nil.
// They run on the goroutine that made the call, before it returns, so those of
// different calls run concurrently. They are never shown a key or a value.
type Hooks struct {
	// CallStart runs first. The call and its other hooks use the context that it
	// returns, which must derive from ctx.
	CallStart func(ctx context.Context, info CallStartInfo) context.Context

	// Exchange runs once for each pipeline that the call has for a node: when its
	// replies are in, when it fails, or when the call stops waiting for it.
	Exchange func(ctx context.Context, info ExchangeInfo)

	// CallEnd runs last.
	CallEnd func(ctx context.Context, info CallEndInfo)
}

// JoinHooks returns Hooks that run each of hooks. CallStart and Exchange run them
// in order, and CallEnd in reverse, so that the first wraps the others. Each
// CallStart is given the context that the one before it returned.
func JoinHooks(hooks ...Hooks) Hooks {
	var joined Hooks
	for _, next := range hooks {
		joined.CallStart = joinStarts(joined.CallStart, next.CallStart)
		joined.Exchange = joinFuncs(joined.Exchange, next.Exchange)
		joined.CallEnd = joinFuncs(next.CallEnd, joined.CallEnd)
	}
	return joined
}

func joinStarts(first, second func(context.Context, CallStartInfo) context.Context) func(context.Context, CallStartInfo) context.Context {
	if first == nil {
		return second
	}
	if second == nil {
		return first
	}
	return func(ctx context.Context, info CallStartInfo) context.Context {
		if derived := first(ctx, info); derived != nil {
			ctx = derived
		}
		if derived := second(ctx, info); derived != nil {
			ctx = derived
		}
		return ctx
	}
}

func joinFuncs[Info ExchangeInfo | CallEndInfo](first, second func(context.Context, Info)) func(context.Context, Info) {
	if first == nil {
		return second
	}
	if second == nil {
		return first
	}
	return func(ctx context.Context, info Info) {
		first(ctx, info)
		second(ctx, info)
	}
}

// CallStartInfo describes a call that is about to run.
type CallStartInfo struct {
	Method string // "GetMany", "PutMany", "DeleteMany", "Do" or "DoOne"
	Items  int
}

// CallEndInfo describes a call that is about to return.
type CallEndInfo struct {
	Method        string // as in CallStartInfo
	Items         int
	Statuses      StatusCounts
	BytesSent     int // of keys and values, each time they were handed to a node
	BytesReceived int // of the values in the results
	Duration      time.Duration
	Err           error // what the call returns
}

// ExchangeInfo describes an exchange: the commands that one call sent to one node
// together, and their replies. It leaves out other calls that shared the pipeline.
type ExchangeInfo struct {
	Addr      string
	Replica   bool // the node was asked as a replica
	Attempt   int  // the highest among the items, from 1; a redirect is not an attempt
	Items     int
	Commands  int
	Redirects int          // items that were sent on after MOVED, ASK or a refused multi-key command
	Retries   int          // items that will be sent again after a failure
	Statuses  StatusCounts // of the items that this exchange finished

	Start     time.Time     // when the exchange was queued
	QueueWait time.Duration // from Start until it left the queue
	Duration  time.Duration // from Start until it ended

	// Err is why replies are missing, or else the first error reply that failed an
	// item or cost it an attempt. A miss or a redirect is no error. It wraps
	// [ErrShed] for an overloaded node, and [ErrSkipped] for one that has long been silent.
	Err error

	Command string // the name that all the commands have, in upper case, or ""; "MULTI" for an [Atomic]
	Peer    string // the connection's remote address; "" with [New], or if it had no connection
	DB      int    // the database that the connection has selected
}

// StatusCounts counts items by [Status].
type StatusCounts struct{ OK, NotFound, Conflict, Failed, Unknown int }

type statusTally [Failed + 1]int

func (t *statusTally) counts() StatusCounts {
	return StatusCounts{OK: t[OK], NotFound: t[NotFound], Conflict: t[Conflict], Failed: t[Failed], Unknown: t[Unknown]}
}
