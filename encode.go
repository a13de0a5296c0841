package redisbatch

import (
	"strconv"
	"time"
	"unsafe"
)

// The scripts touch one declared key and write last, so one that raises an
// error has had no effect. They read with MGET, which takes a key of another
// type for a missing one; catching GET's error would also hide an ACL denial.
// The conditional ones answer 1 for OK, 0 for NotFound and -1 for Conflict.
//
// They are sent whole with EVAL, since EVALSHA can meet NOSCRIPT on every node
// that a redirect leads to.
const (
	scriptRead          = `local v=redis.call('MGET',KEYS[1])[1] `
	scriptCompare       = scriptRead + `if v~=ARGV[1] then return 0-redis.call('EXISTS',KEYS[1]) end `
	scriptGetWithTTL    = scriptRead + `if v then return {redis.call('PTTL',KEYS[1]),v} end`
	scriptPutIfEqual    = scriptCompare + `redis.call('SET',KEYS[1],unpack(ARGV,2)) return 1`
	scriptDeleteIfEqual = scriptCompare + `return redis.call('UNLINK',KEYS[1])`
)

// encode writes one command for each group into k.
func (c *call) encode(k *chunk, groups []group) {
	k.copyValues = c.ctx.Done() != nil

	// On a READONLY connection, a primary that has just been demoted would go on
	// answering reads instead of redirecting them.
	insistOnPrimary := !k.replica && c.client.topology.readOnlyClient()
	if insistOnPrimary {
		k.addPrelude("readwrite")
	}
	var scratch Op
	for g := range groups {
		if members := &groups[g].items; members.len > 1 {
			c.encodeGroup(k, members)
			continue
		}
		i := groups[g].items.head
		item := &c.items[i]
		item.grouped = false
		if item.asking {
			k.addPrelude("asking")
		}
		k.items = append(k.items, i)
		k.endCommand(k.addOp(c.in.at(i, &scratch)))
	}
	if insistOnPrimary {
		k.addPrelude("readonly")
	}
}

func (c *call) encodeGroup(k *chunk, members *queue) {
	name, shape := "mget", shapeValues
	if c.items[members.head].kind == opPut {
		name, shape = "mset", shapeStatus
	}
	k.words = append(k.words, name)
	var scratch Op
	for members.len > 0 {
		i := c.pop(members)
		c.items[i].grouped = true
		k.items = append(k.items, i)
		op := c.in.at(i, &scratch)
		k.words = append(k.words, op.key)
		if op.kind == opPut {
			k.words = append(k.words, k.hold(op.value))
		}
	}
	k.endCommand(shape)
}

// addPrelude adds a command that only sets a flag on the connection.
func (k *chunk) addPrelude(name string) {
	k.words = append(k.words, name)
	k.endCommand(shapeIgnored)
}

// addOp adds the words of op's own command, and returns the shape of its reply.
// A value and its TTL always share a command. MSETEX would do that for a whole
// slot, but loses acknowledged writes during an atomic slot migration.
func (k *chunk) addOp(op *Op) replyShape {
	shape := shapeStatus
	switch op.kind {
	case opGet:
		k.words = append(k.words, "get", op.key)
		return shapeValue
	case opGetWithTTL:
		k.words = append(k.words, "eval", scriptGetWithTTL, "1", op.key)
		return shapeTTLAndValue
	case opDelete:
		k.words = append(k.words, "unlink", op.key)
		return shapeNumber
	case opDeleteIfEqual:
		k.words = append(k.words, "eval", scriptDeleteIfEqual, "1", op.key, k.hold(op.old))
		return shapeNumber
	case opExpire:
		k.words = append(k.words, "pexpire", op.key, k.milliseconds(op.ttl))
		return shapeNumber
	case opPutIfEqual:
		k.words = append(k.words, "eval", scriptPutIfEqual, "1", op.key, k.hold(op.old), k.hold(op.value))
		shape = shapeNumber
	case opPutIfAbsent:
		k.words = append(k.words, "set", op.key, k.hold(op.value), "nx")
		shape = shapeStatusOrTaken
	case opPutIfPresent:
		k.words = append(k.words, "set", op.key, k.hold(op.value), "xx")
	default:
		k.words = append(k.words, "set", op.key, k.hold(op.value))
	}
	if op.ttl > 0 {
		k.words = append(k.words, "px", k.milliseconds(op.ttl))
	}
	return shape
}

// hold returns value as a word that stays the same for as long as k may be
// sent. If the call can return before that, the word is a copy.
func (k *chunk) hold(value []byte) string {
	if k.copyValues {
		start := len(k.arena)
		k.arena = append(k.arena, value...)
		value = k.arena[start:]
	}
	return view(value)
}

// milliseconds returns ttl, which is positive, rounded up.
func (k *chunk) milliseconds(ttl time.Duration) string {
	if ttl != k.lastTTL {
		start := len(k.arena)
		k.arena = strconv.AppendInt(k.arena, int64((ttl-1)/time.Millisecond+1), 10)
		k.lastTTL, k.lastTTLWord = ttl, view(k.arena[start:])
	}
	return k.lastTTLWord
}

// view returns b as a string without copying it, because go-redis allocates for
// a []byte argument and not for a *string. It is the package's only use of unsafe.
func view(b []byte) string { return unsafe.String(unsafe.SliceData(b), len(b)) }
