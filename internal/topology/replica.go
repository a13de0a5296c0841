package topology

import (
	"bytes"
	"context"
	"sync/atomic"
	"time"

	"github.com/redisbatch/redisbatch/internal/errorreply"
	"github.com/redisbatch/redisbatch/internal/resp"
)

// A replica that gets reads is asked every linkInterval whether it still follows
// its primary. It gets none once its last yes is linkLease old.
const linkInterval, linkLease = 2 * maxAge / 5, 4 * maxAge / 5

// A link is what is known of a replica's connection to its primary. A replica
// whose link is down goes on answering reads, with data that grows ever older.
//
// Timers set its flags, so that choosing a replica need not read the clock. The
// zero link is taken to be up, and is due for a check.
type link struct {
	checked atomic.Bool // a check is under way, or was made within linkInterval
	down    atomic.Bool
	lease   atomic.Pointer[time.Timer] // sets down
}

// up reports whether n, the replica, follows its primary. It has that checked in
// the background if a check is due.
func (l *link) up(n *Node) bool {
	if !l.checked.Load() && l.checked.CompareAndSwap(false, true) {
		go l.check(n)
	}
	return !l.down.Load()
}

func (l *link) check(n *Node) {
	ctx, cancel := context.WithTimeout(context.Background(), linkLease)
	defer cancel()
	if l.lease.Load() == nil {
		l.lease.Store(time.AfterFunc(linkLease, func() { l.down.Store(true) }))
	}
	next := refreshInterval
	if replies, err := n.Ask(ctx, []string{"info", "replication"}); err == nil {
		switch reply := replies[0][0]; {
		case reply.Kind != resp.Error:
			l.lease.Load().Reset(linkLease)
			l.down.Store(bytes.Contains(reply.Data, []byte("master_link_status:down")))
			next = linkInterval
		case !errorreply.Transient(string(reply.Data)): // the user may not ask, so the replica is trusted
			l.lease.Load().Stop()
			l.down.Store(false)
			next = forgetAfter
		}
	}
	time.AfterFunc(next, func() { l.checked.Store(false) })
}
