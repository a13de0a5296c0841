package wire

import (
	"time"

	"github.com/redisbatch/redisbatch/internal/resp"
)

// CommandOverhead is about the most that a command takes beyond its key and values.
const CommandOverhead = 64

// Append appends op, with EVAL where it runs a script, and returns how many commands that
// took. With a function in each of the [Kinds], the parts of an Atomic would escape to the heap.
func (op *Op) Append(request []byte) (_ []byte, commands int) {
	switch op.Kind {
	case Get:
		return resp.AppendArg(append(request, "*2\r\n"+argGet...), op.Key), 1
	case Exists:
		return begin(request, "exists", op.Key, 0), 1
	case Delete:
		return resp.AppendArg(append(request, "*2\r\n$6\r\nunlink\r\n"...), op.Key), 1
	case GetAndExpire:
		return appendExpiry(begin(request, "getex", op.Key, 2), op.TTL), 1
	case Expire:
		return appendTTL(resp.AppendArg(append(request, "*3\r\n$7\r\npexpire\r\n"...), op.Key), op.TTL), 1
	case Put:
		return op.beginSet(request, 0), 1
	case PutIfAbsent:
		return append(op.beginSet(request, 1), argNX...), 1
	case PutIfPresent:
		return append(op.beginSet(request, 1), argXX...), 1
	case ReadCommand, PrimaryCommand, WriteCommand:
		request = resp.AppendArg(append(request, op.Payload[:op.split]...), op.Key)
		return append(request, op.Payload[op.split:]...), 1
	case ReadAtomic, WriteAtomic:
		return append(request, op.Payload[op.split:]...), int(op.split) + 2
	case Increment:
		if op.TTL == 0 {
			return resp.AppendInt(begin(request, "incrby", op.Key, 1), op.By), 1
		}
	}
	return op.appendScript(request, "eval", text(op.script())), 1
}

// The constant args of the commonest commands are written out, since a constant is copied without a call.
const (
	argNX   = "$2\r\nnx\r\n"
	argXX   = "$2\r\nxx\r\n"
	argPX   = "$2\r\npx\r\n"
	argSet  = "$3\r\nset\r\n"
	argGet  = "$3\r\nget\r\n"
	argIfEq = "$4\r\nifeq\r\n"
)

// beginSet appends a SET that has n more args after its value and its expiry.
func (op *Op) beginSet(request []byte, n int) []byte {
	request = append(resp.AppendArray(request, 3+expiryArgs(op.TTL)+n), argSet...)
	return appendExpiry(resp.AppendArg(resp.AppendArg(request, op.Key), op.Payload), op.TTL)
}

// begin appends the start of a command that has n more args after its key.
func begin(request []byte, name, key string, n int) []byte {
	return resp.AppendArg(resp.AppendArg(resp.AppendArray(request, 2+n), name), key)
}

// appendTTL appends ttl, which is positive, in milliseconds and rounded up.
func appendTTL(request []byte, ttl time.Duration) []byte {
	return resp.AppendInt(request, int64((ttl-1)/time.Millisecond+1))
}

// expiryArgs returns how many args appendExpiry adds.
func expiryArgs(ttl time.Duration) int {
	if ttl > 0 {
		return 2
	}
	return 0
}

func appendExpiry(request []byte, ttl time.Duration) []byte {
	if ttl > 0 {
		return appendTTL(append(request, argPX...), ttl)
	}
	return request
}
