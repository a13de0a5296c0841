package redisbatch

import (
	"math"
	"strconv"
	"time"

	"github.com/redisbatch/redisbatch/internal/errorreply"
	"github.com/redisbatch/redisbatch/internal/resp"
)

type opKind uint8

const (
	opNone opKind = iota
	opGet
	opGetWithTTL
	opGetAndExpire
	opExists
	opPut
	opPutIfAbsent
	opPutIfPresent
	opPutIfEqual
	opDelete
	opDeleteIfEqual
	opExpire
	opIncrement
	opReadCommand
	opCursorCommand
	opWriteCommand
	opScript
	opEval
	opEvalRO
	opAtomicRead
	opAtomicWrite
	numKinds
)

// A kindRow is all that the engine knows of one kind of op.
type kindRow struct {
	name        string
	writes      bool   // it is sent at most once
	needsTTL    bool   // a positive one
	group       string // the command that carries several on one slot, if they have no TTL
	primaryOnly bool   // a read that no replica may take
	stringsOnly bool   // a key of another type is NotFound, as it is to MGET
	prebuilt    bool   // its constructor has built Op.request
	atomic      bool   // it is a MULTI, its parts and an EXEC, and has no decode of its own

	// encode appends the op's command.
	encode func(request []byte, op Op) []byte
	// decode turns a reply that is no error into the result, and reports whether it fits.
	decode func(reply []resp.Value, to *Result, arena *replyArena) bool
	// noEffect reports whether an error reply to a write proves that it changed nothing.
	noEffect func(reply string) bool
}

// kinds has a row for each kind of op. A value and its TTL always share a command.
// MSETEX would do that for a whole slot, but loses acknowledged writes during an
// atomic slot migration. Deletes are not grouped, as the reply would be only a count.
var kinds = [numKinds]kindRow{
	opGet:           {name: "Get", group: "mget", stringsOnly: true, encode: onKey("get"), decode: decodeValue},
	opGetWithTTL:    {name: "GetWithTTL", encode: encodeGetWithTTL, decode: decodeTTLAndValue},
	opExists:        {name: "Exists", encode: onKey("exists"), decode: decodeCount},
	opReadCommand:   {name: "Command", prebuilt: true, encode: encodeCommand, decode: decodeReply},
	opCursorCommand: {name: "Command", prebuilt: true, primaryOnly: true, encode: encodeCommand, decode: decodeReply},
	opEvalRO:        {name: "EvalRO", prebuilt: true, encode: encodeCommand, decode: decodeReply},
	opAtomicRead:    {name: "Atomic", prebuilt: true, atomic: true, primaryOnly: true, encode: encodeAtomic},

	opGetAndExpire: {
		name: "GetAndExpire", writes: true, needsTTL: true, stringsOnly: true,
		encode: encodeGetAndExpire, decode: decodeValue, noEffect: errorreply.NoEffect,
	},
	opPut:           {name: "Put", writes: true, group: "mset", encode: set(""), decode: decodeOK(Unknown), noEffect: errorreply.NoEffect},
	opPutIfAbsent:   {name: "PutIfAbsent", writes: true, encode: set("nx"), decode: decodeOK(Conflict), noEffect: errorreply.NoEffect},
	opPutIfPresent:  {name: "PutIfPresent", writes: true, encode: set("xx"), decode: decodeOK(NotFound), noEffect: errorreply.NoEffect},
	opPutIfEqual:    {name: "PutIfEqual", writes: true, encode: encodePutIfEqual, decode: decodeCount, noEffect: stoppedBeforeWrite},
	opDelete:        {name: "Delete", writes: true, encode: onKey("unlink"), decode: decodeCount, noEffect: errorreply.NoEffect},
	opDeleteIfEqual: {name: "DeleteIfEqual", writes: true, encode: encodeDeleteIfEqual, decode: decodeCount, noEffect: stoppedBeforeWrite},
	opExpire:        {name: "Expire", writes: true, needsTTL: true, encode: encodeExpire, decode: decodeCount, noEffect: errorreply.NoEffect},
	opIncrement:     {name: "Increment", writes: true, encode: encodeIncrement, decode: decodeInteger, noEffect: errorreply.NoEffect},
	opWriteCommand:  {name: "Command", writes: true, prebuilt: true, encode: encodeCommand, decode: decodeReply, noEffect: errorreply.NoEffect},
	opScript:        {name: "Script", writes: true, prebuilt: true, encode: encodeCommand, decode: decodeReply, noEffect: errorreply.ScriptNotRun},
	opEval:          {name: "Eval", writes: true, prebuilt: true, encode: encodeCommand, decode: decodeReply, noEffect: errorreply.ScriptNotRun},
	opAtomicWrite:   {name: "Atomic", writes: true, prebuilt: true, atomic: true, encode: encodeAtomic, noEffect: errorreply.NoEffect},
}

