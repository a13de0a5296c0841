package clustertest

import (
	"fmt"
	"maps"
	"slices"
	"strconv"

	"github.com/redisbatch/redisbatch/internal/testing/keyslot"
)

// answerCluster answers the CLUSTER subcommands that clients learn from.
func (s *session) answerCluster(cmd command) {
	switch sub, args := cmd.subcommand(), span(cmd, 2, len(cmd)); {
	case sub == "SLOTS":
		s.writeSlots()
	case sub == "SHARDS":
		s.writeShards()
	case sub == "NODES":
		s.writeNodes()
	case sub == "MYID":
		s.peer.WriteBulk(s.node.id())
	case sub == "INFO":
		s.peer.WriteBulk(fmt.Sprintf("cluster_state:ok\r\ncluster_slots_assigned:%[1]d\r\ncluster_slots_ok:%[1]d\r\ncluster_known_nodes:%d\r\n",
			keyslot.Count, len(s.cluster.nodes)))
	case sub == "KEYSLOT" && len(args) == 1:
		s.peer.WriteInt(keyslot.Of(args[0]))
	case sub == "COUNTKEYSINSLOT" && len(args) == 1:
		if slot, err := strconv.Atoi(args[0]); err != nil || keyslot.Check(slot) != nil {
			s.peer.WriteError("ERR Invalid slot")
		} else {
			s.peer.WriteInt(len(s.cluster.store.keysInSlot(s.node.db(), slot)))
		}
	case sub == "GETKEYSINSLOT" && len(args) == 2:
		s.writeKeysInSlot(args[0], args[1])
	default:
		s.peer.WriteError(fmt.Sprintf("ERR clustertest does not support CLUSTER %s with %d arguments", sub, len(args)))
	}
}

func (s *session) writeKeysInSlot(slotArg, limitArg string) {
	slot, slotErr := strconv.Atoi(slotArg)
	limit, limitErr := strconv.Atoi(limitArg)
	if slotErr != nil || limitErr != nil || keyslot.Check(slot) != nil || limit < 0 {
		s.peer.WriteError("ERR Invalid slot or number of keys")
		return
	}
	s.peer.WriteStrings(span(s.cluster.store.keysInSlot(s.node.db(), slot), 0, limit))
}

func (s *session) writeSlots() {
	ranges := s.cluster.owners.Ranges()
	s.peer.WriteLen(len(ranges))
	for _, r := range ranges {
		shard := s.cluster.shard(s.cluster.nodes[r.Node])
		s.peer.WriteLen(2 + len(shard))
		s.peer.WriteInt(r.Start)
		s.peer.WriteInt(r.End)
		for _, n := range shard {
			s.peer.WriteLen(3)
			s.peer.WriteBulk(n.addr.IP.String())
			s.peer.WriteInt(n.addr.Port)
			s.peer.WriteBulk(n.id())
		}
	}
}

func (s *session) writeShards() {
	primaries := slices.DeleteFunc(slices.Clone(s.cluster.nodes), func(n *node) bool { return n.primary != nil })
	s.peer.WriteLen(len(primaries))
	for _, n := range primaries {
		s.peer.WriteMapLen(2)
		s.peer.WriteBulk("slots")
		ranges := s.cluster.rangesOf(n)
		s.peer.WriteLen(2 * len(ranges))
		for _, r := range ranges {
			s.peer.WriteInt(r.Start)
			s.peer.WriteInt(r.End)
		}

		shard := s.cluster.shard(n)
		s.peer.WriteBulk("nodes")
		s.peer.WriteLen(len(shard))
		for _, member := range shard {
			s.writeShardMember(member)
		}
	}
}

func (s *session) writeShardMember(n *node) {
	host, role := n.addr.IP.String(), "master"
	if n.primary != nil {
		role = "replica"
	}
	texts := []string{"id", n.id(), "ip", host, "endpoint", host, "role", role, "health", "online"}
	s.peer.WriteMapLen(len(texts)/2 + 2)
	for _, text := range texts {
		s.peer.WriteBulk(text)
	}
	s.peer.WriteBulk("port")
	s.peer.WriteInt(n.addr.Port)
	s.peer.WriteBulk("replication-offset")
	s.peer.WriteInt(0)
}

func (s *session) writeNodes() {
	var text []byte
	for _, n := range s.cluster.nodes {
		flags, follows, epoch := "master", "-", n.epoch
		if n.primary != nil {
			flags, follows, epoch = "slave", n.primary.id(), n.primary.epoch
		}
		if n == s.node {
			flags = "myself," + flags
		}
		text = fmt.Appendf(text, "%s %s@0 %s %s 0 0 %d connected", n.id(), n.addr, flags, follows, epoch)
		for _, r := range s.cluster.rangesOf(n) {
			text = fmt.Appendf(text, " %d", r.Start)
			if r.End > r.Start {
				text = fmt.Appendf(text, "-%d", r.End)
			}
		}
		if n == s.node {
			text = s.cluster.appendOpenSlots(text, n)
		}
		text = append(text, '\n')
	}
	s.peer.WriteBulk(string(text))
}

// appendOpenSlots adds the migrations that n takes part in, which only its own
// line of its own CLUSTER NODES shows.
func (c *Cluster) appendOpenSlots(text []byte, n *node) []byte {
	for _, slot := range slices.Sorted(maps.Keys(c.importers)) {
		switch source, target := c.nodes[c.owners[slot]], c.nodes[c.importers[slot]]; n {
		case source:
			text = fmt.Appendf(text, " [%d->-%s]", slot, target.id())
		case target:
			text = fmt.Appendf(text, " [%d-<-%s]", slot, source.id())
		}
	}
	return text
}

func (c *Cluster) rangesOf(n *node) []keyslot.Range {
	return slices.DeleteFunc(c.owners.Ranges(), func(r keyslot.Range) bool { return r.Node != n.index })
}
