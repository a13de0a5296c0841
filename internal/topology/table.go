// Package topology knows which node owns each slot. It owns the slot table, its
// refresh, and the choice between a primary and its replicas.
//
// The table may always be wrong. A cluster's nodes redirect what it sends astray, and
// redirects and silence have it refreshed. Two kinds of server would not redirect:
//
//   - One of another deployment. So the table knows its members by ID (membership.go),
//     votes on each layout (ballot.go) and judges each new connection (admit.go).
//   - A demoted primary outside a cluster. So it is asked for its role (role.go), on each
//     new connection and with each refresh.
//
// Table.mu is never held while a [Source] is asked for a layout, or a node is called.
package topology

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redisbatch/redisbatch/internal/callback"
	"github.com/redisbatch/redisbatch/internal/lane"
)

// A Source is a way to reach a cluster.
type Source interface {
	// Transport returns the way to addr. It does no I/O.
	Transport(addr string) lane.Transport

	// Layout finds out the layout, for instance with [Table.AskAround].
	Layout(ctx context.Context, t *Table) (Layout, error)
}

// Config tunes a [Table].
type Config struct {
	Lane lane.Config

	ReloadInterval time.Duration // the age at which a call has the table refreshed

	// Unredirected says that the servers may never redirect. A call that finds the table
	// twice as old as ReloadInterval then waits briefly for the refresh.
	Unredirected bool

	Replicas bool // reads go to replicas
	Zone     string
	ZoneOf   func(addr string) string

	// Owner, if it is set, overrules the table for each key. It returns "" if it cannot say.
	Owner func(slot int) (addr string)
}

var errLeft = errors.New("the node has left the cluster")

// A Table maps slots to nodes.
type Table struct {
	source    Source
	cfg       Config
	redirects atomic.Uint64

	owners  owners
	members atomic.Pointer[membership]
	loaded  atomic.Bool
	single  atomic.Bool
	oneSlot atomic.Bool
	changed atomic.Pointer[chan struct{}]

	refresher refresher
	history   history

	mu     sync.Mutex
	nodes  map[string]*Node
	closed error
}

// New returns an empty Table. It does no I/O.
func New(source Source, cfg Config) *Table {
	t := &Table{source: source, cfg: cfg, nodes: map[string]*Node{}}
	t.changed.Store(new(make(chan struct{})))
	t.owners.init()
	t.members.Store(&membership{})
	t.refresher.table = t
	t.refresher.ctx, t.refresher.cancel = context.WithCancelCause(context.Background())
	return t
}

// Await returns once the table has been loaded, and has an old one refreshed.
func (t *Table) Await(ctx context.Context, now time.Time) error {
	if t.loaded.Load() {
		t.refresher.ifDue(ctx, now)
	} else if first := t.refresher.first(); first != nil {
		if _, err := first.wait(ctx); !t.loaded.Load() {
			return err
		}
	}
	return nil
}

// Loaded reports whether the table has had its first layout.
func (t *Table) Loaded() bool { return t.loaded.Load() }

// Single reports whether the table is of one server that is not a cluster node.
func (t *Table) Single() bool { return t.single.Load() }

// OneSlot reports whether any keys may share a command, so that none need be hashed.
func (t *Table) OneSlot() bool { return t.oneSlot.Load() }

// SplitBySlot records that a single endpoint refuses commands that span slots.
func (t *Table) SplitBySlot() { t.oneSlot.Store(false) }

func (t *Table) setSingle(single bool) {
	if t.single.Swap(single) != single {
		t.oneSlot.Store(single)
	}
}

// Owner returns the primary of slot, or nil if none is known. It does no I/O.
func (t *Table) Owner(slot uint16) *Node {
	if t.cfg.Owner != nil {
		addr := t.cfg.Owner(int(slot))
		if known := t.owners.get(int(slot)); addr != "" && (known == nil || known.Addr != addr) {
			t.Moved(slot, t.Node(addr))
		}
	}
	return t.owners.get(int(slot))
}

// Changed returns a channel that is closed when a refresh next gives a slot to another node.
func (t *Table) Changed() <-chan struct{} { return *t.changed.Load() }

// Moved records a MOVED. Slots seldom move alone, so the rest is asked for too.
func (t *Table) Moved(slot uint16, owner *Node) {
	owner.listed.Store(true)
	if len(t.owners.set(int(slot), int(slot), owner)) > 0 {
		t.RefreshSoon()
	}
}

// Target returns the node that a MOVED or ASK reply of from names.
func (t *Table) Target(reply string, from *Node) *Node {
	t.redirects.Add(1)
	return t.Node(RedirectAddr(reply, from.Addr))
}

// Redirects returns how often Target has been called.
func (t *Table) Redirects() uint64 { return t.redirects.Load() }