// The scripts touch one declared key. They read with MGET, which takes a key of
// another type for a missing one; catching GET's error would also hide an ACL denial.
// The conditional ones answer 1 for OK, 0 for NotFound and -1 for Conflict. The
// counter is read back as a string, because Lua's numbers round large integers.
//
// They are sent whole with EVAL, since EVALSHA can meet NOSCRIPT on every node
// that a redirect leads to.
const (
	scriptRead          = `local v=redis.call('MGET',KEYS[1])[1] `
	scriptCompare       = scriptRead + `if v~=ARGV[1] then return 0-redis.call('EXISTS',KEYS[1]) end `
	scriptGetWithTTL    = scriptRead + `if v then return {redis.call('PTTL',KEYS[1]),v} end`
	scriptPutIfEqual    = scriptCompare + `redis.call('SET',KEYS[1],unpack(ARGV,2)) return 1`
	scriptDeleteIfEqual = scriptCompare + `return redis.call('UNLINK',KEYS[1])`
	scriptIncrement     = `local t=redis.call('PTTL',KEYS[1]) redis.call('INCRBY',KEYS[1],ARGV[1]) ` +
		`if t<0 then redis.call('PEXPIRE',KEYS[1],ARGV[2]) end return redis.call('GET',KEYS[1])`

	// scriptForward runs the command in ARGV, and reads a large counter back.
	scriptForward = `local r=redis.call(unpack(ARGV)) if type(r)=='number' and math.abs(r)>=2^53 then ` +
		`if ARGV[1]=='hincrby' then return redis.call('HGET',KEYS[1],ARGV[3]) end ` +
		`if ARGV[1]:find('^[id][ne]cr') then return redis.call('GET',KEYS[1]) end end return r`
)

// stoppedBeforeWrite is the rule for a script that writes last.
func stoppedBeforeWrite(reply string) bool {
	return errorreply.NoEffect(reply) || errorreply.FromScript(reply)
}

// begin appends the start of a command that has n more args after its key.
func begin(request []byte, name, key string, n int) []byte {
	return resp.AppendArg(resp.AppendArg(resp.AppendArray(request, 2+n), name), key)
}

