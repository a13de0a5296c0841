package redisbatch

import (
	"fmt"
	"time"

	"github.com/redisbatch/redisbatch/internal/errorreply"
	"github.com/redisbatch/redisbatch/internal/lane"
	"github.com/redisbatch/redisbatch/internal/topology"
)

const (
	maxHops = 16
	// After this many hops, nodes disagree about a slot and need time to gossip.
	promptHops = 4
)

// A retrier turns a call's setbacks into redirects, further attempts and failures.
type retrier struct {
	ledger  *ledger
	planner *planner
	table   *topology.Table
	opts    *Options

	pauses  pauses
	backoff time.Duration // drawn once, so that the call's items wait and leave together
}

// A step is what becomes of an item after a setback. The zero step plans it again at once.
type step struct {
	err    error          // it is finished, with this error
	target *topology.Node // it goes to this node
	pause  time.Duration  // it is planned again after this long
	cause  error          // of the pause
}

// settle gives each item of rep that has had a setback its next step.
func (r *retrier) settle(rep *report) {
	for n := range rep.setbacks {
		s := &rep.setbacks[n]
		r.take(rep, s, r.decide(rep, s))
	}
	if rep.outcome == lane.Unreachable || rep.outcome == lane.Silent || rep.outcome == lane.Gone {
		r.table.RefreshSoon()
	}
}

// settleBacklog spares the items that wait for a node that is down from finding
// that out a chunk at a time. A refusal in this process says nothing of the node.
func (r *retrier) settleBacklog(rep *report, k *chunk) {
	switch rep.outcome {
	case lane.Unreachable, lane.Gone, lane.Skipped, lane.TooQuiet:
	case lane.Silent:
		if k.Received > 0 {
			return
		}
	case lane.Withdrawn:
		if rep.role == asPrimary {
			return
		}
	default:
		return
	}
	for backlog := &r.planner.routes[k.route].backlog; backlog.len > 0; {
		i := r.ledger.pop(backlog)
		r.take(rep, &setback{item: i}, r.afterNoReply(rep, i))
	}
}

// unserved handles item i, for whose slot no node is known.
func (r *retrier) unserved(i int) {
	r.table.RefreshSoon()
	var rep report
	r.take(&rep, &setback{item: i}, r.retry(&rep, i, errUnserved))
}

// take carries out the step that follows s.
func (r *retrier) take(rep *report, s *setback, next step) {
	switch l := r.ledger; {
	case next.err != nil:
		r.fail(s, next.err)
	case next.target != nil:
		l.push(r.planner.backlog(next.target, asPrimary), s.item)
	case next.pause > 0:
		r.pauses.add(l, s.item, next.pause, rep.node, next.cause)
	default:
		l.push(&l.unplanned, s.item)
	}
}

// fail finishes the item of s. The parts of an Atomic that have no result of their
// own share its fate.
func (r *retrier) fail(s *setback, err error) {
	status := Failed
	if s.kind == lostWrite || s.kind == unclear {
		status = Unknown
	}
	r.ledger.fail(s.item, status, err)
	result, parts := &r.ledger.results[s.item], s.parts.parts()
	for p := range parts {
		if parts[p].Status == Unknown && parts[p].Err == nil {
			parts[p] = *result
		}
	}
	result.Reply = s.parts
}

// decide returns the step that follows s, and charges the item for it.
func (r *retrier) decide(rep *report, s *setback) step {
	switch s.kind {
	case unanswered:
		return r.afterNoReply(rep, s.item)
	case refused:
		return r.afterRefusal(rep, s)
	case replicaMiss:
		return r.standIn(rep, s.item, true)
	case lostWrite:
		return step{err: rep.blame(rep.lost)}
	}
	cause := rep.replyError(s.reply)
	if s.partly {
		cause = fmt.Errorf("the Atomic did not run as a whole: %w", cause)
	}
	return step{err: rep.blame(cause)}
}

