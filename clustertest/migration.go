package clustertest

import (
	"fmt"

	"github.com/redisbatch/redisbatch/internal/testing/keyslot"
)

// NodeOf returns the node that owns key's slot. While the slot migrates, that
// is the source.
func (c *Cluster) NodeOf(key string) int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.owners[keyslot.Of(key)]
}

// MoveSlot gives a slot and its keys to a node, in one step that every node
// learns of at once. It first completes the slot's migration, if one is open.
// It works on stopped and frozen nodes too, which can stand in for a failover.
func (c *Cluster) MoveSlot(slot, to int) error {
	return c.changePrimary(to, func(*node) error {
		if err := keyslot.Check(slot); err != nil {
			return err
		}
		if importer, open := c.importers[slot]; open {
			c.handOver(slot, importer)
			delete(c.importers, slot)
		}
		c.handOver(slot, to)
		return nil
	})
}

func (c *Cluster) handOver(slot, to int) {
	if from := c.owners[slot]; from != to {
		c.moveKeys(c.store.keysInSlot(from, slot), from, to)
		c.owners[slot] = to
		// A real node makes sure of the highest epoch, so that its claim wins.
		if highest := c.highestEpoch(); c.nodes[to].epoch < highest {
			c.nodes[to].epoch = highest + 1
		}
	}
}

func (c *Cluster) highestEpoch() int {
	highest := 0
	for _, n := range c.nodes {
		highest = max(highest, n.epoch)
	}
	return highest
}

func (c *Cluster) moveKeys(keys []string, from, to int) {
	moved := c.store.move(keys, from, to)
	c.nodes[from].announce(moved)
	c.nodes[to].announce(moved)
}

// BeginMigration opens a migration of a slot to another node, and moves no key.
// Until [Cluster.MoveSlot] completes it, the owner answers ASK for keys that it
// does not hold, and the target serves the slot only after ASKING.
func (c *Cluster) BeginMigration(slot, to int) error {
	return c.changePrimary(to, func(*node) error {
		if err := keyslot.Check(slot); err != nil {
			return err
		}
		if importer, open := c.importers[slot]; open {
			return fmt.Errorf("slot %d is already migrating to node %d", slot, importer)
		}
		if c.owners[slot] == to {
			return fmt.Errorf("node %d already owns slot %d", to, slot)
		}
		c.importers[slot] = to
		return nil
	})
}

// MigrateKeys moves keys, with their TTLs, to the targets of their slots' open
// migrations. It skips keys that the source does not hold. If any key's slot
// is not migrating, it moves nothing and returns an error.
func (c *Cluster) MigrateKeys(keys ...string) error {
	return c.change(func() error {
		bySlot := map[int][]string{}
		for _, key := range keys {
			slot := keyslot.Of(key)
			if _, open := c.importers[slot]; !open {
				return fmt.Errorf("slot %d of key %q is not migrating", slot, key)
			}
			bySlot[slot] = append(bySlot[slot], key)
		}
		for slot, keys := range bySlot {
			c.moveKeys(keys, c.owners[slot], c.importers[slot])
		}
		return nil
	})
}
