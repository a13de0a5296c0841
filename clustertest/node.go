package clustertest

import (
	"cmp"
	"fmt"
	"hash/maphash"
	"net"
	"sync/atomic"
	"time"
)

// A node is one server. Cluster.mu guards the fields that are not atomic.
type node struct {
	cluster  uint64 // its identity
	index    int
	primary  *node // nil unless it is a replica
	addr     *net.TCPAddr
	listener net.Listener // nil while stopped
	sessions map[*session]struct{}
	frozen   bool
	delay    atomic.Int64 // a time.Duration
	epoch    int          // the configuration epoch
	restarts int
	scanSeed maphash.Seed // new at each start

	repliesToLose int
	refusalsLeft  int
	refusal       string

	trackers map[*session]struct{}
	changes  []string // keys that the trackers have yet to be told of
	flushed  bool     // the trackers have yet to be told of a flush

	scripts  map[string]bool // by SHA-1, the scripts that this node has been sent
	commands map[string]int  // by upper-case name
	errors   map[string]int  // by code
}

func newNode(cluster uint64, index int) *node {
	return &node{
		index:    index,
		cluster:  cluster,
		sessions: map[*session]struct{}{},
		trackers: map[*session]struct{}{},
		scripts:  map[string]bool{},
		commands: map[string]int{},
		errors:   map[string]int{},
	}
}

// db returns the node's database in the store. A replica shares its primary's.
func (n *node) db() int { return cmp.Or(n.primary, n).index }

func (n *node) id() string { return fmt.Sprintf("%016x%024x", n.cluster, n.index+1) }

// runID differs from node to node, and after each restart.
func (n *node) runID() string {
	return fmt.Sprintf("%016x%012x%012x", n.cluster, n.index+1, n.restarts)
}

// stop closes the listener and every connection. Commands that were received
// and have not run yet never will.
func (n *node) stop() {
	if n.listener != nil {
		_ = n.listener.Close()
	}
	n.listener, n.frozen = nil, false
	for s := range n.sessions {
		s.cut()
	}
}

// listen starts serving n at addr, or at a free address if that is empty.
func (c *Cluster) listen(n *node, addr string) error {
	var (
		listener net.Listener
		err      error
	)
	if c.network != nil {
		listener, err = c.network.Listen(addr)
	} else {
		listener, err = net.Listen("tcp", cmp.Or(addr, "127.0.0.1:0"))
	}
	if err != nil {
		return fmt.Errorf("start node %d: %w", n.index, err)
	}
	n.listener, n.addr = listener, listener.Addr().(*net.TCPAddr)
	n.scanSeed = maphash.MakeSeed()
	c.goroutines.Go(func() {
		for c.accept(n, listener) {
		}
	})
	return nil
}

// accept starts a session for the next connection. It reports whether the
// listener is still n's.
func (c *Cluster) accept(n *node, listener net.Listener) bool {
	conn, err := listener.Accept()
	c.mu.Lock()
	current := n.listener == listener
	if err == nil && current {
		c.startSession(n, conn)
	}
	c.mu.Unlock()

	switch {
	case err == nil && !current:
		_ = conn.Close()
	case err != nil && current:
		time.Sleep(time.Millisecond) // out of file descriptors, which may pass
	}
	return current
}
