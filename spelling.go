package redisbatch

import (
	"bytes"
	"math/bits"
	"strings"

	"github.com/redisbatch/redisbatch/internal/dialect"
	"github.com/redisbatch/redisbatch/internal/errorreply"
	"github.com/redisbatch/redisbatch/internal/resp"
)

// A spelling is one of the ways to send an op that runs a script. EVAL works everywhere,
// and is spelling 0. Each of the others is named by the feature that it needs, and
// costs a server half as much or less. Their replies are translated into the script's,
// so an op has one meaning, which is in its row of kinds.
//
// A node may refuse a cheaper spelling at any time: it loses its scripts, or the ACL
// changes. The op is then sent again with EVAL. That is possible only if no later write
// to its key has run, so a cheaper spelling is used only where none can.
type spelling = dialect.Feature

const (
	byDigest = dialect.EvalSHA | dialect.EvalSHARO
	deleteIf = dialect.DelEx | dialect.DelIfEq
)

// maxEcho is the longest old value for SET IFEQ GET, which sends it back.
const maxEcho = 4 << 10

// cheaper returns the spellings that op has beside EVAL.
func (op *Op) cheaper() spelling {
	switch {
	case op.kind == opIncrement && op.ttl == 0:
		return 0 // it is a plain INCRBY
	case op.kind == opPutIfEqual && len(op.old) > maxEcho:
		return dialect.EvalSHA
	}
	return kinds[op.kind].cheaper
}

// A speller writes the ops of one chunk that have several spellings.
type speller struct {
	node              *dialect.Dialect
	offered, untested dialect.Feature
	last              dialect.Script // cached, so that a run of ops takes the node's lock once
}

// choose sets the spelling of each of the items in groups.
func (s *speller) choose(l *ledger, groups []group) {
	// later is the spelling that all the later writes of the sequence have. If that is
	// one native command, a node that refuses this op refuses them as well. Not so for
	// EVALSHA: another client may load the script in between.
	var later spelling
	var followed bool
	for g := len(groups) - 1; g >= 0; g-- {
		i := groups[g].items.head
		if g+1 == len(groups) || l.successor(i) == 0 {
			followed = false
		}
		item, usable := &l.items[i], l.in.at(i).cheaper()&s.offered
		if followed {
			usable &= later &^ byDigest
		}
		if item.spelling = 0; usable != 0 && !item.evalOnly {
			item.spelling = 1 << (bits.Len8(uint8(usable)) - 1)
		}
		if kinds[item.kind].writes {
			followed, later = true, item.spelling
		}
	}
}

// append appends op, and returns how many commands that took and how it was spelled.
func (s *speller) append(request []byte, op *Op, as spelling) (_ []byte, commands int, _ spelling) {
	switch as {
	case dialect.SetIfEq:
		request = resp.AppendArg(begin(request, "set", op.key, 4+expiryArgs(op.ttl)), op.value)
		request = resp.AppendArg(resp.AppendArg(resp.AppendArg(request, "ifeq"), op.old), "get")
		return appendExpiry(request, op.ttl), 1, as
	case dialect.IncrEx:
		request = resp.AppendInt(resp.AppendArg(begin(request, "increx", op.key, 5), "byint"), op.by)
		return resp.AppendArg(appendExpiry(request, op.ttl), "enx"), 1, as
	case dialect.DelEx, dialect.DelIfEq: // they answer 0 for a missing key and for another value alike
		request = begin(append(request, multiCommand...), "exists", op.key, 0)
		if as == dialect.DelEx {
			request = resp.AppendArg(begin(request, "delex", op.key, 2), "ifeq")
		} else {
			request = begin(request, "delifeq", op.key, 1)
		}
		return append(resp.AppendArg(request, op.old), execCommand...), 4, as
	}

	if op.cheaper()&byDigest&s.offered == 0 {
		return op.encode(request), 1, 0
	}
	sent := true
	if source := op.source(); source != s.last.Source || s.last.Digest == "" {
		s.last, sent = s.node.Script(source, kinds[op.kind].prebuilt)
	}
	if as == 0 || !sent {
		return appendScript(request, op, "eval", s.last.Text), 1, 0
	}
	return appendScript(request, op, "evalsha", s.last.Digest), 1, as
}

// appendMulti appends the GetWithTTL of items, whose keys share a slot, as one transaction.
func appendMulti(request []byte, in *input, items []int) (_ []byte, commands int) {
	request = resp.AppendArg(resp.AppendArray(append(request, multiCommand...), 1+len(items)), "mget")
	for _, i := range items {
		request = resp.AppendArg(request, in.key(i))
	}
	for _, i := range items {
		request = begin(request, "pttl", in.key(i), 0)
	}
	return append(request, execCommand...), len(items) + 3
}

// These are the replies of the conditional scripts.
var (
	matched  = []resp.Value{{Kind: resp.Number, Data: []byte("1")}}
	missing  = []resp.Value{{Kind: resp.Number, Data: []byte("0")}}
	differed = []resp.Value{{Kind: resp.Number, Data: []byte("-1")}}
)

