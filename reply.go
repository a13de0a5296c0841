package redisbatch

import (
	"errors"
	"fmt"
	"iter"
	"slices"
	"strconv"
	"unsafe"

	"github.com/redis/go-redis/v9"

	"github.com/redisbatch/redisbatch/internal/errorreply"
	"github.com/redisbatch/redisbatch/internal/resp"
)

// Reply is what a server answered: nil, text, or a list of replies, among which may
// be errors. The zero Reply is nil. It is the caller's own, and each text in it holds
// no more memory alive than a Value does.
//
// Most replies read alike in RESP2 and RESP3. Where a command pairs each member
// with a score or value, as ZRANGE WITHSCORES does, RESP2 gives one flat list and
// RESP3 a list of pairs. [Reply.Pairs] reads both.
type Reply struct {
	// These are a slice of bytes, of Replies or of Results, as kind says. Three
	// slices, or a node for each reply, would take several times the memory, which
	// shows in the time of a batch of lists. All of the module's use of package
	// unsafe is in pack and unpack.
	first unsafe.Pointer
	len   uint32
	kind  replyKind
}

type replyKind uint8

const (
	replyNil   replyKind = iota
	replyText            // of bytes
	replyError           // of bytes, which are redacted
	replyList            // of Replies
	replyParts           // of the Results of an Atomic
)

func pack[T byte | Reply | Result](kind replyKind, s []T) Reply {
	return Reply{unsafe.Pointer(unsafe.SliceData(s)), uint32(len(s)), kind}
}

// unpack returns nil unless r is of the kind, which must be the one for T.
func unpack[T byte | Reply | Result](kind replyKind, r Reply) []T {
	if r.kind != kind {
		return nil
	}
	return unsafe.Slice((*T)(r.first), r.len)
}

// Bytes returns a string, status or number as text, and a boolean as 1 or 0. It
// returns nil for nil, a list or an error, and never for an empty string.
func (r Reply) Bytes() []byte { return unpack[byte](replyText, r) }

// Int returns a number, or a string that spells one, as an integer. For nil the
// error wraps [redis.Nil].
func (r Reply) Int() (int64, error) {
	n, err := strconv.ParseInt(string(r.Bytes()), 10, 64)
	if err != nil {
		return 0, r.notA("64-bit integer", err)
	}
	return n, nil
}

// Float is [Reply.Int] for a floating-point number, which may be infinite or NaN.
func (r Reply) Float() (float64, error) {
	text := string(r.Bytes())
	if text == "-nan" { // Redis 6.2 writes it so.
		text = "nan"
	}
	f, err := strconv.ParseFloat(text, 64)
	if err != nil {
		return 0, r.notA("number", err)
	}
	return f, nil
}

// notA returns the error for a reply that is not a number. It leaves out strconv's
// own text, which quotes the value.
func (r Reply) notA(what string, err error) error {
	switch r.kind {
	case replyNil:
		return fmt.Errorf("redisbatch: the reply is nil, not a %s: %w", what, redis.Nil)
	case replyError:
		return fmt.Errorf("redisbatch: the reply is an error, not a %s: %w", what, r.Err())
	case replyList, replyParts:
		return fmt.Errorf("redisbatch: the reply is a list, not a %s", what)
	}
	return fmt.Errorf("redisbatch: the reply is not a %s: %w", what, errors.Unwrap(err))
}

// List returns the elements of an array or set, or a map's keys and values in
// turn. It returns nil for any other reply, and never for an empty list.
func (r Reply) List() []Reply {
	if r.kind != replyParts {
		return unpack[Reply](replyList, r)
	}
	list := make([]Reply, r.len)
	for i, part := range r.parts() {
		list[i] = part.Reply
		if refusal, ok := errors.AsType[redis.Error](part.Err); ok {
			list[i] = pack(replyError, []byte(refusal.Error()))
		}
	}
	return list
}

// Pairs yields the fields and values of HGETALL, the members and scores of ZRANGE
// WITHSCORES, and their kin, alike in RESP2 and RESP3. If every element of the list is a
// list of two, those are the pairs. Otherwise the elements are taken two at a time,
// and an odd one at the end is paired with nil. It yields nothing for any other reply.
func (r Reply) Pairs() iter.Seq2[Reply, Reply] {
	return func(yield func(Reply, Reply) bool) {
		list := r.List()
		nested := !slices.ContainsFunc(list, func(element Reply) bool { return len(element.List()) != 2 })
		for len(list) > 0 {
			var pair [2]Reply
			if nested {
				pair = [2]Reply(list[0].List())
				list = list[1:]
			} else {
				list = list[copy(pair[:], list):]
			}
			if !yield(pair[0], pair[1]) {
				return
			}
		}
	}
}

// Err returns the first error in r, at any depth, or nil if there is none. A list can
// hold errors, as when a script returns what redis.pcall gave it. The error is a
// [redis.Error], and holds no key or argument.
func (r Reply) Err() error {
	if r.kind == replyError {
		return errorreply.Verbatim(string(unpack[byte](replyError, r)))
	}
	for _, element := range r.List() {
		if err := element.Err(); err != nil {
			return err
		}
	}
	return nil
}

// String formats the reply for people: text as it is, "<nil>", "[a b]" for a list,
// and "<error: ...>". Programs should use the other methods.
func (r Reply) String() string {
	switch r.kind {
	case replyNil:
		return "<nil>"
	case replyText:
		return string(r.Bytes())
	case replyError:
		return "<error: " + r.Err().Error() + ">"
	}
	return fmt.Sprint(r.List())
}

func (r Reply) parts() []Result { return unpack[Result](replyParts, r) }

// buildReply returns the list that values begin with, and the values after it. Each list has an
// allocation of its own: one that was shared would hold the neighbours' values alive.
func buildReply(values []resp.Value, source string) (Reply, []resp.Value) {
	list := make([]Reply, values[0].Len)
	rest := values[1:]
	for i := range list {
		switch v := &rest[0]; v.Kind {
		case resp.List:
			list[i], rest = buildReply(rest, source)
			continue
		case resp.Error:
			list[i] = pack(replyError, []byte(errorreply.Reply{Text: string(v.Data), ByScript: source != ""}.Redact(source)))
		case resp.Null:
		default:
			list[i] = pack(replyText, v.Data)
		}
		rest = rest[1:]
	}
	return pack(replyList, list), rest
}
