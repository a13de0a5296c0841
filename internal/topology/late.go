package topology

import "time"

// LateAfter returns how long an answer of n may take before another node is asked.
func (n *Node) LateAfter() time.Duration { return refreshInterval }
