package redisbatch

import (
	"github.com/redisbatch/redisbatch/internal/dialect"
	"github.com/redisbatch/redisbatch/internal/errorreply"
	"github.com/redisbatch/redisbatch/internal/lane"
	"github.com/redisbatch/redisbatch/internal/plan"
	"github.com/redisbatch/redisbatch/internal/resp"
	"github.com/redisbatch/redisbatch/internal/wire"
)

// A setback is an item that came back without its answer.
type setback struct {
	failure
	item  int
	parts Reply // of an Atomic: its Reply, should the setback finish it
}

// A matcher pairs the replies of one chunk with its items. It finishes each item
// that has its answer, and notes a setback for each of the others.
type matcher struct {
	call    *call
	ledger  *ledger
	chunk   *chunk
	replies wire.Replies
	asking  []resp.Value // the reply to the ASKING ahead of the current command, if it has one

	answered int       // the items that had a reply of any kind
	setbacks []setback // in the order of the commands

	// Items that fail for one cause share a failure, so that it costs no more than an answer.
	lost, refused *failure
	lastRefusal   refusal
}

func (m *matcher) run() {
	k := m.chunk
	m.replies = wire.Replies{Values: k.Values, Answered: k.Answered}
	m.lost = classifyLoss(m.ledger.ctx, k)
	if k.switched {
		m.replies.Next()
	}
	rest := k.items
	for _, span := range k.spans {
		items := rest[:span.items]
		rest = rest[span.items:]
		if m.asking = nil; m.ledger.Items[items[0]].Asking {
			m.asking = m.replies.Next()
		}
		sent := m.replies.Read < k.Sent // If MULTI is refused, what follows runs without an EXEC.
		switch traits := m.ledger.traits(items[0]); {
		case traits.Atomic:
			m.matchAtomic(items[0], span.as, sent)
		case span.as != 0:
			m.matchVariant(items, span.as, sent)
		case len(items) > 1:
			m.matchMerged(items, traits, sent)
		default:
			if reply := m.replies.Next(); reply == nil {
				m.noReply(items, sent)
			} else {
				m.take(items[0], reply, traits.Decode(reply), 0, false)
			}
		}
	}
	for _, probe := range k.probes {
		k.Node.Dialect.Learn(probe, m.replies.Next)
	}
}

func (m *matcher) setBack(i int, f *failure) {
	m.setbacks = append(m.setbacks, setback{failure: *f, item: i})
}

// noReply notes items of one kind, which have no reply and may or may not have been sent.
func (m *matcher) noReply(items []int, sent bool) {
	f := *m.lost
	if sent && m.ledger.traits(items[0]).Writes {
		f.remedy = inDoubt
	} else if f.remedy == retryLater && m.chunk.Outcome == lane.Down && m.answered > 0 {
		f.remedy = resend // go-redis's timeout has cut a transfer that was making progress.
	}
	for _, i := range items {
		m.setBack(i, &f)
	}
}

// outOfStep handles items with a reply that their command cannot have. The replies may be out
// of step with the commands, so the later ones are dropped and the connections replaced.
func (m *matcher) outOfStep(items []int) {
	if m.replies.Answered > 0 {
		m.replies = wire.Replies{Read: m.replies.Read}
		m.lost = newFailure(m.chunk.Node, retryLater, errUnexpectedReply)
		m.lost.noReply = true
		m.chunk.Node.DropIdle()
	}
	m.noReply(items, true)
}

// take handles item i, given its reply and what that means. merged says that the
// reply is to a command that carried other items too.
func (m *matcher) take(i int, reply []resp.Value, answer wire.Answer, as wire.Variant, merged bool) {
	l := m.ledger
	m.answered++
	switch {
	case answer.Verdict == wire.Error:
		m.setBack(i, m.refuse(i, answer.Text.Data, refusal{traits: l.traits(i), as: as, merged: merged}))
	case m.chunk.Role == plan.AsReplica && (answer.Verdict == wire.NotFound || wire.LooksMissing(reply)):
		m.setBack(i, &failure{remedy: askPrimary})
	case answer.Verdict == wire.Unexpected && l.in.at(i).Variants() == 0:
		m.outOfStep([]int{i})
	case answer.Verdict == wire.Unexpected, answer.Verdict == wire.Oversized: // A script can return anything.
		m.setBack(i, classifyBadReply(m.chunk.Node, answer.Verdict, l.traits(i)))
	case answer.Verdict == wire.List:
		setList(&l.results[i], reply, l.in.at(i).Source())
		l.finish(i)
	default:
		setAnswer(&l.results[i], answer)
		l.finish(i)
	}
}

// refuse completes r with an error reply to item i, and returns its failure. A MOVED that
// only follows from a refused ASKING is replaced by that refusal.
func (m *matcher) refuse(i int, reply []byte, r refusal) *failure {
	if m.asking != nil && m.asking[0].Kind == resp.Error && errorreply.Code(string(reply)) == "MOVED" {
		reply = m.asking[0].Data
	}
	if r.reply = m.lastRefusal.reply; r.reply != string(reply) {
		r.reply = string(reply)
	}
	if r.traits.UserScript {
		r.source = m.ledger.in.at(i).Source()
	}
	if r != m.lastRefusal {
		m.lastRefusal = r
		m.refused = m.call.classifyRefusal(m.chunk, i, r)
	}
	return m.refused
}

