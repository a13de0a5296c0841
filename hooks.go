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

	// Exchange runs after each exchange with a node, and for each one that the
	// call stopped waiting for.
	Exchange func(ctx context.Context, info ExchangeInfo)

	// CallEnd runs last.
	CallEnd func(ctx context.Context, info CallEndInfo)
}

// CallStartInfo describes a call that is about to run.
type CallStartInfo struct {
	Method string // "GetMany", "PutMany", "DeleteMany" or "Do"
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

// ExchangeInfo describes one call's part in one pipeline to one node.
type ExchangeInfo struct {
	Addr      string
	Replica   bool // the node was asked as a replica
	Attempt   int  // the highest among the items, from 1; a redirect is not an attempt
	Items     int
	Commands  int
	Redirects int          // items that were sent on after MOVED, ASK or a refused multi-key command
	Retries   int          // items that were given another attempt
	Statuses  StatusCounts // of the items that this exchange finished

	Start     time.Time     // when the exchange was queued
	QueueWait time.Duration // from Start until its pipeline set out
	Duration  time.Duration // from Start until it ended

	// Err is why replies are missing, or else the first refusal that failed an
	// item or cost it an attempt. A miss or a redirect is no error.
	Err error
}

// StatusCounts counts items by [Status].
type StatusCounts struct{ OK, NotFound, Conflict, Failed, Unknown int }

type statusTally [Failed + 1]int

func (t *statusTally) counts() StatusCounts {
	return StatusCounts{OK: t[OK], NotFound: t[NotFound], Conflict: t[Conflict], Failed: t[Failed], Unknown: t[Unknown]}
}

func (c *call) endInfo(method string, start time.Time, err error) CallEndInfo {
	info := CallEndInfo{
		Method: method, Items: len(c.results), Statuses: c.tally.counts(),
		BytesSent: c.bytesSent, Duration: time.Since(start), Err: err,
	}
	for i := range c.results {
		info.BytesReceived += len(c.results[i].Value)
	}
	return info
}

// reportExchange runs the Exchange hook for k, whose items have just been settled.
func (c *call) reportExchange(k *chunk, duration time.Duration, s *settlement) {
	hook := c.client.opts.Hooks.Exchange
	if hook == nil {
		return
	}
	var tally statusTally
	for _, i := range k.items {
		if c.items[i].finished {
			tally[c.results[i].Status]++
		}
	}
	wait := time.Duration(k.queueWait.Load())
	if wait == 0 { // it never left the queue
		wait = duration
	}
	hook(c.ctx, ExchangeInfo{
		Addr: k.node.addr, Replica: k.replica, Attempt: k.attempt,
		Items: len(k.items), Commands: len(k.commands),
		Redirects: s.redirects, Retries: s.retries, Statuses: tally.counts(),
		Start: k.queuedAt, QueueWait: min(wait, duration), Duration: duration, Err: s.err,
	})
}
