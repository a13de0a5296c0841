// Package realcluster runs real Redis or Valkey servers for tests and
// benchmarks: a cluster, a standalone server, or a Sentinel group.
//
// Servers listen on loopback, keep nothing on disk, and on Linux die with the
// process that started them. [Binary] tells which program is run.
package realcluster

import (
	"cmp"
	"crypto/tls"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/redisbatch/redisbatch/internal/testing/keyslot"
)

// Config describes a cluster. The zero value is three primaries.
type Config struct {
	Primaries int      // default 3
	Replicas  int      // of each primary
	TLS       bool     // for clients, the bus and replication; see TLSConfig
	Args      []string // further command-line arguments for every server
}

// Cluster is a running cluster. A node is named by its index in Addrs: first
// the primaries, then the replicas, then the nodes from AddPrimary. Its methods
// are safe for concurrent use.
type Cluster struct {
	config        Config
	recipe        recipe
	authority     *authority
	atomicCommand string // "" if the servers have none

	// reshaping is held while nodes are added or slots move. Faults do not take
	// it, so that a node can be resumed while a move waits for it.
	reshaping sync.Mutex
	importers map[int]int // by slot, the target of each open migration

	mu         sync.Mutex
	nodes      []*node
	owners     *keyslot.Layout // never changed in place
	ownersRead time.Time
}

type node struct {
	*Server
	id       string
	settings map[string]string // its configuration when it started
}

// Start starts a cluster, and returns once all nodes agree on it and serve it.
// That takes over two seconds, for which a new primary refuses commands. The
// caller must call Close.
func Start(config Config) (*Cluster, error) {
	if config.Primaries < 0 || config.Replicas < 0 {
		return nil, fmt.Errorf("negative setting in %+v", config)
	}
	config.Primaries = cmp.Or(config.Primaries, 3)
	c := &Cluster{config: config, importers: map[int]int{}}
	err := c.writeRecipe()
	if err == nil {
		err = c.form()
	}
	if err != nil {
		c.Close()
		return nil, fmt.Errorf("start a cluster: %w", err)
	}
	return c, nil
}

func (c *Cluster) writeRecipe() (err error) {
	if c.config.TLS {
		if c.authority, err = newAuthority(); err != nil {
			return err
		}
		if c.recipe, err = c.authority.recipe(host, "localhost"); err != nil {
			return err
		}
	}
	c.recipe.args = slices.Clone(c.config.Args)
	// With replica migration on, a primary that loses its last slot turns into a replica.
	c.recipe.config += fmt.Sprintf("cluster-enabled yes\ncluster-node-timeout %d\n"+
		"cluster-require-full-coverage no\ncluster-allow-replica-migration no\n", nodeTimeout.Milliseconds())
	return nil
}

// Close kills every server and removes its files.
func (c *Cluster) Close() {
	for _, n := range c.allNodes() {
		n.Close()
	}
	c.authority.close()
}

// Addrs returns the host:port of every node, replicas and stopped ones included.
func (c *Cluster) Addrs() []string {
	var addrs []string
	for _, n := range c.allNodes() {
		addrs = append(addrs, n.Addr())
	}
	return addrs
}

// TLSConfig returns what a client needs to connect, or nil without Config.TLS.
func (c *Cluster) TLSConfig() *tls.Config { return c.recipe.tls.Clone() }

// RootFile returns the file of the certificate that has signed the nodes'. It needs Config.TLS.
func (c *Cluster) RootFile() string { return c.authority.rootFile() }

// Certify gives a node a certificate for only this name or IP address. It needs Config.TLS.
func (c *Cluster) Certify(node int, host string) error {
	path, err := c.authority.issue(host)
	if err != nil {
		return err
	}
	return c.onServer(node, func(s *Server) error { return s.do("CONFIG", "SET", "tls-cert-file", path) })
}

// Admin returns a node's [Server.Admin] client. It panics if there is no such node.
func (c *Cluster) Admin(node int) *redis.Client { return c.mustNode(node).admin }

// ReplicaOf returns the node that started as the first replica of a primary.
// It panics if there was none.
func (c *Cluster) ReplicaOf(primary int) int {
	if c.config.Replicas == 0 || primary < 0 || primary >= c.config.Primaries {
		panic(fmt.Sprintf("node %d has no replica", primary))
	}
	return c.config.Primaries + primary
}

// Stop kills a node with SIGKILL. Its keys are lost.
func (c *Cluster) Stop(node int) error { return c.onServer(node, (*Server).Stop) }

// Freeze suspends a node with SIGSTOP.
func (c *Cluster) Freeze(node int) error { return c.onServer(node, (*Server).Freeze) }

// Resume ends a freeze.
func (c *Cluster) Resume(node int) error { return c.onServer(node, (*Server).Resume) }

// Restart starts a stopped node at the same address, without its keys, and
// waits until it serves again, which takes a primary two seconds.
func (c *Cluster) Restart(node int) error {
	if err := c.onServer(node, (*Server).Restart); err != nil {
		return err
	}
	return await("the node to rejoin", c.mustNode(node).checkServing)
}

// FastForward sleeps for d: a real server's clock cannot be moved.
func (c *Cluster) FastForward(d time.Duration) { time.Sleep(d) }

// AwaitPromotion waits until every responsive node takes a former replica for
// a primary with slots, and serves the cluster.
func (c *Cluster) AwaitPromotion(replica int) error {
	promoted, err := c.node(replica)
	if err != nil {
		return err
	}
	err = await("the replica's promotion", func() error {
		return each(c.responsiveNodes(), func(n *node) error {
			v, err := n.view()
			if err == nil && len(v[promoted.id].slots) == 0 {
				err = fmt.Errorf("%s sees no slot on it", n.Addr())
			}
			return errors.Join(err, n.checkServing())
		})
	})
	c.refreshOwners()
	return err
}

func (c *Cluster) onServer(index int, f func(*Server) error) error {
	n, err := c.node(index)
	if err != nil {
		return err
	}
	return f(n.Server)
}

func (c *Cluster) allNodes() []*node {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Clone(c.nodes)
}

// responsiveNodes returns the nodes that are neither stopped nor frozen, and
// those in also even if they are.
func (c *Cluster) responsiveNodes(also ...*node) []*node {
	return slices.DeleteFunc(c.allNodes(), func(n *node) bool { return !n.responsive() && !slices.Contains(also, n) })
}

func (c *Cluster) node(index int) (*node, error) {
	nodes := c.allNodes()
	if index < 0 || index >= len(nodes) {
		return nil, fmt.Errorf("no node %d in a cluster of %d", index, len(nodes))
	}
	return nodes[index], nil
}

func (c *Cluster) mustNode(index int) *node {
	n, err := c.node(index)
	if err != nil {
		panic(err)
	}
	return n
}

// each calls f for one node after another, until it fails.
func each(nodes []*node, f func(*node) error) error {
	for _, n := range nodes {
		if err := f(n); err != nil {
			return err
		}
	}
	return nil
}
