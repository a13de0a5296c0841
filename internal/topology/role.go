package topology

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"github.com/redisbatch/redisbatch/internal/resp"
)

// A Role is what a node is to the table, or says that it is.
type Role uint8

// The roles.
const (
	NoRole Role = iota // to the table: a seed, a primary without slots, or a node that has left
	Primary
	Replica
)

// ReplicaDials is how many connections to an address must lead to a replica before it is taken
// for a reader endpoint. A name may lead in turn to a primary and to each of its replicas.
const ReplicaDials = 4

// Hello asks a server for its mode and role. Every user may send it.
var Hello = []string{"hello"}

// ParseHello reads the reply to [Hello]. A cluster node has NoRole here: once it is
// demoted it redirects, so it needs no watching.
func ParseHello(reply []resp.Value) Introduction {
	fields := resp.Fields(reply)
	intro := Introduction{Mode: fields["mode"], ConnID: fields["id"]}
	if intro.Mode != "cluster" {
		intro.Role = map[string]Role{"master": Primary, "replica": Replica}[fields["role"]]
	}
	return intro
}

// A roleHistory is what the servers at one address have said that they are.
type roleHistory struct {
	wasPrimary atomic.Bool
	replicas   atomic.Int64 // how many times one has said so

	admitted  atomic.Int64 // numbers the connections
	checkedID atomic.Value // the ConnID of the connection that was last asked
	checked   atomic.Int64 // the number of that connection
}

// vouchesFor reports whether the checks of the role cover a connection. Only one is asked, and
// those that are older than that one may lead to a server that the address has left since.
func (h *roleHistory) vouchesFor(connID string, number int64) bool {
	if connID != "" && h.checkedID.Load() == connID {
		h.checked.Store(number)
	}
	return number >= h.checked.Load()
}

func (h *roleHistory) note(role Role) {
	switch role {
	case Primary:
		h.wasPrimary.Store(true)
	case Replica:
		h.replicas.Add(1)
	}
}

// readerEndpoint reports whether the address has only ever led to replicas.
func (h *roleHistory) readerEndpoint() bool {
	return !h.wasPrimary.Load() && h.replicas.Load() >= ReplicaDials
}

// CheckRole asks the server for its role. If it is the table's primary and has been demoted,
// the error is [ErrReplica], and its connections are retired: the address may lead to the
// successor by now.
func (n *Node) CheckRole(ctx context.Context, timeout time.Duration) (Role, error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	replies, err := n.Ask(ctx, Hello)
	if errors.Is(err, ErrReplica) { // It has said so in a handshake.
		return Replica, err
	}
	if err != nil {
		return NoRole, err
	}
	return n.judgeRole(replies[0])
}

func (n *Node) judgeRole(hello []resp.Value) (Role, error) {
	intro := ParseHello(hello)
	n.roles.checkedID.Store(intro.ConnID)
	n.roles.note(intro.Role)
	if intro.Role == Replica && n.primary.Load() && n.roles.wasPrimary.Load() {
		n.DropIdle()
		return Replica, ErrReplica
	}
	return intro.Role, nil
}

// Roles returns every node that t knows, in the order of their addresses, and the role of each. It does no I/O.
func (t *Table) Roles() (nodes []*Node, roles map[*Node]Role) {
	roles = map[*Node]Role{}
	for _, n := range t.allNodes() {
		roles[n] = NoRole
		if t.members.Load().lists(n.Addr) {
			roles[n] = Replica
		}
	}
	for owner := range t.owners.all {
		roles[owner] = Primary
	}
	return slices.SortedFunc(maps.Keys(roles), func(a, b *Node) int { return cmp.Compare(a.Addr, b.Addr) }), roles
}
