package redisbatch

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/redisbatch/redisbatch/internal/errorreply"
	"github.com/redisbatch/redisbatch/internal/lane"
	"github.com/redisbatch/redisbatch/internal/resp"
	"github.com/redisbatch/redisbatch/internal/topology"
)

var (
	errSlowNode = errors.New("the node did not answer in time, so another was asked")
	errTooQuiet = fmt.Errorf("the node is silent: %w", context.DeadlineExceeded)
	errRecalled = errors.New("taken back from a connection or node that was stuck")
)

// A setback is why an item came back without its answer.
type setback struct {
	item  int
	kind  setbackKind
	reply string // the error reply, if there was one, redacted
	parts Reply  // of an Atomic: its Reply, should the setback finish it

	grouped bool // the reply is to a multi-key command that carried the item
	odd     bool // the reply is no error, but does not fit
	partly  bool // some parts of an Atomic ran, and the reply is to one that did not
}

type setbackKind uint8

const (
	unanswered  setbackKind = iota // it has no reply, and has had no effect
	refused                        // it has an error reply, and has had no effect
	replicaMiss                    // a replica lacks the key, which may only mean that it has migrated
	lostWrite                      // a write was sent and has no reply
	unclear                        // a write has an error reply that does not prove that it had no effect
	outdated                       // a read has its answer, but an op before it on its key will be sent again
	misspelt                       // the node has refused a cheaper spelling, and it has had no effect
)

// status returns that of an item which s finishes.
func (s *setback) status() Status {
	if s.kind == lostWrite || s.kind == unclear {
		return Unknown
	}
	return Failed
}

// A report is what came of one chunk, apart from its answers.
type report struct {
	node     *topology.Node // nil if no node was involved
	role     role
	outcome  lane.Outcome
	lost     error     // why replies are missing
	answered int       // the items that had a reply of any kind
	setbacks []setback // in the order of the commands

	// The retrier notes these for the Exchange hook.
	redirects, retries int
	err                error // the first that failed an item or cost it an attempt

	// Items that fail in a row for one cause share an error.
	lastReply                           string
	lastReplyErr, lastCause, lastBlamed error
}

// cause returns s as an error.
func (rep *report) cause(s *setback) error {
	switch {
	case s.kind == unanswered || s.kind == lostWrite:
		return rep.lost
	case s.kind == outdated:
		return errOutdated
	case s.odd:
		return errMisfit
	case s.partly:
		return fmt.Errorf("the Atomic did not run as a whole: %w", rep.replyError(s.reply))
	}
	return rep.replyError(s.reply)
}

// replyError returns a redacted error reply as an error.
func (rep *report) replyError(reply string) error {
	if reply != rep.lastReply || rep.lastReplyErr == nil {
		rep.lastReply, rep.lastReplyErr = reply, errorreply.Verbatim(reply)
	}
	return rep.lastReplyErr
}

// blame wraps cause, which must be comparable, in a NodeError for a result.
func (rep *report) blame(cause error) error {
	if cause != rep.lastCause { //nolint:errorlint // identity is the point
		rep.lastCause, rep.lastBlamed = cause, blame(rep.node, cause)
	}
	if rep.err == nil {
		rep.err = rep.lastBlamed
	}
	return rep.lastBlamed
}

// A matcher pairs the replies of one chunk with its items. It finishes each item
// that has its answer, and reports a setback for each of the others.
type matcher struct {
	ledger   *ledger
	chunk    *chunk
	report   report
	redactor redactor

	rest    []resp.Value // the replies that have not been looked at
	command int          // the one that they start with
}

func (m *matcher) run() {
	k, rep := m.chunk, &m.report
	rep.node, rep.role, rep.outcome, rep.lost = k.node, k.role, k.Outcome, whyLost(m.ledger.ctx, k)
	if rep.lost != nil {
		rep.err = blame(k.node, rep.lost)
	}
	m.rest, m.redactor.in = k.Values, &m.ledger.in
	if k.wrapped {
		m.nextReply()
	}
	items := k.items
	for _, span := range k.groups {
		var asking []resp.Value
		if m.ledger.items[items[0]].asking {
			asking = m.nextReply()
		}
		switch {
		case span.spelling != 0:
			m.matchSpelled(items[:span.items], span.spelling, asking)
		case span.items == 1:
			m.matchItem(items[0], asking)
		default:
			m.matchGroup(items[:span.items])
		}
		items = items[span.items:]
	}
	m.matchProbes()
}

func whyLost(ctx context.Context, k *chunk) error {
	switch k.Outcome {
	case lane.Shed:
		return ErrShed
	case lane.Skipped:
		return ErrSkipped
	case lane.TooQuiet:
		return errTooQuiet
	case lane.Recalled:
		return errRecalled
	case lane.Withdrawn:
		if ctx.Err() == nil {
			return errSlowNode
		}
		return contextError(ctx)
	}
	return k.Err
}

