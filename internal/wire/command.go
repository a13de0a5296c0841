package wire

import (
	"bytes"
	"slices"
	"strconv"
	"strings"

	"github.com/redisbatch/redisbatch/internal/resp"
)

// NewCommand returns the op for a command whose first argument is its key.
func NewCommand(name, key string, args []any) Op {
	op := Op{Kind: WriteCommand, Key: key, text: name}
	var buffer [32]byte
	lower, words := appendName(buffer[:0], name)
	if words != 1 && words != 2 {
		return op.refused(errCommandName)
	}
	first := lower
	var second []byte
	if words == 2 {
		first, second, _ = bytes.Cut(lower, []byte(" "))
	}
	class, known := knownCommands[string(lower)]
	if known {
		op.Kind = class.kind
	} else if reason := refusedCommands[string(first)]; reason != "" {
		return op.refused(Invalid(strings.ToUpper(string(first)) + " " + reason))
	}

	args, count, size, err := checkArgs(key, args)
	if err != nil {
		return op.refused(err)
	}
	if string(first) == "ts.read" && slices.ContainsFunc(argTexts(args), func(arg string) bool { return strings.EqualFold(arg, "block") }) {
		return op.refused(Invalid("TS.READ with BLOCK " + canBlock))
	}
	if class.keys != 0 {
		if more := class.keys.among(argTexts(args)); len(more) > 0 {
			op.extra = &extra{moreKeys: more}
		}
	}
	if op.Kind == ReadCommand && op.extra != nil { // A replica would take one key that has migrated for a missing one.
		op.Kind = PrimaryCommand
	}
	request := resp.AppendArg(resp.AppendArray(make([]byte, 0, size+len(lower)+10*words), 1+words+count), first)
	if words == 2 {
		request = resp.AppendArg(request, second)
	}
	op.split = int32(len(request))
	op.Payload = appendArgs(request, args)
	return op
}

var errCommandName = Invalid("a command's name must be one word, or two with a subcommand")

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

type commandClass struct {
	kind Kind
	keys keySpec
}

// A keySpec says which arguments of a command are keys, beside its first key. 0 is none.
type keySpec uint8

const (
	allArgs keySpec = iota + 1
	nextArg
	everyOtherArg
	countedArgs
	afterStore
)

// among returns the keys among args, which follow the first key.
func (s keySpec) among(args []string) (keys []string) {
	for i, arg := range args {
		isKey := s == allArgs || (s == nextArg && i == 0) || (s == everyOtherArg && i%2 == 1)
		if s == countedArgs && i > 0 {
			count, _ := strconv.Atoi(args[0])
			isKey = i <= count
		} else if s == afterStore && i > 0 {
			isKey = strings.EqualFold(args[i-1], "store") || strings.EqualFold(args[i-1], "storedist")
		}
		if isKey {
			keys = append(keys, arg)
		}
	}
	return keys
}

// knownCommands has the commands that only read, those that take several keys, and the
// subcommands that take a key. Some reads stay on the primary: a cursor means something only
// to the node that gave it, SORT_RO's patterns read further keys, and TOUCH is meant to keep the
// primary from evicting a key. A test compares this and refusedCommands with each server's own COMMAND output.
var knownCommands = byName(map[commandClass]string{
	{kind: ReadCommand}: `bitcount, bitfield_ro, bitpos, digest, dump, expiretime, geodist, geohash, geopos, georadius_ro,
		georadiusbymember_ro, geosearch, get, getbit, getrange, hexists, hexpiretime, hget, hgetall, hkeys, hlen, hmget,
		hpexpiretime, hpttl, hrandfield, hstrlen, httl, hvals, lindex, llen, lpos, lrange, memory usage,
		object encoding, object freq, object idletime, object refcount, pexpiretime, pttl, scard,
		sismember, smembers, smismember, srandmember, strlen, substr, ttl, type, xinfo consumers,
		xinfo groups, xinfo stream, xlen, xpending, xrange, xrevrange, zcard, zcount, zlexcount, zmscore, zrandmember, zrange,
		zrangebylex, zrangebyscore, zrank, zrevrange, zrevrangebylex, zrevrangebyscore, zrevrank, zscore,
		arcount, arget, argetrange, argrep, arinfo, arlastitems, arlen, armget, arnext, arop, arscan,
		vcard, vdim, vemb, vgetattr, vinfo, vismember, vlinks, vrandmember, vrange, vsim`,
	{kind: PrimaryCommand}: `clusterscan, hscan, sort_ro, sscan, zscan`,
	{kind: WriteCommand}:   `xgroup create, xgroup createconsumer, xgroup delconsumer, xgroup destroy, xgroup setid`,

	{ReadCommand, allArgs}:        `exists, mget, pfcount, sdiff, sinter, sunion`,
	{ReadCommand, nextArg}:        `lcs`,
	{PrimaryCommand, allArgs}:     `touch`,
	{WriteCommand, allArgs}:       `del, pfmerge, sdiffstore, sinterstore, sunionstore, unlink`,
	{WriteCommand, nextArg}:       `copy, geosearchstore, lmove, lmovem, rename, renamenx, rpoplpush, smove, zrangestore`,
	{WriteCommand, everyOtherArg}: `mset, msetnx`,
	{WriteCommand, countedArgs}:   `zdiffstore, zinterstore, zunionstore`,
	{WriteCommand, afterStore}:    `georadius, georadiusbymember, sort`,
})

const canBlock = "can block, which would hold up a shared connection"

// refusedCommands gives the reason why each cannot be a [Command].
var refusedCommands = byName(map[string]string{
	canBlock: `blmove, blmovem, blmpop, blpop, brpop, brpoplpush, bzmpop, bzpopmax,
		bzpopmin, migrate, wait, waitaof, xread, xreadgroup`,
	"changes the state of a shared connection": `asking, auth, client, discard, exec, hello, himport, monitor, multi, psubscribe,
		psync, punsubscribe, quit, readonly, readwrite, replconf, reset, select, ssubscribe, subscribe, sunsubscribe, sync,
		unsubscribe, unwatch, watch`,
	"does not take its key first: use Script or Eval": `eval, eval_ro, evalsha, evalsha_ro`,
	"does not take its key first: send it with go-redis": `bitop, fcall, fcall_ro, lmpop, msetex, pfdebug, sdiffcard, sintercard, stralgo, sunioncard, zdiff, zinter,
		zintercard, zmpop, zunion`,
	`needs a subcommand that takes a key in its name, such as "OBJECT ENCODING"`: `memory, object, xgroup, xinfo`,
	"makes a server hang up": `host:, post`,
	"is about a whole server, not a key": `acl, bgrewriteaof, bgsave, cluster, command, commandlog, config, dbsize, debug, echo,
		failover, flushall, flushdb, function, hotkeys, info, keys, lastsave, latency, lolwut, module, pfselftest, ping, pubsub,
		randomkey, replicaof, role, save, scan, script, sentinel, sflush, shutdown, slaveof, slowlog, swapdb, time, trimslots`,
})

func byName[T comparable](lists map[T]string) map[string]T {
	index := map[string]T{}
	for value, names := range lists {
		for name := range strings.SplitSeq(names, ",") {
			index[strings.TrimSpace(name)] = value
		}
	}
	return index
}
