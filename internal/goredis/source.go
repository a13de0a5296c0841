// Package goredis is the Sender and the Source of a Client from New: the user's
// go-redis client. It holds all that leans on what go-redis does but does not
// document. The tests whose names start with TestNew pin these facts:
//
//   - It calls a command's Args in order to write it. No call, no bytes.
//   - It does not send a pipeline again that holds a RawWriteToCmd.
//   - A RawWriteToCmd keeps no state between replies, so commands can share one.
//   - It drops a connection whose pipeline's first command reports READONLY.
//
// Pipelines go to node clients, not to ClusterClient.Pipeline, which sends
// writes again after a lost reply, fails healthy nodes' commands along with a
// sick node's, and sleeps before it follows a redirect.
package goredis

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/redis/go-redis/v9"

	"github.com/redisbatch/redisbatch/internal/errorreply"
	"github.com/redisbatch/redisbatch/internal/lane"
	"github.com/redisbatch/redisbatch/internal/topology"
	"github.com/redisbatch/redisbatch/internal/wire"
)

// Single is the Source of a standalone or Sentinel client.
type Single struct{ Client *redis.Client }

// Transport implements [topology.Source].
func (s Single) Transport(addr string) lane.Transport {
	return lane.Transport{Sender: &sender{addr: addr, client: func() *redis.Client { return s.Client }}}
}

// Layout implements [topology.Source]. It does no I/O.
func (s Single) Layout(context.Context, *topology.Table) (topology.Layout, error) {
	return topology.SingleLayout(s.Client.Options().Addr), nil
}

// Cluster is the Source of a cluster client.
//
// go-redis's own slot table only stands in. It is slow to ask for each key, learns
// nothing from node clients' redirects, and is reloaded from a random node, which
// takes a whole read timeout when that node is the frozen one.
type Cluster struct {
	cluster  *redis.ClusterClient
	clients  *clients
	replicas bool
	table    atomic.Pointer[topology.Table] // set before the first pipeline
	asking   sync.Map                       // the clients with a CLUSTER SLOTS under way, which cannot be interrupted
}

// slotKeys returns a two-byte key for each slot, since go-redis can only be asked about keys.
var slotKeys = sync.OnceValue(func() string {
	// The CRC maps two bytes one to one, and they cannot hold a hash tag.
	keys := make([]byte, 2*topology.NumSlots)
	for n := range 1 << 16 {
		key := [2]byte{byte(n >> 8), byte(n)}
		copy(keys[2*wire.Slot(string(key[:])):], key[:])
	}
	return string(keys)
})

// NewCluster returns the Source of cluster. replicas says whether the first layout must list replicas.
func NewCluster(cluster *redis.ClusterClient, replicas bool) *Cluster {
	return &Cluster{cluster: cluster, clients: newClients(cluster), replicas: replicas}
}

// Transport implements [topology.Source].
func (c *Cluster) Transport(addr string) lane.Transport {
	return lane.Transport{Sender: &sender{addr: addr, cluster: c, client: func() *redis.Client { return c.clients.find(addr) }}}
}

// Owner returns the address that go-redis's table has for slot, or "".
func (c *Cluster) Owner(slot int) string {
	client, err := c.primaryOf(slot)
	if err != nil {
		return ""
	}
	return c.clients.adopt(client)
}

func (c *Cluster) primaryOf(slot int) (*redis.Client, error) {
	return c.cluster.MasterForKey(context.Background(), slotKeys()[2*slot:2*slot+2])
}

// Layout implements [topology.Source]. The first is go-redis's, which takes no I/O
// if that is loaded. It has no node IDs, so a second is asked for at once.
func (c *Cluster) Layout(ctx context.Context, t *topology.Table) (topology.Layout, error) {
	c.table.Store(t)
	if t.Loaded() {
		c.clients.discoverIfDue()
		layout, err := c.ask(ctx, t)
		if err != nil {
			// go-redis believes any seed, so its table counts only when ours is of no more use.
			c.clients.awaitDiscovery()
			if ranges, knownErr := c.known(0, topology.NumSlots-1); knownErr == nil && t.Gone() {
				t.Apply(topology.Layout{Ranges: ranges})
			}
		}
		return layout, err
	}
	ranges, err := c.known(0, topology.NumSlots-1)
	if err != nil {
		return topology.Layout{}, err
	}
	c.clients.discover()
	if c.replicas {
		if layout, err := c.ask(ctx, t); err == nil { // if not, reads go to the primaries
			return layout, nil
		}
	}
	t.Apply(topology.Layout{Ranges: ranges})
	if c.cluster.Options().ClusterSlots == nil {
		t.RefreshSoon()
	}
	return topology.Layout{Ranges: ranges}, nil
}

