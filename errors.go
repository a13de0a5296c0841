package redisbatch

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/redis/go-redis/v9"
)

var (
	// ErrInvalid marks an item that was refused before sending. See [Op].
	ErrInvalid = errors.New("redisbatch: invalid item")

	// ErrMoved marks an item whose slot was still moving when the redirects ran out.
	ErrMoved = errors.New("redisbatch: the slot was still moving when the redirects ran out")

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
		s.kinds, s.causes = append(s.kinds, kind), append(s.causes, err)
	}
}

// causeKind describes the innermost errors, which leaves out nodes and slots.
func causeKind(err error) (kind string) {
	switch err := err.(type) { //nolint:errorlint // this is the unwrapping
	case redis.Error:
		return errorCode(err)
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
	err, cause := ctx.Err(), context.Cause(ctx)
	if cause == err { //nolint:errorlint // Cause returns Err itself when there is no other
		return err
	}
	return fmt.Errorf("%w: %w", err, cause)
}

// errorCode returns the first word of a server's error, such as MOVED.
func errorCode(err error) string {
	code, _, _ := strings.Cut(err.Error(), " ")
	return code
}

// quotation matches an error reply from its first quotation on, and captures
// that quotation when it is the name of a command.
var quotation = regexp.MustCompile("(?s)((?:unknown command|run the) ['`][\\w|]+['`]).*| ['`\"].*")

// serverError turns an error reply into go-redis's own error type, which
// helpers such as redis.IsOOMError recognise. Servers quote keys and values in
// some errors, so quotations are cut.
func serverError(reply string) error {
	if strings.ContainsAny(reply, "'`\"") {
		reply = quotation.ReplaceAllString(reply, "$1 ...")
	}
	return withTypeOf(redis.Nil, reply)
}

// withTypeOf converts s to a string type that cannot be named from here.
func withTypeOf[T ~string](_ T, s string) T { return T(s) }
