package redisbatch

import "github.com/redisbatch/redisbatch/internal/wire"

// NumSlots is the number of hash slots in a Redis Cluster.
const NumSlots = 16384

// SlotRange is the slots from Start to End, both included.
type SlotRange struct{ Start, End int }

// Slot returns the hash slot of key, as CLUSTER KEYSLOT does. When key has a
// hash tag (at least one byte between its first "{" and the next "}"), only
// the tag is hashed.
func Slot(key string) int { return wire.Slot(key) }
