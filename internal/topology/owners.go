package topology

import (
	"slices"
	"sync"
	"sync/atomic"
)

// blockSize is how many slots share an entry in the short table.
const blockSize = 64

// owners maps slots to nodes, and can be read without a lock. It holds the nodes'
// IDs, because the collector would scan a table of pointers in every cycle.
type owners struct {
	ids []atomic.Uint32 // by slot; 0 while no owner is known

	// blocks has the ID for each block of slots with one owner, and otherwise 0.
	// It stays in the CPU's cache, where ids would cost a miss for each key.
	blocks [NumSlots / blockSize]atomic.Uint32

	byID atomic.Pointer[[]*Node] // replaced, never changed
	mu   sync.Mutex              // held to change ids and blocks
}

func (o *owners) init() {
	o.ids = make([]atomic.Uint32, NumSlots)
	o.byID.Store(&[]*Node{nil})
}

// get returns the owner of slot, or nil.
func (o *owners) get(slot int) *Node {
	id := o.blocks[slot/blockSize].Load()
	if id == 0 {
		id = o.ids[slot].Load()
	}
	return (*o.byID.Load())[id]
}

// set gives the slots from start to end to n. It returns their other old owners,
// with nil for none and perhaps with repeats.
func (o *owners) set(start, end int, n *Node) (old []*Node) {
	o.mu.Lock()
	defer o.mu.Unlock()
	for block := start / blockSize; block <= end/blockSize; block++ {
		whole := uint32(n.ID)
		if o.blocks[block].Load() == whole {
			continue
		}
		for slot := block * blockSize; slot < (block+1)*blockSize; slot++ {
			switch id := o.ids[slot].Load(); {
			case int(id) == n.ID:
			case slot < start || slot > end:
				whole = 0
			default:
				o.ids[slot].Store(uint32(n.ID))
				old = slices.Compact(append(old, (*o.byID.Load())[id]))
			}
		}
		o.blocks[block].Store(whole)
	}
	return old
}

// all yields every node that owns a slot, perhaps more than once.
func (o *owners) all(yield func(*Node) bool) {
	for slot := 0; slot < NumSlots; slot++ {
		if n := o.get(slot); n != nil && !yield(n) {
			return
		}
		if o.blocks[slot/blockSize].Load() != 0 {
			slot |= blockSize - 1
		}
	}
}

// add gives n its ID. It needs Table.mu held, as does remove.
func (o *owners) add(n *Node) {
	nodes := append(slices.Clone(*o.byID.Load()), n)
	n.ID = len(nodes) - 1
	o.byID.Store(&nodes)
}

func (o *owners) remove(n *Node) {
	nodes := slices.Clone(*o.byID.Load())
	nodes[n.ID] = nil
	o.byID.Store(&nodes)
}