// RefreshSoon has the layout asked for, in the background.
func (t *Table) RefreshSoon() {
	if !t.single.Load() {
		t.refresher.soon(true)
	}
}

// Refresh returns a layout that was asked for after this call began.
func (t *Table) Refresh(ctx context.Context) (Layout, error) {
	if err := t.Await(ctx, time.Now()); err != nil {
		return Layout{}, err
	}
	if t.single.Load() {
		return SingleLayout(t.owners.get(0).Addr), nil
	}
	return t.refresher.soon(true).wait(ctx)
}

// Node returns the node at addr, which it adds if it is new.
func (t *Table) Node(addr string) *Node {
	t.mu.Lock()
	n := t.nodes[addr]
	closed := t.closed
	if n == nil {
		n = &Node{Addr: addr}
		n.Node = lane.NewNode(t.source.Transport(addr), &t.cfg.Lane, func() {
			if n.listed.Load() {
				t.refresher.afterSilence()
			}
		})
		t.nodes[addr] = n
		t.owners.add(n)
	}
	n.seenAt = time.Now()
	t.mu.Unlock()
	if closed != nil {
		n.Close(closed)
	}
	return n
}

func (t *Table) allNodes() []*Node {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.Collect(maps.Values(t.nodes))
}

// Close ends the refresh and every node's work with err.
func (t *Table) Close(err error) {
	t.mu.Lock()
	t.closed = err
	t.mu.Unlock()
	for _, n := range t.allNodes() {
		n.Close(err)
	}
	t.refresher.cancel(err) // This comes last, so that the calls that it wakes can send nothing.
}

// Closed returns a channel that is closed when the table is.
func (t *Table) Closed() <-chan struct{} { return t.refresher.ctx.Done() }

// Apply puts layout in the table. A slot that it leaves out keeps its owner.
func (t *Table) Apply(layout Layout) {
	t.enrol(layout)
	roles := map[*Node]Role{}
	losers := map[*Node]bool{}
	for _, r := range layout.Ranges {
		var nodes []*Node
		for i, endpoint := range r.Nodes {
			n := t.Node(endpoint.Addr) // A replica is worth knowing, since it can tell the layout.
			if (i == 0 || t.cfg.Replicas) && roles[n] == NoRole {
				roles[n] = Replica
				n.near.Store(t.cfg.Zone != "" && t.zoneOf(endpoint) == t.cfg.Zone)
			}
			nodes = append(nodes, n)
		}
		if t.cfg.Replicas {
			nodes[0].replicas.Store(new(nodes[1:]))
		}
		nodes[0].primary.Store(true) // before any call can find it
		for _, old := range t.owners.set(r.Start, r.End, nodes[0]) {
			if old != nil {
				losers[old] = true
			}
		}
	}
	for owner := range t.owners.all {
		roles[owner] = Primary
	}
	for _, n := range t.allNodes() {
		n.primary.Store(roles[n] == Primary)
		if listed := roles[n] != NoRole; n.listed.Swap(listed) && !listed {
			losers[n] = true
		}
	}
	t.setSingle(layout.Single)
	t.loaded.Store(true)
	if len(losers) > 0 {
		close(*t.changed.Swap(new(make(chan struct{}))))
	}
	for n := range losers {
		n.Recall()
	}
	t.forgetUnseen()
}

// enrol replaces the members, and retires the connections to servers that have left them.
// The owners of the slots that layout leaves out stay members.
func (t *Table) enrol(layout Layout) {
	old := t.members.Load()
	moved := !old.recognises(layout)
	partial := !moved && layout.Served() < NumSlots
	next := old.next(layout, func(addr string) bool { return partial && t.Node(addr).listed.Load() })
	t.members.Store(next)
	for _, n := range t.allNodes() {
		if was := old.byAddr[n.Addr].ID; moved || (was != "" && next.lists(n.Addr) && !next.ids[was]) {
			n.DropIdle()
		}
	}
}

func (t *Table) zoneOf(endpoint Endpoint) (zone string) {
	if endpoint.Zone != "" || t.cfg.ZoneOf == nil {
		return endpoint.Zone
	}
	_ = callback.Protect(func() error { // a node whose zone is not known still serves
		zone = t.cfg.ZoneOf(endpoint.Addr)
		return nil
	})
	return zone
}

func (t *Table) forgetUnseen() {
	t.mu.Lock()
	defer t.mu.Unlock()
	for addr, n := range t.nodes {
		if !n.listed.Load() && time.Since(n.seenAt) > forgetAfter && !n.Busy() {
			delete(t.nodes, addr)
			t.owners.remove(n)
			go n.Close(errLeft)
		}
	}
}
