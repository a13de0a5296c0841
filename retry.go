package redisbatch

import (
	"errors"
	"fmt"
	"time"

	"github.com/redisbatch/redisbatch/internal/plan"
	"github.com/redisbatch/redisbatch/internal/topology"
)

const (
	maxHops = 16
	// After this many hops, nodes disagree about a slot and need time to gossip.
	promptHops = 4
)

var (
	errOvertaken    = errors.New("not sent again, because a later write to the key went ahead")
	errOutdated     = errors.New("an earlier op on the key had to be sent again")
	errAfterUnknown = errors.New("not sent, because an earlier write to the key has an unknown outcome")
)

// A retrier carries out the remedies for the setbacks of one chunk, within each item's limits.
type retrier struct {
	*call
	node *topology.Node // nil if none was involved
	role plan.Role

	// These are for the Exchange hook.
	redirects, retries int
	err                error // the first that failed an item or cost it an attempt
}

// settle handles the setbacks among items, which travelled in that order. If a sequence did
// not fit among them, it queues the rest.
func (r *retrier) settle(items []int, setbacks []setback) {
	l := &r.ledger
	for len(items) > 0 && (len(setbacks) > 0 || l.Successors != nil) {
		var ops, failed int
		next := items[0]
		for ops < len(items) && items[ops] == next && (ops == 0 || next != 0) {
			if failed < len(setbacks) && setbacks[failed].item == next {
				failed++
			}
			ops++
			next = l.Successor(next)
		}
		switch {
		case failed == 0 && next != 0:
			l.Push(&l.Unplanned, next)
		case failed == 0:
		case ops == 1 && next == 0:
			r.handle(setbacks[0])
		default:
			r.settleSequence(items[:ops], setbacks[:failed])
		}
		items = items[ops:]
		setbacks = setbacks[failed:]
	}
}

// handle carries out the remedy of s. The rest of the item's sequence goes with it.
func (r *retrier) handle(s setback) {
	if r.charge(&s); !s.final() {
		r.requeue(s)
		return
	}
	r.finish(s)
	if next := r.ledger.Successor(s.item); next != 0 {
		r.ledger.failSequence(next, s.err)
	}
}

// settleSequence handles the ops of a sequence that travelled together, some of which had
// setbacks. A server goes on with a pipeline after it has refused a command, so:
//
//  1. PUT k is refused for now.
//  2. GET k reads the old value.
//  3. DELETE k runs, or is refused too.
//
// If 3 has run, 1 fails, since sending it again would put it after 3, and the answer to 2
// stands. Otherwise all three are sent again, and the answer to 2 is discarded. If a reply is
// lost, the ops on its keys that have not run fail. What remains of the sequence then goes
// where its first op does.
func (r *retrier) settleSequence(ops []int, setbacks []setback) {
	l := &r.ledger
	order := keyOrder{&l.in, map[string]keyState{}}
	for _, i := range ops {
		if l.Items[i].Finished && l.traits(i).Writes {
			order.note(i, keyState{lastWrite: i})
		}
	}
	for _, s := range setbacks {
		if s.remedy == inDoubt {
			order.note(s.item, keyState{lastWrite: s.item})
		}
	}

	var head setback
	tail := -1
	keep := func(s setback) {
		if tail < 0 {
			head = s
		} else {
			l.Successors[tail] = s.item
		}
		tail = s.item
	}
	again := *newFailure(r.node, resend, errOutdated)
	unsent := l.Successors[ops[len(ops)-1]]
	stopped := false
	for _, i := range ops {
		l.Successors[i] = 0
		l.Items[i].Asking = false
		keys := order.of(i)
		s := setback{failure: again, item: i}
		if len(setbacks) > 0 && setbacks[0].item == i {
			s = setbacks[0]
			setbacks = setbacks[1:]
		} else if keys.resent && !l.traits(i).Writes {
			l.reopen(i)
		} else {
			continue
		}
		r.keepOrder(&s, keys)
		if r.charge(&s); !s.final() {
			order.note(i, keyState{resent: true})
			keep(s)
			continue
		}
		if s.noReply {
			stop := s.err
			if s.remedy == inDoubt {
				stop = blame(r.node, fmt.Errorf("%w: %w", errAfterUnknown, s.cause))
			}
			order.note(i, keyState{stopped: stop})
			stopped = true
		}
		r.finish(s)
	}
	for unsent != 0 {
		s := setback{failure: again, item: unsent}
		l.Items[unsent].Asking = false
		if !stopped {
			keep(s) // All that follow it are still linked to it.
			break
		}
		unsent = l.Successors[s.item]
		l.Successors[s.item] = 0
		if err := order.of(s.item).stopped; err != nil {
			l.fail(s.item, Failed, err)
		} else {
			keep(s)
		}
	}
	if tail >= 0 {
		r.requeue(head)
	}
}

