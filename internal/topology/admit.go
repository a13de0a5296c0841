package topology

import "errors"

// ErrReplica refuses a connection that was meant for a primary.
var ErrReplica = errors.New("role: the server is a replica now: have the address lead to the primary alone")

// An Introduction is what a server has said of itself in a handshake.
type Introduction struct {
	Mode   string  // HELLO's: standalone, cluster or sentinel; "" if it would not say
	Role   Role    // NoRole if it is a cluster node, or would not say
	ConnID string  // HELLO's id, which the server has given the connection
	ID     string  // "" if it would not say
	View   *Layout // nil if it need not be checked against the members
}

// A strangerError refuses a connection. The view that its server gave still counts
// in a survey, which is how a rebuilt cluster is found.
type strangerError struct{ view Layout }

func (*strangerError) Error() string {
	return "the address leads to a server that is not a known node of this Client's cluster"
}

// Knows reports whether id is that of a member.
func (t *Table) Knows(id string) bool { return t.members.Load().ids[id] }

// Hostname returns the name that the node at addr announces, or "".
func (t *Table) Hostname(addr string) string { return t.members.Load().byAddr[addr].Hostname }

// Admit judges a new connection to addr, which must not be used after an error.
//
// The verdict can change outside a cluster, and for any server while the table has no members
// to judge it by. So revoked must be asked before each use, by one goroutine at a time.
func (t *Table) Admit(addr string, intro Introduction) (revoked func() bool, err error) {
	n := t.Node(addr)
	n.roles.note(intro.Role)
	var final bool
	judge := func() error {
		loaded := t.Loaded()
		switch {
		case intro.Role == Replica && (!loaded || n.primary.Load()) && !n.roles.readerEndpoint():
			return ErrReplica
		case intro.View != nil && !t.members.Load().admits(addr, intro.ID, *intro.View):
			return &strangerError{*intro.View}
		}
		final = loaded && intro.Role != Replica
		return nil
	}
	if err := judge(); err != nil {
		return nil, err
	}
	if !t.Loaded() {
		n.firstView.Store(intro.View)
	} else if intro.View != nil && !intro.View.Single && t.Single() { // The server has become a cluster node.
		t.setSingle(false)
		t.RefreshSoon()
	}
	number := n.roles.admitted.Add(1)
	return func() bool {
		return (!final && judge() != nil) || (intro.Role == Primary && !n.roles.vouchesFor(intro.ConnID, number))
	}, nil
}
