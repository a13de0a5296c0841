package redisbatch

import (
	"errors"
	"fmt"
	"time"
)

// A settlement is what became of the items of one exchange, beside their results.
type settlement struct {
	node               *node // nil if no node was involved
	redirects, retries int
	err                error // the first error that was held against an item

	lastCause, lastBlamed error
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

func blame(n *node, cause error) error {
	if n == nil {
		return cause
	}
	return &NodeError{n.addr, cause}
}

// settle gives each item of k, which is back, its result or its next step.
func (c *call) settle(k *chunk) {
	s := settlement{node: k.node}
	if k.err != nil {
		s.err = s.blame(k.err)
	}
	for pos, i := range k.items {
		status := Unknown
		if pos < len(k.replies) {
			status = k.replies[pos].Status
		}
		switch {
		case status == OK || !k.replica && (status == NotFound || status == Conflict):
			c.finish(i, &k.replies[pos])
		case k.replica:
			// Even a miss: a replica takes a key that has migrated for a missing one.
			c.turnToPrimary(i)
		case status == Failed:
			c.settleRefusal(i, k.replies[pos].Err, &s)
		case pos < k.reached && c.items[i].kind.writes() && !c.client.resendWrites:
			c.fail(i, Unknown, s.blame(k.err))
		default:
			c.retry(i, k.err, &s)
		}
	}
	c.reportExchange(k, k.duration, &s)

	if k.replica && k.refused {
		c.judgeReplica(k)
	}
	if k.nodeDown {
		c.chargeBacklog(k, &s)
	}
}

// chargeBacklog spares the items that wait for k's node, which is down, from
// finding that out a chunk at a time.
func (c *call) chargeBacklog(k *chunk, s *settlement) {
	for backlog := &c.routes[k.route].backlog; backlog.len > 0; {
		if i := c.pop(backlog); k.replica {
			c.turnToPrimary(i)
		} else {
			c.retry(i, k.err, s)
		}
	}
}

// settleRefusal handles an error reply. Every one means that the command had
// no effect, so sending it again keeps a write at most once.
func (c *call) settleRefusal(i int, refusal error, s *settlement) {
	item, topology := &c.items[i], c.client.topology
	code := errorCode(refusal)
	switch {
	case code == "WRONGTYPE" && item.kind == opGet:
		c.finish(i, &Result{Status: NotFound}) // as MGET has it
	case topology.cluster == nil && (code == "MOVED" || code == "ASK" || code == "CROSSSLOT"):
		c.fail(i, Failed, s.blame(errClusterNode))
	case item.grouped && (code == "ASK" || code == "TRYAGAIN" || code == "NOPERM"):
		// The refusal may be for one key only. In a migrating slot, a command with
		// a missing key runs nowhere, however long one waits. So each key starts
		// again at the source, alone.
		item.alone = true
		s.redirects++
		c.push(&c.unplanned, i)
	case code == "MOVED" || code == "ASK":
		c.redirect(i, code == "ASK", refusal, s)
	default:
		if code == "CLUSTERDOWN" || code == "READONLY" {
			topology.refreshSoon()
		}
		c.retry(i, refusal, s)
	}
}

const (
	maxHops = 16
	// After this many hops, nodes disagree about a slot and need time to gossip.
	promptHops = 4
)

func (c *call) redirect(i int, ask bool, refusal error, s *settlement) {
	item, topology := &c.items[i], c.client.topology
	target := topology.redirectTarget(refusal.Error(), s.node)
	if !ask {
		topology.moved(item.slot, target)
	}
	if item.hops++; item.hops > maxHops {
		c.fail(i, Failed, s.blame(ErrMoved))
		return
	}
	s.redirects++
	if !ask && item.hops > promptHops {
		c.pause(i, time.Millisecond<<min(item.hops-promptHops, 6), s.node, refusal)
		return
	}
	item.asking = ask
	c.push(c.backlog(target, false), i)
}

// finish gives item i its result, and lets the next op on its key go.
func (c *call) finish(i int, result *Result) {
	to := &c.results[i] // field by field, which is faster than a copy of the whole
	to.Value, to.TTL, to.Err, to.Status = result.Value, result.TTL, result.Err, result.Status
	c.items[i].finished = true
	c.tally[result.Status]++
	c.unfinished--
	if next := c.takeSuccessor(i); next != 0 {
		c.push(&c.unplanned, next)
	}
}

var errAfterUnknown = errors.New("not sent, because an earlier write to the key has an unknown outcome")

// fail finishes item i as Failed or Unknown. An Unknown write may yet land, on
// top of whatever followed it, so the later ops on its key fail unsent.
func (c *call) fail(i int, status Status, err error) {
	c.needResults()
	c.causes.add(err)
	later := 0
	if status == Unknown {
		later = c.takeSuccessor(i)
	}
	c.finish(i, &Result{Status: status, Err: err})
	if later == 0 {
		return
	}
	if nodeErr, ok := errors.AsType[*NodeError](err); ok {
		err = &NodeError{nodeErr.Addr, fmt.Errorf("%w: %w", errAfterUnknown, nodeErr.Err)}
	}
	for later != 0 {
		i, later = later, c.takeSuccessor(later)
		c.finish(i, &Result{Status: Failed, Err: err})
	}
}
