package topology

import (
	"context"
	"strings"
	"sync/atomic"
	"time"

	"github.com/redisbatch/redisbatch/internal/errorreply"
	"github.com/redisbatch/redisbatch/internal/resp"
)

// A replica that gets reads is asked every checkInterval whether it still follows
// its primary. It gets none once its last yes is replicationLease old.
const replicationLease = 2 * checkInterval

// A replication is what is known of a replica's connection to its primary. A replica
// that has lost it goes on answering reads, with data that grows ever older.
//
// Timers set its flags, so that choosing a replica need not read the clock. The
// zero replication is taken to be up, and is due for a check.
type replication struct {
	checked atomic.Bool // a check is under way, or was made within checkInterval
	down    atomic.Bool
	lease   atomic.Pointer[time.Timer] // sets down
}

// up reports whether n, the replica, follows its primary. It has that checked in
// the background if a check is due.
func (r *replication) up(n *Node) bool {
	if !r.checked.Load() && r.checked.CompareAndSwap(false, true) {
		go r.check(n)
	}
	return !r.down.Load()
}

func (r *replication) check(n *Node) {
	ctx, cancel := context.WithTimeout(context.Background(), replicationLease)
	defer cancel()
	if r.lease.Load() == nil {
		r.lease.Store(time.AfterFunc(replicationLease, func() { r.down.Store(true) }))
	}
	next := refreshInterval
	if replies, err := n.Ask(ctx, []string{"info", "replication"}); err == nil {
		switch text := resp.Text(replies[0]); {
		case replies[0][0].Kind != resp.Error:
			r.lease.Load().Reset(replicationLease)
			r.down.Store(strings.Contains(text, "master_link_status:down"))
			next = checkInterval
		case !errorreply.Transient(text): // the user may not ask, so the replica is trusted
			r.lease.Load().Stop()
			r.down.Store(false)
			next = forgetAfter
		}
	}
	time.AfterFunc(next, func() { r.checked.Store(false) })
}