// translate turns the reply to a cheaper spelling into what the script of op would have
// answered, or nil if the reply does not fit. op is number n of the ops that shared the
// command. The result may use room as its storage.
func translate(reply []resp.Value, as spelling, op *Op, n, ops int, room *[3]resp.Value) []resp.Value {
	first := &reply[0]
	if first.Kind == resp.Error {
		text := string(first.Data)
		if as&(dialect.SetIfEq|deleteIf) != 0 && (errorreply.Code(text) == "WRONGTYPE" || strings.HasPrefix(text, "ERR Key should be of string type")) {
			return differed
		}
		return reply
	}

	switch as {
	case dialect.SetIfEq: // it answers with what the key held
		switch {
		case first.Kind == resp.Null:
			return missing
		case first.Kind != resp.String:
			return nil
		case bytes.Equal(first.Data, op.old):
			return matched
		}
		return differed
	case dialect.IncrEx: // it answers with the count and what it added, which after an overflow is 0
		switch {
		case len(reply) != 3 || first.Len != 2:
			return nil
		case op.by != 0 && string(reply[2].Data) == "0":
			return []resp.Value{{Kind: resp.Error, Data: []byte("ERR increment or decrement would overflow")}}
		}
		return reply[1:2]
	case dialect.DelEx, dialect.DelIfEq:
		switch {
		case len(reply) != 3 || reply[1].Kind != resp.Number || reply[2].Kind != resp.Number:
			return nil
		case string(reply[2].Data) == "1":
			return matched
		case string(reply[1].Data) == "0":
			return missing
		}
		return differed
	case dialect.Multi: // it answers with the list of the values, and then each TTL
		switch {
		case len(reply) != 2+2*ops || int(reply[1].Len) != ops:
			return nil
		case reply[2+n].Kind == resp.Null:
			return reply[2+n : 3+n]
		}
		*room = [3]resp.Value{{Kind: resp.List, Len: 2}, reply[2+ops+n], reply[2+n]}
		return room[:]
	}
	return reply
}

// matchSpelled handles the items of a command, or a transaction, in a cheaper spelling.
func (m *matcher) matchSpelled(items []int, as spelling, asking []resp.Value) {
	var reply []resp.Value
	sent := m.command < m.chunk.Sent
	switch as {
	case dialect.Multi:
		reply = m.nextTransaction(len(items)+3, false)
	case dialect.DelEx, dialect.DelIfEq:
		reply = m.nextTransaction(4, true)
	default:
		reply = m.nextReply()
	}

	grouped, text := len(items) > 1, ""
	for n, i := range items {
		if reply == nil || m.report.lost == errMisfit { //nolint:errorlint // it is never wrapped
			m.noReply(i, sent)
			continue
		}
		item := &m.ledger.items[i]
		own := translate(reply, as, m.ledger.in.at(i), n, len(items), &m.chunk.translated)
		if own == nil {
			m.misfit(i)
			continue
		}
		if own[0].Kind != resp.Error {
			m.answer(i, &kinds[item.kind], own)
			continue
		}
		if n == 0 {
			if text = errorText(own, asking); grouped {
				text = m.redactor.redact(text, items...)
			}
		}
		if m.chunk.node.Dialect.Refused(as, text) {
			item.evalOnly, item.alone = true, true
			m.report.answered++
			m.setBack(setback{item: i, kind: misspelt, reply: text, grouped: grouped})
		} else {
			m.errorReply(setback{item: i, reply: text, grouped: grouped})
		}
	}
}

// nextTransaction reads the replies to so many commands, from MULTI to EXEC. It returns
// the error that says most if there is any, or else the reply to EXEC, or nil if that is lost.
func (m *matcher) nextTransaction(commands int, deletes bool) []resp.Value {
	var firstError, last, exec []resp.Value
	multi := m.nextReply()
	for range commands - 1 {
		if last, exec = exec, m.nextReply(); firstError == nil && last != nil && last[0].Kind == resp.Error {
			firstError = last
		}
	}
	switch {
	case exec == nil:
		return nil
	case multi[0].Kind == resp.Error: // the commands ran one by one, and only the last can have written
		if deletes && last[0].Kind == resp.Error {
			return last
		}
		if deletes && string(last[0].Data) == "1" {
			return []resp.Value{{Kind: resp.List, Len: 2}, last[0], last[0]}
		}
		return multi
	case firstError != nil && errorreply.Code(string(exec[0].Data)) == "EXECABORT":
		return firstError
	}
	for n := range exec {
		if exec[n].Kind == resp.Error {
			exec[n].Data = bytes.TrimPrefix(exec[n].Data, []byte(abortedBecause))
			return exec[n : n+1]
		}
	}
	return exec
}

// A probe asks whether the chunk's node offers a feature. See package dialect.
type probe struct {
	feature  dialect.Feature
	commands int
}

// appendProbes appends a probe for each untested spelling of the chunk's items.
func (k *chunk) appendProbes(l *ledger, untested dialect.Feature) {
	for _, i := range k.items {
		for wanted := kinds[l.items[i].kind].cheaper & untested; wanted != 0 && l.in.at(i).cheaper()&wanted != 0; {
			p := probe{feature: wanted & -wanted}
			k.Request, p.commands = dialect.AppendProbe(k.Request, p.feature, l.in.key(i))
			k.probes, k.Commands = append(k.probes, p), k.Commands+p.commands
			wanted, untested = wanted&^p.feature, untested&^p.feature
		}
	}
}

func (m *matcher) matchProbes() {
	for _, p := range m.chunk.probes {
		var verdict []resp.Value
		for range p.commands {
			if reply := m.nextReply(); verdict == nil || verdict[0].Kind != resp.Error {
				verdict = reply
			}
		}
		if verdict != nil {
			m.chunk.node.Dialect.Learn(p.feature, verdict[0])
		}
	}
}
