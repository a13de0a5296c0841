package scan

import (
	"bytes"
	"slices"

	"github.com/redisbatch/redisbatch/internal/topology"
)

// A view is what a node says of itself and its cluster at one moment.
type view struct {
	runID string
	self  topology.NodeInfo
	text  []byte // the reply to CLUSTER NODES; nil if the server is no cluster node

	owned    topology.SlotSet
	whole    topology.SlotSet // the slots of which it has every key
	arriving topology.SlotSet // the slots of which it keeps every key that it is sent
}

// standaloneView returns the view of a server that is no cluster node.
func standaloneView() *view {
	all := topology.AllSlots()
	return &view{owned: all, whole: all, arriving: all}
}

// parseView reads the reply to CLUSTER NODES of the node at from. It parses only
// that node's own line, since one comes with every page and few need the others.
func parseView(text []byte, from string) (*view, error) {
	var own []byte
	for line := range bytes.Lines(text) {
		if bytes.Contains(line, []byte("myself")) {
			own = append(own, line...)
		}
	}
	nodes, err := topology.ParseNodes(string(own), from)
	if err != nil {
		return nil, err
	}
	v := &view{self: nodes[0], text: text}
	for _, span := range v.self.Slots {
		v.owned.AddSpan(span)
	}
	var migrating topology.SlotSet
	for slot := range v.self.Migrating {
		migrating.Add(slot)
	}
	v.whole = v.owned.Minus(migrating)
	v.arriving = v.whole
	for slot := range v.self.Importing {
		v.arriving.Add(slot)
	}
	return v, nil
}

// targetOf returns the address of the node that slot migrates to, or "".
func (v *view) targetOf(slot int) string {
	return v.addrOf(func(n topology.NodeInfo) bool { return n.ID == v.self.Migrating[slot] })
}

// ownerOf returns the address of the node that owns slot, or "".
func (v *view) ownerOf(slot int) string {
	return v.addrOf(func(n topology.NodeInfo) bool {
		return slices.ContainsFunc(n.Slots, func(s topology.Span) bool { return s.Start <= slot && slot <= s.End })
	})
}

func (v *view) addrOf(wanted func(topology.NodeInfo) bool) string {
	nodes, _ := topology.ParseNodes(string(v.text), v.self.Addr) // If it fails, the slot stays pending.
	if i := slices.IndexFunc(nodes, wanted); i >= 0 {
		return nodes[i].Addr
	}
	return ""
}

// groupSlots splits slots by address. It leaves out those whose address is "".
func groupSlots(slots topology.SlotSet, addrOf func(slot int) string) map[string]*topology.SlotSet {
	groups := map[string]*topology.SlotSet{}
	for slot := range slots.All {
		addr := addrOf(slot)
		if addr == "" {
			continue
		}
		if groups[addr] == nil {
			groups[addr] = new(topology.SlotSet)
		}
		groups[addr].Add(slot)
	}
	return groups
}
