package wire

import (
	"slices"
	"strings"

	"github.com/redisbatch/redisbatch/internal/dialect"
	"github.com/redisbatch/redisbatch/internal/errorreply"
	"github.com/redisbatch/redisbatch/internal/resp"
)

var (
	errNoKeys   = Invalid("an Eval has no keys: it needs one at least, which says where it runs")
	errEvalKeys = Invalid("the keys of an Eval are in several slots: give them one hash tag")
)

// NewScript returns an op of the kind Script, Eval or EvalRO.
func NewScript(kind Kind, source string, keys []string, args []any) Op {
	op := Op{Kind: kind, text: source}
	if len(keys) == 0 {
		return op.refused(errNoKeys)
	}
	op.Key = keys[0]
	args, count, size, err := checkArgs(op.Key, args)
	if err != nil {
		return op.refused(err)
	}
	more := keys[1:]
	if len(more) > 0 {
		op.extra = &extra{moreKeys: slices.Clone(more)}
	}
	for _, key := range more {
		switch {
		case len(key) > maxArgument:
			return op.refused(errTooLarge)
		case resp.ArgSize(len(key)) > maxRequest-size:
			return op.refused(errHugeRequest)
		case Slot(key) != Slot(op.Key):
			op.extra.notOneSlot = errEvalKeys
		}
		size += resp.ArgSize(len(key))
	}
	if len(source)+wrapperSize > min(maxArgument, maxRequest-size-len(op.Key)) || len(more)+count > maxArgs {
		return op.refused(errHugeRequest)
	}
	op.Payload = make([]byte, 0, size)
	for _, key := range more {
		op.Payload = resp.AppendArg(op.Payload, key)
	}
	op.Payload = appendArgs(op.Payload, args)
	op.args = int32(len(more) + count)
	return op
}

// Our own scripts touch one declared key. They read with MGET, which takes a key of
// another type for a missing one; catching GET's error would also hide an ACL denial.
// The conditional ones answer 1 for OK, 0 for NotFound and -1 for Conflict.
const (
	readValue    = `local v=redis.call('MGET',KEYS[1])[1] `
	compareValue = readValue + `if v~=ARGV[1] then return 0-redis.call('EXISTS',KEYS[1]) end `
)

var ownScripts = [numKinds]string{
	GetWithTTL:    readValue + `if v then return {redis.call('PTTL',KEYS[1]),v} end`,
	PutIfEqual:    compareValue + `redis.call('SET',KEYS[1],unpack(ARGV,2)) return 1`,
	DeleteIfEqual: compareValue + `return redis.call('UNLINK',KEYS[1])`,

	// A large count is read back as a string, because Lua's numbers round it. On Redis 6.2 a
	// key can expire in the middle of a script, so the TTL is looked at after the increment.
	Increment: `local n=redis.call('INCRBY',KEYS[1],ARGV[1]) if n>=2^53 or n<=-2^53 then n=redis.call('GET',KEYS[1]) end ` +
		`if redis.call('PTTL',KEYS[1])==-1 then redis.call('PEXPIRE',KEYS[1],ARGV[2]) end return n`,
}

// script returns the Lua that op runs.
func (op *Op) script() dialect.Script {
	if Kinds[op.Kind].UserScript {
		return dialect.Script{Source: op.text, Wrapped: true}
	}
	return dialect.Script{Source: ownScripts[op.Kind]}
}

// A user's script runs only inside this wrapper, which turns whatever error it raises or
// returns into one short line behind [errorreply.ScriptMark]. Some servers would send a raised
// error's line breaks as they are, so that it read as two replies. And a script can say
// anything that a server can, after it has written.
//
// The wrapper runs none of the script's metamethods outside xpcall. It does not use pcall,
// which Redis has replaced with one that does.
const (
	wrapperHead = "local ok,r=xpcall(function"
	wrapperTail = "\nend,function(e) return e end) " +
		"if type(r)=='table' and type(rawget(r,'err'))=='string' then r=rawget(r,'err') " +
		"elseif ok then return r " +
		"else r='ERR '..((type(r)=='string' or type(r)=='number') and r or 'the script raised a '..type(r)) end " +
		"return {err='" + errorreply.ScriptMark + " '..string.gsub(string.sub(r,1,1024),'%c',' ')}"
	wrapperSize = 1 << 10 // at most
)

// nilUnlessKeysExist goes ahead of a script on a replica. A replica takes a key that has
// migrated for a missing one, and a script can turn that into any answer. Nil has the
// primary asked instead.
const nilUnlessKeysExist = "if redis.call('EXISTS',unpack(KEYS))<#KEYS then return end "

// text returns s as it is sent. The wrapper keeps the script's line numbers.
func text(s dialect.Script) string {
	if !s.Wrapped {
		return s.Source
	}
	var shebang string
	body := s.Source
	if strings.HasPrefix(body, "#!") {
		shebang, body, _ = strings.Cut(body, "\n")
		shebang += "\n"
	}
	parameters := "() "
	if strings.Contains(body, "...") { // Lua makes a table at each call of a function that takes these and ignores them.
		parameters = "(...) "
	}
	if s.OnReplica {
		parameters += nilUnlessKeysExist
	}
	return shebang + wrapperHead + parameters + body + wrapperTail
}

// appendScript appends op as EVAL with the script's text, or as EVALSHA with its digest.
func (op *Op) appendScript(request []byte, name, script string) []byte {
	switch op.Kind {
	case GetWithTTL:
		return beginScript(request, name, script, op.Key, 0)
	case PutIfEqual:
		request = beginScript(request, name, script, op.Key, 2+expiryArgs(op.TTL))
		return appendExpiry(resp.AppendArg(resp.AppendArg(request, op.Old), op.Payload), op.TTL)
	case DeleteIfEqual:
		return resp.AppendArg(beginScript(request, name, script, op.Key, 1), op.Old)
	case Increment:
		return appendTTL(resp.AppendInt(beginScript(request, name, script, op.Key, 2), op.By), op.TTL)
	case EvalRO:
		name += "_ro"
	}
	keys := 1
	if op.extra != nil {
		keys += len(op.extra.moreKeys)
	}
	request = resp.AppendInt(begin(request, name, script, 2+int(op.args)), int64(keys))
	return append(resp.AppendArg(request, op.Key), op.Payload...)
}

// beginScript appends the start of a script on one key that has n args.
func beginScript(request []byte, name, script, key string, n int) []byte {
	return resp.AppendArg(resp.AppendArg(begin(request, name, script, 2+n), "1"), key)
}
