// Package direct is the Sender and the Source of a Client from Open: connections
// of our own. go-redis dials each one and shakes hands on it, as the user's
// options say; this package then takes the socket over and speaks RESP on it.
//
// Locks are taken in the order Source.mu, pool.mu. Neither is held during I/O.
package direct

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/redis/go-redis/v9"

	"github.com/redisbatch/redisbatch/internal/lane"
	"github.com/redisbatch/redisbatch/internal/resp"
	"github.com/redisbatch/redisbatch/internal/topology"
)

// A Source holds the connections to every node.
type Source struct {
	*Dialer
	seeds       []string
	customSlots func(context.Context) ([]redis.ClusterSlot, error)

	mu    sync.Mutex
	pools map[string]*pool
}

// NewSource returns a Source with its own copy of opts. It does no I/O.
func NewSource(opts *redis.ClusterOptions) *Source {
	s := &Source{
		seeds: slices.Compact(slices.Sorted(slices.Values(opts.Addrs))), customSlots: opts.ClusterSlots,
		pools: map[string]*pool{},
	}
	s.Dialer = newDialer(opts)
	s.greeter.manySeeds = len(s.seeds) > 1
	return s
}

// Sender implements [topology.Source].
func (s *Source) Sender(addr string) lane.Sender {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.pools[addr] = newPool(s.Dialer, addr)
	return sender{s.pools[addr]}
}

// Forget implements [topology.Source].
func (s *Source) Forget(addr string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	go s.pools[addr].close()
	delete(s.pools, addr)
}

// Close ends the dials under way and closes the idle connections. Those in use
// are closed when their pipelines end.
func (s *Source) Close() error {
	err := s.close()
	s.mu.Lock()
	pools := slices.Collect(maps.Values(s.pools))
	s.mu.Unlock()
	for _, p := range pools {
		p.close()
	}
	return err
}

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
