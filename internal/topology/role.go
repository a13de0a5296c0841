package topology

// A Role is what a node is to the table.
type Role uint8

// The roles.
const (
	NoRole Role = iota // a seed, a primary without slots, or a node that has left
	Primary
	Replica
)

// Roles returns every node that t knows. It does no I/O.
func (t *Table) Roles() map[*Node]Role {
	roles, roster := map[*Node]Role{}, t.roster.Load()
	for _, n := range t.allNodes() {
		if roles[n] = NoRole; roster.lists(n.Addr) {
			roles[n] = Replica
		}
	}
	var last *Node
	for slot := range NumSlots {
		if owner := t.owners.get(slot); owner != last && owner != nil {
			roles[owner], last = Primary, owner
		}
	}
	return roles
}
