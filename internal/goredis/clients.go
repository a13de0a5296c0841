package goredis

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"
	"weak"

	"github.com/redis/go-redis/v9"

	"github.com/redisbatch/redisbatch/internal/callback"
	"github.com/redisbatch/redisbatch/internal/topology"
)

// discoveryPatience bounds the wait for go-redis's reload, which can hang on a frozen node.
const discoveryPatience = 300 * time.Millisecond

// clients finds go-redis's client for each node. go-redis has no way to ask for
// one by address.
type clients struct {
	cluster *redis.ClusterClient

	// go-redis takes mu, through OnNewNode, with a lock of its own held. So
	// nothing may call the cluster client while holding mu.
	mu            sync.RWMutex
	byAddr        map[string]*redis.Client
	names         map[*redis.Client]string // as redirects spell them
	discovery     chan struct{}            // closed when the running discovery ends; nil if there is none
	discoveredAt  time.Time
	dropped       map[weak.Pointer[redis.Client]]bool
	clusterClosed bool
}

func newClients(cluster *redis.ClusterClient) *clients {
	c := &clients{
		cluster: cluster, byAddr: map[string]*redis.Client{}, names: map[*redis.Client]string{},
		dropped: map[weak.Pointer[redis.Client]]bool{},
	}
	// This is the only way to some clients, such as that of a replica which has
	// just joined. The callback cannot be removed, so it must not keep c alive.
	weakClients := weak.Make(c)
	cluster.OnNewNode(func(client *redis.Client) {
		if c := weakClients.Value(); c != nil {
			c.adopt(client)
		}
	})
	return c
}

// adopt files client under the address that it dials and the one that its server
// announces, and returns the one that redirects will name.
func (c *clients) adopt(client *redis.Client) string {
	c.mu.RLock()
	name, known := c.names[client]
	c.mu.RUnlock()
	if known {
		return name
	}
	dialled := client.Options().Addr
	name = dialled
	if announced := client.NodeAddress(); announced != "" {
		name = topology.Resolve(announced, dialled)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.dropped[weak.Make(client)] { // only a closed cluster client still shows a closed node client
		c.clusterClosed = true
	}
	c.byAddr[dialled] = client
	c.byAddr[name] = client
	c.names[client] = name
	return name
}

// get returns the client for addr, or nil if go-redis has shown none.
func (c *clients) get(addr string) *redis.Client {
	c.mu.RLock()
	defer c.mu.RUnlock()
	return c.byAddr[addr]
}

// find is get with a short search.
func (c *clients) find(addr string) *redis.Client {
	if client := c.get(addr); client != nil {
		return client
	}
	c.awaitDiscovery()
	return c.get(addr)
}

func (c *clients) addrs() []string {
	c.mu.RLock()
	defer c.mu.RUnlock()
	return slices.Collect(maps.Values(c.names))
}

// drop forgets a client that go-redis has closed.
func (c *clients) drop(client *redis.Client) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.dropped[weak.Make(client)] = true
	delete(c.names, client)
	maps.DeleteFunc(c.byAddr, func(_ string, filed *redis.Client) bool { return filed == client })
}

// nodeLeft reports whether client, which is closed, is so because its node has
// left the cluster. If not, the user has closed the cluster client.
func (c *clients) nodeLeft(client *redis.Client) bool {
	c.drop(client)
	c.awaitDiscovery()
	c.mu.RLock()
	defer c.mu.RUnlock()
	return !c.clusterClosed
}

// discover has go-redis reload its own table and show the client of every healthy
// node. That is done ahead of need, because the reload can hang on a frozen node
// just when its replica's client is wanted.
func (c *clients) discover() <-chan struct{} {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.discovery == nil {
		c.discovery = make(chan struct{})
		go callback.Run(c.adoptAll, c.endDiscovery)
	}
	return c.discovery
}

func (c *clients) discoverIfDue() {
	interval := c.cluster.Options().ClusterStateReloadInterval
	c.mu.RLock()
	due := time.Since(c.discoveredAt) > interval/2
	c.mu.RUnlock()
	if due {
		c.discover()
	}
}

func (c *clients) awaitDiscovery() {
	select {
	case <-c.discover():
	case <-time.After(discoveryPatience):
	}
}

func (c *clients) adoptAll() error {
	return c.cluster.ForEachShard(context.Background(), func(_ context.Context, client *redis.Client) error {
		c.adopt(client)
		return nil
	})
}

func (c *clients) endDiscovery(err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.clusterClosed = c.clusterClosed || errors.Is(err, redis.ErrClosed)
	close(c.discovery)
	c.discovery = nil
	c.discoveredAt = time.Now()
}
