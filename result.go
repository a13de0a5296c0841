package redisbatch

import (
	"bytes"
	"fmt"
	"strconv"
	"time"

	"github.com/redisbatch/redisbatch/internal/resp"
	"github.com/redisbatch/redisbatch/internal/wire"
)

// Result is the outcome of one item.
type Result struct {
	// Value is the string that a get with status OK found, or the text or number that
	// a [Command], [Script] or [Increment] returned. It is then not nil, even when empty.
	// It is the caller's own and overlaps no other result. Small values share
	// allocations: one that is kept holds at most 16 times its size alive, or 1 KiB.
	Value []byte

	// TTL is the remaining life that a GetWithTTL with status OK found: 0 for no
	// expiry, or else at least 1 ms.
	TTL time.Duration

	// Err wraps the cause. It is not nil exactly when Status is Failed or Unknown.
	Err error

	Status Status

	// Reply is the server's answer to a [Command], [Script] or [Increment] with
	// status OK. Whenever there is a Value, Reply is that too, and shares its bytes.
	Reply Reply
}

// Parts returns what became of each op of an [Atomic] that the server answered.
// For any other result it returns nil.
func (r Result) Parts() []Result { return r.Reply.parts() }

// setText makes r an OK result that has text as its Value and as its Reply.
func setText(r *Result, text []byte) {
	r.Status = OK
	r.Value = text
	r.Reply = pack(replyText, text)
}

// setAnswer gives r an answer whose verdict is OK, NotFound or Conflict.
func setAnswer(r *Result, answer wire.Answer) {
	r.Status = [...]Status{wire.OK: OK, wire.NotFound: NotFound, wire.Conflict: Conflict}[answer.Verdict]
	r.TTL = answer.TTL
	if answer.Text != nil {
		setText(r, answer.Text.Data)
	}
}

// setList makes r an OK result that has a list as its Reply. source is that of the script
// that returned it, or "".
func setList(r *Result, list []resp.Value, source string) {
	r.Status = OK
	r.Reply, _ = buildReply(list, source)
}

// Status says what became of an item.
type Status uint8

const (
	// Unknown is a write that may have been applied, wholly or in part, or may yet
	// be. It was sent and has no reply, or has an error reply that proves nothing.
	Unknown Status = iota
	// OK means that the server did what was asked and acknowledged it.
	OK
	// NotFound means that the server said the key is missing. It never stands
	// for a failure.
	NotFound
	// Conflict means that the op's condition does not hold. Nothing changed.
	Conflict
	// Failed is an item that had no effect and never will. A read with no answer
	// is Failed too.
	Failed
)

// String returns the name of the constant.
func (s Status) String() string {
	if s > Failed {
		return "Status(" + strconv.Itoa(int(s)) + ")"
	}
	return [...]string{"Unknown", "OK", "NotFound", "Conflict", "Failed"}[s]
}

// MarshalText returns [Status.String], so that logs and JSON show the name.
func (s Status) MarshalText() ([]byte, error) { return []byte(s.String()), nil }

// UnmarshalText accepts the name or the number of a constant.
func (s *Status) UnmarshalText(text []byte) error {
	for status := range Failed + 1 {
		if string(text) == status.String() || string(text) == strconv.Itoa(int(status)) {
			*s = status
			return nil
		}
	}
	return fmt.Errorf("redisbatch: %q is not a Status", text)
}

// UnmarshalJSON is [Status.UnmarshalText] for a JSON string or number. A null changes nothing.
func (s *Status) UnmarshalJSON(data []byte) error {
	if string(data) == "null" {
		return nil
	}
	return s.UnmarshalText(bytes.Trim(data, `"`))
}
