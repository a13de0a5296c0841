package redisbatch

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/redisbatch/redisbatch/internal/errorreply"
	"github.com/redisbatch/redisbatch/internal/lane"
	"github.com/redisbatch/redisbatch/internal/resp"
	"github.com/redisbatch/redisbatch/internal/topology"
)

const (
	maxHops = 16
	// After this many hops, nodes disagree about a slot and need time to gossip.
	promptHops = 4

	// maxResends is how often an item may leave a dead or blocked connection for free.
	maxResends = 3
)

var (
	errSlowNode = errors.New("the node did not answer in time, so another was asked")
	errTooQuiet = fmt.Errorf("the node is silent: %w", context.DeadlineExceeded)
	errRecalled = errors.New("taken back from a connection or node that was stuck")
)

// A settlement turns one chunk's replies into results, redirects and further attempts.
type settlement struct {
	*call
	node  *topology.Node // nil if no node was involved
	chunk *chunk

	rest    []resp.Value // the replies that have not been looked at
	command int          // the one that they start with
	outcome lane.Outcome
	lost    error // why there are no more replies
	arena   replyArena

	answered           int // items
	redirects, retries int
	err                error // the first that was held against an item

	lastReply                           string
	lastReplyErr, lastCause, lastBlamed error
}

func (s *settlement) run() {
	k := s.chunk
	s.rest, s.outcome, s.lost = k.Values, k.Outcome, s.whyLost()
	s.arena.items = len(k.items)
	if s.lost != nil {
		s.err = blame(s.node, s.lost)
	}
	if k.wrapped {
		s.nextReply()
	}
	items := k.items
	for _, size := range k.groups {
		if size == 1 {
			s.settleItem(items[0])
		} else {
			s.settleGroup(items[:size])
		}
		items = items[size:]
	}
	if s.outcome == lane.Unreachable || s.outcome == lane.Silent || s.outcome == lane.Gone {
		s.client.table.RefreshSoon()
	}
}

func (s *settlement) whyLost() error {
	switch s.chunk.Outcome {
	case lane.Shed:
		return ErrShed
	case lane.Skipped:
		return ErrSkipped
	case lane.TooQuiet:
		return errTooQuiet
	case lane.Recalled:
		return errRecalled
	case lane.Withdrawn:
		if s.ctx.Err() == nil {
			return errSlowNode
		}
		return contextError(s.ctx)
	}
	return s.chunk.Err
}

// nextReply returns the reply to the next command, or nil if it has none.
func (s *settlement) nextReply() (reply []resp.Value) {
	if s.command++; s.command > s.chunk.Answered {
		return nil
	}
	if s.rest[0].Len == 0 {
		reply, s.rest = s.rest[:1], s.rest[1:]
	} else {
		reply, s.rest = resp.Cut(s.rest)
	}
	return reply
}

// misfit handles a reply that its command cannot have. The replies may be out of
// step with the commands, so none after it is believed, nor is the connection.
func (s *settlement) misfit(i int) {
	if s.lost != errMisfit { //nolint:errorlint // it is never wrapped
		s.chunk.Answered, s.rest, s.outcome, s.lost = 0, nil, lane.Broken, errMisfit
		s.node.DropIdle()
	}
	s.results[i] = Result{}
	s.unanswered(i, true)
}

