package redisbatch

import (
	"bytes"
	"slices"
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
// args are strings, byte slices, integers, floats, bools, [time.Time] values and
// values of an [encoding.BinaryMarshaler]. They are sent as go-redis sends them, and
// are copied. A slice of these gives its elements, and a map with string keys gives
// each key and its value, in no fixed order. Any other type fails with [ErrInvalid].
// So does a command that blocks, that changes the state of its connection, or that is
// about the whole server.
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
	if kind, known := knownCommands[string(lower)]; known {
		op.kind = kind
	} else if reason := refusedCommands[string(first)]; reason != "" {
		return refuseCommand(op, name, invalid(strings.ToUpper(string(first))+" "+reason))
	}

	args, count, size, err := checkArgs(key, args)
	if err != nil {
		return refuseCommand(op, name, err)
	}
	if string(first) == "ts.read" && slices.ContainsFunc(args, isBlock) {
		return refuseCommand(op, name, invalid("TS.READ with BLOCK "+canBlock))
	}
	request := resp.AppendArg(resp.AppendArray(make([]byte, 0, size+len(lower)+10*words), 1+words+count), first)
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

func isBlock(arg any) bool {
	if list, ok := arg.([]string); ok {
		return slices.ContainsFunc(list, func(text string) bool { return isBlock(text) })
	}
	return bytes.EqualFold(appendArgs(nil, []any{arg}), resp.AppendArg(nil, "block"))
}

// knownCommands has the commands that only read, and the subcommands that take a key.
// Some reads stay on the primary: a cursor means something only to the node that gave
// it, and TOUCH is meant to keep the primary from evicting a key. A test compares
// this and refusedCommands with each server's own COMMAND output.
var knownCommands = byName(map[opKind]string{
	opReadCommand: `bitcount, bitfield_ro, bitpos, digest, dump, exists, expiretime, geodist, geohash, geopos, georadius_ro,
		georadiusbymember_ro, geosearch, get, getbit, getrange, hexists, hexpiretime, hget, hgetall, hkeys, hlen, hmget,
		hpexpiretime, hpttl, hrandfield, hstrlen, httl, hvals, lcs, lindex, llen, lpos, lrange, memory usage, mget,
		object encoding, object freq, object idletime, object refcount, pexpiretime, pfcount, pttl, scard, sdiff, sinter,
		sismember, smembers, smismember, sort_ro, srandmember, strlen, substr, sunion, ttl, type, xinfo consumers,
		xinfo groups, xinfo stream, xlen, xpending, xrange, xrevrange, zcard, zcount, zlexcount, zmscore, zrandmember, zrange,
		zrangebylex, zrangebyscore, zrank, zrevrange, zrevrangebylex, zrevrangebyscore, zrevrank, zscore,
		arcount, arget, argetrange, argrep, arinfo, arlastitems, arlen, armget, arnext, arop, arscan,
		vcard, vdim, vemb, vgetattr, vinfo, vismember, vlinks, vrandmember, vrange, vsim`,
	opCursorCommand: `clusterscan, hscan, sscan, touch, zscan`,
	opWriteCommand:  `xgroup create, xgroup createconsumer, xgroup delconsumer, xgroup destroy, xgroup setid`,
})

const canBlock = "can block, which would hold up a shared connection"

// refusedCommands gives the reason why each cannot be a [Command].
var refusedCommands = byName(map[string]string{
	canBlock: `blmove, blmovem, blmpop, blpop, brpop, brpoplpush, bzmpop, bzpopmax,
		bzpopmin, migrate, wait, waitaof, xread, xreadgroup`,
	"changes the state of a shared connection": `asking, auth, client, discard, exec, hello, himport, monitor, multi, psubscribe,
		psync, punsubscribe, quit, readonly, readwrite, replconf, reset, select, ssubscribe, subscribe, sunsubscribe, sync,
		unsubscribe, unwatch, watch`,
	"does not take its key first: use Script or Eval": `eval, eval_ro, evalsha, evalsha_ro, fcall, fcall_ro`,
	"does not take its key first": `bitop, lmpop, msetex, pfdebug, sdiffcard, sintercard, stralgo, sunioncard, zdiff, zinter,
		zintercard, zmpop, zunion`,
	`needs a subcommand that takes a key in its name, such as "OBJECT ENCODING"`: `memory, object, xgroup, xinfo`,
	"makes a server hang up": `host:, post`,
	"is about a whole server, not a key": `acl, bgrewriteaof, bgsave, cluster, command, commandlog, config, dbsize, debug, echo,
		failover, flushall, flushdb, function, hotkeys, info, keys, lastsave, latency, lolwut, module, pfselftest, ping, pubsub,
		randomkey, replicaof, role, save, scan, script, sentinel, sflush, shutdown, slaveof, slowlog, swapdb, time, trimslots`,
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
