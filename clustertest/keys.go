package clustertest

import (
	"slices"
	"strconv"
	"strings"
)

// keys returns the arguments that are keys. A malformed command yields those
// that can be found, and miniredis then says what is wrong with it.
func (c command) keys() []string {
	args := []string(c[1:])
	switch c.name() {
	case "ASKING", "AUTH", "CLIENT", "CLUSTER", "COMMAND", "DBSIZE", "DISCARD", "ECHO", "EXEC", "FLUSHALL",
		"FLUSHDB", "HELLO", "INFO", "KEYS", "MULTI", "PING", "PSUBSCRIBE", "PUBLISH", "PUBSUB", "PUNSUBSCRIBE",
		"QUIT", "RANDOMKEY", "READONLY", "READWRITE", "SCAN", "SCRIPT", "SELECT", "SUBSCRIBE", "SWAPDB", "TIME",
		"UNSUBSCRIBE", "UNWATCH", "WAIT":
		return nil
	case "DEL", "EXISTS", "MGET", "PFCOUNT", "PFMERGE", "SDIFF", "SDIFFSTORE", "SINTER", "SINTERSTORE",
		"SUNION", "SUNIONSTORE", "TOUCH", "UNLINK", "WATCH":
		return args
	case "BLMOVE", "BRPOPLPUSH", "COPY", "GEOSEARCHSTORE", "LCS", "LMOVE", "RENAME", "RENAMENX", "RPOPLPUSH",
		"SMOVE", "ZRANGESTORE":
		return span(args, 0, 2)
	case "BLPOP", "BRPOP", "BZPOPMAX", "BZPOPMIN":
		return span(args, 0, len(args)-1)
	case "BITOP":
		return span(args, 1, len(args))
	case "MEMORY", "OBJECT", "XGROUP", "XINFO":
		return span(args, 1, 1)
	case "MSET", "MSETNX":
		var keys []string
		for pair := range slices.Chunk(args, 2) {
			keys = append(keys, pair[0])
		}
		return keys
	case "LMPOP", "SINTERCARD", "ZDIFF", "ZINTER", "ZINTERCARD", "ZMPOP", "ZUNION":
		return counted(args, 0)
	case "BLMPOP", "BZMPOP", "EVAL", "EVAL_RO", "EVALSHA", "EVALSHA_RO":
		return counted(args, 1)
	case "ZDIFFSTORE", "ZINTERSTORE", "ZUNIONSTORE":
		return slices.Concat(span(args, 0, 1), counted(args, 1))
	case "GEORADIUS", "GEORADIUSBYMEMBER":
		options := span(args, 4, len(args))
		return slices.Concat(span(args, 0, 1), span(after(options, "STORE"), 0, 1), span(after(options, "STOREDIST"), 0, 1))
	case "XREAD", "XREADGROUP":
		keysThenIDs := after(c.streamOptions(), "STREAMS")
		return keysThenIDs[:len(keysThenIDs)/2]
	default:
		return span(args, 0, 1)
	}
}

// streamOptions returns the arguments of a stream read without the names of the
// group and consumer, which could be mistaken for options.
func (c command) streamOptions() []string {
	if c.subcommand() == "GROUP" {
		return span(c, 4, len(c))
	}
	return c[1:]
}

// span returns up to n arguments, starting at index start.
func span(args []string, start, n int) []string {
	args = args[min(start, len(args)):]
	return args[:min(max(n, 0), len(args))]
}

// counted returns the arguments that follow the count at index at.
func counted(args []string, at int) []string {
	if at >= len(args) {
		return nil
	}
	n, err := strconv.Atoi(args[at])
	if err != nil {
		return nil
	}
	return span(args, at+1, n)
}

// after returns the arguments that follow the first occurrence of an option.
func after(args []string, option string) []string {
	for i, arg := range args {
		if strings.EqualFold(arg, option) {
			return args[i+1:]
		}
	}
	return nil
}
