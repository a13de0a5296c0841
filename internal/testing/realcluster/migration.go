package realcluster

import (
	"context"
	"errors"
	"fmt"

	"github.com/redis/go-redis/v9"

	"github.com/redisbatch/redisbatch/internal/testing/keyslot"
)

// keysPerMigrate is how many keys of a slot move in one step.
const keysPerMigrate = 100

// A transfer is some slots on their way from one primary to another.
type transfer struct {
	source, target *node
	slots          []int
}

// MoveSlot moves a slot and its keys to a primary, key by key, and returns once
// every responsive node knows. It first completes the slot's migration, if one
// is open. It waits for a source or target that is frozen.
func (c *Cluster) MoveSlot(slot, to int) error { return c.MoveSlots(slot, slot, to) }

// MoveSlots is MoveSlot for the slots from start to end inclusive, all at once.
func (c *Cluster) MoveSlots(start, end, to int) error {
	if start > end {
		return fmt.Errorf("slots %d to %d are no range", start, end)
	}
	return c.reshape(to, []int{start, end}, func(*node) error { return c.moveSlots(start, end, to) })
}

func (c *Cluster) moveSlots(start, end, to int) error {
	for slot, importer := range c.importers {
		if slot < start || slot > end {
			continue
		}
		if err := c.complete(c.transferOf(slot, importer)); err != nil {
			return err
		}
		delete(c.importers, slot)
	}
	owners, _ := c.layout()
	bySource := map[int][]int{}
	for slot := start; slot <= end; slot++ {
		if from := owners[slot]; from != to {
			bySource[from] = append(bySource[from], slot)
		}
	}
	for _, slots := range bySource {
		t := c.transferOf(slots[0], to)
		t.slots = slots
		if err := c.open(t); err != nil {
			return err
		}
		if err := c.complete(t); err != nil {
			return err
		}
	}
	return nil
}

// BeginMigration opens a migration of a slot to another primary, and moves no
// key. MoveSlot completes it.
func (c *Cluster) BeginMigration(slot, to int) error {
	return c.reshape(to, []int{slot}, func(target *node) error {
		t := c.transferOf(slot, to)
		if err := c.checkNotMigrating(slot); err != nil {
			return err
		}
		if t.source == target {
			return fmt.Errorf("node %d already owns slot %d", to, slot)
		}
		if err := c.open(t); err != nil {
			return err
		}
		c.importers[slot] = to
		return nil
	})
}

// MigrateKeys moves keys to the targets of their slots' open migrations. It
// skips keys that the source does not hold. If any key's slot is not migrating,
// it moves nothing and returns an error.
func (c *Cluster) MigrateKeys(keys ...string) error {
	c.reshaping.Lock()
	defer c.reshaping.Unlock()
	for _, key := range keys {
		if c.checkNotMigrating(keyslot.Of(key)) == nil {
			return fmt.Errorf("slot %d of key %q is not migrating", keyslot.Of(key), key)
		}
	}
	for _, key := range keys {
		slot := keyslot.Of(key)
		t := c.transferOf(slot, c.importers[slot])
		if err := t.source.do(t.migrateCommand([]string{key})...); err != nil {
			return err
		}
	}
	return nil
}

// reshape checks a caller's node and slots, and runs f with c.reshaping held
// and the owners up to date.
func (c *Cluster) reshape(to int, slots []int, f func(target *node) error) error {
	target, err := c.node(to)
	for _, slot := range slots {
		err = errors.Join(err, keyslot.Check(slot))
	}
	if err != nil {
		return err
	}
	c.reshaping.Lock()
	defer c.reshaping.Unlock()
	if _, err := c.awaitAgreement(); err != nil {
		return err
	}
	return f(target)
}

func (c *Cluster) checkNotMigrating(slot int) error {
	if importer, open := c.importers[slot]; open {
		return fmt.Errorf("slot %d is already migrating to node %d", slot, importer)
	}
	return nil
}

func (c *Cluster) transferOf(slot, to int) transfer {
	owners, _ := c.layout()
	return transfer{source: c.mustNode(owners[slot]), target: c.mustNode(to), slots: []int{slot}}
}

// open prepares the target first, so that it is ready for the first ASK.
//
// A node ignores news of a slot that it imports. A target that was frozen during
// the slot's last move must therefore catch up beforehand, or it never will.
func (c *Cluster) open(t transfer) error {
	if _, err := c.awaitAgreement(t.source, t.target); err != nil {
		return err
	}
	if err := t.target.setSlots(t.slots, "IMPORTING", t.source.id); err != nil {
		return err
	}
	return t.source.setSlots(t.slots, "MIGRATING", t.target.id)
}

// complete moves the keys that are left, and hands the slots over.
//
// The target takes a slot by raising its epoch above all that it knows of. If
// it had not yet heard of the source's latest epoch, the source's claim would
// win and the slot flip back, without its keys. Hence the agreement beforehand.
func (c *Cluster) complete(t transfer) error {
	if err := t.drain(); err != nil {
		return err
	}
	if _, err := c.awaitAgreement(t.source, t.target); err != nil {
		return err
	}
	// The target goes first, or each would send clients to the other.
	err := each([]*node{t.target, t.source}, func(n *node) error { return n.setSlots(t.slots, "NODE", t.target.id) })
	if err == nil {
		_, err = c.awaitAgreement(t.source, t.target)
	}
	return err
}

// drain moves keys until the source has none in the slots. It ends under any
// load, because new keys of a migrating slot are created on the target.
func (t transfer) drain() error {
	ctx := context.Background()
	for slots := t.slots; len(slots) > 0; {
		lists := make([]*redis.StringSliceCmd, len(slots))
		pipe := t.source.admin.Pipeline()
		for i, slot := range slots {
			lists[i] = pipe.ClusterGetKeysInSlot(ctx, slot, keysPerMigrate)
		}
		if _, err := pipe.Exec(ctx); err != nil {
			return fmt.Errorf("list keys on %s: %w", t.source.Addr(), err)
		}
		var occupied []int
		for i, list := range lists {
			if len(list.Val()) > 0 {
				pipe.Do(ctx, t.migrateCommand(list.Val())...)
				occupied = append(occupied, slots[i])
			}
		}
		if _, err := pipe.Exec(ctx); err != nil {
			return fmt.Errorf("migrate keys from %s: %w", t.source.Addr(), err)
		}
		slots = occupied
	}
	return nil
}

func (t transfer) migrateCommand(keys []string) []any {
	args := []any{"MIGRATE", host, t.target.port, "", 0, patience.Milliseconds(), "REPLACE", "KEYS"}
	for _, key := range keys {
		args = append(args, key)
	}
	return args
}

func (n *node) setSlots(slots []int, state, id string) error {
	ctx := context.Background()
	pipe := n.admin.Pipeline()
	for _, slot := range slots {
		pipe.Do(ctx, "CLUSTER", "SETSLOT", slot, state, id)
	}
	if _, err := pipe.Exec(ctx); err != nil {
		return fmt.Errorf("CLUSTER SETSLOT %s on %s: %w", state, n.Addr(), err)
	}
	return nil
}
