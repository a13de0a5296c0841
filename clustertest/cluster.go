package clustertest

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/redisbatch/redisbatch/internal/testing/keyslot"
)

var errClosed = errors.New("the cluster is closed")

// Cluster is a set of in-process nodes that share the slots. Make one with
// [Start] or [Run], or with those methods of a [Network]. Its methods are safe for
// concurrent use.
type Cluster struct {
	network    *Network // nil for loopback sockets
	identity   uint64   // sets its node IDs apart from those of other clusters
	goroutines sync.WaitGroup

	// mu guards the fields below and those of every node. It is held from a
	// command's routing check to its reply, so no slot can move in between.
	// It is never held while waiting for a client.
	mu        sync.Mutex
	changed   sync.Cond // on mu: keys, slots or faults are not what they were
	store     *store
	nodes     []*node
	owners    *keyslot.Layout
	importers map[int]int // by slot, the target of each open migration
	closed    bool
}

// Start starts a cluster on loopback ports, whose primaries own equal, consecutive
// ranges of slots. The caller must call [Cluster.Close].
func Start(primaries int) (*Cluster, error) { return start(nil, primaries) }

func start(network *Network, primaries int) (*Cluster, error) {
	if primaries < 1 || primaries > keyslot.Count {
		return nil, fmt.Errorf("clustertest: %d primaries, want 1 to %d", primaries, keyslot.Count)
	}
	store, err := newStore()
	if err != nil {
		return nil, fmt.Errorf("clustertest: %w", err)
	}
	c := &Cluster{network: network, identity: rand.Uint64(), store: store, owners: keyslot.Even(primaries), importers: map[int]int{}}
	c.changed.L = &c.mu
	for range primaries {
		if _, err := c.AddPrimary(); err != nil {
			c.Close()
			return nil, err
		}
	}
	return c, nil
}

// Run is [Start] for a test. It fails t on an error, and closes the cluster
// when t ends.
func Run(t testing.TB, primaries int) *Cluster {
	t.Helper()
	return run(t, nil, primaries)
}

func run(t testing.TB, network *Network, primaries int) *Cluster {
	t.Helper()
	c, err := start(network, primaries)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(c.Close)
	return c
}

// Close stops every node, frozen or not, and waits for their goroutines.
// Calling it again does nothing.
func (c *Cluster) Close() {
	c.mu.Lock()
	c.closed = true
	for _, n := range c.nodes {
		n.stop()
	}
	c.changed.Broadcast()
	c.mu.Unlock()

	c.goroutines.Wait()
	c.store.close()
}

// Addrs returns the host:port of every node, stopped ones included. Other
// methods name a node by its index here, which never changes.
func (c *Cluster) Addrs() []string {
	c.mu.Lock()
	defer c.mu.Unlock()
	addrs := make([]string, len(c.nodes))
	for i, n := range c.nodes {
		addrs[i] = n.addr.String()
	}
	return addrs
}

// Dial connects to addr on the cluster's network, be that loopback or a [Network].
// It has the signature of go-redis's Dialer option.
func (c *Cluster) Dial(ctx context.Context, network, addr string) (net.Conn, error) {
	if c.network != nil {
		return c.network.Dial(ctx, network, addr)
	}
	return new(net.Dialer).DialContext(ctx, network, addr)
}

// Network returns the network that the cluster is on, or nil for loopback.
func (c *Cluster) Network() *Network { return c.network }

// AddPrimary starts a node that owns no slot, and returns its index.
func (c *Cluster) AddPrimary() (int, error) {
	var index int
	err := c.change(func() (err error) {
		index, err = c.addNode(nil)
		return err
	})
	return index, err
}

// addNode starts a replica of primary, or a primary if that is nil.
func (c *Cluster) addNode(primary *node) (index int, err error) {
	n := newNode(c.identity, len(c.nodes))
	if n.primary = primary; primary == nil {
		n.epoch = c.highestEpoch() + 1
	}
	if err := c.listen(n, ""); err != nil {
		return 0, err
	}
	c.nodes = append(c.nodes, n)
	return n.index, nil
}

// FastForward takes d off every TTL and removes the keys that expire. It does
// nothing unless d is positive.
func (c *Cluster) FastForward(d time.Duration) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if d <= 0 {
		return
	}
	tracked := map[*node][]string{}
	for _, n := range c.nodes {
		if len(n.trackers) > 0 {
			tracked[n] = c.store.keys(n.index)
		}
	}
	c.store.fastForward(d)
	for n, keys := range tracked {
		n.announce(slices.DeleteFunc(keys, func(key string) bool { return c.store.holds(n.index, key) }))
	}
}

// change runs f between two commands, then wakes the sessions that wait.
func (c *Cluster) change(f func() error) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	defer c.changed.Broadcast()
	err := errClosed
	if !c.closed {
		err = f()
	}
	if err != nil {
		return fmt.Errorf("clustertest: %w", err)
	}
	return nil
}

// changeNode is change for a node that a caller named.
func (c *Cluster) changeNode(index int, f func(*node) error) error {
	return c.change(func() error {
		if err := c.checkNode(index); err != nil {
			return err
		}
		return f(c.nodes[index])
	})
}

func (c *Cluster) checkNode(index int) error {
	if index < 0 || index >= len(c.nodes) {
		return fmt.Errorf("no node %d in a cluster of %d", index, len(c.nodes))
	}
	return nil
}
