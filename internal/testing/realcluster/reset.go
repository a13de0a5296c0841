package realcluster

import (
	"context"
	"errors"
	"slices"

	"github.com/redisbatch/redisbatch/internal/testing/keyslot"
)

// Reset makes a used cluster like a new one, in milliseconds rather than
// seconds. It resumes nodes, disconnects clients, removes keys, scripts and ACL
// users, undoes CONFIG SET, puts slots back and zeroes the counts.
//
// It fails for a cluster that has replicas, or in which a node was stopped or
// added. After an error the cluster is good only for Close.
func (c *Cluster) Reset() error {
	c.reshaping.Lock()
	defer c.reshaping.Unlock()
	nodes := c.allNodes()
	if len(nodes) != c.config.Primaries || slices.ContainsFunc(nodes, (*node).wasEverStopped) {
		return errors.New("the cluster has replicas, or a node was stopped or added")
	}
	if err := errors.Join(each(nodes, (*node).Resume), each(nodes, (*node).wipe)); err != nil {
		return err
	}
	if _, err := c.awaitAgreement(); err != nil {
		return err
	}
	for _, r := range keyslot.Even(c.config.Primaries).Ranges() {
		if err := c.moveSlots(r.Start, r.End, r.Node); err != nil {
			return err
		}
	}
	if err := c.awaitHealthy(); err != nil {
		return err
	}
	return c.resetCounts()
}

func (n *node) wipe() error {
	ctx := context.Background()
	users, usersErr := n.admin.Do(ctx, "ACL", "USERS").StringSlice()
	settings, settingsErr := n.admin.ConfigGet(ctx, "*").Result()
	if err := errors.Join(usersErr, settingsErr); err != nil {
		return err
	}
	// Clients go first, so that a write still on its way cannot land after the flush.
	commands := [][]any{
		{"CLIENT", "KILL", "TYPE", "normal"},
		{"CLIENT", "UNPAUSE"},
		{"ACL", "SETUSER", "default", "reset", "on", "nopass", "~*", "&*", "+@all"},
	}
	for _, user := range users {
		if user != "default" {
			commands = append(commands, []any{"ACL", "DELUSER", user})
		}
	}
	for name, original := range n.settings {
		if settings[name] != original {
			commands = append(commands, []any{"CONFIG", "SET", name, original})
		}
	}
	for _, args := range append(commands, []any{"SCRIPT", "FLUSH"}, []any{"FLUSHALL"}) {
		if err := n.do(args...); err != nil {
			return err
		}
	}
	return nil
}
