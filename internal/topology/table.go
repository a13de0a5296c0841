// Package topology knows which node owns each slot. It owns the slot table, its
// refresh, and the choice between a primary and its replicas.
//
// The table may always be wrong. Servers redirect what it sends astray, and
// redirects and silence have it refreshed. Only another cluster would not redirect,
// so the table knows its nodes by ID, and judges each layout and new connection.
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
	roster  atomic.Pointer[roster]
	loaded  atomic.Bool
	single  atomic.Bool
	oneSlot atomic.Bool
	changed atomic.Pointer[chan struct{}]

	lastWaiter atomic.Pointer[chan struct{}] // closed when the latest call to wait for the first load has gone on

	refresher refresher
	history   history

	mu     sync.Mutex
	nodes  map[string]*Node
	closed error
}

// New returns an empty Table. It does no I/O.
func New(source Source, cfg Config) *Table {
	t := &Table{source: source, cfg: cfg, nodes: map[string]*Node{}}
	changed := make(chan struct{})
	t.changed.Store(&changed)
	t.owners.init()
	t.roster.Store(newRoster(Layout{}))
	t.refresher.init(t)
	return t
}

// Await returns once the table has been loaded, and has an old one refreshed. Calls that
// wait return in the order in which they came, so the most urgent are not sent last.
func (t *Table) Await(ctx context.Context, now time.Time) error {
	if t.loaded.Load() {
		t.refresher.soonIfDue(now)
		return nil
	}
	gone := make(chan struct{})
	defer close(gone)
	ahead := t.lastWaiter.Swap(&gone)
	if _, err := t.refresher.soon().wait(ctx); !t.loaded.Load() {
		return err
	}
	if ahead != nil {
		select {
		case <-*ahead:
		case <-ctx.Done():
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

// connected reports whether n can be asked something without a dial.
func (t *Table) connected(n *Node) bool { return n.listed.Load() }

// Owner returns the primary of slot, or nil if none is known. It does no I/O.
func (t *Table) Owner(slot uint16) *Node {
	if t.cfg.Owner != nil {
		t.consultOwner(slot)
	}
	return t.owners.get(int(slot))
}

func (t *Table) consultOwner(slot uint16) {
	addr, known := t.cfg.Owner(int(slot)), t.owners.get(int(slot))
	if addr != "" && (known == nil || known.Addr != addr) {
		t.Moved(slot, t.Node(addr))
	}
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
		t.refresher.soon()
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
	return t.refresher.soon().wait(ctx)
}

// Node returns the node at addr, which it adds if it is new.
func (t *Table) Node(addr string) *Node {
	t.mu.Lock()
	n, closed := t.nodes[addr], t.closed
	if n == nil {
		n = &Node{Addr: addr, greeted: make(chan Layout)}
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
	t.refresher.cancel(err) // this comes last, so that the calls that it wakes can send nothing
}

// Closed returns a channel that is closed when the table is.
func (t *Table) Closed() <-chan struct{} { return t.refresher.ctx.Done() }

// Apply puts layout in the table. A slot that it leaves out keeps its owner.
func (t *Table) Apply(layout Layout) {
	t.enrol(layout)
	listed, losers := map[*Node]bool{}, map[*Node]bool{}
	for _, r := range layout.Ranges {
		nodes := make([]*Node, 0, len(r.Nodes))
		for i, endpoint := range r.Nodes {
			n := t.Node(endpoint.Addr) // a replica is worth knowing, since it can tell the layout
			if (i == 0 || t.cfg.Replicas) && !listed[n] {
				listed[n] = true
				n.near.Store(t.cfg.Zone != "" && t.zoneOf(endpoint) == t.cfg.Zone)
			}
			nodes = append(nodes, n)
		}
		if replicas := nodes[1:]; t.cfg.Replicas {
			nodes[0].replicas.Store(&replicas)
		}
		for _, old := range t.owners.set(r.Start, r.End, nodes[0]) {
			if old != nil {
				losers[old] = true
			}
		}
	}
	for owner := range t.owners.all {
		listed[owner] = true
	}
	for _, n := range t.allNodes() {
		if n.listed.Swap(listed[n]) && !listed[n] {
			losers[n] = true
		}
	}
	t.setSingle(layout.Single)
	t.loaded.Store(true)
	if len(losers) > 0 {
		next := make(chan struct{})
		close(*t.changed.Swap(&next))
	}
	for n := range losers {
		n.Recall()
	}
	t.forgetUnseen()
}

// enrol replaces the roster, and retires the connections that it no longer covers.
func (t *Table) enrol(layout Layout) {
	old, next := t.roster.Load(), newRoster(layout)
	moved := !old.recognises(layout)
	if !moved && layout.served() < NumSlots { // the owners of the other slots stay
		for addr, e := range old.byAddr {
			if !next.lists(addr) && !next.ids[e.ID] && t.Node(addr).listed.Load() {
				next.add(e)
			}
		}
	}
	next.succeed(old)
	t.roster.Store(next)
	for _, n := range t.allNodes() {
		if was := old.byAddr[n.Addr].ID; moved || was != "" && next.lists(n.Addr) && !next.ids[was] {
			n.DropIdle()
		}
	}
}

func (t *Table) zoneOf(endpoint Endpoint) (zone string) {
	if endpoint.Zone != "" || t.cfg.ZoneOf == nil {
		return endpoint.Zone
	}
	_ = lane.Protect(func() error { // a node whose zone is not known still serves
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
