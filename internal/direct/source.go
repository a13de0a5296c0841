// Package direct is the Source of a Client from Open: connections
// of our own. go-redis dials each one and shakes hands on it, as the user's
// options say; this package then takes the socket over and speaks RESP on it.
package direct

import (
	"context"
	"fmt"
	"slices"

	"github.com/redis/go-redis/v9"

	"github.com/redisbatch/redisbatch/internal/resp"
	"github.com/redisbatch/redisbatch/internal/topology"
)

// A Source dials the nodes, and asks them for the layout.
type Source struct {
	*Dialer
	seeds       []string
	customSlots func(context.Context) ([]redis.ClusterSlot, error)
}

// NewSource returns a Source with its own copy of opts. It does no I/O.
func NewSource(opts *redis.ClusterOptions) *Source {
	s := &Source{
		seeds: slices.Compact(slices.Sorted(slices.Values(opts.Addrs))), customSlots: opts.ClusterSlots,
	}
	s.Dialer = newDialer(opts)
	s.greeter.manySeeds = len(s.seeds) > 1
	return s
}

// Close ends the dials under way. The table's nodes close their connections.
func (s *Source) Close() error { return s.close() }

// Layout implements [topology.Source].
func (s *Source) Layout(ctx context.Context, t *topology.Table) (topology.Layout, error) {
	if s.customSlots == nil {
		s.greeter.table.Store(t) // no connection is dialled before the first layout is asked for
		return t.AskAround(ctx, s.seeds, s.ask)
	}
	slots, err := s.customSlots(ctx)
	if err != nil {
		return topology.Layout{}, fmt.Errorf("ClusterOptions.ClusterSlots: %w", err)
	}
	return topology.FromSlots(slots, "")
}

func (s *Source) ask(ctx context.Context, n *topology.Node) (topology.Layout, error) {
	send := func(commands ...[]string) ([][]resp.Value, error) { return n.Ask(ctx, commands...) }
	replies, err := send(clusterSlots)
	if err != nil {
		return topology.Layout{}, err
	}
	layout, err := s.greeter.layoutFrom(replies[0], n.Addr, send)
	if err != nil {
		return layout, &topology.Error{Addr: n.Addr, Err: err}
	}
	return layout, nil
}