// afterRefusal is for an error reply after which the item has had no effect, so that
// sending it again keeps a write at most once.
func (r *retrier) afterRefusal(rep *report, s *setback) step {
	item, code := &r.ledger.items[s.item], errorreply.Code(s.reply)
	redirected := code == "MOVED" || code == "ASK"
	switch {
	case rep.role == asReplica:
		if code == "MOVED" {
			r.table.RefreshSoon()
		} else if !redirected && code != "TRYAGAIN" && errorreply.Transient(s.reply) {
			rep.node.Rest()
		}
		return r.standIn(rep, s.item, true)
	case redirected && r.table.Single():
		return step{err: rep.blame(errClusterNode)}
	case s.grouped && code == "CROSSSLOT" && r.table.Single() && item.hops == 0:
		r.table.SplitBySlot()
		r.ledger.hash()
		return hop(rep, item, step{})
	case s.grouped && (code == "ASK" || code == "TRYAGAIN" || code == "NOPERM" || code == "CROSSSLOT"):
		// The refusal may be for one key only. In a migrating slot, a command with
		// a missing key runs nowhere, however long one waits. So each key starts
		// again at the source, alone.
		item.alone = true
		return hop(rep, item, step{})
	case errorreply.NonLocalKey(s.reply):
		return hop(rep, item, step{})
	case redirected:
		return r.redirect(rep, item, code == "ASK", s.reply)
	case code == "CLUSTERDOWN" || code == "READONLY":
		r.table.RefreshSoon()
	}
	return r.retry(rep, s.item, rep.replyError(s.reply))
}

// hop charges item a redirect. It returns next, unless the item has had too many.
func hop(rep *report, item *item, next step) step {
	if item.hops >= maxHops {
		return step{err: rep.blame(ErrMoved)}
	}
	item.hops++
	rep.redirects++
	return next
}

func (r *retrier) redirect(rep *report, item *item, ask bool, reply string) step {
	target := r.table.Target(reply, rep.node)
	if !ask {
		r.table.Moved(item.slot, target)
	}
	if item.asking = ask; !ask && item.hops >= promptHops {
		return hop(rep, item, step{pause: 2 * time.Millisecond << min(item.hops-promptHops, 5), cause: rep.replyError(reply)})
	}
	return hop(rep, item, step{target: target})
}

// afterNoReply is for item i, which has no reply and has had no effect.
func (r *retrier) afterNoReply(rep *report, i int) step {
	item := &r.ledger.items[i]
	switch {
	case rep.outcome == lane.Withdrawn && rep.lost != errSlowNode: //nolint:errorlint // it is never wrapped
		return step{err: rep.blame(rep.lost)}
	case rep.outcome == lane.Recalled, rep.outcome == lane.Stale && !kinds[item.kind].writes && item.resends < maxResends:
		item.resends = min(item.resends+1, maxResends)
		rep.retries++
		return step{}
	case rep.role != asPrimary:
		rep.node.Rest()
		return r.standIn(rep, i, false)
	case rep.outcome == lane.Shed, rep.outcome == lane.Skipped, rep.outcome == lane.TooQuiet:
		return step{err: rep.blame(rep.lost)}
	case rep.outcome == lane.Silent && rep.answered > 0: // go-redis's timeout has cut a transfer that was making progress
		rep.retries++
		return step{}
	}
	return r.retry(rep, i, rep.lost)
}

// standIn plans item i again, at no cost in attempts. A replica stands in for a
// primary, and the primary for a replica. Only if the replica has not answered and
// the primary is sick too does another replica get its turn.
func (r *retrier) standIn(rep *report, i int, answered bool) step {
	item := &r.ledger.items[i]
	item.standIns++
	if owner := r.table.Owner(item.slot); rep.role == asReplica {
		item.primaryOnly = answered || item.standIns > maxResends || owner == nil || owner.Healthy()
	}
	return step{}
}

// retry charges item i, which has had no effect, one attempt. It pauses the
// item if another is allowed and might help, and fails it if not.
func (r *retrier) retry(rep *report, i int, cause error) step {
	item, err := &r.ledger.items[i], rep.blame(cause)
	if int(item.attempts)+1 >= r.opts.MaxAttempts || !Retryable(err) {
		return step{err: err}
	}
	item.attempts++
	if r.backoff == 0 {
		r.backoff = r.opts.drawBackoff()
	}
	rep.retries++
	return step{pause: r.backoff, cause: cause}
}
