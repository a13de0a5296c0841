package redisbatch

import "time"

const (
	doubtGrace   = 50 * time.Millisecond  // a node that answers this soon after a call gave up is well
	silenceLimit = 400 * time.Millisecond // a busy node that is silent for this long is doubted
)

// trust records that n has answered.
func (n *node) trust() {
	if !n.answered.Load() {
		n.answered.Store(true)
	}
	if n.doubtedAt.Load() != nil {
		n.doubtedAt.Store(nil)
	}
}

// doubt records that n has not answered. If it stays silent, the other nodes
// are asked whether it has been replaced.
func (t *topology) doubt(n *node) {
	now := time.Now()
	if n.doubtedAt.Swap(&now) != nil {
		t.refreshSoon()
		return
	}
	time.AfterFunc(doubtGrace, func() {
		if n.doubtedAt.Load() != nil {
			t.refreshSoon()
		}
	})
}

// watch doubts n if it holds a pipeline and stays silent, so that a failover is
// found also when no call has a deadline short enough to raise the doubt.
func (t *topology) watch(n *node) {
	if t.cluster == nil || n.watched.Load() || n.watched.Swap(true) {
		return
	}
	n.answered.Store(false)
	time.AfterFunc(silenceLimit, func() {
		n.watched.Store(false)
		if n.busy() {
			if !n.answered.Load() {
				t.doubt(n)
			}
			t.watch(n)
		}
	})
}