// known returns what go-redis's table has for a range of slots.
func (c *Cluster) known(start, end int) (ranges []topology.Range, err error) {
	var last *redis.Client
	for slot := start; slot <= end; slot++ {
		client, err := c.primaryOf(slot)
		switch {
		case errors.Is(err, redis.ErrClusterTopologyUnhealthy):
		case err != nil:
			return nil, errorreply.Scrub(err)
		case client == last:
			ranges[len(ranges)-1].End = slot
		default:
			ranges = append(ranges, topology.Range{Start: slot, End: slot, Nodes: []topology.Endpoint{{Addr: c.clients.adopt(client)}}})
		}
		last = client
	}
	return ranges, nil
}

// ask returns the layout as a node tells it. Where that names a primary that has
// no client, go-redis's table stands in.
func (c *Cluster) ask(ctx context.Context, t *topology.Table) (layout topology.Layout, err error) {
	if custom := c.cluster.Options().ClusterSlots; custom != nil {
		c.clients.awaitDiscovery() // go-redis's table rules, so it must be reloaded too
		var slots []redis.ClusterSlot
		if slots, err = custom(ctx); err == nil {
			layout, err = topology.FromSlots(slots, "")
		}
	} else {
		for _, addr := range c.clients.addrs() {
			t.Node(addr)
		}
		layout, err = t.AskAround(ctx, c.cluster.Options().Addrs, c.askNode)
	}
	if err != nil {
		return layout, err
	}

	unreachable := func(e topology.Endpoint) bool { return c.clients.get(e.Addr) == nil }
	if slices.ContainsFunc(layout.Ranges, func(r topology.Range) bool {
		return unreachable(r.Nodes[0]) || (c.replicas && slices.ContainsFunc(r.Nodes, unreachable))
	}) {
		c.clients.awaitDiscovery()
	}
	var ranges []topology.Range
	for _, r := range layout.Ranges {
		if unreachable(r.Nodes[0]) {
			known, _ := c.known(r.Start, r.End) // if it fails, the old owners stay
			ranges = append(ranges, slices.DeleteFunc(known, func(k topology.Range) bool { return c.isOther(t, k, r.Nodes[0].ID) })...)
		} else {
			r.Nodes = slices.DeleteFunc(r.Nodes, unreachable)
			ranges = append(ranges, r)
		}
	}
	return topology.Layout{Ranges: ranges}, nil
}

// isOther reports whether go-redis would move k to a node that is not the one with id,
// as it does after asking a stranger for the layout.
func (c *Cluster) isOther(t *topology.Table, k topology.Range, id string) bool {
	client := c.clients.get(k.Nodes[0].Addr)
	if client == nil || c.cluster.Options().ClusterSlots != nil {
		return false
	}
	if owner := t.Owner(uint16(k.Start)); owner == nil || owner.Addr == k.Nodes[0].Addr {
		return false
	}
	theirs, err := client.ClusterMyID(context.Background()).Result()
	return err == nil && theirs != id
}

// admit asks who the server at addr is, and returns an error if that is a stranger or
// if nobody answers. go-redis does not let each new connection be judged, so this is
// done after a node has failed, which is when its address can change hands.
func (c *Cluster) admit(client *redis.Client, addr string) error {
	t := c.table.Load()
	if c.cluster.Options().ClusterSlots != nil || !t.Loaded() {
		return nil
	}
	ctx := context.Background()
	id, err := client.ClusterMyID(ctx).Result()
	if _, refused := errors.AsType[redis.Error](err); t.Knows(id) || errors.Is(err, redis.ErrClosed) {
		return nil
	} else if err != nil && !refused {
		return err
	}
	slots, err := client.ClusterSlots(ctx).Result()
	if redis.IsPermissionError(err) { // go-redis may have got by with CLUSTER SHARDS
		return nil
	}
	if err != nil && !redis.HasErrorPrefix(err, "This instance has cluster support disabled") {
		return errorreply.Scrub(err)
	}
	view, _ := topology.FromSlots(slots, addr) // a view without nodes is a stranger's
	_, err = t.Admit(addr, topology.Introduction{ID: id, View: &view})
	return err
}

func (c *Cluster) askNode(_ context.Context, n *topology.Node) (topology.Layout, error) {
	client := c.clients.get(n.Addr)
	if client == nil {
		return topology.Layout{}, topology.ErrNoLayout
	}
	if _, busy := c.asking.LoadOrStore(client, true); busy {
		return topology.Layout{}, topology.ErrNoLayout
	}
	defer c.asking.Delete(client)
	if n.Suspect() { // a stranger's answer must not count as a member's
		if err := c.admit(client, n.Addr); err != nil {
			return topology.Layout{}, &topology.Error{Addr: n.Addr, Err: err}
		}
	}
	slots, err := client.ClusterSlots(context.Background()).Result()
	if errors.Is(err, redis.ErrClosed) {
		c.clients.drop(client)
	}
	if err != nil {
		return topology.Layout{}, &topology.Error{Addr: n.Addr, Err: errorreply.Scrub(err)}
	}
	return topology.FromSlots(slots, n.Addr)
}