// keepOrder changes the remedy of s as the other ops on its keys require.
func (r *retrier) keepOrder(s *setback, keys keyState) {
	overtaken := keys.lastWrite > s.item
	switch {
	case s.final():
		// A refusal such as WRONGTYPE may only be because the op before it has not run.
		if s.remedy == giveUp && !s.noReply && keys.resent && !overtaken && keys.stopped == nil {
			s.remedy = resend
		}
	case overtaken:
		s.remedy = giveUp
		s.err = blame(r.node, fmt.Errorf("%w: %w", errOvertaken, s.cause))
	case keys.stopped != nil:
		s.failure = failure{remedy: giveUp, err: keys.stopped}
	}
}

// charge counts the remedy of s against its item's limits, and gives up if the item has run out.
func (r *retrier) charge(s *setback) {
	item := &r.ledger.Items[s.item]
	switch {
	case s.remedy == logInAgain && item.Hops > 0, s.remedy == retryLater && int(item.Attempts)+1 >= r.client.opts.MaxAttempts:
		s.remedy = giveUp
	case s.remedy >= replan && item.Hops >= maxHops:
		// A script that reads an undeclared key of another node has the error of a moving slot each time.
		if _, byScript := errors.AsType[scriptError](s.cause); byScript {
			s.remedy = giveUp
		} else {
			s.failure = *newFailure(r.node, giveUp, ErrMoved)
		}
	case s.remedy >= replan:
		item.Hops++
		item.Alone = item.Alone || s.remedy == sendAlone
		item.Asking = s.remedy == followAsk
		r.redirects++
	case s.remedy == askPrimary, s.remedy == askAnother:
		// A replica takes over from a primary, and the primary from a replica. Another replica
		// is tried only if the first has not answered and the primary is unhealthy too.
		item.Fallbacks++
		if owner := r.client.table.Owner(item.Slot); r.role == plan.AsReplica {
			item.PrimaryOnly = s.remedy == askPrimary || item.Fallbacks > plan.MaxResends || owner == nil || owner.Healthy()
		}
	case !s.final():
		r.retries++
	}
	switch s.remedy {
	case retryLater:
		item.Attempts++
	case reroute:
		item.Resends = min(item.Resends+1, plan.MaxResends)
	case useEval:
		item.EvalOnly = true
		item.Alone = true
	}
	if r.err == nil && (s.final() || s.remedy == retryLater) {
		r.err = s.err
	}
}

// requeue has the item of s, which has been charged, sent again.
func (r *retrier) requeue(s setback) {
	l := &r.ledger
	switch hops := l.Items[s.item].Hops; {
	case s.remedy == retryLater:
		if r.backoff == 0 {
			r.backoff = r.client.opts.drawBackoff()
		}
		r.pauses.Add(&l.Batch, s.item, r.backoff, r.node, s.cause)
	case s.remedy == followMoved && hops > promptHops:
		r.pauses.Add(&l.Batch, s.item, time.Millisecond<<min(hops-promptHops, 6), r.node, s.cause)
	case s.target != nil:
		r.planner.Send(s.item, s.target, plan.AsPrimary)
	default:
		l.Push(&l.Unplanned, s.item)
	}
}

// finish gives the item of s its result. The parts of an Atomic that have no result of
// their own get the item's.
func (r *retrier) finish(s setback) {
	l := &r.ledger
	if s.remedy == inDoubt {
		l.fail(s.item, Unknown, unknownOutcome(s.err, l.traits(s.item)))
	} else {
		l.fail(s.item, Failed, s.err)
	}
	parts := s.parts.parts()
	for p := range parts {
		if parts[p].Status == Unknown && parts[p].Err == nil {
			parts[p] = l.results[s.item]
		}
	}
	if parts != nil {
		l.results[s.item].Reply = s.parts
	}
}

// A keyOrder says which ops of a sequence can still take effect in order, after some
// of them had setbacks in one chunk.
type keyOrder struct {
	in   *input
	keys map[string]keyState
}

type keyState struct {
	lastWrite int   // the last item that has written to the key, or may have
	resent    bool  // an op on the key will be sent again
	stopped   error // why its ops that have not run must not
}

func (s keyState) merge(other keyState) keyState {
	if s.stopped == nil {
		s.stopped = other.stopped
	}
	return keyState{max(s.lastWrite, other.lastWrite), s.resent || other.resent, s.stopped}
}

// of merges the states of the keys of item i.
func (o keyOrder) of(i int) (merged keyState) {
	for key := range o.in.at(i).Keys {
		merged = merged.merge(o.keys[key])
	}
	return merged
}

// note merges news into the state of each key of item i.
func (o keyOrder) note(i int, news keyState) {
	for key := range o.in.at(i).Keys {
		o.keys[key] = o.keys[key].merge(news)
	}
}