// nextReply returns the reply to the next command, or nil if it has none.
func (m *matcher) nextReply() (reply []resp.Value) {
	if m.command++; m.command > m.chunk.Answered {
		return nil
	}
	if m.rest[0].Len == 0 {
		reply, m.rest = m.rest[:1], m.rest[1:]
	} else {
		reply, m.rest = resp.Cut(m.rest)
	}
	return reply
}

// setBack redacts the reply in s and reports s. The caller redacts a group's reply, once.
func (m *matcher) setBack(s setback) {
	if s.reply != "" && !s.grouped {
		s.reply = m.redactor.redact(s.reply, s.item)
	}
	m.report.setbacks = append(m.report.setbacks, s)
}

// noReply reports item i, which has no reply and may or may not have been sent.
func (m *matcher) noReply(i int, sent bool) {
	if sent && kinds[m.ledger.items[i].kind].writes {
		m.setBack(setback{item: i, kind: lostWrite})
	} else {
		m.setBack(setback{item: i, kind: unanswered})
	}
}

// misfit handles a reply that its command cannot have. The replies may be out of
// step with the commands, so the later ones are dropped and the connections replaced.
func (m *matcher) misfit(i int) {
	if rep := &m.report; rep.lost != errMisfit { //nolint:errorlint // it is never wrapped
		m.chunk.Answered, m.rest, rep.outcome, rep.lost = 0, nil, lane.Broken, errMisfit
		rep.node.DropIdle()
	}
	m.ledger.results[i] = Result{}
	m.noReply(i, true)
}

func (m *matcher) matchItem(i int, asking []resp.Value) {
	row := &kinds[m.ledger.items[i].kind]
	if row.atomic {
		m.matchAtomic(i, asking)
		return
	}
	if reply := m.nextReply(); reply == nil {
		m.noReply(i, m.command <= m.chunk.Sent)
	} else if reply[0].Kind == resp.Error {
		m.errorReply(setback{item: i, reply: errorText(reply, asking)})
	} else {
		m.answer(i, row, reply)
	}
}

// errorText returns an error reply. A MOVED that only follows from a refused ASKING
// is replaced by that refusal.
func errorText(reply, asking []resp.Value) string {
	text := string(reply[0].Data)
	if asking != nil && asking[0].Kind == resp.Error && errorreply.Code(text) == "MOVED" {
		return string(asking[0].Data)
	}
	return text
}

// answer handles a reply that is no error.
func (m *matcher) answer(i int, row *kindRow, reply []resp.Value) {
	m.report.answered++
	m.redactor.redactElements(reply, i)
	switch {
	case m.chunk.role == asReplica && looksMissing(reply):
		m.setBack(setback{item: i, kind: replicaMiss})
	case row.decode(reply, &m.ledger.results[i]):
		m.ledger.finish(i)
	case m.ledger.in.at(i).cheaper() != 0:
		m.oddReply(i)
	default:
		m.misfit(i)
	}
}

// oddReply handles a reply that item i cannot use, and that is no sign of replies out of
// step: a script can return anything. So it costs no other item its answer.
func (m *matcher) oddReply(i int) {
	m.ledger.results[i] = Result{}
	if kinds[m.ledger.items[i].kind].writes {
		m.setBack(setback{item: i, kind: unclear, odd: true})
	} else {
		m.setBack(setback{item: i, kind: refused, odd: true})
	}
}

// looksMissing reports whether a read could have given reply for a missing key.
func looksMissing(reply []resp.Value) bool {
	return !slices.ContainsFunc(reply, func(v resp.Value) bool {
		switch string(v.Data) {
		case "":
			return false
		case "0", "-1", "-2", "none":
			return v.Kind == resp.String
		}
		return true
	})
}

// errorReply handles the error reply in s, and works out the kind of s.
func (m *matcher) errorReply(s setback) {
	m.report.answered++
	switch row := &kinds[m.ledger.items[s.item].kind]; {
	case m.chunk.role != asReplica && row.stringsOnly && !s.grouped && errorreply.Code(s.reply) == "WRONGTYPE":
		m.ledger.results[s.item].Status = NotFound
		m.ledger.finish(s.item)
		return
	case row.writes && !row.noEffect(s.reply):
		s.kind = unclear
	default:
		s.kind = refused
	}
	m.setBack(s)
}

