package redisbatch

import (
	"slices"

	"github.com/redisbatch/redisbatch/internal/resp"
)

// Script runs Lua source with EVAL, with key as KEYS[1] and args, which are as for
// [Command], as ARGV. It is OK with its Reply, or NotFound if the reply is nil. The
// script must touch no other key: [Eval] takes several.
//
// It is a write. A script that raises an error keeps what it wrote before, so its
// status is then Unknown.
func Script(source, key string, args ...any) Op {
	return newScript(opScript, source, []string{key}, args)
}

// Eval is [Script] with keys as KEYS. There must be one at least, and they must share
// a slot, as keys with one hash tag do; otherwise it fails with [ErrInvalid]. It is
// ordered with the call's other ops on each of them.
//
// The script must touch no other key. One that it names by itself, or takes from ARGV,
// can be written to the wrong node while the slot migrates. While a slot is half
// moved, an Eval of several keys may be Failed and [Retryable]. It is never split.
func Eval(source string, keys []string, args ...any) Op {
	return newScript(opEval, source, keys, args)
}

// EvalRO is [Eval] for a script that only reads, which the server enforces. It is a
// read: it is retried, and may go to a replica. It needs EVAL_RO, which Redis has
// from 7.0 on.
func EvalRO(source string, keys []string, args ...any) Op {
	return newScript(opEvalRO, source, keys, args)
}

var (
	errNoKeys   = invalid("an Eval has no keys: it needs one at least, which says where it runs")
	errEvalKeys = invalid("the keys of an Eval are in several slots: give them one hash tag")
)

func newScript(kind opKind, source string, keys []string, args []any) Op {
	op := Op{kind: kind}
	if len(keys) == 0 {
		return refuse(op, errNoKeys)
	}
	op.key = keys[0]
	args, size, err := checkArgs(op.key, args)
	if err != nil {
		return refuse(op, err)
	}
	more := keys[1:]
	for _, key := range more {
		switch {
		case len(key) > maxArgument:
			return refuse(op, errTooLarge)
		case resp.ArgSize(len(key)) > maxRequest-size:
			return refuse(op, errHugeRequest)
		case Slot(key) != Slot(op.key):
			return refuse(op, errEvalKeys)
		}
		size += resp.ArgSize(len(key))
	}
	if len(source) > min(maxArgument, maxRequest-size-len(op.key)) || len(more)+len(args) > maxArgs {
		return refuse(op, errHugeRequest)
	}
	if len(more) > 0 {
		op.extra = &opExtra{moreKeys: slices.Clone(more)}
	}

	name := "eval"
	if kind == opEvalRO {
		name = "eval_ro"
	}
	request := begin(make([]byte, 0, size+len(source)+48), name, source, 1+len(keys)+len(args))
	request = resp.AppendInt(request, int64(len(keys)))
	op.keyAt = int32(len(request))
	for _, key := range more {
		request = resp.AppendArg(request, key)
	}
	op.request = appendArgs(request, args)
	return op
}
