package redisbatch

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/redis/go-redis/v9"
)

// This file asks the nodes for the layout of the slots.

const (
	probePatience = 100 * time.Millisecond // before the next node is asked as well
	lastProbeWait = 2 * time.Second        // when every node has been asked
)

// liveRanges returns each primary's slots, as a node tells them from now on.
func (t *topology) liveRanges(ctx context.Context) ([][]SlotRange, error) {
	if t.cluster == nil {
		return [][]SlotRange{{{0, NumSlots - 1}}}, nil
	}
	if err := t.await(ctx); err != nil {
		return nil, err
	}
	r := t.refreshSoon()
	if err := r.wait(ctx); err != nil {
		return nil, fmt.Errorf("redisbatch: asking for the cluster's slots: %w", err)
	}
	ranges := map[string][]SlotRange{}
	for _, stretch := range r.layout {
		primary := stretch.Nodes[0].Addr
		ranges[primary] = append(ranges[primary], SlotRange{stretch.Start, stretch.End})
	}
	return slices.Collect(maps.Values(ranges)), nil
}

func (t *topology) primaries() []*node {
	var primaries []*node
	var last *node
	for slot := range t.owners {
		if owner := t.owners[slot].Load(); owner != nil && owner != last {
			if last = owner; !slices.Contains(primaries, owner) {
				primaries = append(primaries, owner)
			}
		}
	}
	return primaries
}

// informants returns the nodes to ask for the layout, in order: the trusted
// before the doubted, primaries before others, and otherwise at random.
func (t *topology) informants() []*node {
	t.mu.Lock()
	nodes := slices.Collect(maps.Values(t.nodes))
	t.mu.Unlock()
	rand.Shuffle(len(nodes), func(i, j int) { nodes[i], nodes[j] = nodes[j], nodes[i] })

	primaries := t.primaries()
	var first, second, last []*node
	for _, n := range nodes {
		switch {
		case n.doubtedAt.Load() != nil:
			last = append(last, n)
		case slices.Contains(primaries, n):
			first = append(first, n)
		default:
			second = append(second, n)
		}
	}
	return slices.Concat(first, second, last)
}

var errNoLayout = errors.New("redisbatch: no node has told the layout of the slots")

// askLayout returns the first answer to CLUSTER SLOTS. A silent node delays it
// only briefly, and is not asked again until it has answered or timed out.
func (t *topology) askLayout() ([]redis.ClusterSlot, error) {
	if t.customLayout != nil {
		t.awaitCensus() // go-redis's table rules, so it must be reloaded too
		layout, err := t.customLayout(context.Background())
		if err != nil {
			return nil, err
		}
		return checkLayout(layout)
	}
	informants := t.informants()
	answers := make(chan refresh, len(informants))
	last, pending := refresh{err: errNoLayout}, 0
	answered := func(patience time.Duration) bool {
		select {
		case last = <-answers:
			pending--
			return true
		case <-time.After(patience):
			return false
		}
	}
	for _, n := range informants {
		client := n.client.Load()
		if client == nil || !n.probed.CompareAndSwap(false, true) {
			continue
		}
		pending++
		go func() {
			layout, err := probe(n, client)
			n.probed.Store(false)
			answers <- refresh{layout: layout, err: err}
		}()
		if answered(probePatience) && last.err == nil {
			break
		}
	}
	for last.err != nil && pending > 0 && answered(lastProbeWait) {
		continue
	}
	return last.layout, last.err
}

func probe(n *node, client *redis.Client) ([]redis.ClusterSlot, error) {
	layout, err := client.ClusterSlots(context.Background()).Result()
	if err != nil {
		return nil, &NodeError{n.addr, err}
	}
	for _, stretch := range layout {
		for i := range stretch.Nodes {
			stretch.Nodes[i].Addr = resolveAddr(stretch.Nodes[i].Addr, n)
		}
	}
	return checkLayout(layout)
}

func checkLayout(layout []redis.ClusterSlot) ([]redis.ClusterSlot, error) {
	if len(layout) == 0 || slices.ContainsFunc(layout, func(s redis.ClusterSlot) bool {
		return s.Start < 0 || s.End >= NumSlots || len(s.Nodes) == 0
	}) {
		return nil, errNoLayout
	}
	return layout, nil
}
