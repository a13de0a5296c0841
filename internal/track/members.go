package track

import (
	"github.com/redisbatch/redisbatch/internal/topology"
	"github.com/redisbatch/redisbatch/internal/wire"
)

// members has, by ID, the best that is known of each node of a cluster.
type members map[string]member

type member struct {
	*topology.Member
	contact *contact // It is nil unless the node has said this itself.
}

// mergeMembers takes what each node says of itself, or else the latest that another says of it.
func mergeMembers(feeds map[string]*feed) members {
	all := members{}
	for _, f := range feeds {
		for i := range f.members {
			m := &f.members[i]
			switch known, ok := all[m.ID]; {
			case i == 0 && (known.contact == nil || m.Addr < known.Addr): // Of two feeds from a node, the same always wins.
				all[m.ID] = member{m, f.contact}
			case !ok || (known.contact == nil && m.Epoch > known.Epoch):
				all[m.ID] = member{Member: m}
			}
		}
	}
	return all
}

// termOf returns what each slot's term should be. A slot belongs to the node that claims
// it with the highest epoch. It has no term while two tie, or while its owner or the
// target of its migration is not tracked.
func (all members) termOf() func(slot int) term {
	var owners [wire.NumSlots]*member
	for _, m := range all {
		for _, span := range m.Slots {
			for slot := span.Start; slot <= span.End; slot++ {
				switch rival := owners[slot]; {
				case rival == nil || m.Epoch > rival.Epoch:
					owners[slot] = &m
				case m.Epoch == rival.Epoch:
					owners[slot] = &member{Member: m.Member}
				}
			}
		}
	}
	return func(slot int) term {
		if owner := owners[slot]; owner != nil {
			id, migrating := owner.Migrating[slot]
			if !migrating {
				return term{owner: owner.contact}
			}
			if target := all[id].contact; target != nil {
				return term{owner.contact, target}
			}
		}
		return term{}
	}
}