// matchVariant handles the items of a command, or a transaction, that takes the place of EVAL.
func (m *matcher) matchVariant(items []int, as wire.Variant, sent bool) {
	reply, fits := m.replies.NextVariant(as, len(items))
	switch {
	case !fits:
		m.outOfStep(items)
	case reply == nil:
		m.noReply(items, sent)
	default:
		for n, i := range items {
			m.take(i, reply, m.ledger.in.at(i).Decode(as, reply, n, len(items)), as, len(items) > 1)
		}
	}
}

// matchMerged handles the items of an MGET or MSET.
func (m *matcher) matchMerged(items []int, traits *wire.Traits, sent bool) {
	reply := m.replies.Next()
	if m.replies.Read == m.replies.Answered+1 && len(m.replies.Values) > 0 { // The values that have arrived count.
		reply = m.replies.Values
	}
	switch {
	case reply == nil:
		m.noReply(items, sent)
	case reply[0].Kind == resp.Error || traits.Writes:
		answer := wire.Kinds[wire.Put].Decode(reply) // Even WRONGTYPE says nothing of any one key.
		for _, i := range items {
			m.take(i, reply, answer, 0, true)
		}
	case int(reply[0].Len) != len(items):
		m.outOfStep(items)
	default:
		m.takeValues(items, reply[1:], sent)
	}
}

// takeValues handles the items of an MGET, given those of its values that have arrived.
func (m *matcher) takeValues(items []int, values []resp.Value, sent bool) {
	for n, i := range items {
		if n == len(values) {
			m.noReply(items[n:], sent)
			return
		}
		if values[n].Kind == resp.String && m.chunk.Role != plan.AsReplica { // This is the fast path.
			setText(&m.ledger.results[i], values[n].Data)
			m.ledger.finish(i)
			m.answered++
			continue
		}
		// A proxy puts an error in the place of a value that it could not get.
		answer := wire.Kinds[wire.Get].Decode(values[n : n+1])
		if answer.Verdict == wire.Unexpected {
			m.outOfStep(items[n:])
			return
		}
		m.take(i, values[n:n+1], answer, 0, false)
	}
}

// matchAtomic handles a MULTI, its parts and its EXEC, or else the empty transaction that
// has asked whether the node allows MULTI.
func (m *matcher) matchAtomic(i int, as wire.Variant, sent bool) {
	op := m.ledger.in.at(i)
	commands := op.Commands()
	if as == dialect.Transaction {
		commands = 0
	}
	t := m.replies.NextTransaction(commands)
	switch {
	case t.Unexpected:
		m.outOfStep([]int{i})
		return
	case t.Replies == nil && t.Refusal == nil:
		m.noReply([]int{i}, sent && commands > 0)
		return
	}
	m.answered++
	multiRefused := t.Replies != nil && t.Refusal != nil
	if multiRefused || commands == 0 {
		m.chunk.Node.Dialect.SetOffered(dialect.Transaction, !multiRefused)
	}
	if commands == 0 && !multiRefused {
		m.setBack(i, newFailure(m.chunk.Node, resend, errNotRunYet))
		return
	}

	parts, f := m.matchParts(i, &t)
	whole := pack(replyParts, parts)
	if f == nil {
		m.ledger.results[i].Status = OK
		m.ledger.results[i].Reply = whole
		m.ledger.finish(i)
	} else {
		m.setbacks = append(m.setbacks, setback{*f, i, whole})
	}
}

// matchParts returns the results of an Atomic's parts, and its failure if it has one. A part
// without a reply has the zero Result.
func (m *matcher) matchParts(i int, t *wire.Transaction) (parts []Result, f *failure) {
	node := m.chunk.Node
	op := m.ledger.in.at(i)
	first := refusal{traits: m.ledger.traits(i), notRun: t.Discarded || t.Replies != nil}
	if t.Refusal != nil {
		first.reply = string(t.Refusal[0].Data)
	}
	refused := t.Refusal != nil
	ran := false
	parts = make([]Result, 0, op.Commands())
	for part, reply := range op.Parts(t.Replies) {
		parts = parts[:len(parts)+1]
		if reply == nil {
			continue
		}
		result := &parts[len(parts)-1]
		traits := &wire.Kinds[part.Kind]
		switch answer := traits.Decode(reply); answer.Verdict {
		case wire.Unexpected, wire.Oversized:
			return nil, classifyBadReply(node, answer.Verdict, first.traits)
		case wire.List:
			setList(result, reply, part.Source)
		case wire.Error:
			parsed := errorreply.Parse(string(answer.Text.Data))
			*result = Result{Status: Failed, Err: blame(node, errorOf(parsed, part.Source))}
			if !traits.NoEffect(parsed) {
				*result = Result{Status: Unknown, Err: unknownOutcome(result.Err, traits)}
			}
			if !refused {
				first.reply = string(answer.Text.Data)
				first.source = part.Source
				refused = true
			}
		default:
			setAnswer(result, answer)
		}
		ran = ran || result.Status != Failed
	}
	switch {
	case !refused:
		return parts, nil
	case ran && first.traits.Writes:
		return parts, partlyRun(node, errorOf(errorreply.Parse(first.reply), first.source))
	}
	return parts, m.refuse(i, []byte(first.reply), first)
}
