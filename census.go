package redisbatch

import (
	"context"
	"errors"
	"maps"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"
)

// This file learns what go-redis knows: its table, and its client for each node.

const (
	censusPatience = 300 * time.Millisecond
	forgetAfter    = time.Hour // of no mention of a node
)

// slotKeys holds a two-byte key for each slot, since go-redis can only be asked
// about keys. The CRC maps two bytes one to one, and they cannot hold a hash tag.
var slotKeys = sync.OnceValue(func() string {
	keys := make([]byte, 2*NumSlots)
	for n := range 1 << 16 {
		key := [2]byte{byte(n >> 8), byte(n)}
		copy(keys[2*Slot(string(key[:])):], key[:])
	}
	return string(keys)
})

// copyOwners takes the owners of a range of slots from go-redis's table.
func (t *topology) copyOwners(start, end int) error {
	keys := slotKeys()
	owner := t.owners[start].Load()
	for slot := start; slot <= end; slot++ {
		client, err := t.cluster.MasterForKey(context.Background(), keys[2*slot:2*slot+2])
		if errors.Is(err, redis.ErrClusterTopologyUnhealthy) {
			continue
		}
		if err != nil {
			return err
		}
		if owner == nil || owner.client.Load() != client {
			owner = t.adopt(client)
		}
		if t.owners[slot].Load() != owner {
			t.owners[slot].Store(owner)
		}
	}
	return nil
}

// startCensus has go-redis reload its own table and show the client of every
// healthy node. That is done ahead of need, because the reload can hang on a
// frozen node just when its replica's client is wanted.
func (t *topology) startCensus() <-chan struct{} {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.census == nil {
		t.census = make(chan struct{})
		go t.takeCensus()
	}
	return t.census
}

func (t *topology) awaitCensus() {
	select {
	case <-t.startCensus():
	case <-time.After(censusPatience):
	}
}

func (t *topology) takeCensus() {
	err := t.cluster.ForEachShard(context.Background(), func(_ context.Context, client *redis.Client) error {
		t.adopt(client)
		return nil
	})
	due := time.Now().Add(max(t.cluster.Options().ClusterStateReloadInterval, refreshInterval))
	t.censusDue.Store(&due)

	t.mu.Lock()
	defer t.mu.Unlock()
	if err == nil {
		maps.DeleteFunc(t.nodes, func(_ string, n *node) bool { return time.Since(n.seenAt) > forgetAfter })
	}
	close(t.census)
	t.census = nil
}
