package redisbatch

import (
	"slices"
	"strings"

	"github.com/redisbatch/redisbatch/internal/resp"
)

// Script runs Lua source, with key as KEYS[1] and args, which are as for
// [Command], as ARGV. It is OK with its Reply, or NotFound if the reply is nil. The
// script must touch no other key: [Eval] takes several.
//
// It needs EVAL. If EVALSHA is allowed too, the Client uses that where it can. A Script
// counts as a write. One that raises an error keeps what it wrote before, so its status
// is then Unknown.
func Script(source, key string, args ...any) Op {
	return newScript(opScript, source, []string{key}, args)
}

// Eval is [Script] with keys as KEYS. There must be at least one, and they must share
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
// read: it is retried, and may go to a replica that holds all of its keys. It needs EVAL_RO, which Redis has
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
	args, count, size, err := checkArgs(op.key, args)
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
	if len(source) > min(maxArgument, maxRequest-size-len(op.key)) || len(more)+count > maxArgs {
		return refuse(op, errHugeRequest)
	}
	both := &struct { // a few short args take no allocation of their own
		extra opExtra
		room  [48]byte
	}{extra: opExtra{source: source, args: count}}
	op.extra, op.request = &both.extra, slices.Grow(both.room[:0], size)
	for _, key := range more {
		op.extra.moreKeys, op.request = append(op.extra.moreKeys, key), resp.AppendArg(op.request, key)
	}
	op.request = appendArgs(op.request, args)
	return op
}

// Our own scripts touch one declared key. They read with MGET, which takes a key of
// another type for a missing one; catching GET's error would also hide an ACL denial.
// The conditional ones answer 1 for OK, 0 for NotFound and -1 for Conflict.
const (
	scriptRead          = `local v=redis.call('MGET',KEYS[1])[1] `
	scriptCompare       = scriptRead + `if v~=ARGV[1] then return 0-redis.call('EXISTS',KEYS[1]) end `
	scriptGetWithTTL    = scriptRead + `if v then return {redis.call('PTTL',KEYS[1]),v} end`
	scriptPutIfEqual    = scriptCompare + `redis.call('SET',KEYS[1],unpack(ARGV,2)) return 1`
	scriptDeleteIfEqual = scriptCompare + `return redis.call('UNLINK',KEYS[1])`

	// A large count is read back as a string, because Lua's numbers round it. On Redis 6.2 a
	// key can expire in the middle of a script, so the TTL is looked at after the increment.
	scriptIncrement = `local n=redis.call('INCRBY',KEYS[1],ARGV[1]) if n>=2^53 or n<=-2^53 then n=redis.call('GET',KEYS[1]) end ` +
		`if redis.call('PTTL',KEYS[1])==-1 then redis.call('PEXPIRE',KEYS[1],ARGV[2]) end return n`

	// scriptForward runs the command in ARGV, and reads a large counter back.
	scriptForward = `local r=redis.call(unpack(ARGV)) if type(r)=='number' and math.abs(r)>=2^53 then ` +
		`if ARGV[1]=='hincrby' then return redis.call('HGET',KEYS[1],ARGV[3]) end ` +
		`if ARGV[1]:find('^[id][ne]cr') then return redis.call('GET',KEYS[1]) end end return r`
)

// source returns the Lua that op runs, or "" if it is of a kind that has none.
func (op *Op) source() string {
	switch op.kind {
	case opGetWithTTL:
		return scriptGetWithTTL
	case opPutIfEqual:
		return scriptPutIfEqual
	case opDeleteIfEqual:
		return scriptDeleteIfEqual
	case opIncrement:
		return scriptIncrement
	case opScript, opEval, opEvalRO:
		return op.extra.source
	}
	return ""
}

// nilUnlessKeysExist returns source as a replica must run it, on the same line numbers. A
// replica takes a key that has migrated for a missing one, and a script can turn that into
// any answer. Nil has the primary asked instead.
func nilUnlessKeysExist(source string) string {
	start := 0
	if strings.HasPrefix(source, "#!") {
		start = strings.IndexByte(source, '\n') + 1
	}
	return source[:start] + "if redis.call('EXISTS',unpack(KEYS))<#KEYS then return end " + source[start:]
}

// appendScript appends op as EVAL with the script's text, or as EVALSHA with its digest.
func appendScript(request []byte, op *Op, name, script string) []byte {
	switch op.kind {
	case opGetWithTTL:
		return beginScript(request, name, script, op.key, 0)
	case opPutIfEqual:
		request = beginScript(request, name, script, op.key, 2+expiryArgs(op.ttl))
		return appendExpiry(resp.AppendArg(resp.AppendArg(request, op.old), op.value), op.ttl)
	case opDeleteIfEqual:
		return resp.AppendArg(beginScript(request, name, script, op.key, 1), op.old)
	case opIncrement:
		return appendTTL(resp.AppendInt(beginScript(request, name, script, op.key, 2), op.by), op.ttl)
	case opEvalRO:
		name += "_ro"
	}
	keys := 1 + len(op.extra.moreKeys)
	request = resp.AppendInt(begin(request, name, script, 1+keys+op.extra.args), int64(keys))
	return append(resp.AppendArg(request, op.key), op.request...)
}

// beginScript appends the start of a script on one key that has n args.
func beginScript(request []byte, name, script, key string, n int) []byte {
	return resp.AppendArg(resp.AppendArg(begin(request, name, script, 2+n), "1"), key)
}
