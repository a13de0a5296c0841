// Package direct is the Source of a Client from Open: connections
// of our own. go-redis dials each one and logs it in, as the user's
// options say; this package then takes the socket over and speaks RESP on it.
package direct

import (
	"context"
	"fmt"
	"slices"

	"github.com/redis/go-redis/v9"

	"github.com/redisbatch/redisbatch/internal/target"
	"github.com/redisbatch/redisbatch/internal/topology"
)

// A Source dials the nodes, and asks them for the layout.
type Source struct {
	*Dialer
	customSlots func(context.Context) ([]redis.ClusterSlot, error)
}

// NewSource returns a Source with its own copy of to. It does no I/O. Its Table must be set before it is used.
func NewSource(to *target.Servers) *Source {
	s := &Source{dialerOf(to), to.ClusterSlots}
	if s.customSlots == nil {
		s.seeds = slices.Compact(slices.Sorted(slices.Values(to.Addrs)))
	}
	return s
}

// Layout implements [topology.Source].
func (s *Source) Layout(ctx context.Context, t *topology.Table) (topology.Layout, error) {
	if s.customSlots == nil {
		return t.AskAround(ctx, s.seeds, s.ask)
	}
	slots, err := s.customSlots(ctx)
	if err != nil {
		return topology.Layout{}, fmt.Errorf("ClusterOptions.ClusterSlots: %w", err)
	}
	return topology.FromSlots(slots, "")
}

func (s *Source) ask(ctx context.Context, n *topology.Node) (layout topology.Layout, err error) {
	if !s.Table.Loaded() {
		if view, err := n.FirstView(ctx); err != nil {
			return layout, err
		} else if view != nil {
			return *view, nil
		}
	}
	replies, err := n.Ask(ctx, topology.Hello, clusterSlots)
	if err != nil {
		return layout, err
	}
	if layout, err = s.layoutFrom(replies, n.Addr); err != nil {
		err = &topology.Error{Addr: n.Addr, Err: err}
	}
	return layout, err
}
