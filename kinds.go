package redisbatch

import (
	"math"
	"strconv"
	"time"

	"github.com/redisbatch/redisbatch/internal/dialect"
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

// A kindRow is all that the engine knows of one kind of op, apart from how [Op.encode] writes it.
type kindRow struct {
	name        string
	writes      bool   // it is sent at most once
	repeatable  bool   // a write that does no harm if it runs twice
	needsTTL    bool   // a positive one
	group       string // the command that carries several on one slot, if they have no TTL
	primaryOnly bool   // a read that no replica may take
	stringsOnly bool   // a key of another type is NotFound, as it is to MGET
	prebuilt    bool   // its constructor has built Op.request
	atomic      bool   // it is a MULTI, its parts and an EXEC, and has no decode of its own

	cheaper spelling // what can take the place of its EVAL

	// decode turns a reply that is no error into the result, and reports whether it fits.
	decode func(reply []resp.Value, to *Result) bool
	// noEffect reports whether an error reply to a write proves that it changed nothing.
	noEffect func(reply string) bool
}

// kinds has a row for each kind of op. A value and its TTL always share a command.
// MSETEX would do that for a whole slot, but loses acknowledged writes during an
// atomic slot migration. Deletes are not grouped, as the reply would be only a count.
var kinds = [numKinds]kindRow{
	opGet:           {name: "Get", group: "mget", stringsOnly: true, decode: decodeValue},
	opGetWithTTL:    {name: "GetWithTTL", group: "multi", cheaper: dialect.Multi | dialect.EvalSHA, decode: decodeTTLAndValue},
	opExists:        {name: "Exists", decode: decodeCount},
	opReadCommand:   {name: "Command", prebuilt: true, decode: decodeReply},
	opCursorCommand: {name: "Command", prebuilt: true, primaryOnly: true, decode: decodeReply},
	opEvalRO:        {name: "EvalRO", prebuilt: true, cheaper: dialect.EvalSHARO, decode: decodeReply},
	opAtomicRead:    {name: "Atomic", prebuilt: true, atomic: true, primaryOnly: true},

	opGetAndExpire: {
		name: "GetAndExpire", writes: true, repeatable: true, needsTTL: true, stringsOnly: true,
		decode: decodeValue, noEffect: errorreply.NoEffect,
	},
	opPut: {
		name: "Put", writes: true, repeatable: true, group: "mset",
		decode: decodeOK(Unknown), noEffect: errorreply.NoEffect,
	},
	opPutIfAbsent: {
		name: "PutIfAbsent", writes: true,
		decode: decodeOK(Conflict), noEffect: errorreply.NoEffect,
	},
	opPutIfPresent: {
		name: "PutIfPresent", writes: true, repeatable: true,
		decode: decodeOK(NotFound), noEffect: errorreply.NoEffect,
	},
	opPutIfEqual: {
		name: "PutIfEqual", writes: true, cheaper: dialect.SetIfEq | dialect.EvalSHA,
		decode: decodeCount, noEffect: stoppedBeforeWrite,
	},
	opDelete: {
		name: "Delete", writes: true, repeatable: true,
		decode: decodeCount, noEffect: errorreply.NoEffect,
	},
	opDeleteIfEqual: {
		name: "DeleteIfEqual", writes: true, cheaper: deleteIf | dialect.EvalSHA,
		decode: decodeCount, noEffect: stoppedBeforeWrite,
	},
	opExpire: {
		name: "Expire", writes: true, repeatable: true, needsTTL: true,
		decode: decodeCount, noEffect: errorreply.NoEffect,
	},
	opIncrement: {
		name: "Increment", writes: true, cheaper: dialect.IncrEx | dialect.EvalSHA,
		decode: decodeInteger, noEffect: errorreply.NoEffect,
	},
	opWriteCommand: {
		name: "Command", writes: true, prebuilt: true,
		decode: decodeReply, noEffect: errorreply.NoEffect,
	},
	opScript: {
		name: "Script", writes: true, prebuilt: true, cheaper: dialect.EvalSHA,
		decode: decodeReply, noEffect: errorreply.ScriptNotRun,
	},
	opEval: {
		name: "Eval", writes: true, prebuilt: true, cheaper: dialect.EvalSHA,
		decode: decodeReply, noEffect: errorreply.ScriptNotRun,
	},
	opAtomicWrite: {
		name: "Atomic", writes: true, prebuilt: true, atomic: true,
		noEffect: errorreply.NoEffect,
	},
}

// stoppedBeforeWrite is the rule for a script that writes last.
func stoppedBeforeWrite(reply string) bool {
	return errorreply.NoEffect(reply) || errorreply.FromScript(reply)
}

func decodeValue(reply []resp.Value, to *Result) bool {
	switch reply[0].Kind {
	case resp.String:
		setText(to, reply[0].Data)
	case resp.Null:
		to.Status = NotFound
	default:
		return false
	}
	return true
}

func decodeTTLAndValue(reply []resp.Value, to *Result) bool {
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
	setText(to, reply[2].Data)
	if ms != -1 { // -1 is no expiry
		to.TTL = time.Duration(min(max(ms, 1), math.MaxInt64/int64(time.Millisecond))) * time.Millisecond
	}
	return true
}

// decodeOK is for a SET. onNull is what a nil reply means, or Unknown if none may come.
func decodeOK(onNull Status) func([]resp.Value, *Result) bool {
	return func(reply []resp.Value, to *Result) bool {
		if reply[0].Kind == resp.Status && string(reply[0].Data) == "OK" {
			to.Status = OK
		} else if reply[0].Kind == resp.Null {
			to.Status = onNull
		}
		return to.Status != Unknown
	}
}

func decodeCount(reply []resp.Value, to *Result) bool {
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

func decodeInteger(reply []resp.Value, to *Result) bool {
	if _, err := strconv.ParseInt(string(reply[0].Data), 10, 64); err != nil {
		return false
	}
	setText(to, reply[0].Data)
	return true
}

func decodeReply(reply []resp.Value, to *Result) bool {
	to.Reply, _ = buildReply(reply)
	to.Status, to.Value = OK, to.Reply.Bytes()
	if reply[0].Kind == resp.Null {
		to.Status = NotFound
	}
	return true
}
