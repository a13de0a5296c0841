package realcluster

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"time"

	"github.com/redisbatch/redisbatch/internal/testing/keyslot"
	"github.com/redisbatch/redisbatch/internal/topology"
)

// A view is what one node believes about each node, by ID.
type view map[string]member

type member struct {
	primaryID string // "" for a primary
	epoch     int    // 0 for a replica
	slots     []topology.Span
}

// nodesText returns the node's reply to CLUSTER NODES.
func (n *node) nodesText() (string, error) {
	text, err := n.admin.ClusterNodes(context.Background()).Result()
	if err != nil {
		return "", fmt.Errorf("CLUSTER NODES on %s: %w", n.Addr(), err)
	}
	return text, nil
}

func (n *node) view() (view, error) {
	text, err := n.nodesText()
	if err != nil {
		return nil, err
	}
	members, err := topology.ParseNodes(text, n.Addr())
	v := view{}
	for _, m := range members {
		if m.Follows != "" {
			m.Epoch = 0
		}
		v[m.ID] = member{primaryID: m.Follows, epoch: int(m.Epoch), slots: m.Slots}
	}
	return v, err
}

func (v view) highestEpoch() int {
	highest := 0
	for _, m := range v {
		highest = max(highest, m.epoch)
	}
	return highest
}

// awaitAgreement waits until the responsive nodes, and those in also, have one
// view, which it returns and makes the basis of NodeOf.
func (c *Cluster) awaitAgreement(also ...*node) (agreed view, err error) {
	err = c.awaitGossip("the nodes to agree", func() (err error) {
		agreed, err = commonView(c.responsiveNodes(also...))
		return err
	})
	if err == nil {
		c.setOwners(agreed)
	}
	return agreed, err
}

func commonView(nodes []*node) (view, error) {
	if len(nodes) == 0 {
		return nil, fatal{errors.New("every node is stopped or frozen")}
	}
	var common view
	err := each(nodes, func(n *node) error {
		v, err := n.view()
		if err == nil && common != nil && !reflect.DeepEqual(v, common) {
			err = fmt.Errorf("%s sees %v, but %s sees %v", n.Addr(), v, nodes[0].Addr(), common)
		}
		common = v
		return err
	})
	if err != nil {
		return nil, err
	}
	// Primaries with one epoch are about to change it, in an order nobody chose.
	taken := map[int]bool{}
	for _, m := range common {
		if m.primaryID == "" && taken[m.epoch] {
			return nil, fmt.Errorf("two primaries have epoch %d", m.epoch)
		}
		taken[m.epoch] = m.primaryID == ""
	}
	return common, nil
}

// awaitGossip is await for news that travels between nodes. When the news is
// slow, it has them exchange it.
func (c *Cluster) awaitGossip(what string, check func() error) error {
	const slow = 500 * time.Millisecond
	lastExchange := time.Now()
	return await(what, func() error {
		err := check()
		if err != nil && time.Since(lastExchange) > slow {
			nodes := c.responsiveNodes()
			err = errors.Join(err, each(nodes, func(n *node) error { return n.meet(nodes) }))
			lastExchange = time.Now()
		}
		return err
	})
}

// NodeOf returns the node that owns key's slot, or -1 if none does. While the
// slot migrates, that is the source.
func (c *Cluster) NodeOf(key string) int {
	// Only a failover changes an owner unasked. Asking for every key would make
	// searches for keys slow.
	owners, age := c.layout()
	if c.config.Replicas > 0 && age > 20*time.Millisecond {
		c.refreshOwners()
		owners, _ = c.layout()
	}
	return owners[keyslot.Of(key)]
}

// refreshOwners adopts the view of the first node that gives one.
func (c *Cluster) refreshOwners() {
	for _, n := range c.responsiveNodes() {
		if v, err := n.view(); err == nil {
			c.setOwners(v)
			return
		}
	}
}

func (c *Cluster) layout() (owners *keyslot.Layout, age time.Duration) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.owners, time.Since(c.ownersRead)
}

func (c *Cluster) setOwners(v view) {
	var owners keyslot.Layout
	for slot := range owners {
		owners[slot] = -1
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	for index, n := range c.nodes {
		for _, r := range v[n.id].slots {
			for slot := r.Start; slot <= r.End; slot++ {
				owners[slot] = index
			}
		}
	}
	c.owners, c.ownersRead = &owners, time.Now()
}
