package redisbatch

import (
	"time"

	"github.com/redisbatch/redisbatch/internal/wire"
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
type Op struct{ op wire.Op }

// Key returns the key that op is about, or the first if it has several.
func (op Op) Key() string { return op.op.Key }

// Name returns the name of the function that made op, such as "PutIfAbsent". For
// a [Command] it returns the command's name in upper case, and for the zero Op "".
func (op Op) Name() string { return op.op.Name() }

// Get reads key: OK with its Value, or NotFound when the key is missing or does
// not hold a string.
func Get(key string) Op { return Op{wire.Op{Kind: wire.Get, Key: key}} }

// GetWithTTL is [Get] that also reads the key's remaining life, in the same
// instant. It needs EVAL.
func GetWithTTL(key string) Op { return Op{wire.Op{Kind: wire.GetWithTTL, Key: key}} }

// GetAndExpire is [Get] that also makes the key expire after ttl, which must be
// positive. That keeps a session alive while it is used. It counts as a write.
func GetAndExpire(key string, ttl time.Duration) Op {
	return Op{wire.Op{Kind: wire.GetAndExpire, Key: key, TTL: ttl}}
}

// Exists is OK if key holds a value of any type, and otherwise NotFound.
func Exists(key string) Op { return Op{wire.Op{Kind: wire.Exists, Key: key}} }

// Put stores value under key, whatever the key held: OK.
func Put(key string, value []byte, ttl time.Duration) Op {
	return Op{wire.Op{Kind: wire.Put, Key: key, Payload: value, TTL: ttl}}
}

// PutIfAbsent stores value if key is missing: OK, or else Conflict.
func PutIfAbsent(key string, value []byte, ttl time.Duration) Op {
	return Op{wire.Op{Kind: wire.PutIfAbsent, Key: key, Payload: value, TTL: ttl}}
}

// PutIfPresent stores value if key exists: OK, or else NotFound.
func PutIfPresent(key string, value []byte, ttl time.Duration) Op {
	return Op{wire.Op{Kind: wire.PutIfPresent, Key: key, Payload: value, TTL: ttl}}
}

// PutIfEqual stores value if key holds old: OK, NotFound when the key is
// missing, or Conflict when it holds anything else. It needs EVAL.
func PutIfEqual(key string, old, value []byte, ttl time.Duration) Op {
	return Op{wire.Op{Kind: wire.PutIfEqual, Key: key, Old: old, Payload: value, TTL: ttl}}
}

// Delete removes key with UNLINK: OK, or NotFound when it was missing.
func Delete(key string) Op { return Op{wire.Op{Kind: wire.Delete, Key: key}} }

// DeleteIfEqual removes key if it holds old: OK, NotFound when the key is
// missing, or Conflict when it holds anything else. It needs EVAL.
func DeleteIfEqual(key string, old []byte) Op {
	return Op{wire.Op{Kind: wire.DeleteIfEqual, Key: key, Old: old}}
}

// Expire makes key expire after ttl, which must be positive: OK, or NotFound
// when the key is missing.
func Expire(key string, ttl time.Duration) Op {
	return Op{wire.Op{Kind: wire.Expire, Key: key, TTL: ttl}}
}

// Increment adds by to the integer at key, which is 0 if the key is missing: OK,
// with the new count as its Reply. A positive ttl is set in the same instant if
// the key has no expiry, and that needs EVAL.
func Increment(key string, by int64, ttl time.Duration) Op {
	return Op{wire.Op{Kind: wire.Increment, Key: key, By: by, TTL: ttl}}
}

// Command is a command whose first argument is its key: OK with its Reply, or
// NotFound if the reply is nil. name is in any letter case, and may hold a
// subcommand, as in "MEMORY USAGE".
//
// Well-known read-only commands are reads: they are retried, and may go to
// replicas. Every other command is a write, and is sent at most once. On a cluster, any
// further keys among args must be in the slot of key. The server's own commands, such as
// RENAME, are ordered with the call's other ops on those keys too; a module's are not.
//
// args are strings, byte slices, integers, floats, bools, [time.Time] values and
// values of an [encoding.BinaryMarshaler]. They are sent as go-redis sends them, and
// are copied. A slice of these gives its elements, and a map with string keys gives
// each key and its value, in no fixed order. Any other type fails with [ErrInvalid].
// So does a command that blocks, that changes the state of its connection, or that is
// about the whole server.
func Command(name, key string, args ...any) Op { return Op{wire.NewCommand(name, key, args)} }

// Script runs Lua source, with key as KEYS[1] and args, which are as for
// [Command], as ARGV. It is OK with its Reply, or NotFound if the reply is nil. The
// script must touch no other key: [Eval] takes several.
//
// It needs EVAL. If EVALSHA is allowed too, the Client uses that where it can. A Script
// counts as a write. One that raises or returns an error keeps what it wrote before, so
// its status is then Unknown. The error keeps the words that are in source, and hides
// those that may be data.
func Script(source, key string, args ...any) Op {
	return Op{wire.NewScript(wire.Script, source, []string{key}, args)}
}

// Eval is [Script] with keys as KEYS. There must be at least one, and on a cluster they must
// share a slot, as keys with one hash tag do; otherwise it fails with [ErrInvalid]. It is
// ordered with the call's other ops on each of them.
//
// The script must touch no other key. One that it names by itself, or takes from ARGV,
// can be written to the wrong node while the slot migrates. While a slot is half
// moved, an Eval of several keys may be Failed and [Retryable]. It is never split.
func Eval(source string, keys []string, args ...any) Op {
	return Op{wire.NewScript(wire.Eval, source, keys, args)}
}

// EvalRO is [Eval] for a script that only reads, which the server enforces. It is a
// read: it is retried, and may go to a replica that holds all of its keys. It needs
// EVAL_RO, which Redis has from 7.0 on.
func EvalRO(source string, keys []string, args ...any) Op {
	return Op{wire.NewScript(wire.EvalRO, source, keys, args)}
}

// Atomic runs ops as one MULTI/EXEC. On a cluster, their keys must share a slot. Nothing else
// runs between them, but nothing is rolled back either. It is ordered with the call's other
// ops on each of its keys.
//
// It is OK if every op was answered, with NotFound and Conflict too; Failed if none
// ran; and Unknown if one was refused while others ran, or if the reply to a write
// is lost. [Result.Parts] tells what became of each. An Atomic that is empty, that holds
// another, or that is over several slots of a cluster fails with [ErrInvalid]. While its slot
// is half moved, one with several keys may be Failed and [Retryable]. It is never split.
//
// A Client's first Atomic on a node takes one more round trip, to learn that the node allows
// MULTI. If it does not, no part runs.
func Atomic(ops ...Op) Op {
	var b wire.AtomicBuilder
	for i := range ops {
		b.Measure(&ops[i].op)
	}
	for i := range ops {
		b.Add(&ops[i].op)
	}
	return Op{b.Op()}
}
