package redisbatch

import (
	"time"

	"github.com/redisbatch/redisbatch/internal/resp"
)

// encode appends the command of op, with EVAL where it runs a script. With a function in each
// row of kinds, every Op would have to be copied, or else the parts of an Atomic would escape.
func (op *Op) encode(request []byte) []byte {
	switch op.kind {
	case opGet:
		return resp.AppendArg(append(request, "*2\r\n$3\r\nget\r\n"...), op.key)
	case opExists:
		return begin(request, "exists", op.key, 0)
	case opDelete:
		return resp.AppendArg(append(request, "*2\r\n$6\r\nunlink\r\n"...), op.key)
	case opGetAndExpire:
		return appendExpiry(begin(request, "getex", op.key, 2), op.ttl)
	case opExpire:
		return appendTTL(begin(request, "pexpire", op.key, 1), op.ttl)
	case opPut:
		return appendSet(request, op, "")
	case opPutIfAbsent:
		return appendSet(request, op, "nx")
	case opPutIfPresent:
		return appendSet(request, op, "xx")
	case opReadCommand, opCursorCommand, opWriteCommand:
		request = resp.AppendArg(append(request, op.request[:op.keyAt]...), op.key)
		return append(request, op.request[op.keyAt:]...)
	case opAtomicRead, opAtomicWrite:
		_, commands := op.parts()
		return append(request, commands...)
	case opIncrement:
		if op.ttl == 0 {
			return resp.AppendInt(begin(request, "incrby", op.key, 1), op.by)
		}
	}
	return appendScript(request, op, "eval", op.source())
}

func appendSet(request []byte, op *Op, condition string) []byte {
	request = begin(request, "set", op.key, 1+min(len(condition), 1)+expiryArgs(op.ttl))
	request = resp.AppendArg(request, op.value)
	if condition != "" {
		request = resp.AppendArg(request, condition)
	}
	return appendExpiry(request, op.ttl)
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
		return appendTTL(resp.AppendArg(request, "px"), ttl)
	}
	return request
}
