package wire

import (
	"bytes"
	"math"
	"slices"
	"strconv"
	"time"

	"github.com/redisbatch/redisbatch/internal/dialect"
	"github.com/redisbatch/redisbatch/internal/errorreply"
	"github.com/redisbatch/redisbatch/internal/resp"
)

// An Answer is what a reply means for its op. It is kept within four words, so that it stays in
// registers: with a slice in it, matching the replies takes twice as long.
type Answer struct {
	Verdict Verdict
	Text    *resp.Value // of an OK that has one, or of an Error
	TTL     time.Duration
}

// A Verdict is the kind of an [Answer].
type Verdict uint8

// The verdicts.
const (
	Unexpected Verdict = iota // the command cannot have such a reply
	OK
	NotFound
	Conflict
	List      // it is OK, and its reply is a list to be passed on
	Error     // an error reply
	Oversized // the reply, or a part of it, is past the decoder's limits
)

// Decode returns what reply means for an op of the kind that was sent plainly, or as a script.
func (t *Traits) Decode(reply []resp.Value) Answer {
	switch first := &reply[0]; {
	case first.Kind == resp.Oversized:
		return Answer{Verdict: Oversized}
	case first.Kind != resp.Error:
		return t.decode(reply)
	case t.stringsOnly && errorreply.Code(string(first.Data)) == "WRONGTYPE":
		return Answer{Verdict: NotFound}
	default:
		return Answer{Verdict: Error, Text: first}
	}
}

// NoEffect reports whether an error reply proves that an op of the kind has changed nothing.
func (t *Traits) NoEffect(reply errorreply.Reply) bool {
	return !t.Writes || reply.NoEffect() || (t.writesLast && reply.RaisedInScript())
}

// Decode is [Traits.Decode] for what [Replies.NextVariant] has returned. op is number n of
// the ops that were sent together.
func (op *Op) Decode(as Variant, reply []resp.Value, n, ops int) Answer {
	first := &reply[0]
	switch {
	case first.Kind == resp.Error && as&(dialect.SetIfEq|deleteIf) != 0 && errorreply.WrongType(string(first.Data)):
		return Answer{Verdict: Conflict}
	case first.Kind == resp.Error || as&^byDigest == 0:
		return Kinds[op.Kind].Decode(reply)

	// SET IFEQ GET answers with what the key held.
	case as == dialect.SetIfEq && first.Kind == resp.Null:
		return Answer{Verdict: NotFound}
	case as == dialect.SetIfEq && first.Kind == resp.String:
		return either(bytes.Equal(first.Data, op.Old), OK, Conflict)

	// INCREX answers with the count and what it added, which after an overflow is 0.
	case as == dialect.IncrEx && len(reply) == 3 && first.Len == 2:
		if op.By != 0 && string(reply[2].Data) == "0" {
			return Answer{Verdict: Error, Text: &resp.Value{Kind: resp.Error, Data: []byte("ERR increment or decrement would overflow")}}
		}
		return decodeInteger(reply[1:])

	// A delete has its own count if that is not 0, and else the count of EXISTS first.
	case as&deleteIf != 0 && len(reply) == 1:
		return decodeCount(reply)
	case as&deleteIf != 0 && first.Kind == resp.Number:
		return either(string(first.Data) == "0", NotFound, Conflict)

	// The transaction has the list of the values, and then each TTL.
	case as == dialect.Multi && len(reply) == 1+2*ops && int(first.Len) == ops:
		return valueWithTTL(&reply[1+n], &reply[1+ops+n])
	}
	return Answer{}
}

func either(condition bool, yes, no Verdict) Answer {
	if condition {
		return Answer{Verdict: yes}
	}
	return Answer{Verdict: no}
}

func decodeValue(reply []resp.Value) Answer {
	if reply[0].Kind == resp.String {
		return Answer{Verdict: OK, Text: &reply[0]}
	}
	return either(reply[0].Kind == resp.Null, NotFound, Unexpected)
}

func decodeTTLAndValue(reply []resp.Value) Answer {
	if len(reply) == 3 && reply[2].Kind == resp.String {
		return valueWithTTL(&reply[2], &reply[1])
	}
	return either(reply[0].Kind == resp.Null, NotFound, Unexpected)
}

func valueWithTTL(value, ttl *resp.Value) Answer {
	ms, err := strconv.ParseInt(string(ttl.Data), 10, 64)
	if value.Kind != resp.String || ttl.Kind != resp.Number || err != nil {
		return either(value.Kind == resp.Null, NotFound, Unexpected)
	}
	answer := Answer{Verdict: OK, Text: value}
	if ms != -1 { // That is no expiry.
		answer.TTL = time.Duration(min(max(ms, 1), math.MaxInt64/int64(time.Millisecond))) * time.Millisecond
	}
	return answer
}

// decodeSet is for a SET. onNull is what a nil reply means.
func decodeSet(onNull Verdict) func([]resp.Value) Answer {
	return func(reply []resp.Value) Answer {
		if reply[0].Kind == resp.Null {
			return Answer{Verdict: onNull}
		}
		return either(reply[0].Kind == resp.Status && string(reply[0].Data) == "OK", OK, Unexpected)
	}
}

func decodeCount(reply []resp.Value) Answer {
	if reply[0].Kind != resp.Number {
		return Answer{}
	}
	switch string(reply[0].Data) {
	case "1":
		return Answer{Verdict: OK}
	case "0":
		return Answer{Verdict: NotFound}
	}
	return either(string(reply[0].Data) == "-1", Conflict, Unexpected)
}

func decodeInteger(reply []resp.Value) Answer {
	if _, err := strconv.ParseInt(string(reply[0].Data), 10, 64); err != nil {
		return Answer{}
	}
	return Answer{Verdict: OK, Text: &reply[0]}
}

func decodeAny(reply []resp.Value) Answer {
	switch reply[0].Kind {
	case resp.Null:
		return Answer{Verdict: NotFound}
	case resp.List:
		return either(slices.ContainsFunc(reply, func(v resp.Value) bool { return v.Kind == resp.Oversized }), Oversized, List)
	}
	return Answer{Verdict: OK, Text: &reply[0]}
}

// LooksMissing reports whether a read could have had reply for a missing key. A replica
// gives that for a key that has migrated, too.
func LooksMissing(reply []resp.Value) bool {
	return !slices.ContainsFunc(reply, func(v resp.Value) bool {
		switch string(v.Data) {
		case "":
			return false
		case "0", "-1", "-2", "none":
			return v.Kind == resp.String
		}
		return true
	})
}
