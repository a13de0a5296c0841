package realcluster

import (
	"context"
	"errors"
	"fmt"
	"strings"
)

// The CLUSTER subcommands that move a slot atomically.
const (
	redisAtomic  = "MIGRATION"    // Redis 8.4 and later; sent to the target
	valkeyAtomic = "MIGRATESLOTS" // Valkey 9 and later; sent to the source
)

// SupportsAtomicMigration reports whether the servers have a command for
// MoveSlotAtomically.
func (c *Cluster) SupportsAtomicMigration() bool { return c.atomicCommand != "" }

// detectAtomicCommand asks for the subcommands, because version numbers mislead:
// Valkey reports itself as Redis 7.2.
func (n *node) detectAtomicCommand() (string, error) {
	help, err := n.admin.Do(context.Background(), "CLUSTER", "HELP").StringSlice()
	for _, line := range help {
		if name, _, _ := strings.Cut(line, " "); name == redisAtomic || name == valkeyAtomic {
			return name, nil
		}
	}
	return "", err
}

// MoveSlotAtomically has the servers copy a slot in the background and hand it
// over in one step, so clients see MOVED and never ASK. It returns once every
// responsive node knows.
func (c *Cluster) MoveSlotAtomically(slot, to int) error {
	if !c.SupportsAtomicMigration() {
		return fmt.Errorf("atomic slot migration: %w", errors.ErrUnsupported)
	}
	return c.reshape(to, []int{slot}, func(target *node) error {
		source := c.transferOf(slot, to).source
		if err := c.checkNotMigrating(slot); err != nil || source == target {
			return err
		}
		if _, err := c.awaitAgreement(source, target); err != nil {
			return err
		}
		// A server refuses while it still clears up after the slot's last move.
		err := await("the migration to start", func() error {
			if c.atomicCommand == redisAtomic {
				return target.do("CLUSTER", redisAtomic, "IMPORT", slot, slot)
			}
			return source.do("CLUSTER", valkeyAtomic, "SLOTSRANGE", slot, slot, "NODE", target.id)
		})
		if err != nil {
			return err
		}
		return await("the migration to end", func() error {
			if _, err := c.awaitAgreement(source, target); err != nil {
				return fatal{err}
			}
			if owners, _ := c.layout(); owners[slot] != to {
				return fmt.Errorf("slot %d is still on node %d", slot, owners[slot])
			}
			return nil
		})
	})
}
