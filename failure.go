package redisbatch

import (
	"context"
	"errors"
	"fmt"

	"github.com/redisbatch/redisbatch/internal/errorreply"
	"github.com/redisbatch/redisbatch/internal/lane"
	"github.com/redisbatch/redisbatch/internal/plan"
	"github.com/redisbatch/redisbatch/internal/topology"
	"github.com/redisbatch/redisbatch/internal/wire"
)

// A remedy is what can be done for an item that came back without its answer. This file
// picks it, once, and the retrier carries it out as far as the item's limits allow.
type remedy uint8

const (
	inDoubt remedy = iota // it is a write that may have run, and so Unknown
	giveUp                // it is Failed; from here on, it has had no effect

	resend     // at once, at no cost
	reroute    // likewise, but it has left a stuck connection, which it may do only so often
	useEval    // at once, without the variant that the node has refused
	askPrimary // a replica has answered, but only the primary's answer counts
	askAnother // a node of its shard takes over the read
	retryLater // after a pause, which costs an attempt

	// Each of these costs a hop.
	replan      // from the start
	logInAgain  // once only: the connection was logged out, and is being replaced
	sendAlone   // outside any multi-key command
	followMoved // to the failure's target
	followAsk
)

// A failure is why items have no answer, and what to do about it.
type failure struct {
	remedy  remedy
	cause   error
	err     error // the cause, with the node that it came from
	noReply bool  // the node's reply is missing, so the same may happen to the key's later ops
	target  *topology.Node
}

// final reports whether f finishes its items.
func (f *failure) final() bool { return f.remedy <= giveUp }

func newFailure(n *topology.Node, r remedy, cause error) *failure {
	return &failure{remedy: r, cause: cause, err: blame(n, cause)}
}

var (
	errSlowNode        = errors.New("the node did not answer in time, so another was asked")
	errUnexpectedReply = errors.New("the server's reply does not fit the command")
	errOversizedReply  = errors.New("the reply has lists over 128 deep, a string of 2 GiB or a line of 1 MiB")
	errNotRunYet       = errors.New("not sent until the node was known to allow MULTI")
)

// classifyLoss returns the failure of the items of k that have no reply and have had no
// effect, or nil if every reply has arrived.
func classifyLoss(ctx context.Context, k *chunk) *failure {
	cause := k.Err
	r := retryLater
	switch k.Outcome {
	case lane.Answered:
		return nil
	case lane.Recalled:
		r = reroute
	case lane.Shed:
		cause = ErrShed
		r = giveUp
	case lane.Skipped:
		if r = giveUp; cause == nil {
			cause = ErrSkipped
		}
	case lane.Withdrawn:
		if cause = errSlowNode; ctx.Err() != nil {
			cause = contextError(ctx)
			r = giveUp
		}
	}
	if k.Role != plan.AsPrimary && r != reroute && (k.Outcome != lane.Withdrawn || r != giveUp) {
		r = askAnother
	}
	if r == retryLater && !Retryable(blame(k.Node, cause)) {
		r = giveUp
	}
	f := newFailure(k.Node, r, cause)
	f.noReply = true
	return f
}

// A refusal is an error reply, and all else that its failure depends on.
type refusal struct {
	reply  string
	source string // of the user's script, if it is to one
	traits *wire.Traits
	as     wire.Variant
	merged bool // it is to a multi-key command that carried several items
	notRun bool // the server has said so, whatever the reply's words
}

// errorOf returns the reply as an error, without the words that may be secret.
func errorOf(reply errorreply.Reply, source string) error {
	err := errorreply.Verbatim(reply.Redact(source))
	if reply.ByScript {
		return scriptError{err}
	}
	return err
}

// classifyRefusal returns the failure for an error reply to item i of k. It tells the slot
// table and the node what the reply shows.
func (c *call) classifyRefusal(k *chunk, i int, r refusal) *failure {
	table := c.client.table
	reply := errorreply.Parse(r.reply)
	f := newFailure(k.Node, giveUp, errorOf(reply, r.source))
	var code string
	var transient bool
	if !reply.ByScript {
		code = errorreply.Code(reply.Text)
		transient = errorreply.Transient(reply.Text)
	}
	redirected := code == "MOVED" || code == "ASK"
	if code == "CLUSTERDOWN" || code == "READONLY" || (code == "MOVED" && k.Role == plan.AsReplica) {
		table.RefreshSoon()
	}
	switch {
	case r.as != 0 && !reply.ByScript && k.Node.Dialect.Refused(r.as, reply.Text):
		f.remedy = useEval
	case !r.notRun && !r.traits.NoEffect(reply):
		f.remedy = inDoubt
		f.noReply = transient // A proxy may have lost the reply, and the write may yet land.
	case k.Role == plan.AsReplica:
		if transient && !redirected && code != "TRYAGAIN" {
			k.Node.Rest()
		}
		f.remedy = askPrimary
	case redirected && table.Single():
		return newFailure(k.Node, giveUp, errClusterNode)
	case r.merged && code == "CROSSSLOT" && !k.bySlot:
		table.SplitBySlot()
		c.ledger.hash()
		f.remedy = replan
	case r.merged && (code == "ASK" || code == "TRYAGAIN" || code == "NOPERM" || code == "CROSSSLOT"):
		// The refusal may be for one key only. In a migrating slot, a command with
		// a missing key runs nowhere, however long one waits. So each key starts
		// again at the source, alone.
		f.remedy = sendAlone
	case errorreply.NonLocalKey(reply.Text):
		f.remedy = replan
	case code == "NOAUTH":
		f.remedy = logInAgain
	case redirected:
		c.ledger.hash() // The call may have begun on a single server.
		f.target = table.Target(reply.Text, k.Node)
		if f.remedy = followAsk; code == "MOVED" {
			f.remedy = followMoved
			table.Moved(c.ledger.Items[i].Slot, f.target)
		}
	case transient:
		f.remedy = retryLater
	}
	return f
}

// classifyBadReply returns the failure of an item whose reply is oversized or unexpected.
func classifyBadReply(n *topology.Node, verdict wire.Verdict, traits *wire.Traits) *failure {
	f := newFailure(n, retryLater, errUnexpectedReply)
	if verdict == wire.Oversized {
		f = newFailure(n, giveUp, errOversizedReply)
	}
	if traits.Writes {
		f.remedy = inDoubt
	}
	return f
}

// partlyRun returns the failure of an Atomic of which some parts ran, though not as a whole.
func partlyRun(n *topology.Node, cause error) *failure {
	return newFailure(n, inDoubt, fmt.Errorf("the Atomic did not run as a whole: %w", cause))
}