// matchGroup handles the items of an MGET or MSET.
func (m *matcher) matchGroup(items []int) {
	row := &kinds[m.ledger.items[items[0]].kind]
	partial := m.command == m.chunk.Answered && len(m.rest) > 0
	reply := m.nextReply()
	if partial { // the values that have arrived count
		reply, m.rest = m.rest, nil
	}
	if len(reply) == 1+len(items) && int(reply[0].Len) == len(items) && m.takeValues(items, reply[1:]) {
		return
	}
	sent, refusal := m.command <= m.chunk.Sent, ""
	if reply != nil && reply[0].Kind == resp.Error {
		refusal = m.redactor.redact(string(reply[0].Data), items...)
	}
	for n, i := range items {
		switch {
		case reply == nil || m.report.lost == errMisfit: //nolint:errorlint // it is never wrapped
			m.noReply(i, sent)
		case reply[0].Kind == resp.Error:
			m.errorReply(setback{item: i, reply: refusal, grouped: true})
		case row.writes:
			m.answer(i, row, reply)
		case int(reply[0].Len) != len(items):
			m.misfit(i)
		case 1+n >= len(reply):
			m.noReply(i, sent)
		case reply[1+n].Kind == resp.Error: // a proxy could not get this one
			m.errorReply(setback{item: i, reply: string(reply[1+n].Data)})
		default:
			m.answer(i, row, reply[1+n:2+n])
		}
	}
}

// takeValues is the fast path for an MGET on a primary. It finishes items if values are
// all strings or nil, and reports whether they are.
func (m *matcher) takeValues(items []int, values []resp.Value) bool {
	l, hits := m.ledger, 0
	if l.items[items[0]].kind != opGet || m.chunk.role == asReplica {
		return false
	}
	for n := range values {
		if kind := values[n].Kind; kind == resp.String {
			hits++
		} else if kind != resp.Null {
			return false
		}
	}
	for n, i := range items {
		if l.items[i].finished = true; values[n].Kind == resp.String {
			setText(&l.results[i], values[n].Data)
		} else {
			l.results[i].Status = NotFound
		}
	}
	l.tally[OK], l.tally[NotFound] = l.tally[OK]+hits, l.tally[NotFound]+len(items)-hits
	l.unfinished, m.report.answered = l.unfinished-len(items), m.report.answered+len(items)
	return true
}

// abortedBecause comes before the error with which a server has refused an EXEC.
const abortedBecause = "EXECABORT Transaction discarded because of: "

// matchAtomic handles a MULTI, its parts and its EXEC.
func (m *matcher) matchAtomic(i int, asking []resp.Value) {
	parts, _ := m.ledger.in.at(i).parts()
	multi := m.nextReply()
	sent := m.command < m.chunk.Sent // if MULTI is refused, the parts run without an EXEC
	replies, refusal := m.rest, []resp.Value(nil)
	for range parts {
		if queued := m.nextReply(); refusal == nil && queued != nil && queued[0].Kind == resp.Error {
			refusal = queued
		}
	}
	exec := m.nextReply()
	switch {
	case exec == nil:
		m.noReply(i, sent)
	case multi[0].Kind == resp.Error:
		m.matchParts(i, parts, replies, string(multi[0].Data))
	case exec[0].Kind == resp.Error:
		whole, _ := newParts(len(parts))
		if text := string(exec[0].Data); refusal == nil || errorreply.Code(text) != "EXECABORT" {
			m.errorReply(setback{item: i, reply: strings.TrimPrefix(text, abortedBecause), parts: whole})
		} else {
			m.report.answered++
			m.setBack(setback{item: i, kind: refused, reply: errorText(refusal, asking), parts: whole})
		}
	case int(exec[0].Len) != len(parts):
		m.misfit(i)
	default:
		m.matchParts(i, parts, exec[1:], "")
	}
}

// matchParts handles an Atomic whose parts were given the chance to run, and have
// their replies. If refusal is not "", that is why they were not in a transaction.
func (m *matcher) matchParts(i int, parts []byte, replies []resp.Value, refusal string) {
	whole, results := newParts(len(parts))
	ran := false
	for p := range parts {
		var reply []resp.Value
		reply, replies = resp.Cut(replies)
		row, result := &kinds[parts[p]], &results[p]
		if reply[0].Kind != resp.Error {
			if m.redactor.redactElements(reply, i); !row.decode(reply, result) {
				m.report.answered++
				m.oddReply(i)
				return
			}
		} else if text := string(reply[0].Data); row.stringsOnly && errorreply.Code(text) == "WRONGTYPE" {
			result.Status = NotFound
		} else {
			result.Status, refusal = Failed, cmp.Or(refusal, text, "ERR")
			result.Err = blame(m.chunk.node, m.report.replyError(m.redactor.redact(text, i)))
			if row.writes && !row.noEffect(text) {
				result.Status, result.Err = Unknown, unknownOutcome(result.Err, row)
			}
		}
		ran = ran || result.Status != Failed
	}

	m.report.answered++
	switch {
	case refusal == "":
		m.ledger.results[i] = Result{Status: OK, Reply: whole}
		m.ledger.finish(i)
	case ran && kinds[m.ledger.items[i].kind].writes:
		m.setBack(setback{item: i, kind: unclear, reply: refusal, parts: whole, partly: true})
	default:
		m.setBack(setback{item: i, kind: refused, reply: refusal, parts: whole})
	}
}
