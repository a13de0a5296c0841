package redisbatch

import (
	"errors"
	"time"
)

const (
	// maxReplicaPatience is the longest that a read waits for a replica before it
	// asks the primary. Waiting for go-redis's error would outlast most
	// deadlines: it dials a dead node for most of a second.
	maxReplicaPatience = 500 * time.Millisecond

	// replicaRest is how long a replica is left alone after it has failed.
	replicaRest = time.Second
)

var errReplicaSlow = errors.New("the replica did not answer in time")

// healthyReplica returns the replica of n that pick selects, or the next one
// that is not resting, or nil.
func (n *node) healthyReplica(pick int) *node {
	if replicas := n.replicas.Load(); replicas != nil {
		for r := range *replicas {
			replica := (*replicas)[(pick+r)%len(*replicas)]
			if since := replica.doubtedAt.Load(); since == nil || time.Since(*since) > replicaRest && !replica.busy() {
				return replica
			}
		}
	}
	return nil
}

// replicaPatience leaves the primary most of the time that remains.
func (c *call) replicaPatience() time.Duration {
	if deadline, ok := c.ctx.Deadline(); ok {
		return min(time.Until(deadline)/3, maxReplicaPatience)
	}
	return maxReplicaPatience
}

// turnToPrimary plans item i again, for the primary. It costs no attempt.
func (c *call) turnToPrimary(i int) {
	c.items[i].primaryOnly = true
	c.push(&c.unplanned, i)
}

func (c *call) giveUpOnReplica(k *chunk) {
	c.withdraw(k)
	for _, i := range k.items {
		c.turnToPrimary(i)
	}
	for backlog := &c.routes[k.route].backlog; backlog.len > 0; {
		c.turnToPrimary(c.pop(backlog))
	}
	c.reportExchange(k, time.Since(k.queuedAt), &settlement{err: blame(k.node, errReplicaSlow)})
}

// judgeReplica learns from the refusals in k, a replica's chunk, what they say
// about the replica and not about a key.
func (c *call) judgeReplica(k *chunk) {
	for r := range k.replies {
		if refusal := k.replies[r].Err; refusal != nil {
			switch errorCode(refusal) {
			case "MOVED":
				c.client.topology.refreshSoon()
				return
			case "LOADING", "MASTERDOWN", "CLUSTERDOWN", "BUSY":
				c.client.topology.doubt(k.node)
				return
			}
		}
	}
}
