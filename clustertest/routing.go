package clustertest

import (
	"fmt"
	"slices"

	"github.com/redisbatch/redisbatch/internal/testing/keyslot"
)

const (
	replyCrossSlot = "CROSSSLOT Keys in request don't hash to the same slot"
	replyReadOnly  = "READONLY You can't write against a read only replica."
	replyTryAgain  = "TRYAGAIN Multiple keys request during rehashing of slot"
)

// route returns the error with which a node refuses a command on keys, or ""
// if the node may run it.
func (c *Cluster) route(node int, keys []string, asking bool) string {
	if len(keys) == 0 {
		return ""
	}
	slot := keyslot.Of(keys[0])
	if slices.ContainsFunc(keys[1:], func(key string) bool { return keyslot.Of(key) != slot }) {
		return replyCrossSlot
	}
	owner := c.owners[slot]
	importer, migrating := c.importers[slot]

	switch {
	case node == owner && !migrating:
		return ""
	case node == owner:
		switch c.countHeld(node, keys) {
		case len(keys):
			return ""
		case 0:
			return fmt.Sprintf("ASK %d %s", slot, c.nodes[importer].addr)
		}
		return replyTryAgain
	case migrating && node == importer && asking:
		several := slices.ContainsFunc(keys, func(key string) bool { return key != keys[0] })
		if several && c.countHeld(node, keys) < len(keys) {
			return replyTryAgain
		}
		return ""
	}
	return fmt.Sprintf("MOVED %d %s", slot, c.nodes[owner].addr)
}

func (c *Cluster) countHeld(node int, keys []string) int {
	held := 0
	for _, key := range keys {
		if c.store.holds(node, key) {
			held++
		}
	}
	return held
}

// mayHold reports whether key's slot is on a node, or on its way there.
func (c *Cluster) mayHold(node int, key string) bool {
	slot := keyslot.Of(key)
	importer, migrating := c.importers[slot]
	return c.owners[slot] == node || migrating && importer == node
}
