package redisbatch

import (
	"fmt"
	"time"
)

// Item is a value for [Client.PutMany] to store, as [Put] would.
type Item struct {
	Key   string
	Value []byte        // nil is the empty value
	TTL   time.Duration // 0 for no expiry; rounded up to whole milliseconds
}

// Op is one operation on one key, for [Client.Do]. It refers to the slices it
// was made from and does not copy them.
//
// In every put, a ttl of 0 leaves the key without expiry. TTLs round up to
// whole milliseconds. The empty key is legal, and a nil value is the empty
// value. A negative ttl, a key or value above 512 MiB and the zero Op fail with
// [ErrInvalid].
type Op struct {
	key        string
	value, old []byte
	ttl        time.Duration
	kind       opKind
}

type opKind uint8

const (
	opNone opKind = iota
	opGet
	opGetWithTTL
	opPut // this and every kind below it writes
	opPutIfAbsent
	opPutIfPresent
	opPutIfEqual
	opDelete
	opDeleteIfEqual
	opExpire
)

func (k opKind) writes() bool { return k >= opPut }

// Get reads key: OK with its Value, or NotFound when the key is missing or does
// not hold a string.
func Get(key string) Op { return Op{kind: opGet, key: key} }

// GetWithTTL is [Get] that also reads the key's remaining life, in the same
// instant. It needs EVAL.
func GetWithTTL(key string) Op { return Op{kind: opGetWithTTL, key: key} }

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

// maxArgument is the server's limit. It answers a longer argument by hanging
// up, which would take the rest of the pipeline with it.
const maxArgument = 512 << 20

var (
	errZeroOp      = fmt.Errorf("%w: the zero Op", ErrInvalid)
	errNegativeTTL = fmt.Errorf("%w: negative TTL", ErrInvalid)
	errZeroExpire  = fmt.Errorf("%w: Expire needs a positive TTL", ErrInvalid)
	errTooLarge    = fmt.Errorf("%w: key or value above 512 MiB", ErrInvalid)
)

func (op *Op) validate() error {
	switch {
	case op.kind == opNone:
		return errZeroOp
	case op.ttl < 0:
		return errNegativeTTL
	case op.ttl == 0 && op.kind == opExpire:
		return errZeroExpire
	case max(len(op.key), len(op.value), len(op.old)) > maxArgument:
		return errTooLarge
	}
	return nil
}

// input presents any method's argument as ops, without copying it. Only the
// caller's goroutine reads it, so the caller has it back at the return.
type input struct {
	len   int
	kind  opKind // of keys or items
	keys  []string
	items []Item
	ops   []Op
}

// at returns op i, which it may build in scratch.
func (in *input) at(i int, scratch *Op) *Op {
	switch {
	case in.keys != nil:
		scratch.kind, scratch.key = in.kind, in.keys[i]
	case in.items != nil:
		item := &in.items[i]
		scratch.kind, scratch.key, scratch.value, scratch.ttl = in.kind, item.Key, item.Value, item.TTL
	default:
		return &in.ops[i]
	}
	return scratch
}

func (in *input) key(i int) string {
	switch {
	case in.keys != nil:
		return in.keys[i]
	case in.items != nil:
		return in.items[i].Key
	}
	return in.ops[i].key
}
