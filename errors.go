package redisbatch

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"strings"

	"github.com/redis/go-redis/v9"

	"github.com/redisbatch/redisbatch/internal/callback"
	"github.com/redisbatch/redisbatch/internal/direct"
	"github.com/redisbatch/redisbatch/internal/errorreply"
	"github.com/redisbatch/redisbatch/internal/topology"
	"github.com/redisbatch/redisbatch/internal/wire"
)

var (
	// ErrInvalid marks an item that is malformed or not allowed, and was not sent. See [Op].
	ErrInvalid = wire.ErrInvalid

	// ErrMoved marks an item whose slot was still moving when the redirects ran out.
	ErrMoved = errors.New("redisbatch: the slot was still moving when the redirects ran out")

	// ErrShed marks an item that an overloaded node had no time for. It waited in
	// the node's queue until it could no longer meet its deadline, and was not sent.
	ErrShed = errors.New("not sent, because the node is overloaded")

	// ErrSkipped marks an item that was not sent because its node has been silent for
	// over a second, and for more than twice the time that the call had left.
	ErrSkipped = errors.New("not sent, because the node has long been silent")

	errClusterNode = errors.New("the server is a cluster node: use a redis.ClusterClient, not a redis.Client")
	errUnserved    = errors.New("redisbatch: no healthy primary is known for the slot")
)

// NodeError is a [Result]'s Err when a node was involved. If the server
// refused the item, Err wraps a [redis.Error].
type NodeError struct {
	Addr string
	Err  error
}

// Error names the node and the cause.
func (e *NodeError) Error() string { return fmt.Sprintf("redisbatch: node %s: %v", e.Addr, e.Err) }

// Unwrap returns Err.
func (e *NodeError) Unwrap() error { return e.Err }

// blame wraps cause in a NodeError for n. If n is nil, it returns cause.
func blame(n *topology.Node, cause error) error {
	if n == nil {
		return cause
	}
	return &NodeError{n.Addr, cause}
}

// A scriptError is a script's own, so its words say nothing of the server.
type scriptError struct{ error }

func (e scriptError) Unwrap() error { return e.error }

// An unrepeatableError is that of a write that may have run, and must not run twice.
type unrepeatableError struct{ cause error }

func (e unrepeatableError) Error() string {
	return e.cause.Error() + " (the write may have been applied)"
}
func (e unrepeatableError) Unwrap() error { return e.cause }

// unknownOutcome returns the error of an Unknown write of the given kind.
func unknownOutcome(err error, traits *wire.Traits) error {
	if traits.Repeatable {
		return err
	}
	if fromNode, ok := err.(*NodeError); ok { //nolint:errorlint // it must stay outermost
		return &NodeError{fromNode.Addr, unrepeatableError{fromNode.Err}}
	}
	return unrepeatableError{err}
}

// BatchError is the error of a call in which some items are Failed or Unknown.
// The results of the other items hold.
type BatchError struct {
	Total, Failed, Unknown int // counts of items

	causes []error
}

// Error gives the counts and the causes.
func (e *BatchError) Error() string {
	var text strings.Builder
	fmt.Fprintf(&text, "redisbatch: of %d items, %d failed and %d unknown", e.Total, e.Failed, e.Unknown)
	separator := ": "
	for _, cause := range e.causes {
		text.WriteString(separator + strings.TrimPrefix(cause.Error(), "redisbatch: "))
		separator = "; "
	}
	return text.String()
}

// Unwrap returns one item's error for each kind of cause, 16 at most.
func (e *BatchError) Unwrap() []error { return e.causes }

// causeSet collects the causes of a BatchError.
type causeSet struct {
	causes []error
	kinds  []string
	last   error // items fail in runs, and share their error
}

const maxCauses = 16

func (s *causeSet) add(err error) {
	if err == s.last || len(s.causes) == maxCauses { //nolint:errorlint // identity is the point
		return
	}
	s.last = err
	if kind := causeKind(err); !slices.Contains(s.kinds, kind) {
		s.kinds = append(s.kinds, kind)
		s.causes = append(s.causes, err)
	}
}

// causeKind returns a text that is equal for errors with the same innermost causes,
// whatever their nodes and slots.
func causeKind(err error) (kind string) {
	switch err := err.(type) { //nolint:errorlint // this is the unwrapping
	case unrepeatableError:
		return "unrepeatable " + causeKind(err.cause)
	case redis.Error:
		return errorreply.Code(err.Error())
	case interface{ Unwrap() []error }:
		for _, inner := range err.Unwrap() {
			kind += causeKind(inner) + ";"
		}
		return kind
	}
	if inner := errors.Unwrap(err); inner != nil {
		return causeKind(inner)
	}
	return err.Error()
}

// contextError is the error of ctx, which has ended, with its cause if it has one.
func contextError(ctx context.Context) error {
	err := ctx.Err()
	cause := context.Cause(ctx)
	if cause == err { //nolint:errorlint // Cause returns Err itself when there is no other
		return err
	}
	return fmt.Errorf("%w: %w", err, cause)
}

func interruptedPause(ctx context.Context, cause error) error {
	return fmt.Errorf("%w while waiting to try again after: %w", contextError(ctx), cause)
}

// publicError turns an error of package topology into one that callers can examine.
func publicError(ctx context.Context, err error) error {
	if ctx.Err() != nil {
		return contextError(ctx)
	}
	if fromNode, ok := errors.AsType[*topology.Error](err); ok {
		return &NodeError{fromNode.Addr, fromNode.Err}
	}
	return err
}

// Retryable reports whether an item that failed with err might succeed if it
// were sent again later: true for a timeout, a cancellation, a broken
// connection, a moving slot, [ErrShed], [ErrSkipped], or a node that is loading
// or out of memory; false for nil, [ErrInvalid], NOPERM, a wrong password, a
// script's own error or a closed client. For a [*BatchError] or other joined errors, it reports whether
// that is true of any.
//
// A write whose status is [Unknown] may have been applied already. So Retryable is
// false for it, unless it is a [Put], [PutIfPresent], [Delete], [Expire] or
// [GetAndExpire], which do no harm if they run twice. Send only the Retryable items
// again, never the whole batch.
func Retryable(err error) bool {
	if batch, ok := errors.AsType[*BatchError](err); ok {
		err = batch
	}
	if several, ok := err.(interface{ Unwrap() []error }); ok { // not errors.As: what a NodeError joins is one item's
		return slices.ContainsFunc(several.Unwrap(), Retryable)
	}
	_, unrepeatable := errors.AsType[unrepeatableError](err)
	if _, byScript := errors.AsType[scriptError](err); byScript || unrepeatable {
		return false
	}
	is := func(target error) bool { return errors.Is(err, target) }
	if is(context.DeadlineExceeded) || is(context.Canceled) {
		return true
	}
	if reply, ok := errors.AsType[redis.Error](err); ok {
		return errorreply.Transient(reply.Error())
	}
	_, untrusted := errors.AsType[*tls.CertificateVerificationError](err)
	if untrusted || slices.ContainsFunc([]error{redis.ErrClosed, errClusterNode, direct.ErrWrongServer, callback.ErrPanic, errOversizedReply}, is) {
		return false
	}
	_, fromNode := errors.AsType[*NodeError](err)
	_, fromNetwork := errors.AsType[net.Error](err)
	return fromNode || fromNetwork ||
		slices.ContainsFunc([]error{ErrMoved, ErrShed, ErrSkipped, errUnserved, topology.ErrNoLayout, io.EOF, io.ErrUnexpectedEOF}, is)
}
