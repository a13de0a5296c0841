package cache

import "slices"

// A miss is a key for which Redis had no answer to give.
type miss[K comparable] struct {
	key   K
	name  string
	state missState
	found []byte // what Redis held, if anything
}

type missState int

const (
	stateMissing   missState = iota
	stateUnusable            // Redis holds something to replace
	stateRefresh             // whatever Redis holds is to be replaced
	stateBypass              // to be loaded and not stored
	stateForeign             // another call is loading it, or has just stored it
	stateLeased              // the flight's lease was acknowledged
	stateUncertain           // the flight's lease may have been stored, or may yet be
)

func distinct[K comparable](misses []miss[K]) []miss[K] {
	seen := make(map[K]bool, len(misses))
	return slices.DeleteFunc(misses, func(m miss[K]) bool {
		again := seen[m.key]
		seen[m.key] = true
		return again
	})
}

// storable reports whether a row loaded from now on may be stored for m.
func (m *miss[K]) storable() bool {
	return m.state != stateBypass && m.state != stateForeign && m.state != stateUncertain
}
