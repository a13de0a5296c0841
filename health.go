package redisbatch

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/redisbatch/redisbatch/internal/topology"
)

// Ping returns nil if every primary would serve calls. It asks them all at once, and
// connects to them for reads and for writes. The error wraps a [*NodeError] for each that
// has not answered when ctx ends, is loading or busy, has been demoted, or says that its
// cluster is down. The user needs no permission for it.
func (c *Client) Ping(ctx context.Context) error {
	if err := c.awaitTable(ctx, time.Now()); err != nil {
		errs := []error{err}
		if ctx.Err() != nil && !c.table.Loaded() { // The cause names no node, so name the seeds.
			seeds, _ := c.table.Roles()
			for _, n := range seeds {
				errs = append(errs, &NodeError{n.Addr, ctx.Err()})
			}
		}
		return errors.Join(errs...)
	}
	nodes, roles := c.table.Roles()
	errs := make([]error, len(nodes))
	var asking sync.WaitGroup
	for i, n := range nodes {
		if roles[n] != topology.Primary {
			continue
		}
		asking.Go(func() {
			if err := c.table.Ping(ctx, n); err != nil {
				errs[i] = &NodeError{n.Addr, err}
			}
		})
	}
	asking.Wait()
	if !c.table.Covered() {
		errs = append(errs, errUnserved)
	}
	err := errors.Join(errs...)
	if err != nil {
		c.table.RefreshSoon() // A service that is not ready gets no calls that would find a successor.
	}
	return err
}

// NodeStats is what a Client knows of one node at one moment.
type NodeStats struct {
	Addr    string
	Replica bool
	Healthy bool // false from when it fails or falls silent until it answers again

	Conns    int // open connections, those of Trackers included; 0 with New
	Queued   int // items that wait to be sent
	InFlight int // items that were sent, and wait for replies

	// These only grow, for as long as the node is listed.
	Dials int // attempts to connect; 0 with New
	Shed  int // items that failed with ErrShed
}

// Stats lists the nodes in the order of their addresses: the primaries, their replicas,
// and any other to which there is a connection. It does no I/O, so it is empty before
// the first call, and learns that a node is unhealthy only from calls or [Client.Ping].
func (c *Client) Stats() []NodeStats {
	var all []NodeStats
	nodes, roles := c.table.Roles()
	for _, n := range nodes {
		s := n.Stats()
		tracking := &n.Tracking
		if conns := s.Conns + int(tracking.Conns.Load()); roles[n] != topology.NoRole || conns > 0 {
			all = append(all, NodeStats{
				Addr: n.Addr, Replica: roles[n] == topology.Replica, Healthy: s.Healthy, Conns: conns,
				Queued: s.Queued, InFlight: s.InFlight, Dials: s.Dials + int(tracking.Dials.Load()), Shed: s.Shed,
			})
		}
	}
	return all
}
