package redisbatch

import (
	"bytes"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/redisbatch/redisbatch/internal/resp"
)

// Item is a value for [Client.PutMany] to store, as [Put] would.
type Item struct {
	Key   string
	Value []byte        // nil is the empty value
	TTL   time.Duration // 0 for no expiry; rounded up to whole milliseconds
}

// Op is one operation for [Client.Do], on one key or on keys of one slot. It may refer
// to the slices it was made from, so leave them alone until Do has returned.
//
// In every put, a ttl of 0 leaves the key without expiry. TTLs round up to
// whole milliseconds. The empty key is legal, and a nil value is the empty
// value. A negative ttl, a key or value above 512 MiB and the zero Op fail with
// [ErrInvalid].
type Op struct {
	key     string
	value   []byte // to store
	old     []byte // to compare with
	ttl     time.Duration
	by      int64
	request []byte   // of a prebuilt op
	extra   *opExtra // nil for most ops
	keyAt   int32    // where the key goes in the request of a Command
	kind    opKind
}

// opExtra holds what few ops have. Callers build ops by the thousand, so each
// field of Op itself shows in the time of a batch.
type opExtra struct {
	err      error    // what the op's constructor found wrong
	name     string   // of a refused Command, which has no request to read it from
	source   string   // of a Script or Eval
	args     int      // how many arguments its request has, after moreKeys
	moreKeys []string // of an Eval or Atomic, beside Op.key; nil if it has only that one
}

// Key returns the key that op is about, or the first if it has several.
func (op Op) Key() string { return op.key }

// keys yields every key of op, and may repeat one.
func (op *Op) keys(yield func(string) bool) {
	if yield(op.key) && op.extra != nil {
		slices.Values(op.extra.moreKeys)(yield)
	}
}

// Name returns the name of the function that made op, such as "PutIfAbsent". For
// a [Command] it returns the command's name in upper case, and for the zero Op "".
func (op Op) Name() string {
	name := kinds[op.kind].name
	switch {
	case op.extra != nil && op.extra.name != "":
		return strings.ToUpper(strings.Join(strings.Fields(op.extra.name), " "))
	case name == "Command" && op.request != nil:
		_, words := resp.CutArray(string(op.request[:op.keyAt]))
		if name, words = resp.CutArg(words); words != "" {
			subcommand, _ := resp.CutArg(words)
			name += " " + subcommand
		}
		return strings.ToUpper(name)
	}
	return name
}

// Get reads key: OK with its Value, or NotFound when the key is missing or does
// not hold a string.
func Get(key string) Op { return Op{kind: opGet, key: key} }

// GetWithTTL is [Get] that also reads the key's remaining life, in the same
// instant. It needs EVAL.
func GetWithTTL(key string) Op { return Op{kind: opGetWithTTL, key: key} }

// GetAndExpire is [Get] that also makes the key expire after ttl, which must be
// positive. That keeps a session alive while it is used. It counts as a write.
func GetAndExpire(key string, ttl time.Duration) Op {
	return Op{kind: opGetAndExpire, key: key, ttl: ttl}
}

// Exists is OK if key holds a value of any type, and otherwise NotFound.
func Exists(key string) Op { return Op{kind: opExists, key: key} }

// Put stores value under key, whatever the key held: OK.
func Put(key string, value []byte, ttl time.Duration) Op {
	return Op{kind: opPut, key: key, value: value, ttl: ttl}
}

// PutIfAbsent stores value if key is missing: OK, or else Conflict.
func PutIfAbsent(key string, value []byte, ttl time.Duration) Op {
	return Op{kind: opPutIfAbsent, key: key, value: value, ttl: ttl}
}

// PutIfPresent stores value if key exists: OK, or else NotFound.
func PutIfPresent(key string, value []byte, ttl time.Duration) Op {
	return Op{kind: opPutIfPresent, key: key, value: value, ttl: ttl}
}

// PutIfEqual stores value if key holds old: OK, NotFound when the key is
// missing, or Conflict when it holds anything else. It needs EVAL.
func PutIfEqual(key string, old, value []byte, ttl time.Duration) Op {
	return Op{kind: opPutIfEqual, key: key, old: old, value: value, ttl: ttl}
}

// Delete removes key with UNLINK: OK, or NotFound when it was missing.
func Delete(key string) Op { return Op{kind: opDelete, key: key} }

// DeleteIfEqual removes key if it holds old: OK, NotFound when the key is
// missing, or Conflict when it holds anything else. It needs EVAL.
func DeleteIfEqual(key string, old []byte) Op {
	return Op{kind: opDeleteIfEqual, key: key, old: old}
}

// Expire makes key expire after ttl, which must be positive: OK, or NotFound
// when the key is missing.
func Expire(key string, ttl time.Duration) Op { return Op{kind: opExpire, key: key, ttl: ttl} }

// Increment adds by to the integer at key, which is 0 if the key is missing: OK,
// with the new count as its Reply. A positive ttl is set in the same instant if
// the key has no expiry, and that needs EVAL.
func Increment(key string, by int64, ttl time.Duration) Op {
	return Op{kind: opIncrement, key: key, by: by, ttl: ttl}
}

