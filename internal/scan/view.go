package scan

import (
	"slices"

	"github.com/redisbatch/redisbatch/internal/topology"
)

// A view is what a node says of itself and its cluster at one moment.
type view struct {
	runID   string
	epoch   uint64
	members []topology.Member // the node itself first; nil if it is no cluster node

	owned    topology.SlotSet
	whole    topology.SlotSet // the slots of which it has every key
	arriving topology.SlotSet // the slots of which it keeps every key that it is sent
}

// standaloneView returns the view of a server that is no cluster node.
func standaloneView() *view {
	all := topology.AllSlots()
	return &view{owned: all, whole: all, arriving: all}
}

// clusterView returns the view of the first of members.
func clusterView(members []topology.Member) *view {
	self := &members[0]
	v := &view{epoch: self.Epoch, members: members}
	for _, span := range self.Slots {
		for slot := span.Start; slot <= span.End; slot++ {
			v.owned.Add(slot)
		}
	}
	var migrating topology.SlotSet
	for slot := range self.Migrating {
		migrating.Add(slot)
	}
	v.whole = v.owned.Minus(migrating)
	v.arriving = v.whole
	for slot := range self.Importing {
		v.arriving.Add(slot)
	}
	return v
}

// targetOf returns the address of the node that slot migrates to, or "".
func (v *view) targetOf(slot int) string {
	return v.addrOf(func(m topology.Member) bool { return m.ID == v.members[0].Migrating[slot] })
}

// ownerOf returns the address of the node that owns slot, or "".
func (v *view) ownerOf(slot int) string {
	return v.addrOf(func(m topology.Member) bool {
		return slices.ContainsFunc(m.Slots, func(s topology.Span) bool { return s.Start <= slot && slot <= s.End })
	})
}

func (v *view) addrOf(wanted func(topology.Member) bool) string {
	if i := slices.IndexFunc(v.members, wanted); i >= 0 {
		return v.members[i].Addr
	}
	return ""
}

// groupSlots splits slots by address. It leaves out those whose address is "".
func groupSlots(slots topology.SlotSet, addrOf func(slot int) string) map[string]*topology.SlotSet {
	groups := map[string]*topology.SlotSet{}
	for slot := range slots.All() {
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
