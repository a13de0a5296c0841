package clustertest

import (
	"fmt"
	"time"
)

// Stop cuts a node's connections and makes it refuse new ones. The node keeps
// its slots and keys, and drops the commands that it has not yet run. Stopping
// a stopped node does nothing.
func (c *Cluster) Stop(node int) error { return c.changeNode(node, stopNode) }

func stopNode(n *node) error {
	n.stop()
	return nil
}

// Restart brings a stopped node back at the same address, with its keys and an
// empty script cache. As on a real server, earlier SCAN cursors lose their
// meaning. It is an error if the node is running.
func (c *Cluster) Restart(index int) error {
	return c.changeNode(index, func(n *node) error { return c.restartNode(n, n.addr.String()) })
}

// RestartAt is [Cluster.Restart] at another loopback address, or at a new one if
// addr is empty. The node keeps its ID. Give it the address of a stopped node of
// another cluster to act out a scheduler that reuses addresses.
func (c *Cluster) RestartAt(index int, addr string) error {
	return c.changeNode(index, func(n *node) error {
		if at, err := parseAddr(addr); addr != "" && (err != nil || !at.Addr().IsLoopback()) {
			return fmt.Errorf("%q is not a loopback IP address with a port", addr)
		}
		return c.restartNode(n, addr)
	})
}

func (c *Cluster) restartNode(n *node, addr string) error {
	if n.listener != nil {
		return fmt.Errorf("node %d is running; stop it first", n.index)
	}
	clear(n.scripts)
	n.restarts++
	return c.listen(n, addr)
}

// Freeze hangs a node, as SIGSTOP would: it accepts connections and bytes, and
// runs and answers nothing until [Cluster.Resume]. On a [Network] it takes only
// the bytes that fit the connection's buffer. It is an error if the node is stopped.
func (c *Cluster) Freeze(node int) error { return c.setFrozen(node, true) }

// Resume ends a freeze. The node runs what it received meanwhile, even from
// clients that have given up and gone. It is an error if the node is stopped.
func (c *Cluster) Resume(node int) error { return c.setFrozen(node, false) }

func (c *Cluster) setFrozen(index int, frozen bool) error {
	return c.changeNode(index, func(n *node) error {
		if n.listener == nil {
			return fmt.Errorf("node %d is stopped", index)
		}
		n.frozen = frozen
		return nil
	})
}

// Delay makes what is sent to a node from now on take d to arrive. A round
// trip therefore takes d longer, however many commands it carries. Zero ends
// the delay.
func (c *Cluster) Delay(node int, d time.Duration) error {
	return c.change(func() error {
		if err := c.checkNode(node); err != nil {
			return err
		}
		if d < 0 {
			return fmt.Errorf("negative delay %v", d)
		}
		c.nodes[node].delay.Store(int64(d))
		return nil
	})
}