// Atomic runs ops, whose keys must share a slot, as one MULTI/EXEC. Nothing else runs
// between them, but nothing is rolled back either. It is ordered with the call's other
// ops on each of its keys.
//
// It is OK if every op was answered, with NotFound and Conflict too; Failed if none
// ran; and Unknown if one was refused while others ran, or if the reply to a write
// is lost. [Result.Parts] tells what became of each. An Atomic that is empty, that
// holds another, or that is over several slots fails with [ErrInvalid]. While its slot
// is half moved, one with several keys may be Failed and [Retryable]. It is never split.
//
// A write that comes after an op that needs EVAL is itself sent inside a script,
// because Valkey 9.1 can otherwise lose it during an atomic slot migration.
func Atomic(ops ...Op) Op {
	op := Op{kind: opAtomicRead}
	if len(ops) == 0 {
		return refuse(op, errEmptyAtomic)
	}
	op.key = ops[0].key
	size := len(multiCommand) + len(execCommand)
	for i := range ops {
		part, row := &ops[i], &kinds[ops[i].kind]
		partSize, err := part.check()
		switch {
		case row.atomic:
			return refuse(op, errNestedAtomic)
		case err != nil:
			return refuse(op, err)
		case part.key != op.key && Slot(part.key) != Slot(op.key):
			return refuse(op, errAtomicKeys)
		case partSize > maxRequest-size:
			return refuse(op, errHugeRequest)
		case row.writes:
			op.kind = opAtomicWrite
		}
		size += partSize + commandOverhead
	}

	op.request = append(make([]byte, len(ops), len(ops)+size), multiCommand...)
	afterScript := false
	var moreKeys []string
	for i := range ops {
		start, row := len(op.request), &kinds[ops[i].kind]
		op.request = ops[i].encode(op.request)
		op.request[i] = byte(ops[i].kind)
		for key := range ops[i].keys {
			if key != op.key {
				moreKeys = append(moreKeys, key)
			}
		}
		switch {
		case ops[i].cheaper() != 0: // It has been written as EVAL.
			afterScript = true
		case afterScript && row.writes:
			args, rest := resp.CutArray(string(op.request[start:]))
			if args > maxScriptArgs {
				return refuse(op, errAfterScript)
			}
			op.request = append(beginScript(op.request[:start], "eval", scriptForward, ops[i].key, args), rest...)
		}
	}
	if moreKeys != nil {
		op.extra = &opExtra{moreKeys: moreKeys}
	}
	op.request = append(op.request, execCommand...)
	return op
}

// parts splits the request of an Atomic. It starts with a byte for the kind of each
// part, which saves an allocation. No kind is as large as the '*' that begins the commands.
func (op *Op) parts() (partKinds, commands []byte) {
	n := bytes.IndexByte(op.request, '*')
	return op.request[:n], op.request[n:]
}

const _ = '*' - numKinds // It does not compile if the kinds outgrow that.

// commandOverhead is about what a command takes beyond its key and values.
const commandOverhead = 32

// refuse returns an op that fails with err, and is never sent.
func refuse(op Op, err error) Op {
	op.request, op.extra = nil, &opExtra{err: err}
	return op
}

// refuseCommand is refuse for a Command, which keeps its name.
func refuseCommand(op Op, name string, err error) Op {
	op.extra = &opExtra{err: err, name: name}
	return op
}

// A server answers a request past these limits by hanging up, which would take
// the rest of the pipeline with it.
const (
	maxArgument = 512 << 20
	maxRequest  = 1 << 30 // of a Command, Script or Atomic
	maxArgs     = 1<<20 - 8
)

// maxScriptArgs is about the most that Lua can pass to a command.
const maxScriptArgs = 7900

func invalid(reason string) error { return fmt.Errorf("%w: %s", ErrInvalid, reason) }

var (
	errZeroOp       = invalid("the zero Op")
	errNegativeTTL  = invalid("negative TTL")
	errZeroTTL      = invalid("Expire and GetAndExpire need a positive TTL")
	errTooLarge     = invalid("key or value above 512 MiB")
	errHugeRequest  = invalid("a Command, Script or Atomic above 1 GiB, or with over a million arguments")
	errEmptyAtomic  = invalid("an Atomic is empty: it has no ops")
	errAfterScript  = invalid("a write that follows a script in an Atomic has over 7,900 arguments")
	errNestedAtomic = invalid("an Atomic is nested in another")
	errAtomicKeys   = invalid("the keys of an Atomic are in several slots: give them one hash tag")
)

// check returns the bytes of keys and values that op sends, or why it must not be sent.
func (op *Op) check() (size int, err error) {
	switch {
	case op.extra != nil && op.extra.err != nil:
		return 0, op.extra.err
	case op.kind == opNone:
		return 0, errZeroOp
	case op.ttl < 0:
		return 0, errNegativeTTL
	case op.ttl == 0 && kinds[op.kind].needsTTL:
		return 0, errZeroTTL
	case kinds[op.kind].prebuilt:
		return len(op.key) + len(op.request) + len(op.source()), nil
	case max(len(op.key), len(op.value), len(op.old)) > maxArgument:
		return 0, errTooLarge
	}
	return len(op.key) + len(op.value) + len(op.old), nil
}
