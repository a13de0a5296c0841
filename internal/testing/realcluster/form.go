package realcluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"sync"

	"github.com/redisbatch/redisbatch/internal/testing/keyslot"
)

// form starts the servers and makes a cluster of them.
func (c *Cluster) form() (err error) {
	nodes := make([]*node, c.config.Primaries*(1+c.config.Replicas))
	errs := make([]error, len(nodes))
	var starting sync.WaitGroup
	for i := range nodes {
		starting.Go(func() { nodes[i], errs[i] = c.startNode(i + 1) })
	}
	starting.Wait()
	c.nodes = slices.DeleteFunc(nodes, func(n *node) bool { return n == nil })
	if err := cmp.Or(errs...); err != nil {
		return err
	}
	if c.atomicCommand, err = nodes[0].detectAtomicCommand(); err != nil {
		return err
	}

	for _, r := range keyslot.Even(c.config.Primaries).Ranges() {
		args := []any{"CLUSTER", "ADDSLOTS"}
		for slot := r.Start; slot <= r.End; slot++ {
			args = append(args, slot)
		}
		if err := nodes[r.Node].do(args...); err != nil {
			return err
		}
	}
	for i, n := range nodes {
		if err := n.meet(nodes[:i]); err != nil {
			return err
		}
	}
	if _, err := c.awaitAgreement(); err != nil {
		return err
	}
	if err := c.attachReplicas(); err != nil {
		return err
	}
	if err := c.awaitHealthy(); err != nil || c.config.Replicas == 0 {
		return err
	}
	// Meeting again drops the link between two nodes for a moment, and a manual
	// failover that starts in that moment is refused or never gets its votes.
	return await("the links between nodes", func() error { return each(nodes, (*node).checkLinked) })
}

// AddPrimary starts a node that owns no slot, and returns its index once every
// responsive node knows it and it serves.
func (c *Cluster) AddPrimary() (int, error) {
	c.reshaping.Lock()
	defer c.reshaping.Unlock()
	v, err := c.awaitAgreement()
	if err != nil {
		return 0, err
	}
	added, err := c.startNode(v.highestEpoch() + 1)
	if err != nil {
		return 0, err
	}
	others := c.responsiveNodes()
	c.mu.Lock()
	index := len(c.nodes)
	c.nodes = append(c.nodes, added)
	c.mu.Unlock()

	if err := added.meet(others); err != nil {
		return 0, err
	}
	if _, err := c.awaitAgreement(); err != nil {
		return 0, err
	}
	return index, await("the new node to serve", added.checkServing)
}

// startNode starts a server that knows no other. Nodes that start with
// different epochs need not negotiate them.
func (c *Cluster) startNode(epoch int) (*node, error) {
	server, err := startServer(c.recipe)
	if err != nil {
		return nil, err
	}
	ctx := context.Background()
	id, idErr := server.admin.Do(ctx, "CLUSTER", "MYID").Text()
	settings, settingsErr := server.admin.ConfigGet(ctx, "*").Result()
	if err := errors.Join(idErr, settingsErr, server.do("CLUSTER", "SET-CONFIG-EPOCH", epoch)); err != nil {
		server.Close()
		return nil, err
	}
	return &node{Server: server, id: id, settings: settings}, nil
}

// meet makes n exchange its state with others now. Gossip alone can take half
// of the node timeout, so this is also worth doing between old acquaintances.
func (n *node) meet(others []*node) error {
	return each(others, func(other *node) error {
		if other == n {
			return nil
		}
		return n.do("CLUSTER", "MEET", host, other.port)
	})
}

func (c *Cluster) replicas() []*node {
	return c.allNodes()[c.config.Primaries : c.config.Primaries*(1+c.config.Replicas)]
}

func (c *Cluster) attachReplicas() error {
	nodes, replicas := c.allNodes(), c.replicas()
	for i, replica := range replicas {
		if err := replica.do("CLUSTER", "REPLICATE", nodes[i%c.config.Primaries].id); err != nil {
			return err
		}
	}
	for p, primary := range nodes[:c.config.Primaries] {
		var own []*Server
		for i := p; i < len(replicas); i += c.config.Primaries {
			own = append(own, replicas[i].Server)
		}
		if err := awaitSync(primary.Server, own...); err != nil {
			return err
		}
	}
	return each(replicas, func(replica *node) error { return replica.meet(nodes) })
}

// awaitSync waits until a primary's empty replicas follow it with an offset above
// zero, before which a cluster does not offer them to clients.
//
// FLUSHALL is replicated even when there is nothing to flush. It must wait for the
// last snapshot to end, or it kills that and crashes Redis 6.2.
func awaitSync(primary *Server, replicas ...*Server) error {
	return await("the replicas to sync", func() error {
		synced := true
		for _, replica := range replicas {
			fields, err := replica.info("replication")
			if err != nil {
				return err
			}
			if fields["master_link_status"] != "up" {
				return fmt.Errorf("%s has no link to its primary", replica.Addr())
			}
			synced = synced && fields["slave_repl_offset"] != "0"
		}
		if synced {
			return nil
		}
		fields, err := primary.info("persistence")
		if err == nil && fields["rdb_bgsave_in_progress"] == "0" {
			err = primary.do("FLUSHALL")
		}
		return errors.Join(fmt.Errorf("a replica of %s has offset 0", primary.Addr()), err)
	})
}

// awaitHealthy waits until all nodes agree, serve, and advertise every replica.
func (c *Cluster) awaitHealthy() error {
	err := c.awaitGossip("every node to serve", func() error {
		return each(c.allNodes(), func(n *node) error {
			if err := n.checkServing(); err != nil {
				return err
			}
			return n.checkAdvertises(c.config.Replicas)
		})
	})
	if err == nil {
		_, err = c.awaitAgreement()
	}
	return err
}

func (n *node) checkServing() error {
	info, err := n.admin.ClusterInfo(context.Background()).Result()
	if err == nil && !strings.Contains(info, "cluster_state:ok") {
		err = fmt.Errorf("%s says that the cluster is down", n.Addr())
	}
	return err
}

// unlinked matches a line of CLUSTER NODES whose node has yet to join, is not
// connected, or has a ping to answer: the fifth field says when that was sent.
var unlinked = regexp.MustCompile(`(?m)^.*(handshake|disconnected).*$|^(\S+ ){4}[^0].*$`)

// checkLinked returns an error unless every node has answered n on its present link.
func (n *node) checkLinked() error {
	text, err := n.nodesText()
	if line := unlinked.FindString(text); line != "" {
		return fmt.Errorf("%s has no working link to %s", n.Addr(), line)
	}
	return err
}

// checkAdvertises returns an error unless n tells clients that every node is
// online, and that every slot has this many replicas.
func (n *node) checkAdvertises(replicas int) error {
	ctx := context.Background()
	ranges, err := n.admin.ClusterSlots(ctx).Result()
	if err != nil {
		return err
	}
	for _, r := range ranges {
		if len(r.Nodes) != 1+replicas {
			return fmt.Errorf("%s lists %d nodes for slot %d", n.Addr(), len(r.Nodes), r.Start)
		}
	}
	shards, err := n.admin.ClusterShards(ctx).Result()
	if err != nil && !strings.Contains(err.Error(), "nknown subcommand") { // before Redis 7
		return err
	}
	for _, shard := range shards {
		for _, member := range shard.Nodes {
			if member.Health != "online" {
				return fmt.Errorf("%s calls node %s %q", n.Addr(), member.ID, member.Health)
			}
		}
	}
	return nil
}
