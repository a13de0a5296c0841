package redisbatch

import (
	"errors"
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

var (
	errOvertaken = errors.New("not sent again, because a later write to the key went ahead")
	errOutdated  = errors.New("an earlier op on the key had to be sent again")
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

// settle gives each item of k that has had a setback its next step. If a sequence did
// not fit in k, it queues the rest.
func (r *retrier) settle(rep *report, k *chunk) {
	l, setbacks := r.ledger, rep.setbacks
	for items := k.items; len(items) > 0 && (len(setbacks) > 0 || l.successors != nil); {
		ops, failed, next := 0, 0, items[0]
		for ops < len(items) && items[ops] == next && (ops == 0 || next != 0) {
			if failed < len(setbacks) && setbacks[failed].item == next {
				failed++
			}
			ops, next = ops+1, l.successor(next)
		}
		switch {
		case failed == 0 && next != 0:
			l.push(&l.unplanned, next)
		case failed == 0:
		case ops == 1 && next == 0:
			r.take(rep, &setbacks[0], r.decide(rep, &setbacks[0]))
		default:
			r.settleSequence(rep, items[:ops], setbacks[:failed])
		}
		items, setbacks = items[ops:], setbacks[failed:]
	}
	if rep.outcome == lane.Unreachable || rep.outcome == lane.Silent || rep.outcome == lane.Gone {
		r.table.RefreshSoon()
	}
}

// settleSequence handles the ops of a sequence that travelled together, some of which
// had setbacks. What remains of the sequence takes the step of its first op.
func (r *retrier) settleSequence(rep *report, ops []int, setbacks []setback) {
	l := r.ledger
	order := keyOrder{&l.in, map[string]keyState{}}
	for _, i := range ops {
		if l.items[i].finished && kinds[l.items[i].kind].writes {
			order.wrote(i)
		}
	}
	for n := range setbacks {
		if setbacks[n].status() == Unknown {
			order.wrote(setbacks[n].item)
		}
	}

	head, tail, first, unsent := -1, -1, step{}, l.successors[ops[len(ops)-1]]
	keep := func(i int, next step) {
		if head < 0 {
			head, first = i, next
		} else {
			l.successors[tail] = i
		}
		tail = i
	}
	stopped := false
	for _, i := range ops {
		l.successors[i], l.items[i].asking = 0, false
		s := &setback{item: i, kind: outdated}
		if len(setbacks) > 0 && setbacks[0].item == i {
			s, setbacks = &setbacks[0], setbacks[1:]
		} else if order.of(i).resent && !kinds[l.items[i].kind].writes {
			l.reopen(i)
		} else {
			continue
		}
		next := r.decideInOrder(rep, s, order.of(i))
		switch {
		case next.err == nil:
			order.resend(i)
			keep(i, next)
			continue
		case s.kind == lostWrite, s.kind == unclear && errorreply.Transient(s.reply): // A proxy may have lost the reply too. The write may yet land.
			order.stop(i, blame(rep.node, fmt.Errorf("%w: %w", errAfterUnknown, rep.cause(s))))
			stopped = true
		case s.kind == unanswered: // the node would fail the rest as well, a chunk at a time
			order.stop(i, next.err)
			stopped = true
		}
		r.fail(s, next.err)
	}
	for unsent != 0 {
		i := unsent
		l.items[i].asking = false
		if !stopped {
			keep(i, step{}) // with all that follow it
			break
		}
		unsent, l.successors[i] = l.successors[i], 0
		if err := order.of(i).stopped; err != nil {
			l.fail(i, Failed, err)
		} else {
			keep(i, step{})
		}
	}
	if head >= 0 {
		r.take(rep, &setback{item: head}, first)
	}
}

// decideInOrder is decide for an op of a sequence, whose keys are in the given state.
func (r *retrier) decideInOrder(rep *report, s *setback, keys keyState) step {
	redirects, retries := rep.redirects, rep.retries
	next := r.decide(rep, s)
	overtaken := keys.lastWrite > s.item
	switch {
	case !overtaken && keys.stopped == nil:
		// A refusal such as WRONGTYPE may only be because the op before it has not run.
		if keys.resent && s.kind == refused && next.err != nil && !Retryable(next.err) {
			rep.retries++
			return step{}
		}
		return next
	case next.err != nil:
		return next
	case overtaken:
		next = step{err: rep.blame(fmt.Errorf("%w: %w", errOvertaken, rep.cause(s)))}
	default:
		next = step{err: keys.stopped}
	}
	rep.redirects, rep.retries = redirects, retries
	return next
}

// settleBacklog applies the outcome of k to the rest of its route if that shows the node
// to be down. Otherwise each further chunk would wait to fail in the same way.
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

// take carries out the step that follows s. The rest of the item's sequence goes with it.
func (r *retrier) take(rep *report, s *setback, next step) {
	switch l := r.ledger; {
	case next.err != nil:
		r.fail(s, next.err)
		l.failFollowers(s.item, next.err)
	case next.target != nil:
		l.push(r.planner.backlog(next.target, asPrimary), s.item)
	case next.pause > 0:
		r.pauses.add(l, s.item, next.pause, rep.node, next.cause)
	default:
		l.push(&l.unplanned, s.item)
	}
}

// fail finishes the item of s. The parts of an Atomic that have no result of their
// own get the item's.
func (r *retrier) fail(s *setback, err error) {
	if s.status() == Unknown {
		err = unknownOutcome(err, &kinds[r.ledger.items[s.item].kind])
	}
	r.ledger.fail(s.item, s.status(), err)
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
	case outdated, misspelt:
		rep.retries++
		return step{}
	}
	return step{err: rep.blame(rep.cause(s))}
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
	case redirected && kinds[item.kind].prebuilt && !errorreply.IsRedirect(s.reply): // A script has worded its own error so.
		return step{err: rep.blame(rep.cause(s))}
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
	case errorreply.NonLocalKey(s.reply), code == "NOAUTH" && item.hops == 0: // a connection that is logged out is replaced
		return hop(rep, item, step{})
	case redirected:
		r.ledger.hash() // the call may have begun on a single server
		return r.redirect(rep, item, code == "ASK", s.reply)
	case code == "CLUSTERDOWN" || code == "READONLY":
		r.table.RefreshSoon()
	}
	return r.retry(rep, s.item, rep.cause(s))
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

// standIn sends read i to another node of its shard, at no cost in attempts. A replica
// takes over from a primary, and the primary from a replica. Another replica is tried
// only if the first has not answered and the primary is unhealthy too.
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
