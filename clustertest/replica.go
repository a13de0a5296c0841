package clustertest

import (
	"fmt"
	"slices"

	"github.com/redisbatch/redisbatch/internal/testing/keyslot"
)

// AddReplica starts a replica of a primary, and returns its index. After READONLY
// it serves reads of the primary's slots, also while the primary is stopped. It
// never lags, reports no changes to trackers, and cannot be promoted.
func (c *Cluster) AddReplica(primary int) (int, error) {
	var index int
	err := c.changePrimary(primary, func(p *node) (err error) {
		index, err = c.addNode(p)
		return err
	})
	return index, err
}

// changePrimary is changeNode for a node that must not be a replica.
func (c *Cluster) changePrimary(index int, f func(*node) error) error {
	return c.changeNode(index, func(n *node) error {
		if n.primary != nil {
			return fmt.Errorf("node %d is a replica", index)
		}
		return f(n)
	})
}

// shard returns a primary, and then its replicas.
func (c *Cluster) shard(primary *node) []*node {
	replicas := slices.DeleteFunc(slices.Clone(c.nodes), func(n *node) bool { return n.primary != primary })
	return slices.Insert(replicas, 0, primary)
}

// routeOnReplica is Cluster.route for a session with a replica. Like a real one,
// it knows nothing of migrations, and takes a key that has moved on for missing.
func (s *session) routeOnReplica(keys []string, onlyReads bool) string {
	refusal := s.cluster.route(s.node.index, keys, false)
	if refusal != "" && refusal != replyCrossSlot && s.readOnly && onlyReads &&
		s.cluster.owners[keyslot.Of(keys[0])] == s.node.primary.index {
		return ""
	}
	return refusal
}
