package redisbatch

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"slices"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"
)

// Retryable reports whether an item that failed with err might succeed if it
// were sent again later: true for a timeout, a cancellation, a broken
// connection, a moving slot or a node that is loading or out of memory; false
// for nil, [ErrInvalid], NOPERM, a wrong password or a closed client. For a
// [*BatchError] or other joined errors, it reports whether that is true of any.
//
// It does not say that sending again is harmless. A write whose status is
// [Unknown] may have been applied already.
func Retryable(err error) bool {
	if batch, ok := errors.AsType[*BatchError](err); ok {
		err = batch
	}
	if several, ok := err.(interface{ Unwrap() []error }); ok { // not errors.As: what a NodeError joins is one item's
		return slices.ContainsFunc(several.Unwrap(), Retryable)
	}
	if errors.Is(err, context.DeadlineExceeded) || errors.Is(err, context.Canceled) {
		return true
	}
	if refusal, ok := errors.AsType[redis.Error](err); ok {
		return refusedForNow(refusal.Error())
	}
	if _, untrusted := errors.AsType[*tls.CertificateVerificationError](err); untrusted ||
		errors.Is(err, redis.ErrClosed) || errors.Is(err, errClusterNode) {
		return false
	}
	_, fromNode := errors.AsType[*NodeError](err)
	_, fromNetwork := errors.AsType[net.Error](err)
	return fromNode || fromNetwork || errors.Is(err, ErrMoved) || errors.Is(err, errUnserved) ||
		errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF)
}

func refusedForNow(reply string) bool {
	code, detail, _ := strings.Cut(reply, " ")
	switch code {
	case "LOADING", "BUSY", "TRYAGAIN", "CLUSTERDOWN", "MASTERDOWN", "READONLY", "NOREPLICAS", "OOM", "MISCONF", "MOVED", "ASK":
		return true
	case "ERR":
		if _, inner, ok := strings.Cut(detail, " -"); ok { // Redis 6.2 wraps what is raised inside a script
			return refusedForNow(inner)
		}
		return strings.HasPrefix(detail, "max number of clients")
	}
	return false
}

// retry charges item i, which has had no effect, one attempt. It pauses the
// item if another is allowed and might help, and fails it if not.
func (c *call) retry(i int, cause error, s *settlement) {
	item, err := &c.items[i], s.blame(cause)
	item.attempts++
	// go-redis closes the client of a node that has left the cluster.
	nodeLeft := c.client.topology.cluster != nil && errors.Is(cause, redis.ErrClosed)
	if int(item.attempts) >= c.client.opts.MaxAttempts || !Retryable(err) && !nodeLeft {
		c.fail(i, Failed, err)
		return
	}
	s.retries++
	c.pause(i, c.backoff(), s.node, cause)
}

// backoff is drawn once for a call, so that its items wait and leave together.
func (c *call) backoff() time.Duration {
	if c.drawnBackoff == 0 {
		most := c.client.opts.RetryBackoff
		c.drawnBackoff = most - rand.N(most/2+1)
	}
	return c.drawnBackoff
}

// A pause holds items that are to be planned again after a while.
type pause struct {
	items  queue
	length time.Duration
	until  time.Time // zero while items may still join
	node   *node
	cause  error // of the first item
}

func (c *call) pause(i int, length time.Duration, n *node, cause error) {
	for p := len(c.pauses) - 1; p >= 0 && c.pauses[p].until.IsZero(); p-- {
		if open := &c.pauses[p]; open.node == n && open.length == length {
			c.push(&open.items, i)
			return
		}
	}
	c.pauses = append(c.pauses, pause{length: length, node: n, cause: cause})
	c.push(&c.pauses[len(c.pauses)-1].items, i)
}

// nextAlarm starts the new pauses, and returns when the call must next act
// unprompted, or zero for never.
func (c *call) nextAlarm() (at time.Time) {
	consider := func(t time.Time) {
		if at.IsZero() || t.Before(at) {
			at = t
		}
	}
	for p := range c.pauses {
		pause := &c.pauses[p]
		if pause.until.IsZero() {
			pause.until = time.Now().Add(pause.length)
		}
		consider(pause.until)
	}
	for _, k := range c.underWay {
		if k.replica {
			consider(k.patientUntil)
		}
	}
	return at
}

func (c *call) endPauses() {
	c.pauses = slices.DeleteFunc(c.pauses, func(p pause) bool {
		if p.until.IsZero() || time.Now().Before(p.until) || c.ctx.Err() != nil {
			return false
		}
		for p.items.len > 0 {
			c.push(&c.unplanned, c.pop(&p.items))
		}
		return true
	})
}

// awaitTopology returns once there is a slot table to plan by. Only a Client's
// first calls wait.
func (c *call) awaitTopology() error {
	for attempt := 1; ; attempt++ {
		err := c.client.topology.await(c.ctx)
		if err == nil || attempt == c.client.opts.MaxAttempts || c.ctx.Err() != nil || !Retryable(err) {
			return err
		}
		select {
		case <-time.After(c.backoff()):
		case <-c.ctx.Done():
			return fmt.Errorf("%w while waiting to try again after: %w", contextError(c.ctx), err)
		}
	}
}
