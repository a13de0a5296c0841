package redisbatch

import (
	"bytes"
	"fmt"
	"reflect"
	"strconv"
	"strings"

	"github.com/redisbatch/redisbatch/internal/resp"
)

// Command is any command whose first argument is its key: OK with its Reply, or
// NotFound if the reply is nil. name is in any letter case, and may hold a
// subcommand, as in "MEMORY USAGE".
//
// Well-known read-only commands are reads: they are retried, and may go to
// replicas. Every other command is a write, and is sent at most once. Any further
// keys among args must be in the slot of key, and are not ordered with the call's
// other ops on them.
//
// args are strings, byte slices, integers, floats and bools, spelled as go-redis
// spells them, and are copied. Any other type fails with [ErrInvalid]. So does a
// command that blocks, that changes the state of its connection, or that is about
// the whole server.
func Command(name, key string, args ...any) Op {
	op := Op{kind: opWriteCommand, key: key}
	var buffer [32]byte
	lower, words := appendName(buffer[:0], name)
	if words != 1 && words != 2 {
		return refuseCommand(op, name, errCommandName)
	}
	first, second := lower, []byte(nil)
	if words == 2 {
		first, second, _ = bytes.Cut(lower, []byte(" "))
	}
	if kind, reads := readCommands[string(lower)]; reads {
		op.kind = kind
	} else if reason := refusedCommands[string(first)]; reason != "" {
		return refuseCommand(op, name, invalid(strings.ToUpper(string(first))+" "+reason))
	}

	size, err := sizeOf(key, args)
	if err != nil {
		return refuseCommand(op, name, err)
	}
	request := resp.AppendArg(resp.AppendArray(make([]byte, 0, size+len(lower)+10*words), 1+words+len(args)), first)
	if words == 2 {
		request = resp.AppendArg(request, second)
	}
	op.keyAt, op.request = int32(len(request)), appendArgs(request, args)
	return op
}

var errCommandName = invalid("a command's name must be one word, or two with a subcommand")

// appendName appends name in lower case, with one space between its words, and
// counts those. A name with a control character has none.
func appendName(to []byte, name string) (_ []byte, words int) {
	for i := range len(name) {
		c := name[i]
		switch {
		case c == ' ':
			continue
		case c < ' ':
			return nil, 0
		case 'A' <= c && c <= 'Z':
			c += 'a' - 'A'
		}
		if i == 0 || name[i-1] == ' ' {
			if words++; words > 1 {
				to = append(to, ' ')
			}
		}
		to = append(to, c)
	}
	return to, words
}

// sizeOf checks the key and args of a command, and returns about how many bytes the args take.
func sizeOf(key string, args []any) (int, error) {
	const number = 8
	size, longest := int64(0), len(key)
	for i, arg := range args {
		length := number
		switch arg := arg.(type) {
		case string:
			length = len(arg)
		case []byte:
			length = len(arg)
		case int, int8, int16, int32, int64, uint, uint8, uint16, uint32, uint64, float32, float64, bool:
		default:
			return 0, invalid(fmt.Sprintf("argument %d has type %v: pass a string, []byte, integer, float or bool", i+1, reflect.TypeOf(arg)))
		}
		size, longest = size+int64(resp.ArgSize(length)), max(longest, length)
	}
	switch {
	case longest > maxArgument:
		return 0, errTooLarge
	case size+int64(len(key)) > maxRequest || len(args) > maxArgs:
		return 0, errHugeRequest
	}
	return int(size), nil
}

// appendArgs appends args, which sizeOf has checked.
func appendArgs(request []byte, args []any) []byte {
	var digits [32]byte
	for _, arg := range args {
		text := digits[:0]
		switch value := arg.(type) {
		case string:
			request = resp.AppendArg(request, value)
			continue
		case []byte:
			text = value
		case bool:
			text = append(text, '0')
			if value {
				text[0] = '1'
			}
		case int, int8, int16, int32, int64:
			text = strconv.AppendInt(text, reflect.ValueOf(arg).Int(), 10)
		case float32, float64:
			text = strconv.AppendFloat(text, reflect.ValueOf(arg).Float(), 'f', -1, 64)
		default:
			text = strconv.AppendUint(text, reflect.ValueOf(arg).Uint(), 10)
		}
		request = resp.AppendArg(request, text)
	}
	return request
}

// readCommands are the commands that only read. A cursor means something only to
// the node that gave it, so those commands stay on the primary.
var readCommands = byName(map[opKind]string{
	opReadCommand: `bitcount, bitfield_ro, bitpos, digest, dump, exists, expiretime, geodist, geohash, geopos, georadius_ro,
		georadiusbymember_ro, geosearch, get, getbit, getrange, hexists, hexpiretime, hget, hgetall, hkeys, hlen, hmget,
		hpexpiretime, hpttl, hrandfield, hstrlen, httl, hvals, lcs, lindex, llen, lpos, lrange, memory usage, mget,
		object encoding, object freq, object idletime, object refcount, pexpiretime, pfcount, pttl, scard, sdiff, sinter,
		sismember, smembers, smismember, sort_ro, srandmember, strlen, substr, sunion, ttl, type, xinfo consumers,
		xinfo groups, xinfo stream, xlen, xpending, xrange, xrevrange, zcard, zcount, zlexcount, zmscore, zrandmember, zrange,
		zrangebylex, zrangebyscore, zrank, zrevrange, zrevrangebylex, zrevrangebyscore, zrevrank, zscore`,
	opCursorCommand: `hscan, sscan, zscan`,
})

// refusedCommands gives the reason why each cannot be a [Command].
var refusedCommands = byName(map[string]string{
	"can block, which would hold up a shared connection": `blmove, blmpop, blpop, brpop, brpoplpush, bzmpop, bzpopmax,
		bzpopmin, migrate, wait, waitaof, xread, xreadgroup`,
	"changes the state of a shared connection": `asking, auth, client, discard, exec, hello, himport, monitor, multi, psubscribe,
		psync, punsubscribe, quit, readonly, readwrite, replconf, reset, select, ssubscribe, subscribe, sunsubscribe, sync,
		unsubscribe, unwatch, watch`,
	"does not take its key first: use Script or Eval": `eval, eval_ro, evalsha, evalsha_ro, fcall, fcall_ro`,
	"does not take its key first":                     `bitop, lmpop, msetex, sintercard, zdiff, zinter, zintercard, zmpop, zunion`,
	"is about a whole server, not a key": `acl, bgrewriteaof, bgsave, cluster, command, config, dbsize, debug, echo, failover,
		flushall, flushdb, function, info, keys, lastsave, latency, module, ping, pubsub, randomkey, replicaof, role, save, scan,
		script, shutdown, slaveof, slowlog, swapdb, time`,
})

func byName[T opKind | string](lists map[T]string) map[string]T {
	index := map[string]T{}
	for value, names := range lists {
		for name := range strings.SplitSeq(names, ",") {
			index[strings.TrimSpace(name)] = value
		}
	}
	return index
}