func (s *settlement) settleItem(i int) {
	item := &s.items[i]
	row := &kinds[item.kind]
	var asking []resp.Value
	if item.asking {
		asking = s.nextReply()
	}
	if row.atomic {
		s.settleAtomic(i, asking)
		return
	}
	if reply := s.nextReply(); reply == nil {
		s.unanswered(i, s.command <= s.chunk.Sent)
	} else if reply[0].Kind == resp.Error {
		s.errorReply(i, errorText(reply, asking), false)
	} else {
		s.answer(i, row, reply)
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

func (s *settlement) answer(i int, row *kindRow, reply []resp.Value) {
	s.answered++
	switch {
	case s.chunk.role == asReplica && looksMissing(reply):
		s.standIn(i, true) // a replica takes a key that has migrated for a missing one
	case row.decode(reply, &s.results[i], &s.arena):
		s.finish(i)
	default:
		s.misfit(i)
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

// settleGroup settles the items of an MGET or MSET.
func (s *settlement) settleGroup(items []int) {
	row := &kinds[s.items[items[0]].kind]
	partial := s.command == s.chunk.Answered && len(s.rest) > 0
	reply := s.nextReply()
	if partial { // the values that have arrived count
		reply, s.rest = s.rest, nil
	}
	sent := s.command <= s.chunk.Sent
	for n, i := range items {
		switch {
		case reply == nil || s.lost == errMisfit: //nolint:errorlint // it is never wrapped
			s.unanswered(i, sent)
		case reply[0].Kind == resp.Error:
			s.errorReply(i, string(reply[0].Data), true)
		case row.writes:
			s.answer(i, row, reply)
		case int(reply[0].Len) != len(items):
			s.misfit(i)
		case 1+n >= len(reply):
			s.unanswered(i, sent)
		case reply[1+n].Kind == resp.Error: // a proxy could not get this one
			s.errorReply(i, string(reply[1+n].Data), false)
		default:
			s.answer(i, row, reply[1+n:2+n])
		}
	}
}

// settleAtomic settles a MULTI, its parts and its EXEC.
func (s *settlement) settleAtomic(i int, asking []resp.Value) {
	parts := s.in.at(i).old // their kinds
	multi := s.nextReply()
	sent := s.command < s.chunk.Sent // if MULTI is refused, the parts run without an EXEC
	replies, refusal := s.rest, []resp.Value(nil)
	for range parts {
		if queued := s.nextReply(); refusal == nil && queued != nil && queued[0].Kind == resp.Error {
			refusal = queued
		}
	}
	exec := s.nextReply()
	switch {
	case exec == nil:
		s.unanswered(i, sent)
	case multi[0].Kind == resp.Error:
		s.settleParts(i, parts, replies, string(multi[0].Data))
	case exec[0].Kind == resp.Error:
		text := string(exec[0].Data)
		if refusal == nil || errorreply.Code(text) != "EXECABORT" {
			s.errorReply(i, strings.TrimPrefix(text, abortedBecause), false)
		} else {
			s.answered++
			s.notRun(i, errorText(refusal, asking), false)
		}
		s.shareFailure(i, len(parts))
	case int(exec[0].Len) != len(parts):
		s.misfit(i)
	default:
		s.settleParts(i, parts, exec[1:], "")
	}
}

// abortedBecause comes before the error with which a server has refused an EXEC.
const abortedBecause = "EXECABORT Transaction discarded because of: "

// shareFailure gives an Atomic that an error reply has finished a part for each op.
func (s *settlement) shareFailure(i, parts int) {
	if result := &s.results[i]; s.items[i].finished {
		reply, results := s.arena.newParts(parts)
		for p := range results {
			results[p] = *result
		}
		result.Reply = reply
	}
}

// settleParts settles an Atomic whose parts were given the chance to run, and have
// their replies. If refusal is not "", that is why they were not in a transaction.
func (s *settlement) settleParts(i int, parts []byte, replies []resp.Value, refusal string) {
	whole, results := s.arena.newParts(len(parts))
	ran := false
	for p := range parts {
		var reply []resp.Value
		reply, replies = resp.Cut(replies)
		row, result := &kinds[parts[p]], &results[p]
		if reply[0].Kind != resp.Error {
			if !row.decode(reply, result, &s.arena) {
				s.misfit(i)
				return
			}
		} else if text := string(reply[0].Data); row.stringsOnly && errorreply.Code(text) == "WRONGTYPE" {
			result.Status = NotFound
		} else {
			result.Status, result.Err, refusal = Failed, blame(s.node, s.replyError(text)), cmp.Or(refusal, text, "ERR")
			if row.writes && !row.noEffect(text) {
				result.Status = Unknown
			}
		}
		ran = ran || result.Status != Failed
	}

	s.answered++
	switch {
	case refusal == "":
		s.results[i].Status = OK
		s.finish(i)
	case ran && kinds[s.items[i].kind].writes:
		s.fail(i, Unknown, s.blame(fmt.Errorf("the Atomic did not run as a whole: %w", s.replyError(refusal))))
	default:
		s.notRun(i, refusal, false)
	}
	if s.items[i].finished {
		s.results[i].Reply = whole
	}
}

// errorReply handles an error reply to item i, or to the multi-key command that carried it.
func (s *settlement) errorReply(i int, reply string, grouped bool) {
	s.answered++
	switch row := &kinds[s.items[i].kind]; {
	case s.chunk.role != asReplica && row.stringsOnly && !grouped && errorreply.Code(reply) == "WRONGTYPE":
		s.results[i].Status = NotFound
		s.finish(i)
	case row.writes && !row.noEffect(reply):
		s.fail(i, Unknown, s.blame(s.replyError(reply)))
	default:
		s.notRun(i, reply, grouped)
	}
}

// notRun handles an error reply after which item i has had no effect, so that
// sending it again keeps a write at most once.
func (s *settlement) notRun(i int, reply string, grouped bool) {
	item, table := &s.items[i], s.client.table
	code := errorreply.Code(reply)
	redirected := code == "MOVED" || code == "ASK"
	switch {
	case s.chunk.role == asReplica:
		if code == "MOVED" {
			table.RefreshSoon()
		} else if !redirected && code != "TRYAGAIN" && errorreply.Transient(reply) {
			s.node.Rest()
		}
		s.standIn(i, true)
	case redirected && table.Single():
		s.fail(i, Failed, s.blame(errClusterNode))
	case grouped && code == "CROSSSLOT" && table.Single() && item.hops == 0:
		table.SplitBySlot()
		s.needSlots()
		s.startOver(i)
	case grouped && (code == "ASK" || code == "TRYAGAIN" || code == "NOPERM" || code == "CROSSSLOT"):
		// The refusal may be for one key only. In a migrating slot, a command with
		// a missing key runs nowhere, however long one waits. So each key starts
		// again at the source, alone.
		item.alone = true
		s.startOver(i)
	case errorreply.NonLocalKey(reply):
		s.startOver(i)
	case redirected:
		s.redirect(i, code == "ASK", reply)
	default:
		if code == "CLUSTERDOWN" || code == "READONLY" {
			table.RefreshSoon()
		}
		s.retry(i, s.replyError(reply))
	}
}

// hop counts a redirect, and fails item i if it has had too many.
func (s *settlement) hop(i int) bool {
	if s.items[i].hops++; s.items[i].hops > maxHops {
		s.fail(i, Failed, s.blame(ErrMoved))
		return false
	}
	s.redirects++
	return true
}

func (s *settlement) startOver(i int) {
	if s.hop(i) {
		s.push(&s.unplanned, i)
	}
}

func (s *settlement) redirect(i int, ask bool, reply string) {
	item, target := &s.items[i], s.client.table.Target(reply, s.node)
	if !ask {
		s.client.table.Moved(item.slot, target)
	}
	switch {
	case !s.hop(i):
	case !ask && item.hops > promptHops:
		s.pauses.add(&s.batch, i, time.Millisecond<<min(item.hops-promptHops, 6), s.node, s.replyError(reply))
	default:
		item.asking = ask
		s.push(s.backlog(target, asPrimary), i)
	}
}

// unanswered handles item i, which has no reply and may or may not have been sent.
func (s *settlement) unanswered(i int, sent bool) {
	item := &s.items[i]
	switch {
	case sent && kinds[item.kind].writes:
		s.fail(i, Unknown, s.blame(s.lost))
	case s.outcome == lane.Withdrawn && s.lost != errSlowNode: //nolint:errorlint // it is never wrapped
		s.fail(i, Failed, s.blame(s.lost))
	case s.outcome == lane.Recalled, s.outcome == lane.Stale && !kinds[item.kind].writes && item.resends < maxResends:
		item.resends = min(item.resends+1, maxResends)
		s.retries++
		s.push(&s.unplanned, i)
	case s.chunk.role != asPrimary:
		s.node.Rest()
		s.standIn(i, false)
	case s.outcome == lane.Shed, s.outcome == lane.Skipped, s.outcome == lane.TooQuiet:
		s.fail(i, Failed, s.blame(s.lost))
	case s.outcome == lane.Silent && s.answered > 0: // go-redis's timeout has cut a transfer that was making progress
		s.retries++
		s.push(&s.unplanned, i)
	default:
		s.retry(i, s.lost)
	}
}

// settleBacklog spares the items that wait for a node that is down from finding
// that out a chunk at a time. A refusal in this process says nothing of the node.
func (s *settlement) settleBacklog() {
	switch s.outcome {
	case lane.Unreachable, lane.Gone, lane.Skipped, lane.TooQuiet:
	case lane.Silent:
		if s.chunk.Received > 0 {
			return
		}
	case lane.Withdrawn:
		if s.chunk.role == asPrimary {
			return
		}
	default:
		return
	}
	for backlog := &s.routes[s.chunk.route].backlog; backlog.len > 0; {
		s.unanswered(s.pop(backlog), false)
	}
}

// standIn plans item i again, at no cost in attempts. A replica stands in for a
// primary, and the primary for a replica. Only if the replica has not answered and
// the primary is sick too does another replica get its turn.
func (s *settlement) standIn(i int, answered bool) {
	item := &s.items[i]
	item.standIns++
	if owner := s.client.table.Owner(item.slot); s.chunk.role == asReplica {
		item.primaryOnly = answered || item.standIns > maxResends || owner == nil || owner.Healthy()
	}
	s.push(&s.unplanned, i)
}

// retry charges item i, which has had no effect, one attempt. It pauses the
// item if another is allowed and might help, and fails it if not.
func (s *settlement) retry(i int, cause error) {
	item, err := &s.items[i], s.blame(cause)
	item.attempts++
	if int(item.attempts) >= s.client.opts.MaxAttempts || !Retryable(err) {
		s.fail(i, Failed, err)
		return
	}
	if s.pauses.backoff == 0 {
		s.pauses.backoff = s.client.opts.drawBackoff()
	}
	s.retries++
	s.pauses.add(&s.batch, i, s.pauses.backoff, s.node, cause)
}

// replyError returns an error reply as an error. Items that fail in a row share it.
func (s *settlement) replyError(reply string) error {
	if reply != s.lastReply || s.lastReplyErr == nil {
		s.lastReply, s.lastReplyErr = reply, errorreply.New(reply)
	}
	return s.lastReplyErr
}

// blame returns cause as a result's error. Items that fail in a row for one
// cause share it. Causes must be comparable.
func (s *settlement) blame(cause error) error {
	if cause != s.lastCause { //nolint:errorlint // identity is the point
		s.lastCause, s.lastBlamed = cause, blame(s.node, cause)
	}
	if s.err == nil {
		s.err = s.lastBlamed
	}
	return s.lastBlamed
}

func blame(n *topology.Node, cause error) error {
	if n == nil {
		return cause
	}
	return &NodeError{n.Addr, cause}
}
