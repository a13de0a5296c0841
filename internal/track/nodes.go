package track

import (
	"github.com/redisbatch/redisbatch/internal/topology"
	"github.com/redisbatch/redisbatch/internal/wire"
)

// nodes has, by ID, the best that is known of each node of a cluster.
type nodes map[string]node

type node struct {
	*topology.NodeInfo
	contact *contact // It is nil unless the node has said this itself.
}

// mergeViews takes what each node says of itself, or else the latest that another says of it.
func mergeViews(feeds map[string]*feed) nodes {
	all := nodes{}
	for _, f := range feeds {
		for i := range f.view {
			n := &f.view[i]
			switch known, ok := all[n.ID]; {
			case i == 0 && (known.contact == nil || n.Addr < known.Addr): // Of two feeds from a node, the same always wins.
				all[n.ID] = node{n, f.contact}
			case !ok || (known.contact == nil && n.Epoch > known.Epoch):
				all[n.ID] = node{NodeInfo: n}
			}
		}
	}
	return all
}

// termOf returns what each slot's term should be. A slot belongs to the node that claims
// it with the highest epoch. It has no term while two tie, or while its owner or the
// target of its migration is not tracked.
func (all nodes) termOf() func(slot int) term {
	var owners [wire.NumSlots]*node
	for _, n := range all {
		for _, span := range n.Slots {
			for slot := span.Start; slot <= span.End; slot++ {
				switch rival := owners[slot]; {
				case rival == nil || n.Epoch > rival.Epoch:
					owners[slot] = &n
				case n.Epoch == rival.Epoch:
					owners[slot] = &node{NodeInfo: n.NodeInfo}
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
