package wire

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"
)

// An Op is one operation. Callers build ops by the thousand, so each field shows in the
// time of a batch.
type Op struct {
	Key     string
	Payload []byte // the value to store, or else what the constructor has encoded
	Old     []byte // the value to compare with
	TTL     time.Duration
	By      int64
	Kind    Kind

	split int32  // in Payload: where a Command's key goes, or where an Atomic's commands begin
	args  int32  // how many a script has in Payload, further keys included
	text  string // the name of a Command, or the source of a script
	extra *extra // nil for most ops
}

// extra holds what few ops have.
type extra struct {
	err      error    // what the constructor found wrong
	moreKeys []string // beside Op.Key
	sources  []string // of the user's scripts in an Atomic, in order

	// notOneSlot is set if the keys are in several slots, which only a single server accepts.
	notOneSlot error
}

// A server answers a request past these limits by hanging up, which would take
// the rest of the pipeline with it.
const (
	maxArgument = 512 << 20
	maxRequest  = 1 << 30 // of a Command, Script or Atomic
	maxArgs     = 1<<20 - 8
)

// ErrInvalid is wrapped by the error of an op that must not be sent.
var ErrInvalid = errors.New("redisbatch: invalid item")

// Invalid returns an [ErrInvalid] with a reason.
func Invalid(reason string) error { return fmt.Errorf("%w: %s", ErrInvalid, reason) }

var (
	errZeroOp      = Invalid("the zero Op")
	errNegativeTTL = Invalid("negative TTL")
	errZeroTTL     = Invalid("Expire and GetAndExpire need a positive TTL")
	errTooLarge    = Invalid("key or value above 512 MiB")
	errHugeRequest = Invalid("a Command, Script or Atomic above 1 GiB, or with over a million arguments")
)

// refused returns a copy of op that fails with err.
func (op Op) refused(err error) Op {
	op.extra = &extra{err: err}
	return op
}

// Check returns the bytes of keys and values that op sends, or why it must not be sent.
func (op *Op) Check() (size int, err error) {
	switch {
	case op.extra != nil && op.extra.err != nil:
		return 0, op.extra.err
	case op.Kind == 0:
		return 0, errZeroOp
	case op.TTL < 0:
		return 0, errNegativeTTL
	case op.TTL == 0 && Kinds[op.Kind].needsTTL:
		return 0, errZeroTTL
	case op.Kind < ReadCommand && max(len(op.Key), len(op.Payload), len(op.Old)) > maxArgument:
		return 0, errTooLarge
	}
	return len(op.Key) + len(op.Payload) + len(op.Old) + len(op.text), nil
}

// CheckSlots returns why op must not be sent to a cluster, or nil.
func (op *Op) CheckSlots() error {
	if op.extra == nil {
		return nil
	}
	return op.extra.notOneSlot
}

// HasMoreKeys reports whether op has a key beside its first.
func (op *Op) HasMoreKeys() bool { return op.extra != nil && op.extra.moreKeys != nil }

// Keys yields every key of op, and may repeat one.
func (op *Op) Keys(yield func(string) bool) {
	if yield(op.Key) && op.extra != nil {
		slices.Values(op.extra.moreKeys)(yield)
	}
}

// Name returns the name of a Command in upper case, and else that of the op's kind.
func (op *Op) Name() string {
	if Kinds[op.Kind].Name == "Command" && op.text != "" {
		return strings.ToUpper(strings.Join(strings.Fields(op.text), " "))
	}
	return Kinds[op.Kind].Name
}

// Source returns the source of a user's script, and "" for any other op.
func (op *Op) Source() string {
	if Kinds[op.Kind].UserScript {
		return op.text
	}
	return ""
}
