package redisbatch

import (
	"context"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"time"
	"weak"

	"github.com/redis/go-redis/v9"
)

// A node is a server, known by its address.
type node struct {
	id   int // small and unique, to index by
	addr string

	client    atomic.Pointer[redis.Client] // nil until go-redis has shown one
	replicas  atomic.Pointer[[]*node]
	doubtedAt atomic.Pointer[time.Time] // when it last failed to answer; nil if it has answered since
	probed    atomic.Bool               // a CLUSTER SLOTS is under way to it
	watched   atomic.Bool               // a watchdog is set
	answered  atomic.Bool               // since the watchdog was set
	seenAt    time.Time                 // guarded by topology.mu

	// Small chunks have lanes of their own, so that they never wait behind a large batch.
	small, bulk lanes
}

func (n *node) lanesFor(k *chunk) *lanes {
	if k.small() {
		return &n.small
	}
	return &n.bulk
}

func (n *node) busy() bool { return n.small.busy() || n.bulk.busy() }

// topology knows which node owns each slot, and go-redis's client for each node.
//
// It keeps a table of its own because go-redis's is slow to ask for each key,
// learns nothing from node clients' redirects, and is reloaded from a random
// node, which takes a whole read timeout when that node is the frozen one.
// The table may always be wrong: servers redirect what it sends astray.
type topology struct {
	opts         *Options
	cluster      *redis.ClusterClient                               // nil for a single server
	owners       []atomic.Pointer[node]                             // by slot; an entry is nil while no owner is known
	customLayout func(context.Context) ([]redis.ClusterSlot, error) // the cluster client's ClusterSlots option
	loaded       atomic.Bool

	// go-redis takes mu, through OnNewNode, with a lock of its own held. So
	// nothing may call the cluster client while holding mu.
	mu     sync.Mutex
	nodes  map[string]*node
	nextID int

	refresher
}

func newSingleTopology(client *redis.Client, opts *Options) *topology {
	t := &topology{opts: opts, owners: make([]atomic.Pointer[node], 1), nodes: map[string]*node{}}
	only := t.node(client.Options().Addr)
	only.client.Store(client)
	t.owners[0].Store(only)
	t.loaded.Store(true)
	return t
}

func newClusterTopology(cluster *redis.ClusterClient, opts *Options) *topology {
	t := &topology{opts: opts, cluster: cluster, owners: make([]atomic.Pointer[node], NumSlots), nodes: map[string]*node{}}
	t.customLayout = cluster.Options().ClusterSlots
	// This is the only way to some clients, such as that of a replica which has
	// just joined. The callback cannot be removed, so it must not keep t alive.
	weakTopology := weak.Make(t)
	cluster.OnNewNode(func(client *redis.Client) {
		if t := weakTopology.Value(); t != nil {
			t.adopt(client)
		}
	})
	return t
}

// owner returns the primary of slot, or nil if none is known. It does no I/O.
func (t *topology) owner(slot uint16) *node {
	if t.customLayout != nil {
		// These servers may never redirect, so a stale entry would stay wrong.
		_ = t.copyOwners(int(slot), int(slot)) // if it fails, the old owner stays
	}
	return t.owners[slot].Load()
}

func (t *topology) readOnlyClient() bool { return t.cluster != nil && t.cluster.Options().ReadOnly }

// node returns the node at addr, which it adds if it is new.
func (t *topology) node(addr string) *node {
	t.mu.Lock()
	defer t.mu.Unlock()
	n := t.nodes[addr]
	if n == nil {
		n = &node{id: t.nextID, addr: addr}
		n.small.topology, n.small.node, n.bulk.topology, n.bulk.node = t, n, t, n
		t.nodes[addr] = n
		t.nextID++
	}
	n.seenAt = time.Now()
	return n
}

// adopt files client under the address that it dials and the one that its
// server announces, and returns the node that redirects will name.
func (t *topology) adopt(client *redis.Client) *node {
	n := t.node(client.Options().Addr)
	n.client.Store(client)
	if announced := client.NodeAddress(); announced != "" {
		n = t.node(resolveAddr(announced, n))
		n.client.Store(client)
	}
	return n
}

// clientOf returns go-redis's client for n, or nil if a short search finds none.
func (t *topology) clientOf(n *node) *redis.Client {
	if n.client.Load() == nil {
		t.awaitCensus()
	}
	return n.client.Load()
}

// moved records a MOVED. Slots seldom move alone, so the rest is asked for too.
func (t *topology) moved(slot uint16, owner *node) {
	if t.owners[slot].Swap(owner) != owner {
		t.refreshSoon()
	}
}

// redirectTarget returns the node that a MOVED or ASK reply of from names.
func (t *topology) redirectTarget(reply string, from *node) *node {
	return t.node(redirectAddr(reply, from))
}

func redirectAddr(reply string, from *node) string {
	return resolveAddr(reply[strings.LastIndexByte(reply, ' ')+1:], from)
}

// resolveAddr spells an address that from has announced as go-redis does.
// Servers do not bracket IPv6 hosts, and mean their own host by an empty one.
func resolveAddr(addr string, from *node) string {
	colon := strings.LastIndexByte(addr, ':')
	if colon < 0 {
		return addr
	}
	host := strings.Trim(addr[:colon], "[]")
	if host == "" {
		host, _, _ = net.SplitHostPort(from.addr)
	}
	return net.JoinHostPort(host, addr[colon+1:])
}