// beginScript is begin for a script on one key.
func beginScript(request []byte, source, key string, n int) []byte {
	return resp.AppendArg(resp.AppendArg(begin(request, "eval", source, 2+n), "1"), key)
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

func onKey(name string) func([]byte, Op) []byte {
	head := resp.AppendArg(resp.AppendArray(nil, 2), name)
	return func(request []byte, op Op) []byte { return resp.AppendArg(append(request, head...), op.key) }
}

func set(condition string) func([]byte, Op) []byte {
	return func(request []byte, op Op) []byte {
		request = begin(request, "set", op.key, 1+min(len(condition), 1)+expiryArgs(op.ttl))
		request = resp.AppendArg(request, op.value)
		if condition != "" {
			request = resp.AppendArg(request, condition)
		}
		return appendExpiry(request, op.ttl)
	}
}

func encodeGetWithTTL(request []byte, op Op) []byte {
	return beginScript(request, scriptGetWithTTL, op.key, 0)
}

func encodeGetAndExpire(request []byte, op Op) []byte {
	return appendExpiry(begin(request, "getex", op.key, 2), op.ttl)
}

func encodePutIfEqual(request []byte, op Op) []byte {
	request = beginScript(request, scriptPutIfEqual, op.key, 2+expiryArgs(op.ttl))
	return appendExpiry(resp.AppendArg(resp.AppendArg(request, op.old), op.value), op.ttl)
}

func encodeDeleteIfEqual(request []byte, op Op) []byte {
	return resp.AppendArg(beginScript(request, scriptDeleteIfEqual, op.key, 1), op.old)
}

func encodeExpire(request []byte, op Op) []byte {
	return appendTTL(begin(request, "pexpire", op.key, 1), op.ttl)
}

func encodeIncrement(request []byte, op Op) []byte {
	if op.ttl == 0 {
		return resp.AppendInt(begin(request, "incrby", op.key, 1), op.by)
	}
	return appendTTL(resp.AppendInt(beginScript(request, scriptIncrement, op.key, 2), op.by), op.ttl)
}

func encodeAtomic(request []byte, op Op) []byte { return append(request, op.request...) }

func encodeCommand(request []byte, op Op) []byte {
	request = resp.AppendArg(append(request, op.request[:op.keyAt]...), op.key)
	return append(request, op.request[op.keyAt:]...)
}

func decodeValue(reply []resp.Value, to *Result, _ *replyArena) bool {
	switch reply[0].Kind {
	case resp.String:
		to.Status, to.Value = OK, reply[0].Data
	case resp.Null:
		to.Status = NotFound
	default:
		return false
	}
	return true
}

func decodeTTLAndValue(reply []resp.Value, to *Result, _ *replyArena) bool {
	if reply[0].Kind == resp.Null {
		to.Status = NotFound
		return true
	}
	if len(reply) != 3 || reply[1].Kind != resp.Number || reply[2].Kind != resp.String {
		return false
	}
	ms, err := strconv.ParseInt(string(reply[1].Data), 10, 64)
	if err != nil {
		return false
	}
	to.Status, to.Value = OK, reply[2].Data
	if ms != -1 { // -1 is no expiry
		to.TTL = time.Duration(min(max(ms, 1), math.MaxInt64/int64(time.Millisecond))) * time.Millisecond
	}
	return true
}

// decodeOK is for a SET. onNull is what a nil reply means, or Unknown if none may come.
func decodeOK(onNull Status) func([]resp.Value, *Result, *replyArena) bool {
	return func(reply []resp.Value, to *Result, _ *replyArena) bool {
		if reply[0].Kind == resp.Status && string(reply[0].Data) == "OK" {
			to.Status = OK
		} else if reply[0].Kind == resp.Null {
			to.Status = onNull
		}
		return to.Status != Unknown
	}
}

func decodeCount(reply []resp.Value, to *Result, _ *replyArena) bool {
	if reply[0].Kind != resp.Number {
		return false
	}
	switch string(reply[0].Data) {
	case "1":
		to.Status = OK
	case "0":
		to.Status = NotFound
	case "-1":
		to.Status = Conflict
	}
	return to.Status != Unknown
}

func decodeInteger(reply []resp.Value, to *Result, arena *replyArena) bool {
	if _, err := strconv.ParseInt(string(reply[0].Data), 10, 64); err != nil {
		return false
	}
	to.Status = OK
	to.Reply, _ = arena.build(reply)
	return true
}

func decodeReply(reply []resp.Value, to *Result, arena *replyArena) bool {
	to.Status = OK
	switch reply[0].Kind {
	case resp.Null:
		to.Status = NotFound
	case resp.String:
		to.Value = reply[0].Data
	}
	to.Reply, _ = arena.build(reply)
	return true
}
